// The steps of fb_quantize.
#pragma once

#include "common/int8.h"
#include "xpu/levels.hpp"

namespace fb {

struct QuantizeJob {
  fb_weight weight;
  fb_encoder encoder;
  const void* values;
  fb_dtype dtype;
  int64_t count;
  float* scales;  // exact: the weight's own, or in the workspace if it is nested
  const float* importance;
  int32_t* not_finite;

  FB_DEVICE float value(int64_t index) const { return load(values, dtype, index); }
};

// One lane stores a block's scale, and raises the flag if it is not finite.
FB_DEVICE void store_scale(const sycl::sub_group& lanes, float scale, float* address,
                           int32_t* not_finite) {
  if (!lanes.leader()) return;
  *address = scale;
  if (not_finite && magnitude_bits(scale) >= kInfinityBits) *not_finite = 1;
}

// Outliers become zero and mark their column, whose other codes are left alone.
fb_status encode_int8_rows(const fb_context* context, const fb_int8_encoding& job,
                           int32_t* not_finite);

int64_t nesting_scratch(const fb_weight* weight);
fb_status nest_scales(const fb_context* context, const QuantizeJob& job, void* scratch);

fb_status search_4bit(const fb_context* context, const QuantizeJob& job);

}  // namespace fb
