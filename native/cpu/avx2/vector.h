/* Eight float32 lanes. scalar/vector.h describes the names. */
#ifndef FEWBITS_CPU_VECTOR_H
#define FEWBITS_CPU_VECTOR_H

#include <immintrin.h>

#include "cpu/elements.h"

#define FB_NAMED(name) name##_avx2

enum { FB_LANES = 8 };
typedef __m256 fb_vector;

FB_SPECIALISED fb_vector fb_vset(float value) { return _mm256_set1_ps(value); }
FB_SPECIALISED fb_vector fb_vadd(fb_vector a, fb_vector b) { return _mm256_add_ps(a, b); }
FB_SPECIALISED fb_vector fb_vsub(fb_vector a, fb_vector b) { return _mm256_sub_ps(a, b); }
FB_SPECIALISED fb_vector fb_vmul(fb_vector a, fb_vector b) { return _mm256_mul_ps(a, b); }
FB_SPECIALISED fb_vector fb_vdiv(fb_vector a, fb_vector b) { return _mm256_div_ps(a, b); }
FB_SPECIALISED fb_vector fb_vsqrt(fb_vector a) { return _mm256_sqrt_ps(a); }

FB_SPECIALISED fb_vector fb_vfma(fb_vector a, fb_vector b, fb_vector c) {
  return _mm256_fmadd_ps(a, b, c);
}

FB_SPECIALISED fb_vector fb_vmax_magnitude(fb_vector largest, fb_vector a) {
  const __m256i size =
      _mm256_and_si256(_mm256_castps_si256(a), _mm256_set1_epi32(FB_MAGNITUDE_MASK));
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(largest), size));
}

FB_SPECIALISED float fb_vsum(fb_vector a) {
  __m128 sum = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
  sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
  return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
}

FB_SPECIALISED float fb_vlargest(fb_vector a) {
  const __m256i bits = _mm256_castps_si256(a);
  __m128i top = _mm_max_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4e));
  return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(top, _mm_shuffle_epi32(top, 0xb1))));
}

FB_SPECIALISED fb_vector fb_vload(const void* array, int64_t index, fb_dtype dtype) {
  if (dtype == FB_FLOAT32) return _mm256_loadu_ps((const float*)array + index);
  const __m128i bits = _mm_loadu_si128(fb_at(array, index, dtype));
  if (dtype == FB_FLOAT16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

/* The lanes rounded to a 16-bit dtype. */
FB_SPECIALISED __m128i fb_vnarrow(fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT16) return _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT);
  const __m256i bits = _mm256_castps_si256(a);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
  const __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x400000));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(a, a, _CMP_UNORD_Q));
  const __m256i high = _mm256_srli_epi32(_mm256_blendv_epi8(rounded, quiet, is_nan), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1));
}

FB_SPECIALISED void fb_vstore(void* array, int64_t index, fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT32)
    _mm256_storeu_ps((float*)array + index, a);
  else
    _mm_storeu_si128(fb_at(array, index, dtype), fb_vnarrow(a, dtype));
}

FB_SPECIALISED void fb_vtranspose(fb_vector rows[FB_LANES]) {
  fb_vector pairs[FB_LANES], quads[FB_LANES];
  FB_UNROLL
  for (int i = 0; i < FB_LANES; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  FB_UNROLL
  for (int i = 0; i < FB_LANES; i += 2) {
    const int from = (i & 4) + (i >> 1 & 1);
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  FB_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#endif
