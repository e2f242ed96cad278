// Absmax quantization. A sub-group takes a block: it reduces the block to its largest magnitude,
// then reads it again, from cache, to encode it.
#include "xpu/encode.hpp"

#include <algorithm>

#include "common/encode.h"
#include "common/nearest.h"

namespace fb {
namespace {

fb_status encode_blocks_4bit(const fb_context* context, const QuantizeJob& job) {
  const int64_t blocks = fb_block_count(&job.weight), size = job.weight.blocksize;
  return for_sub_groups(context, blocks, [=](int64_t block, sycl::sub_group lanes) {
    const int64_t begin = block * size, end = fb_min(begin + size, job.count);
    float scale = absmax_of(lanes, begin, end, [&](int64_t i) { return job.value(i); });
    // The format divides in a short last block, and stores the clamped scale.
    const bool is_short = end - begin < size;
    if (is_short && scale < FB_SMALLEST_SCALE) scale = FB_SMALLEST_SCALE;
    store_scale(lanes, scale, job.scales + block, job.not_finite);
    const float inverse = fb_inverse_scale(scale);
    auto code = [&](int64_t i) {
      const float value = i < end ? job.value(i) : 0;
      return encode_4bit(job.encoder, is_short ? value / scale : value * inverse);
    };
    for (int64_t i = begin + 2 * lane_of(lanes); i < end; i += 2 * kLanes)
      reinterpret_cast<uint8_t*>(job.weight.parts[FB_CODES])[i >> 1] = code(i) << 4 | code(i + 1);
  });
}

fb_status encode_blocks_8bit(const fb_context* context, const QuantizeJob& job,
                             const fb_ranking* ranking) {
  const int64_t blocks = fb_block_count(&job.weight);
  const int64_t size = fb_min(job.weight.blocksize, job.count);
  return for_sub_groups(context, blocks, [=](int64_t block, sycl::sub_group lanes) {
    const int64_t begin = block * size, end = fb_min(begin + size, job.count);
    const float scale = absmax_of(lanes, begin, end, [&](int64_t i) { return job.value(i); });
    store_scale(lanes, scale, job.scales + block, job.not_finite);
    const float inverse = fb_inverse_scale(scale);
    for (int64_t i = begin + lane_of(lanes); i < end; i += kLanes)
      reinterpret_cast<uint8_t*>(job.weight.parts[FB_CODES])[i] =
          ranking->codes[fb_rank_of(ranking, job.value(i) * inverse)];
  });
}

// `levels` is null for the signed dynamic map.
fb_status store_table(const fb_context* context, const float* levels, uintptr_t address) {
  std::array<float, FB_TABLE_LEVELS> table;
  std::copy_n(levels ? levels : kDynamicMaps[true], table.size(), table.begin());
  return send(context, table, reinterpret_cast<decltype(table)*>(address));
}

fb_status encode_blocks(const fb_context* context, const QuantizeJob& job, const float* levels,
                        fb_ranking* scratch) {
  const fb_weight& w = job.weight;
  if (fb_is_4bit(&w)) return encode_blocks_4bit(context, job);
  if (job.encoder == FB_INT8)
    return encode_int8_rows(context,
                            {job.values, job.dtype, w.rows, w.cols, fb_int8_limit(0),
                             reinterpret_cast<int8_t*>(w.parts[FB_CODES]), job.scales, nullptr},
                            job.not_finite);
  fb_ranking ranking;
  fb_rank_levels(levels, &ranking);
  FB_TRY(store_table(context, levels, w.parts[FB_TABLE]));
  FB_TRY(send(context, ranking, scratch));
  return encode_blocks_8bit(context, job, scratch);
}

// The workspace holds the exact scales, the nesting's sums, and the ranked table.
struct QuantizeWorkspace {
  explicit QuantizeWorkspace(const fb_weight* w)
      : sums(w->nested_blocksize ? fb_round_up(fb_block_count(w) * sizeof(float), 16) : 0),
        ranking(sums + (w->nested_blocksize ? nesting_scratch(w) : 0)),
        end(ranking + (fb_is_dynamic8(w) ? sizeof(fb_ranking) : 0)) {}

  int64_t sums, ranking, end;
};

}  // namespace
}  // namespace fb

int64_t fb_backend_quantize_workspace(const fb_weight* weight, const fb_quantize_options*) {
  return fb::QuantizeWorkspace(weight).end;
}

fb_status fb_backend_quantize(const fb_context* context, const fb_weight* weight,
                              const fb_quantize_options* options, const void* values,
                              fb_dtype dtype, void* workspace) {
  using namespace fb;
  const bool nested = weight->nested_blocksize;
  if (nested) FB_TRY(require_float64(context, "nested quantization"));
  const QuantizeWorkspace at(weight);
  char* scratch = static_cast<char*>(workspace);
  const QuantizeJob job = {
      *weight,
      fb_encoder_of(weight),
      values,
      dtype,
      fb_element_count(weight),
      nested ? static_cast<float*>(workspace) : reinterpret_cast<float*>(weight->parts[FB_SCALES]),
      reinterpret_cast<const float*>(options->importance),
      reinterpret_cast<int32_t*>(options->not_finite)};
  if (job.not_finite) FB_TRY(clear(context, job.not_finite, sizeof(int32_t)));
  FB_TRY(encode_blocks(context, job, options->levels,
                       reinterpret_cast<fb_ranking*>(scratch + at.ranking)));
  if (nested) {
    FB_TRY(store_table(context, nullptr, weight->parts[FB_NESTED_TABLE]));
    FB_TRY(nest_scales(context, job, scratch + at.sums));
  }
  return options->method == FB_SEARCH ? search_4bit(context, job) : FB_OK;
}

fb_status fb_backend_encode(const fb_context* context, const fb_block_encoding* encoding) {
  const fb_block_encoding job = *encoding;
  return fb::for_items(context, job.tasks, [=](int64_t task) { fb_encode_task(&job, task); });
}
