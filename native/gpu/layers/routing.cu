// Routing tokens to experts and back, with nothing told to the host.
//
// Nothing is sorted in the usual way: each expert counts the experts that beat it, and each pair of
// a token and an expert counts the pairs that go before it.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 256;

// Unsigned integers that order as the floats do. They leave out 0 and the largest, NaN's too.
FB_DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return min(max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u), ~1u);
}

// How many of `count` ranks beat the one at `own`.
FB_DEVICE int place_among(const uint32_t* ranks, int count, int own) {
  int place = 0;
  for (int other = 0; other < count; other++) place += ranks[other] >= ranks[own] + (other >= own);
  return place;
}

template <int kUse>
FB_DEVICE float block_max(float value) {
  __shared__ float partial[kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  auto over_lanes = [](float x) {
    for (int mask = kLanes / 2; mask; mask /= 2) x = fmaxf(x, shuffle_xor(x, mask));
    return x;
  };
  value = over_lanes(value);
  if (!lane) partial[threadIdx.x / kLanes] = value;
  __syncthreads();
  return over_lanes(lane < blockDim.x / kLanes ? partial[lane] : -INFINITY);
}

// Over the threads that take part.
template <int kUse>
FB_DEVICE float scored(fb_scoring scoring, float eps, float value, bool takes_part) {
  if (scoring == FB_AS_GIVEN) return value;
  if (scoring == FB_BY_SIGMOID) return fb_apply(FB_SIGMOID, value);
  if (scoring == FB_BY_SOFTMAX)
    value = __expf(value - block_max<kUse>(takes_part ? value : -INFINITY)), eps = 0;
  return value / (block_sum<kUse>(takes_part ? value : 0) + eps);
}

// A block to a token, and a thread to an expert.
__global__ __launch_bounds__(FB_MOST_EXPERTS) void choose(const fb_router r) {
  __shared__ __align__(16) uint32_t ranks[FB_MOST_EXPERTS];
  __shared__ float best_two[FB_MOST_EXPERTS];
  const int expert = threadIdx.x, safe = min(expert, r.experts - 1);
  const bool exists = expert < r.experts;
  const char* biases = at<char>(r.bias.address);
  let_next_kernel_start();
  if (biases) prefetch_l2(biases + safe * r.bias.strides[3] * fb_element_bytes(r.bias.element));
  await_inputs();
  const float logit = load_any(at<char>(r.logits), r.dtype, int64_t(blockIdx.x) * r.experts + safe);
  const float bias =
      biases ? load_any(biases, fb_dtype(r.bias.element), safe * r.bias.strides[3]) : 0;
  const float score = scored<0>(r.scoring, 0, logit, exists);
  uint32_t mine = ranks[expert] = exists ? rank_of(score + bias) : 0;
  __syncthreads();
  if (r.groups > r.top_groups) {
    const int size = r.experts / r.groups, group = safe / size;
    const int within = place_among(ranks + group * size, size, safe % size);
    if (exists && within < 2) best_two[2 * group + within] = score + bias;
    __syncthreads();
    if (expert < r.groups) ranks[expert] = rank_of(best_two[2 * expert] + best_two[2 * expert + 1]);
    __syncthreads();
    if (exists && place_among(ranks, r.groups, group) >= r.top_groups) mine = rank_of(-INFINITY);
    __syncthreads();
    ranks[expert] = mine;
    __syncthreads();
  }
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < int(blockDim.x); other += 4) {
    const uint4 four = *reinterpret_cast<const uint4*>(ranks + other);
    const uint32_t each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; i++) place += each[i] >= mine + (other + i >= expert);
  }
  const bool chosen = exists && place < r.top;
  const float weight = scored<1>(r.weighting, r.eps, score, chosen) * r.scale;
  if (!chosen) return;
  const int64_t pair = int64_t(blockIdx.x) * r.top + place;
  at<int64_t>(r.choices)[pair] = expert;
  store_any(at<char>(r.weights), r.weight_dtype, pair, weight);
}

