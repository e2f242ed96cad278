/* x for the kernels of planes.h whose step is 256 columns. A lane has 32 of them under one scale,
 * which halves the work on sums and scales. */
#include "cpu/avx2/words.h"
#include "cpu/planes.h"

enum { STEP = 256, REGISTERS = 8, X_ONE = 127 * 256, AHEAD = 8192 };

typedef struct x_bytes {
  fb_vector high[REGISTERS], low[REGISTERS]; /* signed */
  fb_vector scales;
} x_bytes;

/* Each 16 bytes, as four rows of four. */
FB_SPECIALISED __m256i transposed(__m256i bytes) {
  const __m128i order = _mm_setr_epi32(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703);
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

FB_SPECIALISED fb_vector as_bytes(const __m256i n[4]) {
  return (fb_vector)transposed(
      _mm256_packs_epi16(_mm256_packs_epi32(n[0], n[1]), _mm256_packs_epi32(n[2], n[3])));
}

/* Element j of values[i] is to be byte i of register j, once `transpose_lanes` has followed. `sum`
 * gets what the four then add up to. False if fixed point cannot serve them. */
FB_SPECIALISED bool round_lane(const fb_vector values[4], int lane, x_bytes* out, fb_vector* sum) {
  fb_vector top = fb_vset(0), total = top;
  FB_UNROLL
  for (int i = 0; i < 4; i++) top = fb_vmax_magnitude(top, values[i]);
  const float largest = fb_vlargest(top);
  if (!fb_lane_fits(largest)) return false;
  __m256i high[4], low[4];
  FB_UNROLL
  for (int i = 0; i < 4; i++) {
    const __m256i n = _mm256_cvtps_epi32(values[i] * (largest != 0 ? X_ONE / largest : 0));
    high[i] = _mm256_srai_epi32(_mm256_add_epi32(n, _mm256_set1_epi32(128)), 8);
    low[i] = _mm256_sub_epi32(n, _mm256_slli_epi32(high[i], 8));
    total += _mm256_cvtepi32_ps(n);
  }
  out->high[lane] = as_bytes(high), out->low[lane] = as_bytes(low);
  out->scales[lane] = largest / X_ONE;
  *sum = total * (largest / X_ONE);
  return true;
}

FB_SPECIALISED void transpose_lanes(x_bytes* x) { fb_vtranspose(x->high), fb_vtranspose(x->low); }

typedef struct pairs {
  __m256i high, low;
} pairs;

FB_SPECIALISED pairs register_of(const x_bytes* x, int j) {
  return (pairs){(__m256i)x->high[j], (__m256i)x->low[j]};
}

/* The asm keeps the compiler from taking one sum first, which would spill the codes. */
FB_SPECIALISED void add_pairs(pairs* sums, __m256i codes, pairs x) {
  sums->high = _mm256_add_epi16(sums->high, _mm256_maddubs_epi16(codes, x.high));
  sums->low = _mm256_add_epi16(sums->low, _mm256_maddubs_epi16(codes, x.low));
  __asm__("" : "+x"(sums->high), "+x"(sums->low));
}

FB_SPECIALISED fb_words whole_dots(pairs sums) {
  return (fb_words)_mm256_madd_epi16(sums.high, _mm256_set1_epi16(256)) +
         (fb_words)_mm256_madd_epi16(sums.low, _mm256_set1_epi16(1));
}
