// Sends each format to its own encoder and decoder, and does the steps they share.
#include "common/levels.h"
#include "gpu/formats.cuh"
#include "gpu/nesting.cuh"

namespace fb {
namespace {

constexpr int64_t kAlignment = 256;
constexpr Table kSignedMap = {{FB_SIGNED_MAP_LEVELS}};

// The levels travel as an argument, so the call can be captured and the caller's copy may go.
__global__ void write_table(const Table table, float* out) {
  out[threadIdx.x] = table.levels[threadIdx.x];
}

fb_status store_table(const fb_context* context, const float* levels, uintptr_t out) {
  Table table = kSignedMap;
  for (int i = 0; levels && i < FB_TABLE_LEVELS; i++) table.levels[i] = levels[i];
  return launch<write_table>(context, 1, FB_TABLE_LEVELS, 0, table, reinterpret_cast<float*>(out));
}

int64_t exact_scale_bytes(const fb_weight* weight) {
  if (!weight->nested_blocksize) return 0;
  return fb_round_up(fb_block_count(weight) * sizeof(float), kAlignment);
}

int64_t nesting_bytes(const fb_weight* weight) {
  return weight->nested_blocksize ? fb_round_up(nesting_scratch(weight), kAlignment) : 0;
}

fb_status encode(const fb_context* context, const QuantizeJob& job) {
  const fb_weight* weight = job.weight;
  if (!fb_element_count(weight))  // int8 rows of no columns still have scales
    return fb_zero(weight->parts[FB_SCALES], fb_block_count(weight) * sizeof(float),
                   context->target, context->stream);
  if (fb_is_llm_int8(weight)) return quantize_int8(context, job);
  if (fb_is_dynamic8(weight)) return quantize_dynamic8(context, job);
  return quantize_4bit(context, job);
}

}  // namespace
}  // namespace fb

using namespace fb;

int64_t fb_backend_quantize_workspace(const fb_weight* weight, const fb_quantize_options* options) {
  return exact_scale_bytes(weight) + nesting_bytes(weight) +
         (fb_is_dynamic8(weight) ? quantize_dynamic8_scratch(weight, options) : 0);
}

fb_status fb_backend_quantize(const fb_context* context, const fb_weight* weight,
                              const fb_quantize_options* options, const void* values,
                              fb_dtype dtype, void* workspace) {
  if (options->not_finite)
    FB_TRY(fb_zero(options->not_finite, sizeof(int32_t), context->target, context->stream));
  if (fb_is_dynamic8(weight))
    FB_TRY(store_table(context, options->levels, weight->parts[FB_TABLE]));

  const bool nested = weight->nested_blocksize;
  float* scales =
      static_cast<float*>(nested ? workspace : reinterpret_cast<void*>(weight->parts[FB_SCALES]));
  char* nesting = static_cast<char*>(workspace) + exact_scale_bytes(weight);
  const QuantizeJob job{weight, options, values, dtype, scales, nesting + nesting_bytes(weight)};
  FB_TRY(encode(context, job));
  if (nested) {
    FB_TRY(store_table(context, nullptr, weight->parts[FB_NESTED_TABLE]));
    FB_TRY(nest_scales(context, weight, scales, dtype, nesting));
  }
  return options->method == FB_SEARCH ? search_4bit(context, job) : FB_OK;
}

fb_status fb_backend_dequantize(const fb_context* context, const fb_weight* weight, void* out,
                                fb_dtype dtype) {
  if (fb_is_llm_int8(weight)) return dequantize_int8(context, weight, out, dtype);
  if (fb_is_dynamic8(weight)) return dequantize_dynamic8(context, weight, out, dtype);
  if (fb_is_flat_4bit(weight)) return dequantize_4bit(context, weight, out, dtype);
  return dequantize_blocks(context, weight, out, dtype);
}
