// The int8 product of int8_many.cuh on Hopper.
//
// One block stays on each SM and takes tiles of 128 rows in turn. Its first warpgroup keeps
// a ring of stages full through TMA, running on into the next tile, while the
// other two multiply 64 rows each straight from shared memory.
#include "gpu/nvidia/hopper.cuh"
#include "gpu/nvidia/int8_many.cuh"

namespace fb::int8 {
namespace {

constexpr int kTileM = 128;
constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
constexpr int kRingBytes = 192 * 1024;
constexpr int kWidths[] = {64, 128, 256};

struct alignas(kMapAlignment) Maps {
  CUtensorMap a, b, a_panel, b_panel;
};

#if FB_HOPPER
constexpr int kProducerBarrier = 1, kConsumerBarrier = 2;

// d (64 x 2 kCount) += a @ b over 32 bytes of each row. T says what those bytes hold.
// clang-format off
template <class T, int kCount>
FB_DEVICE void multiply_slice(uint32_t (&d)[kCount], uint64_t a, uint64_t b) {
#define FB_SLICE_AS(n, count, inputs, types, options)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" FB_SLOTS_##count "}, " \
               inputs options : FB_BIND_##count("+r", d, 0) : "l"(a), "l"(b))
#define FB_SLICE(n, count, inputs)                                              \
  if constexpr (kCount == count && std::is_same_v<T, int8_t>)                   \
    FB_SLICE_AS(n, count, inputs, "k32.s32.s8.s8", ", 1;");                     \
  else if constexpr (kCount == count && std::is_same_v<T, Half>)                \
    FB_SLICE_AS(n, count, inputs, "k16.f32.f16.f16", ", 1, 1, 1, 0, 0;");       \
  else if constexpr (kCount == count)                                           \
    FB_SLICE_AS(n, count, inputs, "k16.f32.bf16.bf16", ", 1, 1, 1, 0, 0;")
  FB_SLICE(64, 32, "%32, %33");
  FB_SLICE(128, 64, "%64, %65");
  FB_SLICE(256, 128, "%128, %129");
#undef FB_SLICE
#undef FB_SLICE_AS
}
// clang-format on

// A thread's place in the ring. A stage holds x's tile, then the weight's.
template <int kTileN>
struct Ring {
  static constexpr int kStageBytes = (kTileM + kTileN) * kStepBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  uint32_t stages, barriers;
  int index = 0, parity = 0;

  FB_DEVICE uint32_t stage() const { return stages + index * kStageBytes; }
  FB_DEVICE uint32_t full() const { return barriers + index * 16; }
  FB_DEVICE uint32_t empty() const { return full() + 8; }
  FB_DEVICE void advance() {
    if (++index == kStages) index = 0, parity ^= 1;
  }
};

template <int kTileN>
FB_DEVICE void produce(const Gemm& g, const Maps& maps, Ring<kTileN> ring, int tiles) {
  const int steps = (g.k + kStepBytes - 1) / kStepBytes, count = g.outlier_count();
  const int outlier_steps = g.outlier_steps(count);
  const int copied = steps + min(outlier_steps, g.panel_steps);
  // The first thread does everything but gather, which is seldom needed.
  const bool first = threadIdx.x == 0;
  if (!first && outlier_steps <= g.panel_steps) return;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int2 corner = tile_corner(g, tile, kTileM, kTileN);
    for (int step = 0; step < copied; step++, ring.advance()) {
      if (!first) continue;
      const bool is_code = step < steps;
      const int byte = (is_code ? step : step - steps) * kStepBytes;
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_expect(ring.full(), ring.kStageBytes);
      copy_box(ring.stage(), is_code ? &maps.a : &maps.a_panel, corner.y, byte, ring.full());
      copy_box(ring.stage() + kTileM * kStepBytes, is_code ? &maps.b : &maps.b_panel, corner.x,
               byte, ring.full());
    }
    for (int step = g.panel_steps; step < outlier_steps; step++, ring.advance()) {
      if (first) barrier_wait(ring.empty(), ring.parity ^ 1);
      __syncwarp();
      sync_threads(kProducerBarrier, kWarpgroupThreads);
      g.gather_step(static_cast<uint8_t*>(__cvta_shared_to_generic(ring.stage())), corner.y, kTileM,
                    corner.x, kTileN, step, count, threadIdx.x, kWarpgroupThreads);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      sync_threads(kProducerBarrier, kWarpgroupThreads);
      if (first) barrier_arrive(ring.full());
    }
  }
}

// Adds the next `steps` stages, at least one, to the sums. `meanwhile` runs under the first.
template <class T, int kTileN, class Work>
FB_DEVICE void multiply_steps(uint32_t (&sums)[kTileN / 2], Ring<kTileN>& ring, int steps,
                              int group_top, Work meanwhile) {
  const bool leads_warp = threadIdx.x % kLanes == 0;
  uint32_t previous = 0;
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; step++, ring.advance()) {
    const uint64_t a = operand_descriptor(ring.stage() + group_top * kStepBytes);
    const uint64_t b = operand_descriptor(ring.stage() + kTileM * kStepBytes);
    barrier_wait(ring.full(), ring.parity);
    wgmma_fence();
#pragma unroll
    for (int piece = 0; piece < kStepPieces; piece += 2)  // descriptors count in pieces
      multiply_slice<T>(sums, a + piece, b + piece);
    wgmma_commit();
    if (step == 0) meanwhile();
    wgmma_wait<1>();
    if (step && leads_warp) barrier_arrive(previous);
    previous = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums);
  if (leads_warp) barrier_arrive(previous);
}

