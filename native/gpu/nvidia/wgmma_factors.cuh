// kBlock4 and kBlock8 in the wgmma kernel. Their scales are too many for three loading warps, so
// the warps that multiply fetch their own, a stage ahead, and pass them round through shared
// memory. A load takes L1 a clock for each line that it touches, so adjacent lanes fetch units of
// one row.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// For `matmul`. A team shares the rows that it sums over, of two stages if there are two teams.
// Their cells lie in the order in which lanes need them, so a lane reads those of four rows at
// once.
template <class T, Geometry kGeometry, int kRows, Box kBox>
class ColumnDecoder {
 public:
  using Memory = Shared<kGeometry, kRows, kBox>;
  using Codes = ColumnCodes<kGeometry, kBox>;

  FB_DEVICE ColumnDecoder(Memory& shared, const Arguments& a, const Work& work, int team)
      : a_(a), work_(work), table_(shared.rings.pairs), team_(team) {
    const uint32_t seat = threadIdx.x / kUnits, unit = threadIdx.x % kUnits;
    const uint32_t cell = Codes::first_output() / 16;
    Cells* cells = shared.rings.scales;
    fetched_ = shared_address(&cells->of_unit[unit][seat]);
    needed_ = shared_address(
        &cells->of_unit[cell / kCells][cell % kCells * kBoxRows<kBox> + lane_index() % 4 * 4]);
    const int2 corner = work.corner<kBox>(0);
    row_ = corner.x + seat / 16 * 16 + seat / 2 % 2 * 8 + seat / 4 % 4 * 2 + seat % 2;
    unit_ = uint32_t(corner.y) / kUnit + unit;
    pin(fetched_), pin(needed_), pin(row_), pin(unit_), table_.pin_address();
    loader_.start(a.format, a.parts, places(0));
  }

  FB_DEVICE void publish(uint32_t stage) {
    if (stage % kTeams) return;
    uint32_t cells[2][kCells];
    loader_.template advance<T>(a_.format, a_.parts, places(stage + kTeams), cells);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint32_t apart = kTeams == 2 ? sizeof(Cells) : kRowsApart * 4;
#pragma unroll
      for (int cell = 0; cell < kCells; cell++)
        shared_word(fetched_ + buffer(stage) + i * apart + cell * kBoxRows<kBox> * 4) =
            cells[i][cell];
    }
    sync_threads(kFirstTeamBarrier + team_, kTeamWarps<kBox> * kLanes);
  }

  FB_DEVICE void decode(uint32_t (&w)[4][4], const Codes& codes, Step step) const {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t row = Codes::first_row(step.turn, half) + i / 2 * 16;
        const uint4 four = shared_vector(needed_ + (buffer(step.stage) + row * 4));
        const uint32_t even = i % 2 ? four.z : four.x, odd = i % 2 ? four.w : four.y;
        uint32_t* pairs = &w[2 * half + i / 2][i % 2 * 2];
        if constexpr (kGeometry == kBlock4) {
          const uint32_t a = scaled_pair<T>(codes.row_levels(table_, half, i, 0), even),
                         b = scaled_pair<T>(codes.row_levels(table_, half, i, 1), odd);
          pairs[0] = __byte_perm(a, b, kLowHalves), pairs[1] = __byte_perm(a, b, kHighHalves);
        } else {
#pragma unroll
          for (int j = 0; j < 2; j++)
            pairs[j] = fma_pairs<T>(codes.template column_levels<T>(a_.format.bytes, half, i, j),
                                    __byte_perm(even, odd, kLowHalves),
                                    __byte_perm(even, odd, kHighHalves));
        }
      }
  }

 private:
  using Cells = ColumnCells<kBox>;
  static constexpr int kTeams = Memory::kTeams, kUnits = kBoxUnits<kBox>;
  static constexpr int kRowsApart = kTeams * kBoxRows<kBox> / 2;  // of a thread's two units

  static FB_DEVICE uint32_t buffer(uint32_t stage) { return stage % (2 * kTeams) * sizeof(Cells); }

  FB_DEVICE auto places(int stage) const {
    return [this, stage](int i) {
      return UnitPlace(a_.format, a_.parts, work_.slot.expert,
                       row_ + (stage * kBoxRows<kBox> + i * kRowsApart), unit_);
    };
  }

  const Arguments& a_;
  const Work& work_;
  PairTable table_;
  const int team_;
  uint32_t fetched_, needed_;  // the lane's first cells in shared memory
  int row_, unit_;             // the first that it fetches
  FactorLoader<kGeometry, 2> loader_;
};

// For `linear`. A warp shares four turns of its 16 rows, which is two stages if there are two
// teams.
template <class T, Geometry kGeometry, int kRows, Box kBox>
class RowDecoder {
 public:
  using Memory = Shared<kGeometry, kRows, kBox>;

  FB_DEVICE RowDecoder(Memory& shared, const Arguments& a, const Work& work, int team)
      : a_(a),
        work_(work),
        table_(shared.rings.pairs),
        cells_(shared.rings.scales[threadIdx.x / kLanes], lane_index()),
        bytes_(a.format.bytes),
        team_(team) {
    // An instruction takes one constant, so this one would be copied to a register at each use.
    if (kGeometry == kBlock8) bytes_.flip = opaque(bytes_.flip);
    cells_.pin_address(), table_.pin_address();
    loader_.start(a.format, a.parts, places(0));
  }

  FB_DEVICE void publish(uint32_t stage) {
    if (stage % kTeams) return;
    uint32_t cells[2][kCells];
    loader_.template advance<T>(a_.format, a_.parts, places(stage + kTeams), cells);
    __syncwarp();
    cells_.store(lane_index() % 4, 0, cells);
    if (has_odd_cells()) cells_.store(lane_index() % 4, 1, cells);
    __syncwarp();
  }

  FB_DEVICE void decode(uint32_t (&w)[4][4], const RowCodes<kGeometry, kBox>& codes,
                        Step step) const {
    const int turn = (step.stage % kTeams * kTurns + step.turn) / kTeams;
    const uint4 even = cells_.at(turn, 0), odd = has_odd_cells() ? cells_.at(turn, 1) : even;
    const uint32_t cells[kCells][2] = {
        {even.x, even.y}, {odd.x, odd.y}, {even.z, even.w}, {odd.z, odd.w}};
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int i = 0; i < 2 * kCells; i++)
        w[i / 2][i % 2 * 2 + half] = scaled_pair<T>(
            codes.template levels<T>(table_, bytes_, half, i / 2, i % 2), cells[i / 2][half]);
  }

 private:
  static constexpr int kTeams = Memory::kTeams;

  FB_DEVICE bool has_odd_cells() const { return a_.format.recipe.unit_blocks > 2; }

  FB_DEVICE auto places(int stage) const {
    return [this, stage](int half) {
      return UnitPlace(a_.format, a_.parts, work_.slot.expert,
                       work_.output + warp_in_team<kBox>() * 16 + half * 8 + lane_index() / 4,
                       work_.first_unit + stage * kTurns + lane_index() % 4 * kTeams + team_);
    };
  }

  const Arguments& a_;
  const Work& work_;
  PairTable table_;
  LaneCells cells_;
  ByteLevels bytes_;
  const int team_;
  FactorLoader<kGeometry, 2> loader_;
};

#endif

}  // namespace fb::wgmma_tiles
