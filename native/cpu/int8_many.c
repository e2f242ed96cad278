/* Products of codes with exact integer sums: LLM.int8 with many rows, and the plain primitive.
 *
 * A batch of x is packed in groups of a tile's rows, word by word, so that a vector runs across the
 * rows. Each thread then copies a panel of the weight that fits its L2 cache, padded so that tiles
 * need no tails, and takes every group through it. The sums come out transposed. Outlier columns
 * join them in float32 before they are turned round. */
#include <stdlib.h>

#include "cpu/int8.h"
#include "cpu/scales.h"

enum {
  BATCH_ROWS = 512,
  PANEL_BYTES = 384 << 10,
  MAX_PANEL_OUTPUTS = 192,
  LINE_WORDS = FB_CACHE_LINE / sizeof(int32_t)
};

typedef struct product {
  int32_t target;
  const fb_int8_tiles* tiles;
  int64_t m, n, k;
  const int8_t *a, *b; /* `a` is null where x is still to be encoded */
  void* y;
  fb_dtype dtype;

  /* Null or zero for the primitive. */
  const fb_plan* plan;
  const fb_operands* operands;
  const float* x_scales;
  const int32_t* columns;
  int64_t outliers;

  int64_t depth, stride; /* words in a padded row, and between two rows */
  int64_t width;         /* outputs in a panel */
  int64_t top, groups;   /* of the present batch */
  int64_t shares;        /* tasks that divide a panel's groups */
  int32_t* packed;
} product;

/* A group holds rows of words: one of row factors, one of first sums, x, and x's outliers. */
enum { FACTORS_AT = -2, FIRST_SUMS_AT = -1 };

static int64_t group_words(const product* p) {
  return (p->depth + p->outliers - FACTORS_AT) * p->tiles->rows;
}

static int32_t* group_row(const product* p, int64_t group, int64_t word) {
  return p->packed + group * group_words(p) + (word - FACTORS_AT) * p->tiles->rows;
}

static void store_words(const product* p, const int8_t* restrict codes, bool biased,
                        void* restrict words) {
  const int64_t k = p->k, code_bytes = p->tiles->words == FB_TWO_SHORTS ? 2 : 1;
  if (code_bytes == 2)
    for (int64_t i = 0; i < k; i++) ((int16_t*)words)[i] = codes[i];
  else if (biased)
    for (int64_t i = 0; i < k; i++) ((uint8_t*)words)[i] = (uint8_t)(codes[i] + 128);
  else
    memcpy(words, codes, (size_t)k);
  memset((char*)words + k * code_bytes, 0, (size_t)(p->depth * 4 - k * code_bytes));
}

/* Encodes a row of x, and moves its outliers and its factor to lane `lane` of its group. */
static void encode_row(const product* p, int64_t row, int64_t group, int lane, int8_t* codes) {
  const void* x = fb_at(p->operands->x, row * p->k, p->dtype);
  const float limit = fb_int8_limit(p->plan->threshold), scale = p->x_scales[row];
  fb_int8_floats_of(p->target)->encode(x, p->k, limit, scale, codes, p->dtype);
  ((float*)group_row(p, group, FACTORS_AT))[lane] = scale * FB_INT8_STEP;
  for (int64_t c = 0; c < p->outliers; c++) {
    codes[p->columns[c]] = 0;
    ((float*)group_row(p, group, p->depth + c))[lane] = fb_load(x, p->columns[c], p->dtype);
  }
}

