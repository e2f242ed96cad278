// The int8 encoder and decoder. A block encodes a row in two passes, the second from the cache.
#include "gpu/formats.cuh"
#include "gpu/int8/int8.cuh"

namespace fb {
namespace int8 {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kRun = 8;  // elements that a thread moves at once, where rows are aligned

// Any dtype and any alignment, one element at a time.
struct Unaligned {
  static constexpr int kCount = 1;
  FB_DEVICE static void load(const fb_int8_encoding& job, int64_t index, float (&values)[1]) {
    values[0] = load_any(job.values, job.dtype, index);
  }
  FB_DEVICE static void store(int8_t* address, const int (&codes)[1]) { *address = codes[0]; }
};

template <class T>
struct Aligned {
  static constexpr int kCount = kRun;
  FB_DEVICE static void load(const fb_int8_encoding& job, int64_t index, float (&values)[kRun]) {
    load_vector(static_cast<const T*>(job.values) + index, values);
  }
  FB_DEVICE static void store(int8_t* address, const int (&codes)[kRun]) {
    auto word = [](const int* four) {
      return __byte_perm(__byte_perm(four[0], four[1], 0x40), __byte_perm(four[2], four[3], 0x40),
                         0x5410);
    };
    *reinterpret_cast<uint2*>(address) = {word(codes), word(codes + 4)};
  }
};

FB_DEVICE uint32_t block_max(uint32_t value) {
  __shared__ uint32_t maxima[kMaxThreads / kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  value = lanes_max(value);
  __syncthreads();  // the previous row's have been read
  if (lane == 0) maxima[threadIdx.x / kLanes] = value;
  __syncthreads();
  return lanes_max(lane < blockDim.x / kLanes ? maxima[lane] : 0);
}

template <class Access>
__global__ __launch_bounds__(kMaxThreads) void encode(const fb_int8_encoding job,
                                                      int32_t* not_finite) {
  constexpr int kCount = Access::kCount;
  const int64_t start = threadIdx.x * kCount, stride = blockDim.x * kCount;
  for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    const int64_t first = row * job.cols;
    uint32_t largest = 0;
#pragma unroll 2
    for (int64_t col = start; col < job.cols; col += stride) {
      float values[kCount];
      Access::load(job, first + col, values);
#pragma unroll
      for (const float value : values)
        if (!fb_int8_is_outlier(value, job.limit)) largest = max(largest, magnitude_bits(value));
    }
    largest = block_max(largest);
    if (threadIdx.x == 0) {
      job.scales[row] = __uint_as_float(largest);
      if (not_finite && largest >= kInfinityBits) *not_finite = 1;
    }
    const float factor = fb_int8_factor(__uint_as_float(largest));
#pragma unroll 1
    for (int64_t col = start; col < job.cols; col += stride) {
      float values[kCount];
      int codes[kCount];
      Access::load(job, first + col, values);
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        const bool outlier = fb_int8_is_outlier(values[i], job.limit);
        codes[i] = outlier ? 0 : fb_int8_encode(values[i], factor);
        // Most rows mark the same few columns, and stores to one address queue up.
        if (outlier && !job.outliers[col + i]) job.outliers[col + i] = 1;
      }
      Access::store(job.codes + first + col, codes);
    }
  }
}

constexpr int kDecodeThreads = 256;
constexpr int kRunsPerThread = 4;

// A block decodes one stretch of the weight, whose rows are whole runs.
template <class T>
__global__ __launch_bounds__(kDecodeThreads) void decode_runs(const uint2* __restrict__ codes,
                                                              const float* __restrict__ scales,
                                                              T* __restrict__ out, int64_t runs,
                                                              uint32_t runs_per_row) {
  const int64_t first = int64_t(blockIdx.x) * (kDecodeThreads * kRunsPerThread);
  const int64_t first_row = first / runs_per_row;
  const uint32_t skipped = uint32_t(first - first_row * runs_per_row);
  uint2 words[kRunsPerThread];
  float row_scales[kRunsPerThread];
#pragma unroll
  for (int i = 0; i < kRunsPerThread; i++) {
    const uint32_t run = i * kDecodeThreads + threadIdx.x;
    if (first + run >= runs) continue;
    words[i] = codes[first + run];
    row_scales[i] = scales[first_row + (skipped + run) / runs_per_row];
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; i++) {
    const int64_t run = first + i * kDecodeThreads + threadIdx.x;
    if (run >= runs) continue;
    float values[kRun];
#pragma unroll
    for (int j = 0; j < kRun; j++) {
      const float code = code_to_float(j < 4 ? words[i].x : words[i].y, j % 4);
      values[j] = FB_MUL(FB_MUL(code, row_scales[i]), FB_INT8_STEP);
    }
    store_vector(out + run * kRun, values);
  }
}

__global__ void decode_elements(const fb_weight weight, void* out, fb_dtype dtype) {
  const int8_t* codes = reinterpret_cast<const int8_t*>(weight.parts[FB_CODES]);
  const float* scales = reinterpret_cast<const float*>(weight.parts[FB_SCALES]);
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < fb_element_count(&weight);
       i += int64_t(gridDim.x) * blockDim.x)
    store_any(out, dtype, i, fb_decode_int8(codes[i], scales[i / weight.cols]));
}

}  // namespace

