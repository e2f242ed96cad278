// `linear` for a few 16-bit rows at the speed of memory, on the stored 4-bit layout.
//
// The weights are mma's 16-row operand and x its 8-column one. A warp holds 256 steps of x in
// registers and runs down its block's outputs, 16 at a time, streaming codes through two buffers of
// its own. Warps share out the sum, so they meet no barrier until their parts are added.
// A sum may run in any order if x follows it, so each lane takes eight adjacent weights and nothing
// is repacked. The float32 scale multiplies a block's partial sum, never a rounded weight.
#include "gpu/kernels.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/pair_table.cuh"
#include "gpu/product.cuh"

namespace fb::mma_rows {
namespace {

[[maybe_unused]] constexpr int kUnits = kDepth / kUnit;
constexpr int kLineBytes = kDepth / 2;
constexpr int kBufferBytes = kOutputStep * kLineBytes;  // 16-byte pieces, swizzled by the row
constexpr int kTablesBytes = PairTable::kBytes + FB_TABLE_LEVELS * sizeof(float);
static_assert(shared_bytes(1, 0, 0, 0) == kTablesBytes + 2 * kBufferBytes);

struct Arguments {
  Product p;
  Scales scales;
  Tiling tiling;
  const uint8_t* codes;
  fb_format format;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
  int tile_outputs;
  int splits;     // warps along the sum
  int row_jump;   // 16 times the warps along the outputs
  int row_pairs;  // of x, for which partial sums have room
};

#if __CUDA_ARCH__ >= 800

// A warp's place in its block's weights: 16 rows from `row`, 4 units from `unit`.
struct Cursor {
  int row, unit;
};

// How a warp walks: down the rows, then on along the sum.
struct Walk {
  int first_row, rows, row_jump, units, unit_jump;

  FB_DEVICE Cursor after(Cursor at) const {
    const int row = at.row + row_jump;
    return row < rows ? Cursor{row, at.unit} : Cursor{first_row, at.unit + unit_jump};
  }
};

// Asks L2 for what the warps will take first, so memory is busy while the kernel ahead finishes.
FB_DEVICE void prefetch_start(const Arguments& a, int64_t first_row, int rows) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  if (threadIdx.x >= min(rows, a.row_jump)) return;
  const int bytes = min(a.row_units * (kUnit / 2), a.splits * kLineBytes);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                   a.codes + (first_row + threadIdx.x) * a.row_units * (kUnit / 2)),
               "r"(bytes));
#endif
}

