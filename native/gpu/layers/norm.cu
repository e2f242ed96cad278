// The residual add with RMSNorm, and its gradient. A block takes a row, and a thread eight adjacent
// elements at a time.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kMostThreads = 1024;

// A thread keeps its first vector in registers, which for rows of up to 8192 elements is all of
// them, so there is one trip to memory.
template <class T>
__global__ __launch_bounds__(kMostThreads) void add_norm_kernel(const fb_norm n) {
  const int cols = int(n.cols), first = threadIdx.x * kVector, step = blockDim.x * kVector;
  const int64_t row = blockIdx.x * n.cols;
  T* total = at<T>(n.delta ? n.total : n.residual, row);
  let_next_kernel_start();
  if (first < cols) prefetch_l2(at<T>(n.weight, first));
  await_inputs();

  auto add = [&](int col, float (&values)[kVector]) {
    load_vector(at<T>(n.residual, row + col), values);
    if (n.delta) {
      float delta[kVector];
      load_any_vector(n.delta, n.inner_dtype, row + col, delta);
#pragma unroll
      for (int i = 0; i < kVector; i++) values[i] = rounded<T>(values[i] + delta[i]);
      store_vector(total + col, values);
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
#pragma unroll 1
  for (int col = first + step; col < cols; col += step) {
    float further[kVector];
    squares += add(col, further);
  }
  const float factor = rsqrtf(block_sum(squares) / cols + n.eps);
#pragma unroll 1
  for (int col = first; col < cols; col += step) {
    if (col != first) load_vector(total + col, values), load_vector(at<T>(n.weight, col), weights);
#pragma unroll
    for (int i = 0; i < kVector; i++) values[i] = rounded<T>(values[i] * factor) * weights[i];
    store_any_vector(n.out, n.inner_dtype, row + col, values);
  }
}

// The second pass finds the row in the cache.
template <class T>
__global__ __launch_bounds__(kMostThreads) void norm_backward_kernel(const fb_norm_gradient n) {
  const int cols = int(n.cols), first = threadIdx.x * kVector, step = blockDim.x * kVector;
  const int64_t row = blockIdx.x * n.cols;
  let_next_kernel_start();
  await_inputs();
  float x[kVector], gradient[kVector], squares = 0, products = 0;
  auto load = [&](int col) {
    float weights[kVector];
    load_vector(at<T>(n.total, row + col), x), load_vector(at<T>(n.weight, col), weights);
    load_any_vector(n.grad_out, n.inner_dtype, row + col, gradient);
#pragma unroll
    for (int i = 0; i < kVector; i++) gradient[i] *= weights[i];
  };
  for (int col = first; col < cols; col += step) {
    load(col);
#pragma unroll
    for (int i = 0; i < kVector; i++) squares += x[i] * x[i], products += x[i] * gradient[i];
  }
  const float variance = block_sum<0>(squares) / cols + n.eps, factor = rsqrtf(variance);
  const float along_x = block_sum<1>(products) / cols / variance;
  for (int col = first; col < cols; col += step) {
    float sums[kVector] = {};
    if (n.grad_total) load_vector(at<T>(n.grad_total, row + col), sums);
    load(col);
#pragma unroll
    for (int i = 0; i < kVector; i++) sums[i] += (gradient[i] - x[i] * along_x) * factor;
    store_vector(at<T>(n.gradient, row + col), sums);
  }
}

}  // namespace

fb_status add_norm(const fb_context* context, const fb_norm* n) {
  const uintptr_t addresses = n->residual | n->delta | n->total | n->weight | n->out;
  FB_TRY(require_vectors("add_norm", n->cols, addresses));
  return with_dtype(n->dtype, [&](auto element) {
    return start_early<add_norm_kernel<decltype(element)>>(
        context, unsigned(n->rows), threads_for(n->cols, kMostThreads), 0, *n);
  });
}

fb_status norm_backward(const fb_context* context, const fb_norm_gradient* n) {
  const uintptr_t addresses = n->total | n->weight | n->grad_out | n->grad_total | n->gradient;
  FB_TRY(require_vectors("norm_backward", n->cols, addresses));
  return with_dtype(n->dtype, [&](auto element) {
    return start_early<norm_backward_kernel<decltype(element)>>(
        context, unsigned(n->rows), threads_for(n->cols, kMostThreads / 4), 0, *n);
  });
}

}  // namespace fb::layers
