// LLM.int8's outlier columns, between rounding x and multiplying. The host never learns how many
// there are, so nothing waits and the call can be captured.
#include "gpu/nvidia/gemm8.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kListThreads = 256;
constexpr int kGatherThreads = 128;

// One block writes the marked columns in order, so that every run adds them up alike.
__global__ __launch_bounds__(kListThreads) void list_outliers(const uint4* marks, int pieces,
                                                              int* list) {
  __shared__ int warp_counts[kListThreads / kLanes];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  let_next_kernel_start();
  wait_for_previous_kernel();
  int total = 0;
  for (int first = 0; first < pieces; first += kListThreads) {
    const int piece = first + threadIdx.x;
    const uint4 mine = piece < pieces ? marks[piece] : uint4{};
    // Each mark is 0 or 1, so the product collects four of them in its top byte.
    auto bits = [](uint32_t word) { return word * 0x01020408u >> 24; };
    uint32_t marked = bits(mine.x) | bits(mine.y) << 4 | bits(mine.z) << 8 | bits(mine.w) << 12;
    int through_me = __popc(marked);
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, through_me, distance);
      if (lane >= distance) through_me += earlier;
    }
    __syncthreads();
    if (lane == kLanes - 1) warp_counts[warp] = through_me;
    __syncthreads();
    int place = total + through_me - __popc(marked);
    for (int w = 0; w < kListThreads / kLanes; w++) {
      if (w < warp) place += warp_counts[w];
      total += warp_counts[w];
    }
    for (; marked; marked &= marked - 1) list[1 + place++] = piece * kAccess + __ffs(marked) - 1;
  }
  if (threadIdx.x == 0) list[0] = total;
}

__host__ __device__ int gather_bands(int rows) { return (rows + kGatherRows - 1) / kGatherRows; }

// A warp fills a band of a panel's rows. It also takes the outlier columns out of x's codes.
__global__ __launch_bounds__(kGatherThreads) void gather_outliers(const Gemm g, int8_t* x_codes) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int m = int(g.p.m), n = int(g.p.outputs);
  const int count = g.outlier_count(), lane = threadIdx.x % kLanes;
  const int band = blockIdx.x * (kGatherThreads / kLanes) + threadIdx.x / kLanes;
  const bool of_weight = band >= gather_bands(m);
  const int top = (of_weight ? band - gather_bands(m) : band) * kGatherRows;
  const int rows = min(kGatherRows, (of_weight ? n : m) - top), pitch = g.panel_steps * kStepWords;
  if (rows <= 0) return;
  uint32_t* out =
      reinterpret_cast<uint32_t*>(of_weight ? g.w_panel : g.x_panel) + int64_t(top) * pitch;
  for (int word = lane; word < min(g.outlier_steps(count) * kStepWords, pitch); word += kLanes) {
    uint32_t words[kGatherRows];
    g.outlier_words(words, of_weight, top, word, count);
#pragma unroll
    for (int i = 0; i < kGatherRows; i++)
      if (i < rows) out[i * pitch + word] = words[i];
  }
  for (int place = lane; !of_weight && place < count; place += kLanes) {
    int8_t* column = x_codes + int64_t(top) * g.depth + g.outliers[1 + place];
    for (int i = 0; i < rows; i++) column[i * g.depth] = 0;
  }
}

}  // namespace

fb_status set_outliers_apart(const fb_context* context, const Gemm& g, const uint8_t* marks) {
  FB_TRY(launch_overlapped<list_outliers>(context, 1, kListThreads, 0, 1,
                                          reinterpret_cast<const uint4*>(marks), g.depth / kAccess,
                                          const_cast<int*>(g.outliers)));
  const int bands = gather_bands(int(g.p.m)) + gather_bands(int(g.p.outputs));
  const unsigned grid = unsigned(fb_ceil_div(bands, kGatherThreads / kLanes));
  return launch_overlapped<gather_outliers>(context, grid, kGatherThreads, 0, 1, g,
                                            const_cast<int8_t*>(g.x_codes));
}

}  // namespace fb::gemm8
