// The floor of the benchmarks: a kernel that only reads, several 16-byte loads in flight a thread.
#include "gpu/device.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;
constexpr uint32_t kUnlikely = 0x9e3779b9u;

__global__ __launch_bounds__(kThreads) void read_all(const uint4* __restrict__ data, int64_t count,
                                                     uint32_t* sink) {
  uint32_t mix = 0;
  for (int64_t first = int64_t(blockIdx.x) * kThreads * kLoads + threadIdx.x; first < count;
       first += int64_t(gridDim.x) * kThreads * kLoads) {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; i++)
      loaded[i] = first + i * kThreads < count ? data[first + i * kThreads] : uint4{};
#pragma unroll
    for (const uint4& v : loaded) mix ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mix == kUnlikely) *sink = mix;  // keeps the loads alive
}

}  // namespace
}  // namespace fb

fb_status fb_backend_read(const fb_context* context, const void* address, int64_t bytes,
                          void* sink) {
  using namespace fb;
  const int64_t count = bytes / sizeof(uint4);
  const unsigned grid = striding_grid(context, fb_ceil_div(count, kThreads * kLoads), 64);
  return launch<read_all>(context, grid, kThreads, 0, static_cast<const uint4*>(address), count,
                          static_cast<uint32_t*>(sink));
}
