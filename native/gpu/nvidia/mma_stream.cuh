// How a warp of the few-row kernel brings codes and scales from the stored layout to shared memory.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/pair_table.cuh"
#include "gpu/product.cuh"

namespace fb::mma_rows {

constexpr int kUnits = kDepth / kUnit;

// One step of a warp. Lane 4g + t has outputs 2g and 2g + 1, and brings their scales for unit t.
template <Geometry kGeometry>
struct Buffer {
  uint8_t codes[kOutputStep][kUnits * kUnitBytes<kGeometry>];  // swizzled by half the row
};

template <>
struct Buffer<kFlat4> {
  uint8_t codes[kOutputStep][kUnits * kUnitBytes<kFlat4>];
  float scales[2][kLanes];
};

struct Arguments {
  const uint4* codes;
  Levels levels;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
  uint32_t last_piece;  // of the codes
  uint32_t last_unit;
  uint32_t slots;    // with groups, the most there can be
  int tile_outputs;  // likewise
  int splits;        // warps along the sum
  int team_factor;   // divides by `splits`, in 256ths
  int row_jump;      // 16 times the warps along the outputs
  int pair_shift;    // log2 of the pairs of rows, of each 8, for which partial sums have room
  Scales scales;
  BlockParts parts;
  Product p;
  uint32_t zero;  // which the compiler cannot know
};

#if __CUDA_ARCH__ >= 800

// A warp's place in its tile: 16 rows from `row`, 4 units from `unit`.
struct Cursor {
  int row, unit;
};

// A warp's way through a tile's weights: down the rows, then on along the sum. Rather than test
// for what lies past an end, it reads other weights, which meet zeros in x or are never stored.
template <Geometry kGeometry, bool kNested>
struct Stream {
  static constexpr int kUnitPieces = kUnitBytes<kGeometry> / 16,
                       kRowBytes = kUnits * kUnitBytes<kGeometry>;

  const Arguments& a;
  uint32_t first_unit;
  int first_row, rows, units;
  int expert, output;
  StoredScale<true> nested[2] = {};
  FactorLoader<kGeometry, 2> factors = {};

  FB_DEVICE Cursor after(Cursor at) const {
    const int row = at.row + a.row_jump;
    return row < rows ? Cursor{row, at.unit} : Cursor{first_row, at.unit + a.splits * kUnits};
  }

  // It keeps to the row, since another's scale might not be finite.
  FB_DEVICE uint32_t block(Cursor at, int lane, int half) const {
    const uint32_t unit = first_unit + (at.row + lane / 4 * 2 + half) * a.row_units +
                          min(at.unit + lane % 4, a.row_units - 1);
    return min(unit, a.last_unit) >> a.unit_shift;
  }

  // Plain scales come this way too, so that nothing waits for them before the next copy starts.
  FB_DEVICE void copy(Cursor at, int lane, uint32_t buffer) const {
    if (at.unit < units) {
      constexpr int kPieces = kUnits * kUnitPieces;
      constexpr bool kBytes = kGeometry == kBlock8;  // which are read in pieces of 32, not 16
      const int row = lane / kPieces, piece = lane % kPieces;
      const uint32_t from =
          (first_unit + (at.row + row) * a.row_units + at.unit) * kUnitPieces + piece;
      const uint32_t to = buffer + row * kRowBytes + (piece ^ row / 2) * 16;
#pragma unroll
      for (int i = 0; i < kOutputStep; i += kLanes / kPieces)
        copy_async<16>((to ^ (kBytes ? i % 8 : i / 2) * 16) + i * kRowBytes,
                       a.codes + min(from + kUnitPieces * i * a.row_units, a.last_piece));
      if constexpr (kGeometry == kFlat4 && !kNested)
#pragma unroll
        for (int half = 0; half < 2; half++)
          copy_async<4>(buffer + (half * kLanes + lane) * 4 + offsetof(Buffer<kFlat4>, scales),
                        a.scales.plain() + block(at, lane, half));
    }
    commit_copies();
  }

  FB_DEVICE void fetch_nested(Cursor at, int lane) {
    if (at.unit >= units) return;
    nested[0].fetch(a.scales, block(at, lane, 0)), nested[1].fetch(a.scales, block(at, lane, 1));
  }

  FB_DEVICE void decode_nested(int lane, Buffer<kFlat4>& buffer, const float* table,
                               float offset) const {
    const float scales[] = {nested[0].decode(table, offset), nested[1].decode(table, offset)};
    buffer.scales[0][lane] = scales[0], buffer.scales[1][lane] = scales[1];
  }

  FB_DEVICE auto places(const BlockFormat& format, Cursor at, int lane) const {
    return [this, &format, at, lane](int half) {
      return UnitPlace(format, a.parts, expert, output + at.row + lane / 4 * 2 + half,
                       at.unit + lane % 4);
    };
  }

  FB_DEVICE void start_factors(const BlockFormat& format, Cursor at, int lane) {
    if (at.unit < units) factors.start(format, a.parts, places(format, at, lane));
  }

  template <class T>
  FB_DEVICE void advance_factors(const BlockFormat& format, Cursor next, int lane, LaneCells to) {
    uint32_t cells[2][kCells];
    factors.template advance<T>(format, a.parts, places(format, next, lane), cells);
    to.store(lane % 4, 0, cells), to.store(lane % 4, 1, cells);
  }

  // They are few, and a warp waits for them before it asks for more codes.
  FB_DEVICE void prefetch_nested_scales(int warp, int lane) const {
    if (!warp) prefetch_nesting(a.scales, lane);
    constexpr int kSectorBytes = 32;
    const uint32_t first = first_unit >> a.unit_shift,
                   last = (first_unit + rows * a.row_units - 1) >> a.unit_shift;
    const uint32_t block = first + threadIdx.x * kSectorBytes;
    if (block <= last) {
      prefetch_l2(a.scales.codes() + block);
      prefetch_l2(a.scales.nested_scales + block / FB_NESTED_BLOCKSIZE);
    }
  }

  // Asks L2 for the block's first step, so memory is busy while the kernel ahead finishes.
  FB_DEVICE void prefetch(int warp, int lane) const {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
    const int bytes = min(a.row_units, a.splits * kUnits) * kUnitBytes<kGeometry>;
    if (!lane)
#pragma unroll 1
      for (int row = warp; row < min(rows, a.row_jump); row += blockDim.x / kLanes)
        prefetch_l2(a.codes + (first_unit + row * a.row_units) * kUnitPieces, bytes);
    constexpr int kSectorScales = 8;
    if constexpr (kGeometry == kFlat4 && !kNested)
#pragma unroll 1
      for (int unit = threadIdx.x * kSectorScales; unit < min(rows, a.row_jump) * a.row_units;
           unit += blockDim.x * kSectorScales)
        prefetch_l2(a.scales.plain() + ((first_unit + unit) >> a.unit_shift));
#endif
  }
};

#endif

}  // namespace fb::mma_rows
