// GEMM: both products from sm_80 on, for weights in their stored layout and dozens of 16-bit rows.
//
// Decoded weights go straight into mma's 16-row operand and never return to shared memory. A block
// has a tile of N = 128 by M = 32 or 64, and copies 128 along K at a time through a ring of stages.
// Two teams of four warps take half of a stage each. Lane 4g + t of a warp has the outputs from 4g.
#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/pair_table.cuh"
#include "gpu/tiling.cuh"

namespace fb::mma_ring {
namespace {

constexpr int kTeams = kDepth / kUnit;
constexpr int kTeamWarps = kOutputs / kLanes;
constexpr int kThreads = kTeams * kTeamWarps * kLanes;

// A square of the weight, one unit's scales for each thread, and x. Pieces of 16 bytes are
// swizzled.
template <Geometry kGeometry, int kRows>
struct Stage {
  uint4 codes[kOutputs][kTeams * kUnitBytes<kGeometry> / 16];
  uint32_t scales[kThreads * (kGeometry == kFlat4 ? 1 : kCells)];
  uint4 inputs[kTeams][kRows][8];
};
static_assert(kOutputs == kDepth &&
              shared_bytes(kFlat4, 64, 1) == kTablesBytes<kFlat4> + sizeof(Stage<kFlat4, 64>) &&
              shared_bytes(kBlock8, 64, 1) == sizeof(Stage<kBlock8, 64>));

struct Arguments {
  const uint4* codes;
  Levels levels;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
  int ring;  // stages
  Tiling tiling;
  Scales scales;
  Product p;
  BlockFormat format;
  BlockParts parts;
};

#if __CUDA_ARCH__ >= 800

template <Geometry kGeometry, bool kTransposed>
FB_DEVICE int code_piece(int line, int piece) {
  if (kGeometry != kBlock8) return piece ^ line / 2 % 4;
  return piece ^ (kTransposed ? line / 2 : line) % 4 * 2;
}

// Where a stage keeps a row's scale and offset for one of its 8 cells. A lane reads four at once.
template <bool kTransposed>
FB_DEVICE int cell_place(int cell, int row) {
  if (kTransposed) row = row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  return cell * kOutputs + (row ^ (cell / kCells * 16 + (kTransposed ? 0 : cell % 2 * 8)));
}

FB_DEVICE int input_piece(int row, int piece) { return piece ^ (row % 2 * 4 + row / 2 % 4); }

// Fills stages. Codes, x and kFlat4's scales that do not exist become zero.
template <class T, Geometry kGeometry, int kRows, bool kTransposed>
struct Loader {
  const Arguments& a;
  Slot slot;
  int output;
  StoredScale<true> stored = {};  // if not nested, only its factor is used
  bool exists = false;
  FactorLoader<kGeometry, 1> factors = {};

  // The index of a unit in the square at `step`, and whether the weight has it.
  FB_DEVICE bool locate(int step, int row, int unit, uint32_t& index) const {
    row += kTransposed ? step * kDepth : output;
    unit += (kTransposed ? output : step * kDepth) / kUnit;
    index = uint32_t(slot.expert * int(a.p.n) + row) * a.row_units + unit;
    return row < int(a.p.n) && unit < a.row_units;
  }

  FB_DEVICE void copy(Stage<kGeometry, kRows>& stage, int step) const {
    constexpr int kUnitPieces = kUnitBytes<kGeometry> / 16, kPieces = kTeams * kUnitPieces;
#pragma unroll
    for (int first = 0; first < kOutputs; first += kThreads / kPieces) {
      const int row = first + threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
      const int line = kTransposed ? row : row / kLanes * kLanes + row % 4 * 8 + row % kLanes / 4;
      uint32_t unit;
      const bool found = locate(step, row, piece / kUnitPieces, unit);
      copy_async<16>(
          shared_address(&stage.codes[line][code_piece<kGeometry, kTransposed>(line, piece)]),
          a.codes + (unit * kUnitPieces + piece % kUnitPieces), found ? 16 : 0);
    }
    const int piece = threadIdx.x % 16, col = step * kDepth + piece * kPiece;
    const T* x = static_cast<const T*>(a.p.x) + (slot.first + threadIdx.x / 16) * a.p.inputs + col;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads / 16) {
      const int row = first + threadIdx.x / 16;
      copy_async<16>(shared_address(&stage.inputs[piece / 8][row][input_piece(row, piece % 8)]),
                     x + first * a.p.inputs, row < slot.count && col < int(a.p.inputs) ? 16 : 0);
    }
  }

