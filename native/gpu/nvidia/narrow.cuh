// `linear` on tensor cores for narrow and trellis codes: what the host tells its kernels.
// narrow_row.cu, narrow_mma.cu and narrow_wgmma.cu have those, and narrow_decoders.cuh their seam.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/nvidia/planes.cuh"
#include "gpu/product.cuh"

namespace fb::narrow {

constexpr int kBand = 16;   // outputs of a warp
constexpr int kStep = 256;  // columns that it takes at once: a unit for each of a row's four lanes
constexpr int kStepUnits = kStep / kUnit;
constexpr int kUnitCells = kUnit / 16;
constexpr int kMostMembers = 1 + FB_MOST_SIBLINGS;
constexpr int kMmaRows = 32;                // tiles have 1 row, or this many, or for wgmma more
constexpr int kUnitPitch = 2 * kUnit + 16;  // of mma's x, padded against bank conflicts
constexpr int kBarrierBytes = 128;          // which end wgmma's shared memory
// A plan's slots for the splits of K among a block's warps, and the steps of x that it holds.
constexpr Tuning kWarpSplits = kCluster, kPanelSteps = kUnsplitTiles;

__host__ __device__ constexpr int most_warps(int tile_rows) { return tile_rows > 64 ? 8 : 16; }

enum Family { kPlaneCodes, kGridCodes, kTrellisCodes };

inline Family family_of(const fb_weight* w) {
  return fb_is_trellis(w) ? kTrellisCodes : fb_is_grid(w) ? kGridCodes : kPlaneCodes;
}

// A byte in the low bits of a 16-bit float is a subnormal number. One multiply-add by the largest
// power of two makes it (byte - center) / byte_unit, exactly.
__host__ __device__ constexpr float byte_unit(bool is_half) { return is_half ? 512 : 64; }

// GGUF's k-quants have code of their own. The rest have one float scale for 32 columns or more.
enum PlaneKind { kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kPlain };

struct PlaneCodes {
  Planes planes;
  uintptr_t scales, offsets, nested_scales, nested_mins;
  PlaneKind kind;
  uint32_t row_units;
  float center;
  // Of kPlain, whose numbers are indexed by block, or by unit if that has two blocks.
  uint32_t row_indices;
  int unit_shift;                                    // from a unit of a row to its index
  int scale_shift, offset_shift;                     // from an index to its first byte
  uint32_t scale_selectors[2], offset_selectors[2];  // move each half's number to the top of a word
  bool is_half, has_mins;
};

// A block of a grid's codes, and its copy in shared memory.
struct GridBlock {
  uint32_t words;
  int pieces, pitch;  // which hold it wherever it starts

  __host__ __device__ constexpr explicit GridBlock(int bytes)
      : words(bytes / 4),
        pieces((bytes + (16 - (bytes & -bytes & 15)) % 16 + 15) / 16),
        pitch((pieces | 1) * 16) {}
};

struct GridCodes {
  const uint4* pieces;
  const uint16_t* scales;
  fb_number type;
  GridBlock block{0};
  uint32_t row_blocks, last_piece;
  uint32_t table_pitch;
  uint2 levels;       // eight times each rank's, plus `center`
  uint32_t lowering;  // in IQ1, what a flag takes off each of four
  float center, gain;
};

struct TrellisCodes {
  static constexpr int kShortPitch = 128, kLongPitch = 256;  // of a tile in shared memory

  const uint4* pieces;
  fb_number codebook;
  uint32_t tile_pieces, row_tiles, expert_tiles, last_piece;
  bool is_short;  // mul1, and a lane's eight states lie within two words
  // For the kernel for one row.
  const uint4* input_scales;
  int64_t expert_scales;  // in those pieces
  fb_number scale_type;
  int width;  // of a block
};

// A step of one row in fixed point, as narrow_fixed.cuh writes it.
struct FixedUnits {
  uint4 bytes[kStepUnits][2][kUnitCells];  // the high ones, then the low
  float sums[kStepUnits][kUnitCells], scales[kStepUnits];
};

struct FixedTiles {
  uint4 tiles[kStep / FB_TILE][9];  // each lane t's high bytes, their low ones, and padding
  float scale, sum;
};

// One of the weights that share a launch: a sibling, or a section of a trellis.
template <class Codes>
struct Member {
  Codes codes;
  Product p;
};

// A block has `bands` of outputs, which `teams` of warps take in turn. Each has `splits` along K.
struct Shape {
  int bands, teams, splits;
  int panel;  // steps of x in shared memory
  int step_bytes;
  int pairs;  // of rows, for which sums have room
  // Shared memory has x, any table, each warp's two buffers of codes, and mma's partial sums.
  int table_at, codes_at, code_bytes, sums_at, shared_bytes;
};

template <class Codes>
struct Arguments {
  Member<Codes> each[kMostMembers];
  uint32_t first_tile[kMostMembers];
  Shape shape;
  int split_factor;  // divides by `splits`, in 256ths
  int steps;         // along K
  int block_steps;   // of those, if blocks split K too
};

// Of one weight, for `linear`. The kernel for one row takes fewer trellises.
bool takes(const fb_weight* weight);
bool takes_by_row(const fb_weight* weight);
// Whether one launch serves a weight and its siblings, which may differ in width, type or rate.
bool joins(const fb_plan* plan);
Launcher run;

// These describe a weight that it takes.
PlaneCodes plane_codes(const fb_plan* plan);
GridCodes grid_codes(const fb_plan* plan);
TrellisCodes trellis_codes(const fb_weight& weight, int section);
// Of shared memory: one step of a band, and a grid's table.
int code_bytes(const fb_plan* plan);
int table_bytes(const fb_plan* plan, int tile_rows);

// What a plan needs in tiles of so many rows, for all its members together.
class Needs {
 public:
  Needs(const fb_plan* plan, int tile_rows);
  int64_t tiles(int bands) const;
  Shape shape(int bands, int teams, int splits, int panel) const;
  int64_t workspace_bytes(int splits) const;

 private:
  const fb_plan* plan_;
  int tile_rows_, code_bytes_ = 0, table_bytes_ = 0, count_ = 0;
  int64_t outputs_[kMostMembers];
};

// These are compiled for each kind of codes.
template <class Codes>
fb_status start_row(const fb_context* context, dim3 grid, fb_dtype dtype,
                    const Arguments<Codes>& a);
template <class Codes>
fb_status start_mma(const fb_context* context, dim3 grid, fb_dtype dtype,
                    const Arguments<Codes>& a);
template <class Codes>
fb_status start_wgmma(const fb_context* context, dim3 grid, fb_dtype dtype, int tile_rows,
                      const Arguments<Codes>& a);

// For wgmma: x with each step's pairs of columns in the order of the lanes that decode them.
fb_status interleave(const fb_context* context, const Product& p, void* out);

// The transforms of one section of a trellis. Between them x is float16, padded to whole steps,
// and each row is divided by a power of two so as to fit.
struct Rotation {
  uintptr_t input_scales, scales;
  fb_number scale_type;
  int sections;       // from one expert's scales to the next one's
  int width, height;  // of a block
  int count, padded;  // of the outputs
  float gain;
  uint32_t* x;
  float* divisors;    // null after the kernel for one row, which rotates x itself
  const float* sums;  // (splits, m, padded)
  Product p;          // the whole weight's
  int64_t first_output;
};

struct Rotations {
  Rotation each[kMostMembers];
};

fb_status rotate_inputs(const fb_context* context, const Rotations& all, int count, bool for_mma);
fb_status rotate_outputs(const fb_context* context, const Rotations& all, int count, int splits);

}  // namespace fb::narrow
