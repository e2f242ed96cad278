/* The kernels of layers.h. The including file supplies its vector.h. */
#include "cpu/floats.h"
#include "cpu/layers.h"

enum {
  STREAMS = 4, /* a core draws more from memory at several places than at one */
  TILE = 3,    /* rows of x that share a load */
  AHEAD_BYTES = 1024
};

#define LOAD(array, index) fb_vload(array, index, FB_FLOAT32)
#define STORE(array, index, value) fb_vstore(array, index, value, FB_FLOAT32)

/* Calls function(arguments..., m) with m, from 1 to TILE, as a constant. */
#define WITH_TILE(m, function, ...)          \
  ((m) >= TILE ? function(__VA_ARGS__, TILE) \
   : (m) == 2  ? function(__VA_ARGS__, 2)    \
               : function(__VA_ARGS__, 1))

/* Rows `first`, `first + spacing` and so on. */
FB_SPECIALISED void dot_tile(const fb_rows* rows, int64_t first, int64_t spacing, const float* x,
                             float* dots, fb_dtype dtype, int m) {
  const int64_t size = rows->size, whole = size & -FB_LANES;
  const void* each[STREAMS];
  fb_vector sums[STREAMS * TILE];
  FB_UNROLL
  for (int at = 0; at < STREAMS * m; at++) {
    each[at / m] = fb_at(rows->first, (first + at / m * spacing) * rows->stride, dtype);
    sums[at] = fb_vset(0);
  }
  for (int64_t k = 0; k < whole; k += FB_LANES) {
    FB_UNROLL
    for (int s = 0; s < STREAMS; s++) {
      const fb_vector stored = fb_vload(each[s], k, dtype);
      if (FB_LANES > 1) fb_prefetch(fb_at(each[s], k, dtype), AHEAD_BYTES);
      FB_UNROLL
      for (int i = 0; i < m; i++)
        sums[s * m + i] = fb_vfma(stored, LOAD(x, i * size + k), sums[s * m + i]);
    }
  }
  FB_UNROLL
  for (int at = 0; at < STREAMS * m; at++)
    dots[at % m * rows->count + first + at / m * spacing] = fb_vsum(sums[at]);
  for (int64_t k = whole; k < size; k++)
    for (int at = 0; at < (spacing ? STREAMS : 1) * m; at++)
      dots[at % m * rows->count + first + at / m * spacing] +=
          fb_load(each[at / m], k, dtype) * x[at % m * size + k];
}

FB_SPECIALISED void dots_as(const fb_rows* rows, const float* x, int64_t m, float* dots,
                            fb_dtype dtype) {
  const int64_t spacing = rows->count / STREAMS, tiles = spacing + rows->count % STREAMS;
  for (int64_t tile = 0; tile < tiles; tile++) {
    /* A row that is left over goes to every stream at once. */
    const bool whole = tile < spacing;
    const int64_t first = whole ? tile : tile + (STREAMS - 1) * spacing;
    for (int64_t i = 0; i < m; i += TILE)
      WITH_TILE(m - i, dot_tile, rows, first, whole ? spacing : 0, x + i * rows->size,
                dots + i * rows->count, dtype);
  }
}

static void dots(const fb_rows* rows, const float* x, int64_t m, float* dots, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, dots_as, rows, x, m, dots);
}

FB_SPECIALISED void weigh_tile(const fb_rows* rows, const float* weights, float* sums,
                               fb_dtype dtype, int m) {
  enum { VECTORS = 4, STEP = VECTORS * FB_LANES };
  const int64_t size = rows->size, count = rows->count;
  int64_t k = 0;
  for (; k + STEP <= size; k += STEP) {
    fb_vector held[TILE * VECTORS];
    FB_UNROLL
    for (int at = 0; at < m * VECTORS; at++)
      held[at] = LOAD(sums, at % m * size + k + at / m * FB_LANES);
    for (int64_t j = 0; j < count; j++) {
      FB_UNROLL
      for (int at = 0; at < m * VECTORS; at++)
        held[at] = fb_vfma(fb_vload(rows->first, j * rows->stride + k + at / m * FB_LANES, dtype),
                           fb_vset(weights[at % m * count + j]), held[at]);
    }
    FB_UNROLL
    for (int at = 0; at < m * VECTORS; at++)
      STORE(sums, at % m * size + k + at / m * FB_LANES, held[at]);
  }
  for (int64_t at = 0; k < size && at < count * m; at++) {
    const void* row = fb_at(rows->first, at / m * rows->stride, dtype);
    const float weight = weights[at % m * count + at / m];
    float* sum = sums + at % m * size;
    int64_t d = k;
    for (; d + FB_LANES <= size; d += FB_LANES)
      STORE(sum, d, fb_vfma(fb_vload(row, d, dtype), fb_vset(weight), LOAD(sum, d)));
    for (; d < size; d++) sum[d] += weight * fb_load(row, d, dtype);
  }
}

