// LLM.int8 with many rows: quantize x, list its outlier columns, gather them, and multiply.
// The host never learns how many there are, so nothing waits and the call can be captured.
#include "gpu/nvidia/int8_many.cuh"

namespace fb::int8 {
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
    for (; marked; marked &= marked - 1) list[1 + place++] = piece * kPiece + __ffs(marked) - 1;
  }
  if (threadIdx.x == 0) list[0] = total;
}

__host__ __device__ int gather_bands(int rows) { return (rows + kGatherRows - 1) / kGatherRows; }

// A warp fills a band of a panel's rows. It also takes the outlier columns out of x's codes.
__global__ __launch_bounds__(kGatherThreads) void gather_outliers(const Gemm g, int8_t* x_codes) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int count = g.outlier_count(), lane = threadIdx.x % kLanes;
  const int band = blockIdx.x * (kGatherThreads / kLanes) + threadIdx.x / kLanes;
  const bool is_b = band >= gather_bands(g.m);
  const int top = (is_b ? band - gather_bands(g.m) : band) * kGatherRows;
  const int rows = min(kGatherRows, (is_b ? g.n : g.m) - top), pitch = g.panel_steps * kStepWords;
  if (rows <= 0) return;
  uint32_t* out = reinterpret_cast<uint32_t*>(is_b ? g.b_panel : g.a_panel) + int64_t(top) * pitch;
  for (int word = lane; word < min(g.outlier_steps(count) * kStepWords, pitch); word += kLanes) {
    uint32_t words[kGatherRows];
    g.outlier_words(words, is_b, top, word, count);
#pragma unroll
    for (int i = 0; i < kGatherRows; i++)
      if (i < rows) out[i * pitch + word] = words[i];
  }
  for (int place = lane; !is_b && place < count; place += kLanes) {
    int8_t* column = x_codes + int64_t(top) * g.k + g.outliers[1 + place];
    for (int i = 0; i < rows; i++) column[i * g.k] = 0;
  }
}

// Offsets into the workspace.
struct Layout {
  int64_t codes, scales, marks, list, a_panel, b_panel, bytes = 0;
  int panel_steps = 0;

  explicit Layout(const fb_plan* plan) {
    const int64_t m = plan->m, n = plan->weight->rows, k = plan->weight->cols;
    const bool has_outliers = plan->threshold > 0;
    if (has_outliers) {
      // Room for one column in eight, or for as many as fit in an amount too small to matter.
      constexpr int64_t kFreeBytes = 16 << 20;
      const int64_t all = fb_ceil_div(k * fb_dtype_bytes(plan->dtype), kStepBytes);
      const int64_t free_steps = kFreeBytes / ((m + n) * kStepBytes);
      panel_steps = int(fb_min(all, fb_max(fb_ceil_div(all, 8), free_steps)));
    }
    codes = take(m * k);
    scales = take(m * sizeof(float));
    marks = take(has_outliers ? k : 0);
    list = take(has_outliers ? (1 + k) * sizeof(int) : 0);
    a_panel = take(m * panel_steps * kStepBytes);
    b_panel = take(n * panel_steps * kStepBytes);
  }

  int64_t take(int64_t size) {
    const int64_t start = bytes;
    bytes += fb_round_up(size, 2 * kStepBytes);
    return start;
  }
};

