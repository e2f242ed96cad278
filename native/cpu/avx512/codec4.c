/* Sixteen thresholds or levels fill one register, so each look-up is a single permute. */
#include "cpu/codec4.h"

#include "cpu/avx512/words.h"

typedef struct encoder {
  __m512 thresholds;
  __m512i code_of_rank;
} encoder;

FB_SPECIALISED encoder make_encoder(const fb_code_book* book) {
  return (encoder){_mm512_loadu_ps(book->thresholds),
                   _mm512_cvtepu8_epi32(_mm_loadu_si128((const void*)book->code_of_rank))};
}

FB_SPECIALISED void encode_unit(const encoder* e, const void* values, fb_vector inverse,
                                uint8_t* codes, fb_dtype dtype) {
  FB_UNROLL
  for (int i = 0; i < FB_UNIT; i += FB_LANES) {
    const __m512 u = fb_vmul(fb_vload(values, i, dtype), inverse);
    __m512i rank = _mm512_setzero_si512();
    FB_UNROLL
    for (int step = FB_LEVELS_4BIT / 2; step; step /= 2) {
      const __m512i probe = _mm512_add_epi32(rank, _mm512_set1_epi32(step - 1));
      const __mmask16 above =
          _mm512_cmp_ps_mask(u, _mm512_permutexvar_ps(probe, e->thresholds), _CMP_NLE_UQ);
      rank = _mm512_mask_add_epi32(rank, above, rank, _mm512_set1_epi32(step));
    }
    const __m512i code = _mm512_permutexvar_epi32(rank, e->code_of_rank);
    const __m512i pairs = _mm512_or_si512(_mm512_slli_epi64(code, 4), _mm512_srli_epi64(code, 32));
    _mm_storel_epi64((void*)(codes + i / 2), _mm512_cvtepi64_epi8(pairs));
  }
}

/* The block's sixteen values in the dtype; twice over if they are 16-bit. */
typedef __m512i decoder;

FB_SPECIALISED decoder make_decoder(const float* levels, float scale, fb_dtype dtype) {
  const __m512 values = fb_vmul(_mm512_loadu_ps(levels), fb_vset(scale));
  if (dtype == FB_FLOAT32) return _mm512_castps_si512(values);
  return _mm512_broadcast_i64x4(fb_vnarrow(values, dtype));
}

/* Each byte goes to two lanes and the first shifts it. Permutes ignore an index's upper bits. */
FB_SPECIALISED void decode_unit(const decoder* values, const uint8_t* codes, void* out,
                                fb_dtype dtype) {
  const __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const void*)codes));
  if (dtype != FB_FLOAT32) {
    const __m512i order =
        _mm512_setr_epi32(0x00000, 0x10001, 0x20002, 0x30003, 0x40004, 0x50005, 0x60006, 0x70007,
                          0x80008, 0x90009, 0xa000a, 0xb000b, 0xc000c, 0xd000d, 0xe000e, 0xf000f);
    const __m512i index =
        _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, order), _mm512_set1_epi32(4));
    _mm512_storeu_si512(out, _mm512_permutexvar_epi16(index, *values));
    return;
  }
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m512i order =
        _mm512_add_epi32(_mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7),
                         _mm512_set1_epi32(8 * i));
    const __m512i index =
        _mm512_srlv_epi32(_mm512_shuffle_epi8(bytes, order), _mm512_set1_epi64(4));
    _mm512_storeu_si512((float*)out + i * FB_LANES, _mm512_permutexvar_epi32(index, *values));
  }
}

#include "cpu/generic/codec4.h"
