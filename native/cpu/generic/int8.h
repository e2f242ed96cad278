/* The fb_int8_floats of int8.h. The including file supplies its vector.h, DOT_X (the rows of x
 * whose sums fill its registers), and these:
 *   load_codes(int8s), load_sums(int32s)   as floats
 *   store_codes(int8s, vector)             rounded to nearest even; every lane is in range
 *   drop_outliers(vector, limit)           zero where |lane| >= limit
 *   rotate_lanes(vector)                   its Hadamard transform, nearest neighbours first */
#include "common/activations.h"
#include "cpu/int8.h"

FB_SPECIALISED float largest_below(const void* values, int64_t count, float limit, bool drop,
                                   fb_dtype dtype) {
  fb_vector top = fb_vset(0);
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) {
    const fb_vector v = fb_vload(values, i, dtype);
    top = fb_vmax_magnitude(top, drop ? drop_outliers(v, fb_vset(limit)) : v);
  }
  float largest = fb_vlargest(top);
  for (; i < count; i++) {
    const float value = fb_load(values, i, dtype);
    if (!drop || !fb_int8_is_outlier(value, limit)) largest = fb_max_magnitude(largest, value);
  }
  return largest;
}

FB_SPECIALISED float scale_as(const void* values, int64_t count, float limit, uint8_t* marks,
                              fb_dtype dtype) {
  if (isnan(limit)) return largest_below(values, count, limit, false, dtype);
  /* Outliers are rare, so only a run whose largest value is one gets a closer look. */
  enum { RUN = 64 };
  float scale = 0;
  for (int64_t start = 0; start < count; start += RUN) {
    const void* run = fb_at(values, start, dtype);
    const int64_t length = fb_min(RUN, count - start);
    float largest = largest_below(run, length, limit, false, dtype);
    if (!(largest < limit)) {
      largest = largest_below(run, length, limit, true, dtype);
      /* Other threads mark the same columns; reading first keeps the line in every cache. */
      for (int64_t i = 0; i < length; i++)
        if (fb_int8_is_outlier(fb_load(run, i, dtype), limit) &&
            !__atomic_load_n(marks + start + i, __ATOMIC_RELAXED))
          __atomic_store_n(marks + start + i, 1, __ATOMIC_RELAXED);
    }
    scale = fb_max_magnitude(scale, largest);
  }
  return scale;
}

static float scale(const void* values, int64_t count, float limit, uint8_t* marks, fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, scale_as, values, count, limit, marks);
}

FB_SPECIALISED void encode_as(const void* values, int64_t count, float limit, float factor,
                              int8_t* codes, fb_dtype dtype) {
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) {
    const fb_vector kept = drop_outliers(fb_vload(values, i, dtype), fb_vset(limit));
    store_codes(codes + i, fb_vmul(kept, fb_vset(factor)));
  }
  for (; i < count; i++) {
    const float value = fb_load(values, i, dtype);
    codes[i] = (int8_t)(fb_int8_is_outlier(value, limit) ? 0 : fb_int8_encode(value, factor));
  }
}

static void encode(const void* values, int64_t count, float limit, float scale, int8_t* codes,
                   fb_dtype dtype) {
  if (isfinite(scale))
    FB_WITH_DTYPE(dtype, encode_as, values, count, limit, fb_int8_factor(scale), codes);
  else
    memset(codes, 0, (size_t)count);
}

FB_SPECIALISED void decode_as(const int8_t* codes, int64_t count, float scale, void* out,
                              fb_dtype dtype) {
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) {
    const fb_vector scaled = fb_vmul(load_codes(codes + i), fb_vset(scale));
    fb_vstore(out, i, fb_vmul(scaled, fb_vset(FB_INT8_STEP)), dtype);
  }
  for (; i < count; i++) fb_store(out, i, fb_decode_int8(codes[i], scale), dtype);
}

static void decode(const int8_t* codes, int64_t count, float scale, void* out, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, decode_as, codes, count, scale, out);
}

enum { OUTPUTS = FB_INT8_DOT_OUTPUTS };

FB_SPECIALISED void dot_step(fb_vector totals[DOT_X][OUTPUTS], const int8_t* const w[OUTPUTS],
                             const float* x, int64_t x_stride, int64_t at, int m) {
  fb_vector xs[DOT_X];
  FB_UNROLL
  for (int i = 0; i < m; i++) xs[i] = fb_vload(x, i * x_stride + at, FB_FLOAT32);
  FB_UNROLL
  for (int j = 0; j < OUTPUTS; j++) {
    const fb_vector codes = load_codes(w[j] + at);
    FB_UNROLL
    for (int i = 0; i < m; i++) totals[i][j] = fb_vfma(xs[i], codes, totals[i][j]);
  }
}

