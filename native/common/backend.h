/* What each library supplies to the shared entry points. Those check the arguments, drop empty work
 * and enter the target first, so nothing declared here needs to. */
#ifndef FEWBITS_COMMON_BACKEND_H
#define FEWBITS_COMMON_BACKEND_H

#include <stdbool.h>

#include "common/error.h"
#include "common/formats.h"
#include "fewbits.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fb_context {
  int32_t target;
  uintptr_t stream;
  int64_t restore; /* what fb_leave puts back: a GPU or context, or the CPU's floating-point mode */
} fb_context;

/* Refuses a target that cannot run; otherwise makes it current until fb_leave. */
fb_status fb_enter(fb_context* context);
void fb_leave(const fb_context* context);

/* Ends an entry point: evaluates `call`, which may use `context`, on the target. */
#define FB_RETURN_ON_TARGET(target, stream, call) \
  do {                                            \
    fb_context entered = {target, stream, 0};     \
    const fb_context* context = &entered;         \
    FB_TRY(fb_enter(&entered));                   \
    const fb_status fb_result = (call);           \
    fb_leave(context);                            \
    return fb_result;                             \
  } while (0)

/* Scratch memory of a quantize call. A nested weight's exact scales open it, as float32. */
int64_t fb_backend_quantize_workspace(const fb_weight* weight, const fb_quantize_options* options);

/* Also called for an empty weight, which still has tables, an offset and a flag to fill. */
fb_status fb_backend_quantize(const fb_context* context, const fb_weight* weight,
                              const fb_quantize_options* options, const void* values,
                              fb_dtype dtype, void* workspace);
#ifdef FB_CPU_LIBRARY
/* Serves the calls that have `code_bits`, and refuses a description that is none of GGUF's. */
fb_status fb_encode_gguf(const fb_context* context, const fb_weight* weight,
                         const fb_quantize_options* options, const void* values, fb_dtype dtype);
fb_status fb_widen_weight(const fb_context* context, const fb_weight* weight, uint8_t* codes,
                          int8_t* scales);
#endif
fb_status fb_backend_search_trellis(const fb_context* context, const fb_format* format,
                                    float* tiles, int64_t count, uint32_t* codes, void* workspace,
                                    int64_t workspace_bytes);
fb_status fb_backend_dequantize(const fb_context* context, const fb_weight* weight, void* out,
                                fb_dtype dtype);
fb_status fb_backend_embedding(const fb_context* context, const fb_weight* weight,
                               const void* indices, int index_bytes, int64_t count, void* out,
                               fb_dtype dtype);
fb_status fb_backend_read(const fb_context* context, const void* address, int64_t bytes,
                          void* sink);

typedef struct fb_operands {
  const void* x;
  const void* bias;
  const int32_t* offsets;
  void* y;
  void* workspace;
} fb_operands;

/* One row of the kernel table. Rows see only plans with a non-empty y; K may be 0. */
typedef struct fb_kernel {
  const char* name;
  bool (*supports)(const fb_plan* plan);
  /* Fills the plan's tuning and workspace_bytes, and returns the estimated microseconds. */
  double (*cost)(fb_plan* plan);
  /* Null in the row that stands for the caller's dense matmul. */
  fb_status (*launch)(const fb_context* context, const fb_plan* plan, const fb_operands* operands);
  /* Only rows of its type are offered a plan that asks for 8-bit activations. */
#ifdef __cplusplus
  fb_activations activations = FB_UNROUNDED;
#else
  fb_activations activations;
#endif
} fb_kernel;

/* Whether a row that supports a plan's weight and each sibling's runs them all in one launch. */
bool fb_backend_joins(const fb_kernel* row, const fb_plan* plan);

/* Whether a row is offered a weight in trellis codes whole, and does the rotations itself. */
bool fb_backend_rotates(const fb_kernel* row);

/* The table, in sections: each is an array ending in a row with no name. A null ends the list. */
extern const fb_kernel* const fb_kernel_sections[];
/* By a plan's `kernel`. Null if there is none. */
const fb_kernel* fb_kernel_at(int32_t index);

/* Rows of one expert, or of the whole weight. */
FB_INLINE int64_t fb_plan_n(const fb_plan* plan) {
  return plan->groups ? plan->weight->rows / plan->groups : plan->weight->rows;
}

/* Some expert for any row, whatever the offsets are. */
FB_INLINE int64_t fb_expert_of_row(const int32_t* offsets, int64_t groups, int64_t row) {
  int64_t low = 0, high = groups;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    if (offsets[middle] <= row)
      low = middle;
    else
      high = middle;
  }
  return low;
}

/* The plan that a sibling would have alone, with the tuning of the whole. */
FB_INLINE fb_plan fb_sibling_plan(const fb_plan* plan, int sibling) {
  fb_plan alone = *plan;
  alone.weight = plan->siblings[sibling].weight;
  alone.sibling_count = 0;
  return alone;
}

/* Columns of x and of y. */
FB_INLINE int64_t fb_plan_inputs(const fb_plan* plan) {
  return plan->product == FB_LINEAR ? plan->weight->cols : fb_plan_n(plan);
}

FB_INLINE int64_t fb_plan_outputs(const fb_plan* plan) {
  return plan->product == FB_LINEAR ? fb_plan_n(plan) : plan->weight->cols;
}

#ifdef __cplusplus
}
#endif

#endif
