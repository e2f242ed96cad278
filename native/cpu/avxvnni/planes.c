#include "cpu/avx2/plane_bytes.h"

#define KERNELS fb_planes_avxvnni
#define DECODE_NANOSECONDS 3.5
#define ROW_NANOSECONDS 3.6
#define PAIRS_ARE_NARROW false

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  FB_UNROLL
  for (int i = 0; i < count; i++)
    sums = (fb_words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes[i], (__m256i)x[i]);
  return sums;
}

#include "cpu/generic/planes.h"
