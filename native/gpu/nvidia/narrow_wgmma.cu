// `linear` for tiles of 64 and 128 rows of x with any narrow decoder, on Hopper.
//
// The weights are wgmma's register operand. A warp keeps one band, and TMA brings the x that the
// bands share, half a step at a time, through a ring of four. With 64 rows a warpgroup waits for
// its own wgmma, since three others decode meanwhile. With 128 there are only two, which have the
// registers to decode the next half in that time. With few outputs, blocks split K through
// workspace.
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow_grids.cuh"
#include "gpu/nvidia/narrow_planes.cuh"
#include "gpu/nvidia/narrow_trellis.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

constexpr int kLineBytes = 2 * kUnit;

struct alignas(kMapAlignment) Inputs {
  CUtensorMap map;
  int member_rows;  // from one member's x to the next one's
};

#if FB_HOPPER

constexpr uint32_t kStages = 4, kAhead = 2;

// Of one split.
struct Barriers {
  uint64_t full[kStages], empty[kStages];
};
static_assert(2 * sizeof(Barriers) == kBarrierBytes);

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
__global__ __launch_bounds__(most_warps(kRows) * kLanes, 1) void multiply(
    const __grid_constant__ Arguments<Codes> a,
    [[maybe_unused]] const __grid_constant__ Inputs inputs) {
#if FB_HOPPER
  // Half a step of x is two boxes, each a swizzled line of every row.
  constexpr uint32_t kBoxBytes = kRows * kLineBytes, kStageBytes = 2 * kBoxBytes;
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
  const Seat seat = seat_of(shape, slot.expert, p, memory, warp);
  const uint32_t ring = shared_address(memory) + split * kStages * kStageBytes;
  Barriers& barriers =
      reinterpret_cast<Barriers*>(memory + shape.shared_bytes - kBarrierBytes)[split];
  if (band < int(kStages) && !lane) {
    barrier_init(shared_address(&barriers.full[band]), 1);
    barrier_init(shared_address(&barriers.empty[band]), shape.bands);
    fence_barrier_init();
    if (!warp) prefetch_tensor_map(&inputs.map);
  }
  // By a split's first warp. The stage was used long enough ago that it seldom waits.
  auto copy_x = [&](uint32_t half) {
    const int step = first + half / 2 * shape.splits;
    if (band || step >= end) return;
    const uint32_t stage = half % kStages, full = shared_address(&barriers.full[stage]);
    barrier_wait(shared_address(&barriers.empty[stage]), half / kStages % 2 ^ 1);
    if (!lane) {
      barrier_expect(full, kStageBytes);
#pragma unroll
      for (int box = 0; box < 2; box++)
        copy_box(ring + stage * kStageBytes + box * kBoxBytes, &inputs.map,
                 member * inputs.member_rows + int(slot.first),
                 (step * kStepUnits + half % 2 * 2 + box) * kLineBytes, full);
    }
    __syncwarp();
  };

  float sums[kRows / 2] = {};
  with_decoder(a.each[member].codes, seat, [&](auto decoder) {
    decoder.prefetch(output, min(first, a.steps - 1));
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (first >= end) return;
#pragma unroll 1
    for (uint32_t half = 0; half < kAhead; half++) copy_x(half);
    decoder.fetch(output, first);
    uint32_t half = 0;
    auto finish = [&] {
      wgmma_wait<0>();
      pin(sums);
      if (!lane && half) barrier_arrive(shared_address(&barriers.empty[(half - 1) % kStages]));
    };
    Operands w;
    const uint32_t zero = inputs.member_rows >> 31;  // so that the copy stays one
#pragma unroll 1
    for (int step = first; step < end; step += shape.splits) {
      decoder.take();
      if (step + shape.splits < end) decoder.fetch(output, step + shape.splits);
      decoder.template decode<T>([&](int, Operands& decoded) {
        const uint32_t stage = half % kStages;
        const uint64_t x = operand_descriptor(ring + stage * kStageBytes);
        pin(decoded);
        copy_x(half + kAhead);
        // Its loop also keeps ptxas from moving the next wait ahead of the decoding.
        barrier_wait(shared_address(&barriers.full[stage]), half / kStages % 2);
        if (kRows > 64) finish();
#pragma unroll
        for (int i = 0; i < 32; i++)
          w[i / 4][i % 4] = decoded[i / 4][i % 4] ^ (kRows > 64 ? zero : 0);
        pin(w), pin(sums);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 8; i++)
          wgmma<T>(sums, w[i], moved_by(x, i / 4 * kBoxBytes + i % 4 * 32));
        wgmma_commit();
        half++;
        if (kRows == 64) finish();
      });
    }
    if (kRows > 64) finish();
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
  const Product& p = a.each[0].p;
  int members = 1;
  if (std::is_same_v<Codes, TrellisCodes>)
    while (members < kMostMembers && a.first_tile[members] != UINT32_MAX) members++;
  Inputs inputs = {{}, members > 1 ? int(p.m) : 0};
  FB_TRY(make_tensor_map(&inputs.map, p.x, members * p.m, 2 * p.inputs, tile_rows, kLineBytes));
  return with_element<Codes>(dtype, [&](auto element) {
    using T = decltype(element);
    const auto start = tile_rows == 64
                           ? launch_overlapped<multiply<T, 64, Codes>, Arguments<Codes>, Inputs>
                           : launch_overlapped<multiply<T, 128, Codes>, Arguments<Codes>, Inputs>;
    return start(context, grid, a.shape.bands * a.shape.splits * kLanes, a.shape.shared_bytes, 1, a,
                 inputs);
  });
}

template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<PlaneCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int, const Arguments<GridCodes>&);
template fb_status start_wgmma(const fb_context*, dim3, fb_dtype, int,
                               const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
