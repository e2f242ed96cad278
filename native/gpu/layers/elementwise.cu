// The residual add with RMSNorm, and SwiGLU. A thread has eight adjacent elements of a row.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kMostThreads = 1024;

// A block to a row. A thread keeps its first vector in registers, which for rows of up to 8192
// elements is all of them, so there is one trip to memory.
template <class T>
__global__ __launch_bounds__(kMostThreads) void add_norm_kernel(const fb_norm n) {
  const int cols = int(n.cols), first = threadIdx.x * kVector, step = blockDim.x * kVector;
  const int64_t row = blockIdx.x * n.cols;
  T* residual = at<T>(n.residual, row);
  let_next_kernel_start();
  if (first < cols) prefetch_l2(at<T>(n.weight, first));
  await_inputs();

  auto add = [&](int col, float (&values)[kVector]) {
    load_vector(residual + col, values);
    if (n.change) {
      float change[kVector];
      load_vector(at<T>(n.change, row + col), change);
#pragma unroll
      for (int i = 0; i < kVector; i++) values[i] = rounded<T>(values[i] + change[i]);
      store_vector(residual + col, values);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kVector; i++) squares = fmaf(values[i], values[i], squares);
    return squares;
  };
  float values[kVector] = {}, weights[kVector] = {}, squares = 0;
  if (first < cols) {
    load_vector(at<T>(n.weight, first), weights);
    squares = add(first, values);
  }
  for (int col = first + step; col < cols; col += step) {
    float further[kVector];
    squares += add(col, further);
  }
  const float factor = rsqrtf(block_sum(squares) / cols + n.eps);
  for (int col = first; col < cols; col += step) {
    if (col != first)
      load_vector(residual + col, values), load_vector(at<T>(n.weight, col), weights);
#pragma unroll
    for (int i = 0; i < kVector; i++) values[i] = rounded<T>(values[i] * factor) * weights[i];
    store_vector(at<T>(n.out, row + col), values);
  }
}

template <class T>
__global__ void swiglu_kernel(const fb_gate g) {
  const int col = (blockIdx.x * blockDim.x + threadIdx.x) * kVector;
  let_next_kernel_start();
  await_inputs();
  if (col >= g.cols) return;
  float gate[kVector], up[kVector];
  load_vector(at<T>(g.gate, blockIdx.y * g.stride + col), gate);
  load_vector(at<T>(g.up, blockIdx.y * g.stride + col), up);
#pragma unroll
  for (int i = 0; i < kVector; i++) up[i] *= rounded<T>(__fdividef(gate[i], 1 + __expf(-gate[i])));
  store_vector(at<T>(g.out, blockIdx.y * g.cols + col), up);
}

unsigned threads_for(int64_t cols, int most) {
  return unsigned(fb_min(fb_round_up(cols / kVector, kLanes), most));
}

}  // namespace

fb_status add_norm(const fb_context* context, const fb_norm* n) {
  FB_TRY(require_vectors("add_norm", n->cols, n->residual | n->change | n->weight | n->out));
  return with_dtype(n->dtype, [&](auto element) {
    return start<add_norm_kernel<decltype(element)>>(context, unsigned(n->rows),
                                                     threads_for(n->cols, kMostThreads), 0, *n);
  });
}

fb_status swiglu(const fb_context* context, const fb_gate* g) {
  FB_TRY(require_vectors("swiglu", g->cols | g->stride, g->gate | g->up | g->out));
  // Few blocks, since the product that follows cannot start on an SM that holds one.
  const unsigned threads = threads_for(g->cols, kMostThreads / 2);
  const dim3 grid(unsigned(fb_ceil_div(g->cols, threads * kVector)), unsigned(g->rows));
  return with_dtype(g->dtype, [&](auto element) {
    return start<swiglu_kernel<decltype(element)>>(context, grid, threads, 0, *g);
  });
}

}  // namespace fb::layers
