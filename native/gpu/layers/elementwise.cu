// SwiGLU and the rotary embedding, and their gradients. The grid is (rows, parts of a row).
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

// Few blocks to a row, since a product that follows cannot start on an SM that holds one.
constexpr int kMostThreads = 512;

template <class T, bool kBackward>
__global__ void swiglu_kernel(const fb_gate g) {
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  const int64_t index = blockIdx.x * g.cols + col;
  let_next_kernel_start();
  await_inputs();
  if (col >= g.cols) return;
  float gate[kVector], up[kVector], gradient[kVector];
  load_vector(at<T>(g.gate, blockIdx.x * g.stride + col), gate);
  load_vector(at<T>(g.up, blockIdx.x * g.stride + col), up);
  if (kBackward) load_vector(at<T>(g.out, index), gradient);
#pragma unroll
  for (int i = 0; i < kVector; i++) {
    const float sigmoid = __fdividef(1, 1 + __expf(-gate[i])), silu = gate[i] * sigmoid;
    if (kBackward) gate[i] = gradient[i] * up[i] * (sigmoid + silu * (1 - sigmoid));
    up[i] = kBackward ? gradient[i] * silu : rounded<T>(silu) * up[i];
  }
  if (kBackward) store_vector(at<T>(g.grad_gate, index), gate);
  store_vector(at<T>(kBackward ? g.grad_up : g.out, index), up);
}

// A thread has a vector of a head's lower half, and its partner in the upper.
template <class T>
__global__ void rotate_kernel(const fb_rotation r) {
  const int half = r.head_size / 2, pair = (blockIdx.y * blockDim.x + threadIdx.x) * kVector;
  const int head = pair / half, d = pair % half;
  let_next_kernel_start();
  await_inputs();
  if (head >= r.heads) return;
  const int64_t index = (int64_t(blockIdx.x) * r.heads + head) * r.head_size + d;
  const int64_t angle = int64_t(blockIdx.x % unsigned(r.angles)) * r.head_size + d;
  float x[2][kVector], cos[2][kVector], sin[2][kVector];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    load_vector(at<T>(r.x, index + side * half), x[side]);
    load_any_vector(r.cos, r.angle_dtype, angle + side * half, cos[side]);
    load_any_vector(r.sin, r.angle_dtype, angle + (side ^ r.backward) * half, sin[side]);
  }
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const float sign = side == r.backward ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kVector; i++)
      cos[side][i] = x[side][i] * cos[side][i] + sign * x[1 - side][i] * sin[side][i];
    store_vector(at<T>(r.out, index + side * half), cos[side]);
  }
}

template <auto kKernel, class Request>
fb_status start_on_rows(const fb_context* context, int64_t rows, int64_t cols, const Request& r) {
  const unsigned threads = threads_for(cols, kMostThreads);
  const dim3 grid(unsigned(rows), unsigned(fb_ceil_div(cols, threads * kVector)));
  return start_early<kKernel>(context, grid, threads, 0, r);
}

template <bool kBackward>
fb_status start_swiglu(const fb_context* context, const fb_gate& g) {
  const uintptr_t addresses = g.gate | g.up | g.out | g.grad_gate | g.grad_up;
  FB_TRY(require_vectors("swiglu", g.cols | g.stride, addresses));
  return with_dtype(g.dtype, [&](auto element) {
    return start_on_rows<swiglu_kernel<decltype(element), kBackward>>(context, g.rows, g.cols, g);
  });
}

}  // namespace

fb_status swiglu(const fb_context* context, const fb_gate* gate) {
  return start_swiglu<false>(context, *gate);
}

fb_status swiglu_backward(const fb_context* context, const fb_gate* gate) {
  return start_swiglu<true>(context, *gate);
}

fb_status rotate(const fb_context* context, const fb_rotation* r) {
  FB_TRY(require_vectors("rotate", r->head_size / 2, r->x | r->out | r->cos | r->sin));
  return with_dtype(r->dtype, [&](auto element) {
    return start_on_rows<rotate_kernel<decltype(element)>>(context, r->tokens,
                                                           r->heads * r->head_size / 2, *r);
  });
}

}  // namespace fb::layers
