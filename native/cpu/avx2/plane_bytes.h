/* The loads of generic/planes.h, with or without VNNI. */
#include "cpu/avx2/words.h"

#define STREAMS 2
#define REGISTER "+x"
#define pick_floats(values, index) fb_vpick(fb_voctet(values), index)

FB_SPECIALISED fb_words doubled_bytes(const uint8_t* bytes) {
  int32_t four;
  memcpy(&four, bytes, sizeof four);
  const fb_words order = fb_vcount_from(0) / 2 | 0x80808000;
  return (fb_words)_mm256_shuffle_epi8(_mm256_set1_epi32(four), (__m256i)order);
}

FB_SPECIALISED void load_apart(const uint8_t* bytes, fb_words* even, fb_words* odd) {
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi32(0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09));
  __m256i sorted[2];
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m128i* from = (const __m128i*)bytes + i;
    const __m256i first = _mm256_castsi128_si256(_mm_loadu_si128(from));
    sorted[i] =
        _mm256_shuffle_epi8(_mm256_inserti128_si256(first, _mm_loadu_si128(from + 2), 1), order);
  }
  *even = (fb_words)_mm256_unpacklo_epi64(sorted[0], sorted[1]);
  *odd = (fb_words)_mm256_unpackhi_epi64(sorted[0], sorted[1]);
}

FB_SPECIALISED fb_words load_halved(const uint8_t* bytes) {
  const fb_words wide = (fb_words)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void*)bytes));
  return wide | wide << 4;
}

FB_SPECIALISED fb_words look_up(const uint8_t* table, fb_words nibbles) {
  return (fb_words)_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(_mm_loadu_si128((const void*)table)), (__m256i)nibbles);
}
