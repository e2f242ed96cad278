// Small products with float weights: routers, and the two halves of LoRA adapters.
//
// A team of threads takes one row of the weight, eight elements each at a time. Its width follows
// k, from one thread for a LoRA's B to the whole block for its A, so that either way a thread makes
// only a few loads, all at once. The grid is (rows of the weight, tiles of x, products).
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kLanes;
constexpr int kRows = 4;  // of x in a tile

struct Arguments {
  fb_dense dense;
  int team_shift[1 + FB_MOST_SIBLINGS];  // log2 of a team's threads
  bool in_vectors[1 + FB_MOST_SIBLINGS];
};

__global__ __launch_bounds__(kThreads) void multiply(const FB_IN_PLACE Arguments a) {
  __shared__ float partial[kRows][kWarps];
  const fb_dense& d = a.dense;
  const fb_dense_product& p = d.products[blockIdx.z];
  const int shift = a.team_shift[blockIdx.z], team = 1 << shift, member = threadIdx.x & (team - 1);
  const int64_t output = (int64_t(blockIdx.x) * kThreads + threadIdx.x) >> shift;
  const int64_t row = blockIdx.y * kRows, first = output * p.k;
  const int rows = int(fb_min(kRows, d.m - row)), k = output < p.n ? int(p.k) : 0;
  let_next_kernel_start();
  for (int col = member * kVector; col < k; col += team * kVector)
    prefetch_l2(at<char>(p.weight, (first + col) * fb_dtype_bytes(d.weight_dtype)));
  await_inputs();

  // Member i finishes row i. Its old value is asked for now, and not after the sums.
  const bool finishes = k && member < rows;
  auto addend = [&](int r) {
    return load_any(at<char>(p.addend), d.y_dtype, (row + r) * p.addend_stride + output);
  };
  float before = finishes && p.addend ? addend(member) : 0;
  float sums[kRows] = {};
  if (a.in_vectors[blockIdx.z]) {
#pragma unroll 2
    for (int col = member * kVector; col < k; col += team * kVector) {
      float w[kVector], x[kVector];
      load_any_vector(p.weight, d.weight_dtype, first + col, w);
#pragma unroll
      for (int r = 0; r < kRows; r++) {
        if (r >= rows) break;
        load_any_vector(p.x, d.x_dtype, (row + r) * k + col, x);
#pragma unroll
        for (int i = 0; i < kVector; i++) sums[r] = fmaf(w[i], x[i], sums[r]);
      }
    }
  } else {
    for (int col = member; col < k; col += team) {
      const float w = load_any(at<char>(p.weight), d.weight_dtype, first + col);
#pragma unroll
      for (int r = 0; r < kRows; r++)
        if (r < rows) sums[r] += w * load_any(at<char>(p.x), d.x_dtype, (row + r) * k + col);
    }
  }

  const int warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
#pragma unroll
  for (int r = 0; r < kRows; r++)
    if (r < rows) sums[r] = lanes_sum(sums[r], min(team, kLanes));
  if (team > kLanes) {
#pragma unroll
    for (int r = 0; r < kRows; r++)
      if (!lane) partial[r][warp] = sums[r];
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRows; r++)
      if (r < rows && member < kLanes)
        sums[r] = lanes_sum(lane < team / kLanes ? partial[r][warp + lane] : 0);
  }
#pragma unroll
  for (int r = 0; r < kRows; r++) {
    // A team of fewer threads than rows goes round again.
    if (!k || r >= rows || (r & (team - 1)) != member) continue;
    const int64_t index = (row + r) * p.n + output;
    if (r >= team && p.addend) before = addend(r);
    store_any(at<char>(p.y), d.y_dtype, index, fmaf(p.scale, sums[r], before));
  }
}

// A LoRA's B for a batch, where teams would spend their time on indices. A thread takes a whole row
// of the weight and a taller tile of x, which it reads from shared memory.
constexpr int kShallowThreads = 128, kShallowRows = 8, kShallowDepth = 64;

template <class Y>
__global__ __launch_bounds__(kShallowThreads) void multiply_shallow(const FB_IN_PLACE fb_dense d) {
  __shared__ __align__(16) float xs[kShallowRows * kShallowDepth];
  const fb_dense_product& p = d.products[blockIdx.z];
  let_next_kernel_start();
  const int64_t own = int64_t(blockIdx.x) * kShallowThreads + threadIdx.x;
  const int64_t output = fb_min(own, p.n - 1), row = blockIdx.y * kShallowRows;
  const int rows = int(fb_min(kShallowRows, d.m - row)), k = int(p.k);
  const char* weights = at<char>(p.weight, output * k * fb_dtype_bytes(d.weight_dtype));
  prefetch_l2(weights);
  await_inputs();
  if (own - threadIdx.x >= p.n) return;
  prefetch_l1(weights);
  Y before[kShallowRows] = {};
#pragma unroll
  for (int r = 0; r < kShallowRows; r++)
    if (p.addend) before[r] = *at<Y>(p.addend, (row + min(r, rows - 1)) * p.addend_stride + output);
  for (int i = threadIdx.x; i < kShallowRows * k; i += kShallowThreads)
    xs[i] = i < rows * k ? load_any(at<char>(p.x), d.x_dtype, row * k + i) : 0;
  __syncthreads();
  float sums[kShallowRows] = {};
#pragma unroll 1
  for (int col = 0; col < k; col += kVector) {
    float w[kVector], x[kVector];
    load_any_vector(p.weight, d.weight_dtype, output * k + col, w);
#pragma unroll
    for (int r = 0; r < kShallowRows; r++) {
      load_vector(xs + r * k + col, x);
#pragma unroll
      for (int i = 0; i < kVector; i++) sums[r] = fmaf(w[i], x[i], sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < kShallowRows; r++)
    if (r < rows && own < p.n)
      *at<Y>(p.y, (row + r) * p.n + output) =
          from_float<Y>(fmaf(p.scale, sums[r], to_float(before[r])));
}

}  // namespace

fb_status multiply_dense(const fb_context* context, const fb_dense* dense) {
  Arguments a = {*dense, {}, {}};
  int64_t blocks = 0, most_outputs = 0;
  const int64_t resident = 2 * int64_t(device_of(context->target).processors) * kThreads;
  bool is_shallow = dense->m > kRows;
  for (int i = 0; i < dense->count; i++) {
    const fb_dense_product& p = dense->products[i];
    int& shift = a.team_shift[i];
    while (1 << shift < kThreads && (kVector << shift) < p.k) shift++;
    // Blocks that wait for a place cost more than a few loads in turn.
    for (int left = 2; left && shift && p.n << shift > resident; left--) shift--;
    a.in_vectors[i] = p.k % kVector == 0 && (p.x | p.weight) % 16 == 0;
    blocks = fb_max(blocks, fb_ceil_div(p.n << shift, kThreads));
    is_shallow &= a.in_vectors[i] && p.k && p.k <= kShallowDepth && p.n;
    most_outputs = fb_max(most_outputs, p.n);
  }
  if (is_shallow) {
    const dim3 grid(unsigned(fb_ceil_div(most_outputs, kShallowThreads)),
                    unsigned(fb_ceil_div(dense->m, kShallowRows)), dense->count);
    return with_dtype(dense->y_dtype, [&](auto element) {
      return start_early<multiply_shallow<decltype(element)>>(context, grid, kShallowThreads, 0,
                                                              *dense);
    });
  }
  const dim3 grid(unsigned(blocks), unsigned(fb_ceil_div(dense->m, kRows)), dense->count);
  return start_early<multiply>(context, grid, kThreads, 0, a);
}

}  // namespace fb::layers
