/* The rows of products.h's kernel table, and the steps that they all share: bias, groups and long
 * batches. */
#include "cpu/products.h"

#include <stdlib.h>

#include "common/activations.h"
#include "cpu/formats.h"
#include "cpu/int8.h"

enum { LAUNCH_NANOSECONDS = 3000 }; /* to round x, and to gather the threads */

/* Such a product rounds x unasked, or else takes int8_few. */
static bool is_llm_int8(const fb_plan* plan) {
  return fb_is_llm_int8(plan->weight) && plan->product == FB_LINEAR && !plan->exact &&
         !plan->groups && !plan->activations;
}

static fb_activations activations_of(const fb_plan* plan) {
  const bool rounds =
      is_llm_int8(plan) && plan->m > FB_INT8_FEW_ROWS && plan->weight->cols <= FB_INT8_LONGEST_SUM;
  return rounds ? FB_INT8_ACTIVATIONS : plan->activations;
}

static fb_problem problem_of(const fb_plan* plan) {
  return (fb_problem){.target = plan->target,
                      .product = plan->product,
                      .weight = plan->weight,
                      .decode = fb_decoder_of(plan->weight),
                      .m = plan->m,
                      .inputs = fb_plan_inputs(plan),
                      .outputs = fb_plan_outputs(plan),
                      .dtype = plan->dtype,
                      .exact = plan->exact,
                      .activations = activations_of(plan),
                      .threshold = plan->threshold,
                      .input_scale = plan->input_scale};
}

static bool can_run(const fb_multiplier* multiplier, const fb_problem* p) {
  return !multiplier->supports || multiplier->supports(p);
}

static double estimate(const fb_multiplier* multiplier, const fb_plan* plan) {
  fb_problem p = problem_of(plan);
  const int64_t pieces = fb_max(fb_min(plan->groups, p.m), fb_ceil_div(p.m, FB_MAX_BATCH));
  p.m = fb_ceil_div(p.m, pieces);
  double nanoseconds = (double)pieces * multiplier->cost(&p);
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_plan alone = fb_sibling_plan(plan, i);
    p = problem_of(&alone);
    nanoseconds += multiplier->cost(&p) - LAUNCH_NANOSECONDS;
  }
  return nanoseconds / 1000;
}

/* Rows that no weight contributes to. */
static void fill_with_bias(const fb_problem* p, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; i++)
    for (int64_t j = 0; j < p->outputs; j++)
      fb_store(p->y, i * p->outputs + j, p->bias ? p->bias[j] : 0, p->dtype);
}

static fb_status run_rows(const fb_multiplier* multiplier, const fb_problem* p, int64_t begin,
                          int64_t end) {
  fb_problem whole = *p;
  if (p->activations &&
      end - begin <= fb_rounding_of(p->weight, p->product, p->activations).few_rows)
    multiplier = &fb_mixed, whole.activations = FB_UNROUNDED;
  /* All rows share LLM.int8's outlier columns, so that kernel makes its own batches. */
  const int64_t most = multiplier == &fb_int8_many ? end - begin : FB_MAX_BATCH;
  for (int64_t row = begin; row < end; row += most) {
    const fb_problem batch = fb_rows_of(&whole, row, fb_min(most, end - row));
    FB_TRY(multiplier->run(&batch));
  }
  return FB_OK;
}

static fb_status run_groups(const fb_multiplier* multiplier, fb_problem* p, int64_t groups,
                            const int32_t* offsets) {
  int64_t begin = fb_min(p->m, fb_max(0, offsets[0]));
  fill_with_bias(p, 0, begin);
  for (int64_t group = 0; group < groups; group++) {
    const int64_t end = fb_min(p->m, fb_max(begin, offsets[group + 1]));
    p->first = group * p->inputs * p->outputs;
    FB_TRY(run_rows(multiplier, p, begin, end));
    begin = end;
  }
  fill_with_bias(p, begin, p->m);
  return FB_OK;
}

/* `wide` gets what the caller frees. */
static fb_status set_bias(fb_problem* p, const void* bias, fb_dtype dtype, void** wide) {
  p->bias = bias;
  if (!bias || dtype == FB_FLOAT32) return FB_OK;
  FB_TRY(fb_allocate_aligned(wide, (size_t)p->outputs * sizeof(float)));
  fb_floats_of(p->target)->widen(bias, *wide, p->outputs, dtype);
  p->bias = *wide;
  return FB_OK;
}

