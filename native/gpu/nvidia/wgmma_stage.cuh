// One stage of the wgmma kernel's weight ring: 128 outputs by 256 steps of the sum, in the stored
// layout, and how a warp turns its 16 outputs into wgmma's register operand.
#pragma once

#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/pair_table.cuh"

namespace fb::wgmma_tiles {

constexpr int kUnits = kDepth / kUnit;
template <Geometry kGeometry>
constexpr int kCodeBytes = kOutputs * kUnits * kUnitBytes<kGeometry>;
constexpr int kScaleWords = 8;  // for each lane of the loading warp; a word is two 16-bit scales

// The box that TMA moves: rows of the weight, and bytes of each. A swizzled row has at most 128, so
// a stage of bytes for `linear` is two boxes.
template <bool kTransposed>
constexpr int kBoxRows = kTransposed ? kDepth : kOutputs;
template <Geometry kGeometry, bool kTransposed>
constexpr int kBoxBytes = kTransposed ? kCodeBytes<kGeometry> / kDepth : 128;
template <bool kTransposed>
constexpr int kBoxUnits = (kTransposed ? kOutputs : kDepth) / kUnit;

#if FB_HOPPER

// The output that accumulator row g + 8 half of a warp stands for.
template <Geometry kGeometry, bool kTransposed>
FB_DEVICE int output_of(int warp, int g, int half) {
  if (!kTransposed) return warp * 16 + half * 8 + g;
  return (kGeometry == kBlock8 ? warp * 16 + g * 2 : warp / 2 * 32 + g * 4 + warp % 2 * 2) + half;
}

// For kFlat4.
template <class T, bool kTransposed>
struct Decoder;

// `linear`. x arrives in its natural order, in which the four lanes of a row need every fourth
// byte. So they all read the same words, a broadcast, and each looks up its own byte.
template <class T>
struct Decoder<T, false> {
  // A scale word serves a pair of the box's rows in one unit. These give its rows and its place.
  static FB_DEVICE int scale_row(int pair, int half) { return pair / 8 * 16 + half * 8 + pair % 8; }
  static FB_DEVICE int scale_place(int pair, int unit) { return pair * kUnits + unit; }

  static FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, const uint32_t* scales,
                               const PairTable& table, int warp, int lane, int unit) {
    const int g = lane / 4;
    const uint32_t selector = PairTable::selector(lane % 4);
    const uint32_t both = scales[warp * kLanes + g * kUnits + unit];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t scale = __byte_perm(both, both, half ? kHighHalves : kLowHalves);
      const uint4* row = reinterpret_cast<const uint4*>(
          codes + output_of<kFlat4, false>(warp, g, half) * kBoxBytes<kFlat4, false>);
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

// `matmul`. A register needs one output of two adjacent weight rows. A transposing ldmatrix gives a
// lane two bytes of each such row; two warps share them, a byte each, and swap the decoded halves.
template <class T>
struct Decoder<T, true> {
  static FB_DEVICE int scale_row(int pair, int half) { return pair * 2 + half; }
  static FB_DEVICE int scale_place(int pair, int unit) {
    return pair / 16 * kLanes + unit * 16 + pair % 4 * 4 + pair / 4 % 4;
  }

  static FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, const uint32_t* scales,
                               const PairTable& table, int warp, int lane, int unit) {
    const uint32_t even = PairTable::selector(warp % 2), odd = even << 16;
#pragma unroll
    for (int piece = 0; piece < 2; piece++) {
      const int word = 2 * unit + piece;
      uint32_t loaded[4];
      load_matrices<true>(loaded,
                          shared_address(codes + (word * 32 + lane) * kBoxBytes<kFlat4, true> +
                                         (warp / 2 ^ lane / 2 % 4) * 16));
      const uint4 four =
          *reinterpret_cast<const uint4*>(scales + word * kLanes + warp / 4 * 16 + lane % 4 * 4);
      const uint32_t scale[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t a = table.pair(loaded[i], even), b = table.pair(loaded[i], odd);
#pragma unroll
        for (int half = 0; half < 2; half++)
          w[2 * piece + i / 2][i % 2 * 2 + half] =
              multiply_pairs<T>(__byte_perm(a, b, half ? kHighHalves : kLowHalves), scale[i]);
      }
    }
  }
};

#endif

}  // namespace fb::wgmma_tiles
