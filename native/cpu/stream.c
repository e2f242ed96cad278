/* GEMV in float32: a few rows of x, for any format and shape. Four rows of the weight at a
 * time are decoded into the first-level cache, and every row of x meets them there. */
#include <stdlib.h>

#include "cpu/formats.h"
#include "cpu/pool.h"
#include "cpu/products.h"

enum {
  BATCH = 16,         /* rows of x that share a decode */
  STRIP = 128,        /* columns in an item of matmul: a cache line of 4-bit codes */
  ROWS_PER_SUM = 256, /* matmul sums in two stages, which keeps long sums accurate */
  PREFETCH_ROWS = 2 * FB_STREAM_ROWS
};

#define DECODE_NANOSECONDS 0.13 /* per element, in short runs */
#define ROW_NANOSECONDS 0.37    /* per register of the weight and row of x */

typedef struct streaming {
  const fb_problem* problem;
  const float* x; /* padded with zeros */
  int64_t x_stride;
} streaming;

typedef struct buffers {
  float w[FB_STREAM_ROWS * FB_STREAM_WIDTH];
  float sums[BATCH * FB_STREAM_WIDTH];
  float totals[BATCH * FB_STREAM_WIDTH];
} buffers;

/* Decodes `count` columns of up to FB_STREAM_ROWS rows, pads them with zeros to a whole tile, and
 * returns its width. */
static int64_t decode_tile(const fb_problem* p, int64_t row, int64_t rows, int64_t col,
                           int64_t count, float* w) {
  const int64_t cols = p->weight->cols, width = fb_round_up(count, FB_STREAM_STEP);
  for (int64_t j = 0; j < FB_STREAM_ROWS; j++, w += FB_STREAM_WIDTH) {
    const int64_t filled = j < rows ? count : 0, first = p->first + (row + j) * cols + col;
    fb_prefetch_weight(p->weight, first + PREFETCH_ROWS * cols, count);
    if (filled) p->decode(p->target, p->weight, first, count, w, FB_FLOAT32);
    if (filled < width) memset(w + filled, 0, (size_t)(width - filled) * sizeof *w);
  }
  return width;
}

static void linear_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const streaming* job = argument;
  const fb_problem* p = job->problem;
  buffers* b = scratch;
  for (int64_t row = begin * FB_STREAM_ROWS; row < end * FB_STREAM_ROWS; row += FB_STREAM_ROWS) {
    const int64_t rows = fb_min(FB_STREAM_ROWS, p->outputs - row);
    memset(b->sums, 0, (size_t)p->m * FB_STREAM_ROWS * sizeof(float));
    for (int64_t col = 0; col < p->inputs; col += FB_STREAM_WIDTH) {
      const int64_t width =
          decode_tile(p, row, rows, col, fb_min(FB_STREAM_WIDTH, p->inputs - col), b->w);
      fb_floats_of(p->target)->dots(b->w, job->x + col, job->x_stride, p->m, width, b->sums);
    }
    for (int64_t i = 0; i < p->m; i++) fb_finish(p, b->sums + i * FB_STREAM_ROWS, i, row, rows);
  }
}

static void matmul_strip(const streaming* job, int64_t col, int64_t count, buffers* b) {
  const fb_problem* p = job->problem;
  const fb_float_kernels* kernels = fb_floats_of(p->target);
  const size_t bytes = (size_t)fb_round_up(count, FB_STREAM_STEP) * sizeof(float);
  for (int64_t first = 0; first < p->inputs; first += ROWS_PER_SUM) {
    for (int64_t i = 0; i < p->m; i++) memset(b->sums + i * FB_STREAM_WIDTH, 0, bytes);
    const int64_t end = fb_min(p->inputs, first + ROWS_PER_SUM);
    for (int64_t row = first; row < end; row += FB_STREAM_ROWS) {
      const int64_t width = decode_tile(p, row, end - row, col, count, b->w);
      kernels->accumulate(b->w, job->x + row, job->x_stride, p->m, width, b->sums);
    }
    for (int64_t at = 0; at < p->m * FB_STREAM_WIDTH; at += FB_STREAM_WIDTH)
      kernels->narrow(b->sums + at, first ? b->totals + at : NULL, b->totals + at, count,
                      FB_FLOAT32);
  }
  for (int64_t i = 0; i < p->m; i++) fb_finish(p, b->totals + i * FB_STREAM_WIDTH, i, col, count);
}

static void matmul_strips(void* argument, int64_t begin, int64_t end, void* scratch) {
  const streaming* job = argument;
  const int64_t last = fb_min(job->problem->outputs, end * STRIP);
  const int64_t width = job->problem->m > 2 ? FB_STREAM_WIDTH / 2 : FB_STREAM_WIDTH;
  for (int64_t col = begin * STRIP; col < last; col += width)
    matmul_strip(job, col, fb_min(width, last - col), scratch);
}

static double cost(const fb_problem* p) {
  const double each = DECODE_NANOSECONDS * (double)fb_ceil_div(p->m, BATCH) +
                      ROW_NANOSECONDS * (double)p->m / fb_floats_of(p->target)->lanes;
  return (double)p->inputs * (double)p->outputs * each;
}

static fb_status run_batch(const fb_problem* p, float* x, int64_t x_stride) {
  for (int64_t i = 0; i < p->m; i++) {
    float* row = x + i * x_stride;
    fb_floats_of(p->target)->widen(fb_at(p->x, i * p->inputs, p->dtype), row, p->inputs, p->dtype);
    memset(row + p->inputs, 0, (size_t)(x_stride - p->inputs) * sizeof *row);
  }
  const bool linear = p->product == FB_LINEAR;
  const int64_t items = fb_ceil_div(p->outputs, linear ? FB_STREAM_ROWS : STRIP);
  return fb_parallel(items, cost(p) / (double)items, sizeof(buffers),
                     linear ? linear_rows : matmul_strips, &(streaming){p, x, x_stride});
}

static fb_status run(const fb_problem* p) {
  const int64_t x_stride = fb_round_up(p->inputs, FB_STREAM_STEP);
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(fb_min(p->m, BATCH) * x_stride) * sizeof(float)));
  fb_status status = FB_OK;
  for (int64_t row = 0; row < p->m && status == FB_OK; row += BATCH) {
    const fb_problem batch = fb_rows_of(p, row, fb_min(BATCH, p->m - row));
    status = run_batch(&batch, x, x_stride);
  }
  fb_free_aligned(x);
  return status;
}

const fb_multiplier fb_stream = {NULL, cost, run};