FB_SPECIALISED void weigh_as(const fb_rows* rows, const float* weights, int64_t m, float* sums,
                             fb_dtype dtype) {
  for (int64_t i = 0; i < m; i += TILE)
    WITH_TILE(m - i, weigh_tile, rows, weights + i * rows->count, sums + i * rows->size, dtype);
}

static void weigh(const fb_rows* rows, const float* weights, int64_t m, float* sums,
                  fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, weigh_as, rows, weights, m, sums);
}

/* exp within 2e-7, saturating near float32's ends. It has no branch or call, so loops vectorise. */
FB_SPECIALISED float quick_exp(float x) {
  const float ROUNDER = 0x1.8p23f, LIMIT = 87;
  const uint32_t sign = fb_float_bits(x) & ~(uint32_t)FB_MAGNITUDE_MASK,
                 size = fb_magnitude_bits(x);
  const bool beyond = size > fb_float_bits(LIMIT) && size <= FB_INFINITY_BITS;
  x = fb_bits_float(sign | (beyond ? fb_float_bits(LIMIT) : size));
  const float shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
  const float r = x - power * 0.693359375f + power * 2.12194440e-4f; /* log 2 in two parts */
  const float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail)));
  return series * fb_bits_float((fb_float_bits(shifted) + 127) << 23);
}

static float row_sum(const float* a, int64_t count) {
  fb_vector sums = fb_vset(0);
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) sums = fb_vadd(sums, LOAD(a, i));
  float sum = fb_vsum(sums);
  for (; i < count; i++) sum += a[i];
  return sum;
}

static void decode(const fb_rows* rows, float* restrict to) {
  const int64_t size = rows->size;
  for (int64_t j = 0; j < rows->count; j++) {
    const int8_t* restrict codes = (const int8_t*)rows->first + j * rows->stride;
    float scale;
    memcpy(&scale, codes + size, sizeof scale);
    for (int64_t d = 0; d < size; d++) to[j * size + d] = codes[d] * scale;
  }
}

/* Integers of these keys compare as the floats do, and their maximum vectorises. */
FB_SPECIALISED int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

static float maximum(const float* values, int64_t count, float least) {
  int32_t top = ordered((int32_t)fb_float_bits(least));
  for (int64_t i = 0; i < count; i++) {
    const int32_t key = ordered((int32_t)fb_float_bits(values[i]));
    top = key > top ? key : top;
  }
  return fb_bits_float((uint32_t)ordered(top));
}

static float exponentials(float* values, int64_t count, float shift) {
  for (int64_t i = 0; i < count; i++) values[i] = quick_exp(values[i] - shift);
  return row_sum(values, count);
}

/* Rows are staged as float32, in plain loops that the compiler vectorises. */
static void read_row(uintptr_t array, int64_t first, int64_t count, fb_dtype dtype, float* to) {
  FB_NAMED(fb_floats).widen(fb_at((const void*)array, first, dtype), to, count, dtype);
}

static void write_row(uintptr_t array, int64_t first, int64_t count, fb_dtype dtype,
                      const float* from) {
  FB_NAMED(fb_floats).narrow(from, NULL, fb_at((void*)array, first, dtype), count, dtype);
}

/* `spare` has room for the row. */
static void round_row(float* values, int64_t count, fb_dtype dtype, float* spare) {
  if (dtype == FB_FLOAT32) return;
  write_row((uintptr_t)spare, 0, count, dtype, values);
  read_row((uintptr_t)spare, 0, count, dtype, values);
}

static float mean_product(const float* a, const float* b, int64_t count) {
  fb_vector sums = fb_vset(0);
  int64_t k = 0;
  for (; k + FB_LANES <= count; k += FB_LANES) sums = fb_vfma(LOAD(a, k), LOAD(b, k), sums);
  float sum = fb_vsum(sums);
  for (; k < count; k++) sum += a[k] * b[k];
  return sum / (float)count;
}

/* These build on the helpers above, and the second on the first. */
#include "cpu/generic/layers_interpreter.h"
#include "cpu/generic/layers_recurrent.h"
/* And these on the last. */
#include "cpu/generic/layers_delta_rule.h"
#include "cpu/generic/layers_short_convolution.h"

const fb_layer_vectors FB_NAMED(fb_layers) = {dots,
                                              weigh,
                                              decode,
                                              maximum,
                                              exponentials,
                                              interpret,
                                              convolve,
                                              recur,
                                              scan,
                                              short_convolve,
                                              short_convolve_backward,
                                              delta_rule,
                                              delta_rule_backward};
