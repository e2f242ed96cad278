// `linear` for a few 16-bit rows at the speed of memory, on the stored layout.
//
// The weights are mma's 16-row operand and x its 8-column one. A warp holds 256 steps of x in
// registers and runs down its block's outputs, 16 at a time, streaming codes and scales through two
// buffers of its own. Warps share out the sum, so they meet no barrier until their parts are added.
// A sum may run in any order if x follows it, so each lane takes eight adjacent weights and nothing
// is repacked. In kFlat4 the float32 scale multiplies a block's partial sum, never a rounded
// weight. Other blocks may be narrower than one mma, so their weights are scaled before it.
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/mma_gate.cuh"
#include "gpu/nvidia/mma_stream.cuh"
#include "gpu/tiling.cuh"

namespace fb::mma_rows {
namespace {

static_assert(shared_bytes(kFlat4, 1, 0, 0, 0) ==
              PairTable::kBytes + FB_TABLE_LEVELS * sizeof(float) + 2 * sizeof(Buffer<kFlat4>));
static_assert(shared_bytes(kBlock4, 1, 0, 0, 0) ==
              PairTable::kBytes + 2 * sizeof(Buffer<kBlock4>) + sizeof(WarpCells));

// Sibling weights share a launch. Each has its own arguments, and a run of the blocks.
struct Siblings {
  Arguments each[1 + FB_MOST_SIBLINGS];
  uint32_t first_block[1 + FB_MOST_SIBLINGS];
  BlockFormat format;  // one for all, so that its constants need no registers
  Gate gate;
  int gate_place;  // in shared memory, of a vector for each thread
};

#if __CUDA_ARCH__ >= 800

// Those that run together share their weights. With groups, a block takes every gridDim.x-th.
struct Tile {
  Slot slot;
  int output;
  int outputs;  // not positive past the last tile
  bool is_last;
};

// Only the device knows how many experts are active. It cuts them to just fill whole waves.
FB_DEVICE int outputs_to_fill(const Arguments& a, uint32_t slots) {
  constexpr float kSlack = 1e-3f;  // for the quick division
  const float n = a.p.n, blocks = gridDim.x;
  const float fewest = ceilf(__fdividef(n, a.tile_outputs) - kSlack);
  const float waves = ceilf(__fdividef(fewest * slots, blocks) - kSlack);
  const float tiles = floorf(__fdividef(waves * blocks, slots) + kSlack);
  const int steps = ceilf(__fdividef(n, tiles * kOutputStep) - kSlack);
  return min(max(steps, 1), a.tile_outputs / kOutputStep) * kOutputStep;
}

template <int kRows, bool kGrouped>
FB_DEVICE Tile find_tile(const Arguments& a, uint32_t index) {
  if constexpr (kGrouped) {
    ExpertSlots experts(a.p, kRows);
    const uint32_t slots = min(max(experts.count(), 1u), a.slots), tile = index / slots;
    const int size = outputs_to_fill(a, slots), output = tile * size, left = int(a.p.n) - output;
    const uint32_t slot = index - tile * slots;
    return {experts.find(slot), output, min(size, left), (slot + gridDim.x) / slots * size >= left};
  } else {
    const uint32_t tile = a.slots == 1 ? index : index / a.slots;
    const int output = tile * a.tile_outputs;
    return {plain_slot(a.p, index - tile * a.slots, kRows), output,
            min(a.tile_outputs, int(a.p.n) - output), true};
  }
}

template <class T, int kRowTiles>
FB_DEVICE void accumulate(float (&sums)[kRowTiles][4], const Buffer<kFlat4>& buffer, int lane,
                          const PairTable& table, const uint4 (&x)[kRowTiles][2 * kUnits]) {
  const uint32_t first =
      shared_address(buffer.codes[lane % 8 * 2 + lane / 8 % 2]) + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int unit = 0; unit < kUnits; unit++) {
    uint32_t codes[4];  // the lane's two outputs, for each half of the unit
    load_matrices(codes, first ^ unit * kUnitBytes<kFlat4>);
    float partial[kRowTiles][4] = {};
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const int half = step / 2, byte = step % 2 * 2;
      uint32_t w[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        w[i] = table.pair(codes[2 * half + i % 2], PairTable::selector(byte + i / 2));
#pragma unroll
      for (int r = 0; r < kRowTiles; r++) {
        const uint4& eight = x[r][2 * unit + half];
        mma<T>(partial[r], w, byte ? eight.z : eight.x, byte ? eight.w : eight.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 two =
          reinterpret_cast<const float2*>(buffer.scales[i / 2])[lane / 4 * 2 + unit / 2];
#pragma unroll
      for (int r = 0; r < kRowTiles; r++)
        sums[r][i] = fmaf(partial[r][i], unit % 2 ? two.y : two.x, sums[r][i]);
    }
  }
}

template <class T, Geometry kGeometry, int kRowTiles>
FB_DEVICE void accumulate_scaled(float (&sums)[kRowTiles][4], const Buffer<kGeometry>& buffer,
                                 LaneCells step_cells, int lane, const PairTable& table,
                                 const ByteLevels& bytes, const uint4 (&x)[kRowTiles][2 * kUnits]) {
  const int g = lane / 4, t = lane % 4;
  const uint32_t first =
      shared_address(buffer.codes[lane % 8 * 2 + lane / 8 % 2]) + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int unit = 0; unit < kUnits; unit++) {
    // A lane's eight columns lie in the even or the odd cells of a unit.
    const uint4 four = step_cells.at(unit, t / 2);
    const uint32_t cells[] = {four.x, four.y, four.z, four.w};
    uint32_t nibbles[4];  // like the cells: the lane's two outputs, for each half of the unit
    if constexpr (kGeometry == kBlock4) load_matrices(nibbles, first ^ unit * kUnitBytes<kBlock4>);
    auto weights = [&](int i, int pair) {
      if constexpr (kGeometry == kBlock4) {
        return scaled_pair<T>(table.pair(nibbles[i], PairTable::selector(pair)), cells[i]);
      } else {
        const uint2 eight = reinterpret_cast<const uint2*>(
            buffer.codes[2 * g + i % 2])[((2 * unit + i / 2) ^ g % 4) * 4 + t];
        return scaled_pair<T>(bytes.pair<T>(eight.x, eight.y, ByteLevels::selector(2 * pair)),
                              cells[i]);
      }
    };
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const int half = step / 2, pair = step % 2 * 2;
      uint32_t w[4];
#pragma unroll
      for (int i = 0; i < 4; i++) w[i] = weights(2 * half + i % 2, pair + i / 2);
#pragma unroll
      for (int r = 0; r < kRowTiles; r++) {
        const uint4& eight = x[r][2 * unit + half];
        mma<T>(sums[r], w, pair ? eight.z : eight.x, pair ? eight.w : eight.y);
      }
    }
  }
}

// Uses x, so that it has arrived. Its loads share a scoreboard with those of the scales, and the
// first mma of every step would otherwise wait for the next step's.
template <int kRowTiles>
FB_DEVICE void wait_for(uint4 (&x)[kRowTiles][2 * kUnits], uint32_t zero) {
#pragma unroll
  for (int i = 0; i < kRowTiles * 2 * kUnits; i++) {
    uint4& eight = x[i / (2 * kUnits)][i % (2 * kUnits)];
    eight = {eight.x ^ zero, eight.y ^ zero, eight.z ^ zero, eight.w ^ zero};
  }
}

// Partial sums lie as mma leaves them: [split][16 outputs][8 rows][pair of outputs][pair of rows].
template <class T, int kRowTiles>
FB_DEVICE void add_up(const Arguments& a, const float4* partials, int pair_shift, int splits,
                      const Tile& tile) {
  const int count = a.tile_outputs / 2 * kRowTiles << pair_shift;
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    const uint32_t pair = at >> pair_shift;
    const int row = pair / 8 % kRowTiles * 8 + (at - (pair << pair_shift)) * 2,
              col = pair / (8 * kRowTiles) * kOutputStep + pair % 8 * 2;
    if (col >= tile.outputs) break;
    const bool both = col + 1 < tile.outputs;
    float bias[2] = {};
    if (a.p.bias)
      bias[0] = a.p.bias_at(tile.output + col), bias[1] = a.p.bias_at(tile.output + col + both);
    float total[4] = {};
#pragma unroll
    for (int split = 0; split < kMostWarps; split++) {
      const float4 part = split < splits ? partials[split * count + at] : float4{};
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    T* y = static_cast<T*>(a.p.y) + (tile.slot.first + row) * a.p.outputs + tile.output + col;
#pragma unroll
    for (int i = 0; i < 2; i++, y += a.p.outputs) {
      const uint32_t bits = pack_pair<T>(total[i] + bias[0], total[i + 2] + bias[1]);
      if (row + i >= tile.slot.count) break;
      y[0].bits = bits;
      if (both) y[1].bits = bits >> 16;
    }
  }
}

#endif

template <class T, Geometry kGeometry, int kRows, bool kNested, bool kGrouped, bool kGated>
__global__ __launch_bounds__(kMostWarps* kLanes,
                             1) void multiply(const __grid_constant__ Siblings all) {
#if __CUDA_ARCH__ >= 800
  int sibling = 0;
#pragma unroll
  for (int i = 1; !kGrouped && i <= FB_MOST_SIBLINGS; i++)
    sibling += blockIdx.x >= all.first_block[i];
  const Arguments& a = all.each[sibling];
  constexpr int kRowTiles = kRows / 8;
  extern __shared__ __align__(128) uint8_t memory[];
  float* nested_table = reinterpret_cast<float*>(memory + PairTable::kBytes);
  constexpr bool kHasCells = kGeometry != kFlat4;
  using Codes = Buffer<kGeometry>;
  const int warps = blockDim.x / kLanes;
  Codes* buffers = reinterpret_cast<Codes*>(memory + kTablesBytes<kGeometry>);
  WarpCells* cells = reinterpret_cast<WarpCells*>(buffers + warps * 2);
  float4* partials = reinterpret_cast<float4*>(cells + (kHasCells ? warps : 0));
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int team = warp * a.team_factor >> 8, split = warp - team * a.splits;
  const int g = lane / 4, t = lane % 4, pair_shift = kRows > 8 ? 2 : a.pair_shift;
  if (kGrouped) {
    if (kGeometry != kBlock8) PairTable::fill<T>(memory, a.levels, blockDim.x);
    wait_for_previous_kernel();  // for the offsets
  }

  for (uint32_t index = blockIdx.x - all.first_block[sibling];; index += gridDim.x) {
    const Tile tile = find_tile<kRows, kGrouped>(a, index);
    if (kGrouped && tile.outputs <= 0) return;
    const bool idle = tile.slot.expert < 0 || team * kOutputStep >= tile.outputs;
    Stream<kGeometry, kNested> stream = {
        a,
        uint32_t(tile.slot.expert * int(a.p.n) + tile.output) * a.row_units,
        team * kOutputStep,
        tile.outputs,
        idle ? 0 : a.row_units,
        kGrouped ? tile.slot.expert : 0,
        tile.output};
    Cursor next = {stream.first_row, split * kUnits};
    if (!kGrouped) {
      if (kNested) stream.prefetch_nested_scales(warp, lane);
      if (kHasCells)
        prefetch_factors(all.format, a.parts, stream.places(all.format, next, lane)(lane / 2 % 2));
      stream.prefetch(warp, lane);
      if (kGeometry != kBlock8) PairTable::fill<T>(memory, a.levels, blockDim.x);
      wait_for_previous_kernel();
    }
    let_next_kernel_start();

    float offset = 0, level = 0;
    if (kNested) {
      offset = *a.scales.nested_offset;
      level = a.scales.nested_table[threadIdx.x % FB_TABLE_LEVELS];
    }
    uint32_t coming = shared_address(buffers + 2 * warp), spare = coming + sizeof(Codes);
    if (kNested) stream.fetch_nested(next, lane);
    if (kHasCells) stream.start_factors(all.format, next, lane);
    stream.copy(next, lane, coming);
    GateOperands<T> operands;
    if (kGated) operands.fetch(all.gate, next.unit, stream.units);
    if (kNested && threadIdx.x < FB_TABLE_LEVELS) nested_table[threadIdx.x] = level;
    __syncthreads();  // publishes the tables, and frees the last tile's partial sums

    const PairTable table(memory);
    [[maybe_unused]] const LaneCells my_cells(cells[warp], lane);
    const T* my_x = static_cast<const T*>(a.p.x) + (tile.slot.first + g) * a.p.inputs + t * kPiece;
    float4* my_partials =
        partials + ((split * (a.tile_outputs / 2) * kRowTiles + g) << pair_shift) + t;
    const bool has_room = t < 1 << pair_shift;
    while (next.unit < stream.units) {
      const int unit = next.unit;
      uint4 x[kRowTiles][2 * kUnits];
#pragma unroll
      for (int r = 0; r < kRowTiles; r++) {
        const int count = r * 8 + g < tile.slot.count ? stream.units - unit : 0;
        const uint4* first =
            reinterpret_cast<const uint4*>(my_x + (r * 8 * a.row_units + unit) * kUnit);
        if constexpr (kGated)
          first = t + operands.apply(all.gate, reinterpret_cast<uint4*>(memory + all.gate_place),
                                     a.p.x, unit, unit + a.splits * kUnits, stream.units);
#pragma unroll
        for (int i = 0; i < 2 * kUnits; i++) x[r][i] = i / 2 < count ? first[4 * i] : uint4{};
      }
      if (kHasCells) wait_for(x, a.zero);
      do {
        const Cursor now = next;
        const uint32_t current = coming;
        Codes& buffer = *static_cast<Codes*>(__cvta_shared_to_generic(current));
        next = stream.after(now), coming = spare, spare = current;
        if constexpr (kNested) {
          stream.decode_nested(lane, buffer, nested_table, offset);
          stream.fetch_nested(next, lane);
        }
        __syncwarp();
        // Loads return in order, so this follows x, which is needed sooner.
        stream.copy(next, lane, coming);
        if constexpr (kHasCells)
          stream.template advance_factors<T>(all.format, next, lane, my_cells);
        float4* mine = my_partials + (now.row / 2 * kRowTiles << pair_shift);
        float sums[kRowTiles][4] = {};
#pragma unroll
        for (int r = 0; r < kRowTiles; r++)
          if (unit >= a.splits * kUnits && has_room)
            load_vector(reinterpret_cast<const float*>(mine + r * kLanes), sums[r]);
        wait_copies<1>();
        __syncwarp();
        if constexpr (kHasCells)
          accumulate_scaled<T>(sums, buffer, my_cells, lane, table, all.format.bytes, x);
        else
          accumulate<T>(sums, buffer, lane, table, x);
#pragma unroll
        for (int r = 0; r < kRowTiles; r++)
          if (has_room) store_vector(reinterpret_cast<float*>(mine + r * kLanes), sums[r]);
      } while (next.unit == unit);
    }
    __syncthreads();
    add_up<T, kRowTiles>(a, partials, pair_shift, tile.slot.expert < 0 ? 0 : a.splits, tile);
    if (tile.is_last) return;
  }
#endif
}

Arguments arguments_of(const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  const int rows = plan->tuning[kTileRows], splits = plan->tuning[kSplits];
  return {reinterpret_cast<const uint4*>(weight.parts[FB_CODES]),
          kernel_levels(plan),
          shift_of(weight.blocksize) - kUnitShift,
          int(weight.cols / kUnit),
          uint32_t(fb_element_count(&weight) / (fb_is_4bit(&weight) ? 32 : 16) - 1),
          uint32_t(fb_element_count(&weight) / kUnit - 1),
          uint32_t(slot_count(plan, rows)),
          plan->tuning[kTileOutputs],
          splits,
          int(fb_ceil_div(256, splits)),
          plan->tuning[kWarps] / splits * kOutputStep,
          shift_of(row_pairs(plan->m, rows)),
          Scales(weight),
          block_parts(plan),
          Product(plan, operands),
          0};
}

int shared_bytes_of(const fb_plan* plan, bool is_gated) {
  const int warps = plan->tuning[kWarps];
  return shared_bytes(geometry_of(plan->weight), warps, plan->tuning[kSplits],
                      plan->tuning[kTileOutputs], row_pairs(plan->m, plan->tuning[kTileRows])) +
         is_gated * warps * kLanes * sizeof(uint4);
}

template <Geometry kGeometry, int kRows, bool kNested, bool kGrouped, bool kGated>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                Gate gate) {
  const int outputs = plan->tuning[kTileOutputs], warps = plan->tuning[kWarps];
  const Arguments first = arguments_of(plan, operands);
  Siblings all = {{first, first, first, first},
                  {0, UINT32_MAX, UINT32_MAX, UINT32_MAX},
                  block_format(plan),
                  gate,
                  shared_bytes_of(plan, false)};
  int64_t tiles = first.slots * fb_ceil_div(first.p.n, kGrouped ? kOutputStep : outputs);
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_plan alone = fb_sibling_plan(plan, i);
    fb_operands own = *operands;
    own.bias = reinterpret_cast<const void*>(plan->siblings[i].bias);
    own.y = reinterpret_cast<void*>(plan->siblings[i].y);
    all.each[i + 1] = arguments_of(&alone, &own);
    all.first_block[i + 1] = uint32_t(tiles);
    tiles += first.slots * fb_ceil_div(alone.weight->rows, outputs);
  }
  return with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch_overlapped<
        multiply<decltype(element), kGeometry, kRows, kNested, kGrouped, kGated>>(
        context, kGrouped ? striding_grid(context, tiles, 1) : unsigned(tiles), warps * kLanes,
        shared_bytes_of(plan, kGated), 1, all);
  });
}

