// The product kernels as the kernel table sees them: their geometry and their launchers.
#pragma once

#include "fewbits_layers.h"
#include "gpu/device.cuh"

namespace fb {

// What a cost function leaves in the plan for its launcher.
enum Tuning { kTileRows, kTileOutputs, kSplits, kWarps, kUnsplitTiles, kCluster, kPaired };

using Launcher = fb_status(const fb_context*, const fb_plan*, const fb_operands*);

// The kernels that take any weight read it faster if this holds. Otherwise they have one tile size.
inline bool is_whole_words(const fb_plan* plan) {
  const fb_weight* w = plan->weight;
  return fb_is_flat_4bit(w) && w->parts[FB_CODES] % 4 == 0 && w->cols % 8 == 0 &&
         fb_plan_inputs(plan) % 8 == 0;
}

// Split-K's reduction: adds the partial sums in order, and the bias.
Launcher add_partials;

namespace fma_rows {
constexpr int kOutputs = 4;
Launcher run;  // tiles of 4 rows; for whole words also 1
}  // namespace fma_rows

namespace fma_tiles {
constexpr int kOutputs = 128;
constexpr int kDepth = 32;
Launcher run;  // tiles of 128 rows; for whole words also 32
}  // namespace fma_tiles

namespace mma_tiles {
constexpr int kOutputs = 128;
constexpr int kDepth = 64;
Launcher run;  // tiles of 64 rows; for whole words also 32 or 128
}  // namespace mma_tiles

// The fast kernels take weights whose rows are made of whole units.
constexpr int kUnit = 64;
constexpr int kUnitShift = 6;

// They are compiled for these, never for a format.
enum Geometry {
  kFlat4,   // nibbles with one float32 or table-nested scale for a unit or more, as NF4 has
  kBlock4,  // nibbles with any scale, and an offset, for 16 columns or more
  kBlock8,  // integer or E4M3 bytes, likewise
  kNoGeometry
};
Geometry geometry_of(const fb_weight* weight);

constexpr int unit_bytes(Geometry geometry) { return geometry == kBlock8 ? kUnit : kUnit / 2; }
template <Geometry kGeometry>
constexpr int kUnitBytes = unit_bytes(kGeometry);

// Of shared memory: pairs of levels, and kFlat4's nested table.
constexpr int table_bytes(Geometry geometry) {
  return 1024 * (geometry == kFlat4 ? 33 : geometry == kBlock4 ? 32 : 0);
}
template <Geometry kGeometry>
constexpr int kTablesBytes = table_bytes(kGeometry);

namespace mma_rows {
constexpr int kFewestWarps = 8;
constexpr int kMostWarps = 16;  // a multiple of the splits, each of which has part of K
constexpr int kDepth = 256;
constexpr int kOutputStep = 16;
// Pairs of rows of x for which a tile's sums have room: a power of two.
constexpr int row_pairs(int64_t m, int tile_rows) {
  return tile_rows > 8 || m > 4 ? tile_rows / 2 : int(m + 1) / 2;
}
// Tables, each warp's two buffers and scales, and each split's sums.
constexpr int shared_bytes(Geometry geometry, int warps, int splits, int outputs, int pairs) {
  const int codes = 2 * kOutputStep * kDepth / kUnit * unit_bytes(geometry);
  return table_bytes(geometry) + warps * (codes + (geometry == kFlat4 ? 512 : 1024)) +
         splits * outputs * pairs * 8;
}
Launcher run;  // tiles of 8 or 16 rows
// Whether one instance of the kernel serves the weight and its siblings.
bool joins(const fb_plan* plan);
// Whether the plan is this kernel's, and the programs are a gate that it can run.
bool takes_result(const fb_plan* plan, const fb_programs& programs, const void* x);
fb_status multiply_result(const fb_context* context, const fb_plan* plan,
                          const fb_programs& programs, bool keeps_x, const fb_operands* operands);
}  // namespace mma_rows

namespace mma_columns {
constexpr int kRows = 4;
constexpr int kOutputs = 512;
constexpr int kWarps = 16;
constexpr int kDepth = 8 * kWarps;
// The table, and two steps of codes.
constexpr int kSharedBytes = kTablesBytes<kBlock4> + kDepth * kOutputs;
Launcher run;
}  // namespace mma_columns

namespace fma_columns {
constexpr int kOutputs = 1024;
constexpr int kWarps = 8;
constexpr int kDepth = 8 * kWarps;
Launcher run;  // tiles of one row
}  // namespace fma_columns

namespace mma_ring {
constexpr int kOutputs = 128;
constexpr int kDepth = 128;
constexpr int kShallowRing = 2, kDeepRing = 4;
// Tables, and for each stage codes, scales and x.
constexpr int shared_bytes(Geometry geometry, int rows, int stages) {
  const int scales = geometry == kFlat4 ? 1024 : 4096;
  return table_bytes(geometry) +
         stages * (kOutputs * kDepth / kUnit * unit_bytes(geometry) + scales + rows * kDepth * 2);
}
Launcher run;  // tiles of 32 or 64 rows
}  // namespace mma_ring

namespace wgmma_tiles {
// A stage is a box of the weight, in one of these shapes.
enum Box {
  kLinear,  // 128 rows, which are outputs, by 256 columns
  kLong,    // 192 such rows: a third warpgroup shares x, and some sizes fill the SMs better
  kTall,    // for `matmul`: 256 rows by 128 columns, which are outputs
  kWide     // 128 rows by 256 such columns: a lane's scales serve twice the outputs
};
constexpr int kSheet = 128;  // outputs (N) for which a lane holds one set of accumulators
constexpr int kTurns = 4;    // in which a warp takes a stage
__host__ __device__ constexpr bool is_transposed(Box box) { return box == kTall || box == kWide; }
__host__ __device__ constexpr int box_outputs(Box box) {
  return box == kWide ? 2 * kSheet : box == kLong ? 3 * kSheet / 2 : kSheet;
}
// Sets of sums that a lane holds.
__host__ __device__ constexpr int sheets(Box box) { return box_outputs(box) / kSheet; }
// Units along K in a stage.
__host__ __device__ constexpr int stage_units(Box box) { return kTurns / sheets(box); }
// Small tiles wait on decoding rather than on wgmma, so two teams take alternate units along K.
__host__ __device__ constexpr int teams(int rows, Box box) {
  return rows * box_outputs(box) <= 64 * kSheet ? 2 : 1;
}
// Split-K shares out runs of this many units: whole stages, where that keeps scales aligned.
constexpr int grain(int64_t inputs, int rows, Box box) {
  if (box == kWide) return teams(rows, box);
  return box != kTall && inputs % (kTurns * kUnit) == 0 ? kTurns : kTurns / 2;
}
constexpr int kLargestCluster = 8;
// Two blocks that share each copy of x take far less from L2, which saves power at its limit.
__host__ __device__ constexpr bool may_pair(int rows) { return rows == 256; }
// Whether the kernel is compiled for a tile of so many rows (M). kFlat4's `linear` has 104 and 208
// too, which cut 512 and 1024 rows in five, where four tiles would leave a third of the SMs idle.
constexpr bool has_tile(Geometry geometry, int rows, Box box) {
  if (box == kLong) return rows == 128;
  if (box == kWide) return rows <= 128 && rows != 104;
  if (rows == 104 || rows == 208) return geometry == kFlat4 && box == kLinear;
  if (box == kTall && rows < (geometry == kFlat4 ? 64 : 128)) return false;
  return geometry == kFlat4 || rows != 192;
}
Launcher run, run_block4, run_block8;
// How many blocks can run at once in clusters of this size.
int resident_blocks(int32_t target, int cluster);
}  // namespace wgmma_tiles

}  // namespace fb