static void pack_groups(void* argument, int64_t begin, int64_t end, void* scratch) {
  const product* p = argument;
  const int rows = p->tiles->rows;
  int32_t* words = scratch;
  int8_t* encoded = (int8_t*)(words + rows * p->stride);
  for (int64_t group = begin; group < end; group++) {
    for (int lane = 0; lane < rows; lane++) {
      /* Rows past the end repeat the last; their sums are never stored. */
      const int64_t row = fb_min(p->top + group * rows + lane, p->m - 1);
      if (!p->a) encode_row(p, row, group, lane, encoded);
      const int8_t* codes = p->a ? p->a + row * p->k : encoded;
      store_words(p, codes, false, words + lane * p->stride);
      if (p->tiles->words != FB_FOUR_BYTES_BIASED) continue;
      uint32_t total = 0;
      for (int64_t i = 0; i < p->k; i++) total += (uint32_t)codes[i];
      group_row(p, group, FIRST_SUMS_AT)[lane] = (int32_t)(-total * 128);
    }
    fb_floats_of(p->target)->transpose(words, p->stride, (float*)group_row(p, group, 0), rows, rows,
                                       p->depth, FB_FLOAT32);
  }
}

/* A thread's scratch, in this order. */
typedef struct panel {
  int32_t *words, *sums;
  float *turned, *factors, *bias, *outliers;
} panel;

static size_t panel_bytes(const product* p) {
  return (size_t)(p->width * (p->stride + 2 * p->tiles->rows + 2 + p->outliers)) * sizeof(int32_t);
}

static panel load_panel(const product* p, int64_t left, int64_t outputs, void* scratch) {
  panel to = {.words = scratch};
  to.sums = to.words + p->width * p->stride;
  to.turned = (float*)(to.sums + p->width * p->tiles->rows);
  to.factors = to.turned + p->width * p->tiles->rows;
  to.bias = to.factors + p->width;
  to.outliers = to.bias + p->width;
  for (int64_t j = 0; j < outputs; j++) {
    const int64_t col = fb_min(left + j, p->n - 1);
    const int8_t* codes = p->b + col * p->k;
    store_words(p, codes, p->tiles->words == FB_FOUR_BYTES_BIASED, to.words + j * p->stride);
    if (!p->plan) continue;
    to.factors[j] = fb_stored_scale(p->plan->weight, col) * FB_INT8_STEP;
    to.bias[j] = p->operands->bias ? fb_load(p->operands->bias, col, p->plan->bias_dtype) : 0;
    for (int64_t c = 0; c < p->outliers; c++)
      to.outliers[j * p->outliers + c] = codes[p->columns[c]];
  }
  return to;
}

static int64_t output_step(const fb_int8_tiles* tiles) {
  int64_t step = tiles->outputs;
  while (step % FB_INT8_DOT_OUTPUTS) step += tiles->outputs;
  return step;
}

static void multiply_panels(void* argument, int64_t begin, int64_t end, void* scratch) {
  const product* p = argument;
  const fb_float_kernels* floats = fb_floats_of(p->target);
  const int rows = p->tiles->rows;
  panel w = {0};
  for (int64_t task = begin; task < end; task++) {
    const int64_t left = task / p->shares * p->width, share = task % p->shares;
    const int64_t kept = fb_min(p->width, p->n - left);
    const int64_t outputs = fb_round_up(kept, output_step(p->tiles));
    if (task == begin || !share) w = load_panel(p, left, outputs, scratch);
    for (int64_t group = share; group < p->groups; group += p->shares) {
      p->tiles->multiply(w.words, p->stride, outputs, group_row(p, group, 0), p->depth, w.sums);
      const fb_int8_terms terms = {
          (float*)group_row(p, group, FACTORS_AT), w.factors, w.bias, p->outliers,
          (float*)group_row(p, group, p->depth),   w.outliers};
      if (p->plan) fb_int8_floats_of(p->target)->rescale(w.sums, outputs, rows, &terms);
      const int64_t top = p->top + group * rows, height = fb_min(rows, p->m - top);
      void* y = fb_at(p->y, top * p->n + left, p->dtype);
      if (p->dtype == FB_FLOAT32) { /* or int32: the bits only move */
        floats->transpose(w.sums, rows, y, p->n, kept, height, FB_FLOAT32);
        continue;
      }
      floats->transpose(w.sums, rows, w.turned, p->width, outputs, rows, FB_FLOAT32);
      for (int64_t i = 0; i < height; i++)
        floats->narrow(w.turned + i * p->width, NULL, fb_at(y, i * p->n, p->dtype), kept, p->dtype);
    }
  }
}