template <int kRows, bool kGrouped, bool kGated = false>
auto instance_for(const fb_weight* weight) {
  const Geometry geometry = geometry_of(weight);
  if (geometry == kBlock4) return start<kBlock4, kRows, false, kGrouped, kGated>;
  if (geometry == kBlock8) return start<kBlock8, kRows, false, kGrouped, kGated>;
  return weight->nested_blocksize ? start<kFlat4, kRows, true, kGrouped, kGated>
                                  : start<kFlat4, kRows, false, kGrouped, kGated>;
}

template <int kRows>
auto instance_for(const fb_plan* plan) {
  return plan->groups ? instance_for<kRows, true>(plan->weight)
                      : instance_for<kRows, false>(plan->weight);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const auto instance =
      plan->tuning[kTileRows] == 8 ? instance_for<8>(plan) : instance_for<16>(plan);
  return instance(context, plan, operands, {});
}

bool takes_result(const fb_plan* plan, const fb_programs& programs, const void* x) {
  return fb_kernel_at(plan->kernel)->launch == run && plan->m == 1 && !plan->groups &&
         plan->tuning[kTileRows] == 8 && !plan->weight->format.permuted &&
         shared_bytes_of(plan, true) <= device_of(plan->target).shared_bytes &&
         gate_of(plan, programs, x).argument;
}

fb_status multiply_result(const fb_context* context, const fb_plan* plan,
                          const fb_programs& programs, bool keeps_x, const fb_operands* operands) {
  Gate gate = gate_of(plan, programs, operands->x);
  gate.keeps_x = keeps_x;
  return instance_for<8, false, true>(plan->weight)(context, plan, operands, gate);
}

bool joins(const fb_plan* plan) {
  for (int i = 0; i < plan->sibling_count; i++) {
    const fb_plan alone = fb_sibling_plan(plan, i);
    const BlockFormat ours = block_format(plan), theirs = block_format(&alone);
    if (instance_for<8>(&alone) != instance_for<8>(plan) || memcmp(&ours, &theirs, sizeof ours))
      return false;
  }
  return true;
}

}  // namespace fb::mma_rows
