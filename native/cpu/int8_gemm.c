/* GEMM with exact integer sums: int8 activations, LLM.int8, and the plain primitive.
 *
 * A batch of x is rounded and packed in groups of a tile's rows, word by word, so that a vector
 * runs across the rows. Each thread then fills a panel of the weight that fits its L2 cache, padded
 * so that tiles need no tails, and takes every group through it. The sums come out transposed, and
 * are scaled and turned round. All that is done for each span of K that has its own scales.
 *
 * A weight of int8 codes is copied into the panel. Any other is decoded, and then rotated and
 * rounded as x is. Either way the tiles meet no scales, and so run at their peak. */
#include <stdlib.h>

#include "common/activations.h"
#include "common/decode.h"
#include "cpu/int8.h"
#include "cpu/products.h"

enum {
  PANEL_BYTES = 384 << 10,
  MAX_PANEL_OUTPUTS = 192,
  MAX_MATMUL_OUTPUTS = 128, /* whose floats are in the cache too */
  LINE_WORDS = FB_CACHE_LINE / sizeof(int32_t),
  FLOAT_STRIDE = FB_ROTATED_SPAN + LINE_WORDS,
  TRANSPOSED_ROWS = 16,
  PREFETCH_ROWS = 8
};
#define ROUND_NANOSECONDS 0.1 /* per element that is rotated and rounded */

typedef struct product {
  const fb_problem* problem; /* the primitive's has no weight */
  const fb_int8_tiles* tiles;
  fb_rounding rounding;
  const int8_t *x_codes, *w_codes; /* null where they are still to be made */

  /* Unless it is rotated, x has one scale for each row, which leaves LLM.int8's outliers out. */
  const float* x_scales;
  const int32_t* columns;
  int64_t outliers;

  int64_t spans;
  int64_t depth, stride; /* words in a padded span, and between two rows of them */
  int64_t width;         /* outputs in a panel */
  int64_t top, groups;   /* of the present batch */
  int64_t shares;        /* tasks that divide a panel's groups */
  int32_t* packed;
} product;

typedef struct span {
  int64_t index, first, count;
  int64_t codes, depth; /* with the zeros that a rotation fills; and in words, with all padding */
} span;

static span span_at(const product* p, int64_t index) {
  span s = {.index = index, .first = index * p->rounding.span};
  s.count = fb_min(p->rounding.span, p->problem->inputs - s.first);
  s.codes = p->rounding.rotated ? fb_round_up(s.count, FB_HADAMARD_BLOCK) : s.count;
  s.depth = fb_round_up(fb_ceil_div(s.codes, p->tiles->words == FB_TWO_SHORTS ? 2 : 4), LINE_WORDS);
  return s;
}

/* A group's span holds rows of words: one of row factors, one of first sums, x, and x's outliers.
 */
enum { FACTORS_AT = -2, FIRST_SUMS_AT = -1 };

static int64_t group_words(const product* p) {
  return (p->depth + p->outliers - FACTORS_AT) * p->tiles->rows;
}

static int32_t* group_row(const product* p, const span* s, int64_t group, int64_t word) {
  return p->packed + (s->index * p->groups + group) * group_words(p) +
         (word - FACTORS_AT) * p->tiles->rows;
}

static void store_words(const product* p, const span* s, const int8_t* restrict codes, bool biased,
                        void* restrict words) {
  const int64_t k = s->codes, code_bytes = p->tiles->words == FB_TWO_SHORTS ? 2 : 1;
  if (code_bytes == 2)
    for (int64_t i = 0; i < k; i++) ((int16_t*)words)[i] = codes[i];
  else if (biased)
    for (int64_t i = 0; i < k; i++) ((uint8_t*)words)[i] = (uint8_t)(codes[i] + 128);
  else
    memcpy(words, codes, (size_t)k);
  memset((char*)words + k * code_bytes, 0, (size_t)(s->depth * 4 - k * code_bytes));
}

