// LLM.int8 with many rows: what the mma and wgmma kernels share.
//
// Both walk K in steps of 128 bytes a row, held in shared memory with the 128-byte swizzle. After
// the int8 steps, the sums become floats in place and the outlier columns follow as more steps, of
// 16-bit operands: x's own values, and the weight's codes, which both 16-bit types hold exactly.
// Those are gathered into panels beforehand. Their number is known only on the device, so the
// panels have a fixed size, and the kernel itself gathers any steps that did not fit.
#pragma once

#include "gpu/int8/int8.cuh"
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/ptx.cuh"

namespace fb::int8 {

constexpr int kStepBytes = 128;
constexpr int kStepPieces = kStepBytes / kPiece;
constexpr int kStepWords = kStepBytes / 4;
constexpr int kGatherRows = kStepPieces;  // one turn of the swizzle

// Where 16-byte piece `piece` of a tile's row lies.
FB_DEVICE int swizzled(int row, int piece) {
  return row * kStepBytes + (piece ^ row % kStepPieces) * kPiece;
}

// y (m, n) from codes a (m, k) and b (n, k). k is a multiple of 16 and n of 4.
struct Gemm {
  const int8_t *a, *b;
  int m, n, k;
  void* y;
  const float *row_scales, *col_scales;  // null for plain int32 sums
  const void* bias;
  fb_dtype dtype, bias_dtype;

  const void* x;
  const int* outliers;  // their count, then the columns in order; null without a threshold
  int8_t *a_panel, *b_panel;
  int panel_steps;

  FB_DEVICE int outlier_count() const { return outliers ? outliers[0] : 0; }

  // A float32 outlier takes two bfloat16 places: its leading bits, and the rest.
  FB_DEVICE int outlier_steps(int count) const {
    const int per_step = dtype == FB_FLOAT32 ? kStepWords : 2 * kStepWords;
    return (count + per_step - 1) / per_step;
  }

  // Word `word`, two 16-bit places, of kGatherRows rows of an outlier operand: the weight's if
  // `is_b`, else x's. Rows past the end repeat the last. All the loads are in flight together.
  FB_DEVICE void outlier_words(uint32_t (&words)[kGatherRows], bool is_b, int first_row, int word,
                               int count) const {
    const bool split = dtype == FB_FLOAT32;
    const int first = split ? word : 2 * word, second = split ? word : first + 1;
    for (uint32_t& each : words) each = 0;
    if (first >= count) return;
    const int low = outliers[1 + first], high = outliers[1 + min(second, count - 1)];
    const uint32_t present = second < count ? ~0u : 0xffffu;
    if (is_b) {
      int8_t lows[kGatherRows], highs[kGatherRows];
#pragma unroll
      for (int i = 0; i < kGatherRows; i++) {
        const int8_t* row = b + int64_t(min(first_row + i, n - 1)) * k;
        lows[i] = row[low], highs[i] = row[high];
      }
#pragma unroll
      for (int i = 0; i < kGatherRows; i++)
        words[i] = present & (dtype == FB_FLOAT16 ? floats_to_halves(lows[i], highs[i])
                                                  : floats_to_bfloats(lows[i], highs[i]));
      return;
    }
#pragma unroll
    for (int i = 0; i < kGatherRows; i++) {  // a float32 is read as its two halves
      const int64_t start = int64_t(min(first_row + i, m - 1)) * k;
      const uint16_t* row = static_cast<const uint16_t*>(x) + (start << split);
      words[i] = present & (row[low << split] | uint32_t(row[(high << split) + split]) << 16);
    }
    if (!split) return;
#pragma unroll
    for (uint32_t& each : words) {
      const float value = __uint_as_float(each), leading = __uint_as_float(each & 0xffff0000u);
      each = floats_to_bfloats(leading, value == leading ? 0.0f : value - leading);
    }
  }

  // Fills a stage, x's tile then the weight's, with an outlier step that is not in the panels.
  FB_DEVICE void gather_step(uint8_t* stage, int top, int tile_m, int left, int tile_n, int step,
                             int count, int thread, int threads) const {
    const int word = thread % kStepWords;
#pragma unroll 1
    for (int r = thread / kStepWords * kGatherRows; r < tile_m + tile_n;
         r += threads / kStepWords * kGatherRows) {
      uint32_t words[kGatherRows];
      outlier_words(words, r >= tile_m, r >= tile_m ? left + r - tile_m : top + r,
                    step * kStepWords + word, count);
#pragma unroll
      for (int i = 0; i < kGatherRows; i++)
        *reinterpret_cast<uint32_t*>(stage + r * kStepBytes + swizzled(i, word / 4) +
                                     word % 4 * 4) = words[i];
    }
  }

