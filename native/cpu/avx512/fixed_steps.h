/* A 16-bit word of codes holds four weights, and a shift and a word permute decode one from each.
 * So register r of a unit holds its elements r, r + 4, r + 8 and so on. The including file supplies
 * add_products(sum, a, b), which is one instruction with VNNI and two without. */
#include "cpu/fixed.h"

#define ELEMENT(r, j) (4 * (j) + (r))
#define TILE_SIZE 24
#define FEWEST_STREAMS 4
#define STREAMS 2
#define QUADS "cpu/avx512/fixed_quads.h"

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
  fb_geometry geometry;
} tables;

FB_SPECIALISED tables make_tables(const fb_fixed_format* f, fb_geometry g) {
  return (tables){_mm512_broadcast_i64x4(_mm256_loadu_si256((const void*)f->levels)),
                  (__m512i)(fb_vcount_from(0) * 8 >> fb_scale_shift(g)), g};
}

/* Of bytes, a lane of the first two registers holds four neighbours, and of the others the next
 * four. */
FB_SPECIALISED int source_of(fb_geometry g, int i) {
  return fb_has_bytes(g) ? (i & ~6) | (i & 2) << 1 | (i & 4) >> 1 : i;
}

typedef struct weights {
  __m512i levels[4];
  fb_vector scales;
} weights;

FB_SPECIALISED fb_vector step_scales(const tables* t, const fb_stored_float* scales, int units) {
  const int64_t count = fb_scale_count(t->geometry, units);
  const __m512 stored =
      units < 4
          ? _mm512_castps256_ps512(_mm256_maskz_loadu_ps((__mmask8)((1 << count) - 1), scales))
      : count == 8 ? _mm512_castps256_ps512(_mm256_loadu_ps((const void*)scales))
      : count == 4 ? _mm512_castps128_ps512(_mm_loadu_ps((const void*)scales))
                   : _mm512_castps128_ps512(_mm_castsi128_ps(_mm_loadl_epi64((const void*)scales)));
  return _mm512_permutexvar_ps(t->scale_of_lane, stored);
}

/* A register of codes, or as much of one as there are bytes left. */
FB_SPECIALISED __m512i load_codes(const uint8_t* codes, int64_t bytes) {
  return bytes >= 64 ? _mm512_loadu_si512(codes)
                     : _mm512_maskz_loadu_epi64((__mmask8)((1 << fb_max(bytes, 0) / 8) - 1), codes);
}

/* Register r of the levels. Nibbles give four from one register of codes, and bytes two. */
FB_SPECIALISED __m512i levels_of(const tables* t, __m512i codes, int r) {
  if (!fb_has_bytes(t->geometry))
    return _mm512_permutexvar_epi16(r == 1 ? codes : _mm512_srli_epi16(codes, 4 * (r ^ 1)),
                                    t->levels);
  if (t->geometry == FB_UNSIGNED_32)
    return r % 2 ? _mm512_srli_epi16(codes, 8) : _mm512_and_si512(codes, _mm512_set1_epi16(255));
  return r % 2 ? _mm512_srai_epi16(codes, 8) : _mm512_maddubs_epi16(_mm512_set1_epi16(1), codes);
}

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  const int64_t bytes = fb_code_bytes(t->geometry, units);
  __m512i first = load_codes(codes, bytes), second = first;
  if (fb_has_bytes(t->geometry)) {
    const __m512i more = load_codes(codes + 64, bytes - 64);
    second = _mm512_permutex2var_epi32(first, (__m512i)(fb_vcount_from(0) * 2 + 1), more);
    first = _mm512_permutex2var_epi32(first, (__m512i)(fb_vcount_from(0) * 2), more);
  }
  return (weights){{levels_of(t, first, 0), levels_of(t, first, 1), levels_of(t, second, 2),
                    levels_of(t, second, 3)},
                   step_scales(t, scales, units)};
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
