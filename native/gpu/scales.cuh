// The two factors of a decoded element: its level and its block's scale.
#pragma once

#include "common/levels.h"
#include "common/numerics.h"
#include "gpu/elements.cuh"

namespace fb {

// Selected bit by bit, not indexed: a table would put a memory access at every kernel's start.
template <int kFirst = 0, int kCount = 16>
FB_DEVICE float level_4bit(fb_format format, int code) {
  if constexpr (kCount == 1) {
    constexpr float kNf4[] = {FB_NF4_LEVELS}, kFp4[] = {FB_FP4_LEVELS};
    constexpr float nf4 = kNf4[kFirst], fp4 = kFp4[kFirst];
    return format == FB_NF4 ? nf4 : fp4;
  } else {
    const float low = level_4bit<kFirst, kCount / 2>(format, code);
    const float high = level_4bit<kFirst + kCount / 2, kCount / 2>(format, code);
    return code & kCount / 2 ? high : low;
  }
}

// A weight's scales, nested or not.
struct Scales {
  const void* stored;
  const float* nested_scales;  // null unless nested
  const float* nested_table;
  const float* nested_offset;
  int64_t nested_blocksize;

  explicit Scales(const fb_weight& w)
      : stored(reinterpret_cast<const void*>(w.scales)),
        nested_scales(w.nested_blocksize ? reinterpret_cast<const float*>(w.nested_scales)
                                         : nullptr),
        nested_table(reinterpret_cast<const float*>(w.nested_table)),
        nested_offset(reinterpret_cast<const float*>(w.nested_offset)),
        nested_blocksize(w.nested_blocksize) {}

  FB_DEVICE const float* plain() const { return static_cast<const float*>(stored); }
  FB_DEVICE const uint8_t* codes() const { return static_cast<const uint8_t*>(stored); }

  // `run` is the block's index divided by the nested blocksize.
  FB_DEVICE float at(uint64_t block, uint64_t run) const {
    if (!nested_scales) return plain()[block];
    return fb_unnest(nested_table[codes()[block]], nested_scales[run], *nested_offset);
  }
};

// A 4-bit block's scale between its load and its use, so that the load need not be waited for.
template <bool kNested>
struct StoredScale {
  uint32_t code;
  float factor;

  template <class Index>
  FB_DEVICE void fetch(const Scales& scales, Index block) {
    if (kNested) code = scales.codes()[block];
    factor = kNested ? scales.nested_scales[block / FB_NESTED_BLOCKSIZE] : scales.plain()[block];
  }

  FB_DEVICE float decode(const float* nested_table, float offset) const {
    return kNested ? fb_unnest(nested_table[code], factor, offset) : factor;
  }
};

// log2 of a power of two, else -1.
inline int shift_of(int64_t size) {
  for (int shift = 0; shift < 63; shift++)
    if (size == int64_t(1) << shift) return shift;
  return -1;
}

}  // namespace fb
