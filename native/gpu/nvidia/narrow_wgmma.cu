// `linear` for tiles of 64 and 128 rows of x with any narrow decoder, on Hopper.
//
// The weights are wgmma's register operand. A warp keeps one band, and the steps of x that the
// bands share come through two stages of shared memory. A warpgroup waits for its own wgmma, since
// another has weights to multiply while it decodes. With few outputs, blocks split K through
// workspace.
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow_grids.cuh"
#include "gpu/nvidia/narrow_planes.cuh"
#include "gpu/nvidia/narrow_trellis.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

#if FB_HOPPER

// Partial sums lie as [split][row][output], padded against bank conflicts.
template <int kRows>
FB_DEVICE void add_up(const Product& p, const Slot& slot, const Shape& shape, int first_output,
                      int split, int band, const float (&sums)[kRows / 2], float* partials) {
  const int lane = threadIdx.x % kLanes, pitch = shape.bands * kBand + 4;
  float* mine = partials + (split * kRows + lane % 4 * 2) * pitch + band * kBand + lane / 4;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows / 2; i++) mine[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = sums[i];
  __syncthreads();
  const bool is_whole = gridDim.z == 1 && p.outputs % 4 == 0;
#pragma unroll 1
  for (int col = 4 * lane; col < shape.bands * kBand && first_output + col < p.outputs;
       col += 4 * kLanes) {
    float bias[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (is_whole) bias[i] = p.bias_at(first_output + col + i);
#pragma unroll 2
    for (int row = threadIdx.x / kLanes; row < slot.count; row += blockDim.x / kLanes) {
      float4 t = {bias[0], bias[1], bias[2], bias[3]};
#pragma unroll 1
      for (int i = 0; i < shape.splits; i++) {
        const float4 part = *reinterpret_cast<float4*>(partials + (i * kRows + row) * pitch + col);
        t = {t.x + part.x, t.y + part.y, t.z + part.z, t.w + part.w};
      }
      if (!is_whole)
        deliver(p, gridDim.z, blockIdx.z, slot.first + row, first_output + col, t);
      else
        store_four(p.y, p.dtype, (slot.first + row) * p.outputs + first_output + col, t);
    }
  }
}

#endif

template <class T, int kRows, class Codes>
__global__ __launch_bounds__(most_warps(kRows) * kLanes,
                             1) void multiply(const __grid_constant__ Arguments<Codes> a) {
#if FB_HOPPER
  // A step of x is four boxes, each a swizzled line of every row.
  constexpr int kLineBytes = 2 * kUnit, kBoxBytes = kRows * kLineBytes, kStepBytes = 4 * kBoxBytes;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  const int member = member_of(a);
  const Product& p = a.each[member].p;
  const Shape& shape = a.shape;
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int split = warp >= shape.bands, band = warp - split * shape.bands;  // of one or two
  const int first_output = (blockIdx.y - a.first_tile[member]) * shape.bands * kBand;
  const int output = first_output + band * kBand;
  if (p.groups) wait_for_previous_kernel();  // for the offsets
  const Slot slot = find_slot(p, blockIdx.x, kRows);
  if (!slot.count) return;
  const int first = blockIdx.z * a.block_steps + split;
  const int end = slot.expert < 0 ? 0 : min(first - split + a.block_steps, a.steps);
  const Seat seat = {max(slot.expert, 0),
                     int(p.n),
                     lane,
                     memory + shape.table_at,
                     memory + shape.codes_at + 2 * warp * shape.code_bytes,
                     shape.code_bytes};
  const T* my_x = static_cast<const T*>(p.x) + (slot.first + band) * p.inputs + lane * kPiece;
  auto copy_x = [&](int step, uint32_t stage) {
    const T* from = my_x + step * kStep;
#pragma unroll 4
    for (uint32_t row = band; row < uint32_t(slot.count);
         row += shape.bands, from += shape.bands * p.inputs)
      copy_async<16>(stage + lane / 8 * kBoxBytes + row * kLineBytes + (lane ^ row) % 8 * 16, from);
  };

  float sums[kRows / 2] = {};
  with_decoder<T>(a.each[member].codes, seat, [&](auto decoder) {
    decoder.prefetch(output, min(first, a.steps - 1));
    wait_for_previous_kernel();
    let_next_kernel_start();
    uint32_t coming = shared_address(memory) + 2 * split * kStepBytes, taken = coming + kStepBytes;
#pragma unroll 1
    for (int step = first - shape.splits; step - split < end; step += shape.splits) {
      if (step >= first) {
        wait_copies<0>();
        decoder.take();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        const uint32_t spare = taken;
        taken = coming, coming = spare;
      }
      if (step + shape.splits < end)
        copy_x(step + shape.splits, coming), decoder.fetch(output, step + shape.splits);
      if (step < first || step >= end) continue;
      decoder.decode([&](int half, Operands& w) {
        const uint64_t x = operand_descriptor(taken + 2 * half * kBoxBytes);
        pin(w), pin(sums);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
          wgmma<T>(sums, w[i], moved_by(x, i / 4 * kBoxBytes + i % 4 * 32));
        wgmma_commit();
        wgmma_wait<0>();
        pin(sums);
      });
    }
  });
  add_up<kRows>(p, slot, shape, first_output, split, band, sums, reinterpret_cast<float*>(memory));
#endif
}

constexpr int kThreads = 256;

// A warp takes a step of a row. Its lane p brings pair p of each unit.
__global__ __launch_bounds__(kThreads) void gather_pairs(const uint32_t* x, int64_t m, int units,
                                                         uint4* out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int lane = threadIdx.x % kLanes, steps = (units + kStepUnits - 1) / kStepUnits;
  const int64_t row = int64_t(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  if (row >= m) return;
  auto pair = [&](int i) {
    const int unit = blockIdx.y * kStepUnits + i;
    return unit < units ? x[(row * units + unit) * kLanes + lane] : 0;
  };
  out[(row * steps + blockIdx.y) * kLanes + lane] = {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace

fb_status interleave(const fb_context* context, const Product& p, void* out) {
  const dim3 grid(unsigned(fb_ceil_div(p.m, kThreads / kLanes)),
                  unsigned(fb_ceil_div(p.inputs, kStep)));
  return launch_overlapped<gather_pairs>(context, grid, kThreads, 0, 1,
                                         static_cast<const uint32_t*>(p.x), p.m,
                                         int(p.inputs / kUnit), static_cast<uint4*>(out));
}

template <class Codes>
fb_status start_wgmma(const fb_context* context, dim3 grid, fb_dtype dtype, int tile_rows,
                      const Arguments<Codes>& a) {
  return with_element<Codes>(dtype, [&](auto element) {
    using T = decltype(element);
    const auto start = tile_rows == 64
                           ? launch_overlapped<multiply<T, 64, Codes>, Arguments<Codes>>
                           : launch_overlapped<multiply<T, 128, Codes>, Arguments<Codes>>;
    return start(context, grid, a.shape.bands * a.shape.splits * kLanes, a.shape.shared_bytes, 1,
                 a);
  });
}

template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<PlaneCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int, const Arguments<GridCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
