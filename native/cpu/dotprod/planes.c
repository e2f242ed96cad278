#include "cpu/neon/plane_bytes.h"

#define KERNELS fb_planes_dotprod
#define DECODE_NANOSECONDS 10.0
#define ROW_NANOSECONDS 10.0
#define PAIRS_ARE_NARROW false

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  FB_UNROLL
  for (int i = 0; i < count; i++)
    sums = (fb_words)vdotq_s32((int32x4_t)sums, (int8x16_t)codes[i], (int8x16_t)x[i]);
  return sums;
}

#include "cpu/generic/planes.h"