/* Of either operand. It overwrites the values, and returns what a code of 1 stands for. */
static float round_rotated(const product* p, const span* s, float* values, int8_t* codes) {
  const fb_int8_floats* kernels = fb_int8_floats_of(p->problem->target);
  for (int64_t i = s->count; i < s->codes; i++) values[i] = 0;
  const float scale = kernels->rotate(values, s->codes);
  kernels->encode(values, s->codes, fb_int8_limit(0), scale, codes, FB_FLOAT32);
  return 1 / fb_int8_factor(scale) / sqrtf(FB_HADAMARD_BLOCK);
}

static void round_by_input_scale(const fb_problem* given, const void* x, int8_t* codes) {
  enum { PIECE = 256 };
  const float scale = given->input_scale;
  float values[PIECE];
  for (int64_t first = 0; first < given->inputs; first += PIECE) {
    const int64_t count = fb_min(PIECE, given->inputs - first);
    fb_floats_of(given->target)->widen(fb_at(x, first, given->dtype), values, count, given->dtype);
    for (int64_t i = 0; i < count; i++)
      codes[first + i] = (int8_t)fb_activation_level(FB_INT8_ACTIVATIONS, values[i], scale);
  }
}

/* Rounds a span of a row of x, and moves its outliers and its factor to a lane of its group. */
static void round_x(const product* p, const span* s, int64_t row, int64_t group, int lane,
                    int8_t* codes) {
  const fb_problem* given = p->problem;
  const void* x = fb_at(given->x, row * given->inputs + s->first, given->dtype);
  float* factor = (float*)group_row(p, s, group, FACTORS_AT) + lane;
  if (p->rounding.rotated) {
    _Alignas(FB_CACHE_LINE) float values[FB_ROTATED_SPAN];
    fb_floats_of(given->target)->widen(x, values, s->count, given->dtype);
    *factor = round_rotated(p, s, values, codes);
    return;
  }
  const float limit = fb_int8_limit(given->threshold), scale = p->x_scales[row];
  if (given->input_scale && isfinite(scale)) {
    round_by_input_scale(given, x, codes);
    *factor = given->input_scale;
  } else {
    fb_int8_floats_of(given->target)->encode(x, s->count, limit, scale, codes, given->dtype);
    *factor = scale * FB_INT8_STEP;
  }
  for (int64_t c = 0; c < p->outliers; c++) {
    codes[p->columns[c]] = 0;
    ((float*)group_row(p, s, group, p->depth + c))[lane] = fb_load(x, p->columns[c], given->dtype);
  }
}

static void pack_groups(void* argument, int64_t begin, int64_t end, void* scratch) {
  const product* p = argument;
  const int rows = p->tiles->rows;
  int32_t* words = scratch;
  int8_t* rounded = (int8_t*)(words + rows * p->stride);
  for (int64_t item = begin; item < end; item++) {
    const int64_t group = item / p->spans;
    const span s = span_at(p, item % p->spans);
    for (int lane = 0; lane < rows; lane++) {
      /* Rows past the end repeat the last; their sums are never stored. */
      const int64_t row = fb_min(p->top + group * rows + lane, p->problem->m - 1);
      if (!p->x_codes) round_x(p, &s, row, group, lane, rounded);
      const int8_t* codes = p->x_codes ? p->x_codes + row * s.count : rounded;
      store_words(p, &s, codes, false, words + lane * p->stride);
      if (p->tiles->words != FB_FOUR_BYTES_BIASED) continue;
      uint32_t total = 0;
      for (int64_t i = 0; i < s.codes; i++) total += (uint32_t)codes[i];
      group_row(p, &s, group, FIRST_SUMS_AT)[lane] = (int32_t)(-total * 128);
    }
    fb_floats_of(p->problem->target)
        ->transpose(words, p->stride, (float*)group_row(p, &s, group, 0), rows, rows, s.depth,
                    FB_FLOAT32);
  }
}

