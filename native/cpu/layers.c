/* A transformer's layers, but for attention: how each is shared among threads. */
#include "cpu/layers.h"

#include "cpu/floats.h"
#include "cpu/pool.h"

enum { DENSE_BAND = 64 }; /* rows of a weight in one item */

typedef struct job {
  int32_t target;
  const void* request;
} job;

typedef struct row_job {
  fb_row_kernel* kernel;
  const void* request;
} row_job;

static void run_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const row_job* j = argument;
  for (int64_t row = begin; row < end; row++) j->kernel(j->request, row, scratch);
}

static fb_status by_rows(fb_row_kernel* kernel, const void* request, int64_t rows, int64_t cols) {
  row_job j = {kernel, request};
  const size_t scratch = FB_SCRATCH_ROWS * (size_t)cols * sizeof(float);
  return fb_parallel(rows, 0.7 * (double)cols, scratch, run_rows, &j);
}

static fb_status add_norm(const fb_context* context, const fb_norm* n) {
  return by_rows(fb_layers_of(context->target)->add_norm, n, n->rows, n->cols);
}

static fb_status norm_backward(const fb_context* context, const fb_norm_gradient* n) {
  return by_rows(fb_layers_of(context->target)->norm_backward, n, n->rows, n->cols);
}

static fb_status swiglu(const fb_context* context, const fb_gate* g) {
  return by_rows(fb_layers_of(context->target)->swiglu, g, g->rows, g->cols);
}

static fb_status swiglu_backward(const fb_context* context, const fb_gate* g) {
  return by_rows(fb_layers_of(context->target)->swiglu_backward, g, g->rows, g->cols);
}

static fb_status rotate(const fb_context* context, const fb_rotation* r) {
  return by_rows(fb_layers_of(context->target)->rotate, r, r->tokens, r->heads * r->head_size);
}

typedef struct dense_job {
  int32_t target;
  const fb_dense* dense;
  const fb_dense_product* product;
} dense_job;

/* Scratch holds x as float32, and then the sums of as many bands as the range has, up to this. */
enum { DENSE_RUN = 16 * DENSE_BAND };

static void multiply_bands(void* argument, int64_t begin, int64_t end, void* scratch) {
  const dense_job* j = argument;
  const fb_dense* d = j->dense;
  const fb_dense_product* p = j->product;
  const fb_float_kernels* floats = fb_floats_of(j->target);
  float *x = scratch, *sums = x + d->m * p->k, before[DENSE_RUN];
  floats->widen((const void*)p->x, x, d->m * p->k, d->x_dtype);
  const int64_t last = fb_min(end * DENSE_BAND, p->n);
  for (int64_t first = begin * DENSE_BAND; first < last; first += DENSE_RUN) {
    const fb_rows rows = {fb_at((const void*)p->weight, first * p->k, d->weight_dtype),
                          fb_min(DENSE_RUN, last - first), p->k, p->k};
    fb_layers_of(j->target)->dots(&rows, x, d->m, sums, d->weight_dtype);
    for (int64_t at = 0; at < d->m * rows.count; at++) sums[at] *= p->scale;
    for (int64_t i = 0; i < d->m; i++) {
      void* y = fb_at((void*)p->y, i * p->n + first, d->y_dtype);
      if (d->accumulate) floats->widen(y, before, rows.count, d->y_dtype);
      floats->narrow(sums + i * rows.count, d->accumulate ? before : NULL, y, rows.count,
                     d->y_dtype);
    }
  }
}

static fb_status multiply_dense(const fb_context* context, const fb_dense* dense) {
  for (int i = 0; i < dense->count; i++) {
    const fb_dense_product* p = &dense->products[i];
    dense_job j = {context->target, dense, p};
    const double nanoseconds = DENSE_BAND * (double)p->k * (0.1 + 0.04 * (double)dense->m);
    const size_t scratch = (size_t)(dense->m * (p->k + DENSE_RUN)) * sizeof(float);
    FB_TRY(fb_parallel(fb_ceil_div(p->n, DENSE_BAND), nanoseconds, scratch, multiply_bands, &j));
  }
  return FB_OK;
}

