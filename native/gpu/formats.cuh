// The encoders and decoders of each format, behind the dispatch in weights.cu. They are called only
// for non-empty weights, after the not-finite flag has been cleared and any table written.
// `scales` receives the exact float32 scales: the weight's own, or scratch that is nested
// afterwards.
#pragma once

#include "gpu/device.cuh"

namespace fb {

struct QuantizeJob {
  const fb_weight* weight;
  const fb_quantize_options* options;
  const void* values;
  fb_dtype dtype;
  float* scales;
  void* scratch;  // (16), of the size that the format asked for
};

fb_status quantize_4bit(const fb_context* context, const QuantizeJob& job);
// Improves a weight that has been encoded by absmax, and nested if it is to be. It may be empty.
fb_status search_4bit(const fb_context* context, const QuantizeJob& job);
fb_status dequantize_4bit(const fb_context* context, const fb_weight* weight, void* out,
                          fb_dtype dtype);

int64_t quantize_dynamic8_scratch(const fb_weight* weight, const fb_quantize_options* options);
fb_status quantize_dynamic8(const fb_context* context, const QuantizeJob& job);
fb_status dequantize_dynamic8(const fb_context* context, const fb_weight* weight, void* out,
                              fb_dtype dtype);

fb_status quantize_int8(const fb_context* context, const QuantizeJob& job);
fb_status dequantize_int8(const fb_context* context, const fb_weight* weight, void* out,
                          fb_dtype dtype);

// For any format.
fb_status dequantize_blocks(const fb_context* context, const fb_weight* weight, void* out,
                            fb_dtype dtype);

// Whether a weight and its siblings all take the same rounded x.
bool share_rounding(const fb_plan* plan);

}  // namespace fb

// Sections of the kernel table: LLM.int8's few rows, and the products that round x to 8 bits.
extern "C" const fb_kernel fb_int8_kernels[], fb_rounding_kernels[];
