#include "cpu/elements.h"
#include "cpu/formats.h"

fb_status fb_encode_dynamic8(const fb_quantize_job* job) {
  (void)job;
  return fb_fail(FB_UNSUPPORTED, "dynamic8 has no CPU encoder yet");
}

void fb_decode_range_dynamic8(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                              void* out, fb_dtype dtype) {
  (void)target;
  const uint8_t* codes = (const uint8_t*)weight->codes;
  const fb_stored_float* levels = (const fb_stored_float*)weight->table;
  for (int64_t i = first; i < first + count; i++)
    fb_store(out, i - first, levels[codes[i]] * fb_stored_scale(weight, i / weight->blocksize),
             dtype);
}