fb_status encode_rows(const fb_context* context, const fb_int8_encoding& job, int32_t* not_finite) {
  const bool aligned = job.cols % kRun == 0;
  // Two runs a thread keep enough loads in flight; a short batch wants every thread it can get.
  const int runs_per_thread = job.rows > 2 * device_of(context->target).processors ? 2 : 1;
  const int64_t wanted = fb_ceil_div(job.cols, (aligned ? kRun : 1) * runs_per_thread);
  const unsigned threads = unsigned(fb_min(fb_round_up(wanted, kLanes), kMaxThreads));
  const unsigned grid = unsigned(fb_min(job.rows, 1 << 20));
  if (!aligned) return launch<encode<Unaligned>>(context, grid, threads, 0, job, not_finite);
  return with_dtype(job.dtype, [&](auto element) {
    return launch<encode<Aligned<decltype(element)>>>(context, grid, threads, 0, job, not_finite);
  });
}

}  // namespace int8

fb_status quantize_int8(const fb_context* context, const QuantizeJob& job) {
  const fb_weight* weight = job.weight;
  const fb_int8_encoding encoding = {
      job.values,   job.dtype,        weight->rows,
      weight->cols, fb_int8_limit(0), reinterpret_cast<int8_t*>(weight->parts[FB_CODES]),
      job.scales,   nullptr};
  return int8::encode_rows(context, encoding, reinterpret_cast<int32_t*>(job.options->not_finite));
}

fb_status dequantize_int8(const fb_context* context, const fb_weight* weight, void* out,
                          fb_dtype dtype) {
  using namespace int8;
  const int64_t count = fb_element_count(weight);
  if (weight->cols % kRun || weight->parts[FB_CODES] % kRun || weight->cols > INT32_MAX) {
    const unsigned grid = striding_grid(context, fb_ceil_div(count, kDecodeThreads), 8);
    return launch<decode_elements>(context, grid, kDecodeThreads, 0, *weight, out, dtype);
  }
  const unsigned grid = unsigned(fb_ceil_div(count, kRun * kRunsPerThread * kDecodeThreads));
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    return launch<decode_runs<T>>(
        context, grid, kDecodeThreads, 0, reinterpret_cast<const uint2*>(weight->parts[FB_CODES]),
        reinterpret_cast<const float*>(weight->parts[FB_SCALES]), static_cast<T*>(out),
        count / kRun, uint32_t(weight->cols / kRun));
  });
}

}  // namespace fb
