/* scalar/words.h describes the names. */
#ifndef FEWBITS_CPU_WORDS_H
#define FEWBITS_CPU_WORDS_H

#include "cpu/avx2/vector.h"

typedef __m256 fb_mask;
typedef __m256 fb_octet;

#include "cpu/generic/words.h"

FB_SPECIALISED fb_vector fb_vmin(fb_vector a, fb_vector b) { return _mm256_min_ps(a, b); }
FB_SPECIALISED fb_vector fb_vmax(fb_vector a, fb_vector b) { return _mm256_max_ps(a, b); }
FB_SPECIALISED fb_mask fb_vless(fb_vector a, fb_vector b) {
  return _mm256_cmp_ps(a, b, _CMP_LT_OQ);
}
FB_SPECIALISED fb_mask fb_vboth(fb_mask a, fb_mask b) { return _mm256_and_ps(a, b); }

FB_SPECIALISED fb_vector fb_vselect(fb_mask mask, fb_vector a, fb_vector b) {
  return _mm256_blendv_ps(b, a, mask);
}

FB_SPECIALISED fb_mask fb_vbelow(fb_words a, fb_words b) {
  return (fb_mask)_mm256_cmpgt_epi32((__m256i)b, (__m256i)a);
}

FB_SPECIALISED bool fb_vany_zero(fb_words a) { return _mm256_movemask_ps((__m256)(a == 0)); }

FB_SPECIALISED fb_octet fb_voctet(const float eight[8]) { return _mm256_loadu_ps(eight); }

FB_SPECIALISED fb_vector fb_vpick(fb_octet octet, fb_words index) {
  return _mm256_permutevar8x32_ps(octet, (__m256i)index);
}

FB_SPECIALISED fb_vector fb_vgather(const void* table, fb_words index) {
  return _mm256_i32gather_ps(table, (__m256i)index, 4);
}

FB_SPECIALISED fb_words fb_vsum_bytes(fb_words a) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)a, _mm256_set1_epi8(1));
  return (fb_words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

FB_SPECIALISED fb_words fb_vload_codes(const uint8_t* codes) {
  return (fb_words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void*)codes));
}

FB_SPECIALISED void fb_vstore_codes(uint8_t* codes, fb_words a) {
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((void*)codes, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                    _mm256_extracti128_si256(bytes, 1)));
}

FB_SPECIALISED fb_words fb_vload_signed(const uint8_t* codes) {
  return (fb_words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void*)codes));
}

FB_SPECIALISED fb_vector fb_vload_e4m3(const uint8_t* codes) {
  const __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const void*)codes)), 7);
  const __m128i carry = _mm_add_epi16(bits, _mm_set1_epi16(0x80)) & _mm_set1_epi16(0x4000);
  return _mm256_cvtph_ps(bits ^ carry) * 256.0f;
}

#endif
