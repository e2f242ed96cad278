// One stage of the wgmma kernel's weight ring: a box in the stored layout, and how a warp reads its
// part. In each of four turns, that is 16 rows by 64 columns for `linear`. For `matmul` it is 32 by
// 32 of a wide box, and 64 by 16 of a tall one.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/pair_table.cuh"

namespace fb::wgmma_tiles {

template <Box kBox>
constexpr int kTeamWarps = box_outputs(kBox) / sheets(kBox) / 16;
template <Box kBox>
constexpr int kBoxRows = is_transposed(kBox) ? stage_units(kBox) * kUnit : box_outputs(kBox);
template <Box kBox>
constexpr int kBoxUnits = is_transposed(kBox) ? box_outputs(kBox) / kUnit : kTurns;  // in a row
template <Geometry kGeometry, Box kBox>
constexpr int kCodeBytes = kBoxRows<kBox> * kBoxUnits<kBox> * kUnitBytes<kGeometry>;
// Of a row. TMA swizzles at most 128, so a stage of bytes may be two copies, one after the other.
template <Geometry kGeometry, Box kBox>
constexpr int kCopyBytes = kGeometry != kBlock8 && kBox == kTall ? 64 : 128;

#if FB_HOPPER

FB_DEVICE int lane_index() { return threadIdx.x % kLanes; }

template <Box kBox>
FB_DEVICE int warp_in_team() {
  return threadIdx.x / kLanes % kTeamWarps<kBox>;
}

FB_DEVICE uint4& shared_vector(uint32_t address) {
  return *static_cast<uint4*>(__cvta_shared_to_generic(address));
}

FB_DEVICE uint32_t& shared_word(uint32_t address) {
  return *static_cast<uint32_t*>(__cvta_shared_to_generic(address));
}

// A lane's codes of one turn at `linear`. x arrives in its natural order, in which the four lanes
// of a row need interleaved bytes. So they all read the same words, and each picks its own.
template <Geometry kGeometry, Box kBox>
class RowCodes {
 public:
  // The second team's turns are each one later than those that it asks for.
  FB_DEVICE explicit RowCodes(int team)
      : first_((warp_in_team<kBox>() * 16 + lane_index() / 4) * kWidth +
               (lane_index() / 4 ^ team * kPieces) * 16),
        selector_(kGeometry == kBlock8 ? ByteLevels::selector(lane_index() % 4 * 2)
                                       : PairTable::selector(lane_index() % 4)) {}

  FB_DEVICE void pin_addresses() { pin(first_), pin(selector_); }

  FB_DEVICE void read(const uint8_t* box, uint32_t unit) {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int i = 0; i < kPieces; i++) {
        const uint32_t index = kPieces * unit + i;
        const uint8_t* rows = box + (index / 8 * kBoxRows<kBox> + half * 8) * kWidth;
        pieces_[half][i] = *reinterpret_cast<const uint4*>(rows + (first_ ^ index % 8 * 16));
      }
  }

  // Of the lane's first or second row: its first or second pair in a cell.
  template <class T>
  FB_DEVICE uint32_t levels(const PairTable& table, const ByteLevels& bytes, int half, int cell,
                            int second) const {
    const uint4& p = pieces_[half][cell * kPieces / kCells];
    if constexpr (kGeometry == kBlock8)
      return bytes.pair<T>(second ? p.z : p.x, second ? p.w : p.y, selector_);
    else
      return table.pair(cell % 2 ? (second ? p.w : p.z) : (second ? p.y : p.x), selector_);
  }

 private:
  static constexpr int kWidth = kCopyBytes<kGeometry, kBox>, kPieces = kUnitBytes<kGeometry> / 16;

  uint32_t first_;  // where the swizzle puts the first 16 bytes of the lane's first row
  uint32_t selector_;
  uint4 pieces_[2][kPieces];
};

// A lane's codes of one turn at `matmul`. Each half has two outputs of 32 rows, and is a sheet of a
// wide box. In a tall one, two warps read the same nibbles and take a byte each.
template <Geometry kGeometry, Box kBox>
class ColumnCodes {
 public:
  static FB_DEVICE uint32_t first_row(uint32_t turn, int half) {
    return (kBox == kWide ? turn : 2 * turn + half) * kLanes;
  }

  static FB_DEVICE uint32_t first_output() {
    const int warp = warp_in_team<kBox>(), g = lane_index() / 4;
    return kBox == kWide          ? warp * 32 + g * 4
           : kGeometry == kBlock8 ? warp * 16 + g * 2
                                  : warp / 2 * 32 + g * 4 + warp % 2 * 2;
  }

  // The second team's turns are each one unit along K later than those that it asks for.
  FB_DEVICE explicit ColumnCodes(int team)
      : byte_(kBox == kWide ? 0 : shuffle(first_output() / 2 % 2, 0)) {
    const uint32_t lane = lane_index(), output = first_output();
    if constexpr (kReadsWords) {
      const uint32_t row = lane % 4 * 2;
      first_ = (output / kSheet * kBoxRows<kBox> + row) * kWidth + (output % kSheet ^ row * 16);
    } else {
      const uint32_t piece = output / (kGeometry == kBlock8 ? 16 : 32);
      first_ = lane * kWidth + (piece ^ (kWidth == 64 ? lane / 2 % 4 : lane % 8)) * 16;
    }
    first_ += team * kUnit * kWidth;
  }

  FB_DEVICE void pin_addresses() { pin(first_); }

  // A transposing ldmatrix: word i has two bytes of each of the rows 8i + 2t and 8i + 2t + 1.
  FB_DEVICE void read(const uint8_t* box, uint32_t turn) {
#pragma unroll
    for (int half = 0; half < kReads; half++) {
      const uint32_t rows = shared_address(box) + first_row(turn, half) * kWidth;
      if constexpr (kReadsWords) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          words_[half][i] = shared_word(rows + (8 * i + half) * kWidth + (first_ ^ half * 16));
      } else {
        load_matrices<true>(words_[half], rows + first_);
      }
    }
  }

  // Of nibbles: the half's two outputs in word i's first or second row.
  FB_DEVICE uint32_t row_levels(const PairTable& table, int half, int i, int second) const {
    const int byte = kBox == kWide ? half : byte_;
    return table.pair(words_[half % kReads][i], PairTable::selector(byte + 2 * second));
  }

  // Of bytes: the half's first or second output in word i's two rows.
  template <class T>
  FB_DEVICE uint32_t column_levels(const ByteLevels& bytes, int half, int i, int second) const {
    if constexpr (kReadsWords)
      return bytes.pair<T>(words_[0][i], words_[1][i], bytes.selector(2 * half + second, 4));
    else
      return bytes.pair<T>(words_[half][i], 0, bytes.selector(second, 2));
  }

 private:
  // The two sheets of bytes would lie in different cells if ldmatrix read them.
  static constexpr bool kReadsWords = kGeometry == kBlock8 && kBox == kWide;
  static constexpr int kReads = kBox == kTall || kReadsWords ? 2 : 1;
  static constexpr int kWidth = kCopyBytes<kGeometry, kBox>;

  int byte_;
  uint32_t first_;
  uint32_t words_[kReads][4];
};

template <Geometry kGeometry, Box kBox>
using TurnCodes = std::conditional_t<is_transposed(kBox), ColumnCodes<kGeometry, kBox>,
                                     RowCodes<kGeometry, kBox>>;

#endif

}  // namespace fb::wgmma_tiles
