// GEMV: a few rows of 16-bit x times int8 weights, at the speed of memory.
//
// The weights are mma's 16-row operand and x its 8-column one. A sum may take K in any order, so a
// lane loads 16 adjacent codes and the 16 values of x that go with them straight into registers:
// nothing passes through shared memory until a block's warps, which take turns along K, add up.
// Codes become 16-bit floats exactly, and the scale multiplies the finished sum.
#include "gpu/int8/int8.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/ptx.cuh"

namespace fb::int8 {
namespace {

constexpr int kMinWarps = 4, kMaxWarps = 16;
constexpr int kTiles = 2;  // of 16 outputs each, sharing what is loaded of x
constexpr int kOutputs = 16 * kTiles;
constexpr int kPieces = 2;  // of a row, for each lane at a time
constexpr int kChunk = 4 * kPieces * kPiece;
constexpr int kBatch = FB_INT8_FEW_ROWS;

// The weights are read once, so they are kept out of the L1 cache, which holds x.
FB_DEVICE void load_once(uint4& v, const int8_t* address, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int(present)));
}

// Codes 2 * pair and 2 * pair + 1 of a word, as two floats of type T.
template <class T>
FB_DEVICE uint32_t widen(uint32_t word, int pair) {
  uint32_t result = 0;
  if constexpr (std::is_same_v<T, Half>) {
    // 0x6400 + b is 1024 + b, and b is the code plus 128.
    const uint32_t biased = __byte_perm(word ^ 0x80808080u, 0x64646464u, pair ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(biased), "r"(0x64806480u));
  } else {
#if __CUDA_ARCH__ >= 800
    // 0x4300 + b is 128 + b for seven bits of b, and 0x4380 is 256, so the sign bit takes off 128.
    const uint32_t both = __byte_perm(word, 0x43434343u, pair ? 0x4342 : 0x4140);
    constexpr uint32_t kMinusOnes = 0xbf80bf80u;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(result)
        : "r"(both & 0xff80ff80u), "r"(kMinusOnes), "r"(both & 0xff7fff7fu));
#endif
  }
  return result;
}

FB_DEVICE uint32_t word_of(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// kOctets groups of 8 rows of x.
template <class T, int kOctets>
__global__ __launch_bounds__(kMaxWarps* kLanes, 1) void few_rows(const FloatProduct p,
                                                                 int batches) {
  constexpr int kPitch = kOutputs + 4;  // spreads the rows of x over the banks
  extern __shared__ float partials[];   // [warp][row of x][kPitch]
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, warps = blockDim.x / kLanes;
  const int line = lane / 4, quad = lane % 4;
  // Neighbouring blocks share their weights through the L2 cache.
  const int top = blockIdx.x % batches * kBatch, left = blockIdx.x / batches * kOutputs;
  const int8_t* codes[2 * kTiles];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; i++)
    codes[i] = p.codes + int64_t(min(left + 8 * i + line, p.n - 1)) * p.k;
  const T* x = static_cast<const T*>(p.x) + int64_t(top + line) * p.k;

  // Each piece's registers are refilled as soon as they are used. Past the end of a row, x is zero
  // and any codes will do.
  uint4 w[kPieces][2 * kTiles] = {}, xs[kPieces][kOctets][2];
  auto fetch = [&](int piece, int start) {
    const int col = start + (4 * piece + quad) * kPiece;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; i++) load_once(w[piece][i], codes[i] + col, col < p.k);
#pragma unroll
    for (int o = 0; o < kOctets; o++) {
      const bool present = top + line + 8 * o < p.m && col < p.k;
      const uint4* from = reinterpret_cast<const uint4*>(x + int64_t(8 * o) * p.k + col);
      xs[piece][o][0] = present ? from[0] : uint4{};
      xs[piece][o][1] = present ? from[1] : uint4{};
    }
  };
  wait_for_previous_kernel();
#pragma unroll
  for (int piece = 0; piece < kPieces; piece++) fetch(piece, warp * kChunk);

  float sums[kTiles][kOctets][4] = {};
