// A row of x in 16-bit fixed point, for the decoders' `dot`. Its high and low bytes are two columns
// of an integer mma, whose other operand is the decoder's bytes as they are. So no weight is
// converted or scaled: scales multiply sums. Rounding moves x by at most 2^-16 of the largest
// element near it, which is less than a 16-bit weight would be moved.
#pragma once

#include "gpu/nvidia/narrow.cuh"
#include "gpu/nvidia/ptx.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

// c (16 x 8) += a (16 x 32) @ b (32 x 8). The bytes of b are signed.
template <bool kSigned>
FB_DEVICE void mma_bytes(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FB_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                   \
      ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSigned)
    FB_MMA("s8");
  else
    FB_MMA("u8");
#undef FB_MMA
}

// A lane's eight adjacent elements. `lanes` of them share a scale, and `summed` a sum.
struct FixedPiece {
  uint32_t words[kPiece];  // each has the high byte above the low one
  float scale, sum;

  FB_DEVICE FixedPiece(const float (&values)[kPiece], int lanes, int summed) {
    constexpr float kLargest = 127 * 256, kRounder = 0x1.8p23f + 128;
    uint32_t largest = 16 << 23;  // keeps the scale normal
#pragma unroll
    for (const float value : values) largest = max(largest, magnitude_bits(value));
    scale = __uint_as_float(lanes_max(largest, lanes)) * (1 / kLargest);
    const float inverse = __fdividef(1, scale);
    sum = 0;
#pragma unroll
    for (int i = 0; i < kPiece; i++) {
      const float rounded = fmaf(values[i], inverse, kRounder);
      words[i] = __float_as_uint(rounded) ^ 128, sum += rounded - kRounder;
    }
    sum = lanes_sum(sum, summed) * scale;
  }

  // One byte of each of four elements.
  FB_DEVICE uint32_t bytes(bool is_low, int first, int apart) const {
    auto two = [&](int i) { return __byte_perm(words[i], words[i + apart], is_low ? 0x40 : 0x51); };
    return __byte_perm(two(first), two(first + 2 * apart), kLowHalves);
  }
};

// By a warp, for a step of planes or grids. Planes have even columns before odd ones.
template <bool kEvenFirst>
FB_DEVICE void store_units(const float (&values)[kPiece], int lane, FixedUnits& step) {
  const FixedPiece piece(values, kUnit / kPiece, 2);
#pragma unroll
  for (int low = 0; low < 2; low++)
    reinterpret_cast<uint2*>(step.bytes[lane / 8][low])[lane % 8] = {
        piece.bytes(low, 0, kEvenFirst ? 2 : 1),
        piece.bytes(low, kEvenFirst ? 1 : 4, kEvenFirst ? 2 : 1)};
  step.sums[lane / 8][lane / 2 % 4] = piece.sum, step.scales[lane / 8] = piece.scale;
}

// A lane's unit of x. Its bytes are columns 2t and 2t + 1 of the operand, and meet zeros in the
// other lanes' weights, so each lane gets the sums of its own two rows and unit.
class UnitOfX {
 public:
  FB_DEVICE void load(const FixedUnits& step, int lane) {
    if (lane / 8 == lane % 4)
#pragma unroll
      for (int cell = 0; cell < kUnitCells; cell++)
        bytes_[cell] = step.bytes[lane % 4][lane / 4 % 2][cell];
    load_vector(step.sums[lane % 4], sums_);
    scale = step.scales[lane % 4];
  }

  // Of kCount cells from `first` on: the sum of x, and its products, less `scale`, with each row's
  // bytes. Those are of the half of the unit that has the cells.
  template <int kCount>
  FB_DEVICE float sum(int first) const {
    return kCount == 1 ? sums_[first] : sums_[first] + sums_[first + 1];
  }

  template <int kCount>
  FB_DEVICE void multiply(const uint32_t (&w)[2][8], int first, float (&dots)[2]) const {
    int c[4] = {};
#pragma unroll
    for (int i = 2 * first; i < 2 * (first + kCount); i++) {
      const uint4& x = bytes_[i / 2];
      const int at = i % 4 * 2;
      mma_bytes<true>(c, {w[0][at], w[1][at], w[0][at + 1], w[1][at + 1]}, i % 2 ? x.z : x.x,
                      i % 2 ? x.w : x.y);
    }
    dots[0] = float(256 * c[0] + c[1]), dots[1] = float(256 * c[2] + c[3]);
  }

  float scale;

 private:
  uint4 bytes_[kUnitCells] = {};
  float sums_[kUnitCells];
};

// By a warp, for a step of trellis codes. A level is the sum of four bytes, so each of x's is
// there four times.
FB_DEVICE void store_tiles(const float (&values)[kPiece], int lane, FixedTiles& step) {
  const FixedPiece piece(values, kLanes, kLanes);
#pragma unroll
  for (int i = 0; i < kPiece; i++) {
    const int low = i / 4, t = i % 4, spread = low ? 0x0000 : 0x1111;
    reinterpret_cast<uint2*>(&step.tiles[lane / 2][4 * low + t])[lane % 2] = {
        __byte_perm(piece.words[2 * t], 0, spread), __byte_perm(piece.words[2 * t + 1], 0, spread)};
  }
  step.scale = piece.scale, step.sum = piece.sum;
}

#endif

}  // namespace fb::narrow
