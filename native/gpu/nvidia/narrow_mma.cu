// `linear` for up to 32 rows of x with any narrow decoder, on the stored layout.
//
// The weights are mma's 16-row operand. x lies in shared memory, all of it or a panel of K at a
// time. Most of a panel arrives during its first two rounds, after which warps meet no barrier. A
// team's warps take the steps of its bands in turn, running on from the end of one band into the
// next. So the block reads memory in order, and every warp has as many steps whatever K is. Each
// keeps a band's sums in shared memory, where they are added in order at the end.
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow_grids.cuh"
#include "gpu/nvidia/narrow_planes.cuh"
#include "gpu/nvidia/narrow_trellis.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

#if __CUDA_ARCH__ >= 800

constexpr int kTiles = kMmaRows / 8;

// Within a step of x.
FB_DEVICE uint32_t place_of(uint32_t row, uint32_t unit, uint32_t piece) {
  return (row * kStepUnits + unit) * kUnitPitch + piece * 16;
}

// The whole block copies a panel's steps `from` to `end`. A warp takes a row at a time.
FB_DEVICE void copy_steps(const Product& p, const Slot& slot, int first, int from, int end,
                          int step_bytes, uint8_t* memory) {
  const int lane = threadIdx.x % kLanes, warps = blockDim.x / kLanes;
  // With few rows, warps share out the steps too.
  const int ways = max(warps / slot.count, 1), warp = threadIdx.x / kLanes;
#pragma unroll 1
  for (int row = warp / ways; row < slot.count; row += warps) {
    const uint16_t* x = static_cast<const uint16_t*>(p.x) + (slot.first + row) * p.inputs;
    const uint32_t to = shared_address(memory) + place_of(row, lane / 8, lane % 8);
#pragma unroll 1
    for (int step = from + warp % ways; step < end; step += ways) {
      const int col = (first + step) * kStep + lane * kPiece, valid = col < p.inputs ? 16 : 0;
      copy_async<16>(to + step * step_bytes, x + (valid ? col : 0), valid);
    }
  }
  commit_copies();
}

// Half a step. An mma waits long for the one before on its sums, so two tiles take turns.
template <class T, int kFirst, int kCount>
FB_DEVICE void multiply_tiles(float (&sums)[kTiles][4], const Operands& w, uint32_t x) {
#pragma unroll
  for (int piece = 0; piece < 4; piece++) {
    uint4 eights[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i++)
      eights[i] = *static_cast<const uint4*>(
          __cvta_shared_to_generic(x + place_of(8 * (kFirst + i), 0, piece)));
#pragma unroll
    for (int i = 0; i < kCount; i++)
      mma<T>(sums[kFirst + i], w[2 * piece], eights[i].x, eights[i].y);
#pragma unroll
    for (int i = 0; i < kCount; i++)
      mma<T>(sums[kFirst + i], w[2 * piece + 1], eights[i].z, eights[i].w);
  }
}

// Partial sums lie as mma leaves them: [split][band][pair of rows][output g, with g + 8].
FB_DEVICE void add_up(const Product& p, const Slot& slot, const Shape& shape, int first_output,
                      const float4* partials) {
  const int count = shape.bands * shape.pairs * 8, splits = slot.expert < 0 ? 0 : shape.splits;
#pragma unroll 1
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    const int band = shape.pairs == 1 ? at / 8 : at / 8 / shape.pairs;
    const int row = (at / 8 - band * shape.pairs) * 2, col = first_output + band * kBand + at % 8;
    float total[4] = {};
#pragma unroll
    for (int split = 0; split < most_warps(kMmaRows); split++) {
      const float4 part = split < splits ? partials[split * count + at] : float4{};
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const bool exists[] = {col < p.outputs, col + 8 < p.outputs};
    const float bias[] = {exists[0] ? p.bias_at(col) : 0, exists[1] ? p.bias_at(col + 8) : 0};
    const int64_t first = (slot.first + row) * p.outputs + col;
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (exists[i / 2] && row + i % 2 < slot.count)
        store_any(p.y, p.dtype, first + i % 2 * p.outputs + i / 2 * 8, total[i] + bias[i / 2]);
  }
}

// A warp's place: a band of its block, and a step of the panel.
struct Cursor {
  int band, step;
};

#endif

