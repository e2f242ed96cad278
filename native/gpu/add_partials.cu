// The second step of a sum that was split through workspace. The order is fixed, so results repeat.
#include "gpu/kernels.cuh"
#include "gpu/product.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void add(const Product p, int splits) {
  const int64_t count = p.m * p.outputs;
  for (int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x; at < count;
       at += int64_t(gridDim.x) * kThreads) {
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; split++) sum += p.partials[split * count + at];
    store_any(p.y, p.dtype, at, p.bias ? sum + p.bias_at(at % p.outputs) : sum);
  }
}

}  // namespace

fb_status add_partials(const fb_context* context, const fb_plan* plan,
                       const fb_operands* operands) {
  if (plan->tuning[kSplits] == 1) return FB_OK;
  const Product p(plan, operands);
  const unsigned grid = striding_grid(context, fb_ceil_div(p.m * p.outputs, kThreads), 16);
  return launch<add>(context, grid, kThreads, 0, p, plan->tuning[kSplits]);
}

}  // namespace fb
