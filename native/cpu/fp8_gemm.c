/* Products with FP8 activations. No CPU multiplies that type, so x is rounded to it and widened
 * again, and the product is then one of float32. */
#include "common/activations.h"
#include "cpu/products.h"

#define ROUND_NANOSECONDS 0.6 /* per element */

typedef struct fp8_job {
  const fb_problem* problem;
  float *x, *y;
} fp8_job;

/* The checkpoint's, or the least that clips nothing. NaN if the largest magnitude is not finite. */
static float scale_for(const fb_problem* p, fb_rounding rounding, float largest) {
  if (!isfinite(largest)) return NAN;
  if (rounding.is_own && p->input_scale) return p->input_scale;
  return fb_e4m3_scale(largest, rounding.powers_of_two);
}

static void round_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fp8_job* job = argument;
  const fb_problem* p = job->problem;
  const fb_float_kernels* floats = fb_floats_of(p->target);
  const fb_rounding rounding = fb_rounding_of(p->weight, p->product, p->activations);
  for (int64_t row = begin; row < end; row++)
    for (int64_t first = 0; first < p->inputs; first += rounding.span) {
      const int64_t at = row * p->inputs + first, count = fb_min(rounding.span, p->inputs - first);
      float* values = job->x + at;
      floats->widen(fb_at(p->x, at, p->dtype), values, count, p->dtype);
      const float scale = scale_for(p, rounding, floats->largest(values, count));
      for (int64_t i = 0; i < count; i++)
        values[i] = fb_activation_level(FB_FP8_ACTIVATIONS, values[i], scale) * scale;
    }
}

static void narrow_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fp8_job* job = argument;
  const fb_problem* p = job->problem;
  fb_floats_of(p->target)->narrow(job->y + begin * p->outputs, NULL,
                                  fb_at(p->y, begin * p->outputs, p->dtype),
                                  (end - begin) * p->outputs, p->dtype);
}

static fb_problem widened(const fb_problem* p, const fp8_job* job) {
  fb_problem wide = *p;
  wide.x = job->x, wide.y = job->y;
  wide.dtype = FB_FLOAT32, wide.activations = FB_UNROUNDED;
  return wide;
}

static bool supports(const fb_problem* p) { return p->activations == FB_FP8_ACTIVATIONS; }

static double cost(const fb_problem* p) {
  const fb_problem wide = widened(p, &(fp8_job){0});
  return fb_mixed.cost(&wide) + (double)(p->m * p->inputs) * ROUND_NANOSECONDS;
}

static fb_status run(const fb_problem* p) {
  const bool narrows = p->dtype != FB_FLOAT32;
  void* memory;
  FB_TRY(fb_allocate_aligned(&memory,
                             (size_t)(p->m * (p->inputs + narrows * p->outputs)) * sizeof(float)));
  fp8_job job = {p, memory, narrows ? (float*)memory + p->m * p->inputs : p->y};
  const fb_problem wide = widened(p, &job);
  fb_status status = fb_parallel(p->m, (double)p->inputs * ROUND_NANOSECONDS, 0, round_rows, &job);
  if (status == FB_OK) status = fb_mixed.run(&wide);
  if (status == FB_OK && narrows)
    status = fb_parallel(p->m, (double)p->outputs * FB_DECODE_NANOSECONDS, 0, narrow_rows, &job);
  fb_free_aligned(memory);
  return status;
}

const fb_multiplier fb_fp8_many = {supports, cost, run};
