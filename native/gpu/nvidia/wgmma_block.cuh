// What the warps of one block of the wgmma kernel share: memory, arguments and their piece of work.
#pragma once

#include "gpu/nvidia/wgmma_stage.cuh"
#include "gpu/tiling.cuh"

namespace fb::wgmma_tiles {

constexpr int kTeamWarps = kOutputs / 16;
constexpr int kMostStages = 3;
constexpr int kLineBytes = kUnit * 2;  // of x

// Narrow tiles wait on decoding rather than on wgmma, so two teams take alternate units of the sum.
template <int kRows>
constexpr int kTeams = kRows <= 64 ? 2 : 1;
template <int kRows>
constexpr int kConsumers = kTeams<kRows> * kTeamWarps * kLanes;
template <int kRows>
constexpr int kThreads = kConsumers<kRows> + kWarpgroupThreads;

// Deeper rings would take room from L1, which limits how many rows' scales can be on their way.
// A stage of `matmul` has twice the rows.
constexpr int input_stages(Geometry geometry, int rows, bool transposed) {
  if (rows <= 64) return rows < 64 ? 16 : geometry == kBlock8 ? 6 : 8;
  if (transposed) return rows == 256 ? 3 : 4;
  return rows > 128 ? 4 : geometry == kFlat4 ? 8 : geometry == kBlock4 ? 6 : 5;
}

// kFlat4's scales, which the loading warps decode.
struct LoadedScales {
  alignas(16) uint32_t words[kMostStages][kScaleWords * kLanes];
  float nested_tables[kMostStages][FB_TABLE_LEVELS];
};

// The others', of a stage or two.
template <int kStages>
struct SharedCells {
  uint4 cells[kStages * kOutputs * kUnits];
};

template <Geometry kGeometry, int kRows, bool kTransposed>
struct Shared {
  // Of weights, each with a loading warp of its own.
  static constexpr int kStages = kGeometry == kBlock8 && kRows == 256 ? 2 : kMostStages;
  static constexpr int kInputStages = input_stages(kGeometry, kRows, kTransposed);
  // Rows that a warp finishes at once.
  static constexpr int kTogether = kRows <= 32 ? 1 : kRows <= 64 ? 2 : 4;

  union {
    struct {
      uint8_t pairs[kGeometry == kBlock8 ? kSwizzleAlignment : PairTable::kBytes];
      uint8_t codes[kStages][kCodeBytes<kGeometry>];
      uint8_t inputs[kInputStages][kRows * kLineBytes];
      std::conditional_t<kGeometry == kFlat4, LoadedScales,
                         SharedCells<kTransposed ? 2 : kTeams<kRows>>>
          scales;
    } rings;
    float sums[kRows + kTogether][kOutputs + 4];  // padded against bank conflicts
  };
  uint64_t weights_full[kStages];
  uint64_t inputs_full[kInputStages], inputs_empty[kInputStages];
};

struct alignas(kMapAlignment) Arguments {
  CUtensorMap codes;
  CUtensorMap inputs;
  Product p;
  Scales scales;
  Tiling tiling;
  int first_tile;
  Levels levels;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
  bool whole_runs;  // each row of a box has its scales in one aligned run
  BlockFormat format;
  BlockParts parts;
};

#if FB_HOPPER

// Named barriers. Consumers free a stage of weights at one of its own, where its loader sleeps.
enum Barrier {
  kConsumersBarrier = 1,
  kFirstStageBarrier,
  kFirstTeamBarrier = kFirstStageBarrier + kMostStages
};

// One block's work. Stages count from the start of the sum.
struct Work {
  Slot slot;
  int output;
  int first_stage;
  int stages;
  int units;  // in whole turns of the teams. The sum may end before the last stage does

  // The weight's row (within the expert) and column at which a stage's box starts.
  template <bool kTransposed>
  FB_DEVICE int2 corner(int stage) const {
    const int depth = (first_stage + stage) * kDepth;
    return kTransposed ? int2{depth, output} : int2{output, depth};
  }
};

#endif

}  // namespace fb::wgmma_tiles
