/* The instruction takes one unsigned operand, so the weight's codes are biased. */
#include <immintrin.h>

#include "cpu/elements.h"

enum { WORD_LANES = 16, TILE_VECTORS = 2, TILE_OUTPUTS = 8 };
typedef __v16si words;

FB_SPECIALISED words load_words(const int32_t* from) { return *(const words*)from; }
FB_SPECIALISED void store_words(int32_t* to, words a) { *(words*)to = a; }
FB_SPECIALISED words first_sums(const int32_t* x) { return load_words(x); }

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return (words)_mm512_dpbusd_epi32((__m512i)sums, _mm512_set1_epi32(w), (__m512i)x);
}

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles fb_int8_tiles_vnni = {TILE_ROWS, TILE_OUTPUTS, FB_FOUR_BYTES_BIASED, 250,
                                          multiply};
