// The GEMM of gemm8.cuh with mma: int8 from sm_75 on, and E4M3 from sm_89.
//
// A block makes one 128 x 128 tile from a ring of stages, and each of its eight warps 64 x 32 of
// it. A row's 32 bytes hold 32 codes or 16 outliers, and mma wants either in the same registers.
// In each block of 8 columns a lane has two neighbours of row lane / 4, then two of the row 8
// below.
#include "gpu/nvidia/gemm8.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = kOutputs;
constexpr int kBands = 4, kBlocks = 4;  // a warp's bands of 16 rows and blocks of 8 columns
constexpr int kStageBytes = 2 * kTile * kStepBytes;

// Turing has 64 KB of shared memory and no asynchronous copy.
__host__ __device__ constexpr int stages_of(int code) { return code >= 80 ? 3 : 2; }

// mma of E4M3 came with PTX 8.4.
#define FB_COMPILES_FP8_MMA (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204)

#if __CUDA_ARCH__ >= 750
constexpr int kStages = stages_of(__CUDA_ARCH__ / 10);
using Sums = uint32_t[kBands][4 * kBlocks];

FB_DEVICE void copy_piece(uint8_t* to, const int8_t* from, bool present) {
#if __CUDA_ARCH__ >= 800
  copy_async<kAccess>(shared_address(to), from, present ? kAccess : 0);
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
FB_DEVICE void copy_tile(uint8_t* tile, const int8_t* matrix, int first, int end, int row_bytes,
                         int step) {
  const int piece = threadIdx.x % kStepAccesses, col = step * kStepBytes + piece * kAccess;
  const bool present = col < row_bytes;
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kStepAccesses) {
    const int row = i + threadIdx.x / kStepAccesses;
    const int8_t* from = matrix + int64_t(min(first + row, end - 1)) * row_bytes;
    copy_piece(tile + swizzled(row, piece), from + (present ? col : 0), present);
  }
}

