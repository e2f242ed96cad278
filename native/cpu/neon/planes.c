#include "cpu/neon/plane_bytes.h"

#define KERNELS fb_planes_neon
#define DECODE_NANOSECONDS 10.0
#define ROW_NANOSECONDS 20.0
#define PAIRS_ARE_NARROW true

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  int16x8_t low = vdupq_n_s16(0), high = low;
  FB_UNROLL
  for (int i = 0; i < count; i++) {
    low = vmlal_s8(low, vget_low_s8((int8x16_t)codes[i]), vget_low_s8((int8x16_t)x[i]));
    high = vmlal_high_s8(high, (int8x16_t)codes[i], (int8x16_t)x[i]);
  }
  return (fb_words)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
}

#include "cpu/generic/planes.h"
