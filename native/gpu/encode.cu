// Spreads the encoder of common/encode.h over a GPU: a thread for each task.
#include "common/encode.h"
#include "gpu/device.cuh"

namespace fb {
namespace {

constexpr int kThreads = 64;  // few, so that a weight with a block per row still reaches every SM
constexpr int kBlocksPerSm = 32;

__global__ __launch_bounds__(kThreads) void encode(const fb_block_encoding job) {
  for (int64_t task = int64_t(blockIdx.x) * kThreads + threadIdx.x; task < job.tasks;
       task += int64_t(gridDim.x) * kThreads)
    fb_encode_task(&job, task);
}

}  // namespace
}  // namespace fb

fb_status fb_backend_encode(const fb_context* context, const fb_block_encoding* job) {
  using namespace fb;
  const unsigned grid = striding_grid(context, fb_ceil_div(job->tasks, kThreads), kBlocksPerSm);
  return launch<encode>(context, grid, kThreads, 0, *job);
}
