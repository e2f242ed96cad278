#include "cpu/elements.h"
#include "cpu/formats.h"

fb_status fb_encode_int8(const fb_quantize_job* job) {
  (void)job;
  return fb_fail(FB_UNSUPPORTED, "int8 has no CPU encoder yet");
}

void fb_decode_range_int8(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                          void* out, fb_dtype dtype) {
  (void)target;
  const int8_t* codes = (const int8_t*)weight->codes;
  for (int64_t i = first; i < first + count; i++)
    fb_store(out, i - first, fb_decode_int8(codes[i], fb_stored_scale(weight, i / weight->cols)),
             dtype);
}

const fb_kernel fb_int8_kernels[] = {{0}};
