// Decodes flat 4-bit weights. A lane turns a few codes into one 16-byte store, so a warp writes 512
// contiguous bytes, and looks levels up by shuffle. Several loads are in flight before the first
// use.
#include "gpu/formats.cuh"
#include "gpu/scales.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kSteps = 4;

template <class T>
__global__ __launch_bounds__(kThreads) void dequantize(const uint8_t* __restrict__ codes,
                                                       const Scales scales, const Levels levels,
                                                       int block_shift, int64_t count,
                                                       T* __restrict__ out) {
  constexpr int kCount = 16 / sizeof(T);
  using Word = std::conditional_t<kCount == 8, uint32_t, uint16_t>;
  constexpr int kStep = kThreads * kCount;
  const float level = levels.at(threadIdx.x % 16);
  const bool aligned = reinterpret_cast<uintptr_t>(codes) % sizeof(Word) == 0;
  auto scale_at = [&](uint64_t index) {
    return scales.at(index >> block_shift, (index >> block_shift) / FB_NESTED_BLOCKSIZE);
  };

  for (int64_t batch = int64_t(blockIdx.x) * kSteps * kStep; batch < count;
       batch += int64_t(gridDim.x) * kSteps * kStep) {
    if (!aligned || batch + kSteps * kStep > count) {
#pragma unroll 1
      for (int64_t i = batch + threadIdx.x; i < batch + kSteps * kStep; i += kThreads) {
        const float value = shuffle(level, i < count ? fb_code_4bit(codes, i) : 0);
        if (i < count) out[i] = from_float<T>(FB_MUL(value, scale_at(i)));
      }
      continue;
    }
    const uint64_t first = batch + threadIdx.x * kCount;
    uint32_t words[kSteps];
    float scale[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; step++)
      words[step] = *reinterpret_cast<const Word*>(codes + first / 2 + step * kStep / 2);
#pragma unroll
    for (int step = 0; step < kSteps; step++) scale[step] = scale_at(first + step * kStep);
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; i++)  // lanes 16 apart hold the same level, so no mask is needed
        values[i] = FB_MUL(shuffle(level, words[step] >> 4 * (i ^ 1)), scale[step]);
      store_vector(out + first + step * kStep, values);
    }
  }
}

}  // namespace

fb_status dequantize_4bit(const fb_context* context, const fb_weight* weight, void* out,
                          fb_dtype dtype) {
  const int64_t count = fb_element_count(weight);
  const int64_t batches = fb_ceil_div(count * fb_dtype_bytes(dtype), kSteps * kThreads * 16);
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    return launch<dequantize<T>>(context, striding_grid(context, batches, 256), kThreads, 0,
                                 reinterpret_cast<const uint8_t*>(weight->parts[FB_CODES]),
                                 Scales(*weight), Levels(*weight), shift_of(weight->blocksize),
                                 count, static_cast<T*>(out));
  });
}

}  // namespace fb
