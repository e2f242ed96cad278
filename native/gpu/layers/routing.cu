// Routing tokens to experts and back, with nothing told to the host.
//
// Nothing is sorted in the usual way: each expert counts the experts that beat it, and each pair of
// a token and an expert counts the pairs that go before it.
#include "gpu/layers/training.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 256, kSortThreads = 1024;
constexpr int kMostCounted = 2048;  // pairs, of which each counts all the others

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

// The sum over the lanes up to this one.
FB_DEVICE int lanes_prefix(int value) {
  const int lane = threadIdx.x % kLanes;
  for (int step = 1; step < kLanes; step *= 2) {
    const int lower = shuffle(value, lane - step);
    if (lane >= step) value += lower;
  }
  return value;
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
  const int through = lanes_prefix(mine);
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

// With many pairs, a block takes an expert and each of its threads a run of the pairs. The last
// block has those of no expert.
__global__ __launch_bounds__(kSortThreads) void place_pairs(const FB_IN_PLACE fb_mixture m) {
  __shared__ int warp_totals[kSortThreads / kLanes];
  const int expert = blockIdx.x, pairs = m.tokens * m.top, lane = threadIdx.x % kLanes;
  const int run = (pairs + kSortThreads - 1) / kSortThreads, warp = threadIdx.x / kLanes;
  const int first = threadIdx.x * run, end = min(first + run, pairs);
  const int64_t* choices = at<int64_t>(m.choices);
  int lower = 0, mine = 0;
#pragma unroll 4
  for (int pair = first; pair < end; pair++) {
    const int chosen = fb_expert_of(&m, choices[pair]);
    lower += chosen < expert, mine += chosen == expert;
  }
  const int through = lanes_prefix(mine);
  if (lane == kLanes - 1) warp_totals[warp] = through;
  int place = block_sum(lower);
  if (!threadIdx.x) at<int32_t>(m.offsets)[expert] = place;
  for (int other = 0; other < warp; other++) place += warp_totals[other];
  place += through - mine;
  for (int pair = first; mine && pair < end; pair++) {
    if (fb_expert_of(&m, choices[pair]) != expert) continue;
    at<int32_t>(m.sorted_experts)[place] = min(expert, m.experts - 1);
    at<int32_t>(m.places)[pair] = place++, mine--;
  }
}

// A block to a token.
__global__ __launch_bounds__(kThreads) void copy_to_places(const FB_IN_PLACE fb_mixture m) {
  const int64_t pieces = m.cols * fb_dtype_bytes(m.dtype) / sizeof(uint4);
  const int32_t* places = at<int32_t>(m.places, int64_t(blockIdx.x) * m.top);
  for (int64_t piece = threadIdx.x; piece < pieces; piece += kThreads) {
    const uint4 vector = *at<uint4>(m.tokens_rows, blockIdx.x * pieces + piece);
    for (int i = 0; i < m.top; i++) *at<uint4>(m.sorted_rows, places[i] * pieces + piece) = vector;
  }
}

// A warp to a pair.
template <class T>
__global__ __launch_bounds__(kThreads) void spread_gradient(const fb_mixture_gradient g) {
  const fb_mixture& m = g.mixture;
  const int pair = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  if (pair >= m.tokens * m.top) return;
  const int64_t row = at<int32_t>(m.places)[pair] * m.cols;
  const bool counts = fb_expert_of(&m, at<int64_t>(m.choices)[pair]) < m.experts;
  const float weight = counts ? load_any(at<char>(m.weights), m.weight_dtype, pair) : 0;
  float sum = 0;
#pragma unroll 2
  for (int col = threadIdx.x % kLanes * kVector; col < m.cols; col += kLanes * kVector) {
    float gradient[kVector], values[kVector];
    load_vector(at<T>(m.tokens_rows, pair / m.top * m.cols + col), gradient);
    load_vector(at<T>(m.sorted_rows, row + col), values);
#pragma unroll
    for (int e = 0; e < kVector; e++)
      sum = fmaf(gradient[e], values[e], sum), gradient[e] *= weight;
    store_vector(at<T>(g.grad_rows, row + col), gradient);
  }
  sum = lanes_sum(sum);
  if (threadIdx.x % kLanes == 0)
    store_any(at<char>(g.grad_weights), m.weight_dtype, pair, counts ? sum : 0);
}

// Each lane looks one pair up, so that the rows' loads wait for one trip to memory and not `top`.
template <class T>
__global__ __launch_bounds__(kThreads) void add_weighted(const FB_IN_PLACE fb_mixture m) {
  const int64_t col = (blockIdx.y * kThreads + threadIdx.x) * kVector;
  const T* rows = at<T>(m.sorted_rows, fb_min(col, m.cols - kVector));
  let_next_kernel_start();
  await_inputs();
  float sums[kVector] = {};
  for (int first = 0; first < m.top; first += kLanes) {
    const int pair = blockIdx.x * m.top + min(first + int(threadIdx.x % kLanes), m.top - 1);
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
  if (col < m.cols) store_vector(at<T>(m.tokens_rows, blockIdx.x * m.cols + col), sums);
}

}  // namespace

fb_status route(const fb_context* context, const fb_router* r) {
  return start_early<choose>(context, r->tokens, unsigned(fb_round_up(r->experts, kLanes)), 0, *r);
}

fb_status dispatch(const fb_context* context, const fb_mixture* m) {
  FB_TRY(require_vectors("dispatch", m->cols, m->tokens_rows | m->sorted_rows));
  if (m->tokens * m->top <= kMostCounted)
    return start_early<sort_rows>(context, m->tokens * m->top + 1, kThreads, 0, *m);
  FB_TRY(launch<place_pairs>(context, m->experts + 1, kSortThreads, 0, *m));
  return launch<copy_to_places>(context, m->tokens, kThreads, 0, *m);
}

fb_status combine(const fb_context* context, const fb_mixture* m) {
  FB_TRY(require_vectors("combine", m->cols, m->tokens_rows | m->sorted_rows));
  const dim3 grid(m->tokens, unsigned(fb_ceil_div(m->cols, kThreads * kVector)));
  return with_dtype(m->dtype, [&](auto element) {
    return start_early<add_weighted<decltype(element)>>(context, grid, kThreads, 0, *m);
  });
}

fb_status combine_backward(const fb_context* context, const fb_mixture_gradient* g) {
  const fb_mixture& m = g->mixture;
  FB_TRY(require_vectors("combine_backward", m.cols, m.tokens_rows | m.sorted_rows | g->grad_rows));
  const unsigned grid = unsigned(fb_ceil_div(m.tokens * m.top, kThreads / kLanes));
  return with_dtype(m.dtype, [&](auto element) {
    return launch<spread_gradient<decltype(element)>>(context, grid, kThreads, 0, *g);
  });
}

}  // namespace fb::layers
