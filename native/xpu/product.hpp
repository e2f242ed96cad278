// The product kernels, and what they share: their operands, and the cutting of x into tiles.
#pragma once

#include "xpu/reader.hpp"

namespace fb {

using Launcher = fb_status(const fb_context*, const fb_plan*, const fb_operands*);

// Linear only. Up to 1 or 4 rows of x share each decoded piece.
template <int kRows>
fb_status multiply_rows(const fb_context*, const fb_plan*, const fb_operands*);

// Tiles of 16 or 64 rows.
template <int kRows>
fb_status multiply_tiles(const fb_context*, const fb_plan*, const fb_operands*);

// LLM.int8 with quantized activations.
Launcher multiply_int8;
int64_t multiply_int8_workspace(const fb_plan* plan);

// The tiled kernels lay a work-group out as a square, each item holding sums kSide apart.
constexpr int kSide = 16;
constexpr int kTileOutputs = 64;
constexpr int kOutputsEach = kTileOutputs / kSide;
static_assert(kSide * kSide == kThreads);

// Rows of x that meet the same weights.
struct Slot {
  int64_t top;
  int rows;            // 0 in a spare slot
  int64_t weight_row;  // the expert's first
};

// Each expert may end in a slot that is partly filled.
inline int64_t slot_count(const fb_plan* plan, int tile_rows) {
  return fb_min(plan->m, fb_ceil_div(plan->m, tile_rows) + plan->groups);
}

struct Product {
  Product(const fb_plan* plan, const fb_operands* operands)
      : weight(*plan->weight),
        x{operands->x, plan->dtype, fb_plan_inputs(plan)},
        bias(operands->bias),
        bias_dtype(plan->bias_dtype),
        offsets(operands->offsets),
        y(operands->y),
        m(plan->m),
        n(fb_plan_n(plan)),
        outputs(fb_plan_outputs(plan)),
        groups(plan->groups) {}

  // Rows that belong to no expert are in no slot.
  fb_status prepare(const fb_context* context) const {
    return groups ? clear(context, y, m * outputs * fb_dtype_bytes(x.dtype)) : FB_OK;
  }

  // Offsets are forced to rise within [0, m], so wrong ones cannot lead out of bounds.
  template <int kRows>
  FB_DEVICE Slot slot(int64_t index) const {
    if (!groups) return {index * kRows, int(fb_min(kRows, m - index * kRows)), 0};
    int64_t begin = fb_min(fb_max(offsets[0], 0), m);
    for (int64_t expert = 0; expert < groups; expert++) {
      const int64_t end = fb_min(fb_max(offsets[expert + 1], begin), m);
      const int64_t top = begin + index * kRows;
      if (top < end) return {top, int(fb_min(kRows, end - top)), expert * n};
      index -= fb_ceil_div(end - begin, kRows);
      begin = end;
    }
    return {};
  }

  FB_DEVICE void finish(int64_t row, int64_t output, float sum) const {
    store(y, x.dtype, row * outputs + output, bias ? sum + load(bias, bias_dtype, output) : sum);
  }

  Reader weight;
  Rows<const void> x;
  const void* bias;
  fb_dtype bias_dtype;
  const int32_t* offsets;
  void* y;
  int64_t m, n, outputs, groups;
};

}  // namespace fb
