#include "cpu/avx2/vector.h"

enum { DOT_X = 3 };

FB_SPECIALISED fb_vector load_codes(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}

FB_SPECIALISED fb_vector load_sums(const int32_t* from) {
  return _mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i*)from));
}

FB_SPECIALISED void store_codes(int8_t* to, fb_vector a) {
  const __m256i ints = _mm256_cvtps_epi32(a);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}

FB_SPECIALISED fb_vector drop_outliers(fb_vector a, fb_vector limit) {
  const fb_vector size = _mm256_andnot_ps(fb_vset(-0.0f), a);
  return _mm256_andnot_ps(_mm256_cmp_ps(size, limit, _CMP_GE_OQ), a);
}

FB_SPECIALISED fb_vector rotate_lanes(fb_vector a) {
  a = fb_vfma(a, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(a, 0xb1));
  a = fb_vfma(a, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(a, 0x4e));
  return fb_vfma(a, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1), _mm256_permute2f128_ps(a, a, 1));
}

#include "cpu/generic/int8.h"

/* The byte product saturates, and the usual way round that fails for -128. 16-bit codes take as
 * many instructions and are always exact. */
enum { WORD_LANES = 8, TILE_VECTORS = 2, TILE_OUTPUTS = 6 };
typedef __v8si words;

FB_SPECIALISED words load_words(const int32_t* from) { return *(const words*)from; }
FB_SPECIALISED void store_words(int32_t* to, words a) { *(words*)to = a; }

FB_SPECIALISED words first_sums(const int32_t* x) {
  (void)x;
  return (words){0};
}

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  sums =
      (words)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)x, _mm256_set1_epi32(w)));
  __asm__ volatile("" : "+x"(sums)); /* or the products are all made first, and spill */
  return sums;
}

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles fb_int8_tiles_avx2 = {TILE_ROWS, TILE_OUTPUTS, FB_TWO_SHORTS, 75, multiply};
