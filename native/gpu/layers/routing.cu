// Routing tokens to experts and back, with nothing told to the host.
//
// A decode step has few pairs of a token and an expert, so they are not sorted: each pair's block
// counts the pairs that go before it.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 256;

// Unsigned integers that order as the floats do. They leave out 0 and the largest, NaN's too.
FB_DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return min(max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u), ~1u);
}

// A block to a token, and a thread to an expert, which counts the experts that beat it.
__global__ __launch_bounds__(FB_MOST_EXPERTS) void choose(const fb_routing r) {
  __shared__ __align__(16) uint32_t ranks[FB_MOST_EXPERTS];
  __shared__ float largest;
  const int expert = threadIdx.x;
  const bool exists = expert < r.experts;
  let_next_kernel_start();
  await_inputs();
  const float logit =
      exists ? load_any(at<char>(r.logits), r.dtype, int64_t(blockIdx.x) * r.experts + expert) : 0;
  const uint32_t mine = ranks[expert] = exists ? rank_of(logit) : 0;
  __syncthreads();
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < int(blockDim.x); other += 4) {
    const uint4 four = *reinterpret_cast<const uint4*>(ranks + other);
    const uint32_t each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; i++) place += each[i] >= mine + (other + i >= expert);
  }
  if (!place) largest = logit;
  __syncthreads();
  const bool chosen = exists && place < r.top;
  const float share = chosen || (exists && !r.renormalize) ? __expf(logit - largest) : 0;
  const float total = block_sum(share);
  if (!chosen) return;
  at<int32_t>(r.choices)[blockIdx.x * r.top + place] = expert;
  float* out = at<float>(r.shares, blockIdx.x * r.top + place);
  *out = r.dtype == FB_FLOAT32   ? share / total
         : r.dtype == FB_FLOAT16 ? rounded<Half>(share / total)
                                 : rounded<BFloat>(share / total);
}

// A block to a pair, and one more for the offsets.
__global__ __launch_bounds__(kThreads) void dispatch(const fb_routing r) {
  const int pairs = r.tokens * r.top, pair = blockIdx.x;
  const int32_t* choices = at<int32_t>(r.choices);
  let_next_kernel_start();
  await_inputs();
  if (pair == pairs) {
    for (int expert = threadIdx.x; expert <= r.experts; expert += kThreads) {
      int before = 0;
#pragma unroll 8
      for (int other = 0; other < pairs; other++) before += choices[other] < expert;
      at<int32_t>(r.offsets)[expert] = before;
    }
    return;
  }
  const int64_t pieces = r.cols * fb_dtype_bytes(r.dtype) / sizeof(uint4);
  const uint4* x = at<uint4>(r.x, pair / r.top * pieces);
  const uint4 first = threadIdx.x < pieces ? x[threadIdx.x] : uint4{};
  const int mine = choices[pair];
  int before = 0;
  for (int other = threadIdx.x; other < pairs; other += kThreads)
    before += choices[other] < mine + (other < pair);
  const int place = block_sum(before);
  if (!threadIdx.x) at<int32_t>(r.places)[pair] = place;
  for (int64_t piece = threadIdx.x; piece < pieces; piece += kThreads)
    at<uint4>(r.sorted, place * pieces)[piece] = piece < kThreads ? first : x[piece];
}

template <class T>
__global__ __launch_bounds__(kThreads) void add_by_shares(const fb_routing r) {
  const int col = (blockIdx.x * kThreads + threadIdx.x) * kVector, first = blockIdx.y * r.top;
  let_next_kernel_start();
  await_inputs();
  if (col >= r.cols) return;
  float sums[kVector] = {};
#pragma unroll 8
  for (int pair = first; pair < first + r.top; pair++) {
    float values[kVector];
    load_vector(at<T>(r.sorted, at<int32_t>(r.places)[pair] * r.cols + col), values);
#pragma unroll
    for (int i = 0; i < kVector; i++) sums[i] += rounded<T>(values[i] * at<float>(r.shares)[pair]);
  }
  store_vector(at<T>(r.out, blockIdx.y * r.cols + col), sums);
}

}  // namespace

fb_status route(const fb_context* context, const fb_routing* r) {
  FB_TRY(require_vectors("route", r->cols, r->x | r->sorted));
  FB_TRY(start_early<choose>(context, r->tokens, unsigned(fb_round_up(r->experts, kLanes)), 0, *r));
  return start_early<dispatch>(context, r->tokens * r->top + 1, kThreads, 0, *r);
}

fb_status combine(const fb_context* context, const fb_routing* r) {
  FB_TRY(require_vectors("combine", r->cols, r->sorted | r->out));
  const dim3 grid(unsigned(fb_ceil_div(r->cols, kThreads * kVector)), r->tokens);
  return with_dtype(r->dtype, [&](auto element) {
    return start_early<add_by_shares<decltype(element)>>(context, grid, kThreads, 0, *r);
  });
}

}  // namespace fb::layers
