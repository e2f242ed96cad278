/* The vector kernels behind a transformer's layers. Strides are in elements. */
#ifndef FEWBITS_CPU_LAYERS_H
#define FEWBITS_CPU_LAYERS_H

#include "common/layers.h"
#include "cpu/elements.h"
#include "cpu/targets.h"

/* `count` rows of `size` stored elements, `stride` apart: keys, values or a float weight. */
typedef struct fb_rows {
  const void* first;
  int64_t count, size, stride;
} fb_rows;

/* `scratch` has room for FB_SCRATCH_ROWS rows of float32. */
typedef void fb_row_kernel(const void* request, int64_t row, float* scratch);
enum { FB_SCRATCH_ROWS = 3 };

typedef struct fb_layer_vectors {
  /* For i < m, with x and sums as (m, size), and dots and weights as (m, count):
   * dots:  dots[i][j] = x[i] . row j.
   * weigh: sums[i] += weights[i][j] * row j, for every j. */
  void (*dots)(const fb_rows* rows, const float* x, int64_t m, float* dots, fb_dtype dtype);
  void (*weigh)(const fb_rows* rows, const float* weights, int64_t m, float* sums, fb_dtype dtype);
  /* values = exp(values - shift). Returns their sum. */
  float (*exponentials)(float* values, int64_t count, float shift);
  /* One row of an fb_norm, fb_norm_gradient, fb_gate, fb_gate and fb_rotation. */
  fb_row_kernel *add_norm, *norm_backward, *swiglu, *swiglu_backward, *rotate;
} fb_layer_vectors;

extern const fb_layer_vectors fb_layers_scalar, fb_layers_neon, fb_layers_avx2, fb_layers_avx512;

FB_INLINE const fb_layer_vectors* fb_layers_of(int32_t target) {
  return FB_BEST(target, fb_layers);
}

FB_INLINE float fb_rounded(float value, fb_dtype dtype) {
  if (dtype == FB_FLOAT32) return value;
  return dtype == FB_FLOAT16 ? fb_from_float16(fb_to_float16(value))
                             : fb_from_bfloat16(fb_to_bfloat16(value));
}

fb_status fb_cpu_attend_workspace(const fb_context* context, const fb_attention* a, int64_t* bytes);
fb_status fb_cpu_attend(const fb_context* context, const fb_attention* a);

#endif