/* A thread's scratch, in this order. */
typedef struct panel {
  int32_t *words, *sums;
  float* turned;  /* rows of y, or of the weight for matmul */
  float* totals;  /* of the spans so far, for each group */
  float* decoded; /* a row for linear, and one for each output for matmul */
  float *factors, *bias, *outliers;
} panel;

static int64_t total_rows(const product* p) {
  return p->spans > 1 ? p->groups * p->tiles->rows : 0;
}

static int64_t decoded_floats(const product* p) {
  return p->w_codes ? 0 : FLOAT_STRIDE * (p->problem->product == FB_LINEAR ? 1 : p->width);
}

static size_t panel_bytes(const product* p) {
  const int64_t each = p->stride + 2 * p->tiles->rows + total_rows(p) + 2 + p->outliers;
  return (size_t)(p->width * each + decoded_floats(p)) * sizeof(int32_t);
}

static panel panel_in(const product* p, void* scratch) {
  panel w = {.words = scratch};
  w.sums = w.words + p->width * p->stride;
  w.turned = (float*)(w.sums + p->width * p->tiles->rows);
  w.totals = w.turned + p->width * p->tiles->rows;
  w.decoded = w.totals + p->width * total_rows(p);
  w.factors = w.decoded + decoded_floats(p);
  w.bias = w.factors + p->width;
  w.outliers = w.bias + p->width;
  return w;
}

/* Decodes part of a row of the weight, and asks for the same part of a later one. */
static void decode_run(const fb_problem* given, int64_t row, int64_t col, int64_t count,
                       float* out) {
  const int64_t cols = given->weight->cols, first = given->first + row * cols + col;
  fb_prefetch_weight(given->weight, first + PREFETCH_ROWS * cols, count);
  given->decode(given->target, given->weight, first, count, out, FB_FLOAT32);
}

/* matmul's outputs are the weight's columns. */
static void decode_columns(const product* p, const span* s, int64_t left, int64_t kept,
                           const panel* w) {
  for (int64_t top = 0; top < s->count; top += TRANSPOSED_ROWS) {
    const int64_t rows = fb_min(TRANSPOSED_ROWS, s->count - top);
    for (int64_t i = 0; i < rows; i++)
      decode_run(p->problem, s->first + top + i, left, kept, w->turned + i * p->width);
    fb_floats_of(p->problem->target)
        ->transpose(w->turned, p->width, w->decoded + top, FLOAT_STRIDE, rows, kept, FB_FLOAT32);
  }
}

static float row_factor(const fb_problem* given, int64_t output) {
  const fb_weight* w = given->weight;
  const int64_t block = fb_scale_row(w, given->first / w->cols + output);
  return fb_factors_at(w, block).scale * w->format.gain;
}

static void load_panel(const product* p, const span* s, int64_t left, int64_t kept, int64_t outputs,
                       const panel* w) {
  const fb_problem* given = p->problem;
  const bool is_linear = given->product == FB_LINEAR;
  if (!is_linear) decode_columns(p, s, left, kept, w);
  _Alignas(FB_CACHE_LINE) int8_t rounded[FB_ROTATED_SPAN];
  for (int64_t j = 0; j < kept; j++) {
    const int8_t* codes = p->w_codes ? p->w_codes + (left + j) * s->count : rounded;
    if (!p->w_codes) {
      if (is_linear) decode_run(given, left + j, s->first, s->count, w->decoded);
      w->factors[j] = round_rotated(p, s, w->decoded + (is_linear ? 0 : j * FLOAT_STRIDE), rounded);
    } else if (given->weight) {
      w->factors[j] = row_factor(given, left + j);
    }
    store_words(p, s, codes, p->tiles->words == FB_FOUR_BYTES_BIASED, w->words + j * p->stride);
    w->bias[j] = given->bias ? given->bias[left + j] : 0;
    for (int64_t c = 0; c < p->outliers; c++)
      w->outliers[j * p->outliers + c] = codes[p->columns[c]];
  }
  for (int64_t j = kept; j < outputs; j++) {
    memset(w->words + j * p->stride, 0, (size_t)s->depth * sizeof *w->words);
    memset(w->outliers + j * p->outliers, 0, (size_t)p->outliers * sizeof *w->outliers);
    w->factors[j] = w->bias[j] = 0;
  }
}

