/* GEMV: a few rows times int8 weights, in float32. Codes go from memory to registers, where each
 * conversion serves several rows, and the scale multiplies the finished sum. */
#include <stdlib.h>

#include "cpu/int8.h"
#include "cpu/scales.h"

enum { OUTPUTS = FB_INT8_DOT_OUTPUTS, BLOCK = 16 /* outputs that share a line of y */ };

typedef struct product {
  const fb_plan* plan;
  const void* bias;
  const float* x;
  int64_t x_stride, m;
  void* y;
} product;

static void multiply_blocks(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const product* p = argument;
  const fb_weight* weight = p->plan->weight;
  const fb_int8_floats* kernels = fb_int8_floats_of(p->plan->target);
  const int64_t n = weight->rows, k = weight->cols;
  for (int64_t left = begin * BLOCK; left < fb_min(end * BLOCK, n); left += OUTPUTS) {
    const int8_t* rows[OUTPUTS];
    for (int j = 0; j < OUTPUTS; j++)
      rows[j] = (const int8_t*)(weight->parts[FB_CODES] + (uintptr_t)(fb_min(left + j, n - 1) * k));
    float sums[FB_INT8_FEW_ROWS][OUTPUTS];
    kernels->dots(rows, OUTPUTS * k, p->x, p->x_stride, p->m, k, sums);
    for (int64_t col = left; col < fb_min(left + OUTPUTS, n); col++) {
      const float factor = fb_stored_scale(weight, col) * FB_INT8_STEP;
      const float bias = p->bias ? fb_load(p->bias, col, p->plan->bias_dtype) : 0;
      for (int64_t i = 0; i < p->m; i++)
        fb_store(p->y, i * n + col, sums[i][col - left] * factor + bias, p->plan->dtype);
    }
  }
}

static fb_status launch(const fb_context* context, const fb_plan* plan,
                        const fb_operands* operands) {
  const int64_t n = plan->weight->rows, k = plan->weight->cols;
  /* Whole lines, and an odd number of them, so that the rows do not share cache sets. */
  enum { LINE = FB_CACHE_LINE / sizeof(float) };
  const int64_t stride = (fb_ceil_div(k, LINE) | 1) * LINE;
  void* wide;
  FB_TRY(fb_allocate_aligned(&wide,
                             (size_t)(fb_min(plan->m, FB_INT8_FEW_ROWS) * stride) * sizeof(float)));
  fb_status status = FB_OK;
  for (int64_t top = 0; top < plan->m && status == FB_OK; top += FB_INT8_FEW_ROWS) {
    const int64_t m = fb_min(plan->m - top, FB_INT8_FEW_ROWS);
    for (int64_t i = 0; k && i < m; i++)
      fb_floats_of(context->target)
          ->widen(fb_at(operands->x, (top + i) * k, plan->dtype), (float*)wide + i * stride, k,
                  plan->dtype);
    product p = {plan, operands->bias, wide, stride, m, fb_at(operands->y, top * n, plan->dtype)};
    const double nanoseconds = (double)(BLOCK * k) * (0.06 + 0.02 * (double)m);
    status = fb_parallel(fb_ceil_div(n, BLOCK), nanoseconds, 0, multiply_blocks, &p);
  }
  fb_free_aligned(wide);
  return status;
}

static bool supports(const fb_plan* plan) {
  return fb_is_llm_int8(plan->weight) && plan->product == FB_LINEAR && !plan->groups &&
         (!plan->exact || plan->m <= FB_INT8_FEW_ROWS);
}

static double cost(fb_plan* plan) {
  const double products = (double)plan->m * (double)fb_element_count(plan->weight);
  return products / (4000.0 * fb_floats_of(plan->target)->lanes);
}

const fb_kernel fb_int8_few_kernels[] = {{"int8_few", supports, cost, launch, FB_UNROUNDED}, {0}};