/* The widest panel that fits the cache, narrowed until the threads get equal numbers of them. */
static int64_t panel_width(const product* p, int64_t threads) {
  const int64_t step = output_step(p->tiles), steps = fb_ceil_div(p->n, step);
  const int64_t budget = p->target == FB_AMX ? 2 * PANEL_BYTES : PANEL_BYTES;
  const int64_t most = fb_max(1, fb_min(budget / (4 * p->depth), MAX_PANEL_OUTPUTS) / step);
  return fb_ceil_div(steps, fb_round_up(fb_ceil_div(steps, most), threads)) * step;
}

static fb_status multiply(product* p) {
  const fb_int8_tiles* tiles = p->tiles = fb_int8_tiles_of(p->target);
  const int64_t threads = fb_get_num_threads();
  p->depth = fb_round_up(fb_ceil_div(p->k, tiles->words == FB_TWO_SHORTS ? 2 : 4), LINE_WORDS);
  p->stride = p->depth | LINE_WORDS; /* an odd number of lines, so rows do not share cache sets */
  p->width = panel_width(p, threads);
  const int64_t panels = fb_ceil_div(p->n, p->width);
  const int64_t batch = fb_round_up(fb_ceil_div(p->m, fb_ceil_div(p->m, BATCH_ROWS)), tiles->rows);
  void* packed;
  FB_TRY(fb_allocate_aligned(&packed, (size_t)(batch / tiles->rows * group_words(p)) * 4));
  p->packed = packed;
  fb_status status = FB_OK;
  for (p->top = 0; p->top < p->m && status == FB_OK; p->top += batch) {
    p->groups = fb_ceil_div(fb_min(batch, p->m - p->top), tiles->rows);
    p->shares = fb_min(p->groups, fb_ceil_div(threads, panels));
    const double group_size = (double)(tiles->rows * p->k);
    status = fb_parallel(p->groups, group_size / 3, (size_t)(tiles->rows * p->stride * 4 + p->k),
                         pack_groups, p);
    if (status != FB_OK) break;
    const double products = group_size * (double)(p->groups * p->width) / (double)p->shares;
    status = fb_parallel(panels * p->shares, products / tiles->products_per_nanosecond,
                         panel_bytes(p), multiply_panels, p);
  }
  fb_free_aligned(packed);
  return status;
}

fb_status fb_backend_int8_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                 int32_t* sums, int64_t m, int64_t n, int64_t k) {
  return multiply(&(product){.target = context->target,
                             .m = m,
                             .n = n,
                             .k = k,
                             .a = a,
                             .b = b,
                             .y = sums,
                             .dtype = FB_FLOAT32});
}

fb_status fb_int8_many_rows(const fb_context* context, const fb_plan* plan,
                            const fb_operands* operands) {
  const int64_t m = plan->m, k = plan->weight->cols;
  void* memory;
  FB_TRY(fb_allocate_aligned(&memory, (size_t)(m + k) * 4 + (size_t)k));
  float* scales = memory;
  int32_t* columns = (int32_t*)(scales + m);
  uint8_t* marks = memset(columns + k, 0, (size_t)k);
  const float limit = fb_int8_limit(plan->threshold);
  fb_status status = fb_int8_encode_rows(
      context->target,
      &(fb_int8_encoding){operands->x, plan->dtype, m, k, limit, NULL, scales, marks});
  product p = {.target = context->target,
               .m = m,
               .n = plan->weight->rows,
               .k = k,
               .b = (const int8_t*)plan->weight->parts[FB_CODES],
               .y = operands->y,
               .dtype = plan->dtype,
               .plan = plan,
               .operands = operands,
               .x_scales = scales,
               .columns = columns};
  for (int32_t col = 0; col < k; col++)
    if (marks[col]) columns[p.outliers++] = col;
  if (status == FB_OK) status = multiply(&p);
  fb_free_aligned(memory);
  return status;
}
