// GEMV: a few rows of x times int8 weights in plain float32 arithmetic, on any GPU.
//
// A block owns kOutputs rows of the weight, and its lane groups take turns along K. A lane loads
// four codes of each row at a time, so both the codes and x are read in whole lines, and each
// converted code serves every row of x. The order of a sum depends on K alone.
#include "gpu/int8/int8.cuh"

namespace fb::int8 {
namespace {

constexpr int kGroups = 4;
constexpr int kOutputs = 8;
constexpr int kSpan = 4 * kLanes;  // codes of a row that a group loads at once
constexpr int kSpansInFlight = 4;
constexpr int kShortBatch = 2, kLongBatch = 8;

FB_DEVICE float4 load_four(const float* x) { return *reinterpret_cast<const float4*>(x); }

template <class T>
FB_DEVICE float4 load_four(const T* x) {
  const uint2 words = *reinterpret_cast<const uint2*>(x);
  const float2 low = unpack_pair<T>(words.x), high = unpack_pair<T>(words.y);
  return {low.x, low.y, high.x, high.y};
}

template <class T, int kRows>
__global__ __launch_bounds__(kGroups* kLanes) void few_rows(const FloatProduct p, int batches) {
  __shared__ float partials[kGroups][kRows * kOutputs];
  const int lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes;
  // Neighbouring blocks share their weights through the cache.
  const int top = blockIdx.x % batches * kRows, left = blockIdx.x / batches * kOutputs;
  const int last_row = p.m - 1 - top, last_output = p.n - 1 - left;
  const T* __restrict__ x = static_cast<const T*>(p.x) + int64_t(top) * p.k;
  const int8_t* __restrict__ codes = p.codes + int64_t(left) * p.k;

  // A ring of loads: the oldest is used while the others are on their way.
  uint32_t words[kSpansInFlight][kOutputs];
  constexpr int kStride = kGroups * kSpan;
  auto fetch = [&](uint32_t (&span)[kOutputs], int col) {
#pragma unroll
    for (int j = 0; j < kOutputs; j++)
      span[j] =
          col < p.k
              ? *reinterpret_cast<const uint32_t*>(codes + int64_t(min(j, last_output)) * p.k + col)
              : 0;
  };
  float sums[kRows][kOutputs] = {};
  auto multiply = [&](const uint32_t (&span)[kOutputs], int col) {
    float4 xs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) xs[i] = load_four(x + int64_t(min(i, last_row)) * p.k + col);
#pragma unroll
    for (int j = 0; j < kOutputs; j++) {
      const float4 w = {code_to_float(span[j], 0), code_to_float(span[j], 1),
                        code_to_float(span[j], 2), code_to_float(span[j], 3)};
#pragma unroll
      for (int i = 0; i < kRows; i++) {
        const float half = fmaf(xs[i].y, w.y, fmaf(xs[i].x, w.x, sums[i][j]));
        sums[i][j] = fmaf(xs[i].w, w.w, fmaf(xs[i].z, w.z, half));
      }
    }
  };
  // Many rows of x leave registers for a shorter ring, and need no longer one.
  constexpr int kRing = kRows == kShortBatch ? kSpansInFlight : 2;
  int col = threadIdx.x * 4;
#pragma unroll
  for (int s = 0; s < kRing; s++) fetch(words[s], col + s * kStride);
  while (col < p.k) {
#pragma unroll
    for (int s = 0; s < kRing; s++, col += kStride) {
      if (col < p.k) multiply(words[s], col);
      fetch(words[s], col + kRing * kStride);
    }
  }

#pragma unroll
  for (int i = 0; i < kRows * kOutputs; i++) {
    const float total = lanes_sum(sums[i / kOutputs][i % kOutputs]);
    if (lane == 0) partials[group][i] = total;
  }
  __syncthreads();
  const int row = threadIdx.x / kOutputs, output = threadIdx.x % kOutputs;
  if (row >= kRows || row > last_row || output > last_output) return;
  float total = 0;
  for (int g = 0; g < kGroups; g++) total += partials[g][threadIdx.x];
  p.store(top + row, left + output, total);
}

int64_t block_count(const fb_plan* plan) {
  return fb_ceil_div(plan->m, kLongBatch) * fb_ceil_div(plan->weight->rows, kOutputs);
}

}  // namespace

bool few_fma_supports(const fb_plan* plan) {
  return is_plain(plan, FB_LINEAR) && block_count(plan) <= INT32_MAX;
}

double few_fma_cost(fb_plan* plan) {
  const Device& device = device_of(plan->target);
  const double weights = double(fb_element_count(plan->weight));
  // Every short batch must get the same kernel, so its size does not enter the price.
  if (plan->m <= FB_INT8_FEW_ROWS) return 1.1 * weights / device.bytes_per_microsecond + 0.1;
  constexpr double kProductsPerMicrosecond = 1.2e5;  // of one SM
  return 3 +
         weights * fb_round_up(plan->m, kLongBatch) / (kProductsPerMicrosecond * device.processors);
}

fb_status few_fma_launch(const fb_context* context, const fb_plan* plan,
                         const fb_operands* operands) {
  const FloatProduct product(plan, operands);
  const unsigned grid = unsigned(block_count(plan)), threads = kGroups * kLanes;
  const int batches = int(fb_ceil_div(plan->m, kLongBatch));
  return with_dtype(plan->dtype, [&](auto element) {
    using T = decltype(element);
    return plan->m <= kShortBatch
               ? launch<few_rows<T, kShortBatch>>(context, grid, threads, 0, product, batches)
               : launch<few_rows<T, kLongBatch>>(context, grid, threads, 0, product, batches);
  });
}

}  // namespace fb::int8
