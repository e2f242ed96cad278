// Permutes the columns of x or y: a thread for each element, and a block along one row.
#include "common/permute.h"
#include "gpu/device.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void permute(const fb_permutation job) {
  const int64_t col = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (col >= job.weight.cols) return;
  for (int64_t row = blockIdx.y; row < job.m; row += gridDim.y)
    fb_permute_element(&job, fb_expert_of_row(job.offsets, job.groups, row), row, col);
}

}  // namespace
}  // namespace fb

fb_status fb_backend_permute(const fb_context* context, const fb_permutation* job) {
  using namespace fb;
  constexpr int kMostRowsAtOnce = 1024;
  const dim3 grid(unsigned(fb_ceil_div(job->weight.cols, kThreads)),
                  unsigned(fb_min(job->m, kMostRowsAtOnce)));
  return launch<permute>(context, grid, kThreads, 0, *job);
}
