// The decoder of codes in planes, and of Q4_K's nibbles, which are one plane of 4. A lane
// loads its own unit of each part straight into registers.
//
// Each plane's fields go to fixed bits of a byte: 0 to 3, 4 and 5, and 6, or 4 if that is free. The
// even columns of eight share a word, as do the odd ones, so one prmt makes a pair.
#pragma once

#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/narrow_decoders.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

// A unit of one row, by its index in the weight, and as its row's and its own within that.
struct UnitAt {
  uint32_t index, row, within;
};

// These bring 256 bytes to L2, since a step takes only a few of a row's from the smaller parts.
FB_DEVICE void load(uint32_t& to, const uint8_t* from) {
  asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(to) : "l"(from));
}

FB_DEVICE void load(uint32_t& to, const uint16_t* from) {
  asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(to) : "l"(from));
}

FB_DEVICE void load(uint32_t& to, const uint32_t* from) {
  asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(to) : "l"(from));
}

template <class Plane>
FB_DEVICE void load(Plane& to, const Plane* from) {
  uint32_t* w = to.words;
  if constexpr (sizeof(Plane) == 8)
    asm volatile("ld.global.L2::256B.v2.u32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
#pragma unroll
  for (int i = 0; i < int(sizeof(Plane) / 16); i++, w += 4)
    asm volatile("ld.global.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(reinterpret_cast<const uint4*>(from) + i));
}

// Reads element `index` of a part, for a decoder's `fetch`, or else prefetches it.
template <bool kLoads>
struct Reading {
  template <class E, class To>
  FB_DEVICE void at(To& to, uintptr_t part, uint32_t index) const {
    const E* from = reinterpret_cast<const E*>(part) + index;
    if constexpr (kLoads)
      load(to, from);
    else
      prefetch_l2(from);
  }
};

// A k-quant's scales for a unit. `at` gives the scale and the offset of a cell of 16 columns.
template <PlaneKind kKind>
struct NestedScales {
  static constexpr bool kHasMins = kKind != kQ3K && kKind != kQ6K;
  static constexpr int kBlockCells = kKind == kQ4K || kKind == kQ5K ? 2 : 1;
  uint32_t scales, mins, nested, nested_min;

  template <class Read>
  FB_DEVICE void fetch(const PlaneCodes& c, UnitAt unit, Read read) {
    using Stored = std::conditional_t<kHasMins, uint16_t, uint32_t>;
    read.template at<Stored>(scales, c.scales, unit.index);
    read.template at<uint16_t>(nested, c.nested_scales, unit.index / kStepUnits);
    if (!kHasMins) return;
    read.template at<Stored>(mins, c.offsets, unit.index);
    read.template at<uint16_t>(nested_min, c.nested_mins, unit.index / kStepUnits);
  }

  FB_DEVICE float2 at(const PlaneCodes&, int cell) const {
    // As the mantissa of 2^23, since converting an integer is slower.
    auto field = [&](uint32_t word) {
      const uint32_t bytes = kKind == kQ2K ? word >> cell % 2 * 4 & 0x0f0f
                             : kHasMins    ? word
                                           : word ^ 0x80808080;
      return __uint_as_float(
                 __byte_perm(bytes, 0x4b000000, 0x7650 + (kHasMins ? cell / 2 : cell))) -
             (kHasMins ? 0x1p23f : 0x1p23f + 128);
    };
    return {field(scales) * half_to_float(nested),
            kHasMins ? field(mins) * half_to_float(nested_min) : 0};
  }
};

// Any other's. A unit has one block, or two, which are then read together.
struct PlainScales {
  static constexpr bool kHasMins = true;
  static constexpr int kBlockCells = 2;
  uint32_t scales, offsets;

  template <class Read>
  FB_DEVICE void fetch(const PlaneCodes& c, UnitAt unit, Read read) {
    const uint32_t block =
        c.block_shift ? unit.row * c.row_blocks + (2 * unit.within >> c.block_shift) : unit.index;
    auto floats = [&](uint32_t& to, uintptr_t part) {
      if (!c.block_shift || c.scale_type == FB_F32)
        read.template at<uint32_t>(to, part, block);
      else
        read.template at<uint16_t>(to, part, block);
    };
    floats(scales, c.scales);
    if (c.has_mins) floats(offsets, c.offsets);
    if (c.has_zero_points && c.block_shift) read.template at<uint8_t>(offsets, c.offsets, block);
    if (c.has_zero_points && !c.block_shift) read.template at<uint16_t>(offsets, c.offsets, block);
  }

  FB_DEVICE float2 at(const PlaneCodes& c, int cell) const {
    const int block = c.block_shift ? 0 : cell / 2;
    auto number = [&](uint32_t word) {
      const uint32_t top = c.scale_type == FB_F32 ? word : word >> 16 * block << 16;
      return c.scale_type == FB_F16 ? half_to_float(word >> 16 * block) : __uint_as_float(top);
    };
    const float scale = number(scales);
    return {scale, c.has_mins ? number(offsets) : -scale * float(int8_t(offsets >> 8 * block))};
  }
};

// kBits is 0 if the width is an argument.
template <int kBits, class Scales>
class PlaneDecoder {
 public:
  FB_DEVICE PlaneDecoder(const PlaneCodes& codes, const Seat& seat) : c_(codes), seat_(seat) {}

  FB_DEVICE void prefetch(int output, int step) { read_step(output, step, Reading<false>()); }

  FB_DEVICE void fetch(int output, int step) {
    read_step(output, step, Reading<true>());
    commit_copies();
  }

  FB_DEVICE void take() {
#pragma unroll
    for (int row = 0; row < 2; row++) taken_[row] = coming_[row];
  }

  template <class T, class Consume>
  FB_DEVICE void decode(Consume consume) const {
    const ByteLevel<T> level(c_.center_byte);
    auto cell = [&](int row, int index) {
      const float2 f = taken_[row].scales.at(c_, index);
      return pack_pair<T>(f.x * (c_.step * ByteLevel<T>::kByteUnit),
                          Scales::kHasMins ? fmaf(f.x, c_.center, f.y) : 0);
    };
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint32_t bytes[2][8] = {};
      expand(half, bytes);
      uint32_t cells[2][2];
#pragma unroll
      for (int row = 0; row < 2; row++) {
        cells[row][0] = cell(row, 2 * half);
        cells[row][1] = Scales::kBlockCells == 2 ? cells[row][0] : cell(row, 2 * half + 1);
      }
      Operands w;
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const int row = i % 2, pair = i / 2;
        const uint32_t* eight = bytes[row] + pair / 4 * 2;
        const uint32_t two = permute_bytes(eight[0], eight[1], 0x8480 + 0x0101 * (pair % 4));
        operand(w, row, pair) = scaled_pair<T>(level(two), cells[row][pair / 8]);
      }
      consume(half, w);
    }
  }

  FB_DEVICE void dot(const FixedUnits& step, float (&sums)[2]) {
    constexpr int kCount = Scales::kBlockCells;
    x_.load(step, seat_.lane);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      uint32_t bytes[2][8] = {};
      expand(half, bytes);
#pragma unroll
      for (int cell = 2 * half; cell < 2 * half + 2; cell += kCount) {
        float dots[2];
        x_.multiply<kCount>(bytes, cell, dots);
        const float sum = x_.sum<kCount>(cell);
#pragma unroll
        for (int row = 0; row < 2; row++) {
          const float2 f = taken_[row].scales.at(c_, cell);
          sums[row] = fmaf(f.x, fmaf(dots[row], x_.scale * c_.step, sum * c_.lowest), sums[row]);
          if (Scales::kHasMins) sums[row] = fmaf(f.y, sum, sums[row]);
        }
      }
    }
  }

 private:
  struct alignas(16) Fours {
    uint32_t words[8];
  };
  struct alignas(16) Twos {
    uint32_t words[4];
  };
  struct alignas(8) Ones {
    uint32_t words[2];
  };
  struct Unit {
    Fours fours;
    Twos twos;
    Ones ones;
    Scales scales;
  };

  FB_DEVICE bool has(int width) const { return (kBits ? kBits : c_.bits) & width; }

  template <class Read>
  FB_DEVICE void read_step(int output, int step, Read read) {
    const uint32_t within = min(step * kStepUnits + seat_.lane % 4, c_.row_units - 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint32_t row =
          seat_.expert * seat_.n + min(output + seat_.lane / 4 + 8 * i, seat_.n - 1);
      const uint32_t index = row * c_.row_units + within;
      coming_[i] = {};  // or what is not loaded would have to be kept
      if (has(4)) read.template at<Fours>(coming_[i].fours, c_.fours, index);
      if (has(2)) read.template at<Twos>(coming_[i].twos, c_.twos, index);
      if (has(1)) read.template at<Ones>(coming_[i].ones, c_.ones, index);
      coming_[i].scales.fetch(c_, {index, row, within}, read);
    }
  }

  FB_DEVICE void expand(int half, uint32_t (&bytes)[2][8]) const {
    if (has(4))
#pragma unroll
      for (int i = 0; i < 16; i++)
        bytes[i / 8][i % 8] =
            taken_[i / 8].fours.words[4 * half + i % 8 / 2] >> i % 2 * 4 & 0x0f0f0f0f;
    if (has(2))
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const uint32_t word = taken_[i / 8].twos.words[2 * half + i % 8 / 4];
        const uint32_t pairs = __byte_perm(word, word >> 4, i % 4 / 2 ? 0x7362 : 0x5140);
        bytes[i / 8][i % 8] |= pairs * (i % 2 ? 4 : 16) & 0x30303030;
      }
    if (has(1)) {
      const int shift = has(2) ? 6 : 4;
      constexpr uint32_t kSpread = 0x41041;  // takes bit 2i of a byte to byte i
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const uint32_t alternate = taken_[i / 8].ones.words[half] >> i % 2 & 0x55555555;
        bytes[i / 8][i % 8] |= __byte_perm(alternate, 0, 0x4440 + i % 8 / 2) * (kSpread << shift) &
                               0x01010101u << shift;
      }
    }
  }

  const PlaneCodes& c_;
  const Seat seat_;
  Unit coming_[2], taken_[2];
  UnitOfX x_;
};

template <class Use>
FB_DEVICE void with_decoder(const PlaneCodes& codes, const Seat& seat, Use use) {
  switch (codes.kind) {
    case kQ2K:
      return use(PlaneDecoder<2, NestedScales<kQ2K>>(codes, seat));
    case kQ3K:
      return use(PlaneDecoder<3, NestedScales<kQ3K>>(codes, seat));
    case kQ4K:
      return use(PlaneDecoder<4, NestedScales<kQ4K>>(codes, seat));
    case kQ5K:
      return use(PlaneDecoder<5, NestedScales<kQ5K>>(codes, seat));
    case kQ6K:
      return use(PlaneDecoder<6, NestedScales<kQ6K>>(codes, seat));
    default:
      return use(PlaneDecoder<0, PlainScales>(codes, seat));
  }
}

template <class Use>
FB_DEVICE void with_dot_decoder(const PlaneCodes& codes, const Seat& seat, Use use) {
  with_decoder(codes, seat, use);
}

#endif

}  // namespace fb::narrow