FB_DEVICE void fill_offsets(const fb_mixture& m, int pairs) {
  constexpr int kEach = FB_MOST_EXPERTS / kThreads + 1;  // experts to a thread
  __shared__ int counts[kThreads * kEach], warp_totals[kThreads / kLanes];
  const int first = threadIdx.x * kEach, lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  for (int i = 0; i < kEach; i++) counts[first + i] = 0;
  __syncthreads();
  await_inputs();
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads)
    atomicAdd(counts + fb_expert_of(&m, at<int64_t>(m.choices)[pair]), 1);
  __syncthreads();
  int mine = 0;
  for (int i = 0; i < kEach; i++) mine += counts[first + i];
  int through = mine;
  for (int step = 1; step < kLanes; step *= 2) {
    const int lower = shuffle(through, lane - step);
    if (lane >= step) through += lower;
  }
  if (lane == kLanes - 1) warp_totals[warp] = through;
  __syncthreads();
  int before = through - mine;
  for (int other = 0; other < warp; other++) before += warp_totals[other];
  for (int i = 0; i < kEach && first + i <= m.experts; before += counts[first + i++])
    at<int32_t>(m.offsets)[first + i] = before;
}

// A block to a pair, and one more for the offsets.
__global__ __launch_bounds__(kThreads) void sort_rows(const FB_IN_PLACE fb_mixture m) {
  const int pairs = m.tokens * m.top, pair = blockIdx.x;
  const int64_t* choices = at<int64_t>(m.choices);
  let_next_kernel_start();
  if (pair == pairs) return fill_offsets(m, pairs);
  await_inputs();
  const int64_t pieces = m.cols * fb_dtype_bytes(m.dtype) / sizeof(uint4);
  const uint4* x = at<uint4>(m.tokens_rows, pair / m.top * pieces);
  const uint4 first = threadIdx.x < pieces ? x[threadIdx.x] : uint4{};
  const int mine = fb_expert_of(&m, choices[pair]);
  int before = 0;
#pragma unroll 4
  for (int other = threadIdx.x; other < pairs; other += kThreads)
    before += fb_expert_of(&m, choices[other]) < mine + (other < pair);
  const int place = block_sum(before);
  if (!threadIdx.x) {
    at<int32_t>(m.places)[pair] = place;
    at<int32_t>(m.sorted_experts)[place] = min(mine, m.experts - 1);
  }
  for (int64_t piece = threadIdx.x; piece < pieces; piece += kThreads)
    at<uint4>(m.sorted_rows, place * pieces)[piece] = piece < kThreads ? first : x[piece];
}

// Each lane looks one pair up, so that the rows' loads wait for one trip to memory and not `top`.
template <class T>
__global__ __launch_bounds__(kThreads) void add_weighted(const FB_IN_PLACE fb_mixture m) {
  const int64_t col = (blockIdx.x * kThreads + threadIdx.x) * kVector;
  const T* rows = at<T>(m.sorted_rows, fb_min(col, m.cols - kVector));
  let_next_kernel_start();
  await_inputs();
  float sums[kVector] = {};
  for (int first = 0; first < m.top; first += kLanes) {
    const int pair = blockIdx.y * m.top + min(first + int(threadIdx.x % kLanes), m.top - 1);
    const int place = at<int32_t>(m.places)[pair];
    const bool counts = fb_expert_of(&m, at<int64_t>(m.choices)[pair]) < m.experts;
    const float weight = load_any(at<char>(m.weights), m.weight_dtype, pair);
#pragma unroll 1
    for (int done = 0; done < min(kLanes, m.top - first); done += 8) {
      float values[8][kVector];
#pragma unroll
      for (int i = 0; i < 8; i++) load_vector(rows + shuffle(place, done + i) * m.cols, values[i]);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float factor = shuffle(weight, done + i);
        if (shuffle(int(counts), done + i) && first + done + i < m.top)
#pragma unroll
          for (int e = 0; e < kVector; e++) sums[e] = fmaf(values[i][e], factor, sums[e]);
      }
    }
  }
  if (col < m.cols) store_vector(at<T>(m.tokens_rows, blockIdx.y * m.cols + col), sums);
}

}  // namespace

fb_status route(const fb_context* context, const fb_router* r) {
  return start_early<choose>(context, r->tokens, unsigned(fb_round_up(r->experts, kLanes)), 0, *r);
}

fb_status dispatch(const fb_context* context, const fb_mixture* m) {
  FB_TRY(require_vectors("dispatch", m->cols, m->tokens_rows | m->sorted_rows));
  return start_early<sort_rows>(context, m->tokens * m->top + 1, kThreads, 0, *m);
}

fb_status combine(const fb_context* context, const fb_mixture* m) {
  FB_TRY(require_vectors("combine", m->cols, m->tokens_rows | m->sorted_rows));
  const dim3 grid(unsigned(fb_ceil_div(m->cols, kThreads * kVector)), m->tokens);
  return with_dtype(m->dtype, [&](auto element) {
    return start_early<add_weighted<decltype(element)>>(context, grid, kThreads, 0, *m);
  });
}

}  // namespace fb::layers
