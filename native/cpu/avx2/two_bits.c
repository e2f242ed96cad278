/* The kernels of planes.h for ternary codes, whose blocks have 256 columns, and for one row of x
 * and Q2_K.
 *
 * The plane needs no shuffle: byte i of lane l of register 4h + j is column 128h + 16l + 4i + j.
 * What needs no codes is done first, since the chain that follows the products sets the pace. */
#include "cpu/avx2/runs.h"

enum { STREAMS = 2, HALF = STEP / 2, BLOCK = 16 };

typedef struct x_step {
  x_bytes bytes;
  fb_vector sums[2]; /* that meet Q2_K's mins, or in the first what the lowest level adds */
} x_step;

/* Q2_K's mins are not shifted down. Lane l of register r has the one that is l / 2 nibbles up:
 * that of block 8 * (l % 2) + 4r + l / 2. */
static const fb_words MIN_MASKS = {0xf, 0xf, 0xf0, 0xf0, 0xf00, 0xf00, 0xf000, 0xf000};

FB_SPECIALISED bool pack_as(const fb_planes_format* f, const void* x, int64_t cols, int m,
                            x_step* out, fb_dtype dtype) {
  for (int64_t col = 0; col < cols; col += STEP, out += m) {
    for (int lane = 0; lane < FB_LANES; lane++) {
      fb_vector values[4], sum;
      FB_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const int64_t first = col + lane * BLOCK + 4 * i;
        const fb_vector low = fb_vload(x, first, dtype), high = fb_vload(x, first + HALF, dtype);
        values[i] = _mm256_permute2f128_ps(low, high, 0x20);
        values[i + 1] = _mm256_permute2f128_ps(low, high, 0x31);
      }
      if (!round_lane(values, lane, &out->bytes, &sum)) return false;
      sum = _mm256_hadd_ps(sum, sum), sum = _mm256_hadd_ps(sum, sum);
      if (f->is_nested)
        for (int h = 0; h < 2; h++)
          out->sums[lane / 4][lane % 4 * 2 + h] = sum[4 * h] / (float)(1 << lane % 4 * 4);
      else
        out->sums[0][lane] = (sum[0] + sum[4]) * f->lowest;
    }
    transpose_lanes(&out->bytes);
    out->bytes.scales *= f->step;
  }
  return true;
}

static bool pack(const fb_planes_format* format, const void* x, int64_t cols, int m, char* packed,
                 fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, pack_as, format, x, cols, m, (x_step*)packed);
}

FB_SPECIALISED __m256i codes_at(const fb_planes_rows* w, int64_t step, int j) {
  const __m256i bytes = _mm256_loadu_si256((const __m256i*)w->planes[1] + 2 * step + j / 4);
  return _mm256_srli_epi16(bytes, j % 4 * 2) & _mm256_set1_epi8(3);
}

/* One row of x decodes late, to save registers. For more, the streams share each load of x. */
FB_SPECIALISED void add_ternary(const fb_planes_tile* t, int64_t step, const x_step* x, int m,
                                fb_vector* sums) {
  __m256i codes[STREAMS][REGISTERS];
  FB_UNROLL
  for (int i = 0; i < STREAMS * REGISTERS; i++)
    if (m > 1) codes[i % STREAMS][i / STREAMS] = codes_at(&t->w[i % STREAMS], step, i / STREAMS);
  for (int row = 0; row < m; row++, x++, sums += STREAMS) {
    pairs found[STREAMS] = {0};
    fb_vector factors[STREAMS];
    FB_UNROLL
    for (int s = 0; s < STREAMS; s++) {
      const fb_vector scale = fb_vset(((const float*)t->w[s].scales.values)[step]);
      sums[s] = fb_vfma(x->sums[0], scale, sums[s]), factors[s] = x->bytes.scales * scale;
      __asm__ volatile("" : "+x"(factors[s]));
    }
    FB_UNROLL
    for (int j = 0; j < REGISTERS; j++) {
      pairs loaded = register_of(&x->bytes, j);
      if (m > 1) __asm__ volatile("" : "+x"(loaded.high), "+x"(loaded.low));
      FB_UNROLL
      for (int s = 0; s < STREAMS; s++)
        add_pairs(&found[s], m > 1 ? codes[s][j] : codes_at(&t->w[s], step, j), loaded);
    }
    FB_UNROLL
    for (int s = 0; s < STREAMS; s++)
      sums[s] = fb_vfma(fb_vfrom_integers(whole_dots(found[s])), factors[s], sums[s]);
  }
}

