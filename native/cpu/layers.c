/* The table of layer kernels, and how the simple ones are shared among threads. */
#include "cpu/layers.h"

#include "cpu/floats.h"
#include "cpu/pool.h"

enum { DENSE_BAND = 64 }; /* rows of a weight in one item */

enum { PIECE = 1024 }; /* elements that stay in L1: part of a long row, or several short ones */

typedef struct program_job {
  int32_t target;
  const fb_program* program;
  const fb_instruction* code;
  int64_t piece, pieces; /* of a row */
  int64_t band, bands;   /* of the rows along the axis before */
} program_job;

static void interpret_pieces(void* argument, int64_t begin, int64_t end, void* scratch) {
  const program_job* j = argument;
  const int32_t* shape = j->program->shape;
  for (int64_t item = begin; item < end; item++) {
    const int64_t first = item % j->pieces * j->piece, band = item / j->pieces;
    const int64_t row = band % j->bands * j->band;
    fb_layers_of(j->target)->interpret(j->program, j->code, band / j->bands * shape[2] + row,
                                       fb_min(j->band, shape[2] - row), first,
                                       fb_min(j->piece, shape[3] - first), scratch);
  }
}

static fb_status interpret(const fb_context* context, const fb_programs* all) {
  const fb_instruction* code = all->instructions;
  for (const fb_program* p = all->programs; p < all->programs + all->count; code += p++->count) {
    const int64_t cols = p->shape[3];
    const int64_t piece = fb_takes_rows(code, p->count) ? cols : fb_min(cols, PIECE);
    const int64_t band = fb_min(p->shape[2], fb_max(1, PIECE / cols)), size = band * piece;
    program_job j = {context->target,
                     p,
                     code,
                     piece,
                     fb_ceil_div(cols, piece),
                     band,
                     fb_ceil_div(p->shape[2], band)};
    FB_TRY(fb_parallel(fb_program_rows(p) / p->shape[2] * j.bands * j.pieces,
                       p->count * (10 + 0.12 * (double)size),
                       (FB_MOST_SLOTS + 2) * (size_t)size * sizeof(float), interpret_pieces, &j));
  }
  return FB_OK;
}

static void convolve_pieces(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_convolution* c = j->request;
  const int64_t pieces = fb_ceil_div(c->channels, PIECE);
  for (int64_t item = begin; item < end; item++) {
    const int64_t first = item % pieces * PIECE, count = fb_min(PIECE, c->channels - first);
    for (int row = 0; row < (c->consecutive ? c->batch : 1); row++)
      fb_layers_of(j->target)->convolve(c, item / pieces + row, first, count, scratch);
  }
}

static fb_status convolve(const fb_context* context, const fb_convolution* c) {
  if (!c->kept)
    return fb_cpu_short_convolve(context, &(fb_short_convolution){.convolution = *c}, false);
  fb_layer_job j = {context->target, c};
  const int rows = c->consecutive ? c->batch : 1; /* to an item */
  return fb_parallel(c->batch / rows * fb_ceil_div(c->channels, PIECE), PIECE * 7.0 * rows,
                     (2 * FB_MOST_TAPS + 2) * PIECE * sizeof(float), convolve_pieces, &j);
}

static void recur_heads(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_recurrence* r = j->request;
  for (int64_t item = begin; item < end; item++)
    for (int row = 0; row < (r->consecutive ? r->batch : 1); row++)
      fb_layers_of(j->target)->recur(r, item / r->heads + row, item % r->heads, scratch);
}

enum { SCAN_HEADS = 64 }; /* in one item */

static void scan_bands(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_recurrence* r = j->request;
  const int64_t bands = fb_ceil_div(r->heads, SCAN_HEADS);
  for (int64_t item = begin; item < end; item++) {
    const int64_t head = item % bands * SCAN_HEADS, heads = fb_min(SCAN_HEADS, r->heads - head);
    for (int row = 0; row < (r->consecutive ? r->batch : 1); row++)
      fb_layers_of(j->target)->scan(r, item / bands + row, head, heads, scratch);
  }
}

static fb_status recur(const fb_context* context, const fb_recurrence* r) {
  if (r->beta.address && !r->skip.address && r->tokens >= FB_RULE_CHUNK)
    return fb_cpu_delta_rule(context, &(fb_delta_rule){.recurrence = *r}, false);
  fb_layer_job j = {context->target, r};
  const int rows = r->consecutive ? r->batch : 1; /* to an item */
  if (r->selective)
    return fb_parallel(r->batch / rows * fb_ceil_div(r->heads, SCAN_HEADS),
                       (20.0 + r->key_size) * SCAN_HEADS * rows * r->tokens,
                       (SCAN_HEADS + 1) * (3 * (size_t)r->key_size + 4) * sizeof(float), scan_bands,
                       &j);
  return fb_parallel((int64_t)r->batch / rows * r->heads,
                     0.15 * rows * r->key_size * r->value_size * (2.0 + r->tokens),
                     fb_recurrence_scratch(r) * sizeof(float), recur_heads, &j);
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
      if (p->addend)
        floats->widen(fb_at((const void*)p->addend, i * p->addend_stride + first, d->y_dtype),
                      before, rows.count, d->y_dtype);
      floats->narrow(sums + i * rows.count, p->addend ? before : NULL, y, rows.count, d->y_dtype);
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

const fb_layer_kernels* fb_backend_layers(void) {
  static const fb_layer_kernels kernels = {.attend_workspace = fb_cpu_attend_workspace,
                                           .attend = fb_cpu_attend,
                                           .multiply_dense = multiply_dense,
                                           .interpret = interpret,
                                           .convolve = convolve,
                                           .recur = recur,
                                           .short_convolve = fb_cpu_short_convolve,
                                           .delta_rule = fb_cpu_delta_rule,
                                           .delta_rule_workspace = fb_cpu_delta_rule_workspace,
                                           .route = fb_cpu_route,
                                           .dispatch = fb_cpu_dispatch,
                                           .combine = fb_cpu_combine,
                                           .pick = fb_cpu_pick,
                                           .sample = fb_cpu_sample};
  return &kernels;
}
