// The search of common/viterbi.h: a thread block for each tile, and a thread for each eight
// survivors, which share a parent from 3 bits on. The workspace holds the codebook, which L1 then
// serves, and for each block the costs of every position.
#include "common/viterbi.h"
#include "gpu/device.cuh"
#include "gpu/elements.cuh"

namespace fb {
namespace {

constexpr int kThreads = 512, kBlocksPerSm = 2;
constexpr int kGroup = 8;
constexpr int kPositions = FB_TILE_LEVELS;
constexpr uint32_t kSaturated = UINT16_MAX;

struct Search {
  fb_format format;
  float* tiles;
  uint32_t* codes;
  int64_t count;
  int16_t* levels;
  uint16_t* costs;
  int stride;  // of a position's costs
};

struct Tile {
  int values[kPositions], states[kPositions];
  uint32_t least[kPositions + 1];  // of each position's costs
  uint32_t survivor;
  int lowest, highest;
};

__global__ void fill_levels(fb_number codebook, int16_t* levels) {
  const uint32_t state = blockIdx.x * kThreads + threadIdx.x;
  levels[state] = fb_integer_level(codebook, state);
}

FB_DEVICE uint32_t lanes_min(uint32_t value) { return ~lanes_max(~value); }

// `factor` times the low or the high level of a word, plus `addend`.
FB_DEVICE int multiply_level(uint32_t two, int high, int factor, int addend) {
#if __CUDA_ARCH__ >= 610
  return __dp2a_lo(int(two), (factor & 255) << 8 * high, addend);
#else
  return int16_t(two >> 16 * high) * factor + addend;
#endif
}

// One position: writes its survivors' costs less `least`, and returns this thread's lowest. Sums
// keep the 15 bits that fb_branch_cost drops until the least is known, which rounds alike.
template <int kParents>
FB_DEVICE uint32_t add_position(const Search& s, const uint16_t* costs, uint16_t* next, int bits,
                                int lost, int value, uint32_t least) {
  const int factor = -(1 << fb_doublings(s.format.tile_words)), aim = -factor * value;
  const uint32_t groups = FB_STATES / kGroup >> lost;
  uint32_t lowest = kSaturated;
#pragma unroll 1
  for (uint32_t group = threadIdx.x; group < groups; group += kThreads) {
    uint32_t best[kGroup];
#pragma unroll
    for (uint32_t& each : best) each = kSaturated << 15;
#pragma unroll 2
    for (uint32_t pair = 0; pair < 1u << lost; pair += 2)
#pragma unroll
      for (int top = 0; top < 2; top++) {
        const uint32_t at = group + (pair + top) * groups;
        const uint4 eight = reinterpret_cast<const uint4*>(s.levels)[at];
        const uint32_t levels[] = {eight.x, eight.y, eight.z, eight.w};
        uint32_t parents[kParents];
#pragma unroll
        for (int i = 0; i < kParents; i++)
          parents[i] = (uint32_t(costs[(kGroup * at + 2 * i) >> bits]) << 15) + (1 << 14);
#pragma unroll
        for (int i = 0; i < kGroup; i++) {
          const int error = fb_saturated(multiply_level(levels[i / 2], i % 2, factor, aim));
          best[i] = min(best[i], parents[i / 2 % kParents] + uint32_t(error * error));
        }
      }
#pragma unroll
    for (uint32_t& each : best) each = (each >> 15) - least, lowest = min(lowest, each);
    reinterpret_cast<uint4*>(next)[group] = {best[0] | best[1] << 16, best[2] | best[3] << 16,
                                             best[4] | best[5] << 16, best[6] | best[7] << 16};
  }
  return lowest;
}

// The best states of `count` positions from `first` on, round the ring. The path starts and ends at
// the survivor `seam`, or anywhere if that is negative.
FB_DEVICE void find_path(const Search& s, Tile& tile, uint16_t* costs, int first, int count,
                         int seam) {
  const int words = s.format.tile_words, doublings = fb_doublings(words), thread = threadIdx.x;
  for (int i = thread; i < s.stride; i += kThreads)
    costs[i] = seam < 0 || i == seam ? 0 : kSaturated;
  if (thread <= count) tile.least[thread] = thread ? kSaturated : 0;
  if (!thread) tile.survivor = seam;
  __syncthreads();
  for (int i = 0; i < count; i++, costs += s.stride) {
    const int bits = fb_added_bits(words, first + i), lost = fb_added_bits(words, first + i + 1);
    const int value = tile.values[(first + i) % kPositions];
    uint16_t* next = costs + s.stride;
    const uint32_t lowest =
        lanes_min(bits >= 3 ? add_position<1>(s, costs, next, bits, lost, value, tile.least[i])
                            : add_position<4>(s, costs, next, bits, lost, value, tile.least[i]));
    if (thread % kLanes == 0) atomicMin(&tile.least[i + 1], lowest);
    __syncthreads();
  }
  if (seam < 0) {
    for (int i = thread; i < FB_STATES >> fb_added_bits(words, first + count); i += kThreads)
      if (costs[i] == tile.least[count]) atomicMin(&tile.survivor, uint32_t(i));
    __syncthreads();
  }
  if (thread < kLanes) {
    uint32_t survivor = tile.survivor;
    for (int i = count - 1; i >= 0; i--) {
      const int position = (first + i) % kPositions;
      const int bits = fb_added_bits(words, position), lost = fb_added_bits(words, position + 1);
      auto state_of = [&](uint32_t top) { return top << (FB_STATE_BITS - lost) | survivor; };
      costs -= s.stride;
      uint32_t best = UINT32_MAX;
      for (uint32_t top = thread; top < 1u << lost; top += kLanes) {
        const uint32_t cost =
            costs[state_of(top) >> bits] +
            fb_branch_cost(s.levels[state_of(top)], tile.values[position], doublings);
        best = min(best, cost << 8 | top);
      }
      const uint32_t state = state_of(lanes_min(best) & 255);
      if (!thread) tile.states[position] = state;
      survivor = state >> bits;
    }
  }
  __syncthreads();
}

__global__ __launch_bounds__(kThreads, kBlocksPerSm) void search(const FB_IN_PLACE Search s) {
  __shared__ Tile tile;
  const int words = s.format.tile_words, thread = threadIdx.x;
  uint16_t* costs = s.costs + int64_t(blockIdx.x) * (kPositions + 1) * s.stride;
  int highest = fb_least_range(words), lowest = -highest;
  if (!thread) tile.lowest = lowest, tile.highest = highest;
  __syncthreads();
  for (int i = thread; i < FB_STATES; i += kThreads)
    lowest = min(lowest, int(s.levels[i])), highest = max(highest, int(s.levels[i]));
  atomicMin(&tile.lowest, lowest), atomicMax(&tile.highest, highest);
  __syncthreads();
  for (int64_t index = blockIdx.x; index < s.count; index += gridDim.x) {
    float* given = s.tiles + index * kPositions;
    uint32_t* ring = s.codes + index * words;
    if (thread < kPositions)
      tile.values[FB_RING_POSITION(thread / FB_TILE, thread)] =
          fb_integer_value(given[thread], tile.lowest, tile.highest);
    const int reach = fb_seam_reach(words);
#pragma unroll 1
    for (int whole = 0; whole < 2; whole++)
      find_path(s, tile, costs, whole ? 0 : kPositions - reach, whole ? kPositions : 2 * reach,
                whole ? tile.states[0] >> fb_added_bits(words, 0) : -1);
    if (thread < words) ring[thread] = fb_ring_word(tile.states, words, thread);
    __syncthreads();
    // From the words, since a path whose costs saturate may not have closed.
    if (thread < kPositions)
      given[thread] = fb_trellis_level_at(&s.format, reinterpret_cast<uintptr_t>(ring),
                                          thread / FB_TILE, thread % FB_TILE);
  }
}

}  // namespace
}  // namespace fb

fb_status fb_backend_search_trellis(const fb_context* context, const fb_format* format,
                                    float* tiles, int64_t count, uint32_t* codes, void* workspace,
                                    int64_t workspace_bytes) {
  using namespace fb;
  const int stride = FB_STATES >> fb_added_bits(format->tile_words, 0);
  const int64_t table = FB_STATES * sizeof(int16_t);
  const int64_t each = (kPositions + 1) * stride * int64_t(sizeof(uint16_t));
  FB_REQUIRE(workspace_bytes >= table + each, "search: the workspace has under %lld bytes",
             (long long)(table + each));
  int16_t* levels = static_cast<int16_t*>(workspace);
  FB_TRY(launch<fill_levels>(context, FB_STATES / kThreads, kThreads, 0, format->codes, levels));
  const int64_t at_once = fb_min(count, (workspace_bytes - table) / each);
  return launch<search>(context, striding_grid(context, at_once, kBlocksPerSm), kThreads, 0,
                        Search{*format, tiles, codes, count, levels,
                               reinterpret_cast<uint16_t*>(levels + FB_STATES), stride});
}
