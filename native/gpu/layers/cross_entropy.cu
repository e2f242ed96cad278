// A block takes a row of logits. One pass finds the logarithm of its softmax's divisor, and a
// second writes the gradient, so no copy in float32 is ever made.
#include "gpu/layers/interpreter.cuh"
#include "gpu/layers/training.cuh"

namespace fb::layers {
namespace {

constexpr int kThreads = 1024;

// Calls `use(first, values)` for the thread's vectors, and with `kStores` puts them back. A row may
// lie anywhere, so its ends are padded with minus infinity to whole aligned vectors.
template <bool kStores, class T, class Use>
FB_DEVICE void for_vectors(const T* row, T* out, int cols, Use use) {
  const int skew = int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(T));
#pragma unroll 2
  for (int first = threadIdx.x * kVector - skew; first < cols; first += kThreads * kVector) {
    const bool is_whole = first >= 0 && first + kVector <= cols;
    auto exists = [&](int i) { return !is_whole && unsigned(first + i) < unsigned(cols); };
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; i++) values[i] = exists(i) ? to_float(row[first + i]) : -INFINITY;
    if (is_whole) load_vector(row + first, values);
    use(first, values);
    if (kStores && is_whole) store_vector(out + first, values);
#pragma unroll
    for (int i = 0; i < kVector; i++)
      if (kStores && exists(i)) out[first + i] = from_float<T>(values[i]);
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void score_rows(const fb_logits l) {
  __shared__ float partial[kLanes];
  const T* row = at<T>(l.logits, int64_t(blockIdx.x) * l.cols);
  T* out = at<T>(l.gradient, int64_t(blockIdx.x) * l.cols);
  const int64_t target = *at<int64_t>(l.targets, blockIdx.x);
  const bool counts = target != l.ignored;
  const float picked = target >= 0 && target < l.cols ? to_float(row[target]) : NAN;
  float largest = -3e38f, sum = 0;
  if (counts)
    for_vectors<false>(row, out, l.cols, [&](int, const float (&values)[kVector]) {
      const float before = largest;
#pragma unroll
      for (float value : values) largest = fmaxf(largest, value);
      sum *= quick_exp2((before - largest) * kLog2e);
#pragma unroll
      for (float value : values) sum += quick_exp2((value - largest) * kLog2e);
    });
  const float overall = interpreter::over_row<false>(largest, kThreads, partial);
  sum = block_sum(sum * quick_exp2((largest - overall) * kLog2e));
  if (!threadIdx.x) *at<float>(l.losses, blockIdx.x) = counts ? overall - picked + logf(sum) : 0;
  if (!l.gradient) return;
  const float inverse = 1 / sum;
  for_vectors<true>(row, out, l.cols, [&](int first, float (&values)[kVector]) {
#pragma unroll
    for (int i = 0; i < kVector; i++) {
      const float probability = quick_exp2((values[i] - overall) * kLog2e) * inverse;
      values[i] = counts ? probability - (first + i == int(target)) : 0;
    }
  });
}

}  // namespace

fb_status cross_entropy(const fb_context* context, const fb_logits* l) {
  FB_TRY(require_vectors("cross_entropy", 0, l->logits | l->gradient));
  return with_dtype(l->dtype, [&](auto element) {
    return launch<score_rows<decltype(element)>>(context, l->rows, kThreads, 0, *l);
  });
}

}  // namespace fb::layers
