// The second level of nested storage: float32 scales become 8-bit codes around their mean.
#pragma once

#include "gpu/device.cuh"

namespace fb {

struct Table {
  float levels[FB_TABLE_LEVELS];
};

int64_t nesting_scratch(const fb_weight* weight);

// Fills the weight's scale codes, nested scales and offset. Its nested table is already written.
fb_status nest_scales(const fb_context* context, const fb_weight* weight, const float* scales,
                      fb_dtype dtype, void* scratch);

}  // namespace fb
