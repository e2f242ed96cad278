// Four neighbouring elements per lane: the unit at which a warp's accesses to floats, 16-bit
// values and 8-bit codes are all contiguous.
#pragma once

#include "gpu/elements.cuh"

namespace fb {

constexpr int kQuad = 4;

template <class T>
FB_DEVICE void unpack_quad(uint2 words, float (&values)[kQuad]) {
  const float2 low = unpack_pair<T>(words.x), high = unpack_pair<T>(words.y);
  values[0] = low.x, values[1] = low.y, values[2] = high.x, values[3] = high.y;
}

template <class T>
FB_DEVICE void load_quad(const T* address, float (&values)[kQuad]) {
  if constexpr (std::is_same_v<T, float>)
    load_vector(address, values);
  else
    unpack_quad<T>(*reinterpret_cast<const uint2*>(address), values);
}

template <class T>
FB_DEVICE void store_quad(T* address, const float (&values)[kQuad]) {
  if constexpr (std::is_same_v<T, float>)
    store_vector(address, values);
  else
    *reinterpret_cast<uint2*>(address) = {pack_pair<T>(values[0], values[1]),
                                          pack_pair<T>(values[2], values[3])};
}

// Likewise, but lets L2 write float32 back early.
template <class T>
FB_DEVICE void stream_quad(T* address, const float (&values)[kQuad]) {
#ifndef FB_HIP
  if constexpr (std::is_same_v<T, float>)
    __stcs(reinterpret_cast<float4*>(address), float4{values[0], values[1], values[2], values[3]});
  else
#endif
    store_quad(address, values);
}

FB_DEVICE uint32_t warp_max(uint32_t value) {
#if !defined(FB_HIP) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  return lanes_max(value);
#endif
}

// The low byte of each.
FB_DEVICE uint32_t pack_bytes(const uint32_t (&words)[kQuad]) {
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40),
                     0x5410);
}

// At most `room` of the four, at any alignment.
FB_DEVICE void store_bytes(uint8_t* address, uint32_t bytes, int room) {
#pragma unroll
  for (int i = 0; i < kQuad; i++)
    if (i < room) address[i] = uint8_t(bytes >> 8 * i);
}

}  // namespace fb
