// Rounding either operand of a product to 8 bits. A thread has a strip of 32 elements along K in
// registers, so a rotation takes one shuffle for each, and a row is read once.
#pragma once

#include "common/activations.h"
#include "gpu/layers/strips.cuh"
#include "gpu/nvidia/gemm8.cuh"

namespace fb::gemm8 {

using layers::interpreter::Strip;
constexpr int kStrip = layers::interpreter::kStripElements;
constexpr int kStripPieces = kStrip / kPiece;
constexpr int kMostRowThreads = 512;

// Of the codes in each step. The kernel that decodes nibbles has lane t of four take 32 adjacent
// columns, so its word w of them meets word 4w + t of x, and in the order of their nibbles.
enum Order { kAsColumns, kAsLowNibbleFirst, kAsHighNibbleFirst };

struct Rounding {
  fb_activations type;
  bool rotated, powers_of_two;
  Order order;
  int span_lanes;     // whose strips share a scale, or 0 for a whole row's
  float input_scale;  // or 0
  float reach;        // the part of int8's range that is used, so that long sums fit
  float limit;        // of LLM.int8's outliers
  uint8_t* marks;     // for their columns; all zero on entry, or null
  int64_t rows;
  int depth;
  int8_t* codes;   // (rows, depth), padded with zeros
  float* factors;  // (spans, rows): what a code of 1 stands for
};

fb_status round_x(const fb_context* context, const Product& p, const Rounding& r, bool follows);
// An x that is still to be computed.
struct Result {
  const fb_programs* programs;
  bool keeps_x;
};
bool can_round_result(const Product& p, const Result& result);
fb_status round_result(const fb_context* context, const Product& p, const Result& result,
                       const Rounding& r, bool follows);

// A row of codes for each output. `maxima` has room for a word for each, for `matmul`.
// `decoded` has room for a weight in trellis codes, and is otherwise null.
fb_status round_weight(const fb_context* context, const fb_plan* plan, const Rounding& r,
                       uint32_t* maxima, BFloat* decoded);
// What that costs an SM for each element.
double round_weight_clocks(const fb_plan* plan, fb_activations type);
// For a weight of nibbles: its cells, and for each row the scale under which it fits E4M3.
fb_status write_cells(const fb_context* context, const fb_plan* plan, const Cells& cells,
                      float* row_scales, bool follows);

// Four floats as E4M3, clipped to its range, the first in the low byte.
FB_DEVICE uint32_t e4m3_word(float a, float b, float c, float d) {
  uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#else  // sm_89 runs the code of sm_80
  const float each[] = {a, b, c, d};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t sign = __float_as_uint(each[i]) >> 24 & 0x80;
    word |= (sign | fb_round_to(fb_e4m3_grid(), fabsf(each[i])).code) << 8 * i;
  }
#endif
  return word;
}

// The least scale that clips nothing. NaN if the largest magnitude is not finite.
FB_DEVICE float e4m3_scale(uint32_t largest, bool powers_of_two) {
  if (largest >= kInfinityBits) return __uint_as_float(~0u);
  return fb_e4m3_scale(__uint_as_float(largest), powers_of_two);
}

// The sixteen weights that the codes of one cell stand for, in E4M3.
struct NibbleTable {
  uint32_t words[4];

  FB_DEVICE void fill(int word, const float (&levels)[16], uint32_t cell, float inverse) {
    const float2 terms = unpack_pair<BFloat>(cell);
    auto at = [&](int i) {
      return fmaf(levels[4 * word + i], terms.x * inverse, terms.y * inverse);
    };
    words[word] = e4m3_word(at(0), at(1), at(2), at(3));
  }

  // Three bits of a code choose in both halves of the table, and the fourth between those.
  FB_DEVICE void look_up(uint32_t codes, uint32_t& first, uint32_t& second) const {
    auto four = [&](uint32_t indices, uint32_t signs) {
      const uint32_t is_high = permute_bytes(codes * 16, codes, signs);
      return (permute_bytes(words[0], words[1], indices) & ~is_high) |
             (permute_bytes(words[2], words[3], indices) & is_high);
    };
    const uint32_t indices = codes & 0x77777777;
    first = four(indices, 0xd9c8), second = four(indices >> 16, 0xfbea);
  }
};

// The Hadamard transform of the strips of two neighbouring lanes.
FB_DEVICE void rotate(Strip& values) {
  static_assert(FB_HADAMARD_BLOCK == 2 * kStrip);
#pragma unroll
  for (int gap = 1; gap < kStrip; gap *= 2)
#pragma unroll
    for (int i = 0; i < kStrip; i++) {
      if (i & gap) continue;
      const float sum = values[i] + values[i + gap];
      values[i + gap] = values[i] - values[i + gap], values[i] = sum;
    }
  const float sign = threadIdx.x % 2 ? -1 : 1;
#pragma unroll
  for (int i = 0; i < kStrip; i++) values[i] = fmaf(values[i], sign, shuffle_xor(values[i], 1));
}

// As magnitude_bits, so with any NaN.
FB_DEVICE uint32_t largest_of(const Strip& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kStrip; i++) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
#else
    largest = __uint_as_float(max(__float_as_uint(largest), magnitude_bits(values[i])));
#endif
  }
  return magnitude_bits(largest);
}

struct Scale {
  float multiplier;  // from a value to its code
  float factor;      // and back, with a rotation's gain

