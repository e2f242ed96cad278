/* The kernels of floats.h and the float32 tile of panel.h. The including file supplies its vector.h
 * and the tiles that fill its registers: TILE_OUTPUTS by TILE_VECTORS for panels, and STREAM_X rows
 * of x for streaming. */
#include "cpu/floats.h"
#include "cpu/panel.h"

#define LOAD(array, index) fb_vload(array, index, FB_FLOAT32)
#define STORE(array, index, value) fb_vstore(array, index, value, FB_FLOAT32)

FB_SPECIALISED void widen_as(const void* from, float* to, int64_t count, fb_dtype dtype) {
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) STORE(to, i, fb_vload(from, i, dtype));
  for (; i < count; i++) to[i] = fb_load(from, i, dtype);
}

static void widen(const void* from, float* to, int64_t count, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, widen_as, from, to, count);
}

FB_SPECIALISED void narrow_as(const float* from, const float* addend, void* to, int64_t count,
                              fb_dtype dtype) {
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES)
    fb_vstore(to, i, addend ? fb_vadd(LOAD(from, i), LOAD(addend, i)) : LOAD(from, i), dtype);
  for (; i < count; i++) fb_store(to, i, addend ? from[i] + addend[i] : from[i], dtype);
}

static void narrow(const float* from, const float* addend, void* to, int64_t count,
                   fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, narrow_as, from, addend, to, count);
}

FB_SPECIALISED void transpose_as(const void* from, int64_t from_stride, float* to,
                                 int64_t to_stride, int64_t rows, int64_t cols, fb_dtype dtype) {
  const int64_t whole_rows = rows & -FB_LANES, whole_cols = cols & -FB_LANES;
  for (int64_t i = 0; i < whole_rows; i += FB_LANES)
    for (int64_t j = 0; j < whole_cols; j += FB_LANES) {
      fb_vector square[FB_LANES];
      FB_UNROLL
      for (int r = 0; r < FB_LANES; r++)
        square[r] = fb_vload(from, (i + r) * from_stride + j, dtype);
      fb_vtranspose(square);
      FB_UNROLL
      for (int r = 0; r < FB_LANES; r++) STORE(to, (j + r) * to_stride + i, square[r]);
    }
  for (int64_t i = 0; i < rows; i++)
    for (int64_t j = i < whole_rows ? whole_cols : 0; j < cols; j++)
      to[j * to_stride + i] = fb_load(from, i * from_stride + j, dtype);
}

static void transpose(const void* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t cols, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, transpose_as, from, from_stride, to, to_stride, rows, cols);
}

static float largest(const float* values, int64_t count) {
  /* A core draws more from memory at several places than at one. */
  enum { LINE = 16, STREAMS = 4, PREFETCH_BYTES = 1024 };
  const int64_t share = count / STREAMS & -LINE;
  fb_vector top = fb_vset(0);
  for (int64_t at = 0; at < share; at += LINE) {
    FB_UNROLL
    for (int stream = 0; stream < STREAMS; stream++) {
      const float* line = values + stream * share + at;
      fb_prefetch(line, PREFETCH_BYTES);
      FB_UNROLL
      for (int lane = 0; lane < LINE; lane += FB_LANES)
        top = fb_vmax_magnitude(top, LOAD(line, lane));
    }
  }
  float result = fb_vlargest(top);
  for (int64_t i = STREAMS * share; i < count; i++) result = fb_max_magnitude(result, values[i]);
  return result;
}

FB_SPECIALISED void dots_of(const float* w, const float* x, int64_t x_stride, int64_t count,
                            float* sums, int m) {
  fb_vector partial[STREAM_X * FB_STREAM_ROWS];
  FB_UNROLL
  for (int at = 0; at < m * FB_STREAM_ROWS; at++) partial[at] = fb_vset(0);
  for (int64_t k = 0; k < count; k += FB_LANES) {
    FB_UNROLL
    for (int at = 0; at < m * FB_STREAM_ROWS; at++)
      partial[at] = fb_vfma(LOAD(w, at % FB_STREAM_ROWS * FB_STREAM_WIDTH + k),
                            LOAD(x, at / FB_STREAM_ROWS * x_stride + k), partial[at]);
  }
  FB_UNROLL
  for (int at = 0; at < m * FB_STREAM_ROWS; at++) sums[at] += fb_vsum(partial[at]);
}

static void dots(const float* w, const float* x, int64_t x_stride, int64_t m, int64_t count,
                 float* sums) {
  int64_t i = 0;
  for (; i + STREAM_X <= m; i += STREAM_X)
    dots_of(w, x + i * x_stride, x_stride, count, sums + i * FB_STREAM_ROWS, STREAM_X);
  for (; i < m; i++) dots_of(w, x + i * x_stride, x_stride, count, sums + i * FB_STREAM_ROWS, 1);
}

FB_SPECIALISED void accumulate_of(const float* w, const float* x, int64_t x_stride, int64_t count,
                                  float* sums, int m) {
  fb_vector factors[STREAM_X * FB_STREAM_ROWS];
  FB_UNROLL
  for (int at = 0; at < m * FB_STREAM_ROWS; at++)
    factors[at] = fb_vset(x[at / FB_STREAM_ROWS * x_stride + at % FB_STREAM_ROWS]);
  for (int64_t k = 0; k < count; k += FB_LANES) {
    fb_vector rows[FB_STREAM_ROWS];
    FB_UNROLL
    for (int j = 0; j < FB_STREAM_ROWS; j++) rows[j] = LOAD(w, j * FB_STREAM_WIDTH + k);
    FB_UNROLL
    for (int i = 0; i < m; i++) {
      fb_vector sum = LOAD(sums, i * FB_STREAM_WIDTH + k);
      FB_UNROLL
      for (int j = 0; j < FB_STREAM_ROWS; j++)
        sum = fb_vfma(rows[j], factors[i * FB_STREAM_ROWS + j], sum);
      STORE(sums, i * FB_STREAM_WIDTH + k, sum);
    }
  }
}

static void accumulate(const float* w, const float* x, int64_t x_stride, int64_t m, int64_t count,
                       float* sums) {
  int64_t i = 0;
  for (; i + STREAM_X <= m; i += STREAM_X)
    accumulate_of(w, x + i * x_stride, x_stride, count, sums + i * FB_STREAM_WIDTH, STREAM_X);
  for (; i < m; i++)
    accumulate_of(w, x + i * x_stride, x_stride, count, sums + i * FB_STREAM_WIDTH, 1);
}

#define ADD_PRODUCT fb_vfma
#include "cpu/generic/panel_tile.h"

const fb_float_kernels FB_NAMED(fb_floats) = {FB_LANES, widen, narrow,    transpose,
                                              largest,  dots,  accumulate};

#define FMA_NANOSECONDS 0.2

const fb_panel_kernels FB_NAMED(fb_panel) = {.element = FB_FLOAT32,
                                             .group = 1,
                                             .group_words = 1,
                                             .tile_outputs = TILE_OUTPUTS,
                                             .tile_rows = TILE_ROWS,
                                             .panel_outputs = PANEL_OUTPUTS,
                                             .word_nanoseconds = TILE_SIZE * FMA_NANOSECONDS,
                                             .tile = tile};
