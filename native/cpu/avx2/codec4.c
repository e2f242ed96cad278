/* Encoding is a binary search of the thresholds, eight values at a time. Decoding looks up each
 * byte of the result with a byte shuffle, which AVX2 does much faster than a sixteen-way permute.
 */
#include "cpu/codec4.h"

#include "cpu/avx2/words.h"

FB_SPECIALISED __m256i both_halves(const void* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes));
}

typedef struct encoder {
  __m256 first, second, third, fourth; /* the thresholds that each step of the search may meet */
  __m256i code_of_rank;
} encoder;

FB_SPECIALISED encoder make_encoder(const fb_code_book* book) {
  const float* t = book->thresholds;
  return (encoder){fb_vset(t[7]), _mm256_setr_ps(t[3], t[11], 0, 0, t[3], t[11], 0, 0),
                   _mm256_setr_ps(t[1], t[5], t[9], t[13], t[1], t[5], t[9], t[13]),
                   _mm256_setr_ps(t[0], t[2], t[4], t[6], t[8], t[10], t[12], t[14]),
                   both_halves(book->code_of_rank)};
}

FB_SPECIALISED __m256i append_bit(__m256i rank, __m256 u, __m256 threshold) {
  const __m256i above = _mm256_castps_si256(_mm256_cmp_ps(u, threshold, _CMP_NLE_UQ));
  return _mm256_sub_epi32(_mm256_add_epi32(rank, rank), above);
}

FB_SPECIALISED void encode_unit(const encoder* e, const void* values, fb_vector inverse,
                                uint8_t* codes, fb_dtype dtype) {
  __m256i ranks[4];
  FB_UNROLL
  for (int i = 0; i < 4; i++) {
    const __m256 u = fb_vmul(fb_vload(values, i * FB_LANES, dtype), inverse);
    __m256i rank = append_bit(_mm256_setzero_si256(), u, e->first);
    rank = append_bit(rank, u, _mm256_permutevar_ps(e->second, rank));
    rank = append_bit(rank, u, _mm256_permutevar_ps(e->third, rank));
    ranks[i] = append_bit(rank, u, _mm256_permutevar8x32_ps(e->fourth, rank));
  }
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(ranks[0], ranks[1]),
                                           _mm256_packs_epi32(ranks[2], ranks[3]));
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_shuffle_epi8(e->code_of_rank, bytes), _mm256_set1_epi16(0x0110));
  const __m256i packed = _mm256_packus_epi16(pairs, pairs);
  _mm_storeu_si128((__m128i*)codes, _mm_unpacklo_epi16(_mm256_castsi256_si128(packed),
                                                       _mm256_extracti128_si256(packed, 1)));
}

/* Byte planes: four of the levels, which are scaled afterwards, or two of the finished values. */
typedef struct decoder {
  __m256i planes[4];
  __m256 scale;
} decoder;

FB_SPECIALISED decoder make_decoder(const float* levels, float scale, fb_dtype dtype) {
  decoder d = {.scale = fb_vset(scale)};
  if (dtype == FB_FLOAT32) {
    const __m256i transpose = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    const __m256i low = _mm256_shuffle_epi8(_mm256_loadu_si256((const void*)levels), transpose);
    const __m256i high =
        _mm256_shuffle_epi8(_mm256_loadu_si256((const void*)(levels + FB_LANES)), transpose);
    const __m256i first = _mm256_permute2x128_si256(low, high, 0x20),
                  second = _mm256_permute2x128_si256(low, high, 0x31);
    const __m256i early = _mm256_unpacklo_epi32(first, second),
                  late = _mm256_unpackhi_epi32(first, second);
    d.planes[0] = _mm256_permute4x64_epi64(early, 0x88);
    d.planes[1] = _mm256_permute4x64_epi64(early, 0xdd);
    d.planes[2] = _mm256_permute4x64_epi64(late, 0x88);
    d.planes[3] = _mm256_permute4x64_epi64(late, 0xdd);
    return d;
  }
  const __m128i split = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  __m128i halves[2];
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    const __m256 values = fb_vmul(_mm256_loadu_ps(levels + i * FB_LANES), d.scale);
    halves[i] = _mm_shuffle_epi8(fb_vnarrow(values, dtype), split);
  }
  d.planes[0] = _mm256_broadcastsi128_si256(_mm_unpacklo_epi64(halves[0], halves[1]));
  d.planes[1] = _mm256_broadcastsi128_si256(_mm_unpackhi_epi64(halves[0], halves[1]));
  return d;
}

/* One code per byte, placed so that the unpacks of decode_unit end in natural order. */
FB_SPECIALISED __m256i spread_codes(const uint8_t* codes, fb_dtype dtype) {
  enum { Z = -256 }; /* a word whose high byte selects zero */
  const __m256i order =
      dtype == FB_FLOAT32 ? _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
                          : _mm256_setr_epi16(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
  const __m256i words =
      _mm256_shuffle_epi8(both_halves(codes), _mm256_or_si256(order, _mm256_set1_epi16(Z)));
  return _mm256_srli_epi16(_mm256_mullo_epi16(words, _mm256_set1_epi16(0x1001)), 4);
}

FB_SPECIALISED void decode_unit(const decoder* d, const uint8_t* codes, void* out, fb_dtype dtype) {
  const __m256i index = spread_codes(codes, dtype);
  __m256i words[2][2];
  FB_UNROLL
  for (int i = 0; i < fb_dtype_bytes(dtype) / 2; i++) {
    const __m256i low = _mm256_shuffle_epi8(d->planes[2 * i], index);
    const __m256i high = _mm256_shuffle_epi8(d->planes[2 * i + 1], index);
    words[i][0] = _mm256_unpacklo_epi8(low, high);
    words[i][1] = _mm256_unpackhi_epi8(low, high);
  }
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    if (dtype != FB_FLOAT32) {
      _mm256_storeu_si256((__m256i*)out + i, words[0][i]);
      continue;
    }
    const __m256 first = _mm256_castsi256_ps(_mm256_unpacklo_epi16(words[0][i], words[1][i]));
    const __m256 second = _mm256_castsi256_ps(_mm256_unpackhi_epi16(words[0][i], words[1][i]));
    fb_vstore(out, 2 * i * FB_LANES, fb_vmul(first, d->scale), dtype);
    fb_vstore(out, (2 * i + 1) * FB_LANES, fb_vmul(second, d->scale), dtype);
  }
}

#include "cpu/generic/codec4.h"
