#include "cpu/avx512/plane_bytes.h"

#define KERNELS fb_planes_vnni
#define DECODE_NANOSECONDS 2.0
#define ROW_NANOSECONDS 2.1
#define PAIRS_ARE_NARROW false

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  FB_UNROLL
  for (int i = 0; i < count; i++)
    sums = (fb_words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes[i], (__m512i)x[i]);
  return sums;
}

#include "cpu/generic/planes.h"