  Scale() = default;
  FB_DEVICE Scale(const Rounding& r, uint32_t largest) {
    constexpr float kRotationGain = 0.125f;
    if (r.type == FB_FP8_ACTIVATIONS || r.input_scale || largest >= kInfinityBits) {
      factor = r.input_scale && largest < kInfinityBits ? r.input_scale
                                                        : e4m3_scale(largest, r.powers_of_two);
      multiplier = __frcp_rn(factor);
    } else {
      multiplier = fb_int8_factor(__uint_as_float(largest)) * r.reach;
      factor = __uint_as_float(largest) * FB_INT8_STEP;
      if (r.rotated) factor *= __fdividef(kRotationGain, r.reach);
    }
  }
};

// Writes the strip's codes at `col` of a row of them.
FB_DEVICE void store_codes(const Rounding& r, const Strip& given, float multiplier, int64_t row,
                           int col) {
  uint32_t words[kStrip / 4];
  Strip values;
#pragma unroll
  for (int i = 0; i < kStrip; i++) values[i] = FB_MUL(given[i], multiplier);
  if (r.type == FB_FP8_ACTIVATIONS) {
#pragma unroll
    for (int i = 0; i < kStrip; i += 4)
      words[i / 4] = e4m3_word(values[i], values[i + 1], values[i + 2], values[i + 3]);
  } else {
    if (r.input_scale) {
#pragma unroll
      for (int i = 0; i < kStrip; i++) values[i] = fminf(fmaxf(values[i], -128), 127);
    }
    // The sum's last place is 1, so it rounds, at four times the rate of a conversion.
    auto code = [&](int i) { return __float_as_uint(FB_ADD(values[i], 0x1.8p23f)); };
#pragma unroll
    for (int i = 0; i < kStrip; i += 4)
      words[i / 4] = __byte_perm(__byte_perm(code(i), code(i + 1), 0x40),
                                 __byte_perm(code(i + 2), code(i + 3), 0x40), kLowHalves);
  }
  uint4 halves[] = {{words[0], words[1], words[2], words[3]},
                    {words[4], words[5], words[6], words[7]}};
  if (r.order != kAsColumns) {
    auto at = [&](int i) {
      return __byte_perm(words[i], 0, r.order == kAsHighNibbleFirst ? 0x2301 : 0x3210);
    };
    halves[0] = {at(0), at(2), at(4), at(6)}, halves[1] = {at(1), at(3), at(5), at(7)};
  }
  uint4* out = reinterpret_cast<uint4*>(r.codes + row * r.depth + col);
  if (col < r.depth) out[0] = halves[0];
  if (col + kAccess < r.depth) out[1] = halves[1];
}

// The column at which a piece of the strip starts, whose codes will lie at `col`.
FB_DEVICE int piece_column(const Rounding& r, int col, int piece) {
  if (r.order == kAsColumns) return col + piece * kPiece;
  return col / kStepBytes * kStepBytes + piece * kStrip + col / kStrip % kStripPieces * kPiece;
}

// Zeroes those past the row's end.
FB_DEVICE void keep_pieces(Strip& values, int count) {
  if (count == kStripPieces) return;
#pragma unroll
  for (int i = 0; i < kStrip; i++)
    if (i / kPiece >= count) values[i] = 0;
}

// The scale of a strip, from the largest magnitudes of all that share it. It also stores the
// factor. The whole block calls this together, and with the other `set` for its next row.
FB_DEVICE Scale agree_on_scale(const Rounding& r, int64_t row, int col, uint32_t largest, int set) {
  __shared__ uint32_t maxima[2][kMostRowThreads / kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  largest = lanes_max(largest, r.span_lanes ? r.span_lanes : kLanes);
  if (!r.span_lanes) {
    if (!lane) maxima[set][threadIdx.x / kLanes] = largest;
    __syncthreads();
    largest = lanes_max(lane < blockDim.x / kLanes ? maxima[set][lane] : 0);
  }
  const Scale scale(r, largest);
  const int span = r.span_lanes * kStrip;
  if (span ? col % span == 0 && col < r.depth : !col)
    r.factors[(span ? col / span : 0) * r.rows + row] = scale.factor;
  return scale;
}

// A block rounds a row at a time. `load(row, col, values)` gives the strip whose codes will lie at
// `col`, with zeros past the row's end. Strips beyond one for each thread are loaded twice.
template <class Load>
FB_DEVICE void round_rows(const Rounding& r, Load load) {
  const int stride = blockDim.x * kStrip, passes = (r.depth + stride - 1) / stride;
  int set = 0;
  for (int64_t row = blockIdx.x; row < r.rows; row += gridDim.x, set ^= 1) {
    uint32_t largest = 0;
    Scale scale = {};
#pragma unroll 1
    for (int pass = r.span_lanes ? 0 : 1 - passes; pass < passes; pass++) {
      const int col = abs(pass) * stride + threadIdx.x * kStrip;
      Strip values;
      load(row, col, values);
      if (r.rotated) rotate(values);
      largest = max(r.span_lanes ? 0 : largest, largest_of(values));
      if (pass < 0) continue;
      if (r.span_lanes || !pass) scale = agree_on_scale(r, row, col, largest, set);
      store_codes(r, values, scale.multiplier, row, col);
    }
  }
}

inline unsigned row_threads(const Rounding& r) {
  const int64_t strips = fb_ceil_div(r.depth, kStrip),
                passes = fb_ceil_div(strips, kMostRowThreads);
  return unsigned(fb_round_up(fb_ceil_div(strips, passes), kLanes));
}

}  // namespace fb::gemm8
