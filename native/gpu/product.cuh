// What every product kernel shares: its arguments, reading x, and its epilogue.
#pragma once

#include "gpu/device.cuh"
#include "gpu/reader.cuh"

namespace fb {

struct Product {
  const void* x;
  const void* bias;
  const int32_t* offsets;
  void* y;
  float* partials;  // (splits, m, outputs), for split-K through workspace
  int64_t m;
  int64_t n;  // weight rows of one expert
  int64_t inputs;
  int64_t outputs;
  int groups;
  fb_dtype dtype;
  fb_dtype bias_dtype;
  bool transposed;  // K runs over the weight's rows

  Product(const fb_plan* plan, const fb_operands* operands)
      : x(operands->x),
        bias(operands->bias),
        offsets(operands->offsets),
        y(operands->y),
        partials(static_cast<float*>(operands->workspace)),
        m(plan->m),
        n(fb_plan_n(plan)),
        inputs(fb_plan_inputs(plan)),
        outputs(fb_plan_outputs(plan)),
        groups(int(plan->groups)),
        dtype(plan->dtype),
        bias_dtype(plan->bias_dtype),
        transposed(plan->product == FB_MATMUL) {}

  FB_DEVICE float bias_at(int64_t col) const { return bias ? load_any(bias, bias_dtype, col) : 0; }

  FB_DEVICE void finish(int64_t row, int64_t col, float sum) const {
    store_any(y, dtype, row * outputs + col, sum + bias_at(col));
  }

  // Four adjacent outputs, `col` a multiple of 4, as far as they exist.
  FB_DEVICE void finish(int64_t row, int64_t col, float4 sums) const {
    if (col >= outputs) return;
    if (outputs % 4) {
      const float each[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (col + i < outputs) finish(row, col + i, each[i]);
      return;
    }
    if (bias)
      sums = {sums.x + bias_at(col), sums.y + bias_at(col + 1), sums.z + bias_at(col + 2),
              sums.w + bias_at(col + 3)};
    store_four(y, dtype, row * outputs + col, sums);
  }

  // Sixteen bytes of a row of x from `col` on, with zeros past its end or if it does not exist.
  template <class Bits, bool kAligned>
  FB_DEVICE uint4 fetch_x(int64_t row, int64_t col, bool exists) const {
    constexpr int kCount = 16 / sizeof(Bits);
    const Bits* first = static_cast<const Bits*>(x) + row * inputs + col;
    exists &= col < inputs;
    if (kAligned || inputs % kCount == 0)
      return exists ? *reinterpret_cast<const uint4*>(first) : uint4{};
    return exists ? gather(first, int(fb_min(inputs - col, kCount))) : uint4{};
  }

 private:
  template <class Bits>
  static __device__ __noinline__ uint4 gather(const Bits* first, int valid) {
    constexpr int kPerWord = 4 / sizeof(Bits);
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPerWord; i++)
      if (i < valid) words[i / kPerWord] |= uint32_t(first[i]) << 16 * (i % kPerWord);
    return {words[0], words[1], words[2], words[3]};
  }
};

// Eight elements of x of any type. As with a Piece, fetching does not wait for the load.
template <bool kAligned>
struct InputPiece {
  uint4 low, high;

  FB_DEVICE void fetch(const Product& p, int64_t row, int64_t col, bool exists) {
    if constexpr (kAligned) {
      const bool wide = p.dtype == FB_FLOAT32;
      const uint4* first =
          static_cast<const uint4*>(p.x) + (uint64_t(row * p.inputs + col) / kPiece << wide);
      exists &= col < p.inputs;
      low = exists ? first[0] : uint4{};
      high = exists && wide ? first[1] : uint4{};
    } else if (p.dtype == FB_FLOAT32) {
      low = p.fetch_x<uint32_t, false>(row, col, exists);
      high = p.fetch_x<uint32_t, false>(row, col + kPiece / 2, exists);
    } else {
      low = p.fetch_x<uint16_t, false>(row, col, exists);
    }
  }

  FB_DEVICE void decode(fb_dtype dtype, float (&values)[kPiece]) const {
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const float2 pair = dtype == FB_FLOAT32
                              ? float2{__uint_as_float(words[i]), __uint_as_float(words[i + 1])}
                          : dtype == FB_FLOAT16 ? unpack_pair<Half>(words[i / 2])
                                                : unpack_pair<BFloat>(words[i / 2]);
      values[i] = pair.x, values[i + 1] = pair.y;
    }
  }
};

// The epilogue: four adjacent sums go to y, or with split-K to the workspace. Kernels have dozens
// of call sites for this, hence out of line.
inline __device__ __noinline__ void deliver(const Product& p, uint32_t splits, uint32_t split,
                                            int64_t row, int64_t col, float4 sums) {
  if (splits == 1) return p.finish(row, col, sums);
  float* partials = p.partials + (split * p.m + row) * p.outputs;
  if (p.outputs % 4 == 0) {
    if (col < p.outputs) *reinterpret_cast<float4*>(partials + col) = sums;
    return;
  }
  const float each[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (col + i < p.outputs) partials[col + i] = each[i];
}

}  // namespace fb
