#include "gpu/elements.cuh"
#include "gpu/nesting.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;

// One level of the fixed-order sum that numerics.h defines: a warp adds up one group.
// The last level, of one group, writes the mean instead.
template <class T>
__global__ __launch_bounds__(kThreads) void sum_groups(const T* values, int64_t count, double* sums,
                                                       int64_t total, float* mean) {
  constexpr int kPerLane = FB_SUM_GROUP / kLanes;
  const int lane = threadIdx.x % kLanes;
  const int64_t group = int64_t(blockIdx.x) * kWarps + threadIdx.x / kLanes;
  if (group && group * FB_SUM_GROUP >= count) return;
  double mine[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; i++) {
    const int64_t index = group * FB_SUM_GROUP + i * kLanes + lane;
    mine[i] = index < count ? values[index] : 0;
  }
#pragma unroll
  for (int half = kPerLane / 2; half; half /= 2)
#pragma unroll
    for (int i = 0; i < half; i++) mine[i] += mine[i + half];
  const double sum = lanes_sum(mine[0]);
  if (lane) return;
  if (count > FB_SUM_GROUP)
    sums[group] = sum;
  else
    *mean = total ? float(sum / double(total)) : 0;
}

// A warp encodes one run of scales.
__global__ __launch_bounds__(kThreads) void encode_runs(const fb_weight weight, const float* scales,
                                                        int64_t count, fb_dtype dtype) {
  __shared__ float levels[FB_TABLE_LEVELS];
  levels[threadIdx.x] = reinterpret_cast<const float*>(weight.parts[FB_NESTED_TABLE])[threadIdx.x];
  __syncthreads();
  const float offset = *reinterpret_cast<const float*>(weight.parts[FB_NESTED_OFFSET]);
  const int lane = threadIdx.x % kLanes;
  const int64_t size = weight.nested_blocksize;
  for (int64_t run = int64_t(blockIdx.x) * kWarps + threadIdx.x / kLanes; run * size < count;
       run += int64_t(gridDim.x) * kWarps) {
    const int64_t end = fb_min(count, (run + 1) * size);
    uint32_t largest = 0;
    for (int64_t i = run * size + lane; i < end; i += kLanes)
      largest = max(largest, magnitude_bits(FB_ADD(scales[i], -offset)));
    const float nested_scale = __uint_as_float(lanes_max(largest));
    if (!lane) reinterpret_cast<float*>(weight.parts[FB_NESTED_SCALES])[run] = nested_scale;
    for (int64_t i = run * size + lane; i < end; i += kLanes)
      reinterpret_cast<uint8_t*>(weight.parts[FB_SCALES])[i] =
          fb_nest(levels, scales[i], nested_scale, offset, dtype);
  }
}
static_assert(kThreads == FB_TABLE_LEVELS);

template <class T>
fb_status find_mean(const fb_context* context, const T* values, int64_t count, double* sums,
                    int64_t total, float* mean) {
  const int64_t groups = fb_max(1, fb_ceil_div(count, FB_SUM_GROUP));
  FB_TRY(launch<sum_groups<T>>(context, fb_ceil_div(groups, kWarps), kThreads, 0, values, count,
                               sums, total, mean));
  return groups == 1 ? FB_OK : find_mean<double>(context, sums, groups, sums + groups, total, mean);
}

}  // namespace

int64_t nesting_scratch(const fb_weight* weight) {
  int64_t sums = 0;
  for (int64_t count = fb_block_count(weight); count > FB_SUM_GROUP; sums += count)
    count = fb_ceil_div(count, FB_SUM_GROUP);
  return sums * sizeof(double);
}

fb_status nest_scales(const fb_context* context, const fb_weight* weight, const float* scales,
                      fb_dtype dtype, void* scratch) {
  const int64_t count = fb_block_count(weight);
  FB_TRY(find_mean(context, scales, count, static_cast<double*>(scratch), count,
                   reinterpret_cast<float*>(weight->parts[FB_NESTED_OFFSET])));
  const int64_t runs = fb_ceil_div(count, weight->nested_blocksize);
  return launch<encode_runs>(context, striding_grid(context, fb_ceil_div(runs, kWarps), 8),
                             kThreads, 0, *weight, scales, count, dtype);
}

}  // namespace fb
