// Encodes a weight's scales in 8 bits, around their mean.
#include "xpu/encode.hpp"

namespace fb {
namespace {

// One level of the fixed-order sum that numerics.h defines, of `scales` or else of `partials`.
// A sub-group adds up one group. The last level writes the mean of `total` values instead.
fb_status sum_groups(const fb_context* context, const float* scales, const double* partials,
                     int64_t count, double* sums, int64_t total, float* mean) {
  constexpr int kPerLane = FB_SUM_GROUP / kLanes;
  const int64_t groups = fb_max(1, fb_ceil_div(count, FB_SUM_GROUP));
  FB_TRY(for_sub_groups(context, groups, [=](int64_t group, sycl::sub_group lanes) {
    double mine[kPerLane];
    for (int i = 0; i < kPerLane; i++) {
      const int64_t index = group * FB_SUM_GROUP + i * kLanes + lane_of(lanes);
      mine[i] = index >= count ? 0 : scales ? scales[index] : partials[index];
    }
    for (int half = kPerLane / 2; half; half /= 2)
      for (int i = 0; i < half; i++) mine[i] += mine[i + half];
    double sum = mine[0];
    for (int half = kLanes / 2; half; half /= 2)
      sum += sycl::permute_group_by_xor(lanes, sum, half);
    if (!lanes.leader()) return;
    if (groups > 1)
      sums[group] = sum;
    else
      *mean = total ? float(sum / double(total)) : 0;
  }));
  if (groups == 1) return FB_OK;
  return sum_groups(context, nullptr, sums, groups, sums + groups, total, mean);
}

}  // namespace

int64_t nesting_scratch(const fb_weight* weight) {
  int64_t bytes = 0, count = fb_block_count(weight);
  while (count > FB_SUM_GROUP) {
    count = fb_ceil_div(count, FB_SUM_GROUP);
    bytes += count * sizeof(double);
  }
  return bytes;
}

fb_status nest_scales(const fb_context* context, const QuantizeJob& job, void* scratch) {
  const fb_weight w = job.weight;
  const float* scales = job.scales;
  const fb_dtype dtype = job.dtype;
  const int64_t count = fb_block_count(&w), size = w.nested_blocksize;
  float* mean = reinterpret_cast<float*>(w.parts[FB_NESTED_OFFSET]);
  FB_TRY(sum_groups(context, scales, nullptr, count, static_cast<double*>(scratch), count, mean));
  return for_sub_groups(context, fb_ceil_div(count, size), [=](int64_t run, sycl::sub_group lanes) {
    const int64_t begin = run * size, end = begin + fb_min(size, count - begin);
    const float offset = *mean;
    const float scale = absmax_of(lanes, begin, end, [&](int64_t i) { return scales[i] - offset; });
    store_scale(lanes, scale, reinterpret_cast<float*>(w.parts[FB_NESTED_SCALES]) + run, nullptr);
    for (int64_t i = begin + lane_of(lanes); i < end; i += kLanes)
      reinterpret_cast<uint8_t*>(w.parts[FB_SCALES])[i] =
          fb_nest(reinterpret_cast<const float*>(w.parts[FB_NESTED_TABLE]), scales[i], scale,
                  offset, dtype);
  });
}

}  // namespace fb
