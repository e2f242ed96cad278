/* scalar/words.h describes the names. */
#ifndef FEWBITS_CPU_WORDS_H
#define FEWBITS_CPU_WORDS_H

#include "cpu/avx512/vector.h"

typedef __mmask16 fb_mask;
typedef __m512 fb_octet;

#include "cpu/generic/words.h"

FB_SPECIALISED fb_vector fb_vmin(fb_vector a, fb_vector b) { return _mm512_min_ps(a, b); }
FB_SPECIALISED fb_vector fb_vmax(fb_vector a, fb_vector b) { return _mm512_max_ps(a, b); }
FB_SPECIALISED fb_mask fb_vboth(fb_mask a, fb_mask b) { return a & b; }

FB_SPECIALISED fb_mask fb_vless(fb_vector a, fb_vector b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}

FB_SPECIALISED fb_vector fb_vselect(fb_mask mask, fb_vector a, fb_vector b) {
  return _mm512_mask_blend_ps(mask, b, a);
}

FB_SPECIALISED fb_mask fb_vbelow(fb_words a, fb_words b) {
  return _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b);
}

FB_SPECIALISED bool fb_vany_zero(fb_words a) {
  return _mm512_testn_epi32_mask((__m512i)a, (__m512i)a);
}

FB_SPECIALISED fb_octet fb_voctet(const float eight[8]) {
  return _mm512_broadcast_f32x8(_mm256_loadu_ps(eight));
}

FB_SPECIALISED fb_vector fb_vpick(fb_octet octet, fb_words index) {
  return _mm512_permutexvar_ps((__m512i)index, octet);
}

FB_SPECIALISED fb_vector fb_vgather(const void* table, fb_words index) {
  return _mm512_i32gather_ps((__m512i)index, table, 4);
}

FB_SPECIALISED fb_words fb_vsum_bytes(fb_words a) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)a, _mm512_set1_epi8(1));
  return (fb_words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

FB_SPECIALISED fb_words fb_vload_codes(const uint8_t* codes) {
  return (fb_words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void*)codes));
}

FB_SPECIALISED void fb_vstore_codes(uint8_t* codes, fb_words a) {
  _mm_storeu_si128((void*)codes, _mm512_cvtepi32_epi8((__m512i)a));
}

FB_SPECIALISED fb_words fb_vload_signed(const uint8_t* codes) {
  return (fb_words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void*)codes));
}

FB_SPECIALISED fb_vector fb_vload_e4m3(const uint8_t* codes) {
  const __m256i bits =
      _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const void*)codes)), 7);
  const __m256i carry = _mm256_add_epi16(bits, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000);
  return _mm512_cvtph_ps(bits ^ carry) * 256.0f;
}

#endif
