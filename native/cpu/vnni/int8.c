#include <immintrin.h>

#include "cpu/elements.h"

#define TILES fb_int8_tiles_vnni
enum { WORD_LANES = 16, TILE_VECTORS = 2, TILE_OUTPUTS = 8, PRODUCTS_PER_NANOSECOND = 250 };
typedef __v16si words;

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return (words)_mm512_dpbusd_epi32((__m512i)sums, _mm512_set1_epi32(w), (__m512i)x);
}

#include "cpu/generic/int8_vnni.h"
