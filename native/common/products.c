/* Entry points of the products, and the one place where a kernel is chosen. */
#include <stddef.h>
#include <string.h>

#include "common/activations.h"
#include "common/backend.h"
#include "common/checks.h"
#include "common/hadamard.h"
#include "common/permute.h"

const fb_kernel* fb_kernel_at(int32_t index) {
  for (const fb_kernel* const* section = fb_kernel_sections; *section; section++)
    for (const fb_kernel* row = *section; row->name; row++)
      if (index-- == 0) return row;
  return NULL;
}

const char* fb_kernel_name(int32_t kernel) {
  const fb_kernel* row = fb_kernel_at(kernel);
  return row ? row->name : NULL;
}

static bool is_empty(const fb_plan* plan) { return !plan->m || !fb_plan_outputs(plan); }

/* Even for few rows, so that a device which lacks the type says so at once. */
static fb_status check_activations(const fb_context* context, const fb_plan* plan) {
  (void)context;
  const fb_kernel* row;
  for (int32_t index = 0; (row = fb_kernel_at(index)); index++)
    if (row->activations == plan->activations && (is_empty(plan) || row->supports(plan)))
      return FB_OK;
  return fb_fail(FB_UNSUPPORTED, "no kernel takes 8-bit activations of this type");
}

static fb_status check_request(const fb_plan* plan) {
  FB_REQUIRE(plan && plan->size == sizeof *plan, "the plan is missing or of another version");
  FB_TRY(fb_check_weight(plan->weight));
  FB_TRY(fb_check_dtype(plan->dtype));
  FB_TRY(fb_check_dtype(plan->bias_dtype));
  FB_REQUIRE((unsigned)plan->product <= FB_MATMUL, "unknown product %d", (int)plan->product);
  FB_REQUIRE(plan->m >= 0 && plan->threshold >= 0, "a negative row count or threshold");
  FB_REQUIRE(plan->input_scale >= 0 && plan->input_scale <= FLT_MAX,
             "a negative or infinite input scale");
  FB_REQUIRE(!plan->groups || (plan->groups > 0 && plan->weight->rows % plan->groups == 0 &&
                               plan->groups < INT32_MAX && plan->m <= INT32_MAX),
             "%lld rows of x cannot meet %lld experts of %lld rows in all", (long long)plan->m,
             (long long)plan->groups, (long long)plan->weight->rows);
  FB_REQUIRE(!plan->weight->rows || fb_plan_n(plan) == plan->weight->matrix_rows,
             "the weight's matrices are not the product's");
  FB_REQUIRE(plan->kernel == FB_ANY_KERNEL || fb_kernel_at(plan->kernel), "unknown kernel %d",
             plan->kernel);
  FB_REQUIRE((unsigned)plan->sibling_count <= FB_MOST_SIBLINGS, "%d siblings", plan->sibling_count);
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_sibling* sibling = &plan->siblings[i];
    FB_TRY(fb_check_weight(sibling->weight));
    FB_REQUIRE(plan->product == FB_LINEAR && !plan->groups && sibling->y && !is_empty(plan) &&
                   sibling->weight->rows && sibling->weight->cols == plan->weight->cols,
               "siblings need a plain linear product, outputs, and the same number of columns");
    if (plan->weight->format.permuted || sibling->weight->format.permuted)
      return fb_fail(FB_UNSUPPORTED, "a permuted weight cannot share its x with siblings");
  }
  if (!plan->activations) return FB_OK;
  FB_REQUIRE((unsigned)plan->activations <= FB_FP8_ACTIVATIONS && !plan->exact,
             "activations %d are unknown, or the product is exact", (int)plan->activations);
  FB_RETURN_ON_TARGET(plan->target, 0, check_activations(context, plan));
}

static bool may_stay_unrounded(const fb_plan* plan) {
  const fb_rounding rounding = fb_rounding_of(plan->weight, plan->product, plan->activations);
  /* Experts are small, so their rounded copy is repaid later. */
  const int64_t later = plan->groups && !rounding.keeps_codes ? 4 : 1;
  return plan->m < later * rounding.sure_rows * fb_max(plan->groups, 1);
}

static bool supports(const fb_kernel* row, const fb_plan* plan) {
  if (plan->activations && row->activations != plan->activations) return false;
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_plan alone = fb_sibling_plan(plan, i);
    if (!supports(row, &alone)) return false;
  }
  if (fb_is_rotated(plan->weight) && row->launch && !fb_backend_rotates(row)) return false;
  return row->supports(plan) && (!plan->sibling_count || fb_backend_joins(row, plan));
}

static fb_status choose(const fb_context* context, fb_plan* plan) {
  (void)context; /* rows read the target from the plan */
  const fb_plan request = *plan;
  bool found = false;
  const fb_kernel* row;
  for (int32_t index = 0; (row = fb_kernel_at(index)); index++) {
    if (request.kernel != FB_ANY_KERNEL && request.kernel != index) continue;
    fb_plan candidate = request;
    if (!row->activations && may_stay_unrounded(&request)) candidate.activations = FB_UNROUNDED;
    if ((!row->launch && !request.has_dense) || !supports(row, &candidate)) continue;
    const double cost = row->cost(&candidate);
    if (found && cost >= plan->microseconds) continue;
    found = true;
    *plan = candidate;
    plan->microseconds = cost;
    plan->kernel = index;
    plan->use_dense = !row->launch;
  }
  if (found) return FB_OK;
  if (request.kernel == FB_ANY_KERNEL)
    return fb_fail(FB_UNSUPPORTED, "no kernel can compute this product");
  return fb_fail(FB_UNSUPPORTED, "kernel %s cannot compute this product",
                 fb_kernel_name(request.kernel));
}

