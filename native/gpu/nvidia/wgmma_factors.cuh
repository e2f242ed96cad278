// kBlock4 and kBlock8 in the wgmma kernel. Their scales are too many for three loading warps, so
// the warps that multiply fetch their own, a stage ahead, and pass them round through shared
// memory. A load takes L1 a clock for each line that it touches, so adjacent lanes fetch units of
// one row.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// For `matmul`. A team shares the rows that it sums over. Their cells lie in the order in which
// lanes need them, so a lane reads those of four rows at once.
template <class T, Geometry kGeometry, int kRows, Box kBox>
class BlockDecoder {
 public:
  using Memory = Shared<kGeometry, kRows, kBox>;

  FB_DEVICE BlockDecoder(Memory& shared, const Arguments& a, const Work& work, int team)
      : a_(a), work_(work), table_(shared.rings.pairs), cells_(shared.rings.scales), team_(team) {
    loader_.start(a.format, a.parts, places(0));
  }

  FB_DEVICE void publish(uint32_t stage) {
    uint32_t cells[kEach][kCells];
    loader_.template advance<T>(a_.format, a_.parts, places(stage + 1), cells);
#pragma unroll
    for (int i = 0; i < kEach; i++)
#pragma unroll
      for (int cell = 0; cell < kCells; cell++)
        *cell_at(stage, threadIdx.x % kUnits * kCells + cell, seat(i)) = cells[i][cell];
    sync_threads(kFirstTeamBarrier + team_, kTeamWarps * kLanes);
  }

  FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, uint32_t stage, int turn) const {
    // The two sheets of bytes would lie in different cells if ldmatrix read them.
    constexpr bool kReadsWords = kGeometry == kBlock8 && kBox == kWide;
    const int t = threadIdx.x % 4;
    uint32_t words[4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const HalfTurn<kGeometry, kBox> at(turn, half), first(turn, kBox == kWide ? 0 : half);
      if (!kReadsWords && (kBox == kTall || !half)) at.load(words, codes);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 four = *reinterpret_cast<const uint4*>(
            cell_at(stage, first.output / 16, first.row + i / 2 * 16 + t * 4));
        const uint32_t even = i % 2 ? four.z : four.x, odd = i % 2 ? four.w : four.y;
        uint32_t* pairs = &w[2 * half + i / 2][i % 2 * 2];
        if constexpr (kGeometry == kBlock4) {
          const uint32_t a = scaled_pair<T>(table_.pair(words[i], at.selector(0)), even),
                         b = scaled_pair<T>(table_.pair(words[i], at.selector(1)), odd);
          pairs[0] = __byte_perm(a, b, kLowHalves), pairs[1] = __byte_perm(a, b, kHighHalves);
        } else {
          auto word = [&](int row) {
            const int line = first.output / kSheet * kBoxRows<kBox> + first.row + 8 * i + row;
            return reinterpret_cast<const uint32_t*>(
                codes)[line * 32 + (first.output / 4 % 32 ^ row * 4)];
          };
#pragma unroll
          for (int j = 0; j < 2; j++) {
            const ByteLevels& bytes = a_.format.bytes;
            const uint32_t levels = kReadsWords ? bytes.pair<T>(word(2 * t), word(2 * t + 1),
                                                                bytes.selector(2 * half + j, 4))
                                                : bytes.pair<T>(words[i], 0, bytes.selector(j, 2));
            pairs[j] = fma_pairs<T>(levels, __byte_perm(even, odd, kLowHalves),
                                    __byte_perm(even, odd, kHighHalves));
          }
        }
      }
    }
  }

 private:
  static constexpr int kUnits = kBoxUnits<kBox>;
  static constexpr int kEach = 2 / Memory::kTeams;  // units that a thread fetches

  static FB_DEVICE int seat(int i) { return i * kBoxRows<kBox> / 2 + threadIdx.x / kUnits; }

  FB_DEVICE uint32_t* cell_at(uint32_t stage, uint32_t cell, int seat) const {
    const int against_conflicts = cell / kCells * (kLanes / kUnits);
    return &cells_[stage % 2][cell * kBoxRows<kBox> + (seat ^ against_conflicts)];
  }

  FB_DEVICE auto places(int stage) const {
    return [this, stage](int i) {
      const int2 corner = work_.corner<kBox>(stage);
      const uint32_t s = seat(i);
      const int row = s / 16 * 16 + s / 2 % 2 * 8 + s / 4 % 4 * 2 + s % 2;
      return UnitPlace(a_.format, a_.parts, work_.slot.expert, corner.x + row,
                       uint32_t(corner.y) / kUnit + threadIdx.x % kUnits);
    };
  }

  const Arguments& a_;
  const Work& work_;
  const PairTable table_;
  ColumnCells& cells_;
  const int team_;
  FactorLoader<kGeometry, kEach> loader_;
};

