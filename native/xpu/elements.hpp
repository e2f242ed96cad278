// Elements of any dtype, read as float32 or rounded from it. The dtype is chosen at run time, by a
// branch that all items take together, because the driver compiles every kernel on first use.
#pragma once

#include "common/formats.h"
#include "xpu/launch.hpp"

namespace fb {

constexpr int kPiece = 8;  // adjacent elements that an item moves at once
using Piece = float[kPiece];

constexpr uint32_t kInfinityBits = 0x7f800000;

// These order as |value| does, with NaN above infinity.
FB_DEVICE uint32_t magnitude_bits(float value) {
  return sycl::bit_cast<uint32_t>(value) & 0x7fffffff;
}

FB_DEVICE float widen(uint16_t bits, fb_dtype dtype) {
  return dtype == FB_FLOAT16 ? float(sycl::bit_cast<sycl::half>(bits))
                             : sycl::bit_cast<float>(uint32_t(bits) << 16);
}

FB_DEVICE uint16_t narrow(float value, fb_dtype dtype) {
  if (dtype == FB_FLOAT16) return sycl::bit_cast<uint16_t>(sycl::half(value));
  const uint32_t bits = sycl::bit_cast<uint32_t>(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FB_DEVICE float load(const void* array, fb_dtype dtype, int64_t index) {
  return dtype == FB_FLOAT32 ? static_cast<const float*>(array)[index]
                             : widen(static_cast<const uint16_t*>(array)[index], dtype);
}

FB_DEVICE void store(void* array, fb_dtype dtype, int64_t index, float value) {
  if (dtype == FB_FLOAT32)
    static_cast<float*>(array)[index] = value;
  else
    static_cast<uint16_t*>(array)[index] = narrow(value, dtype);
}

// A row-major array aligned to 16 bytes. A piece starts at a multiple of kPiece within its row.
template <class Void>
struct Rows {
  Void* address;
  fb_dtype dtype;
  int64_t cols;

  // Past the row's end it reads zeros.
  FB_DEVICE void read(int64_t row, int64_t col, Piece& values) const {
    const int64_t first = row * cols + col;
    if (cols % kPiece) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[i] = col + i < cols ? load(address, dtype, first + i) : 0;
    } else if (dtype == FB_FLOAT32) {
      const auto* quads = static_cast<const sycl::float4*>(address) + (first >> 2);
      const sycl::float4 low = quads[0], high = quads[1];
#pragma unroll
      for (int i = 0; i < 4; i++) values[i] = low[i], values[i + 4] = high[i];
    } else {
      const sycl::uint4 pairs = static_cast<const sycl::uint4*>(address)[first >> 3];
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = widen(pairs[i / 2] >> i % 2 * 16, dtype);
    }
  }

  FB_DEVICE void write(int64_t row, int64_t col, const Piece& values) const {
    const int64_t first = row * cols + col;
    if (cols % kPiece) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        if (col + i < cols) store(address, dtype, first + i, values[i]);
    } else if (dtype == FB_FLOAT32) {
      auto* quads = static_cast<sycl::float4*>(address) + (first >> 2);
      quads[0] = {values[0], values[1], values[2], values[3]};
      quads[1] = {values[4], values[5], values[6], values[7]};
    } else {
      sycl::uint4 pairs;
#pragma unroll
      for (int i = 0; i < 4; i++)
        pairs[i] = narrow(values[2 * i], dtype) | uint32_t(narrow(values[2 * i + 1], dtype)) << 16;
      static_cast<sycl::uint4*>(address)[first >> 3] = pairs;
    }
  }
};

// The largest magnitude among value(begin) to value(end - 1), or NaN if one is, for every lane.
template <class Value>
FB_DEVICE float absmax_of(const sycl::sub_group& lanes, int64_t begin, int64_t end, Value value) {
  uint32_t largest = 0;
  for (int64_t i = begin + lane_of(lanes); i < end; i += kLanes)
    largest = sycl::max(largest, magnitude_bits(value(i)));
  return sycl::bit_cast<float>(sycl::reduce_over_group(lanes, largest, sycl::maximum<uint32_t>()));
}

}  // namespace fb
