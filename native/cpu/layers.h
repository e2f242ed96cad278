/* The vector kernels behind a transformer's layers. Strides are in elements. */
#ifndef FEWBITS_CPU_LAYERS_H
#define FEWBITS_CPU_LAYERS_H

#include <stddef.h>

#include "common/layers.h"
#include "cpu/elements.h"
#include "cpu/targets.h"

/* `count` rows of `size` stored elements, `stride` apart: keys, values or a float weight. */
typedef struct fb_rows {
  const void* first;
  int64_t count, size, stride;
} fb_rows;

/* Channels [first, first + count) of one sequence. Scratch has FB_WINDOW_ROWS such rows. */
typedef void fb_convolution_kernel(const fb_short_convolution* c, int64_t sequence, int64_t first,
                                   int64_t count, float* scratch);
enum { FB_WINDOW_ROWS = 4 * FB_MOST_TAPS + 4 };

/* One head of one sequence, by chunks of tokens. Its matrices are padded to multiples of one. */
typedef void fb_rule_kernel(const fb_delta_rule* rule, int64_t sequence, int64_t head,
                            float* scratch);
enum { FB_RULE_CHUNK = 32, FB_RULE_CHUNKS = FB_STATE_INTERVAL / FB_RULE_CHUNK };
FB_INLINE int64_t fb_rule_padded(int64_t size) {
  return fb_ceil_div(size, FB_RULE_CHUNK) * FB_RULE_CHUNK;
}

typedef struct fb_layer_vectors {
  /* For i < m, with x and sums as (m, size), and dots and weights as (m, count):
   * dots:  dots[i][j] = x[i] . row j.
   * weigh: sums[i] += weights[i][j] * row j, for every j. */
  void (*dots)(const fb_rows* rows, const float* x, int64_t m, float* dots, fb_dtype dtype);
  void (*weigh)(const fb_rows* rows, const float* weights, int64_t m, float* sums, fb_dtype dtype);
  /* Rows of int8 codes, each with its scale behind it, as (count, size). The stride is in bytes. */
  void (*decode)(const fb_rows* rows, float* to);
  /* The largest of the values and `least`. */
  float (*maximum)(const float* values, int64_t count, float least);
  /* values = exp(values - shift). Returns their sum. */
  float (*exponentials)(float* values, int64_t count, float shift);
  /* Elements [first, first + cols) of rows of a program that differ only in their last index.
   * Scratch has room for them all, FB_MOST_SLOTS + 2 times. */
  void (*interpret)(const fb_program* program, const fb_instruction* code, int64_t row,
                    int64_t rows, int64_t first, int64_t cols, float* scratch);
  /* Channels [first, first + count) of one sequence. Scratch has 2 FB_MOST_TAPS + 2 such rows. */
  void (*convolve)(const fb_convolution* c, int64_t sequence, int64_t first, int64_t count,
                   float* scratch);
  /* One head of one sequence. Scratch has room for fb_recurrence_scratch floats. */
  void (*recur)(const fb_recurrence* r, int64_t sequence, int64_t head, float* scratch);
  /* The same for several heads, if it is selective. Scratch has 3 key_size + 4 floats for each, and
   * 2 key_size more. */
  void (*scan)(const fb_recurrence* r, int64_t sequence, int64_t head, int64_t heads,
               float* scratch);
  fb_convolution_kernel *short_convolve, *short_convolve_backward;
  fb_rule_kernel *delta_rule, *delta_rule_backward;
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

FB_INLINE size_t fb_recurrence_scratch(const fb_recurrence* r) {
  return (size_t)(2 * r->key_size + 3 * r->value_size) + (size_t)r->key_size * r->value_size;
}

/* A layer's call and where it runs, for fb_parallel. */
typedef struct fb_layer_job {
  int32_t target;
  const void* request;
} fb_layer_job;

fb_status fb_cpu_short_convolve(const fb_context* context, const fb_short_convolution* c,
                                bool backward);
fb_status fb_cpu_delta_rule(const fb_context* context, const fb_delta_rule* rule, bool backward);
fb_status fb_cpu_delta_rule_workspace(const fb_context* context, const fb_delta_rule* rule,
                                      int64_t* bytes);
fb_status fb_cpu_route(const fb_context* context, const fb_router* router);
fb_status fb_cpu_dispatch(const fb_context* context, const fb_mixture* mixture);
fb_status fb_cpu_pick(const fb_context* context, const fb_greedy* greedy);
fb_status fb_cpu_sample(const fb_context* context, const fb_sampling* sampling);
fb_status fb_cpu_combine(const fb_context* context, const fb_mixture* mixture);
fb_status fb_cpu_attend_workspace(const fb_context* context, const fb_attention* a, int64_t* bytes);
fb_status fb_cpu_attend(const fb_context* context, const fb_attention* a);

#endif
