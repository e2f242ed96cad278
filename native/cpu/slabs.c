/* matmul on integer levels for one row of x at a time. The weight is cut into slabs of whole rows,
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
  fb_fixed_format format;
  int64_t slab_rows, slabs, width, row_scales;
  int64_t stride; /* of a slab's sums: `width` in the kernels' order, then those of any offsets */
  float* sums;
  atomic_bool overflowed;
} slab_job;

static const fb_fixed_kernels* kernels_of(const fb_problem* p) {
  return fb_fixed_of(p->target, p->weight, FB_MATMUL);
}

static int64_t scale_room(const slab_job* job) {
  return FB_ACCUMULATED_ROWS * job->row_scales + FB_SCALE_SLACK;
}

static void sum_slabs(void* argument, int64_t begin, int64_t end, void* scratch) {
  const slab_job* job = argument;
  const fb_problem* p = job->problem;
  float* scales = scratch; /* then the offsets, and any widened codes */
  for (int64_t slab = begin; slab < end; slab++) {
    float* sums = job->sums + slab * job->stride;
    const int64_t last = fb_min(p->inputs, (slab + 1) * job->slab_rows);
    memset(sums, 0, (size_t)job->stride * sizeof *sums);
    for (int64_t row = slab * job->slab_rows; row < last; row += FB_ACCUMULATED_ROWS) {
      float factors[FB_ACCUMULATED_ROWS];
      const int64_t rows = fb_min(FB_ACCUMULATED_ROWS, last - row);
      for (int j = 0; j < rows; j++) factors[j] = fb_load(p->x, row + j, p->dtype);
      const int64_t first = p->first + row * p->outputs, size = rows * p->outputs;
      if (job->format.scales_are_ready) fb_prefetch_scales(p->weight, first + size, size);
      const fb_fixed_rows w =
          fb_fixed_rows_at(&job->format, first, rows, p->outputs / FB_UNIT, scales,
                           scales + scale_room(job), (uint8_t*)(scales + 2 * scale_room(job)));
      job->kernels->accumulate(&w, factors, sums, sums + job->width);
    }
  }
}

static void add_offsets(const slab_job* job, int64_t first, int64_t count, float* plain) {
  const int shift = fb_scale_shift(job->format.geometry);
  float totals[RUN >> FB_SHIFT_16] = {0};
  for (int64_t slab = 0; slab < job->slabs; slab++)
    for (int64_t i = 0; i < count >> shift; i++)
      totals[i] += job->sums[slab * job->stride + job->width + (first >> shift) + i];
  for (int64_t i = 0; i < count; i++) plain[i] += totals[i >> shift];
}

static void finish_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  slab_job* job = argument;
  const fb_problem* p = job->problem;
  const fb_float_kernels* floats = fb_floats_of(p->target);
  for (int64_t first = begin * RUN; first < end * RUN; first += RUN) {
    const int64_t count = fb_min(RUN, p->outputs - first);
    float *total = job->sums + first, plain[RUN];
    for (int64_t slab = 1; slab < job->slabs; slab++)
      floats->narrow(total + slab * job->stride, total, total, RUN, FB_FLOAT32);
    job->kernels->unshuffle(&job->format, total, count / FB_UNIT, plain);
    if (job->format.has_offsets) add_offsets(job, first, count, plain);
    if (!isfinite(floats->largest(plain, count))) job->overflowed = true;
    fb_finish(p, plain, 0, first, count);
  }
}

static bool supports(const fb_problem* p) {
  return p->product == FB_MATMUL && !p->exact && kernels_of(p);
}

static double cost(const fb_problem* p) {
  return (double)p->m * (double)p->inputs * (double)p->outputs * REGISTER_NANOSECONDS /
         kernels_of(p)->lanes;
}

static fb_status run_row(const fb_problem* p, slab_job* job) {
  const size_t scratch = 2 * (size_t)scale_room(job) * sizeof(float) +
                         (size_t)(fb_is_narrow(p->weight) ? FB_ACCUMULATED_ROWS * p->outputs : 0);
  const double finishing = (double)job->slabs * RUN * REGISTER_NANOSECONDS / job->kernels->lanes;
  job->problem = p;
  job->overflowed = false;
  FB_TRY(fb_parallel(job->slabs, cost(p) / (double)job->slabs, scratch, sum_slabs, job));
  FB_TRY(fb_parallel(job->width / RUN, finishing + RUN, 0, finish_runs, job));
  return job->overflowed ? fb_multiply_in_float32(p) : FB_OK;
}

static fb_status run(const fb_problem* p) {
  slab_job job = {.kernels = kernels_of(p),
                  .slab_rows = fb_round_up(fb_ceil_div(p->inputs, MOST_SLABS), LEAST_SLAB_ROWS),
                  .width = fb_round_up(p->outputs, RUN)};
  fb_describe_fixed(p->target, job.kernels, p->weight, &job.format);
  job.row_scales = fb_scale_count(job.format.geometry, p->outputs / FB_UNIT);
  job.stride = job.width + (job.format.has_offsets ? fb_round_up(job.row_scales, RUN) : 0);
  job.slabs = fb_ceil_div(p->inputs, job.slab_rows);
  void* sums;
  FB_TRY(fb_allocate_aligned(&sums, (size_t)(job.slabs * job.stride) * sizeof(float)));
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
