// The three element types, and moving them between memory and float32 registers.
#pragma once

#include <type_traits>

#include "fewbits.h"
#include "gpu/portability.cuh"

namespace fb {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

// Calls `function` with a value of the element type that `dtype` names.
template <class Function>
auto with_dtype(fb_dtype dtype, Function function) {
  if (dtype == FB_FLOAT32) return function(float{});
  return dtype == FB_FLOAT16 ? function(Half{}) : function(BFloat{});
}

template <class Function>
auto with_16bit_dtype(fb_dtype dtype, Function function) {
  return dtype == FB_FLOAT16 ? function(Half{}) : function(BFloat{});
}

FB_DEVICE float to_float(float value) { return value; }
FB_DEVICE float to_float(Half value) { return half_to_float(value.bits); }
FB_DEVICE float to_float(BFloat value) { return __uint_as_float(uint32_t(value.bits) << 16); }

// Two 16-bit elements in one word, `low` first in memory.
template <class T>
FB_DEVICE uint32_t pack_pair(float low, float high) {
  return std::is_same_v<T, Half> ? floats_to_halves(low, high) : floats_to_bfloats(low, high);
}

template <class T>
FB_DEVICE float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, Half>)
    return {half_to_float(bits), half_to_float(bits >> 16)};
  else
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
}

template <class T>
FB_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>)
    return value;
  else
    return T{uint16_t(pack_pair<T>(value, 0))};
}

// For arrays touched too rarely to earn a kernel per type, such as a bias.
FB_DEVICE float load_any(const void* array, fb_dtype dtype, int64_t index) {
  if (dtype == FB_FLOAT32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == FB_FLOAT16 ? to_float(Half{bits}) : to_float(BFloat{bits});
}

FB_DEVICE void store_any(void* array, fb_dtype dtype, int64_t index, float value) {
  if (dtype == FB_FLOAT32)
    static_cast<float*>(array)[index] = value;
  else if (dtype == FB_FLOAT16)
    static_cast<Half*>(array)[index] = from_float<Half>(value);
  else
    static_cast<BFloat*>(array)[index] = from_float<BFloat>(value);
}

// From an index that is a multiple of four on.
FB_DEVICE void store_four(void* array, fb_dtype dtype, int64_t index, float4 v) {
  if (dtype == FB_FLOAT32)
    static_cast<float4*>(array)[index >> 2] = v;
  else if (dtype == FB_FLOAT16)
    static_cast<uint2*>(array)[index >> 2] = {pack_pair<Half>(v.x, v.y), pack_pair<Half>(v.z, v.w)};
  else
    static_cast<uint2*>(array)[index >> 2] = {pack_pair<BFloat>(v.x, v.y),
                                              pack_pair<BFloat>(v.z, v.w)};
}

// kCount elements in 16-byte accesses, so `address` is aligned to 16 bytes.
template <class T, int kCount>
FB_DEVICE void load_vector(const T* address, float (&values)[kCount]) {
  constexpr int kPerAccess = 16 / sizeof(T);
  static_assert(kCount % kPerAccess == 0);
#pragma unroll
  for (int i = 0; i < kCount; i += kPerAccess) {
    const uint4 vector = *reinterpret_cast<const uint4*>(address + i);
    const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int w = 0; w < 4; w++) {
      if constexpr (std::is_same_v<T, float>) {
        values[i + w] = __uint_as_float(words[w]);
      } else {
        const float2 pair = unpack_pair<T>(words[w]);
        values[i + 2 * w] = pair.x, values[i + 2 * w + 1] = pair.y;
      }
    }
  }
}

template <class T, int kCount>
FB_DEVICE void store_vector(T* address, const float (&values)[kCount]) {
  constexpr int kPerAccess = 16 / sizeof(T);
  static_assert(kCount % kPerAccess == 0);
#pragma unroll
  for (int i = 0; i < kCount; i += kPerAccess) {
    uint32_t words[4];
#pragma unroll
    for (int w = 0; w < 4; w++) {
      if constexpr (std::is_same_v<T, float>)
        words[w] = __float_as_uint(values[i + w]);
      else
        words[w] = pack_pair<T>(values[i + 2 * w], values[i + 2 * w + 1]);
    }
    *reinterpret_cast<uint4*>(address + i) = {words[0], words[1], words[2], words[3]};
  }
}

// |value| as an integer. These order as the floats do, with NaN above infinity, so an integer
// maximum carries a NaN along where fmaxf would drop it.
FB_DEVICE uint32_t magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffffu; }
constexpr uint32_t kInfinityBits = 0x7f800000u;

// Reductions over aligned runs of `width` lanes, a power of two. Every lane gets the result.
template <class T>
FB_DEVICE T lanes_sum(T value, int width = kLanes) {
  for (int mask = width / 2; mask; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

FB_DEVICE uint32_t lanes_max(uint32_t value, int width = kLanes) {
  for (int mask = width / 2; mask; mask /= 2) value = max(value, shuffle_xor(value, mask));
  return value;
}

}  // namespace fb