  FB_DEVICE UnitPlace place(int step) const {
    return {a.format, a.parts, slot.expert,
            int(threadIdx.x / 2) + (kTransposed ? step * kDepth : output),
            int(threadIdx.x % 2) + (kTransposed ? output : step * kDepth) / kUnit};
  }

  FB_DEVICE void start(int step) {
    if (kGeometry == kFlat4) return fetch_scale(step);
    factors.start(a.format, a.parts, [&](int) { return place(step); });
  }

  FB_DEVICE void fetch_scale(int step) {
    uint32_t unit;
    exists = locate(step, threadIdx.x / 2, threadIdx.x % 2, unit);
    if (!exists) return;
    if (a.scales.nested_scales)
      stored.fetch(a.scales, unit >> a.unit_shift);
    else
      stored.factor = a.scales.plain()[unit >> a.unit_shift];
  }

  FB_DEVICE void store_cells(Stage<kGeometry, kRows>& stage, int step) {
    uint32_t cells[1][kCells];
    factors.template advance<T>(a.format, a.parts, [&](int) { return place(step + 1); }, cells);
#pragma unroll
    for (int cell = 0; cell < kCells; cell++)
      stage.scales[cell_place<kTransposed>(threadIdx.x % 2 * kCells + cell, threadIdx.x / 2)] =
          cells[0][cell];
  }

  // As `decode` reads them: twice over in a word, or paired with the next row's.
  FB_DEVICE void store_scale(Stage<kGeometry, kRows>& stage, const float* nested_table,
                             float offset) const {
    const float found =
        a.scales.nested_scales ? stored.decode(nested_table, offset) : stored.factor;
    const float scale = exists ? found : 0;
    const int row = threadIdx.x / 2, unit = threadIdx.x % 2;
    if constexpr (kTransposed)
      reinterpret_cast<T*>(stage.scales)[unit * kDepth + row / 32 * 32 + row % 8 / 2 * 8 +
                                         row % 32 / 8 * 2 + row % 2] = from_float<T>(scale);
    else
      stage.scales[unit * kOutputs + row] = pack_pair<T>(scale, scale);
  }
};

// 32 steps of a warp's outputs, as w[16 outputs][16 steps]. For `linear` a lane takes eight
// adjacent steps, and x follows it.
template <class T, int kRows, bool kTransposed>
FB_DEVICE void decode(uint32_t (&w)[2][2][4], const Stage<kFlat4, kRows>& stage,
                      const PairTable& table, int warp, int lane, int quarter) {
  const int line = (kTransposed ? quarter : warp) * kLanes + lane;
  uint32_t codes[4];
  load_matrices<kTransposed>(
      codes,
      shared_address(
          &stage.codes[line][code_piece<kFlat4, kTransposed>(line, kTransposed ? warp : quarter)]));
  const uint4 four = reinterpret_cast<const uint4*>(
      stage.scales)[kTransposed ? warp / 2 * 16 + quarter * 4 + lane % 4
                                : quarter / 2 * 32 + warp * 8 + lane / 4];
  const uint32_t scales[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; j++) pairs[j] = table.pair(codes[i], PairTable::selector(j));
#pragma unroll
    for (int j = 0; j < 4; j++)
      if constexpr (kTransposed)
        w[j / 2][i / 2][i % 2 * 2 + j % 2] = multiply_pairs<T>(
            __byte_perm(pairs[j / 2], pairs[j / 2 + 2], j % 2 ? kHighHalves : kLowHalves),
            scales[i]);
      else
        w[i / 2][j / 2][j % 2 * 2 + i % 2] = multiply_pairs<T>(pairs[j], scales[i]);
  }
}

