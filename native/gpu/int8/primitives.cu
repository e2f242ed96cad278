// The steps of LLM.int8 one at a time, for any shape. fb_multiply fuses them instead.
#include "gpu/int8/int8.cuh"

namespace fb::int8 {
namespace {

constexpr int kThreads = 256;
constexpr int kBandRows = 32;

// Gives each thread columns of bands of rows: visit(col, first_row, end_row).
template <class Visit>
FB_DEVICE void for_bands(int64_t rows, int64_t cols, Visit visit) {
  for (int64_t col = int64_t(blockIdx.x) * kThreads + threadIdx.x; col < cols;
       col += int64_t(gridDim.x) * kThreads)
    for (int64_t row = blockIdx.y * kBandRows; row < rows; row += gridDim.y * kBandRows)
      visit(col, row, fb_min(row + kBandRows, rows));
}

dim3 band_grid(int64_t rows, int64_t cols) {
  constexpr int64_t kLargest = 65535;
  return {unsigned(fb_min(fb_ceil_div(cols, kThreads), kLargest)),
          unsigned(fb_min(fb_ceil_div(rows, kBandRows), kLargest))};
}

__global__ void zero_outlier_columns(const fb_int8_encoding job) {
  for_bands(job.rows, job.cols, [&](int64_t col, int64_t row, int64_t end) {
    if (!job.outliers[col]) return;
    for (; row < end; row++) job.codes[row * job.cols + col] = 0;
  });
}

__global__ void find_column_scales(const fb_int8_encoding job) {
  for_bands(job.rows, job.cols, [&](int64_t col, int64_t row, int64_t end) {
    uint32_t largest = 0;
    bool marked = false;
    for (; row < end; row++) {
      const float value = load_any(job.values, job.dtype, row * job.cols + col);
      const bool outlier = fb_int8_is_outlier(value, job.limit);
      largest = max(largest, outlier ? 0 : magnitude_bits(value));
      marked |= outlier;
    }
    if (marked) job.outliers[col] = 1;
    atomicMax(reinterpret_cast<uint32_t*>(job.scales + col), largest);
  });
}

__global__ void encode_columns(const fb_int8_encoding job) {
  for_bands(job.rows, job.cols, [&](int64_t col, int64_t row, int64_t end) {
    const float factor = fb_int8_factor(job.scales[col]);
    for (; row < end; row++) {
      const float value = load_any(job.values, job.dtype, row * job.cols + col);
      job.codes[row * job.cols + col] =
          fb_int8_is_outlier(value, job.limit) ? 0 : fb_int8_encode(value, factor);
    }
  });
}

__global__ void rescale(const fb_int8_rescaling job) {
  for_bands(job.m, job.n, [&](int64_t col, int64_t row, int64_t end) {
    const int32_t* __restrict__ sums = job.sums;
    const float scale = job.col_scales[col];
    const float bias = job.bias ? load_any(job.bias, job.bias_dtype, col) : 0.0f;
    constexpr int kInFlight = 4;
    for (; row < end; row += kInFlight) {
      float values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const int64_t r = fb_min(row + i, end - 1);
        values[i] = FB_ADD(fb_int8_rescaled(sums[r * job.n + col], job.row_scales[r], scale), bias);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; i++)
        if (row + i < end) store_any(job.out, job.dtype, (row + i) * job.n + col, values[i]);
    }
  });
}

constexpr int kTile = 64;             // rows and columns of sums, and codes of a row, in one step
constexpr int kSide = 16;             // threads along each side of the tile
constexpr int kEach = kTile / kSide;  // sums per thread along each side
constexpr int kWordsPerRow = kTile / 4;

FB_DEVICE int dot4(int a, int b, int sum) {
#if !defined(FB_HIP) && __CUDA_ARCH__ >= 610
  return __dp4a(a, b, sum);
#else
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
#endif
}

__global__ __launch_bounds__(kSide* kSide) void matmul(const int8_t* a, const int8_t* b,
                                                       int32_t* sums, int64_t m, int64_t n,
                                                       int64_t k) {
  using Panel = int[kTile][kWordsPerRow + 1];  // the padding spreads a column over the banks
  __shared__ Panel a_panel, b_panel;
  const int x = threadIdx.x % kSide, y = threadIdx.x / kSide;
  const int64_t tiles_across = fb_ceil_div(n, kTile), tiles = fb_ceil_div(m, kTile) * tiles_across;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t top = tile / tiles_across * kTile, left = tile % tiles_across * kTile;
    int mine[kEach][kEach] = {};
    for (int64_t start = 0; start < k; start += kTile) {
      auto fill = [&](Panel& panel, const int8_t* codes, int64_t first, int64_t rows) {
#pragma unroll 4
        for (int i = threadIdx.x; i < kTile * kTile; i += kSide * kSide) {
          const int64_t row = first + i / kTile, col = start + i % kTile;
          reinterpret_cast<int8_t*>(panel[i / kTile])[i % kTile] =
              row < rows && col < k ? codes[row * k + col] : 0;
        }
      };
      __syncthreads();
      fill(a_panel, a, top, m);
      fill(b_panel, b, left, n);
      __syncthreads();
#pragma unroll 2
      for (int word = 0; word < kWordsPerRow; word++)
        for (int i = 0; i < kEach; i++)
          for (int j = 0; j < kEach; j++)
            mine[i][j] =
                dot4(a_panel[i * kSide + y][word], b_panel[j * kSide + x][word], mine[i][j]);
    }
    for (int i = 0; i < kEach; i++)
      for (int j = 0; j < kEach; j++) {
        const int64_t row = top + i * kSide + y, col = left + j * kSide + x;
        if (row < m && col < n) sums[row * n + col] = mine[i][j];
      }
  }
}

}  // namespace
}  // namespace fb::int8

using namespace fb;
using namespace fb::int8;

fb_status fb_backend_int8_clear(const fb_context* context, void* address, int64_t bytes) {
  return check(gpu(MemsetAsync)(address, 0, bytes, stream_of(context)), "clearing memory");
}

fb_status fb_backend_int8_quantize(const fb_context* context, const fb_int8_encoding* job,
                                   bool by_column) {
  const dim3 grid = band_grid(job->rows, job->cols);
  if (by_column) {
    FB_TRY(fb_backend_int8_clear(context, job->scales, job->cols * sizeof(float)));
    FB_TRY(launch<find_column_scales>(context, grid, kThreads, 0, *job));
    return launch<encode_columns>(context, grid, kThreads, 0, *job);
  }
  FB_TRY(encode_rows(context, *job, nullptr));
  return job->outliers ? launch<zero_outlier_columns>(context, grid, kThreads, 0, *job) : FB_OK;
}

fb_status fb_backend_int8_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                 int32_t* sums, int64_t m, int64_t n, int64_t k) {
#ifndef FB_HIP
  const fb_status status = tensor_matmul(context, a, b, sums, m, n, k);
  if (status != FB_UNSUPPORTED) return status;
#endif
  const unsigned grid = striding_grid(context, fb_ceil_div(m, kTile) * fb_ceil_div(n, kTile), 8);
  return launch<matmul>(context, grid, kSide * kSide, 0, a, b, sums, m, n, k);
}

fb_status fb_backend_int8_rescale(const fb_context* context, const fb_int8_rescaling* job) {
  return launch<rescale>(context, band_grid(job->m, job->n), kThreads, 0, *job);
}
