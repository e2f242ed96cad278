// The warps that feed the wgmma kernel: one copies x, and the rest copy codes and decode scales.
#pragma once

#include "gpu/nvidia/wgmma_flat.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// The scales of kRun adjacent blocks, the first a multiple of kRun, between their load and use.
template <bool kNested, int kRun>
struct ScaleRun {
  template <class E>
  struct alignas(kRun * sizeof(E)) Several {
    E each[kRun];
  };
  using Codes =
      std::conditional_t<kRun == 4, uint32_t, std::conditional_t<kRun == 2, uint16_t, uint8_t>>;
  Several<float> plain;
  uint32_t codes;
  float factor;

  FB_DEVICE void fetch(const Scales& scales, uint32_t block) {
    if constexpr (kNested) {
      codes = *reinterpret_cast<const Codes*>(scales.codes() + block);
      factor = scales.nested_scales[block / FB_NESTED_BLOCKSIZE];
    } else {
      plain = *reinterpret_cast<const Several<float>*>(scales.plain() + block);
    }
  }

  FB_DEVICE float decode(int i, const float* nested_table, float offset) const {
    return kNested ? fb_unnest(nested_table[codes >> 8 * i & 255], factor, offset) : plain.each[i];
  }
};

template <Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void load_inputs(Shared<kGeometry, kRows, kBox>& shared, const Arguments& a,
                           const Work& work) {
  constexpr int kRing = Shared<kGeometry, kRows, kBox>::kInputStages;
  for (int unit = 0; unit < work.units; unit++) {
    const int at = unit % kRing;
    const uint32_t full = shared_address(&shared.inputs_full[at]);
    barrier_wait(shared_address(&shared.inputs_empty[at]), unit / kRing % 2 ^ 1);
    barrier_expect(full, kRows * kLineBytes);
    const uint32_t to = shared_address(shared.rings.inputs[at]);
    const int row = int(work.slot.first), byte = (work.first_unit + unit) * kLineBytes;
    if (!may_pair(kRows) || !a.paired)
      copy_box(to, &a.inputs, row, byte, full);
    else if ((unit ^ blockIdx.x) % 2 == 0)
      copy_box(to, &a.inputs, row, byte, full, 0b11);
  }
}

// How a warp that has multiplied a unit of x frees its stage. In a pair, either block may refill
// it, so a lane tells each.
template <Geometry kGeometry, int kRows, Box kBox>
class InputRelease {
 public:
  using Memory = Shared<kGeometry, kRows, kBox>;

  FB_DEVICE InputRelease(Memory& shared, const Arguments& a)
      : first_(shared_address(shared.inputs_empty)) {
    if constexpr (may_pair(kRows)) {
      const uint32_t lane = lane_index();
      first_ = opaque(lane > a.paired ? 0 : a.paired ? in_block(first_, lane) : first_);
    }
  }

  FB_DEVICE void operator()(uint32_t unit) const {
    const uint32_t empty = first_ + unit % Memory::kInputStages * sizeof(uint64_t);
    if constexpr (may_pair(kRows)) {
      if (first_) barrier_arrive_in_cluster(empty);
    } else if (!lane_index()) {
      barrier_arrive(empty);
    }
  }

 private:
  uint32_t first_;  // barrier, or in a tile that may pair, 0 if the lane tells none
};

template <Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void copy_codes(Shared<kGeometry, kRows, kBox>& shared, const Arguments& a,
                          const Work& work, int loader, int stage) {
  constexpr int kWidth = kCopyBytes<kGeometry, kBox>, kCopy = kBoxRows<kBox> * kWidth;
  const int2 corner = work.corner<kBox>(stage);
  const uint32_t full = shared_address(&shared.weights_full[loader]);
  barrier_expect(full, kCodeBytes<kGeometry, kBox>);
#pragma unroll
  for (int box = 0; box < kCodeBytes<kGeometry, kBox> / kCopy; box++)
    copy_box(shared_address(shared.rings.codes[loader] + box * kCopy), &a.codes,
             work.slot.expert * int(a.p.n) + corner.x,
             corner.y / (kUnit / kUnitBytes<kGeometry>)+box * kWidth, full);
}

// Asked for together, the first stages would all arrive late.
FB_DEVICE void stagger(int loader) {
  constexpr int kNanoseconds = 300;
  if (loader) __nanosleep(loader * kNanoseconds);
}

