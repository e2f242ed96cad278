/* Two byte shuffles look up a level's low and high bytes, and pmaddwd does sixteen products at
 * once. The four registers of a unit hold its even elements below 16, the even ones from 16 up,
 * and then the odd ones likewise. */
#include "cpu/fixed.h"

#include "cpu/avx2/words.h"

#define KERNELS fb_fixed_avx2
#define ELEMENT(r, j) ((r) % 2 * 16 + 2 * (j) + (r) / 2)
#define PANELS fb_fixed_panels_avx2
#define TILE_SIZE 12
#define WORD_NANOSECONDS 0.18
#define FEWEST_STREAMS 2
#define STREAMS 1
#define GEOMETRIES FB_NO_GEOMETRY
#define DECODE_NANOSECONDS 0.7
#define ROW_NANOSECONDS 0.65

FB_SPECIALISED void store_unit(const fb_vector* values, float scale, char* out) {
  const __m256i evens_first = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  __m128i* registers = (__m128i*)out; /* two to a register */
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2 * i]),
                                             _mm256_cvtps_epi32(values[2 * i + 1]));
    const __m256i sorted = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(words, evens_first),
                                                       _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    registers[2 * i] = _mm256_castsi256_si128(sorted);
    registers[2 * i + 4] = _mm256_extracti128_si256(sorted, 1);
  }
  registers[8] = _mm_castps_si128(_mm_set1_ps(scale));
}

typedef struct tables {
  __m256i low, high;
  fb_geometry geometry;
} tables;

FB_SPECIALISED __m256i both_halves(const void* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes));
}

FB_SPECIALISED tables make_tables(const fb_fixed_format* f, fb_geometry g) {
  return (tables){both_halves(f->level_bytes[0]), both_halves(f->level_bytes[1]), g};
}

/* For two scales to a unit, its even groups of four elements go first. A word of counting or small
 * nibbles gives its first pair to registers 0 and 2, and its second to the others. */
FB_SPECIALISED int source_of(fb_geometry g, int i) {
  if (g >= FB_COUNTING_32) return i % 16 / 2 * 4 + i / 16 * 2 + i % 2;
  return fb_has_halves(g) ? i % 16 / 4 * 8 + i / 16 * 4 + i % 4 : i;
}

typedef struct weights {
  __m256i levels[4];
  fb_vector scales;
} weights;

FB_SPECIALISED fb_vector step_scales(fb_geometry g, const fb_stored_float* scales, int units) {
  if (fb_has_halves(g)) {
    const __m256i stored = units == 2
                               ? both_halves(scales)
                               : _mm256_broadcastq_epi64(_mm_loadl_epi64((const void*)scales));
    return _mm256_permutevar_ps((__m256)stored, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
  }
  const fb_vector first = fb_vset(scales[0]);
  return units == 2 && g != FB_NIBBLES_64 ? _mm256_blend_ps(first, fb_vset(scales[1]), 0xf0)
                                          : first;
}

FB_SPECIALISED void decode_nibbles(const tables* t, const uint8_t* codes, int units,
                                   __m256i* levels) {
  static const uint8_t groups[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  __m256i bytes = units == 2 ? _mm256_loadu_si256((const void*)codes) : both_halves(codes);
  if (t->geometry == FB_COUNTING_32) {
    const __m256i nibble = _mm256_set1_epi16(15);
    levels[0] = _mm256_srli_epi16(bytes, 4) & nibble;
    levels[1] = _mm256_srli_epi16(bytes, 12);
    levels[2] = bytes & nibble;
    levels[3] = _mm256_srli_epi16(bytes, 8) & nibble;
    return;
  }
  if (fb_has_halves(t->geometry)) bytes = _mm256_shuffle_epi8(bytes, both_halves(groups));
  FB_UNROLL
  for (int odd = 0; odd < 2; odd++) {
    const __m256i index =
        _mm256_and_si256(odd ? bytes : _mm256_srli_epi16(bytes, 4), _mm256_set1_epi8(15));
    const __m256i low = _mm256_shuffle_epi8(t->low, index);
    if (t->geometry == FB_SMALL_32) {
      levels[2 * odd] = _mm256_maddubs_epi16(_mm256_set1_epi16(1), low);
      levels[2 * odd + 1] = _mm256_srai_epi16(low, 8);
      continue;
    }
    const __m256i high = _mm256_shuffle_epi8(t->high, index);
    levels[2 * odd] = _mm256_unpacklo_epi8(low, high);
    levels[2 * odd + 1] = _mm256_unpackhi_epi8(low, high);
  }
}

FB_SPECIALISED void decode_bytes(const tables* t, const uint8_t* codes, int units,
                                 __m256i* levels) {
  __m256i bytes[2];
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    bytes[i] = both_halves(codes + i * FB_UNIT / 2);
    if (units == 2)
      bytes[i] = _mm256_blend_epi32(bytes[i], both_halves(codes + FB_UNIT + i * FB_UNIT / 2), 0xf0);
  }
  if (fb_has_halves(t->geometry)) {
    const __m256 first = (__m256)bytes[0], second = (__m256)bytes[1];
    bytes[0] = (__m256i)_mm256_shuffle_ps(first, second, 0x88);
    bytes[1] = (__m256i)_mm256_shuffle_ps(first, second, 0xdd);
  }
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const bool is_signed = t->geometry != FB_UNSIGNED_32;
    levels[i] = is_signed ? _mm256_srai_epi16(_mm256_slli_epi16(bytes[i], 8), 8)
                          : _mm256_and_si256(bytes[i], _mm256_set1_epi16(255));
    levels[2 + i] = is_signed ? _mm256_srai_epi16(bytes[i], 8) : _mm256_srli_epi16(bytes[i], 8);
  }
}

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  weights w;
  w.scales = step_scales(t->geometry, scales, units);
  if (fb_has_bytes(t->geometry))
    decode_bytes(t, codes, units, w.levels);
  else
    decode_nibbles(t, codes, units, w.levels);
  return w;
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  __m256i sum = _mm256_madd_epi16(w->levels[0], *(const __m256i*)x);
  FB_UNROLL
  for (int i = 1; i < 4; i++)
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(w->levels[i], ((const __m256i*)x)[i]));
  return _mm256_cvtepi32_ps(sum);
}

FB_SPECIALISED fb_words products(fb_words a, fb_words b) {
  return (fb_words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
FB_SPECIALISED fb_words add_products(fb_words sum, fb_words a, fb_words b) {
  return sum + products(a, b);
}

#include "cpu/generic/fixed.h"
#include "cpu/generic/fixed_panel.h"
