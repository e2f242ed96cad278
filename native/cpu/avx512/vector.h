/* Sixteen float32 lanes. scalar/vector.h describes the names. */
#ifndef FEWBITS_CPU_VECTOR_H
#define FEWBITS_CPU_VECTOR_H

#include <immintrin.h>

#include "cpu/elements.h"

#define FB_NAMED(name) name##_avx512

enum { FB_LANES = 16 };
typedef __m512 fb_vector;

FB_SPECIALISED fb_vector fb_vset(float value) { return _mm512_set1_ps(value); }
FB_SPECIALISED fb_vector fb_vadd(fb_vector a, fb_vector b) { return _mm512_add_ps(a, b); }
FB_SPECIALISED fb_vector fb_vsub(fb_vector a, fb_vector b) { return _mm512_sub_ps(a, b); }
FB_SPECIALISED fb_vector fb_vmul(fb_vector a, fb_vector b) { return _mm512_mul_ps(a, b); }
FB_SPECIALISED fb_vector fb_vdiv(fb_vector a, fb_vector b) { return _mm512_div_ps(a, b); }
FB_SPECIALISED fb_vector fb_vsqrt(fb_vector a) { return _mm512_sqrt_ps(a); }

FB_SPECIALISED fb_vector fb_vfma(fb_vector a, fb_vector b, fb_vector c) {
  return _mm512_fmadd_ps(a, b, c);
}

FB_SPECIALISED fb_vector fb_vmax_magnitude(fb_vector largest, fb_vector a) {
  return _mm512_castsi512_ps(
      _mm512_max_epi32(_mm512_castps_si512(largest), _mm512_castps_si512(_mm512_abs_ps(a))));
}

FB_SPECIALISED float fb_vsum(fb_vector a) { return _mm512_reduce_add_ps(a); }

FB_SPECIALISED float fb_vlargest(fb_vector a) {
  return fb_bits_float((uint32_t)_mm512_reduce_max_epi32(_mm512_castps_si512(a)));
}

FB_SPECIALISED fb_vector fb_vload(const void* array, int64_t index, fb_dtype dtype) {
  if (dtype == FB_FLOAT32) return _mm512_loadu_ps((const float*)array + index);
  const __m256i bits = _mm256_loadu_si256(fb_at(array, index, dtype));
  if (dtype == FB_FLOAT16) return _mm512_cvtph_ps(bits);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

/* The lanes rounded to a 16-bit dtype. The BF16 extension's conversion would flush subnormals. */
FB_SPECIALISED __m256i fb_vnarrow(fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT16) return _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT);
  const __m512i bits = _mm512_castps_si512(a);
  const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  __m512i rounded = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
  rounded = _mm512_mask_add_epi32(rounded, odd, bits, _mm512_set1_epi32(0x8000));
  rounded = _mm512_mask_or_epi32(rounded, _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q), bits,
                                 _mm512_set1_epi32(0x400000));
  return _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16));
}

FB_SPECIALISED void fb_vstore(void* array, int64_t index, fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT32)
    _mm512_storeu_ps((float*)array + index, a);
  else
    _mm256_storeu_si256(fb_at(array, index, dtype), fb_vnarrow(a, dtype));
}

FB_SPECIALISED void fb_vtranspose(fb_vector rows[FB_LANES]) {
  fb_vector other[FB_LANES];
  FB_UNROLL
  for (int i = 0; i < FB_LANES; i += 2) {
    other[i] = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
    other[i + 1] = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
  }
  FB_UNROLL
  for (int i = 0; i < FB_LANES; i += 2) {
    const int from = (i & 12) + (i >> 1 & 1);
    rows[i] = _mm512_shuffle_ps(other[from], other[from + 2], 0x44);
    rows[i + 1] = _mm512_shuffle_ps(other[from], other[from + 2], 0xee);
  }
  FB_UNROLL
  for (int i = 0; i < 8; i++) {
    const int at = (i & 3) + (i & 4) * 2;
    other[at] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0x88);
    other[at + 4] = _mm512_shuffle_f32x4(rows[at], rows[at + 4], 0xdd);
  }
  FB_UNROLL
  for (int i = 0; i < 8; i++) {
    rows[i] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(other[i], other[i + 8], 0xdd);
  }
}

#endif
