// Decodes pieces of a weight of any format. The usual 4-bit weight takes one word and one scale for
// eight values, and its levels sit in local memory.
#pragma once

#include "common/decode.h"
#include "xpu/levels.hpp"

namespace fb {

struct Levels {
  float by_code[kLevels4Bit];
};

class Reader {
 public:
  explicit Reader(const fb_weight& weight)
      : w_(weight),
        shift_(shift_of(weight.blocksize)),
        whole_words_(fb_is_flat_4bit(&weight) && weight.cols % kPiece == 0 &&
                     weight.parts[FB_CODES] % sizeof(uint32_t) == 0) {}

  // The whole work-group calls this together, before `read`.
  FB_DEVICE void fill(const Item& item, Levels& levels) const {
    const int code = item.get_local_id(0);
    if (whole_words_ && code < kLevels4Bit) levels.by_code[code] = fb_level(&w_, code);
    sycl::group_barrier(item.get_group());
  }

  // `col` is a multiple of kPiece within the row. Past the row's end it reads zeros.
  FB_DEVICE void read(const Levels& levels, int64_t row, int64_t col, Piece& values) const {
    const int64_t first = row * w_.cols + col;
    const auto* codes = reinterpret_cast<const uint8_t*>(w_.parts[FB_CODES]);
    if (whole_words_) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(codes)[first >> 3];
      const float scale = scale_of(first >> shift_);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = levels.by_code[word >> 4 * (i ^ 1) & 15] * scale;
    } else if (fb_is_llm_int8(&w_)) {
      const float scale = scale_of(row);
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = col + i < w_.cols ? fb_decode_int8(int8_t(codes[first + i]), scale) : 0;
    } else {
      for (float& value : values) value = 0;
      fb_decode_row(&w_, row, col, int(fb_min(w_.cols - col, kPiece)), values);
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
