/* The kernels of layers.h. The including file supplies its vector.h. */
#include "cpu/layers.h"

enum {
  STREAMS = 4, /* a core draws more from memory at several places than at one */
  TILE = 3,    /* rows of x that share a load */
  RUN = 256,   /* elements that are staged as float32 at a time */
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

static float exponentials(float* values, int64_t count, float shift) {
  for (int64_t i = 0; i < count; i++) values[i] = quick_exp(values[i] - shift);
  fb_vector sums = fb_vset(0);
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) sums = fb_vadd(sums, LOAD(values, i));
  float sum = fb_vsum(sums);
  for (; i < count; i++) sum += values[i];
  return sum;
}

FB_SPECIALISED fb_vector vrounded(fb_vector values, fb_dtype dtype) {
  float stored[FB_LANES];
  fb_vstore(stored, 0, values, dtype);
  return fb_vload(stored, 0, dtype);
}

FB_SPECIALISED void add_norm_as(const fb_norm* n, int64_t row, fb_dtype dtype) {
  const int64_t cols = n->cols, whole = cols & -FB_LANES;
  void* x = fb_at((void*)n->residual, row * cols, dtype);
  void* out = fb_at((void*)n->out, row * cols, dtype);
  const void* weight = (const void*)n->weight;
  if (n->change) {
    const void* change = fb_at((void*)n->change, row * cols, dtype);
    for (int64_t k = 0; k < whole; k += FB_LANES)
      fb_vstore(x, k, fb_vadd(fb_vload(x, k, dtype), fb_vload(change, k, dtype)), dtype);
    for (int64_t k = whole; k < cols; k++)
      fb_store(x, k, fb_load(x, k, dtype) + fb_load(change, k, dtype), dtype);
  }
  fb_vector sums = fb_vset(0);
  for (int64_t k = 0; k < whole; k += FB_LANES)
    sums = fb_vfma(fb_vload(x, k, dtype), fb_vload(x, k, dtype), sums);
  float squares = fb_vsum(sums);
  for (int64_t k = whole; k < cols; k++) squares += fb_load(x, k, dtype) * fb_load(x, k, dtype);
  const float factor = 1 / sqrtf(squares / (float)cols + n->eps);
  for (int64_t k = 0; k < whole; k += FB_LANES) {
    const fb_vector normed = vrounded(fb_vmul(fb_vload(x, k, dtype), fb_vset(factor)), dtype);
    fb_vstore(out, k, fb_vmul(normed, fb_vload(weight, k, dtype)), dtype);
  }
  for (int64_t k = whole; k < cols; k++)
    fb_store(out, k, fb_rounded(fb_load(x, k, dtype) * factor, dtype) * fb_load(weight, k, dtype),
             dtype);
}

static void add_norm(const fb_norm* norm, int64_t row, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, add_norm_as, norm, row);
}

FB_SPECIALISED void swiglu_as(const fb_gate* g, int64_t row, fb_dtype dtype) {
  for (int64_t first = 0; first < g->cols; first += RUN) {
    const int64_t count = fb_min(RUN, g->cols - first), whole = count & -FB_LANES;
    const void* gate = fb_at((void*)g->gate, row * g->stride + first, dtype);
    const void* up = fb_at((void*)g->up, row * g->stride + first, dtype);
    void* out = fb_at((void*)g->out, row * g->cols + first, dtype);
    float silu[RUN];
    for (int64_t k = 0; k < whole; k += FB_LANES) STORE(silu, k, fb_vload(gate, k, dtype));
    for (int64_t k = whole; k < count; k++) silu[k] = fb_load(gate, k, dtype);
    for (int64_t k = 0; k < count; k++) silu[k] /= 1 + quick_exp(-silu[k]);
    for (int64_t k = 0; k < whole; k += FB_LANES)
      fb_vstore(out, k, fb_vmul(vrounded(LOAD(silu, k), dtype), fb_vload(up, k, dtype)), dtype);
    for (int64_t k = whole; k < count; k++)
      fb_store(out, k, fb_rounded(silu[k], dtype) * fb_load(up, k, dtype), dtype);
  }
}

static void swiglu(const fb_gate* gate, int64_t row, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, swiglu_as, gate, row);
}

const fb_layer_vectors FB_NAMED(fb_layers) = {dots, weigh, exponentials, add_norm, swiglu};