// The same for the other geometries. Each of four reads is eight steps of one output, or for
// `matmul` four outputs of each of two steps.
template <class T, Geometry kGeometry, int kRows, bool kTransposed>
FB_DEVICE void decode_cells(uint32_t (&w)[2][2][4], const Stage<kGeometry, kRows>& stage,
                            const PairTable& table, const ByteLevels& bytes, int warp, int lane,
                            int quarter) {
  const int first = (kTransposed ? quarter : warp) * kLanes, across = kTransposed ? warp : quarter;
  const int g = lane / 4, t = lane % 4, cell = 2 * across + (kTransposed ? g / 4 : t / 2);
  auto piece = [&](int line, int index) {
    return &stage.codes[first + line][code_piece<kGeometry, kTransposed>(line, index)];
  };
  uint32_t nibbles[4];
  if (kGeometry == kBlock4)
    load_matrices<kTransposed>(nibbles, shared_address(piece(lane, across)));
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint4 four = reinterpret_cast<const uint4&>(stage.scales[cell_place<kTransposed>(
        cell, first + (kTransposed ? i / 2 * 16 + 2 * t : 4 * g))]);
    const uint32_t cells[] = {four.x, four.y, four.z, four.w};
    uint2 eight = {};
    if constexpr (kGeometry == kBlock8 && kTransposed)
      eight = {reinterpret_cast<const uint32_t*>(piece(8 * i + 2 * t, cell))[g % 4],
               reinterpret_cast<const uint32_t*>(piece(8 * i + 2 * t + 1, cell))[g % 4]};
    else if constexpr (kGeometry == kBlock8)
      eight = reinterpret_cast<const uint2*>(piece(8 * i + g, cell))[t % 2];
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; j++)
      pairs[j] = scaled_pair<T>(kGeometry == kBlock4
                                    ? table.pair(nibbles[i], PairTable::selector(j))
                                    : bytes.pair<T>(eight.x, eight.y, ByteLevels::selector(2 * j)),
                                cells[kTransposed ? i % 2 * 2 + j / 2 : i]);
#pragma unroll
    for (int j = 0; j < 4; j++)
      if constexpr (kTransposed)
        w[j / 2][i / 2][i % 2 * 2 + j % 2] =
            __byte_perm(pairs[j / 2], pairs[j / 2 + 2], j % 2 ? kHighHalves : kLowHalves);
      else
        w[i / 2][j / 2][j % 2 * 2 + i % 2] = pairs[j];
  }
}

template <class T, Geometry kGeometry, int kRows, bool kTransposed>
FB_DEVICE void accumulate(float (&sums)[kRows / 8][2][4], const Stage<kGeometry, kRows>& stage,
                          const PairTable& table, const ByteLevels& bytes, int team, int warp,
                          int lane) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    uint32_t w[2][2][4];
    if constexpr (kGeometry == kFlat4)
      decode<T, kRows, kTransposed>(w, stage, table, warp, lane, 2 * team + half);
    else
      decode_cells<T, kGeometry, kRows, kTransposed>(w, stage, table, bytes, warp, lane,
                                                     2 * team + half);
    const int row = kTransposed ? lane % 8 : lane / 4;
    const uint4* inputs =
        &stage.inputs[team][row][input_piece(row, half * 4 + (kTransposed ? lane / 8 : lane % 4))];
#pragma unroll
    for (int r = 0; r < kRows / 8; r++, inputs += 8 * 8) {
      uint32_t x[4];
      if constexpr (kTransposed) {
        load_matrices(x, shared_address(inputs));
      } else {
        const uint4 eight = *inputs;
        x[0] = eight.x, x[1] = eight.y, x[2] = eight.z, x[3] = eight.w;
      }
#pragma unroll
      for (int i = 0; i < 4; i++)
        mma<T>(sums[r][i % 2], w[i % 2][i / 2], x[i / 2 * 2], x[i / 2 * 2 + 1]);
    }
  }
}

#endif

