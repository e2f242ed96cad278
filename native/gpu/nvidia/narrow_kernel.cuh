// `linear` for narrow and trellis codes, on the stored layout, with any decoder.
//
// The weights are the 16-row operand of mma, or of wgmma for tiles of 64 rows of x and more. A warp
// keeps one band of 16 outputs, and takes steps of 256 columns along K. A ring in shared memory,
// filled by cp.async, holds each warp's codes as they are stored, and the steps of x that the bands
// share. So loads hold no registers, the loop stays rolled, and one instance serves every width.
// A block's warps split K too, and add their sums in order at the end. With few outputs, blocks
// split it further through workspace.
#pragma once

#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow_decoders.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

#if __CUDA_ARCH__ >= 800

// How a step of x lies in shared memory, and its product with half a step of weights.
template <class T, int kRows>
struct Multiplier;

template <class T>
struct Multiplier<T, kMmaRows> {
  static FB_DEVICE uint32_t place(uint32_t row, uint32_t piece) {
    return row * kRowPitch + piece / 8 * kUnitPitch + piece % 8 * 16;
  }

  static FB_DEVICE void publish() {}

  static FB_DEVICE void multiply(float (&sums)[kMmaRows / 2], Operands& w, const uint8_t* x,
                                 int count, int half) {
    const int lane = threadIdx.x % kLanes;
#pragma unroll
    for (int tile = 0; tile < kMmaRows / 8; tile++) {
      if (tile && 8 * tile >= count) break;
      const uint4* mine = reinterpret_cast<const uint4*>(
          x + place(min(8 * tile + lane / 4, count - 1), lane % 4 * 8) + half * kUnit);
      auto& four = reinterpret_cast<float (&)[4]>(sums[4 * tile]);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint4 eight = mine[i];
        mma<T>(four, w[2 * i], eight.x, eight.y), mma<T>(four, w[2 * i + 1], eight.z, eight.w);
      }
    }
  }
};

#if FB_HOPPER
template <class T, int kRows>
struct Multiplier {
  static constexpr int kLineBytes = 2 * kUnit, kBoxBytes = kRows * kLineBytes;

  static FB_DEVICE uint32_t place(uint32_t row, uint32_t piece) {
    return piece / 8 * kBoxBytes + row * kLineBytes + (piece ^ row) % 8 * 16;
  }

  static FB_DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  // It waits, since another warpgroup has weights to multiply while this one decodes.
  static FB_DEVICE void multiply(float (&sums)[kRows / 2], Operands& w, const uint8_t* x, int,
                                 int half) {
    const uint64_t first = operand_descriptor(shared_address(x) + 2 * half * kBoxBytes);
    pin(w), pin(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 8; i++)
      wgmma<T>(sums, w[i], moved_by(first, i / 4 * kBoxBytes + i % 4 * 32));
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }
};
#endif

FB_DEVICE void wait_for_stage(int stages) {
  static_assert(kMostStages == 4);
  if (stages == 2) wait_copies<0>();
  if (stages == 3) wait_copies<1>();
  wait_copies<2>();
}

