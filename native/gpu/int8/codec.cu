#include "gpu/formats.cuh"

namespace fb {

fb_status quantize_int8(const fb_context*, const QuantizeJob&) {
  return fb_fail(FB_UNSUPPORTED, "int8 has no GPU kernel yet");
}

fb_status dequantize_int8(const fb_context*, const fb_weight*, void*, fb_dtype) {
  return fb_fail(FB_UNSUPPORTED, "int8 has no GPU kernel yet");
}

}  // namespace fb

const fb_kernel fb_int8_kernels[] = {{}};