template <class T, Geometry kGeometry, int kRows, bool kTransposed>
__global__ __launch_bounds__(kThreads, 1) void multiply(const __grid_constant__ Arguments a) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) uint8_t memory[];
  float* nested_table = reinterpret_cast<float*>(memory + PairTable::kBytes);
  Stage<kGeometry, kRows>* stages =
      reinterpret_cast<Stage<kGeometry, kRows>*>(memory + kTablesBytes<kGeometry>);
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes % kTeamWarps;
  const int team = threadIdx.x / kLanes / kTeamWarps;
  const Tiling::Place place = a.tiling.place();
  wait_for_previous_kernel();
  const Slot slot = find_slot(a.p, place.slot, kRows);
  if (!slot.count) return;
  const int steps = slot.expert < 0 ? 0 : (int(a.p.inputs) + kDepth - 1) / kDepth;
  const int begin = a.tiling.share(steps, place.split),
            end = a.tiling.share(steps, place.split + 1);

  Loader<T, kGeometry, kRows, kTransposed> loader = {a, slot, int(place.tile) * kOutputs};
  float offset = 0, level = 0;
  if (kGeometry == kFlat4 && a.scales.nested_scales)
    offset = *a.scales.nested_offset, level = a.scales.nested_table[threadIdx.x];
  if (begin < end) loader.start(begin);
  for (int i = 0; i < a.ring - 1; i++) {
    if (begin + i < end) loader.copy(stages[i], begin + i);
    commit_copies();
  }
  if (kGeometry != kBlock8) PairTable::fill<T>(memory, a.levels, kThreads);
  if (kGeometry == kFlat4) nested_table[threadIdx.x] = level;
  __syncthreads();
  // And asks for those of the next step.
  auto store_scales = [&](Stage<kGeometry, kRows>& stage, int step) {
    if constexpr (kGeometry == kFlat4) {
      loader.store_scale(stage, nested_table, offset);
      if (step + 1 < end) loader.fetch_scale(step + 1);
    } else if (step < end) {
      loader.store_cells(stage, step);
    }
  };
  store_scales(stages[0], begin);

  const PairTable table(memory);
  float sums[kRows / 8][2][4] = {};
  for (int step = begin; step < end; step++) {
    auto stage = [&](int ahead) -> Stage<kGeometry, kRows>& {
      return stages[(step - begin + ahead) & (a.ring - 1)];
    };
    a.ring == kDeepRing ? wait_copies<kDeepRing - 2>() : wait_copies<0>();
    __syncthreads();
    if (step + a.ring - 1 < end) loader.copy(stage(a.ring - 1), step + a.ring - 1);
    commit_copies();
    accumulate<T, kGeometry, kRows, kTransposed>(sums, stage(0), table, a.format.bytes, team, warp,
                                                 lane);
    store_scales(stage(1), step + 1);
  }

  // Each team hands the other half of its rows over, through memory that is now free.
  float4* handed = reinterpret_cast<float4*>(memory);
  static_assert(kRows / 8 * kThreads * sizeof(float4) <= PairTable::kBytes);
  auto four = [&](int r, int odd) {
    const float (&s)[2][4] = sums[r];
    return odd ? float4{s[0][1], s[0][3], s[1][1], s[1][3]}
               : float4{s[0][0], s[0][2], s[1][0], s[1][2]};
  };
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows / 8; r++) handed[r * kThreads + threadIdx.x] = four(r, !team);
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows / 8; r++) {
    const float4 mine = four(r, team), theirs = handed[r * kThreads + (threadIdx.x ^ kThreads / 2)];
    const int row = r * 8 + lane % 4 * 2 + team;
    if (row < slot.count)
      deliver(a.p, a.tiling.splits, place.split, slot.first + row,
              loader.output + warp * kLanes + lane / 4 * 4,
              {mine.x + theirs.x, mine.y + theirs.y, mine.z + theirs.z, mine.w + theirs.w});
  }
#endif
}

template <Geometry kGeometry, int kRows, bool kTransposed>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  const bool has_room =
      device_of(context->target).shared_bytes >= shared_bytes(kGeometry, kRows, kDeepRing);
  const Arguments a = {reinterpret_cast<const uint4*>(weight.parts[FB_CODES]),
                       kernel_levels(plan),
                       shift_of(weight.blocksize) - kUnitShift,
                       int(weight.cols / kUnit),
                       has_room ? kDeepRing : kShallowRing,
                       Tiling(plan, kOutputs, kRows, plan->tuning[kSplits]),
                       Scales(weight),
                       Product(plan, operands),
                       block_format(plan),
                       block_parts(plan)};
  FB_TRY(with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch_overlapped<multiply<decltype(element), kGeometry, kRows, kTransposed>>(
        context, a.tiling.blocks(), kThreads, shared_bytes(kGeometry, kRows, a.ring), 1, a);
  }));
  return add_partials(context, plan, operands);
}

template <Geometry kGeometry>
Launcher* instance_for(const fb_plan* plan) {
  constexpr Launcher* kStarts[2][2] = {{start<kGeometry, 32, false>, start<kGeometry, 32, true>},
                                       {start<kGeometry, 64, false>, start<kGeometry, 64, true>}};
  return kStarts[plan->tuning[kTileRows] == 64][plan->product == FB_MATMUL];
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  Launcher* const instances[] = {instance_for<kFlat4>(plan), instance_for<kBlock4>(plan),
                                 instance_for<kBlock8>(plan)};
  return instances[geometry_of(plan->weight)](context, plan, operands);
}

}  // namespace fb::mma_ring
