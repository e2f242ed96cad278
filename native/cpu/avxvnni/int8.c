/* VNNI on 256 bits, for processors that lack AVX-512. */
#include <immintrin.h>

#include "cpu/elements.h"

#define TILES fb_int8_tiles_avxvnni
enum { WORD_LANES = 8, TILE_VECTORS = 2, TILE_OUTPUTS = 6, PRODUCTS_PER_NANOSECOND = 150 };
typedef __v8si words;

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, _mm256_set1_epi32(w), (__m256i)x);
}

#include "cpu/generic/int8_vnni.h"
