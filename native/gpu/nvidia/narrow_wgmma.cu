// The narrow kernel on wgmma, for tiles of 64 and 128 rows, and the order of x that it needs.
#include "gpu/nvidia/narrow_kernel.cuh"

namespace fb::narrow {
namespace {

constexpr int kThreads = 256;

// A warp takes a step of a row. Its lane p brings pair p of each unit.
__global__ __launch_bounds__(kThreads) void gather_pairs(const uint32_t* x, int64_t m, int units,
                                                         uint4* out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int lane = threadIdx.x % kLanes, steps = (units + kStepUnits - 1) / kStepUnits;
  const int64_t row = int64_t(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  if (row >= m) return;
  auto pair = [&](int i) {
    const int unit = blockIdx.y * kStepUnits + i;
    return unit < units ? x[(row * units + unit) * kLanes + lane] : 0;
  };
  out[(row * steps + blockIdx.y) * kLanes + lane] = {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace

fb_status interleave(const fb_context* context, const Product& p, void* out) {
  const dim3 grid(unsigned(fb_ceil_div(p.m, kThreads / kLanes)),
                  unsigned(fb_ceil_div(p.inputs, kStep)));
  return launch_overlapped<gather_pairs>(context, grid, kThreads, 0, 1,
                                         static_cast<const uint32_t*>(p.x), p.m,
                                         int(p.inputs / kUnit), static_cast<uint4*>(out));
}

template <class Codes>
fb_status start_wgmma(const fb_context* context, dim3 grid, fb_dtype dtype, int tile_rows,
                      const Arguments<Codes>& a) {
  return tile_rows == 64 ? start<64>(context, grid, dtype, a) : start<128>(context, grid, dtype, a);
}

template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<PlaneCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int, const Arguments<GridCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
