// The decoder of trellis codes, to float16. A tile is one mma's operand.
#pragma once

#include "gpu/nvidia/narrow_decoders.cuh"
#include "gpu/trellis.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

template <bool kShort, bool kMul1>
class TrellisDecoder {
 public:
  FB_DEVICE TrellisDecoder(const TrellisCodes& codes, const Seat& seat)
      : c_(codes),
        lane_(seat.lane),
        first_tile_(seat.expert * codes.expert_tiles),
        buffers_(seat),
        states_(seat.lane, codes.tile_pieces * 4) {
    pin(states_.shifts);
#pragma unroll
    for (int i = 0; i < 8; i++)
      raisers_[i] = 1 << (FB_STATE_BITS + states_.shifts[last_with(i)] - states_.shifts[i]);
  }

  FB_DEVICE void prefetch(int output, int step) const { copy(output, step, prefetch_piece); }

  FB_DEVICE void fetch(int output, int step) {
    copy(output, step, buffers_.mover());
    commit_copies();
  }

  FB_DEVICE void take() { buffers_.take(); }

  template <class T, class Consume>
  FB_DEVICE void decode(Consume consume) const {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
      Operands w;
      decode_half(buffers_.codes(), half, w);
      consume(half, w);
    }
  }

  // mul1's levels are left unrounded, so mma can add a hash's bytes. Lanes 4g get the sums.
  FB_DEVICE void dot(const FixedTiles& step, float (&sums)[2]) {
    int c[2][4] = {};
    pin(raisers_);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      auto hashed = [&](int i) {
        // Shifts and masks share a pipe, so half of the states are moved by multiplying.
        const uint8_t* ring = buffers_.codes() + tile * kPitch;
        const uint32_t state =
            i % kTogether < 2 && i != last_with(i)
                ? states_.ending_with(ring, last_with(i)) * raisers_[i] >> FB_STATE_BITS
                : states_.at(ring, i);
        return state * FB_MUL1_FACTOR;
      };
      const uint4 x = step.tiles[tile][lane_ % 8];
      mma_bytes<false>(c[0], {hashed(0), hashed(4), hashed(1), hashed(5)}, x.x, x.y);
      mma_bytes<false>(c[1], {hashed(2), hashed(6), hashed(3), hashed(7)}, x.z, x.w);
    }
    if (lane_ % 4) return;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float dot =
          fmaf(c[0][2 * row] + c[1][2 * row], 256, c[0][2 * row + 1] + c[1][2 * row + 1]);
      sums[row] += fmaf(dot, step.scale * FB_MUL1_STEP, step.sum * FB_MUL1_LOWEST);
    }
  }

 private:
  static constexpr int kTiles = kStep / FB_TILE;
  static constexpr int kPitch = kShort ? TrellisCodes::kShortPitch : TrellisCodes::kLongPitch;

  static constexpr int kTogether = kShort ? 4 : 3;  // states that fit a word

  static FB_DEVICE int last_with(int i) {
    return min(i / kTogether * kTogether + kTogether - 1, 7);
  }

  template <class Move>
  FB_DEVICE void copy(int output, int step, Move move) const {
    const uint32_t first = first_tile_ + uint32_t(output) / kBand * c_.row_tiles + step * kTiles;
#pragma unroll
    for (int line = 0; line < kPitch / 16; line += 8) {
      const uint32_t piece = line + lane_ % 8;
      if (piece >= c_.tile_pieces) return;
#pragma unroll
      for (int i = 0; i < kTiles; i += 4) {
        const uint32_t tile = lane_ / 8 + i;
        move(tile * kPitch + piece * 16,
             c_.pieces + min((first + tile) * c_.tile_pieces + piece, c_.last_piece));
      }
    }
  }

  FB_DEVICE void decode_half(const uint8_t* codes, int half, Operands& w) const {
    const bool is_mcg = c_.codebook == FB_TRELLIS_MCG;
    const uint32_t factor = kMul1 ? FB_MUL1_FACTOR : is_mcg ? FB_MCG_FACTOR : FB_3INST_FACTOR;
    const uint32_t addend = kMul1 || is_mcg ? 0 : FB_3INST_ADDEND;
#pragma unroll
    for (int tile = 0; tile < kTiles / 2; tile++) {
      const uint8_t* ring = codes + (half * kTiles / 2 + tile) * kPitch;
      auto hashed = [&](int i) {
        const uint32_t x = states_.at(ring, i) * factor + addend;
        constexpr uint32_t k1024 = 0x6400;
        return kMul1 ? __dp4a(x, 0x01010101u, k1024) : FB_TWO_HALVES(x);
      };
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        constexpr uint32_t kMul1Step = 0x1eee1eee, kMul1Lowest = 0xc931c931, kOnes = 0x3c003c00;
        const uint32_t a = hashed(2 * pair), b = hashed(2 * pair + 1);
        operand(w, pair / 2, 2 * tile + pair % 2) =
            fma_pairs<Half>(__byte_perm(a, b, kLowHalves), kMul1 ? kMul1Step : kOnes,
                            kMul1 ? kMul1Lowest : __byte_perm(a, b, kHighHalves));
      }
    }
  }

  const TrellisCodes& c_;
  const uint32_t lane_, first_tile_;
  Buffers buffers_;
  LaneStates<kShort ? 1 : 3> states_;
  uint32_t raisers_[8];  // take a state to the top of the word that ends with `last_with` it
};

template <class Use>
FB_DEVICE void with_decoder(const TrellisCodes& codes, const Seat& seat, Use use) {
  if (codes.is_short)
    use(TrellisDecoder<true, true>(codes, seat));
  else if (codes.codebook == FB_TRELLIS_MUL1)
    use(TrellisDecoder<false, true>(codes, seat));
  else
    use(TrellisDecoder<false, false>(codes, seat));
}

template <class Use>
FB_DEVICE void with_dot_decoder(const TrellisCodes& codes, const Seat& seat, Use use) {
  if (codes.is_short)
    use(TrellisDecoder<true, true>(codes, seat));
  else
    use(TrellisDecoder<false, true>(codes, seat));
}

#endif

}  // namespace fb::narrow