/* Turns a group's results round into y. */
static void store_group(const product* p, const panel* w, int64_t group, int64_t left, int64_t kept,
                        int64_t outputs) {
  const fb_problem* given = p->problem;
  const fb_float_kernels* floats = fb_floats_of(given->target);
  const int64_t rows = p->tiles->rows, n = given->outputs;
  const int64_t top = p->top + group * rows, height = fb_min(rows, given->m - top);
  void* y = fb_at(given->y, top * n + left, given->dtype);
  if (given->dtype == FB_FLOAT32) { /* or int32: the bits only move */
    floats->transpose(w->sums, rows, y, n, kept, height, FB_FLOAT32);
    return;
  }
  floats->transpose(w->sums, rows, w->turned, p->width, outputs, rows, FB_FLOAT32);
  for (int64_t i = 0; i < height; i++)
    floats->narrow(w->turned + i * p->width, NULL, fb_at(y, i * n, given->dtype), kept,
                   given->dtype);
}

static int64_t output_step(const fb_int8_tiles* tiles) {
  int64_t step = tiles->outputs;
  while (step % FB_INT8_DOT_OUTPUTS) step += tiles->outputs;
  return step;
}

static void multiply_panels(void* argument, int64_t begin, int64_t end, void* scratch) {
  const product* p = argument;
  const int rows = p->tiles->rows;
  const panel w = panel_in(p, scratch);
  for (int64_t item = begin * p->spans; item < end * p->spans; item++) {
    const int64_t task = item / p->spans, left = task / p->shares * p->width;
    const int64_t share = task % p->shares, kept = fb_min(p->width, p->problem->outputs - left);
    const int64_t outputs = fb_round_up(kept, output_step(p->tiles));
    const span s = span_at(p, item % p->spans);
    const bool is_last = s.index + 1 == p->spans;
    if (task == begin || !share || p->spans > 1) load_panel(p, &s, left, kept, outputs, &w);
    for (int64_t group = share; group < p->groups; group += p->shares) {
      p->tiles->multiply(w.words, p->stride, outputs, group_row(p, &s, group, 0), s.depth, w.sums);
      float* totals = p->spans > 1 ? w.totals + group * outputs * rows : NULL;
      const fb_int8_terms terms = {.row_factors = (float*)group_row(p, &s, group, FACTORS_AT),
                                   .col_factors = w.factors,
                                   .bias = w.bias,
                                   .earlier = s.index ? totals : NULL,
                                   .outliers = p->outliers,
                                   .x_outliers = (float*)group_row(p, &s, group, p->depth),
                                   .w_outliers = w.outliers};
      if (p->problem->weight)
        fb_int8_floats_of(p->problem->target)
            ->rescale(w.sums, is_last ? (float*)w.sums : totals, outputs, rows, &terms);
      if (is_last) store_group(p, &w, group, left, kept, outputs);
    }
  }
}

/* The widest panel that fits the cache, narrowed until the threads get equal numbers of them. */
static int64_t panel_width(const product* p, int64_t threads) {
  const int64_t step = output_step(p->tiles), steps = fb_ceil_div(p->problem->outputs, step);
  const int64_t budget = p->problem->target == FB_AMX ? 2 * PANEL_BYTES : PANEL_BYTES;
  const int64_t limit = p->problem->product == FB_LINEAR ? MAX_PANEL_OUTPUTS : MAX_MATMUL_OUTPUTS;
  const int64_t most = fb_max(1, fb_min(budget / (4 * p->depth), limit) / step);
  return fb_ceil_div(steps, fb_round_up(fb_ceil_div(steps, most), threads)) * step;
}

