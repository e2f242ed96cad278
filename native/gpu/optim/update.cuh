// The fused step: decode, update, move the parameter and encode again, in one pass over memory.
//
// A warp owns a block of 256 elements, so its new scales need only shuffles. A thread block takes
// one tile of one tensor, and finds that tensor in a table, so one launch serves a whole list.
#pragma once

#include "common/levels.h"
#include "gpu/optim/blocks.cuh"
#include "gpu/optim/vector.cuh"
// After the vector that it is written over.
#include "common/optimizer_rule.h"

namespace fb {

constexpr int kUpdateThreads = 128;
constexpr int kUpdateWarps = kUpdateThreads / kLanes;
constexpr int kUpdateTile = 4 * kUpdateWarps * FB_STATE_BLOCKSIZE;

struct alignas(16) Tensor {
  fb_parameter parameter;
  fb_coefficients coefficients;
  bool aligned;
  bool quantized;
};

struct TensorList {
  Tensor* tensors;
  uint32_t* first_tiles;  // ascending, from 0
  float2* sums;           // a measuring pass's sums of squares, by tile
  int32_t count;
  int32_t slots;
};

__device__ const float kMaps[2][FB_TABLE_LEVELS] = {{FB_UNSIGNED_MAP_LEVELS},
                                                    {FB_SIGNED_MAP_LEVELS}};
__device__ const float kDecades[8] = {FB_DECADE_TABLE};

using Maps = float[2][FB_TABLE_LEVELS];

// The slots that a kernel always has, and those that it has if the list says so.
template <fb_rule kTheRule, int kAlways, int kOptional, bool kOnlyMeasures = false>
struct Variant {
  static constexpr fb_rule kRule = kTheRule;
  static constexpr bool kMeasuring = kOnlyMeasures;
  static constexpr bool kRoomy = (kAlways | kOptional) & FB_EXTRA;
  static FB_DEVICE int slots(const TensorList& list) { return kAlways | (list.slots & kOptional); }
};

FB_DEVICE uintptr_t scale_of(const Block& block, const fb_parameter& parameter, int slot) {
  return parameter.scales[slot] + uint64_t(block.first) / FB_STATE_BLOCKSIZE * sizeof(float);
}

struct Fetched {
  Words p, g, states[FB_SLOTS];
  float scales[FB_SLOTS];
};

// Past the tensor's end, states read as zero and gradients as NaN, which the rule skips.
template <class V, bool kQuantized, bool kWhole>
FB_DEVICE void fetch_block(const Block& block, const fb_parameter& parameter, int slots,
                           Fetched& raw) {
#pragma unroll
  for (int s = 0; s < FB_SLOTS; s++) {
    if (!(slots >> s & 1)) continue;
    block.fetch<kWhole>(parameter.states[s], kQuantized ? 1 : 4, raw.states[s],
                        kQuantized && fb_slot_is_signed(V::kRule, s) ? FB_SIGNED_ZERO_CODE : 0);
    if (kQuantized) raw.scales[s] = load_global<float>(scale_of(block, parameter, s));
  }
  block.fetch<kWhole>(parameter.values, fb_dtype_bytes(parameter.dtype), raw.p, 0);
  block.fetch<kWhole>(parameter.gradient, fb_dtype_bytes(parameter.gradient_dtype), raw.g, ~0u);
}

FB_DEVICE void encode_block(const Block& block, const fb_parameter& parameter, int slot,
                            bool is_signed, const Values& state, uint32_t step, float decades) {
  float largest = 0;
#pragma unroll
  for (int h = 0; h < kHalves; h++)
#pragma unroll
    for (int i = 0; i < kQuad; i++) largest = fmaxf(largest, fabsf(state[h][i]));
  const float scale =
      fb_state_scale(__uint_as_float(warp_max(__float_as_uint(largest))), is_signed);
  const float factor = fb_state_factor(scale);
  Words codes = {};
#pragma unroll
  for (int h = 0; h < kHalves; h++) {
    uint32_t quad[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; i++)
      quad[i] = fb_encode_state(state[h][i], factor, is_signed,
                                fb_state_noise(slot, uint32_t(block.first) + h * kHalf + i, step),
                                decades);
    codes[h].x = pack_bytes(quad);
  }
  block.store_words<1>(parameter.states[slot], codes);
  if (threadIdx.x % kLanes == 0) store_global(scale_of(block, parameter, slot), scale);
}

template <class V, bool kQuantized>
FB_DEVICE void update_block(const Block& block, const Tensor& tensor, int slots, const Maps& maps,
                            float decades, float2& sums) {
  const fb_parameter& parameter = tensor.parameter;
  Fetched raw;
  if (block.whole)
    fetch_block<V, kQuantized, true>(block, parameter, slots, raw);
  else
    fetch_block<V, kQuantized, false>(block, parameter, slots, raw);

  Values p, g, states[FB_SLOTS] = {};
#pragma unroll
  for (int s = 0; s < FB_SLOTS; s++) {
    if (!(slots >> s & 1)) continue;
    if constexpr (kQuantized) {
#pragma unroll
      for (int h = 0; h < kHalves; h++)
#pragma unroll
        for (int i = 0; i < kQuad; i++)
          states[s][h][i] =
              maps[fb_slot_is_signed(V::kRule, s)][raw.states[s][h].x >> 8 * i & 255] *
              raw.scales[s];
    } else {
      unpack(raw.states[s], FB_FLOAT32, states[s]);
    }
  }
  unpack(raw.p, parameter.dtype, p);
  unpack(raw.g, parameter.gradient_dtype, g);

  const fb_coefficients& c = tensor.coefficients;
#pragma unroll
  for (int h = 0; h < kHalves; h++)
#pragma unroll
    for (int i = 0; i < kQuad; i++) {
      float state[FB_SLOTS] = {states[0][h][i], states[1][h][i], states[2][h][i]};
      const float old = p[h][i];
      p[h][i] = fb_update(V::kRule, slots, &c, old, g[h][i], state, V::kMeasuring ? 0 : old);
      states[0][h][i] = state[0], states[1][h][i] = state[1], states[2][h][i] = state[2];
      if (V::kMeasuring) sums.x += old * old, sums.y += p[h][i] * p[h][i];
    }
  if (V::kMeasuring) return;

  if (c.rounding_key && parameter.dtype == FB_BFLOAT16) {
#pragma unroll
    for (int h = 0; h < kHalves; h++)
#pragma unroll
      for (int i = 0; i < kQuad; i++)
        p[h][i] =
            fb_round_at_random(p[h][i], uint32_t(block.first) + h * kHalf + i, c.rounding_key);
  }
  block.store(parameter.values, parameter.dtype, p);
#pragma unroll
  for (int s = 0; s < FB_SLOTS; s++) {
    if (!(slots >> s & 1)) continue;
    if constexpr (kQuantized)
      encode_block(block, parameter, s, fb_slot_is_signed(V::kRule, s), states[s], c.step, decades);
    else
      block.store(parameter.states[s], FB_FLOAT32, states[s]);
  }
}

// The last tensor that starts at or before this thread block's tile, which skips empty ones.
FB_DEVICE int find_tensor(const TensorList& list) {
  int low = 0;
  for (int span = list.count; span > 1; span -= span / 2)
    if (list.first_tiles[low + span / 2] <= blockIdx.x) low += span / 2;
  return low;
}

template <class V>
__global__ __launch_bounds__(kUpdateThreads, V::kRoomy ? 5 : 7) void update(const TensorList list) {
  __shared__ Maps maps;
  __shared__ Tensor tensor;
  __shared__ float2 warp_sums[kUpdateWarps];
  // The shuffle tells the compiler that a warp's lanes branch together.
  const int lane = threadIdx.x % kLanes, warp = shuffle(int(threadIdx.x / kLanes), 0);
#pragma unroll
  for (int i = 0; i < FB_TABLE_LEVELS; i += kUpdateThreads)
    for (int map = 0; map < 2; map++) maps[map][i + threadIdx.x] = kMaps[map][i + threadIdx.x];
  const float decades = kDecades[lane % 8];
  const int index = find_tensor(list);
  const int64_t tile = int64_t(blockIdx.x - list.first_tiles[index]) * kUpdateTile;
  if (threadIdx.x < sizeof tensor / sizeof(uint4))
    reinterpret_cast<uint4*>(&tensor)[threadIdx.x] =
        reinterpret_cast<const uint4*>(list.tensors + index)[threadIdx.x];
  __syncthreads();

  const int slots = V::slots(list);
  const int size = int(fb_min(tensor.parameter.count - tile, kUpdateTile));
  float2 sums = {0, 0};
#pragma unroll 1
  for (int at = warp * FB_STATE_BLOCKSIZE; at < size; at += kUpdateWarps * FB_STATE_BLOCKSIZE) {
    const Block block = {tile + at + lane * kQuad, size - at - lane * kQuad,
                         tensor.aligned && size - at >= FB_STATE_BLOCKSIZE};
    if (tensor.quantized)
      update_block<V, true>(block, tensor, slots, maps, decades, sums);
    else
      update_block<V, false>(block, tensor, slots, maps, decades, sums);
  }
  if (!V::kMeasuring) return;
  sums = {lanes_sum(sums.x), lanes_sum(sums.y)};
  if (!lane) warp_sums[warp] = sums;
  __syncthreads();
  if (threadIdx.x) return;
  for (int w = 1; w < kUpdateWarps; w++) sums.x += warp_sums[w].x, sums.y += warp_sums[w].y;
  list.sums[blockIdx.x] = sums;
}

}  // namespace fb
