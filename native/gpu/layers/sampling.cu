// Sampling without a sort, a block to a row. The draw is a race, which the largest weight / noise
// wins. If top-p cuts the winner, it also cuts all that rank below it, so the race is run again
// among those above. One pass both judges a winner and runs that next race.
#include <float.h>

#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 1024, kInFlight = 8, kMostListed = 4096;
constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;  // two to a thread

// Integers that order as the floats do, with both zeros alike.
FB_DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
FB_DEVICE float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

using Pair = unsigned long long;
FB_DEVICE Pair pair_of(uint32_t high, uint32_t low) { return Pair(high) << 32 | low; }

FB_DEVICE Pair block_max(Pair value) {
  __shared__ Pair largest[kLanes];
  auto over_lanes = [](Pair own) {
    for (int mask = kLanes / 2; mask; mask /= 2)
      if (const Pair other = shuffle_xor(own, mask); other > own) own = other;
    return own;
  };
  value = over_lanes(value);
  __syncthreads();
  largest[threadIdx.x / kLanes] = value;
  __syncthreads();
  return over_lanes(largest[threadIdx.x % kLanes]);
}

// The tokens of the block's row that may yet be drawn: all, or those of a short list.
struct Runners {
  const float *scores, *noise;
  int count;
  const int* list = nullptr;

  // Calls visit(token, score, noise) for this thread's share.
  template <bool kWithNoise, class Visit>
  FB_DEVICE void each(Visit visit) const {
    int first = threadIdx.x;
#pragma unroll 1
    for (; !list && first + (kInFlight - 1) * kThreads < count; first += kInFlight * kThreads) {
      float own[kInFlight][2];
#pragma unroll
      for (int i = 0; i < kInFlight; i++)
        own[i][0] = (scores + first)[i * kThreads],
        own[i][1] = kWithNoise ? (noise + first)[i * kThreads] : 0;
#pragma unroll
      for (int i = 0; i < kInFlight; i++) visit(first + i * kThreads, own[i][0], own[i][1]);
    }
#pragma unroll 4
    for (; first < count; first += kThreads) {
      const int token = list ? list[first] : first;
      visit(token, scores[token], kWithNoise ? noise[token] : 0);
    }
  }

  // It may keep the lower ones too.
  FB_DEVICE void keep_from(float least) {
    __shared__ int kept[kMostListed], size;
    if (!threadIdx.x) size = 0;
    __syncthreads();
    each<false>([&](int token, float score, float) {
      if (score < least) return;
      if (const int place = atomicAdd(&size, 1); place < kMostListed) kept[place] = token;
    });
    __syncthreads();
    if (size <= kMostListed) list = kept, count = size;
  }
};

// The k-th largest of the keys that the block's threads give to `see`, digit by digit.
template <class Keys>
FB_DEVICE uint32_t kth_largest(int k, Keys keys) {
  __shared__ int bins[kBins], totals[kLanes], found[2];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  int* own = bins + kBins - 2 - 2 * threadIdx.x;
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    own[0] = own[1] = 0;
    __syncthreads();
    keys([&](uint32_t key) {
      if (key >> shift >> kDigitBits == prefix) atomicAdd(&bins[(key >> shift) % kBins], 1);
    });
    __syncthreads();
    int through = own[0] + own[1];
    for (int step = 1; step < kLanes; step *= 2)
      through += shuffle(through, lane - step) * (lane >= step);
    if (lane == kLanes - 1) totals[warp] = through;
    __syncthreads();
    through += lanes_sum(lane < warp ? totals[lane] : 0);
    const int above = through - own[0] - own[1], is_upper = above + own[1] >= k;
    if (above < k && k <= through)
      found[0] = int(own - bins) + is_upper, found[1] = k - above - (is_upper ? 0 : own[1]);
    __syncthreads();
    prefix = prefix << kDigitBits | found[0], k = found[1];
  }
  return prefix;
}

// -1 if the scores are no distribution.
FB_DEVICE int draw(const fb_sampling& s) {
  const int64_t row = int64_t(blockIdx.x) * s.cols;
  Runners runners = {at<float>(s.scores, row), at<float>(s.noise, row), s.cols};
  float largest = -INFINITY;
  bool has_nan = false;
  runners.each<false>(
      [&](int, float score, float) { largest = fmaxf(largest, score), has_nan |= score != score; });
  const float top = value_of(uint32_t(block_max(has_nan ? ~0u : key_of(largest))));
  if (magnitude_bits(top) >= kInfinityBits) return -1;
  uint32_t least = key_of(-FLT_MAX);
  if (s.top_k && s.top_k < s.cols) {
    if (s.top_k <= kThreads) {  // the threads' largest rule out nearly all the others
      least = max(least, kth_largest(s.top_k, [&](auto see) { see(key_of(largest)); }));
      runners.keep_from(value_of(least));
    }
    if (runners.count > s.top_k)
      least = max(least, kth_largest(s.top_k, [&](auto see) {
                    runners.each<false>([&](int, float score, float) { see(key_of(score)); });
                  }));
  }
  double allowed = 0;
  int winner = -1;
  for (Pair lowest = pair_of(least, 0);;) {
    double mass = 0;  // or the list's order, which varies, could tip a draw
    Pair lead = 0;
    runners.each<true>([&](int token, float score, float noise) {
      if (pair_of(key_of(score), token) < lowest) return;
      const float weight = expf(score - top);
      const Pair pace = pair_of(key_of(weight / noise), ~token);
      mass += weight;
      if (pace > lead && (weight >= s.min_p || score == top)) lead = pace;
    });
    lead = block_max(lead);
    const double total = block_sum(mass);
    if (winner < 0)
      allowed = s.top_p * total;
    else if (!lead || total < allowed)
      return winner;
    winner = ~int(lead);
    if (s.top_p >= 1 || winner < 0) return winner;
    lowest = pair_of(key_of(runners.scores[winner]), winner + 1);
  }
}

__global__ __launch_bounds__(kThreads) void sample_row(const fb_sampling s) {
  const int token = draw(s);
  if (!threadIdx.x) at<int64_t>(s.tokens)[blockIdx.x] = token;
}

}  // namespace

fb_status sample(const fb_context* context, const fb_sampling* s) {
  return launch<sample_row>(context, s->rows, kThreads, 0, *s);
}

}  // namespace fb::layers