static double nanoseconds(const fb_problem* given, bool rotated) {
  const double size = (double)given->inputs * (double)given->outputs;
  return size * ((double)given->m / fb_int8_tiles_of(given->target)->products_per_nanosecond +
                 rotated * (FB_DECODE_NANOSECONDS + ROUND_NANOSECONDS));
}

static fb_status multiply(product* p) {
  const fb_problem* given = p->problem;
  const fb_int8_tiles* tiles = p->tiles = fb_int8_tiles_of(given->target);
  const int64_t threads = fb_get_num_threads(), m = given->m;
  p->spans = fb_ceil_div(given->inputs, p->rounding.span);
  p->depth = span_at(p, 0).depth;
  p->stride = p->depth | LINE_WORDS; /* an odd number of lines, so rows do not share cache sets */
  p->width = panel_width(p, threads);
  const int64_t panels = fb_ceil_div(given->outputs, p->width);
  const int64_t batch = fb_round_up(fb_ceil_div(m, fb_ceil_div(m, FB_MAX_BATCH)), tiles->rows);
  void* packed;
  FB_TRY(
      fb_allocate_aligned(&packed, (size_t)(batch / tiles->rows * p->spans * group_words(p)) * 4));
  p->packed = packed;
  fb_status status = FB_OK;
  for (p->top = 0; p->top < m && status == FB_OK; p->top += batch) {
    fb_problem piece = *given;
    piece.m = fb_min(batch, m - p->top);
    p->groups = fb_ceil_div(piece.m, tiles->rows);
    p->shares = fb_min(p->groups, fb_ceil_div(threads, panels));
    status = fb_parallel(p->groups * p->spans, (double)(tiles->rows * p->rounding.span) / 3,
                         (size_t)((tiles->rows + 1) * p->stride * 4), pack_groups, p);
    if (status != FB_OK) break;
    const int64_t tasks = panels * p->shares;
    status = fb_parallel(tasks, nanoseconds(&piece, p->rounding.rotated) / (double)tasks,
                         panel_bytes(p), multiply_panels, p);
  }
  fb_free_aligned(packed);
  return status;
}

fb_status fb_backend_int8_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                 int32_t* sums, int64_t m, int64_t n, int64_t k) {
  const fb_problem given = {
      .target = context->target, .m = m, .inputs = k, .outputs = n, .y = sums, .dtype = FB_FLOAT32};
  return multiply(&(product){.problem = &given, .rounding.span = k, .x_codes = a, .w_codes = b});
}

static fb_status run(const fb_problem* given) {
  product p = {.problem = given,
               .rounding = fb_rounding_of(given->weight, given->product, given->activations)};
  if (p.rounding.rotated) return multiply(&p);
  const int64_t m = given->m, k = given->inputs;
  void* memory;
  FB_TRY(fb_allocate_aligned(&memory, (size_t)(m + k) * 4 + (size_t)k));
  float* scales = memory;
  int32_t* columns = (int32_t*)(scales + m);
  uint8_t* marks = memset(columns + k, 0, (size_t)k);
  const float limit = fb_int8_limit(given->threshold);
  fb_status status = fb_int8_encode_rows(
      given->target, &(fb_int8_encoding){given->x, given->dtype, m, k, limit, NULL, scales, marks});
  p.w_codes = (const int8_t*)given->weight->parts[FB_CODES] + given->first;
  p.x_scales = scales, p.columns = columns;
  for (int32_t col = 0; col < k; col++)
    if (marks[col]) columns[p.outliers++] = col;
  if (status == FB_OK) status = multiply(&p);
  fb_free_aligned(memory);
  return status;
}

static bool supports(const fb_problem* given) { return given->activations == FB_INT8_ACTIVATIONS; }

static double cost(const fb_problem* given) {
  return nanoseconds(given,
                     fb_rounding_of(given->weight, given->product, given->activations).rotated);
}

const fb_multiplier fb_int8_many = {supports, cost, run};
