// Decodes a byte of 4-bit codes to its two 16-bit levels in two instructions. Shared memory holds
// the 256 pairs once for each bank, so lanes never conflict, and one dp4a both picks the byte out
// of its word and turns it into an address.
#pragma once

#include "gpu/nvidia/ptx.cuh"
#include "gpu/scales.cuh"

namespace fb {

class PairTable {
 public:
  static constexpr uint32_t kLineBytes = kLanes * sizeof(uint32_t);
  static constexpr int kBytes = 256 * kLineBytes;

  // By the block's first `threads`, in whole warps. It synchronizes before the first lookup.
  template <class T>
  static FB_DEVICE void fill(void* table, const Levels& levels, uint32_t threads) {
    constexpr int kPerLine = kLineBytes / sizeof(uint4);
    const float level = levels.at(threadIdx.x % 16);  // so a shuffle needs no mask
    for (uint32_t at = threadIdx.x; at < kBytes / sizeof(uint4); at += threads) {
      const int byte = at / kPerLine;
      const uint32_t pair = pack_pair<T>(shuffle(level, byte >> levels.first_shift),
                                         shuffle(level, byte >> (4 - levels.first_shift)));
      static_cast<uint4*>(table)[at] = {pair, pair, pair, pair};
    }
  }

  FB_DEVICE explicit PairTable(const void* table)
      : mine_(shared_address(table) + threadIdx.x % kLanes * sizeof(uint32_t)) {}

  FB_DEVICE void pin_address() { pin(mine_); }

  static FB_DEVICE uint32_t selector(int byte) { return kLineBytes << 8 * byte; }

  // Safe to schedule freely: `codes` is only ever read after the table has been published.
  FB_DEVICE uint32_t pair(uint32_t codes, uint32_t selector) const {
    uint32_t levels;
    asm("ld.shared.b32 %0, [%1];" : "=r"(levels) : "r"(__dp4a(codes, selector, mine_)));
    return levels;
  }

 private:
  uint32_t mine_;
};

// By one warp: what decoding any nested scale needs first.
FB_DEVICE void prefetch_nesting(const Scales& scales, int lane) {
  prefetch_l2(scales.nested_table + lane * (FB_TABLE_LEVELS / kLanes));
  if (!lane) prefetch_l2(scales.nested_offset);
}

}  // namespace fb