fb_status multiply(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                   fb_status (*gemm)(const fb_context*, const Gemm&)) {
  const Layout layout(plan);
  const fb_weight* weight = plan->weight;
  int8_t* workspace = static_cast<int8_t*>(operands->workspace);
  int8_t* codes = workspace + layout.codes;
  float* scales = reinterpret_cast<float*>(workspace + layout.scales);
  uint8_t* marks = reinterpret_cast<uint8_t*>(workspace + layout.marks);
  int* list = layout.panel_steps ? reinterpret_cast<int*>(workspace + layout.list) : nullptr;
  const Gemm g = {codes,
                  reinterpret_cast<const int8_t*>(weight->parts[FB_CODES]),
                  int(plan->m),
                  int(weight->rows),
                  int(weight->cols),
                  operands->y,
                  scales,
                  reinterpret_cast<const float*>(weight->parts[FB_SCALES]),
                  operands->bias,
                  plan->dtype,
                  plan->bias_dtype,
                  operands->x,
                  list,
                  workspace + layout.a_panel,
                  workspace + layout.b_panel,
                  layout.panel_steps};

  if (list) FB_TRY(fb_backend_int8_clear(context, marks, g.k));
  const float limit = fb_int8_limit(plan->threshold);
  FB_TRY(encode_rows(context, {g.x, g.dtype, g.m, g.k, limit, codes, scales, marks}, nullptr));
  if (list) {
    FB_TRY(launch_overlapped<list_outliers>(
        context, 1, kListThreads, 0, 1, reinterpret_cast<const uint4*>(marks), g.k / kPiece, list));
    const int bands = gather_bands(g.m) + gather_bands(g.n);
    const unsigned grid = unsigned(fb_ceil_div(bands, kGatherThreads / kLanes));
    FB_TRY(launch_overlapped<gather_outliers>(context, grid, kGatherThreads, 0, 1, g, codes));
  }
  return gemm(context, g);
}

bool fits(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t kLargestSide = 1 << 28, kLargestOutput = int64_t(1) << 40;
  return k % kPiece == 0 && n % 4 == 0 && k <= FB_INT8_LONGEST_SUM && m < kLargestSide &&
         n < kLargestSide && m * n < kLargestOutput;
}

bool supports(const fb_plan* plan) {
  return is_plain(plan, FB_LINEAR) && !plan->exact && plan->m > FB_INT8_FEW_ROWS &&
         fits(plan->m, plan->weight->rows, plan->weight->cols);
}

double cost(fb_plan* plan, double (*gemm_time)(const Device&, int64_t, int64_t, int64_t)) {
  const Device& device = device_of(plan->target);
  const int64_t m = plan->m, n = plan->weight->rows, k = plan->weight->cols;
  plan->workspace_bytes = Layout(plan).bytes;
  const double launches = plan->threshold > 0 ? 12 : 3;
  const double x_bytes = double(m) * k * (1 + fb_dtype_bytes(plan->dtype));
  return launches + 1.3 * x_bytes / device.bytes_per_microsecond + gemm_time(device, m, n, k);
}

}  // namespace

bool many_mma_supports(const fb_plan* plan) {
  // Turing's tensor cores have no bfloat16, which the other dtypes' outliers need.
  const bool needs_bfloat = plan->threshold > 0 && plan->dtype != FB_FLOAT16;
  return supports(plan) && device_of(plan->target).code >= (needs_bfloat ? 80 : 75);
}

double many_mma_cost(fb_plan* plan) { return cost(plan, mma_gemm_time); }

fb_status many_mma_launch(const fb_context* context, const fb_plan* plan,
                          const fb_operands* operands) {
  return multiply(context, plan, operands, mma_gemm);
}

#if FB_WITH_WGMMA
bool many_wgmma_supports(const fb_plan* plan) {
  return supports(plan) && device_of(plan->target).has_wgmma;
}

double many_wgmma_cost(fb_plan* plan) { return cost(plan, wgmma_gemm_time); }

fb_status many_wgmma_launch(const fb_context* context, const fb_plan* plan,
                            const fb_operands* operands) {
  return multiply(context, plan, operands, wgmma_gemm);
}
#endif

fb_status tensor_matmul(const fb_context* context, const int8_t* a, const int8_t* b, int32_t* sums,
                        int64_t m, int64_t n, int64_t k) {
  const Device& device = device_of(context->target);
  if (device.code < 75 || !fits(m, n, k)) return FB_UNSUPPORTED;
  Gemm g = {};
  g.a = a, g.b = b, g.y = sums, g.dtype = FB_FLOAT32;
  g.m = int(m), g.n = int(n), g.k = int(k);
#if FB_WITH_WGMMA
  if (device.has_wgmma) return wgmma_gemm(context, g);
#endif
  return mma_gemm(context, g);
}

}  // namespace fb::int8