#pragma unroll 1
  for (int start = warp * kChunk; start < p.k; start += warps * kChunk) {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
#pragma unroll
      for (int word = 0; word < 4; word++)
#pragma unroll
        for (int tile = 0; tile < kTiles; tile++) {
          const uint32_t upper = word_of(w[piece][2 * tile], word);
          const uint32_t lower = word_of(w[piece][2 * tile + 1], word);
          const uint32_t a[4] = {widen<T>(upper, 0), widen<T>(lower, 0), widen<T>(upper, 1),
                                 widen<T>(lower, 1)};
#pragma unroll
          for (int o = 0; o < kOctets; o++) {
            const uint4& b = xs[piece][o][word / 2];
            mma<T>(sums[tile][o], a, word_of(b, word % 2 * 2), word_of(b, word % 2 * 2 + 1));
          }
        }
      fetch(piece, start + warps * kChunk);
    }
  }

  constexpr int kWarpFloats = 8 * kOctets * kPitch;
#pragma unroll
  for (int tile = 0; tile < kTiles; tile++)
#pragma unroll
    for (int o = 0; o < kOctets; o++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        partials[warp * kWarpFloats + (8 * o + 2 * quad + i % 2) * kPitch + 16 * tile +
                 8 * (i / 2) + line] = sums[tile][o][i];
  __syncthreads();
  static_assert(kOutputs == kLanes);
  if (left + lane >= p.n) return;
#pragma unroll 1
  for (int row = warp; row < min(8 * kOctets, p.m - top); row += warps) {
    float total = 0;
#pragma unroll 4
    for (int i = 0; i < warps; i++) total += partials[i * kWarpFloats + row * kPitch + lane];
    p.store(top + row, left + lane, total);
  }
}

template <class T, int kOctets>
fb_status start(const fb_context* context, const FloatProduct& product, int warps) {
  const int batches = int(fb_ceil_div(product.m, kBatch));
  const unsigned grid = unsigned(batches * fb_ceil_div(product.n, kOutputs));
  const int shared = warps * 8 * kOctets * (kOutputs + 4) * sizeof(float);
  return launch_overlapped<few_rows<T, kOctets>>(context, grid, warps * kLanes, shared, 1, product,
                                                 batches);
}

}  // namespace

bool few_mma_supports(const fb_plan* plan) {
  return is_plain(plan, FB_LINEAR) && !plan->exact && plan->dtype != FB_FLOAT32 &&
         device_of(plan->target).code >= (plan->dtype == FB_FLOAT16 ? 75 : 80) &&
         fb_ceil_div(plan->m, kBatch) * fb_ceil_div(plan->weight->rows, kOutputs) <= INT32_MAX;
}

double few_mma_cost(fb_plan* plan) {
  const Device& device = device_of(plan->target);
  // As many warps as keep every block resident at once. They fix the order of the sums, so their
  // number depends on the weight alone.
  const int64_t blocks = fb_ceil_div(plan->weight->rows, kOutputs);
  int warps = kMaxWarps;
  while (warps > kMinWarps && (blocks * warps > kMaxWarps * device.processors ||
                               warps * kChunk >= 2 * plan->weight->cols))
    warps /= 2;
  plan->tuning[0] = warps;
  const double pass = fb_element_count(plan->weight) / device.bytes_per_microsecond;
  if (plan->m <= kBatch) return pass;
  return 3 + pass * (0.2 + fb_ceil_div(plan->m, kBatch));
}

fb_status few_mma_launch(const fb_context* context, const fb_plan* plan,
                         const fb_operands* operands) {
  const FloatProduct product(plan, operands);
  return with_16bit_dtype(plan->dtype, [&](auto element) {
    using T = decltype(element);
    return plan->m <= 8 ? start<T, 1>(context, product, plan->tuning[0])
                        : start<T, 2>(context, product, plan->tuning[0]);
  });
}

}  // namespace fb::int8