template <class T, int kRows, class Codes>
FB_DEVICE void multiply_tile(const Arguments<Codes>& a, uint8_t* memory) {
  using Tensor = Multiplier<T, kRows>;
  int member = 0;
#pragma unroll
  for (int i = 1; i < kMostMembers; i++) member += blockIdx.y >= a.first_tile[i];
  const Product& p = a.each[member].p;
  const Shape& shape = a.shape;
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int split = warp * a.team_factor >> 8, team = warp - split * shape.teams;
  const int first_output = (blockIdx.y - a.first_tile[member]) * shape.teams * kBand;
  if (p.groups) wait_for_previous_kernel();  // for the offsets
  const Slot slot = find_slot(p, blockIdx.x, kRows);
  if (!slot.count) return;
  const int first = blockIdx.z * a.block_steps;
  const int end = slot.expert < 0 ? first : min(first + a.block_steps, a.steps);
  Decoder<T, Codes> decoder(a.each[member].codes,
                            {max(slot.expert, 0), first_output + team * kBand, int(p.n), lane},
                            memory);
  // Memory works on the first step while the kernel ahead finishes.
  decoder.copy(first + split, [](uint32_t, const auto* from) { prefetch_l2(from); });
  wait_for_previous_kernel();
  let_next_kernel_start();

  uint8_t* my_x = memory + shape.table_bytes + split * shape.x_bytes;
  uint8_t* my_codes =
      memory + shape.table_bytes + shape.splits * shape.x_bytes + warp * shape.code_bytes;
  const T* x = static_cast<const T*>(p.x) + (slot.first + team) * p.inputs;
  auto copy = [&](int step, int stage) {
    if (step < end) {
      const uint32_t to = shared_address(my_codes) + stage;
      decoder.copy(
          step, [to](uint32_t at, const auto* from) { copy_async<sizeof *from>(to + at, from); });
      const int col = step * kStep + lane * kPiece, valid = col < p.inputs ? 16 : 0;
      const T* from = x + (valid ? col : 0);
#pragma unroll 1
      for (int row = team; row < slot.count; row += shape.teams, from += shape.teams * p.inputs)
        copy_async<16>(shared_address(my_x) + stage + Tensor::place(row, lane), from, valid);
    }
    commit_copies();
  };

  decoder.start(first + split);
  int ahead = first + split, filled = 0, used = 0;
#pragma unroll 1
  for (int i = 1; i < shape.stages; i++, ahead += shape.splits, filled += shape.stage_bytes)
    copy(ahead, filled);
  float sums[kRows / 2] = {};
#pragma unroll 1
  for (int step = first + split; step - split < end; step += shape.splits) {
    wait_for_stage(shape.stages);
    Tensor::publish();
    __syncthreads();
    // Loads return in order, so the scales go first.
    decoder.advance(step + shape.splits);
    copy(ahead, filled);
    if (step < end) {
#pragma unroll 1
      for (int half = 0; half < 2; half++) {
        Operands w;
        decoder.decode(my_codes + used, step, half, w);
        Tensor::multiply(sums, w, my_x + used, slot.count, half);
      }
    }
    ahead += shape.splits, filled = used;
    used =
        used + shape.stage_bytes == shape.stages * shape.stage_bytes ? 0 : used + shape.stage_bytes;
  }

  // Partial sums lie as [split][row][output], padded against bank conflicts.
  __syncthreads();
  const int pitch = shape.teams * kBand + 4;
  float* partials = reinterpret_cast<float*>(memory);
  float* mine = partials + (split * slot.count + lane % 4 * 2) * pitch + team * kBand + lane / 4;
#pragma unroll
  for (int i = 0; i < kRows / 2; i++) {
    const int row = i / 4 * 8 + i % 2;
    if (row + lane % 4 * 2 < slot.count) mine[row * pitch + i / 2 % 2 * 8] = sums[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int row = warp; row < slot.count; row += blockDim.x / kLanes)
#pragma unroll 1
    for (int col = 4 * lane; col < shape.teams * kBand; col += 4 * kLanes) {
      float4 total = {};
#pragma unroll 2
      for (int i = 0; i < shape.splits; i++) {
        const float4 part =
            *reinterpret_cast<float4*>(partials + (i * slot.count + row) * pitch + col);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      deliver(p, gridDim.z, blockIdx.z, slot.first + row, first_output + col, total);
    }
}

#endif

template <class T, int kRows, class Codes>
__global__ __launch_bounds__(most_warps(kRows) * kLanes,
                             1) void multiply(const __grid_constant__ Arguments<Codes> a) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  if constexpr (kRows == kMmaRows || FB_HOPPER) multiply_tile<T, kRows>(a, memory);
#endif
}

template <int kRows, class Codes>
fb_status start(const fb_context* context, dim3 grid, fb_dtype dtype, const Arguments<Codes>& a) {
  auto start_as = [&](auto element) {
    return launch_overlapped<multiply<decltype(element), kRows, Codes>>(
        context, grid, a.shape.teams * a.shape.splits * kLanes, a.shape.shared_bytes, 1, a);
  };
  if constexpr (std::is_same_v<Codes, TrellisCodes>)
    return (void)dtype, start_as(Half{});
  else
    return with_16bit_dtype(dtype, start_as);
}

}  // namespace
}  // namespace fb::narrow
