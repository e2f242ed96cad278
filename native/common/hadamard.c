/* A product with trellis codes, section by section. */
#include "common/hadamard.h"

static int64_t float_bytes(const fb_plan* plan, int64_t cols) {
  enum { ALIGNMENT = 256 };
  return fb_round_up(plan->m * cols * (int64_t)sizeof(float), ALIGNMENT);
}

/* matmul adds up its sections in float32. */
static int64_t total_bytes(const fb_plan* plan) {
  const bool adds = plan->product == FB_MATMUL && plan->weight->format.sections > 1;
  return adds ? float_bytes(plan, plan->weight->cols) : 0;
}

fb_plan fb_plan_of_levels(const fb_plan* plan, int64_t section, fb_weight* levels) {
  fb_plan inner = *plan;
  *levels = fb_levels_of(plan->weight, section);
  inner.weight = levels;
  inner.dtype = inner.bias_dtype = FB_FLOAT32;
  inner.has_dense = 0;
#ifdef FB_CPU_LIBRARY
  /* Otherwise its kernel may leave the levels unrounded, which is too much error for float32. */
  inner.exact = plan->exact || plan->dtype == FB_FLOAT32;
#endif
  return inner;
}

/* The rotated x and y, and any total, open the workspace. */
int64_t fb_rotated_bytes(const fb_plan* plan) {
  const fb_weight levels = fb_levels_of(plan->weight, 0);
  return float_bytes(plan, levels.cols) + float_bytes(plan, levels.matrix_rows) + total_bytes(plan);
}

static fb_rows from_column(fb_rows rows, int64_t col) {
  if (rows.address) rows.address = (const char*)rows.address + col * fb_dtype_bytes(rows.dtype);
  return rows;
}

/* Of the side that runs along the weight's rows or its columns. */
static fb_hadamard_job rotation_of(const fb_plan* plan, const fb_operands* operands,
                                   int64_t section, bool along_rows) {
  const fb_weight* w = plan->weight;
  const int64_t count = along_rows ? fb_section_rows(w) : w->cols;
  const int64_t skipped = section * count * fb_number_bytes(w->format.scales);
  return (fb_hadamard_job){
      .m = plan->m,
      .count = count,
      .size = along_rows ? w->format.block_rows : (int32_t)w->blocksize,
      .inwards = along_rows == (plan->product == FB_MATMUL),
      .gain = along_rows ? fb_rotation_gain(w) : 1,
      .scales = w->parts[along_rows ? FB_SCALES : FB_INPUT_SCALES] + (uintptr_t)skipped,
      .scale_type = w->format.scales,
      .expert_stride = w->format.sections * count,
      .offsets = operands->offsets,
      .groups = plan->groups};
}

fb_status fb_launch_rotated(const fb_context* context, const fb_kernel* row, const fb_plan* plan,
                            const fb_operands* operands) {
  const bool linear = plan->product == FB_LINEAR;
  const int64_t sections = plan->weight->format.sections;
  const fb_rows x = {operands->x, fb_plan_inputs(plan), plan->dtype};
  const fb_rows y = {operands->y, fb_plan_outputs(plan), plan->dtype};
  const fb_rows bias = {operands->bias, 0, plan->bias_dtype};
  const fb_rows total = {operands->workspace, y.stride, FB_FLOAT32};
  for (int64_t section = 0; section < sections; section++) {
    fb_weight levels;
    fb_plan inner = fb_plan_of_levels(plan, section, &levels);
    inner.workspace_bytes -= fb_rotated_bytes(plan);
    char* inner_x = (char*)operands->workspace + total_bytes(plan);
    char* inner_y = inner_x + float_bytes(plan, fb_plan_inputs(&inner));
    const fb_operands between = {inner_x, NULL, operands->offsets, inner_y,
                                 (char*)operands->workspace + fb_rotated_bytes(plan)};
    const int64_t first_row = section * fb_section_rows(plan->weight);

    fb_hadamard_job in = rotation_of(plan, operands, section, !linear);
    in.from = from_column(x, linear ? 0 : first_row);
    in.to = (fb_rows){inner_x, fb_plan_inputs(&inner), FB_FLOAT32};
    fb_hadamard_job out = rotation_of(plan, operands, section, linear);
    out.from = (fb_rows){inner_y, fb_plan_outputs(&inner), FB_FLOAT32};
    out.to = linear ? from_column(y, first_row) : section + 1 < sections ? total : y;
    out.addend = linear || !section ? from_column(bias, first_row) : total;

    FB_TRY(fb_backend_hadamard(context, &in));
    FB_TRY(row->launch(context, &inner, &between));
    FB_TRY(fb_backend_hadamard(context, &out));
  }
  return FB_OK;
}
