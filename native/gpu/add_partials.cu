// Split-K's reduction, of the partial sums in the workspace. The order is fixed, so results repeat.
#include "gpu/kernels.cuh"
#include "gpu/overlap.cuh"
#include "gpu/product.cuh"

namespace fb {
namespace {

// So small that a block can wait beside one of the product's.
constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void add(const Product p, int splits) {
  let_next_kernel_start();
  await_inputs();
  const int64_t count = p.m * p.outputs;
  for (int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x; at < count;
       at += int64_t(gridDim.x) * kThreads) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; split++) sum += p.partials[split * count + at];
    store_any(p.y, p.dtype, at, p.bias ? sum + p.bias_at(at % p.outputs) : sum);
  }
}

// For rows of whole fours. Many splits come with few sums, so a thread asks for all its parts at
// once, which the compiler only does if it is told that registers are free.
template <int kTogether>
__global__ __launch_bounds__(kThreads, kTogether > 4 ? 1 : 8) void add_fours(const Product p,
                                                                             int splits) {
  let_next_kernel_start();
  await_inputs();
  const int64_t count = p.m * p.outputs / 4;
  for (int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x; at < count;
       at += int64_t(gridDim.x) * kThreads) {
    float4 sums = {};
    const float4* next = reinterpret_cast<const float4*>(p.partials) + at;
#pragma unroll 1
    for (int left = splits; left > 0; left -= kTogether) {
      float4 parts[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; i++, next += count) parts[i] = i < left ? *next : float4{};
#pragma unroll
      for (const float4& part : parts)
        sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
    }
    const int64_t row = 4 * at / p.outputs;
    p.finish(row, 4 * at - row * p.outputs, sums);
  }
}

}  // namespace

fb_status add_partials(const fb_context* context, const fb_plan* plan,
                       const fb_operands* operands) {
  if (plan->tuning[kSplits] == 1) return FB_OK;
  const Product p(plan, operands);
  const int each = p.outputs % 4 ? 1 : 4;
  const unsigned grid = striding_grid(context, fb_ceil_div(p.m * p.outputs / each, kThreads), 16);
  const int splits = plan->tuning[kSplits];
  if (each == 1) return start_early<add>(context, grid, kThreads, 0, p, splits);
  if (splits <= 4) return start_early<add_fours<4>>(context, grid, kThreads, 0, p, splits);
  if (splits <= 8) return start_early<add_fours<8>>(context, grid, kThreads, 0, p, splits);
  return start_early<add_fours<16>>(context, grid, kThreads, 0, p, splits);
}

}  // namespace fb
