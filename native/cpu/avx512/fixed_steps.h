/* A 16-bit word of codes holds four weights, and a shift and a word permute decode one from each.
 * So register r of a unit holds its elements r, r + 4, r + 8 and so on. The including file supplies
 * add_products(sum, a, b), which is one instruction with VNNI and two without. */
#include "cpu/fixed.h"

#define ELEMENT(r, j) (4 * (j) + (r))
#define TILE_SIZE 24
#define FEWEST_STREAMS 4
#define STREAMS 2

FB_SPECIALISED void store_unit(const fb_vector* values, float scale, char* out) {
  static const uint16_t order[FB_UNIT] = {0,  8,  16, 24, 32, 40, 48, 56, 2,  10, 18,
                                          26, 34, 42, 50, 58, 4,  12, 20, 28, 36, 44,
                                          52, 60, 6,  14, 22, 30, 38, 46, 54, 62};
  const __m512i sorted = _mm512_permutex2var_epi16(
      _mm512_cvtps_epi32(values[0]), _mm512_loadu_si512(order), _mm512_cvtps_epi32(values[1]));
  __m128i* registers = (__m128i*)out; /* four to a register */
  registers[0] = _mm512_castsi512_si128(sorted);
  registers[4] = _mm512_extracti32x4_epi32(sorted, 1);
  registers[8] = _mm512_extracti32x4_epi32(sorted, 2);
  registers[12] = _mm512_extracti32x4_epi32(sorted, 3);
  registers[16] = _mm_castps_si128(_mm_set1_ps(scale));
}

typedef struct tables {
  __m512i levels; /* twice over, since the permute reads five bits of an index */
  __m512i scale_of_lane;
  int scale_shift;
} tables;

FB_SPECIALISED tables make_tables(const fb_code_book* book, int scale_shift) {
  const __m512i unit_of_lane = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
  return (tables){_mm512_broadcast_i64x4(_mm256_loadu_si256((const void*)book->fixed_levels)),
                  _mm512_srlv_epi32(unit_of_lane, _mm512_set1_epi32(scale_shift)), scale_shift};
}

typedef struct weights {
  __m512i levels[4];
  fb_vector scales;
} weights;

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  const __m512i words = units == 4
                            ? _mm512_loadu_si512(codes)
                            : _mm512_maskz_loadu_epi64((__mmask8)((1 << 2 * units) - 1), codes);
  const __m128 stored =
      units < 4 ? _mm_maskz_loadu_ps((__mmask8)((1 << (units >> t->scale_shift)) - 1), scales)
      : t->scale_shift ? _mm_castsi128_ps(_mm_loadl_epi64((const void*)scales))
                       : _mm_loadu_ps((const void*)scales);
  return (weights){{_mm512_permutexvar_epi16(_mm512_srli_epi16(words, 4), t->levels),
                    _mm512_permutexvar_epi16(words, t->levels),
                    _mm512_permutexvar_epi16(_mm512_srli_epi16(words, 12), t->levels),
                    _mm512_permutexvar_epi16(_mm512_srli_epi16(words, 8), t->levels)},
                   _mm512_permutexvar_ps(t->scale_of_lane, _mm512_castps128_ps512(stored))};
}

FB_SPECIALISED fb_words products(fb_words a, fb_words b) {
  return (fb_words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  fb_words sum = products((fb_words)w->levels[0], *(const fb_words*)x);
  FB_UNROLL
  for (int i = 1; i < 4; i++)
    sum = add_products(sum, (fb_words)w->levels[i], ((const fb_words*)x)[i]);
  return fb_vfrom_integers(sum);
}

#include "cpu/generic/fixed.h"
#include "cpu/generic/fixed_panel.h"
