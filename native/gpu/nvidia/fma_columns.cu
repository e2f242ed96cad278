// `matmul` for one 16-bit row at a time, in kFlat4: the GEMV of experts that are stored transposed.
//
// A warp reads 512 adjacent bytes of a weight's row, so a lane has 32 outputs that share one scale.
// The scale multiplies the element of x, which leaves a look-up and two multiply-adds for each
// byte. Warps share out the rows, eight in flight each, and blocks split K through workspace.
#include "gpu/kernels.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/pair_table.cuh"
#include "gpu/tiling.cuh"

namespace fb::fma_columns {
namespace {

constexpr int kThreads = kWarps * kLanes;
[[maybe_unused]] constexpr int kEach = kOutputs / kLanes, kInFlight = kDepth / kWarps;
static_assert(kWarps * kOutputs * sizeof(float) == PairTable::kBytes);

struct Arguments {
  const uint4* codes;
  Levels levels;
  Scales scales;
  int block_shift;
  Product p;
  Tiling tiling;
};

template <class T, bool kNested>
__global__ __launch_bounds__(kThreads, 2) void multiply(const __grid_constant__ Arguments a) {
#if __CUDA_ARCH__ >= 800
  __shared__ __align__(128) float memory[PairTable::kBytes / sizeof(float)];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const Tiling::Place place = a.tiling.place();
  PairTable::fill<T>(memory, a.levels, kThreads);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Slot slot = find_slot(a.p, place.slot, 1);
  if (!slot.count) return;
  const int64_t column = fb_min(int64_t(place.tile) * kOutputs + lane * kEach, a.p.outputs - kEach);
  const int begin = int(a.tiling.share(a.p.inputs, place.split));
  const int end = slot.expert < 0 ? 0 : int(a.tiling.share(a.p.inputs, place.split + 1));
  const T* x = static_cast<const T*>(a.p.x) + slot.first * a.p.inputs;
  const float offset = kNested ? *a.scales.nested_offset : 0;
  __syncthreads();

  const PairTable table(memory);
  float sums[kEach] = {};
#pragma unroll 1
  for (int first = begin + warp; first < end; first += kDepth) {
    uint4 codes[kInFlight];
    StoredScale<kNested> scales[kInFlight];
    T inputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int row = min(first + i * kWarps, end - 1);
      const uint64_t element = (slot.expert * a.p.n + row) * a.p.outputs + column;
      codes[i] = a.codes[element / kEach], inputs[i] = x[row];
      scales[i].fetch(a.scales, element >> a.block_shift);
      if (row + kDepth < end) {  // so that memory is busy while these are multiplied
        const uint64_t next = element + kDepth * a.p.outputs;
        prefetch_l2(a.codes + next / kEach);
        if (!kNested) prefetch_l2(a.scales.plain() + (next >> a.block_shift));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      if (first + i * kWarps >= end) break;
      const float factor = to_float(inputs[i]) * scales[i].decode(a.scales.nested_table, offset);
      const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
      for (int byte = 0; byte < kEach / 2; byte++) {
        const float2 two =
            unpack_pair<T>(table.pair(words[byte / 4], PairTable::selector(byte % 4)));
        sums[2 * byte] = fmaf(two.x, factor, sums[2 * byte]);
        sums[2 * byte + 1] = fmaf(two.y, factor, sums[2 * byte + 1]);
      }
    }
  }

  // The table makes way for [warp][four of a lane][lane], which is free of bank conflicts.
  float4* parts = reinterpret_cast<float4*>(memory);
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; i += 4)
    parts[warp * kThreads + i / 4 * kLanes + lane] = {sums[i], sums[i + 1], sums[i + 2],
                                                      sums[i + 3]};
  __syncthreads();
  float4 total = {};
#pragma unroll
  for (int other = 0; other < kWarps; other++) {
    const float4 part = parts[other * kThreads + threadIdx.x];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  deliver(a.p, a.tiling.splits, place.split, slot.first,
          int64_t(place.tile) * kOutputs + lane * kEach + warp * 4, total);
#endif
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  const Arguments a = {reinterpret_cast<const uint4*>(weight.parts[FB_CODES]),
                       Levels(weight),
                       Scales(weight),
                       shift_of(weight.blocksize),
                       Product(plan, operands),
                       Tiling(plan, kOutputs, 1, plan->tuning[kSplits])};
  FB_TRY(with_16bit_dtype(plan->dtype, [&](auto element) {
    using T = decltype(element);
    const unsigned blocks = a.tiling.blocks();
    return weight.nested_blocksize
               ? launch_overlapped<multiply<T, true>>(context, blocks, kThreads, 0, 1, a)
               : launch_overlapped<multiply<T, false>>(context, blocks, kThreads, 0, 1, a);
  }));
  return add_partials(context, plan, operands);
}

}  // namespace fb::fma_columns