static void choose_experts(const fb_context* context, const fb_routing* r, int64_t token) {
  int32_t* choices = (int32_t*)r->choices + token * r->top;
  float *shares = (float*)r->shares + token * r->top, logits[FB_MOST_EXPERTS];
  bool taken[FB_MOST_EXPERTS] = {0};
  fb_floats_of(context->target)
      ->widen(fb_at((const void*)r->logits, token * r->experts, r->dtype), logits, r->experts,
              r->dtype);
  for (int i = 0; i < r->top; i++) {
    int best = -1;
    for (int expert = 0; expert < r->experts; expert++)
      if (!taken[expert] && (best < 0 || logits[expert] > logits[best])) best = expert;
    taken[choices[i] = best] = true;
  }
  float total = fb_layers_of(context->target)->exponentials(logits, r->experts, logits[choices[0]]);
  if (r->renormalize) total = 0;
  for (int i = 0; r->renormalize && i < r->top; i++) total += logits[choices[i]];
  for (int i = 0; i < r->top; i++) shares[i] = fb_rounded(logits[choices[i]] / total, r->dtype);
}

static fb_status route(const fb_context* context, const fb_routing* r) {
  const int32_t *choices = (const int32_t*)r->choices, pairs = r->tokens * r->top;
  int32_t *offsets = (int32_t*)r->offsets, next[FB_MOST_EXPERTS] = {0};
  for (int token = 0; token < r->tokens; token++) choose_experts(context, r, token);
  for (int pair = 0; pair < pairs; pair++) next[choices[pair]]++;
  offsets[0] = 0;
  for (int expert = 0; expert < r->experts; expert++) {
    offsets[expert + 1] = offsets[expert] + next[expert];
    next[expert] = offsets[expert];
  }
  for (int pair = 0; pair < pairs; pair++) {
    const int64_t place = ((int32_t*)r->places)[pair] = next[choices[pair]]++;
    memcpy(fb_at((void*)r->sorted, place * r->cols, r->dtype),
           fb_at((const void*)r->x, pair / r->top * r->cols, r->dtype),
           (size_t)(r->cols * fb_dtype_bytes(r->dtype)));
  }
  return FB_OK;
}

static void combine_tokens(void* argument, int64_t begin, int64_t end, void* scratch) {
  const job* j = argument;
  const fb_routing* r = j->request;
  for (int64_t token = begin; token < end; token++) {
    memset(scratch, 0, (size_t)r->cols * sizeof(float));
    for (int64_t pair = token * r->top; pair < (token + 1) * r->top; pair++) {
      const int64_t first = ((const int32_t*)r->places)[pair] * r->cols;
      const fb_rows row = {fb_at((const void*)r->sorted, first, r->dtype), 1, r->cols, r->cols};
      fb_layers_of(j->target)->weigh(&row, (const float*)r->shares + pair, 1, scratch, r->dtype);
    }
    fb_floats_of(j->target)->narrow(scratch, NULL, fb_at((void*)r->out, token * r->cols, r->dtype),
                                    r->cols, r->dtype);
  }
}

static fb_status combine(const fb_context* context, const fb_routing* r) {
  job j = {context->target, r};
  return fb_parallel(r->tokens, 0.1 * (double)(r->cols * r->top), (size_t)r->cols * sizeof(float),
                     combine_tokens, &j);
}

const fb_layer_kernels* fb_backend_layers(void) {
  static const fb_layer_kernels kernels = {
      add_norm,      norm_backward,  swiglu, swiglu_backward, rotate, fb_cpu_attend_workspace,
      fb_cpu_attend, multiply_dense, route,  combine,         NULL,   NULL,
      NULL};
  return &kernels;
}