template <class T, class Codes>
__global__ __launch_bounds__(most_warps(kMmaRows) * kLanes,
                             1) void multiply(const __grid_constant__ Arguments<Codes> a) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) uint8_t memory[];
  const int member = member_of(a);
  const Product& p = a.each[member].p;
  const Shape& shape = a.shape;
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int team = warp * a.split_factor >> 8, split = warp - team * shape.splits;
  const int first_output = (blockIdx.y - a.first_tile[member]) * shape.bands * kBand;
  const int bands = min(shape.bands, (int(p.n) - first_output + kBand - 1) / kBand);
  if (p.groups) wait_for_previous_kernel();  // for the offsets
  const Slot slot = find_slot(p, blockIdx.x, kMmaRows);
  if (!slot.count) return;
  const int steps = slot.expert < 0 ? 0 : a.steps, step_bytes = shape.step_bytes;
  float4* partials = reinterpret_cast<float4*>(memory + shape.sums_at);
  float4* my_partials = partials + (split * shape.bands * shape.pairs + lane % 4) * 8 + lane / 4;
  // Rows that do not exist are read from the first, or past the last, and never stored.
  const uint32_t my_x =
      shared_address(memory) + place_of(lane / 4 < slot.count ? lane / 4 : 0, lane % 4, 0);
  const Seat seat = seat_of(shape, slot.expert, p, memory, warp);

  with_decoder(a.each[member].codes, seat, [&](auto decoder) {
    // Memory works on the first step while the kernel ahead finishes.
    decoder.prefetch(first_output + team * kBand, split);
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int first = 0, length; first < steps; first += length) {
      // No panel is shorter than the splits, so each warp meets each band of its team in each.
      length = steps - first <= shape.panel ? steps - first
                                            : min(shape.panel, steps - first - shape.splits);
      if (first) __syncthreads();
      // Every block reads all of x, which takes L2 longer than a round.
      const int part = max((length - shape.splits + 1) / 2, shape.splits);
      int arrived = 0, asked = shape.splits;
      auto advance_x = [&] {
        wait_copies<0>();
        asm volatile("barrier.sync 0;" ::: "memory");
        arrived = asked, asked = min(asked + part, length);
        if (asked > arrived) copy_steps(p, slot, first, arrived, asked, step_bytes, memory);
      };
      copy_steps(p, slot, first, 0, asked, step_bytes, memory);
      Cursor next = {team, split};
      decoder.fetch(first_output + next.band * kBand, first + next.step);
#pragma unroll 1
      while (next.band < bands) {
        float4* mine = my_partials + next.band * shape.pairs * 8;
        auto for_tiles = [&](auto visit) {
#pragma unroll
          for (int tile = 0; tile < kTiles; tile++) {
            if (tile && 8 * tile >= slot.count) break;
            visit(tile, 4 * tile + lane % 4 < shape.pairs);
          }
        };
        float sums[kTiles][4] = {};
        if (first)
          for_tiles([&](int tile, bool has_room) {
            if (has_room) load_vector(reinterpret_cast<float*>(mine + tile * kLanes), sums[tile]);
          });
        const int band = next.band;
#pragma unroll 1
        do {
          const uint32_t x = my_x + next.step * step_bytes;
          decoder.take();
          if (arrived < length) advance_x();
          if ((next.step += shape.splits) >= length) next.step -= length, next.band += shape.teams;
          if (next.band < bands) decoder.fetch(first_output + next.band * kBand, first + next.step);
          decoder.template decode<T>([&](int half, const Operands& w) {
            const uint32_t from = x + half * place_of(0, 0, 4);
            if (slot.count <= 8) return multiply_tiles<T, 0, 1>(sums, w, from);
            multiply_tiles<T, 0, 2>(sums, w, from);
            if (slot.count > 16) multiply_tiles<T, 2, 2>(sums, w, from);
          });
        } while (next.band == band);
        for_tiles([&](int tile, bool has_room) {
          if (has_room) store_vector(reinterpret_cast<float*>(mine + tile * kLanes), sums[tile]);
        });
      }
      while (arrived < length) advance_x();
    }
  });
  __syncthreads();
  add_up(p, slot, shape, first_output, partials);
#endif
}

}  // namespace

template <class Codes>
fb_status start_mma(const fb_context* context, dim3 grid, fb_dtype dtype,
                    const Arguments<Codes>& a) {
  return with_element<Codes>(dtype, [&](auto element) {
    return launch_overlapped<multiply<decltype(element), Codes>>(
        context, grid, a.shape.teams * a.shape.splits * kLanes, a.shape.shared_bytes, 1, a);
  });
}

template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<PlaneCodes>&);
template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<GridCodes>&);
template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
