// What the int8 files share.
#pragma once

#include "common/int8.h"
#include "gpu/device.cuh"
#include "gpu/elements.cuh"

namespace fb::int8 {

// Bytes in the widest access. Rows of codes that start on such a boundary take the fast kernels.
constexpr int kPiece = 16;

inline bool has_aligned_rows(const fb_weight* weight) {
  return weight->cols % kPiece == 0 && weight->parts[FB_CODES] % kPiece == 0 &&
         weight->parts[FB_SCALES] % 4 == 0;
}

// An ungrouped product that fast kernels can index with 32-bit rows and columns.
inline bool is_plain(const fb_plan* plan, fb_product product) {
  constexpr int64_t kLargest = 1 << 30;
  const fb_weight* weight = plan->weight;
  return fb_is_llm_int8(weight) && plan->product == product && !plan->groups &&
         has_aligned_rows(weight) && fb_element_count(weight) &&
         fb_max(plan->m, fb_max(weight->rows, weight->cols)) < kLargest;
}

// Byte `index` of `word` as a signed code. A conversion instruction would run at a quarter of the
// rate of these: the byte, biased by 128, goes into the low bits of 2^23.
FB_DEVICE float code_to_float(uint32_t word, int index) {
  constexpr float kBias = 0x1p23f + 128;
  return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7440 | index)) - kBias;
}

// Encodes by row. Outliers become zero and mark their column, whose other codes are left alone.
fb_status encode_rows(const fb_context* context, const fb_int8_encoding& job, int32_t* not_finite);

// The operands of a product with unquantized activations.
struct FloatProduct {
  const void* x;
  const int8_t* codes;
  const float* scales;
  const void* bias;
  void* y;
  fb_dtype dtype, bias_dtype;
  int m, n, k;

  FloatProduct(const fb_plan* plan, const fb_operands* operands)
      : x(operands->x),
        codes(reinterpret_cast<const int8_t*>(plan->weight->parts[FB_CODES])),
        scales(reinterpret_cast<const float*>(plan->weight->parts[FB_SCALES])),
        bias(operands->bias),
        y(operands->y),
        dtype(plan->dtype),
        bias_dtype(plan->bias_dtype),
        m(int(plan->m)),
        n(int(plan->weight->rows)),
        k(int(plan->weight->cols)) {}

  // Finishes an element of a linear layer from its sum of x times codes.
  FB_DEVICE void store(int row, int col, float sum) const {
    const float offset = bias ? load_any(bias, bias_dtype, col) : 0.0f;
    store_any(y, dtype, int64_t(row) * n + col, fmaf(sum, scales[col] * FB_INT8_STEP, offset));
  }
};

// Rows of the kernel table.
#define FB_INT8_ROW(name)               \
  bool name##_supports(const fb_plan*); \
  double name##_cost(fb_plan*);         \
  fb_status name##_launch(const fb_context*, const fb_plan*, const fb_operands*)

FB_INT8_ROW(few_fma);
FB_INT8_ROW(few_mma);

// The exact product on tensor cores, or FB_UNSUPPORTED with no message if they cannot do it.
fb_status tensor_matmul(const fb_context* context, const int8_t* a, const int8_t* b, int32_t* sums,
                        int64_t m, int64_t n, int64_t k);

}  // namespace fb::int8
