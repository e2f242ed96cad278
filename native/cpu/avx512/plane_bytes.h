/* The loads of generic/planes.h, with or without VNNI. */
#include "cpu/avx512/words.h"

#define STREAMS 4
#define REGISTER "+v"

FB_SPECIALISED fb_words doubled_bytes(const uint8_t* bytes) {
  int64_t eight;
  memcpy(&eight, bytes, sizeof eight);
  const fb_words order = fb_vcount_from(0) / 2 | 0x80808000;
  return (fb_words)_mm512_shuffle_epi8(_mm512_set1_epi64(eight), (__m512i)order);
}

FB_SPECIALISED fb_vector pick_floats(const float* values, fb_words index) {
  return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(values));
}

FB_SPECIALISED void load_apart(const uint8_t* bytes, fb_words* even, fb_words* odd) {
  const __m512i order = _mm512_set4_epi32(0x0f0d0b09, 0x07050301, 0x0e0c0a08, 0x06040200);
  const __m512i a = _mm512_shuffle_epi8(_mm512_loadu_si512(bytes), order);
  const __m512i b = _mm512_shuffle_epi8(_mm512_loadu_si512(bytes + 64), order);
  *even = (fb_words)_mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14), b);
  *odd = (fb_words)_mm512_permutex2var_epi64(a, _mm512_setr_epi64(1, 3, 5, 7, 9, 11, 13, 15), b);
}

FB_SPECIALISED fb_words load_halved(const uint8_t* bytes) {
  const fb_words wide = (fb_words)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void*)bytes));
  return wide | wide << 4;
}

FB_SPECIALISED fb_words look_up(const uint8_t* table, fb_words nibbles) {
  return (fb_words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void*)table)),
                                       (__m512i)nibbles);
}
