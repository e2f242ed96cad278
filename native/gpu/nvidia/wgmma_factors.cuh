// kBlock4 and kBlock8 in the wgmma kernel. Their scales are too many for three loading warps, so
// the warps that multiply fetch their own, a stage ahead, and pass them round through shared
// memory.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// A load takes L1 a clock for each line that it touches, so adjacent lanes fetch units of one row.
// For `linear` a warp shares four turns of its 16 rows, which is two stages if there are two teams.
// For `matmul` a team shares both units of the rows that it sums over.
template <class T, Geometry kGeometry, int kRows, bool kTransposed>
class BlockDecoder {
 public:
  using Memory = Shared<kGeometry, kRows, kTransposed>;

  FB_DEVICE BlockDecoder(Memory& shared, const Arguments& a, const Work& work, int team)
      : shared_(shared), a_(a), work_(work), table_(shared.rings.pairs), team_(team) {}

  FB_DEVICE void start() {
    loader_.start(a_.format, a_.parts, [&](int i) { return place(0, i); });
  }

  FB_DEVICE void publish(uint32_t stage) {
    if (stage % kSpan) return;
    uint32_t cells[kEach][kCells];
    loader_.template advance<T>(
        a_.format, a_.parts, [&](int i) { return place(stage + kSpan, i); }, cells);
    if constexpr (!kTransposed) __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const int turn = turn_of(i), row = row_of(i);
      if constexpr (kTransposed) {
        uint32_t* to = reinterpret_cast<uint32_t*>(of_team(stage, lane() % 2, turn)) +
                       row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
#pragma unroll
        for (int cell = 0; cell < kCells; cell++) to[cell * kUnit] = cells[i][cell];
      } else {
        of_warp(turn, row) = {cells[i][0], cells[i][1], cells[i][2], cells[i][3]};
      }
    }
    if constexpr (kTransposed)
      sync_threads(kFirstTeamBarrier + team_, kSharers);
    else
      __syncwarp();
  }

  FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, uint32_t stage, int turn) const {
    if constexpr (kTransposed)
      decode_columns(w, codes, of_team(stage, warp() / 4, turn), unit_of(turn));
    else
      decode_rows(w, codes, unit_of(turn), stage % kSpan * kTurns + turn);
  }

 private:
  static constexpr int kTurns = kUnits / kTeams<kRows>;          // of a stage
  static constexpr int kSpan = kTransposed ? 1 : kTeams<kRows>;  // stages fetched at once
  static constexpr int kEach = 2 * kSpan / kTeams<kRows>;        // units that a thread fetches
  static constexpr int kSharers = kTransposed ? kTeamWarps * kLanes : kLanes;

  static FB_DEVICE int lane() { return threadIdx.x % kLanes; }
  static FB_DEVICE int warp() { return threadIdx.x / kLanes % kTeamWarps; }
  static FB_DEVICE uint32_t task(int i) { return i * kSharers + threadIdx.x % kSharers; }
  static FB_DEVICE int turn_of(int i) {
    return kTransposed ? task(i) / 2 / kUnit : task(i) % kUnits;
  }
  static FB_DEVICE int row_of(int i) {
    return kTransposed ? task(i) / 2 % kUnit : task(i) / kUnits;
  }
  FB_DEVICE int unit_of(int turn) const { return turn * kTeams<kRows> + team_; }

  FB_DEVICE uint4& of_warp(int turn, int row) const {
    return shared_.rings.scales
        .cells[(threadIdx.x / kLanes * kUnits + turn) * 16 + (row ^ turn * 2)];
  }

  // Stages take turns in two buffers.
  FB_DEVICE uint4* of_team(uint32_t stage, int half, int turn) const {
    return shared_.rings.scales.cells + ((stage % 2 * 2 + half) * kUnits + unit_of(turn)) * kUnit;
  }

  FB_DEVICE UnitPlace place(int stage, int i) const {
    const int2 corner = work_.corner<kTransposed>(stage);
    const int unit = unit_of(turn_of(i));
    return {a_.format, a_.parts, work_.slot.expert,
            corner.x + row_of(i) + (kTransposed ? unit * kUnit : warp() * 16),
            int(uint32_t(corner.y) / kUnit) + (kTransposed ? lane() % 2 : unit)};
  }

  // As in Decoder, the four lanes of a row read the same codes, and each picks its own.
  FB_DEVICE void decode_rows(uint32_t (&w)[4][4], const uint8_t* codes, int unit, int turn) const {
    const int g = lane() / 4, t = lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4 four = of_warp(turn, half * 8 + g);
      const uint32_t cells[] = {four.x, four.y, four.z, four.w};
      const uint4* row = reinterpret_cast<const uint4*>(codes) + (warp() * 16 + half * 8 + g) * 8;
#pragma unroll
      for (int k = 0; k < kCells; k++) {
        uint32_t first, second;
        if constexpr (kGeometry == kBlock4) {
          const uint4 piece = row[(2 * unit + k / 2) ^ g];
          first = table_.pair(k % 2 ? piece.z : piece.x, PairTable::selector(t));
          second = table_.pair(k % 2 ? piece.w : piece.y, PairTable::selector(t));
        } else {
          const uint4 piece = row[(unit >> 1) * kOutputs * 8 + (((unit & 1) * 4 + k) ^ g)];
          first = a_.format.bytes.pair<T>(piece.x, piece.y, ByteLevels::selector(2 * t));
          second = a_.format.bytes.pair<T>(piece.z, piece.w, ByteLevels::selector(2 * t));
        }
        w[k][half] = scaled_pair<T>(first, cells[k]);
        w[k][2 + half] = scaled_pair<T>(second, cells[k]);
      }
    }
  }

  // A transposing ldmatrix gives a lane two bytes of each of two rows, which are scaled apart.
  FB_DEVICE void decode_columns(uint32_t (&w)[4][4], const uint8_t* codes, const uint4* factors,
                                int unit) const {
    constexpr bool kNibbles = kGeometry == kBlock4;
    const int cell = kNibbles ? warp() / 2 % 2 * 2 + lane() / 16 : warp() % 4;
    const int piece = kNibbles ? warp() / 2 ^ lane() / 2 % 4 : warp() ^ lane() % 8;
    const uint32_t even = kNibbles ? PairTable::selector(warp() % 2) : ByteLevels::selector(0),
                   odd = kNibbles ? even << 16 : ByteLevels::selector(2);
    auto levels = [&](uint32_t word, uint32_t selector) {
      return kNibbles ? table_.pair(word, selector) : a_.format.bytes.pair<T>(word, 0, selector);
    };
#pragma unroll
    for (int half_unit = 0; half_unit < 2; half_unit++) {
      const int row = unit * kUnit + half_unit * 32 + lane();
      uint32_t loaded[4];
      load_matrices<true>(loaded,
                          shared_address(codes + row * kBoxBytes<kGeometry, true> + piece * 16));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int k = 2 * half_unit + i / 2;
        const uint4 four = factors[cell * 16 + k * 4 + lane() % 4];
        const uint32_t a = scaled_pair<T>(levels(loaded[i], even), i % 2 ? four.z : four.x),
                       b = scaled_pair<T>(levels(loaded[i], odd), i % 2 ? four.w : four.y);
        w[k][i % 2 * 2] = __byte_perm(a, b, kLowHalves);
        w[k][i % 2 * 2 + 1] = __byte_perm(a, b, kHighHalves);
      }
    }
  }

  Memory& shared_;
  const Arguments& a_;
  const Work& work_;
  const PairTable table_;
  const int team_;
  FactorLoader<kGeometry, kEach> loader_;
};

#endif

}  // namespace fb::wgmma_tiles