template <class T>
FB_DEVICE void multiply_block(uint32_t* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, int8_t>) {
    mma_bytes(c, a, b0, b1);
  } else if constexpr (std::is_same_v<T, E4m3>) {
#if __CUDA_ARCH__ >= 890 && FB_COMPILES_FP8_MMA
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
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
  constexpr int kUnroll = sizeof(T) == 1 ? kStepAccesses / 2 : 1;
#pragma unroll kUnroll
  for (int piece = 0; piece < kStepAccesses; piece += 2) {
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

// Sixteen columns of one row, of which a lane has sums[0], [1], [4] and [5]. In 16 bits,
// neighbouring lanes trade halves, so that the row is written in whole 32-byte sectors.
__device__ __noinline__ void store_row(const Product& p, int64_t row, int left, bool exists,
                                       float4 sums) {
  const int quad = threadIdx.x % 4, col = left + 2 * quad;
  const int64_t start = row * p.outputs;
  if (p.dtype == FB_FLOAT32 && p.outputs % 2 == 0) {
    float* out = static_cast<float*>(p.y) + start + col;
    if (exists && col < p.outputs) *reinterpret_cast<float2*>(out) = {sums.x, sums.y};
    if (exists && col + 8 < p.outputs) *reinterpret_cast<float2*>(out + 8) = {sums.z, sums.w};
  } else if (p.outputs % 4 == 0) {
    const bool odd = quad % 2, is_half = p.dtype == FB_FLOAT16;
    const uint32_t near =
        is_half ? pack_pair<Half>(sums.x, sums.y) : pack_pair<BFloat>(sums.x, sums.y);
    const uint32_t far =
        is_half ? pack_pair<Half>(sums.z, sums.w) : pack_pair<BFloat>(sums.z, sums.w);
    const uint32_t traded = shuffle_xor(odd ? near : far, 1);
    const int first = left + quad / 2 * 4 + odd * 8;
    if (exists && first < p.outputs)
      static_cast<uint2*>(p.y)[(start + first) / 4] = {odd ? traded : near, odd ? far : traded};
  } else if (exists) {
    const float each[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (const int at = col + i / 2 * 8 + i % 2; at < p.outputs)
        store_any(p.y, p.dtype, start + at, each[i]);
  }
}

template <class T, bool kSpans>
FB_DEVICE void multiply_tile(const Gemm& g, const Tiling& tiling) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Tiling::Place place = tiling.place();
  const Slot slot = find_slot(g.p, place.slot, kTile);
  if (!slot.count) return;
  const int top = int(slot.first), left = place.tile * kTile, outputs = int(g.p.outputs);
  const int warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int warp_top = warp % 2 * 16 * kBands, warp_left = warp / 2 * 8 * kBlocks;
  const int my_top = warp_top + lane / 4, my_left = warp_left + lane % 4 * 2;
  const int steps = slot.expert < 0 ? 0 : g.steps();
  const int8_t* weight = g.w_codes + int64_t(max(slot.expert, 0)) * outputs * g.depth;
  auto copy = [&](uint8_t* stage, const int8_t* x, const int8_t* w, int row_bytes, int step) {
    copy_tile(stage, x, top, top + slot.count, row_bytes, step);
    copy_tile(stage + kTile * kStepBytes, w, left, outputs, row_bytes, step);
  };
  auto stage_of = [&](int step) { return shared + unsigned(step) % kStages * kStageBytes; };
  // With spans, each stage has the factors of its rows, and then those of its outputs.
  auto factors_of = [&](int step) {
    return reinterpret_cast<float*>(shared + kStages * kStageBytes) + step % 2 * kThreads;
  };
  const int64_t first_factor = kSpans ? g.factors_of(slot, left + threadIdx.x % kTile) : 0;

  Sums sums = {};
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; step++) {
    const int ahead = step + kStages - 1;
    if (step >= 0) await_copies<kStages - 2>();
    if (ahead < steps) copy(stage_of(ahead), g.x_codes, weight, g.depth, ahead);
    end_copies();
    if constexpr (kSpans) {
      const int span = max(min(step + 1, steps - 1), 0) >> g.span_shift;
      const float next = threadIdx.x < kTile ? g.x_factor(slot, threadIdx.x, span)
                                             : g.w_factor(first_factor + span);
      if (step >= 0) {
        Sums part = {};
        multiply_stage<T>(part, stage_of(step), warp_top, warp_left);
        const float* factors = factors_of(step);
#pragma unroll
        for (int band = 0; band < kBands; band++)
#pragma unroll
          for (int i = 0; i < 4 * kBlocks; i++)
            sums[band][i] = __float_as_uint(
                fmaf(__uint_as_float(part[band][i]) * factors[my_top + 16 * band + i % 4 / 2 * 8],
                     factors[kTile + my_left + i / 4 * 8 + i % 2], __uint_as_float(sums[band][i])));
      }
      factors_of(max(step + 1, 0))[threadIdx.x] = next;
    } else if (step >= 0) {
      multiply_stage<T>(sums, stage_of(step), warp_top, warp_left);
    }
  }

  if (!kSpans && g.x_factors) {
#pragma unroll
    for (int band = 0; band < kBands; band++) {
      const int row = my_top + 16 * band;
      const float factors[] = {g.x_factor(slot, row), g.x_factor(slot, row + 8)};
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; i++)
        sums[band][i] = __float_as_uint(sum_as_float<T>(sums[band][i]) * factors[i % 4 / 2]);
    }
  }
  if constexpr (std::is_same_v<T, int8_t>) {
    const int count = g.outlier_count();
#pragma unroll 1
    for (int step = 0; step < g.outlier_steps(count); step++) {
      __syncthreads();
      if (step < g.panel_steps)
        copy(shared, g.x_panel, g.w_panel, g.panel_steps * kStepBytes, step);
      else
        g.gather_step(shared, top, kTile, left, kTile, step, count, threadIdx.x, kThreads);
      end_copies();
      await_copies<0>();
      if (g.p.dtype == FB_FLOAT16)
        multiply_stage<Half>(sums, shared, warp_top, warp_left);
      else
        multiply_stage<BFloat>(sums, shared, warp_top, warp_left);
    }
  }

  float2* terms = reinterpret_cast<float2*>(shared);
  __syncthreads();
  if (threadIdx.x < kTile) terms[threadIdx.x] = g.output_terms(slot, left + threadIdx.x);
  __syncthreads();
#pragma unroll
  for (int band = 0; band < kBands; band++)
#pragma unroll
    for (int run = 0; run < 2 * kBlocks / 2; run++) {
      const int across = run / 2 * 16, below = 16 * band + run % 2 * 8;
      auto at = [&](int i) {
        const float sum =
            __uint_as_float(sums[band][run / 2 * 8 + run % 2 * 2 + i / 2 * 4 + i % 2]);
        const float2 term = terms[my_left + across + i / 2 * 8 + i % 2];
        return g.x_factors ? fmaf(sum, term.x, term.y) : sum;
      };
      store_row(g.p, top + my_top + below, left + warp_left + across, my_top + below < slot.count,
                {at(0), at(1), at(2), at(3)});
    }
}
#endif

template <class T, bool kSpans>
__global__ __launch_bounds__(kThreads, kSpans ? 1 : 2) void multiply(
    [[maybe_unused]] const FB_IN_PLACE Gemm g, [[maybe_unused]] const Tiling tiling) {
#if __CUDA_ARCH__ >= 750
  if constexpr (std::is_same_v<T, int8_t> || __CUDA_ARCH__ >= 890)
    multiply_tile<T, kSpans>(g, tiling);
#endif
}

}  // namespace

// The build adds sm_89 for this file alone, so the library's architecture does not tell.
bool has_fp8_mma() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, multiply<E4m3, false>);
  if (error != cudaSuccess) (void)cudaGetLastError();
  return FB_COMPILES_FP8_MMA && error == cudaSuccess && attributes.ptxVersion >= 89;
}

fb_status multiply_by_mma(const fb_context* context, const fb_plan* plan, const Gemm& g) {
  const Tiling tiling(plan, kTile, kTile, 1);
  const int factor_bytes = g.spans > 1 ? 2 * kThreads * sizeof(float) : 0;
  const int shared = stages_of(device_of(context->target).code) * kStageBytes + factor_bytes;
  const auto start = g.type == FB_INT8_ACTIVATIONS ? launch<multiply<int8_t, false>, Gemm, Tiling>
                     : g.spans > 1                 ? launch<multiply<E4m3, true>, Gemm, Tiling>
                                                   : launch<multiply<E4m3, false>, Gemm, Tiling>;
  return start(context, tiling.blocks(), kThreads, shared, g, tiling);
}

}  // namespace fb::gemm8
