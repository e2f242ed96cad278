// What the warps of one block of the wgmma kernel share: memory, arguments and their piece of work.
#pragma once

#include "common/layers.h"
#include "gpu/nvidia/planes.cuh"
#include "gpu/nvidia/wgmma_stage.cuh"
#include "gpu/tiling.cuh"

namespace fb::wgmma_tiles {

constexpr int kMostStages = 3;
constexpr int kLineBytes = kUnit * 2;                // of x
constexpr int kPlaneThreads = kMostStages * kLanes;  // which load codes in planes together

// Deeper rings would take room from L1, which limits how many rows' scales can be on their way.
constexpr int input_stages(Geometry geometry, int rows, Box box) {
  if (box == kWide) return rows < 64 ? 8 : rows == 64 ? 6 : 4;
  if (box == kLong) return 4;
  if (box == kTall) return rows == 64 ? 8 : rows == 256 && geometry == kBlock4 ? 3 : 4;
  if (rows <= 64) return rows < 64 ? 16 : geometry == kBlock8 ? 6 : 8;
  return rows > 128 ? 4 : geometry == kFlat4 ? 8 : geometry == kBlock4 ? 6 : 5;
}

// kFlat4's scales, which the loading warps decode. A word is two of 16 bits.
template <Box kBox>
struct LoadedScales {
  static constexpr int kLaneWords = kBoxRows<kBox> * kBoxUnits<kBox> / 2 / kLanes;
  alignas(16) uint32_t words[kMostStages][kLaneWords * kLanes];
  float nested_tables[kMostStages][FB_TABLE_LEVELS];
};

// The others', of one stage of `matmul`: a unit's first cell in each row, then its second, and so
// on. Units are padded against bank conflicts.
template <Box kBox>
struct ColumnCells {
  alignas(16) uint32_t of_unit[kBoxUnits<kBox>][kCells * kBoxRows<kBox> + kLanes / kBoxUnits<kBox>];
};

template <Geometry kGeometry, int kRows, Box kBox>
struct Shared {
  static constexpr int kTeams = teams(kRows, kBox);
  static constexpr int kConsumers = kTeams * kTeamWarps<kBox> * kLanes;
  static constexpr int kThreads = kConsumers + kWarpgroupThreads;
  // Of weights, each with a loading warp of its own.
  static constexpr int kStages = kGeometry == kBlock8 && kRows == 256 ? 2 : kMostStages;
  static constexpr int kInputStages = input_stages(kGeometry, kRows, kBox);
  // Of sums: a row of a sheet each.
  static constexpr int kLines = (box_outputs(kBox) + kSheet - 1) / kSheet * kRows;
  // Lines that a warp finishes at once.
  static constexpr int kTogether = kLines <= 32 ? 1 : kLines <= 64 ? 2 : 4;

  union {
    struct {
      uint8_t pairs[kGeometry == kBlock8 ? kSwizzleAlignment : PairTable::kBytes];
      uint8_t codes[kStages][kCodeBytes<kGeometry, kBox>];
      uint8_t inputs[kInputStages][kRows * kLineBytes];
      std::conditional_t<kGeometry == kFlat4, LoadedScales<kBox>,
                         std::conditional_t<is_transposed(kBox), ColumnCells<kBox>[2 * kTeams],
                                            WarpCells[kConsumers / kLanes]>>
          scales;
    } rings;
    float sums[kLines][kSheet + 4];  // padded against bank conflicts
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
  uint32_t cluster;  // adjacent splits that add their sums through shared memory
  uint32_t paired;   // 1 if the cluster is instead two adjacent tiles, which share each copy of x
  uint32_t grain, grains;  // split-K shares out so many runs of `grain` units
  Levels levels;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
  bool whole_runs;  // each row of a box has its scales in one aligned run
  BlockFormat format;
  BlockParts parts;
  Planes planes;            // in place of `codes`
  fb_thin_product adapter;  // of rank 0 if there is none
};

#if FB_HOPPER

// Named barriers. Consumers free a stage of weights at one of its own, where its loader sleeps.
enum Barrier {
  kConsumersBarrier = 1,
  kFirstStageBarrier,
  kFirstTeamBarrier = kFirstStageBarrier + kMostStages
};

// One block's work.
struct Work {
  Slot slot;
  int output;
  int first_unit;  // along K
  int stages;
  int units;  // K may end in the middle of the last stage

  // The weight's row (within the expert) and column at which a stage's box starts.
  template <Box kBox>
  FB_DEVICE int2 corner(int stage) const {
    const int depth = (first_unit + stage * stage_units(kBox)) * kUnit;
    return is_transposed(kBox) ? int2{depth, output} : int2{output, depth};
  }
};

// Where a warp is in that work.
struct Step {
  uint32_t stage;
  int buffer;     // of the ring of weights
  uint32_t turn;  // of the stage's four, whichever team takes them
};

#endif

}  // namespace fb::wgmma_tiles