template <int kTileN>
FB_DEVICE void consume(const Gemm& g, Ring<kTileN> ring, int tiles) {
  // Two sets, so that a warp may start the next tile while another still stores this one.
  __shared__ __align__(16) float2 all_terms[2][kTileN];
  const int thread = threadIdx.x - kWarpgroupThreads;
  const int group_top = thread / kWarpgroupThreads * 64, warp_top = thread / kLanes * 16;
  const int steps = (g.k + kStepBytes - 1) / kStepBytes;
  const int outlier_steps = g.outlier_steps(g.outlier_count());
  for (int tile = blockIdx.x, set = 0; tile < tiles; tile += gridDim.x, set ^= 1) {
    const int2 corner = tile_corner(g, tile, kTileM, kTileN);
    const int row = corner.y + warp_top + thread % kLanes / 4;
    uint32_t sums[kTileN / 2] = {};
    float upper = 0, lower = 0;
    multiply_steps<int8_t>(sums, ring, steps, group_top, [&] {
      upper = g.row_factor(row), lower = g.row_factor(row + 8);
      if (thread < kTileN) all_terms[set][thread] = g.column_terms(corner.x + thread);
    });
    if (g.row_scales) sums_to_floats(sums, upper, lower);
    if (outlier_steps && g.dtype == FB_FLOAT16)
      multiply_steps<Half>(sums, ring, outlier_steps, group_top, [] {});
    else if (outlier_steps)
      multiply_steps<BFloat>(sums, ring, outlier_steps, group_top, [] {});
    sync_threads(kConsumerBarrier, kConsumerThreads);
    store_sums(g, sums, corner.y + warp_top, corner.x, all_terms[set]);
  }
}
#endif

template <int kTileN>
__global__ __launch_bounds__(kThreads, 1) void gemm(const Gemm g, const __grid_constant__ Maps maps,
                                                    int tiles) {
#if FB_HOPPER
  extern __shared__ uint8_t shared[];
  __shared__ uint64_t barriers[2 * Ring<kTileN>::kStages];
  const Ring<kTileN> ring = {uint32_t(fb_round_up(shared_address(shared), kSwizzleAlignment)),
                             shared_address(barriers)};
  if (threadIdx.x == 0) {
    for (Ring<kTileN> each = ring; !each.parity; each.advance()) {
      barrier_init(each.full(), 1);
      barrier_init(each.empty(), kConsumerThreads / kLanes);
    }
    fence_barrier_init();
    prefetch_tensor_map(&maps.a);
    prefetch_tensor_map(&maps.b);
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroupThreads) {
    release_registers<56>();
    produce(g, maps, ring, tiles);
  } else {
    claim_registers<224>();
    consume(g, ring, tiles);
  }
#else
  (void)g, (void)maps, (void)tiles;
#endif
}

int64_t tile_count(int64_t m, int64_t n, int width) {
  return fb_ceil_div(m, kTileM) * fb_ceil_div(n, width);
}

double time_at_width(const Device& device, int64_t m, int64_t n, int64_t k, int width) {
  // A step takes as long as its products or its copies, whichever is slower.
  const double products = 0.0026 * width, copies = 0.0016 * (fb_min(m, kTileM) + width);
  const double tile = 0.5 + 0.008 * width + fb_ceil_div(k, kStepBytes) * fmax(products, copies);
  return fb_ceil_div(tile_count(m, n, width), device.processors) * tile;
}

int best_width(const Device& device, int64_t m, int64_t n, int64_t k) {
  int best = kWidths[0];
  for (const int width : kWidths)
    if (time_at_width(device, m, n, k, width) <= time_at_width(device, m, n, k, best)) best = width;
  return best;
}

}  // namespace

double wgmma_gemm_time(const Device& device, int64_t m, int64_t n, int64_t k) {
  return 2 + fmax(time_at_width(device, m, n, k, best_width(device, m, n, k)),
                  1.2 * n * k / device.bytes_per_microsecond);
}

fb_status wgmma_gemm(const fb_context* context, const Gemm& g) {
  const Device& device = device_of(context->target);
  const int width = best_width(device, g.m, g.n, g.k);
  Maps maps = {};
  FB_TRY(make_tensor_map(&maps.a, g.a, g.m, g.k, kTileM, kStepBytes));
  FB_TRY(make_tensor_map(&maps.b, g.b, g.n, g.k, width, kStepBytes));
  if (g.panel_steps) {
    const int row_bytes = g.panel_steps * kStepBytes;
    FB_TRY(make_tensor_map(&maps.a_panel, g.a_panel, g.m, row_bytes, kTileM, kStepBytes));
    FB_TRY(make_tensor_map(&maps.b_panel, g.b_panel, g.n, row_bytes, width, kStepBytes));
  }
  const int tiles = int(tile_count(g.m, g.n, width)), shared = kRingBytes + kSwizzleAlignment;
  const unsigned grid = striding_grid(context, tiles, 1);
  const auto start = width == 64    ? launch_overlapped<gemm<64>, Gemm, Maps, int>
                     : width == 128 ? launch_overlapped<gemm<128>, Gemm, Maps, int>
                                    : launch_overlapped<gemm<256>, Gemm, Maps, int>;
  return start(context, grid, kThreads, shared, 1, g, maps, tiles);
}

}  // namespace fb::int8