template <class T, int kRowTiles>
FB_DEVICE void accumulate(float (&sums)[kRowTiles][4], uint32_t buffer, const PairTable& table,
                          const float (&scales)[2], const uint4 (&x)[kRowTiles][2 * kUnits]) {
#pragma unroll
  for (int unit = 0; unit < kUnits; unit++) {
    uint32_t codes[4];  // rows g and g + 8, for each half of the unit
    load_matrices(codes, buffer ^ unit * 32);
    const float upper = __shfl_sync(~0u, scales[0], unit, kUnits);
    const float lower = __shfl_sync(~0u, scales[1], unit, kUnits);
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
    for (int r = 0; r < kRowTiles; r++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        sums[r][i] = fmaf(partial[r][i], i < 2 ? upper : lower, sums[r][i]);
  }
}

// Partial sums lie as mma leaves them: [warp's split][16 outputs][output g][pair of rows].
FB_DEVICE void add_up(const Arguments& a, const float4* partials, int splits, const Slot& slot,
                      int64_t output, int outputs) {
  const int count = a.tile_outputs / 2 * a.row_pairs;
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    const int g = at / a.row_pairs, row = (at - g * a.row_pairs) * 2,
              col = g / 8 * kOutputStep + g % 8;
    if (col >= outputs) break;
    const bool lower = col + 8 < outputs;
    const float bias[] = {a.p.bias_at(output + col), lower ? a.p.bias_at(output + col + 8) : 0};
    float total[4] = {};
#pragma unroll 4
    for (int split = 0; split < splits; split++) {
      const float4 part = partials[split * count + at];
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (row + i % 2 < slot.count && (i < 2 || lower))
        store_any(a.p.y, a.p.dtype == FB_FLOAT16 ? FB_FLOAT16 : FB_BFLOAT16,
                  (slot.first + row + i % 2) * a.p.outputs + output + col + i / 2 * 8,
                  total[i] + bias[i / 2]);
  }
}

#endif

template <class T, int kRows, bool kNested>
__global__ __launch_bounds__(kMostWarps* kLanes,
                             1) void multiply(const __grid_constant__ Arguments a) {
#if __CUDA_ARCH__ >= 800
  constexpr int kRowTiles = kRows / 8;
  extern __shared__ __align__(128) uint8_t memory[];
  float* nested_table = reinterpret_cast<float*>(memory + PairTable::kBytes);
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int g = lane / 4, t = lane % 4, split = warp % a.splits;
  float4* partials =
      reinterpret_cast<float4*>(memory + kTablesBytes + blockDim.x / kLanes * 2 * kBufferBytes);
  const Tiling::Place place = a.tiling.place();
  const int64_t output = int64_t(place.tile) * a.tile_outputs;
  const int outputs = int(fb_min(a.tile_outputs, a.p.n - output));

  if (!a.p.groups) prefetch_start(a, output, outputs);
  PairTable::fill<T>(memory, a.format, blockDim.x);
  if (a.p.groups) wait_for_previous_kernel();  // for the offsets
  const Slot slot = find_slot(a.p, place.slot, kRows);
  if (!slot.count) return;
  const int units = slot.expert < 0 ? 0 : a.row_units, first_row = warp / a.splits * kOutputStep;
  const Walk walk = {first_row, outputs, a.row_jump, first_row < outputs ? units : 0,
                     a.splits * kUnits};
  const uint32_t first_unit = uint32_t(slot.expert * a.p.n + output) * a.row_units;

  // A lane copies one piece of every fourth row. What does not exist becomes zero.
  const uint32_t buffers = shared_address(memory + kTablesBytes + warp * 2 * kBufferBytes);
  const uint32_t copy_to = buffers + lane / 8 * kLineBytes + (lane % 8 ^ lane / 8) * 16;
  const uint8_t* copy_from =
      a.codes + (first_unit + uint64_t(lane / 8 * a.row_units)) * (kUnit / 2) + lane % 8 * 16;
  auto copy_codes = [&](Cursor at, uint32_t buffer) {
    const int rows = at.unit + lane % 8 / 2 < walk.units ? walk.rows - at.row - lane / 8 : 0;
    const uint32_t row_bytes = a.row_units * (kUnit / 2);
    const uint8_t* from = copy_from + (at.row * row_bytes + at.unit * (kUnit / 2));
#pragma unroll
    for (int i = 0; i < kOutputStep; i += 4, from += 4 * row_bytes)
      copy_async<16>((copy_to ^ i % 8 * 16) + buffer + i * kLineBytes, from, i < rows ? 16 : 0);
    commit_copies();
  };

  // Lane 4g + t fetches the scales of unit t in rows g and g + 8, or of the last that exists.
  StoredScale<kNested> stored[2];
  auto fetch_scales = [&](Cursor at) {
    if (at.unit >= walk.units) return;
    const uint32_t unit = first_unit + min(at.unit + t, walk.units - 1);
#pragma unroll
    for (int half = 0; half < 2; half++)
      stored[half].fetch(
          a.scales,
          (unit + min(at.row + half * 8 + g, walk.rows - 1) * a.row_units) >> a.unit_shift);
  };

  uint4 x[kRowTiles][2 * kUnits];
  const T* my_x = static_cast<const T*>(a.p.x) + (slot.first + g) * a.p.inputs + t * kPiece;
  auto fetch_x = [&](int unit) {
#pragma unroll
    for (int r = 0; r < kRowTiles; r++) {
      const int count = r * 8 + g < slot.count ? walk.units - unit : 0;
      const uint4* first =
          reinterpret_cast<const uint4*>(my_x + (r * 8 * a.row_units + unit) * kUnit);
#pragma unroll
      for (int i = 0; i < 2 * kUnits; i++) x[r][i] = i / 2 < count ? first[4 * i] : uint4{};
    }
  };

  Cursor now = {first_row, split * kUnits}, next = walk.after(now);
  wait_for_previous_kernel();
  let_next_kernel_start();
  copy_codes(now, 0);
  fetch_scales(now);
  fetch_x(now.unit);
  float offset = 0, level = 0;
  if (kNested)
    offset = *a.scales.nested_offset, level = a.scales.nested_table[threadIdx.x % FB_TABLE_LEVELS];
  copy_codes(next, kBufferBytes);
  if (kNested && threadIdx.x < FB_TABLE_LEVELS) nested_table[threadIdx.x] = level;
  __syncthreads();

  const PairTable table(memory);
  const uint32_t read_from = buffers + lane % 16 * kLineBytes + (lane / 16 ^ lane % 8) * 16;
  float4* my_partials = partials + (split * (a.tile_outputs / 2) + g) * a.row_pairs + t;
  for (uint32_t buffer = 0; now.unit < walk.units; buffer ^= kBufferBytes) {
    const float scales[] = {stored[0].decode(nested_table, offset),
                            stored[1].decode(nested_table, offset)};
    fetch_scales(next);
    float4* mine = my_partials + now.row / 2 * a.row_pairs;
    float sums[kRowTiles][4] = {};
#pragma unroll
    for (int r = 0; r < kRowTiles; r++)
      if (now.unit >= walk.unit_jump && r * 4 + t < a.row_pairs)
        load_vector(reinterpret_cast<const float*>(mine + r * 4), sums[r]);
    wait_copies<1>();
    __syncwarp();
    accumulate<T>(sums, read_from + buffer, table, scales, x);
#pragma unroll
    for (int r = 0; r < kRowTiles; r++)
      if (r * 4 + t < a.row_pairs) store_vector(reinterpret_cast<float*>(mine + r * 4), sums[r]);
    // Loads return in order, so x is asked for ahead of codes that are needed later.
    if (next.unit != now.unit) fetch_x(next.unit);
    now = next, next = walk.after(next);
    __syncwarp();
    copy_codes(next, buffer);
  }
  wait_copies<0>();
  __syncthreads();
  add_up(a, partials, units ? a.splits : 0, slot, output, outputs);
#endif
}

template <int kRows, bool kNested>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  const int outputs = plan->tuning[kTileOutputs], splits = plan->tuning[kSplits],
            warps = plan->tuning[kWarps];
  const int rows = int(fb_min(plan->m, kRows));
  const Arguments a = {Product(plan, operands),
                       Scales(weight),
                       Tiling(plan, outputs, kRows, 1),
                       reinterpret_cast<const uint8_t*>(weight.codes),
                       weight.format,
                       shift_of(weight.blocksize) - kUnitShift,
                       int(weight.cols / kUnit),
                       outputs,
                       splits,
                       warps / splits * kOutputStep,
                       (rows + 1) / 2};
  return with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch_overlapped<multiply<decltype(element), kRows, kNested>>(
        context, a.tiling.blocks(), warps * kLanes, shared_bytes(warps, splits, outputs, rows), 1,
        a);
  });
}

template <int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return (plan->weight->nested_blocksize ? start<kRows, true> : start<kRows, false>)(context, plan,
                                                                                     operands);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return plan->tuning[kTileRows] == 8 ? start<8>(context, plan, operands)
                                      : start<16>(context, plan, operands);
}

}  // namespace fb::mma_rows