// For `linear`. A warp shares four turns of its 16 rows, which is two stages if there are two
// teams.
template <class T, Geometry kGeometry, int kRows>
class BlockDecoder<T, kGeometry, kRows, kLinear> {
 public:
  using Memory = Shared<kGeometry, kRows, kLinear>;

  FB_DEVICE BlockDecoder(Memory& shared, const Arguments& a, const Work& work, int team)
      : a_(a),
        work_(work),
        table_(shared.rings.pairs),
        cells_(shared.rings.scales[threadIdx.x / kLanes], lane()),
        team_(team),
        piece_((warp() * 16 + lane() / 4) * kWidth + lane() / 4 * 16),
        selector_(kGeometry == kBlock4 ? PairTable::selector(lane() % 4)
                                       : ByteLevels::selector(lane() % 4 * 2)) {
    pin(piece_), pin(selector_), cells_.pin_address(), table_.pin_address();
    loader_.start(a.format, a.parts, places(0));
  }

  FB_DEVICE void publish(uint32_t stage) {
    if (stage % kTeams) return;
    uint32_t cells[2][kCells];
    loader_.template advance<T>(a_.format, a_.parts, places(stage + kTeams), cells);
    __syncwarp();
    cells_.store(lane() % 4, 0, cells);
    if (has_odd_cells()) cells_.store(lane() % 4, 1, cells);
    __syncwarp();
  }

  // As in Decoder, the four lanes of a row read the same codes, and each picks its own.
  FB_DEVICE void decode(uint32_t (&w)[4][4], const uint8_t* codes, uint32_t stage, int unit) const {
    const int turn = (stage % kTeams * kTurns + unit) / kTeams;
    const uint4 even = cells_.at(turn, 0), odd = has_odd_cells() ? cells_.at(turn, 1) : even;
    const uint32_t cells[kCells][2] = {
        {even.x, even.y}, {odd.x, odd.y}, {even.z, even.w}, {odd.z, odd.w}};
#pragma unroll
    for (int half = 0; half < 2; half++) {
      auto read = [&](uint32_t index) {
        const uint8_t* rows = codes + (index / 8 * kSheet + half * 8) * kWidth;
        return *reinterpret_cast<const uint4*>(rows + (piece_ ^ index % 8 * 16));
      };
#pragma unroll
      for (int k = 0; k < kCells; k++) {
        uint32_t first, second;
        if constexpr (kGeometry == kBlock4) {
          const uint4 piece = read(2 * unit + k / 2);
          first = table_.pair(k % 2 ? piece.z : piece.x, selector_);
          second = table_.pair(k % 2 ? piece.w : piece.y, selector_);
        } else {
          const uint4 piece = read(4 * unit + k);
          first = a_.format.bytes.pair<T>(piece.x, piece.y, selector_);
          second = a_.format.bytes.pair<T>(piece.z, piece.w, selector_);
        }
        w[k][half] = scaled_pair<T>(first, cells[k][half]);
        w[k][2 + half] = scaled_pair<T>(second, cells[k][half]);
      }
    }
  }

 private:
  static constexpr int kTeams = Memory::kTeams, kWidth = kCopyBytes<kGeometry, kLinear>;

  static FB_DEVICE int lane() { return threadIdx.x % kLanes; }
  static FB_DEVICE int warp() { return threadIdx.x / kLanes % kTeamWarps; }
  FB_DEVICE bool has_odd_cells() const { return a_.format.recipe.unit_blocks > 2; }

  FB_DEVICE auto places(int stage) const {
    return [this, stage](int half) {
      return UnitPlace(a_.format, a_.parts, work_.slot.expert,
                       work_.output + warp() * 16 + half * 8 + lane() / 4,
                       work_.first_unit + stage * kTurns + lane() % 4 * kTeams + team_);
    };
  }

  const Arguments& a_;
  const Work& work_;
  PairTable table_;
  LaneCells cells_;
  const int team_;
  uint32_t piece_;  // where the swizzle puts the first 16 bytes of the lane's first row
  uint32_t selector_;
  FactorLoader<kGeometry, 2> loader_;
};

#endif

}  // namespace fb::wgmma_tiles
