#include "cpu/avx512/vector.h"

enum { DOT_X = 6 };

FB_SPECIALISED fb_vector load_codes(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from)));
}

FB_SPECIALISED fb_vector load_sums(const int32_t* from) {
  return _mm512_cvtepi32_ps(_mm512_loadu_si512(from));
}

FB_SPECIALISED void store_codes(int8_t* to, fb_vector a) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)));
}

FB_SPECIALISED fb_vector drop_outliers(fb_vector a, fb_vector limit) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(_mm512_abs_ps(a), limit, _CMP_NGE_UQ), a);
}

FB_SPECIALISED fb_vector butterfly(fb_vector a, fb_vector partners, __mmask16 upper) {
  return fb_vfma(a, _mm512_mask_blend_ps(upper, fb_vset(1), fb_vset(-1)), partners);
}

FB_SPECIALISED fb_vector rotate_lanes(fb_vector a) {
  a = butterfly(a, _mm512_permute_ps(a, 0xb1), 0xaaaa);
  a = butterfly(a, _mm512_permute_ps(a, 0x4e), 0xcccc);
  a = butterfly(a, _mm512_shuffle_f32x4(a, a, 0xb1), 0xf0f0);
  return butterfly(a, _mm512_shuffle_f32x4(a, a, 0x4e), 0xff00);
}

#include "cpu/generic/int8.h"
