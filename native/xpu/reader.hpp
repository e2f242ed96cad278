// Decodes pieces of a weight of any format. The usual 4-bit weight takes one word and one scale for
// eight values, and its levels sit in local memory.
#pragma once

#include "xpu/levels.hpp"

namespace fb {

struct Levels {
  float by_code[FB_TABLE_LEVELS];
};

class Reader {
 public:
  explicit Reader(const fb_weight& weight)
      : w_(weight),
        shift_(shift_of(weight.blocksize)),
        whole_words_(fb_is_4bit(weight.format) && weight.cols % kPiece == 0 &&
                     weight.codes % sizeof(uint32_t) == 0) {}

  // The whole work-group calls this together, before `read`.
  FB_DEVICE void fill(const Item& item, Levels& levels) const {
    static_assert(kThreads == FB_TABLE_LEVELS);
    const int code = item.get_local_id(0);
    if (w_.format == FB_DYNAMIC8)
      levels.by_code[code] = reinterpret_cast<const float*>(w_.table)[code];
    else if (fb_is_4bit(w_.format) && code < kLevels4Bit)
      levels.by_code[code] = kLevelsByCode[w_.format][code];
    sycl::group_barrier(item.get_group());
  }

  // `col` is a multiple of kPiece within the row. Past the row's end it reads zeros.
  FB_DEVICE void read(const Levels& levels, int64_t row, int64_t col, Piece& values) const {
    const int64_t first = row * w_.cols + col;
    const auto* codes = reinterpret_cast<const uint8_t*>(w_.codes);
    if (whole_words_) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(codes)[first >> 3];
      const float scale = scale_of(first >> shift_);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = levels.by_code[word >> 4 * (i ^ 1) & 15] * scale;
    } else if (w_.format == FB_INT8) {
      const float scale = scale_of(row);
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = col + i < w_.cols ? fb_decode_int8(int8_t(codes[first + i]), scale) : 0;
    } else {
      int64_t block = shift_ >= 0 ? first >> shift_ : first / w_.blocksize;
      int64_t left = w_.blocksize - (first - block * w_.blocksize);
      float scale = scale_of(block);
#pragma unroll
      for (int i = 0; i < kPiece; i++, left--) {
        values[i] = 0;
        if (col + i >= w_.cols) continue;
        if (!left) scale = scale_of(++block), left = w_.blocksize;
        const int code = fb_is_4bit(w_.format) ? fb_code_4bit(codes, first + i) : codes[first + i];
        values[i] = levels.by_code[code] * scale;
      }
    }
  }

 private:
  // log2 of a power of two, else -1. A GPU divides 64-bit integers slowly.
  static int shift_of(int64_t size) { return sycl::popcount(size) == 1 ? sycl::ctz(size) : -1; }

  FB_DEVICE float scale_of(int64_t block) const {
    if (w_.nested_blocksize != FB_NESTED_BLOCKSIZE) return fb_block_scale(&w_, block);
    fb_weight usual = w_;
    usual.nested_blocksize = FB_NESTED_BLOCKSIZE;  // as a constant, it divides by a shift
    return fb_block_scale(&usual, block);
  }

  fb_weight w_;
  int shift_;
  bool whole_words_;
};

}  // namespace fb
