/* What a library supplies for a transformer's layers. As in backend.h, the entry points have
 * checked the arguments and entered the target. */
#ifndef FEWBITS_COMMON_LAYERS_H
#define FEWBITS_COMMON_LAYERS_H

#include <math.h>

#include "common/backend.h"
#include "fewbits_training.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fb_layer_kernels {
  fb_status (*attend_workspace)(const fb_context* context, const fb_attention* a, int64_t* bytes);
  fb_status (*attend)(const fb_context* context, const fb_attention* a);
  fb_status (*multiply_dense)(const fb_context* context, const fb_dense* dense);
  fb_status (*interpret)(const fb_context* context, const fb_programs* programs);
  fb_status (*convolve)(const fb_context* context, const fb_convolution* convolution);
  fb_status (*recur)(const fb_context* context, const fb_recurrence* recurrence);
  fb_status (*route)(const fb_context* context, const fb_router* router);
  fb_status (*dispatch)(const fb_context* context, const fb_mixture* mixture);
  fb_status (*combine)(const fb_context* context, const fb_mixture* mixture);
  fb_status (*pick)(const fb_context* context, const fb_greedy* greedy);
  /* These may be null. */
  fb_status (*short_convolve)(const fb_context* context, const fb_short_convolution* c,
                              bool backward);
  fb_status (*delta_rule)(const fb_context* context, const fb_delta_rule* rule, bool backward);
  fb_status (*delta_rule_workspace)(const fb_context* context, const fb_delta_rule* rule,
                                    int64_t* bytes);
  /* With `bytes`, these two only check their request and size its workspace. */
  fb_status (*multiply_thin)(const fb_context* context, const fb_thin_products* all,
                             int64_t* bytes);
  fb_status (*merge)(const fb_context* context, const fb_merger* merger, int64_t* bytes);
  fb_status (*pack_factors)(const fb_context* context, const fb_packing* packing);
  fb_status (*combine_backward)(const fb_context* context, const fb_mixture_gradient* gradient);
  fb_status (*cross_entropy)(const fb_context* context, const fb_logits* logits);
  fb_status (*sample)(const fb_context* context, const fb_sampling* sampling);
} fb_layer_kernels;

/* Null if the library has none. */
const fb_layer_kernels* fb_backend_layers(void);

/* Only a library built with FB_FUSES_ROUNDING has these: whether the product's prologue can run
 * the programs, and the product that does so. */
bool fb_backend_takes_result(const fb_plan* plan, const fb_programs* programs,
                             const fb_operands* operands);
fb_status fb_backend_multiply_result(const fb_context* context, const fb_plan* plan,
                                     const fb_programs* programs, bool keeps_x,
                                     const fb_operands* operands);

/* And likewise for adapters, which fit the plan's shapes. */
bool fb_backend_takes_adapters(const fb_plan* plan, const fb_thin_products* adapters);
fb_status fb_backend_multiply_adapted(const fb_context* context, const fb_plan* plan,
                                      const fb_thin_products* adapters,
                                      const fb_operands* operands);

/* The first position that a new token at `length` attends to. */
FB_INLINE int64_t fb_window_start(const fb_attention* a, int64_t length) {
  return a->window ? fb_max(0, length + 1 - a->window) : 0;
}

FB_INLINE int fb_query_size(const fb_attention* a) {
  return a->head_size + (a->latent ? a->value_size : 0);
}
FB_INLINE int fb_output_size(const fb_attention* a) {
  return a->latent ? a->head_size : a->value_size;
}

/* Whether norms and RoPE can be part of it. */
FB_INLINE bool fb_can_prepare(const fb_attention* a) {
  return !a->latent && a->value_size == a->head_size && a->head_size % 16 == 0 &&
         a->head_size <= FB_MOST_PREPARED_SIZE;
}

FB_INLINE int fb_element_bytes(int32_t element) {
  return element == FB_INT64                            ? 8
         : element == FB_FLOAT32 || element == FB_INT32 ? 4
         : element == FB_BYTE                           ? 1
                                                        : 2;
}

FB_INLINE int64_t fb_offset_of(const fb_strided* array, int64_t i, int64_t j, int64_t k,
                               int64_t l) {
  return i * array->strides[0] + j * array->strides[1] + k * array->strides[2] +
         l * array->strides[3];
}

FB_INLINE int64_t fb_program_rows(const fb_program* program) {
  return (int64_t)program->shape[0] * program->shape[1] * program->shape[2];
}

FB_INLINE bool fb_takes_rows(const fb_instruction* code, int count) {
  for (int i = 0; i < count; i++)
    if (code[i].opcode >= FB_OP_SUM) return true;
  return false;
}

/* Three of the functions are x or 1, times the sigmoid of x (linear + cubic x^2). */
FB_INLINE bool fb_is_sigmoidal(int function) {
  return function >= FB_SIGMOID && function <= FB_GELU_TANH;
}
FB_INLINE float fb_linear_term(int function) { return function == FB_GELU_TANH ? 1.59576912f : 1; }
FB_INLINE float fb_cubic_term(int function) { return function == FB_GELU_TANH ? 0.07135482f : 0; }

FB_INLINE float fb_apply(int function, float x) {
  if (fb_is_sigmoidal(function)) {
    const float inner = x * (fb_linear_term(function) + fb_cubic_term(function) * x * x);
    return (function == FB_SIGMOID ? 1 : x) / (1 + expf(function == FB_GELU_TANH ? -inner : -x));
  }
  switch (function) {
    case FB_GELU:
      return 0.5f * x * (1 + erff(x * 0.70710678f));
    case FB_SOFTPLUS:
      return x > 20 ? x : log1pf(expf(x));
    case FB_TANH:
      return tanhf(x);
    case FB_EXP:
      return expf(x);
    case FB_LOG:
      return logf(x);
    case FB_SQRT:
      return sqrtf(x);
    case FB_RSQRT:
      return 1 / sqrtf(x);
    case FB_SIN:
      return sinf(x);
    case FB_COS:
      return cosf(x);
    case FB_ABS:
      return fabsf(x);
    default:
      return x;
  }
}

/* One token of one head of a recurrence: S = decay S + k (gain v - feedback S^T k)^T. */
typedef struct fb_gates {
  float log_decay, decay, gain, feedback;
} fb_gates;

#define FB_UNIT_NORM_EPS 1e-6f

FB_INLINE float fb_step_of(const fb_recurrence* r, float step) {
  const float dt = r->step_function == FB_SOFTPLUS ? fb_apply(FB_SOFTPLUS, step) : step;
  return dt < r->least_step ? r->least_step : dt > r->most_step ? r->most_step : dt;
}

FB_INLINE fb_gates fb_gates_of(const fb_recurrence* r, float step, float rate, float beta) {
  const float dt = fb_step_of(r, step);
  if (r->beta_function == FB_SIGMOID) beta = fb_apply(FB_SIGMOID, beta);
  fb_gates gates;
  gates.log_decay = dt * (r->rate_is_log ? -expf(rate) : rate);
  gates.decay = expf(gates.log_decay);
  gates.gain = r->beta.address ? beta : dt;
  gates.feedback = r->beta.address ? beta * gates.decay : 0;
  return gates;
}

/* The key by which a pair is sorted. */
FB_INLINE int fb_expert_of(const fb_mixture* m, int64_t choice) {
  return choice < 0 || choice > m->experts ? m->experts : (int)choice;
}

#ifdef __cplusplus
}
#endif

#endif
