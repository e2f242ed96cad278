// The Hadamard transforms around trellis codes: a thread block for each of the shared tasks.
#include "common/hadamard.h"

#include "gpu/trellis.cuh"

#define FB_TEAM FB_DEVICE

namespace fb {
namespace {

constexpr int kThreads = 256;

struct fb_team {
  static constexpr int width = 64, height = kThreads / width;
  int x, y;
};

FB_DEVICE fb_team this_thread() {
  return {int(threadIdx.x) % fb_team::width, int(threadIdx.x) / fb_team::width};
}

FB_DEVICE void fb_team_sync(const fb_team*) { __syncthreads(); }

FB_DEVICE float fb_team_load(const void* array, fb_dtype dtype, int64_t index) {
  return load_any(array, dtype, index);
}

FB_DEVICE void fb_team_store(void* array, fb_dtype dtype, int64_t index, float value) {
  store_any(array, dtype, index, value);
}

#include "common/hadamard_tasks.h"

__global__ __launch_bounds__(kThreads) void transform(const fb_hadamard_job job) {
  __shared__ fb_float_word buffers[2][FB_ROTATION_STRETCH];
  const fb_team team = this_thread();
  for (int64_t task = blockIdx.x; task < fb_rotation_tasks(&job); task += gridDim.x)
    fb_rotate_stretch(&team, &job, task, buffers[0], buffers[1]);
}

__global__ __launch_bounds__(kThreads) void decode(const fb_rotated_rows job, int64_t tasks) {
  __shared__ fb_float_word buffers[2][FB_ROTATED_AT_ONCE];
  const fb_team team = this_thread();
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x)
    fb_decode_strip(&team, &job, task, FB_ROTATED_AT_ONCE, buffers[0], buffers[1]);
}

}  // namespace
}  // namespace fb

fb_status fb_backend_hadamard(const fb_context* context, const fb_hadamard_job* job) {
  using namespace fb;
  const unsigned grid = striding_grid(context, fb_rotation_tasks(job), 32);
  return launch<fb::transform>(context, grid, kThreads, 0, *job);
}

fb_status fb_backend_decode_rotated(const fb_context* context, const fb_rotated_rows* job) {
  using namespace fb;
  const fb_weight& w = job->weight;
  constexpr int64_t kMostCols = 1 << 24;  // so that its indices fit 32 bits
  if (!job->indices && w.format.block_rows == FB_LARGEST_ROTATION &&
      w.blocksize == FB_LARGEST_ROTATION && w.cols % 4 == 0 && w.cols < kMostCols &&
      w.rows <= INT32_MAX / fb_ceil_div(w.cols, w.blocksize))
    return dequantize_trellis(context, &w, job->out, job->dtype);
  const int64_t tasks = fb_strip_tasks(job, FB_ROTATED_AT_ONCE);
  return launch<decode>(context, striding_grid(context, tasks, 32), kThreads, 0, *job, tasks);
}
