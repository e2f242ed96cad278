#include "gpu/formats.cuh"

namespace fb {

int64_t quantize_dynamic8_scratch(const fb_weight*, const fb_quantize_options*) { return 0; }

fb_status quantize_dynamic8(const fb_context*, const QuantizeJob&) {
  return fb_fail(FB_UNSUPPORTED, "dynamic8 has no GPU kernel yet");
}

fb_status dequantize_dynamic8(const fb_context*, const fb_weight*, void*, fb_dtype) {
  return fb_fail(FB_UNSUPPORTED, "dynamic8 has no GPU kernel yet");
}

}  // namespace fb
