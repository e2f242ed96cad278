// Picking each row's most likely token. The logits are still in L2, so one block to a row is
// enough.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = FB_MOST_BANNED;

struct Best {
  float value = -INFINITY;
  int col = 0;

  // For columns in rising order.
  FB_DEVICE void see(float other, int at) {
    if (!(other <= value) && value == value) value = other, col = at;
  }

  FB_DEVICE void merge_lanes() {
    for (int mask = kLanes / 2; mask; mask /= 2) {
      Best other = {shuffle_xor(value, mask), shuffle_xor(col, mask)};
      if (other.col < col)
        other.see(value, col), *this = other;
      else
        see(other.value, other.col);
    }
  }
};

template <class T>
__global__ __launch_bounds__(kThreads) void pick_row(const fb_greedy g) {
  __shared__ float values[kLanes];
  __shared__ int cols[kLanes];
  const int thread = threadIdx.x;
  T* row = at<T>(g.logits, blockIdx.x * g.row_stride);
  await_inputs();
  const int64_t banned = thread < g.banned_count ? at<int64_t>(g.banned)[thread] : -1;
  const bool bans = banned >= 0 && banned < g.cols;
  const T original = row[bans ? banned : 0];
  __syncthreads();
  if (bans) row[banned] = from_float<T>(-INFINITY);
  __syncthreads();

  const int head = min(g.cols, int(-reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T)));
  const int tail = g.cols - (g.cols - head) % kVector;
  Best best;
  if (thread < head) best.see(to_float(row[thread]), thread);
#pragma unroll 8
  for (int first = head + thread * kVector; first < tail; first += kThreads * kVector) {
    float eight[kVector];
    load_vector(row + first, eight);
#pragma unroll
    for (int i = 0; i < kVector; i++) best.see(eight[i], first + i);
  }
  if (tail + thread < g.cols) best.see(to_float(row[tail + thread]), tail + thread);
  best.merge_lanes();
  if (thread % kLanes == 0) values[thread / kLanes] = best.value, cols[thread / kLanes] = best.col;
  __syncthreads();
  if (bans) row[banned] = original;
  if (thread >= kLanes) return;
  best = {values[thread], cols[thread]};
  best.merge_lanes();
  if (thread) return;
  at<int64_t>(g.tokens)[blockIdx.x] = best.col;
  if (g.report) at<int64_t>(g.report)[blockIdx.x] = best.col;
}

}  // namespace

fb_status pick(const fb_context* context, const fb_greedy* g) {
  return with_dtype(g->dtype, [&](auto element) {
    return start_early<pick_row<decltype(element)>>(context, g->rows, kThreads, 0, *g);
  });
}

}  // namespace fb::layers
