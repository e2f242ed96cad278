// GEMV: `matmul` for a few 16-bit rows and kBlock4, with nothing transposed.
//
// A lane takes one unit of two rows of the weight, so it needs no scales but those that it fetched.
// The table gives two adjacent outputs where mma expects two steps along K. So each element of x is
// paired with a zero, in both orders, and mma's eight columns serve four rows of x. Warps share out
// K, and split-K across blocks goes through workspace.
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/pair_table.cuh"
#include "gpu/tiling.cuh"

namespace fb::mma_columns {
namespace {

constexpr int kStepRows = kDepth / kWarps, kThreads = kWarps * kLanes;
constexpr int kUnitPieces = kUnitBytes<kBlock4> / 16, kRowPieces = kOutputs / kUnit * kUnitPieces;

// A warp's own.
union Buffers {
  uint4 codes[2][kStepRows][kRowPieces];
  float4 sums[2][kOutputs / 4];  // two rows at a time
};

struct Shared {
  uint8_t pairs[PairTable::kBytes];
  Buffers of_warp[kWarps];
};
static_assert(sizeof(Shared) == kSharedBytes);

struct Arguments {
  const uint4* codes;
  Levels levels;
  BlockFormat format;
  BlockParts parts;
  Product p;
  Tiling tiling;
};

#if __CUDA_ARCH__ >= 800

constexpr int kFours = kUnit / 4;  // of outputs, for each lane

// Of a row's pieces, by the pair of rows, against bank conflicts.
FB_DEVICE int swizzle(int pair) { return pair % 2 + pair / 2 * 4; }

// Lane 4g + t has unit g of the rows 2t and 2t + 1. Its sums are that unit of x's row t.
template <class T>
FB_DEVICE void accumulate(float (&sums)[kFours][4], const uint4 (&codes)[kStepRows][kRowPieces],
                          const uint32_t (&cells)[2][kCells], const PairTable& table, uint32_t x) {
  const int g = threadIdx.x % kLanes / 4, t = threadIdx.x % 4;
  const uint32_t first = __byte_perm(x, 0, g % 2 ? 0x1044 : 0x4410),
                 second = __byte_perm(x, 0, g % 2 ? 0x3244 : 0x4432);
#pragma unroll
  for (int piece = 0; piece < kUnitPieces; piece++) {
    const int at = (g * kUnitPieces + piece) ^ swizzle(t);
    const uint4 a = codes[2 * t][at], b = codes[2 * t + 1][at];
    const uint32_t words[2][4] = {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
#pragma unroll
    for (int i = 0; i < kFours / kUnitPieces; i++) {
      const int four = piece * kFours / kUnitPieces + i;
      uint32_t w[4];
#pragma unroll
      for (int j = 0; j < 4; j++)
        w[j] =
            scaled_pair<T>(table.pair(words[j / 2][i / 2], PairTable::selector(i % 2 * 2 + j % 2)),
                           cells[j / 2][four * kCells / kFours]);
      mma<T>(sums[four], w, first, second);
    }
  }
}

// Over the warps, in order.
FB_DEVICE void add_up(const float (&sums)[kFours][4], Shared& shared, const Arguments& a,
                      Tiling::Place place, Slot slot) {
  const int g = threadIdx.x % kLanes / 4, t = threadIdx.x % 4;
  for (int pair = 0; 2 * pair < slot.count; pair++) {
    if (pair) __syncthreads();
    float4* mine = shared.of_warp[threadIdx.x / kLanes].sums[t % 2] + g * kFours;
    if (t / 2 == pair && t < slot.count)
#pragma unroll
      for (int i = 0; i < kFours; i++)
        store_vector(reinterpret_cast<float*>(mine + (i ^ g)), sums[i]);
    __syncthreads();
    const int row = threadIdx.x / (kOutputs / 4), four = threadIdx.x % (kOutputs / 4);
    if (row >= min(2, slot.count - 2 * pair)) continue;
    float4 total = {};
#pragma unroll
    for (const Buffers& each : shared.of_warp) {
      const float4 part = each.sums[row][four ^ four / kFours];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const int64_t m = slot.first + 2 * pair + row, col = place.tile * kOutputs + four * 4;
    if (a.tiling.splits == 1)
      a.p.finish(m, col, total);
    else if (col < a.p.outputs)
      *reinterpret_cast<float4*>(a.p.partials + (place.split * a.p.m + m) * a.p.outputs + col) =
          total;
  }
}

#endif

template <class T>
__global__ __launch_bounds__(kThreads, 1) void multiply(const __grid_constant__ Arguments a) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(256) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int g = lane / 4, t = lane % 4;
  const Tiling::Place place = a.tiling.place();
  const Slot slot = plain_slot(a.p, place.slot, kRows);
  auto first_row = [&](uint32_t split) {
    return int(a.tiling.share(a.p.n / kStepRows, split)) * kStepRows;
  };
  int row = first_row(place.split) + warp * kStepRows;
  const int end = first_row(place.split + 1), unit = place.tile * (kOutputs / kUnit);

  // Past the last column a lane reads the last again, for sums that are never stored.
  const uint32_t row_pieces = (a.parts.last_unit + 1) * kUnitPieces;
  const uint32_t my_piece =
      lane / kRowPieces * row_pieces + min(unit * kUnitPieces + lane % kRowPieces, row_pieces - 1);
  auto source = [&](int first, int pair) {
    return a.codes + ((first + 2 * pair) * row_pieces + my_piece);
  };
  auto& buffers = shared.of_warp[warp].codes;
  auto copy = [&](int first, int buffer) {
    if (first < end)
#pragma unroll
      for (int pair = 0; pair < kStepRows / 2; pair++)
        copy_async<16>(shared_address(buffers[buffer][2 * pair] + (lane ^ swizzle(pair))),
                       source(first, pair));
    commit_copies();
  };
  auto places = [&](int first) {
    return
        [&, first](int i) { return UnitPlace(a.format, a.parts, 0, first + 2 * t + i, unit + g); };
  };
  const T* my_x = static_cast<const T*>(a.p.x) + (slot.first + g / 2) * a.p.inputs + 2 * t;
  auto fetch_x = [&](int first) {
    return first < end && g / 2 < slot.count
               ? load_word(reinterpret_cast<const uint32_t*>(my_x + first))
               : 0;
  };

  // Memory works on the first step while the kernel ahead finishes.
  if (row < end) {
    prefetch_factors(a.format, a.parts, places(row)(g % 2));
    prefetch_l2(source(row, t));
  }
  PairTable::fill<T>(shared.pairs, a.levels, kThreads);
  wait_for_previous_kernel();
  let_next_kernel_start();
  [[maybe_unused]] FactorLoader<kBlock4, 2> loader;  // CUDA 11.8 overlooks its use
  loader.start(a.format, a.parts, places(row));
  uint32_t coming = fetch_x(row);
  copy(row, 0);
  __syncthreads();

  const PairTable table(shared.pairs);
  float sums[kFours][4] = {};
  for (int buffer = 0; row < end; row += kDepth, buffer ^= 1) {
    copy(row + kDepth, buffer ^ 1);
    uint32_t cells[2][kCells], x = coming;
    pin(x);
    loader.template advance<T>(a.format, a.parts, places(row + kDepth), cells);
    coming = fetch_x(row + kDepth);
    wait_copies<1>();
    __syncwarp();
    accumulate<T>(sums, buffers[buffer], cells, table, x);
    __syncwarp();
  }
  add_up(sums, shared, a, place, slot);
#endif
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Arguments a = {reinterpret_cast<const uint4*>(plan->weight->parts[FB_CODES]),
                       kernel_levels(plan),
                       block_format(plan),
                       block_parts(plan),
                       Product(plan, operands),
                       Tiling(plan, kOutputs, kRows, plan->tuning[kSplits])};
  FB_TRY(with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch_overlapped<multiply<decltype(element)>>(context, a.tiling.blocks(), kThreads,
                                                          kSharedBytes, 1, a);
  }));
  return add_partials(context, plan, operands);
}

}  // namespace fb::mma_columns
