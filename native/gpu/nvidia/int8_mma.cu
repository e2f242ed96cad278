// The int8 product of int8_many.cuh with mma, for sm_75 and later.
//
// A block makes one 128 x 128 tile from a ring of stages, and each of its eight warps 64 x 32 of
// it. A row's 32 bytes hold 32 codes or 16 outliers, and mma wants either in the same registers.
#include "gpu/nvidia/int8_many.cuh"

namespace fb::int8 {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 128;
constexpr int kBands = 4, kBlocks = 4;  // a warp's bands of 16 rows and blocks of 8 columns
constexpr int kStageBytes = 2 * kTile * kStepBytes;

// Turing has 64 KB of shared memory and no asynchronous copy.
__host__ __device__ constexpr int stages_of(int code) { return code >= 80 ? 3 : 2; }

#if __CUDA_ARCH__ >= 750
constexpr int kStages = stages_of(__CUDA_ARCH__ / 10);
using Sums = uint32_t[kBands][4 * kBlocks];

FB_DEVICE void copy_piece(uint8_t* to, const int8_t* from, bool present) {
#if __CUDA_ARCH__ >= 800
  copy_async<kPiece>(shared_address(to), from, present ? kPiece : 0);
#else
  *reinterpret_cast<uint4*>(to) = present ? *reinterpret_cast<const uint4*>(from) : uint4{};
#endif
}

FB_DEVICE void end_copies() {
#if __CUDA_ARCH__ >= 800
  commit_copies();
#endif
}

template <int kPending>
FB_DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  wait_copies<kPending>();
#endif
  __syncthreads();
}

// One step of a tile's rows. Rows past the end repeat the last; their sums are never stored.
FB_DEVICE void copy_tile(uint8_t* tile, const int8_t* matrix, int first, int rows, int row_bytes,
                         int step) {
  const int piece = threadIdx.x % kStepPieces, col = step * kStepBytes + piece * kPiece;
  const bool present = col < row_bytes;
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kStepPieces) {
    const int row = i + threadIdx.x / kStepPieces;
    const int8_t* from = matrix + int64_t(min(first + row, rows - 1)) * row_bytes;
    copy_piece(tile + swizzled(row, piece), from + (present ? col : 0), present);
  }
}

template <class T>
FB_DEVICE void multiply_block(uint32_t* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, int8_t>) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int i = 0; i < 4; i++)
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
          : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(i < 2 ? b0 : b1));
#endif
  } else {
    float sums[4];
    for (int i = 0; i < 4; i++) sums[i] = __uint_as_float(c[i]);
    mma<T>(sums, a, b0, b1);
    for (int i = 0; i < 4; i++) c[i] = __float_as_uint(sums[i]);
  }
}

template <class T>
FB_DEVICE void multiply_stage(Sums& sums, const uint8_t* stage, int warp_top, int warp_left) {
  const int lane = threadIdx.x % kLanes;
  const uint32_t base = shared_address(stage);
  constexpr int kUnroll = std::is_same_v<T, int8_t> ? kStepPieces / 2 : 1;
#pragma unroll kUnroll
  for (int piece = 0; piece < kStepPieces; piece += 2) {
    uint32_t b[kBlocks / 2][4];
#pragma unroll
    for (int i = 0; i < kBlocks / 2; i++) {
      const int row = kTile + warp_left + 16 * i + lane / 16 * 8 + lane % 8;
      load_matrices(b[i], base + swizzled(row, piece + lane / 8 % 2));
    }
#pragma unroll
    for (int band = 0; band < kBands; band++) {
      uint32_t a[4];
      load_matrices(a, base + swizzled(warp_top + 16 * band + lane % 16, piece + lane / 16));
#pragma unroll
      for (int i = 0; i < kBlocks; i++)
        multiply_block<T>(sums[band] + 4 * i, a, b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
    }
  }
}
#endif

__global__ __launch_bounds__(kThreads, 2) void gemm(const Gemm g) {
#if __CUDA_ARCH__ >= 750
  extern __shared__ __align__(128) uint8_t shared[];
  const int2 corner = tile_corner(g, blockIdx.x, kTile, kTile);
  const int top = corner.y, left = corner.x, warp = threadIdx.x / kLanes;
  const int warp_top = warp % 2 * 16 * kBands, warp_left = warp / 2 * 8 * kBlocks;
  const int steps = (g.k + kStepBytes - 1) / kStepBytes;
  auto copy = [&](uint8_t* stage, const int8_t* a, const int8_t* b, int row_bytes, int step) {
    copy_tile(stage, a, top, g.m, row_bytes, step);
    copy_tile(stage + kTile * kStepBytes, b, left, g.n, row_bytes, step);
  };
  auto stage_of = [&](int step) { return shared + unsigned(step) % kStages * kStageBytes; };

  Sums sums = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; step++) {
    const int ahead = step + kStages - 1;
    if (step >= 0) await_copies<kStages - 2>();
    if (ahead < steps) copy(stage_of(ahead), g.a, g.b, g.k, ahead);
    end_copies();
    if (step >= 0) multiply_stage<int8_t>(sums, stage_of(step), warp_top, warp_left);
  }

  if (g.row_scales) {
#pragma unroll
    for (int band = 0; band < kBands; band++) {
      const int row = top + warp_top + 16 * band + threadIdx.x % kLanes / 4;
      sums_to_floats(sums[band], g.row_factor(row), g.row_factor(row + 8));
    }
  }
  const int count = g.outlier_count();
#pragma unroll 1
  for (int step = 0; step < g.outlier_steps(count); step++) {
    __syncthreads();
    if (step < g.panel_steps)
      copy(shared, g.a_panel, g.b_panel, g.panel_steps * kStepBytes, step);
    else
      g.gather_step(shared, top, kTile, left, kTile, step, count, threadIdx.x, kThreads);
    end_copies();
    await_copies<0>();
    if (g.dtype == FB_FLOAT16)
      multiply_stage<Half>(sums, shared, warp_top, warp_left);
    else
      multiply_stage<BFloat>(sums, shared, warp_top, warp_left);
  }

  float2* terms = reinterpret_cast<float2*>(shared);
  __syncthreads();
  if (threadIdx.x < kTile) terms[threadIdx.x] = g.column_terms(left + threadIdx.x);
  __syncthreads();
#pragma unroll
  for (int band = 0; band < kBands; band++)
    store_sums(g, sums[band], top + warp_top + 16 * band, left + warp_left, terms + warp_left);
#else
  (void)g;
#endif
}

int64_t tile_count(int64_t m, int64_t n) { return fb_ceil_div(m, kTile) * fb_ceil_div(n, kTile); }

}  // namespace

double mma_gemm_time(const Device& device, int64_t m, int64_t n, int64_t k) {
  constexpr double kStepMicroseconds = 0.6, kTileMicroseconds = 2;
  const double tile = kTileMicroseconds + kStepMicroseconds * fb_ceil_div(k, kStepBytes);
  return 2 + fmax(fb_ceil_div(tile_count(m, n), device.processors) * tile,
                  1.2 * n * k / device.bytes_per_microsecond);
}

fb_status mma_gemm(const fb_context* context, const Gemm& g) {
  const int shared = stages_of(device_of(context->target).code) * kStageBytes;
  return launch<gemm>(context, unsigned(tile_count(g.m, g.n)), kThreads, shared, g);
}

}  // namespace fb::int8
