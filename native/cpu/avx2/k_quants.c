/* The kernel of planes.h for one row of x and Q4_K or Q5_K, whose blocks have 32 columns.
 *
 * A lane has a whole block. Byte i of a lane of register j is its column 8i + j. The lanes have the
 * even blocks first. */
#include "cpu/avx2/runs.h"

enum { BLOCK = 32 };

typedef struct x_step {
  x_bytes bytes;
  fb_vector sums;
} x_step;

static const fb_words BLOCK_OF_LANE = {0, 2, 4, 6, 1, 3, 5, 7};

FB_SPECIALISED bool pack_as(const void* x, int64_t cols, x_step* out, fb_dtype dtype) {
  for (int64_t col = 0; col < cols; col += STEP, out++) {
    for (int lane = 0; lane < FB_LANES; lane++) {
      fb_vector values[4], sum;
      FB_UNROLL
      for (int i = 0; i < 4; i++)
        values[i] = fb_vload(x, col + BLOCK_OF_LANE[lane] * BLOCK + i * FB_LANES, dtype);
      if (!round_lane(values, lane, &out->bytes, &sum)) return false;
      out->sums[lane] = fb_vsum(sum);
    }
    transpose_lanes(&out->bytes);
  }
  return true;
}

static bool pack(const fb_planes_format* format, const void* x, int64_t cols, int m, char* packed,
                 fb_dtype dtype) {
  (void)format, (void)m;
  return FB_WITH_DTYPE(dtype, pack_as, x, cols, (x_step*)packed);
}

/* Register r has the nibbles of registers 2r and 2r + 1. */
FB_SPECIALISED void load_fours(const uint8_t* plane, fb_words out[4]) {
  __m256i rows[4];
  FB_UNROLL
  for (int i = 0; i < 4; i++) rows[i] = transposed(_mm256_loadu_si256((const __m256i*)plane + i));
  const __m256i first[] = {_mm256_unpacklo_epi32(rows[0], rows[1]),
                           _mm256_unpackhi_epi32(rows[0], rows[1])};
  const __m256i last[] = {_mm256_unpacklo_epi32(rows[2], rows[3]),
                          _mm256_unpackhi_epi32(rows[2], rows[3])};
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    out[2 * i] = (fb_words)_mm256_unpacklo_epi64(first[i], last[i]);
    out[2 * i + 1] = (fb_words)_mm256_unpackhi_epi64(first[i], last[i]);
  }
}

/* Each lane's scale or min, but for its factor. */
FB_SPECIALISED fb_vector by_lane(fb_planes_numbers numbers, int64_t step) {
  const uint8_t* bytes = (const uint8_t*)numbers.values + step * FB_LANES;
  const __m256i eight = _mm256_broadcastq_epi64(_mm_loadl_epi64((const void*)bytes));
  fb_prefetch(bytes, AHEAD / BLOCK);
  return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(eight, (__m256i)(BLOCK_OF_LANE | 0x80808000)));
}

FB_SPECIALISED float multiply_row(const fb_planes_tile* t, int64_t row, bool has_ones) {
  const int together = has_ones ? 4 : 8; /* registers whose pairs of products fit in 16 bits */
  const fb_planes_rows w = t->w[0];
  const x_step* x = (const x_step*)t->x;
  fb_vector scaled = fb_vset(0), mins = fb_vset(0);
  for (int64_t count = t->cols / STEP, step = row * count; count; count--, step++, x++) {
    const uint8_t *nibbles = w.planes[2] + step * (STEP / 2),
                  *bits = w.planes[0] + step * (STEP / 8);
    fb_words fours[4], ones = {0}, dots = {0};
    load_fours(nibbles, fours);
    fb_prefetch(nibbles, AHEAD / 2), fb_prefetch(nibbles, AHEAD / 2 + FB_CACHE_LINE);
    if (has_ones) {
      ones = (fb_words)_mm256_permutevar8x32_epi32(_mm256_loadu_si256((const void*)bits),
                                                   (__m256i)BLOCK_OF_LANE);
      fb_prefetch(bits, AHEAD / 8);
    }
    FB_UNROLL
    for (int first = 0; first < REGISTERS; first += together) {
      pairs found = {0};
      FB_UNROLL
      for (int j = first; j < first + together; j++) {
        const fb_words fifths = (j < 4 ? ones << (4 - j) : ones >> (j - 4)) & 0x10101010;
        const __m256i codes = (__m256i)((fours[j / 2] >> j % 2 * 4 & 0x0f0f0f0f) | fifths);
        add_pairs(&found, codes, register_of(&x->bytes, j));
      }
      dots += whole_dots(found);
    }
    const fb_vector scales = by_lane(w.scales, step) * fb_vset(w.scales.factors[step]);
    scaled = fb_vfma(fb_vfrom_integers(dots) * x->bytes.scales, scales, scaled);
    mins = fb_vfma(by_lane(w.offsets, step) * fb_vset(w.offsets.factors[step]), x->sums, mins);
  }
  return fb_vsum(scaled + mins);
}

static void multiply(const fb_planes_tile* tile) {
  for (int64_t row = 0; row < tile->rows; row++)
    tile->sums[row] =
        tile->format->bits == 5 ? multiply_row(tile, row, true) : multiply_row(tile, row, false);
}

const fb_planes_kernels fb_planes_k_quants_avx2 = {STEP, sizeof(x_step), 1,        3,
                                                   3,    pack,           multiply, NULL};
