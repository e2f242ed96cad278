// The decoder of codes in planes, and of Q4_K's nibbles, which are one plane of 4. A lane
// loads its own unit of each part straight into registers.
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

// Any other's. Each part is read as the aligned word that holds the unit's numbers: loads of
// several sizes to one register would each wait for the one before, even if that was not made.
struct PlainScales {
  static constexpr bool kHasMins = true;
  static constexpr int kBlockCells = 2;
  uint32_t scales, offsets, index;

  template <class Read>
  FB_DEVICE void fetch(const PlaneCodes& c, UnitAt unit, Read read) {
    index = unit.row * c.row_indices + (unit.within >> c.unit_shift);
    read.template at<uint32_t>(scales, c.scales, index << c.scale_shift >> 2);
    if (c.offsets) read.template at<uint32_t>(offsets, c.offsets, index << c.offset_shift >> 2);
  }

  FB_DEVICE float2 at(const PlaneCodes& c, int cell) const {
    auto aligned = [&](uint32_t word, int shift) {
      return __funnelshift_r(word, 0, index << (shift + 3));
    };
    auto number = [&](uint32_t word, uint32_t selector) {
      const uint32_t top = permute_bytes(word, 0, selector);
      return c.is_half ? half_to_float(top >> 16) : __uint_as_float(top);
    };
    const float scale = number(aligned(scales, c.scale_shift), c.scale_selectors[cell / 2]);
    const uint32_t word = aligned(offsets, c.offset_shift), selector = c.offset_selectors[cell / 2];
    const float zero_point =
        __uint_as_float(permute_bytes(word ^ 0x8080, 0x4b000000, selector)) - (0x1p23f + 128);
    return {scale, c.has_mins ? number(word, selector) : -scale * zero_point};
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
    const ByteLevel<T> level(c_.planes.center_byte);
    auto cell = [&](int row, int index) {
      const float2 f = taken_[row].scales.at(c_, index);
      return pack_pair<T>(f.x * (c_.planes.step * ByteLevel<T>::kByteUnit),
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
          sums[row] = fmaf(f.x, fmaf(dots[row], x_.scale * c_.planes.step, sum * c_.planes.lowest),
                           sums[row]);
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

  FB_DEVICE int bits() const { return kBits ? kBits : c_.planes.bits; }

  template <class Read>
  FB_DEVICE void read_step(int output, int step, Read read) {
    const uint32_t within = min(step * kStepUnits + seat_.lane % 4, c_.row_units - 1);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint32_t row =
          seat_.expert * seat_.n + min(output + seat_.lane / 4 + 8 * i, seat_.n - 1);
      const uint32_t index = row * c_.row_units + within;
      coming_[i] = {};  // or what is not loaded would have to be kept
      if (bits() & 4) read.template at<Fours>(coming_[i].fours, c_.planes.fours, index);
      if (bits() & 2) read.template at<Twos>(coming_[i].twos, c_.planes.twos, index);
      if (bits() & 1) read.template at<Ones>(coming_[i].ones, c_.planes.ones, index);
      coming_[i].scales.fetch(c_, {index, row, within}, read);
    }
  }

  FB_DEVICE void expand(int half, uint32_t (&bytes)[2][8]) const {
    expand_planes(
        bits(), [&](int row, int i) { return taken_[row].fours.words[4 * half + i]; },
        [&](int row, int i) { return taken_[row].twos.words[2 * half + i]; },
        [&](int row) { return taken_[row].ones.words[half]; }, bytes);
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