/* The permuted x or y opens the workspace. */
static int64_t permuted_bytes(const fb_plan* plan) {
  enum { ALIGNMENT = 256 };
  if (!plan->weight->format.permuted || !fb_plan_inputs(plan)) return 0;
  return fb_round_up(plan->m * plan->weight->cols * fb_dtype_bytes(plan->dtype), ALIGNMENT);
}

/* The plan as a kernel sees it: for the weight as it is stored, which is put in `weight`. */
static fb_plan unpermuted(const fb_plan* plan, fb_weight* weight) {
  fb_plan stored = *plan;
  *weight = *plan->weight;
  weight->format.permuted = 0;
  stored.weight = weight;
  return stored;
}

static fb_status choose_permuted(const fb_context* context, fb_plan* plan) {
  fb_weight weight;
  fb_plan stored = unpermuted(plan, &weight);
  FB_TRY(choose(context, &stored));
  stored.weight = plan->weight;
  if (!stored.use_dense) stored.workspace_bytes += permuted_bytes(plan);
  *plan = stored;
  return FB_OK;
}

static fb_status launch_permuted(const fb_context* context, const fb_kernel* row,
                                 const fb_plan* plan, fb_operands operands) {
  fb_weight weight;
  fb_plan stored = unpermuted(plan, &weight);
  const int64_t bytes = permuted_bytes(plan);
  if (!bytes) return row->launch(context, &stored, &operands);
  void* between = operands.workspace;
  const bool linear = plan->product == FB_LINEAR;
  const fb_permutation job = {.weight = *plan->weight,
                              .from = linear ? operands.x : between,
                              .to = linear ? between : operands.y,
                              .offsets = operands.offsets,
                              .groups = plan->groups,
                              .m = plan->m,
                              .dtype = plan->dtype,
                              .to_stored = linear};
  stored.workspace_bytes -= bytes;
  operands.workspace = (char*)between + bytes;
  if (linear) {
    operands.x = between;
    FB_TRY(fb_backend_permute(context, &job));
    return row->launch(context, &stored, &operands);
  }
  operands.y = between;
  FB_TRY(row->launch(context, &stored, &operands));
  return fb_backend_permute(context, &job);
}

/* A kernel multiplies the levels between two rotations, or takes the weight whole. */
static fb_status choose_rotated(const fb_context* context, fb_plan* plan) {
  fb_weight levels;
  fb_plan best = fb_plan_of_levels(plan, 0, &levels);
  fb_status status = choose(context, &best);
  best.microseconds *= plan->weight->format.sections;
  best.workspace_bytes += fb_rotated_bytes(plan);
  fb_plan whole = *plan;
  if (choose(context, &whole) == FB_OK &&
      (status != FB_OK || whole.microseconds < best.microseconds))
    best = whole, status = FB_OK;
  FB_TRY(status);
  best.weight = plan->weight, best.has_dense = plan->has_dense, best.exact = plan->exact;
  best.dtype = plan->dtype, best.bias_dtype = plan->bias_dtype;
  *plan = best;
  return FB_OK;
}

fb_status fb_make_plan(fb_plan* plan) {
  FB_TRY(check_request(plan));
  if (plan->m <= fb_rounding_of(plan->weight, plan->product, plan->activations).few_rows)
    plan->activations = FB_UNROUNDED;
  plan->use_dense = 0;
  plan->workspace_bytes = 0;
  plan->microseconds = 0;
  memset(plan->tuning, 0, sizeof plan->tuning);
  if (is_empty(plan)) return FB_OK;
  if (fb_is_trellis(plan->weight) && !plan->sibling_count)
    FB_RETURN_ON_TARGET(plan->target, 0, choose_rotated(context, plan));
  FB_RETURN_ON_TARGET(plan->target, 0,
                      (plan->weight->format.permuted ? choose_permuted : choose)(context, plan));
}

fb_status fb_check_operands(const fb_plan* plan, const fb_operands* given) {
  FB_REQUIRE(plan && plan->size == sizeof *plan, "the plan is missing or of another version");
  if (is_empty(plan)) return FB_OK;
  const fb_kernel* row = fb_kernel_at(plan->kernel);
  FB_REQUIRE(row && row->launch, "the plan names no kernel of this library");
  FB_REQUIRE((given->x || !fb_plan_inputs(plan)) && given->y, "multiply: no input or no output");
  FB_REQUIRE(given->workspace || !plan->workspace_bytes, "multiply: no workspace");
  FB_REQUIRE(!given->offsets == !plan->groups, "multiply: offsets and groups go together");
  FB_REQUIRE(!given->bias || (plan->product == FB_LINEAR && !plan->groups),
             "multiply: a stray bias");
  return FB_OK;
}

fb_status fb_multiply(const fb_plan* plan, uintptr_t x, uintptr_t bias, uintptr_t offsets,
                      uintptr_t y, uintptr_t workspace, uintptr_t stream) {
  const fb_operands operands = {(const void*)x, (const void*)bias, (const int32_t*)offsets,
                                (void*)y, (void*)workspace};
  FB_TRY(fb_check_operands(plan, &operands));
  if (is_empty(plan)) return FB_OK;
  const fb_kernel* row = fb_kernel_at(plan->kernel);
  if (fb_is_trellis(plan->weight) && !fb_backend_rotates(row))
    FB_RETURN_ON_TARGET(plan->target, stream, fb_launch_rotated(context, row, plan, &operands));
  FB_RETURN_ON_TARGET(plan->target, stream,
                      plan->weight->format.permuted ? launch_permuted(context, row, plan, operands)
                                                    : row->launch(context, plan, &operands));
}