FB_SPECIALISED fb_words nibbles_of(fb_planes_numbers numbers, int64_t step) {
  const uint8_t* bytes = (const uint8_t*)numbers.values + step * (STEP / BLOCK / 2);
  fb_prefetch(bytes, AHEAD / BLOCK / 2);
  return (fb_words)_mm256_broadcastq_epi64(_mm_loadl_epi64((const void*)bytes));
}

/* The blocks' scales multiply as integers, where the pairs are widened. */
FB_SPECIALISED fb_vector add_q2_k(const fb_planes_rows* w, int64_t step, const x_step* x,
                                  fb_vector sum) {
  /* A byte each: the even blocks', and then the odd ones'. */
  const fb_words scales = nibbles_of(w->scales, step) >> (fb_vcount_from(0) & 2) * 2 & 0x0f0f0f0f;
  const fb_words mins = nibbles_of(w->offsets, step);
  fb_vector offsets = fb_vfma(fb_vfrom_integers(mins & MIN_MASKS), x->sums[0],
                              fb_vfrom_integers(mins >> 16 & MIN_MASKS) * x->sums[1]);
  fb_vector factor = x->bytes.scales * w->scales.factors[step];
  fb_words dots = {0};
  __asm__ volatile("" : "+x"(offsets), "+x"(factor));
  FB_UNROLL
  for (int h = 0; h < 2; h++) {
    pairs found = {0};
    FB_UNROLL
    for (int j = 4 * h; j < 4 * h + 4; j++)
      add_pairs(&found, codes_at(w, step, j), register_of(&x->bytes, j));
    const fb_words byte = (fb_words){0, 8, 1, 9, 2, 10, 3, 11} + 4 * (uint32_t)h;
    const __m256i scale =
        _mm256_shuffle_epi8((__m256i)scales, (__m256i)(byte * 0x10001 | 0x80008000));
    dots += (fb_words)_mm256_madd_epi16(found.high, _mm256_slli_epi16(scale, 8)) +
            (fb_words)_mm256_madd_epi16(found.low, scale);
  }
  sum = fb_vfma(fb_vfrom_integers(dots), factor,
                fb_vfma(offsets, fb_vset(w->offsets.factors[step]), sum));
  __asm__ volatile("" : "+x"(sum)::"memory"); /* or x is kept for the next stream, and spilled */
  return sum;
}

FB_SPECIALISED void multiply_as(const fb_planes_tile t, int m, fb_vector* sums, bool is_nested) {
  for (int64_t row = 0, step = 0; row < t.rows; row++) {
    const x_step* x = (const x_step*)t.x;
    for (int i = 0; i < m * STREAMS; i++) sums[i] = fb_vset(0);
    for (const int64_t end = step + t.cols / STEP; step < end; step++, x += m) {
      FB_UNROLL
      for (int s = 0; s < STREAMS; s++)
        fb_prefetch(t.w[s].planes[1], step * (STEP / 4) + AHEAD / 4);
      FB_UNROLL
      for (int s = 0; s < STREAMS; s++)
        if (is_nested) sums[s] = add_q2_k(&t.w[s], step, x, sums[s]);
      if (!is_nested) add_ternary(&t, step, x, m, sums);
    }
    for (int i = 0; i < m * STREAMS; i++) t.sums[i * t.sum_stride + row] = fb_vsum(sums[i]);
  }
}

static void multiply(const fb_planes_tile* tile) {
  fb_vector one[STREAMS], many[FB_PLANES_ROWS * STREAMS];
  if (tile->format->is_nested)
    multiply_as(*tile, 1, one, true);
  else if (tile->m <= 1)
    multiply_as(*tile, 1, one, false);
  else
    multiply_as(*tile, tile->m, many, false);
}

const fb_planes_kernels fb_planes_two_bits_avx2 = {STEP, sizeof(x_step), STREAMS,  2,
                                                   3.5,  pack,           multiply, NULL};
