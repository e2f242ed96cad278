// The two factors of a decoded element: its level and its block's scale.
#pragma once

#include "common/decode.h"
#include "gpu/elements.cuh"

namespace fb {

// The levels of 4-bit codes, as a kernel's argument.
struct Levels {
  float by_code[16];
  int first_shift;  // of the nibble that comes first in a byte

  explicit Levels(const fb_weight& w)
      : first_shift(w.format.codes == FB_HIGH_NIBBLE_FIRST ? 4 : 0) {
    for (int code = 0; code < 16; code++) by_code[code] = w.format.levels[code];
  }

  // Selected bit by bit, not indexed: lanes would take turns to read an argument.
  template <int kFirst = 0, int kCount = 16>
  FB_DEVICE float at(int code) const {
    if constexpr (kCount == 1) {
      return by_code[kFirst];
    } else {
      const float low = at<kFirst, kCount / 2>(code),
                  high = at<kFirst + kCount / 2, kCount / 2>(code);
      return code & kCount / 2 ? high : low;
    }
  }
};

// Scales that are float32, or nested as bitsandbytes has them.
struct Scales {
  const void* stored;
  const float* nested_scales;  // null unless nested
  const float* nested_table;
  const float* nested_offset;
  int64_t nested_blocksize;

  explicit Scales(const fb_weight& w)
      : stored(reinterpret_cast<const void*>(w.parts[FB_SCALES])),
        nested_scales(w.nested_blocksize ? reinterpret_cast<const float*>(w.parts[FB_NESTED_SCALES])
                                         : nullptr),
        nested_table(reinterpret_cast<const float*>(w.parts[FB_NESTED_TABLE])),
        nested_offset(reinterpret_cast<const float*>(w.parts[FB_NESTED_OFFSET])),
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