static fb_status launch(const fb_multiplier* multiplier, const fb_plan* plan,
                        const fb_operands* operands) {
  fb_problem all[1 + FB_MOST_SIBLINGS], *p = all;
  void* wide_biases[1 + FB_MOST_SIBLINGS] = {0};
  *p = problem_of(plan), p->x = operands->x, p->y = operands->y;
  fb_status status = set_bias(p, operands->bias, plan->bias_dtype, wide_biases);
  for (int i = 1; status == FB_OK && i <= plan->sibling_count; i++) {
    const fb_plan alone = fb_sibling_plan(plan, i - 1);
    all[i] = problem_of(&alone), all[i].x = p->x, all[i].y = (void*)plan->siblings[i - 1].y;
    all[i - 1].next = &all[i];
    status = set_bias(&all[i], (const void*)plan->siblings[i - 1].bias, plan->bias_dtype,
                      wide_biases + i);
  }
  if (status == FB_OK && !p->inputs)
    fill_with_bias(p, 0, p->m);
  else if (status == FB_OK)
    status = plan->groups ? run_groups(multiplier, p, plan->groups, operands->offsets)
                          : run_rows(multiplier, p, 0, p->m);
  for (int i = 0; i <= plan->sibling_count; i++) fb_free_aligned(wide_biases[i]);
  return status;
}

static const fb_multiplier* cheapest(const fb_problem* p) {
#define ADDRESS(name, set) &fb_##name,
  static const fb_multiplier* const rows[] = {FB_MULTIPLIERS(ADDRESS) NULL};
  const fb_multiplier* best = NULL;
  double least = 0;
  for (const fb_multiplier* const* row = rows; *row; row++) {
    if (!can_run(*row, p)) continue;
    const double cost = (*row)->cost(p);
    if (!best || cost < least) best = *row, least = cost;
  }
  return best;
}

static double best_cost(const fb_problem* p) { return cheapest(p)->cost(p); }
static fb_status run_best(const fb_problem* p) { return cheapest(p)->run(p); }

/* Experts get different numbers of rows, and a long batch ends in a short one, so each piece takes
 * the way that suits it. */
const fb_multiplier fb_mixed = {NULL, best_cost, run_best};

fb_status fb_multiply_in_float32(const fb_problem* problem) {
  fb_problem p = *problem;
  p.exact = true, p.next = NULL;
  FB_TRY(run_best(&p));
  return problem->next ? fb_multiply_in_float32(problem->next) : FB_OK;
}

static bool supports(const fb_multiplier* multiplier, const fb_plan* plan) {
  const fb_problem p = problem_of(plan);
  if (multiplier == &fb_mixed && !plan->groups && plan->m <= FB_MAX_BATCH) return false;
  return (!is_llm_int8(plan) || multiplier == &fb_int8_many) && can_run(multiplier, &p);
}

#define DEFINE_ROW(name, set)                                                             \
  static bool name##_supports(const fb_plan* plan) { return supports(&fb_##name, plan); } \
  static double name##_cost(fb_plan* plan) { return estimate(&fb_##name, plan); }         \
  static fb_status name##_launch(const fb_context* context, const fb_plan* plan,          \
                                 const fb_operands* operands) {                           \
    (void)context;                                                                        \
    return launch(&fb_##name, plan, operands);                                            \
  }
#define TYPED_ROW(name, set, type) {#name set, name##_supports, name##_cost, name##_launch, type},
#define ROW(name, set) TYPED_ROW(name, set, FB_UNROUNDED)

DEFINE_ROW(mixed, "")
DEFINE_ROW(int8_many, "")
DEFINE_ROW(fp8_many, "")
FB_MULTIPLIERS(DEFINE_ROW)

static const fb_kernel kernels[] = {ROW(mixed, "") FB_MULTIPLIERS(ROW){0}};
static const fb_kernel rounding_kernels[] = {TYPED_ROW(int8_many, "", FB_INT8_ACTIVATIONS)
                                                 TYPED_ROW(fp8_many, "", FB_FP8_ACTIVATIONS){0}};

const fb_kernel* const fb_kernel_sections[] = {kernels, rounding_kernels, fb_int8_few_kernels,
                                               NULL};

bool fb_backend_rotates(const fb_kernel* row) {
  (void)row;
  return false;
}

bool fb_backend_joins(const fb_kernel* row, const fb_plan* plan) {
  const fb_weight* w = plan->weight;
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_weight* other = plan->siblings[i].weight;
    if (other->blocksize != w->blocksize || memcmp(&other->format, &w->format, sizeof w->format))
      return false;
  }
  return row->launch == fixed_launch && !plan->activations && w->cols && plan->m <= FB_MAX_BATCH;
}