FB_SPECIALISED void dot_tile(const int8_t* const w[OUTPUTS], int64_t ahead, const float* x,
                             int64_t x_stride, int m, int64_t count, float (*sums)[OUTPUTS]) {
  fb_vector totals[DOT_X][OUTPUTS];
  FB_UNROLL
  for (int i = 0; i < m * OUTPUTS; i++) totals[i / OUTPUTS][i % OUTPUTS] = fb_vset(0);
  int64_t at = 0;
  while (at + FB_CACHE_LINE <= count) {
    FB_UNROLL
    for (int j = 0; j < OUTPUTS; j++) fb_prefetch(w[j] + at, ahead);
    for (const int64_t end = at + FB_CACHE_LINE; at < end; at += FB_LANES)
      dot_step(totals, w, x, x_stride, at, m);
  }
  for (; at + FB_LANES <= count; at += FB_LANES) dot_step(totals, w, x, x_stride, at, m);
  FB_UNROLL
  for (int i = 0; i < m * OUTPUTS; i++)
    sums[i / OUTPUTS][i % OUTPUTS] = fb_vsum(totals[i / OUTPUTS][i % OUTPUTS]);
  for (; at < count; at++)
    for (int i = 0; i < m; i++)
      for (int j = 0; j < OUTPUTS; j++) sums[i][j] += x[i * x_stride + at] * w[j][at];
}

static void dots(const int8_t* const w[OUTPUTS], int64_t ahead, const float* x, int64_t x_stride,
                 int64_t m, int64_t count, float (*sums)[OUTPUTS]) {
  for (int64_t i = 0; i < m; i += DOT_X) {
    FB_UNROLL
    for (int rows = 1; rows <= DOT_X; rows++)
      if (rows == fb_min(DOT_X, m - i))
        dot_tile(w, ahead, x + i * x_stride, x_stride, rows, count, sums + i);
  }
}

static void rescale(const int32_t* sums, float* results, int64_t outputs, int64_t rows,
                    const fb_int8_terms* terms) {
  enum { VECTORS = 2 * FB_LANES <= FB_INT8_ROW_STEP ? 2 : 1, TILE = OUTPUTS * VECTORS };
  const int64_t outliers = terms->outliers;
  for (int64_t output = 0; output < outputs; output += OUTPUTS)
    for (int64_t row = 0; row < rows; row += VECTORS * FB_LANES) {
      fb_vector totals[TILE];
      FB_UNROLL
      for (int t = 0; t < TILE; t++) {
        const int64_t j = output + t / VECTORS, i = row + t % VECTORS * FB_LANES;
        totals[t] =
            fb_vmul(load_sums(sums + j * rows + i), fb_vload(terms->row_factors, i, FB_FLOAT32));
      }
      for (int64_t c = 0; c < outliers; c++) {
        FB_UNROLL
        for (int t = 0; t < TILE; t++) {
          const int64_t j = output + t / VECTORS, i = row + t % VECTORS * FB_LANES;
          totals[t] = fb_vfma(fb_vload(terms->x_outliers, c * rows + i, FB_FLOAT32),
                              fb_vset(terms->w_outliers[j * outliers + c]), totals[t]);
        }
      }
      FB_UNROLL
      for (int t = 0; t < TILE; t++) {
        const int64_t j = output + t / VECTORS, i = row + t % VECTORS * FB_LANES;
        const fb_vector before = terms->earlier ? fb_vload(terms->earlier, j * rows + i, FB_FLOAT32)
                                                : fb_vset(terms->bias[j]);
        const fb_vector result = fb_vfma(totals[t], fb_vset(terms->col_factors[j]), before);
        fb_vstore(results, j * rows + i, result, FB_FLOAT32);
      }
    }
}

static float rotate(float* values, int64_t count) {
  enum { VECTORS = FB_HADAMARD_BLOCK / FB_LANES };
  fb_vector top = fb_vset(0);
  for (float* block = values; block < values + count; block += FB_HADAMARD_BLOCK) {
    fb_vector v[VECTORS], largest = fb_vset(0);
    FB_UNROLL
    for (int i = 0; i < VECTORS; i++)
      v[i] = rotate_lanes(fb_vload(block, i * FB_LANES, FB_FLOAT32));
    FB_UNROLL
    for (int stage = 0; stage < __builtin_ctz(VECTORS); stage++) {
      FB_UNROLL
      for (int pair = 0; pair < VECTORS / 2; pair++) {
        const int gap = 1 << stage, i = pair + (pair & -gap);
        const fb_vector sum = fb_vadd(v[i], v[i + gap]);
        v[i + gap] = fb_vsub(v[i], v[i + gap]);
        v[i] = sum;
      }
    }
    FB_UNROLL
    for (int i = 0; i < VECTORS; i++) {
      fb_vstore(block, i * FB_LANES, v[i], FB_FLOAT32);
      largest = fb_vmax_magnitude(largest, v[i]);
    }
    top = fb_vmax_magnitude(top, largest);
  }
  return fb_vlargest(top);
}

const fb_int8_floats FB_NAMED(fb_int8_floats) = {scale, encode, decode, dots, rescale, rotate};