  // What a column's sums are multiplied by, and what is then added.
  FB_DEVICE float2 column_terms(int col) const {
    if (!col_scales || col >= n) return {};
    return {col_scales[col] * FB_INT8_STEP, bias ? load_any(bias, bias_dtype, col) : 0.0f};
  }

  FB_DEVICE float row_factor(int row) const {
    return row_scales && row < m ? row_scales[row] * FB_INT8_STEP : 0.0f;
  }
};

// The corner of tile number `tile`. Tiles that run together form a squarish patch, so that the L2
// cache serves most of their loads.
FB_DEVICE int2 tile_corner(const Gemm& g, int tile, int tile_m, int tile_n) {
  constexpr int kPatchRows = 16;
  const int down = (g.m + tile_m - 1) / tile_m, across = (g.n + tile_n - 1) / tile_n;
  const int band = tile / (kPatchRows * across), inside = tile % (kPatchRows * across);
  const int height = min(kPatchRows, down - band * kPatchRows);
  return {inside / height * tile_n, (band * kPatchRows + inside % height) * tile_m};
}

// A warp's 16 rows of sums, as the tensor cores leave them: in each block of 8 columns a lane has
// two neighbours of row lane / 4, then two of the row 8 below. They hold int32 or float32 bits.
template <int kCount>
FB_DEVICE void sums_to_floats(uint32_t (&sums)[kCount], float upper, float lower) {
#pragma unroll
  for (int i = 0; i < kCount; i++)
    sums[i] = __float_as_uint(float(int32_t(sums[i])) * (i % 4 < 2 ? upper : lower));
}

// Neighbouring lanes trade halves, so that a row is written in whole 32-byte sectors.
template <class T, int kCount>
FB_DEVICE void store_narrow(const Gemm& g, const uint32_t (&sums)[kCount], int row, int left) {
  const int quad = threadIdx.x % 4;
  const bool odd = quad % 2;
  const int col = left + quad / 2 * 4 + odd * 8;
  T* out = static_cast<T*>(g.y) + int64_t(row) * g.n + col;
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      auto pair = [&](int at) {
        return pack_pair<T>(__uint_as_float(sums[at]), __uint_as_float(sums[at + 1]));
      };
      const uint32_t near = pair(i + 2 * half), far = pair(i + 4 + 2 * half);
      const uint32_t traded = shuffle_xor(odd ? near : far, 1);
      if (row + 8 * half < g.m && col + 2 * i < g.n)
        *reinterpret_cast<uint2*>(out + int64_t(8 * half) * g.n + 2 * i) = {odd ? traded : near,
                                                                            odd ? far : traded};
    }
  }
}

// Writes a warp's sums. `terms` has column_terms() from column `left` on.
template <int kCount>
FB_DEVICE void store_sums(const Gemm& g, uint32_t (&sums)[kCount], int top, int left,
                          const float2* terms) {
  const int quad = threadIdx.x % 4, row = top + threadIdx.x % kLanes / 4;
  if (g.col_scales) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 two = *reinterpret_cast<const float4*>(terms + 2 * i + 2 * quad);
#pragma unroll
      for (int j = 0; j < 4; j++)
        sums[i + j] = __float_as_uint(
            fmaf(__uint_as_float(sums[i + j]), j % 2 ? two.z : two.x, j % 2 ? two.w : two.y));
    }
  }
  if (g.dtype == FB_FLOAT16) return store_narrow<Half>(g, sums, row, left);
  if (g.dtype == FB_BFLOAT16) return store_narrow<BFloat>(g, sums, row, left);
  const int col = left + 2 * quad;
  uint32_t* out = static_cast<uint32_t*>(g.y) + int64_t(row) * g.n + col;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int below = i % 4 * 4, across = i / 4 * 8;
    if (row + below < g.m && col + across < g.n)
      *reinterpret_cast<uint2*>(out + int64_t(below) * g.n + across) = {sums[i], sums[i + 1]};
  }
}

// Each returns estimated microseconds, and launches.
double mma_gemm_time(const Device& device, int64_t m, int64_t n, int64_t k);
fb_status mma_gemm(const fb_context* context, const Gemm& gemm);
double wgmma_gemm_time(const Device& device, int64_t m, int64_t n, int64_t k);
fb_status wgmma_gemm(const fb_context* context, const Gemm& gemm);

}  // namespace fb::int8
