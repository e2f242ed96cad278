#include "cpu/avx512/plane_bytes.h"

#define KERNELS fb_planes_avx512
#define DECODE_NANOSECONDS 2.0
#define ROW_NANOSECONDS 3.4
#define PAIRS_ARE_NARROW true

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  __m512i pairs = _mm512_setzero_si512();
  FB_UNROLL
  for (int i = 0; i < count; i++)
    pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16((__m512i)codes[i], (__m512i)x[i]));
  return sums + (fb_words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#include "cpu/generic/planes.h"
