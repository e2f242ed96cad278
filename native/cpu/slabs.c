/* matmul on 4-bit weights for one row of x at a time. The weight is cut into slabs of whole rows,
 * so each thread reads memory in order and decodes in registers. Every slab has its own sums, and
 * the cuts depend on the shape alone, so the result does not depend on the threads. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/fixed.h"
#include "cpu/products.h"

enum {
  MOST_SLABS = 32,
  LEAST_SLAB_ROWS = 32,
  RUN = 128 /* outputs; a multiple of every set's step */
};
#define REGISTER_NANOSECONDS 0.58 /* for each register's worth of weights, or of sums */

typedef struct slab_job {
  const fb_problem* problem;
  const fb_fixed_kernels* kernels;
  int64_t slab_rows, slabs, width;
  float* sums; /* [slabs][width], in the kernels' order */
  atomic_bool overflowed;
} slab_job;

/* The Arm extensions' kernels never form whole levels, so they cannot blend. */
static const fb_fixed_kernels* kernels_of(int32_t target) {
  return FB_NEON_OR(target, &fb_fixed_neon, fb_fixed_of(target));
}

static void sum_slabs(void* argument, int64_t begin, int64_t end, void* scratch) {
  const slab_job* job = argument;
  const fb_problem* p = job->problem;
  for (int64_t slab = begin; slab < end; slab++) {
    float* sums = job->sums + slab * job->width;
    const int64_t last = fb_min(p->inputs, (slab + 1) * job->slab_rows);
    memset(sums, 0, (size_t)job->width * sizeof *sums);
    for (int64_t row = slab * job->slab_rows; row < last; row += FB_BLEND_ROWS) {
      float factors[FB_BLEND_ROWS];
      const int64_t rows = fb_min(FB_BLEND_ROWS, last - row);
      for (int j = 0; j < rows; j++) factors[j] = fb_load(p->x, row + j, p->dtype);
      const fb_fixed_rows w = fb_fixed_rows_at(job->kernels, p->weight, p->first + row * p->outputs,
                                               rows, p->outputs / FB_UNIT, scratch);
      job->kernels->blend(&w, factors, sums);
    }
  }
}

static void finish_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  slab_job* job = argument;
  const fb_problem* p = job->problem;
  const fb_float_kernels* floats = fb_floats_of(p->target);
  for (int64_t first = begin * RUN; first < end * RUN; first += RUN) {
    const int64_t count = fb_min(RUN, p->outputs - first);
    float *total = job->sums + first, sorted[RUN];
    for (int64_t slab = 1; slab < job->slabs; slab++)
      floats->narrow(total + slab * job->width, total, total, RUN, FB_FLOAT32);
    job->kernels->sort(fb_code_book_of(p->weight), total, count / FB_UNIT, sorted);
    if (!isfinite(floats->largest(sorted, count))) job->overflowed = true;
    fb_finish(p, sorted, 0, first, count);
  }
}

static bool supports(const fb_problem* p) {
  return kernels_of(p->target) && fb_has_code_book(p->weight) && p->product == FB_MATMUL &&
         p->outputs % FB_UNIT == 0 && !p->exact;
}

static double cost(const fb_problem* p) {
  return (double)p->m * (double)p->inputs * (double)p->outputs * REGISTER_NANOSECONDS /
         kernels_of(p->target)->lanes;
}

static fb_status run_row(const fb_problem* p, slab_job* job) {
  const size_t scales = (size_t)(FB_BLEND_ROWS * p->outputs / FB_UNIT) * sizeof(float);
  const double finishing = (double)job->slabs * RUN * REGISTER_NANOSECONDS / job->kernels->lanes;
  job->problem = p;
  job->overflowed = false;
  FB_TRY(fb_parallel(job->slabs, cost(p) / (double)job->slabs, scales, sum_slabs, job));
  FB_TRY(fb_parallel(job->width / RUN, finishing + RUN, 0, finish_runs, job));
  return job->overflowed ? fb_multiply_in_float32(p) : FB_OK;
}

static fb_status run(const fb_problem* p) {
  slab_job job = {.kernels = kernels_of(p->target),
                  .slab_rows = fb_round_up(fb_ceil_div(p->inputs, MOST_SLABS), LEAST_SLAB_ROWS),
                  .width = fb_round_up(p->outputs, RUN)};
  job.slabs = fb_ceil_div(p->inputs, job.slab_rows);
  void* sums;
  FB_TRY(fb_allocate_aligned(&sums, (size_t)(job.slabs * job.width) * sizeof(float)));
  job.sums = sums;
  fb_status status = FB_OK;
  for (int64_t i = 0; i < p->m && status == FB_OK; i++) {
    const fb_problem row = fb_rows_of(p, i, 1);
    status = run_row(&row, &job);
  }
  fb_free_aligned(sums);
  return status;
}

const fb_multiplier fb_slabs = {supports, cost, run};
