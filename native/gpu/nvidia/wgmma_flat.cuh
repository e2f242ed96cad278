// kFlat4 in the wgmma kernel: its codes, times the scales that the loading warps have decoded.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// A scale word serves a pair of the box's rows in one unit. These give its rows and its place.
template <Box kBox>
FB_DEVICE int scale_row(int pair, int half) {
  return is_transposed(kBox) ? pair * 2 + half : pair / 8 * 16 + half * 8 + pair % 8;
}

template <Box kBox>
FB_DEVICE int scale_place(int pair, int unit) {
  if (!is_transposed(kBox)) return pair * kTurns + unit;
  return unit * kBoxRows<kBox> / 2 + pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
}

template <class T, int kRows, Box kBox>
class FlatDecoder {
 public:
  using Memory = Shared<kFlat4, kRows, kBox>;
  using Codes = TurnCodes<kFlat4, kBox>;

  FB_DEVICE FlatDecoder(Memory& shared, const Arguments&, const Work&, int)
      : scales_(shared.rings.scales), table_(shared.rings.pairs) {}

  FB_DEVICE void publish(uint32_t) const {}

  FB_DEVICE void decode(uint32_t (&w)[4][4], const Codes& codes, Step step) const {
    const uint32_t* scales = scales_.words[step.buffer];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if constexpr (is_transposed(kBox)) {
        const uint32_t unit = Codes::first_output() / kUnit,
                       row = Codes::first_row(step.turn, half);
        const uint4 four = *reinterpret_cast<const uint4*>(
            scales + (unit * kBoxRows<kBox> + row) / 2 + lane_index() % 4 * 4);
        const uint32_t scale[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
          // A register needs one output of two adjacent rows, so two look-ups swap halves.
          const uint32_t a = codes.row_levels(table_, half, i, 0),
                         b = codes.row_levels(table_, half, i, 1);
#pragma unroll
          for (int odd = 0; odd < 2; odd++)
            w[2 * half + i / 2][i % 2 * 2 + odd] =
                multiply_pairs<T>(__byte_perm(a, b, odd ? kHighHalves : kLowHalves), scale[i]);
        }
      } else {
        const uint32_t both =
            scales[scale_place<kBox>(warp_in_team<kBox>() * 8 + lane_index() / 4, step.turn)];
        const uint32_t scale = __byte_perm(both, both, half ? kHighHalves : kLowHalves);
#pragma unroll
        for (int i = 0; i < 2 * kCells; i++)
          w[i / 2][i % 2 * 2 + half] =
              multiply_pairs<T>(codes.template levels<T>(table_, {}, half, i / 2, i % 2), scale);
      }
    }
  }

 private:
  const LoadedScales<kBox>& scales_;
  const PairTable table_;
};

#endif

}  // namespace fb::wgmma_tiles
