// What kernels share of trellis codes: a lane's states of a tile, and a row's Hadamard transform.
#pragma once

#include "common/trellis.h"
#include "gpu/device.cuh"
#include "gpu/elements.cuh"

namespace fb {

// A lane's eight states are adjacent in a tile's ring. They are cut from windows of two words, of
// which three always serve, and at most rates up to 4 one.
template <int kWindows>
class LaneStates {
 public:
  FB_DEVICE LaneStates(uint32_t lane, uint32_t tile_words) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int last = min(i / kEach * kEach + kEach - 1, 7);
      const uint32_t word = FB_LAST_BIT(8 * lane + last, tile_words) / 32;
      shifts[i] = 32 * word + 31 - FB_LAST_BIT(8 * lane + i, tile_words);
      low_[i / kEach] = 4 * word, high_[i / kEach] = 4 * ((word ? word : tile_words) - 1);
    }
  }

  FB_DEVICE uint32_t at(const uint8_t* ring, int i) const {
    return ending_with(ring, i) & (FB_STATES - 1);
  }

  FB_DEVICE uint32_t ending_with(const uint8_t* ring, int i) const {
    auto word = [&](uint32_t byte) { return *reinterpret_cast<const uint32_t*>(ring + byte); };
    const uint64_t window = uint64_t(word(high_[i / kEach])) << 32 | word(low_[i / kEach]);
    return uint32_t(window >> shifts[i]);
  }

  uint32_t shifts[8];

 private:
  static constexpr int kEach = (8 + kWindows - 1) / kWindows;

  uint32_t low_[kWindows], high_[kWindows];
};

// Transforms blocks of `size` adjacent values, of which each lane has kCount.
template <int kCount>
FB_DEVICE void hadamard(float (&values)[kCount], int size) {
#pragma unroll
  for (int stride = 1; stride < kCount; stride *= 2)
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (i & stride) continue;
      const float first = values[i], second = values[i + stride];
      values[i] = FB_ADD(first, second), values[i + stride] = FB_ADD(first, -second);
    }
#pragma unroll
  for (int mask = 1; mask < FB_LARGEST_ROTATION / kCount; mask *= 2) {
    if (kCount * mask >= size) break;
    const float sign = threadIdx.x & mask ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, shuffle_xor(value, mask));
  }
}

FB_DEVICE fb_dtype dtype_of(fb_number scales) {
  return scales == FB_F32 ? FB_FLOAT32 : scales == FB_F16 ? FB_FLOAT16 : FB_BFLOAT16;
}

// For blocks of 128 x 128, and rows of whole fours.
fb_status dequantize_trellis(const fb_context* context, const fb_weight* weight, void* out,
                             fb_dtype dtype);

}  // namespace fb
