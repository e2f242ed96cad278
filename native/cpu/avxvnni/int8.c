/* vnni/int8.c's instruction on 256 bits, for processors that lack AVX-512. */
#include <immintrin.h>

#include "cpu/elements.h"

enum { WORD_LANES = 8, TILE_VECTORS = 2, TILE_OUTPUTS = 6 };
typedef __v8si words;

FB_SPECIALISED words load_words(const int32_t* from) { return *(const words*)from; }
FB_SPECIALISED void store_words(int32_t* to, words a) { *(words*)to = a; }
FB_SPECIALISED words first_sums(const int32_t* x) { return load_words(x); }

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, _mm256_set1_epi32(w), (__m256i)x);
}

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles fb_int8_tiles_avxvnni = {TILE_ROWS, TILE_OUTPUTS, FB_FOUR_BYTES_BIASED, 150,
                                             multiply};
