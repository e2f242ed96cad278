// The product kernels as the kernel table sees them: their geometry and their launchers.
#pragma once

#include "gpu/device.cuh"

namespace fb {

// What a cost function leaves in the plan for its launcher.
enum Tuning { kTileRows, kTileOutputs, kSplits, kWarps, kUnsplitTiles };

using Launcher = fb_status(const fb_context*, const fb_plan*, const fb_operands*);

// The kernels that take any weight read it faster if this holds. Otherwise they have one tile size.
inline bool is_whole_words(const fb_plan* plan) {
  const fb_weight* w = plan->weight;
  return fb_is_flat_4bit(w) && w->parts[FB_CODES] % 4 == 0 && w->cols % 8 == 0 &&
         fb_plan_inputs(plan) % 8 == 0;
}

// Adds the splits' partial sums in order, and the bias.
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

// The three fast kernels take 4-bit weights whose rows and blocks are made of whole units.
constexpr int kUnit = 64;
constexpr int kUnitShift = 6;

namespace mma_rows {
constexpr int kFewestWarps = 8;
constexpr int kMostWarps = 16;  // a multiple of the splits, each of which has part of the sum
constexpr int kDepth = 256;
constexpr int kOutputStep = 16;
// Pairs of rows of x for which a tile's sums have room: a power of two.
constexpr int row_pairs(int64_t m, int tile_rows) {
  return tile_rows > 8 || m > 4 ? tile_rows / 2 : int(m + 1) / 2;
}
// Tables, two buffers a warp, and each split's sums.
constexpr int shared_bytes(int warps, int splits, int outputs, int pairs) {
  return 33 * 1024 + warps * 4608 + splits * outputs * pairs * 8;
}
Launcher run;  // tiles of 8 or 16 rows
// Whether one instance of the kernel serves the weight and its siblings.
bool joins(const fb_plan* plan);
}  // namespace mma_rows

namespace mma_ring {
constexpr int kOutputs = 128;
constexpr int kDepth = 128;
constexpr int kShallowRing = 2, kDeepRing = 4;
// Tables, and for each stage codes, scales and x.
constexpr int shared_bytes(int rows, int stages) {
  return 33 * 1024 + stages * (9 * 1024 + rows * kDepth * 2);
}
Launcher run;  // tiles of 32 or 64 rows
}  // namespace mma_ring

namespace wgmma_tiles {
constexpr int kOutputs = 128;
constexpr int kDepth = 256;
constexpr int kMostSplits = 8;
Launcher run;  // tiles of 16, 32, 64, 128, 192 or 256 rows
// How many blocks can run at once in clusters of this size.
int resident_blocks(int32_t target, int splits);
}  // namespace wgmma_tiles

}  // namespace fb
