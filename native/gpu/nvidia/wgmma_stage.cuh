// One stage of the wgmma kernel's weight ring: a box in the stored layout, and how a warp turns its
// part into wgmma's register operand. In each of four turns, a warp decodes 16 rows by 64 columns
// for `linear`. For `matmul` it is 32 by 32 of a wide box, and 64 by 16 of a tall one.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/pair_table.cuh"

namespace fb::wgmma_tiles {

constexpr int kTeamWarps = kSheet / 16;
constexpr int kTurns = 4;
template <Box kBox>
constexpr int kBoxRows = kBox == kTall ? 2 * kSheet : kSheet;
template <Box kBox>
constexpr int kBoxUnits = kStageWeights / kBoxRows<kBox> / kUnit;  // in a row
template <Box kBox>
constexpr int kStageUnits = kTurns / sheets(kBox);  // of the sum
template <Geometry kGeometry>
constexpr int kCodeBytes = kStageWeights / kUnit * kUnitBytes<kGeometry>;
// Of a row. TMA swizzles at most 128, so a stage of bytes may be two copies, one after the other.
template <Geometry kGeometry, Box kBox>
constexpr int kCopyBytes = kGeometry != kBlock8 && kBox == kTall ? 64 : 128;
constexpr int kScaleWords = 8;  // for each lane of the loading warp; a word is two 16-bit scales

#if FB_HOPPER

// One half of a warp's turn at `matmul`: two outputs for each lane, of 32 rows. They are a sheet of
// a wide box. In a tall one, two warps read the same nibbles and take a byte each.
template <Geometry kGeometry, Box kBox>
struct HalfTurn {
  int row;     // the first
  int output;  // lane 4g + t's first

  FB_DEVICE HalfTurn(int turn, int half) : row((kBox == kWide ? turn : 2 * turn + half) * kLanes) {
    const int warp = threadIdx.x / kLanes % kTeamWarps, g = threadIdx.x % kLanes / 4;
    output = kBox == kWide          ? warp * 32 + g * 4 + half * 2
             : kGeometry == kBlock8 ? warp * 16 + g * 2
                                    : warp / 2 * 32 + g * 4 + warp % 2 * 2;
  }

  // A transposing ldmatrix. Word i has two bytes of each of the rows 8i + 2t and 8i + 2t + 1.
  FB_DEVICE void load(uint32_t (&words)[4], const uint8_t* codes) const {
    constexpr int kWidth = kCopyBytes<kGeometry, kBox>;
    const int lane = threadIdx.x % kLanes, piece = output / (kGeometry == kBlock8 ? 16 : 32);
    const int swizzle = kWidth == 64 ? lane / 2 % 4 : lane % 8;
    load_matrices<true>(words,
                        shared_address(codes + (row + lane) * kWidth + (piece ^ swizzle) * 16));
  }

  // For PairTable, of a word's first or second row.
  FB_DEVICE uint32_t selector(int second) const {
    return PairTable::selector(output / 2 % 2 + 2 * second);
  }
};

// For kFlat4's `matmul`. A register needs one output of two adjacent rows, so two look-ups swap
// halves.
template <class T, Box kBox>
struct Decoder {
  // A scale word serves a pair of the box's rows in one unit. These give its rows and its place.
  static FB_DEVICE int scale_row(int pair, int half) { return pair * 2 + half; }
  static FB_DEVICE int scale_place(int pair, int unit) {
    return unit * kBoxRows<kBox> / 2 + pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
  }

  static FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, const uint32_t* scales,
                               const PairTable& table, int, int lane, int turn) {
    uint32_t words[4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const HalfTurn<kFlat4, kBox> at(turn, half), first(turn, kBox == kWide ? 0 : half);
      if (kBox == kTall || !half) at.load(words, codes);
      const uint4 four = *reinterpret_cast<const uint4*>(
          scales + (first.output / kUnit * kBoxRows<kBox> + first.row) / 2 + lane % 4 * 4);
      const uint32_t scale[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t a = table.pair(words[i], at.selector(0)),
                       b = table.pair(words[i], at.selector(1));
#pragma unroll
        for (int odd = 0; odd < 2; odd++)
          w[2 * half + i / 2][i % 2 * 2 + odd] =
              multiply_pairs<T>(__byte_perm(a, b, odd ? kHighHalves : kLowHalves), scale[i]);
      }
    }
  }
};

// For its `linear`. x arrives in its natural order, in which the four lanes of a row need every
// fourth byte. So they all read the same words, a broadcast, and each looks up its own byte.
template <class T>
struct Decoder<T, kLinear> {
  static FB_DEVICE int scale_row(int pair, int half) { return pair / 8 * 16 + half * 8 + pair % 8; }
  static FB_DEVICE int scale_place(int pair, int unit) { return pair * kTurns + unit; }

  static FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, const uint32_t* scales,
                               const PairTable& table, int warp, int lane, int unit) {
    const int g = lane / 4;
    const uint32_t selector = PairTable::selector(lane % 4);
    const uint32_t both = scales[warp * kLanes + g * kTurns + unit];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t scale = __byte_perm(both, both, half ? kHighHalves : kLowHalves);
      const uint4* row = reinterpret_cast<const uint4*>(codes + (warp * 16 + half * 8 + g) *
                                                                    kCopyBytes<kFlat4, kLinear>);
#pragma unroll
      for (int piece = 0; piece < 2; piece++) {
        const uint4 loaded = row[(2 * unit + piece) ^ g];
        const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
          w[2 * piece + i / 2][i % 2 * 2 + half] =
              multiply_pairs<T>(table.pair(words[i], selector), scale);
      }
    }
  }
};

#endif

}  // namespace fb::wgmma_tiles
