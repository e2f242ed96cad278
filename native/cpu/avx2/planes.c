#include "cpu/avx2/plane_bytes.h"

#define KERNELS fb_planes_avx2
#define DECODE_NANOSECONDS 3.5
#define ROW_NANOSECONDS 4.1
#define PAIRS_ARE_NARROW true

FB_SPECIALISED fb_words add_dots(fb_words sums, const fb_words* codes, const fb_words* x,
                                 int count) {
  __m256i pairs = _mm256_setzero_si256();
  FB_UNROLL
  for (int i = 0; i < count; i++)
    pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16((__m256i)codes[i], (__m256i)x[i]));
  return sums + (fb_words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#include "cpu/generic/planes.h"