// For the geometries whose scales the multiplying warps fetch.
template <Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void load_codes(Shared<kGeometry, kRows, kBox>& shared, const Arguments& a,
                          const Work& work, int loader) {
  constexpr int kStages = Shared<kGeometry, kRows, kBox>::kStages;
  if (loader >= kStages) return;
  stagger(loader);
#pragma unroll 1
  for (int stage = loader; stage < work.stages; stage += kStages) {
    __syncwarp();
    if (stage >= kStages) sync_threads(kFirstStageBarrier + loader, shared.kConsumers + kLanes);
    if (threadIdx.x % kLanes == 0) copy_codes(shared, a, work, loader, stage);
  }
}

// Scales that do not exist are zero, which silences whatever codes the box holds there.
template <class T, int kRows, Box kBox, bool kNested, int kRun>
FB_DEVICE void load_weights(Shared<kFlat4, kRows, kBox>& shared, const Arguments& a,
                            const Work& work, int loader) {
  constexpr int kStages = kMostStages, kScaleWords = LoadedScales<kBox>::kLaneWords;
  const int lane = threadIdx.x % kLanes, n = int(a.p.n), first_row = work.slot.expert * n;
  // A lane has one run of units, in every kPairJump-th pair of rows.
  constexpr int kRuns = kBoxUnits<kBox> / kRun, kPairJump = kLanes / kRuns;
  constexpr int kPairs = kScaleWords / kRun;
  const int first_pair = lane / kRuns, first_unit = lane % kRuns * kRun;
  // Clamped, not skipped, so that all the loads are in flight together.
  ScaleRun<kNested, kRun> stored[kPairs][2];
  auto fetch_scales = [&](int stage) {
    const int2 corner = work.corner<kBox>(stage);
    const uint32_t unit =
        uint32_t(first_row) * a.row_units + min(corner.y / kUnit + first_unit, a.row_units - kRun);
#pragma unroll
    for (int i = 0; i < 2 * kPairs; i++) {
      const uint32_t row =
          min(corner.x + scale_row<kBox>(first_pair + i / 2 * kPairJump, i % 2), n - 1);
      stored[i / 2][i % 2].fetch(a.scales,
                                 (unit + row * a.row_units) >> (kRun > 1 ? 0 : a.unit_shift));
    }
  };

  // Each loader has a copy of the nested table, and so need not wait for the others.
  float* nested_table = shared.rings.scales.nested_tables[loader];
  float offset = 0, levels[FB_TABLE_LEVELS / kLanes];
  if constexpr (kNested) {
    offset = *a.scales.nested_offset;
#pragma unroll
    for (int i = 0; i < FB_TABLE_LEVELS / kLanes; i++)
      levels[i] = a.scales.nested_table[i * kLanes + lane];
  }
  stagger(loader);
  if (loader < work.stages) {
    fetch_scales(loader);
    if (!lane) copy_codes(shared, a, work, loader, loader);
  }
  if constexpr (kNested) {
#pragma unroll
    for (int i = 0; i < FB_TABLE_LEVELS / kLanes; i++) nested_table[i * kLanes + lane] = levels[i];
    __syncwarp();
  }

#pragma unroll 1
  for (int stage = loader; stage < work.stages; stage += kStages) {
    const int2 corner = work.corner<kBox>(stage);
    const int rows = corner.y / kUnit + first_unit < a.row_units ? n - corner.x : 0;
    uint32_t words[kPairs][kRun];
#pragma unroll
    for (int i = 0; i < kScaleWords; i++) {
      const int pair = i / kRun, unit = i % kRun;
      float two[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float scale = stored[pair][half].decode(unit, nested_table, offset);
        two[half] = scale_row<kBox>(first_pair + pair * kPairJump, half) < rows ? scale : 0;
      }
      words[pair][unit] = pack_pair<T>(two[0], two[1]);
    }
    if (stage >= kStages) {
      __syncwarp();
      sync_threads(kFirstStageBarrier + loader, shared.kConsumers + kLanes);
      if (!lane) copy_codes(shared, a, work, loader, stage);
    }
#pragma unroll
    for (int i = 0; i < kScaleWords; i++)
      shared.rings.scales.words[loader][scale_place<kBox>(
          first_pair + i / kRun * kPairJump, first_unit + i % kRun)] = words[i / kRun][i % kRun];
    barrier_arrive(shared_address(&shared.weights_full[loader]));
    if (stage + kStages < work.stages) fetch_scales(stage + kStages);
  }
}

#endif

}  // namespace fb::wgmma_tiles
