// A warp's view of one block of 256 elements. Lane l holds elements 4l to 4l + 3 of each half.
//
// Types are chosen at run time, by branches that a whole warp takes together. Loads only fetch raw
// words, and conversion comes later, so that all of a block's loads are in flight at once.
#pragma once

#include "gpu/dynamic8/quads.cuh"

namespace fb {

constexpr int kHalves = 2;
constexpr int kHalf = kLanes * kQuad;
static_assert(kHalves * kHalf == FB_STATE_BLOCKSIZE);

using Values = float[kHalves][kQuad];
using Words = uint4[kHalves];  // a quad fills one word for each byte of its type

// Plain accesses through an integer address would be split, and tested for being in shared memory.
template <class T>
FB_DEVICE T load_global(uintptr_t address) {
#ifdef FB_HIP
  return *reinterpret_cast<const T*>(address);
#else
  return __ldcs(reinterpret_cast<const T*>(address));
#endif
}

template <class T>
FB_DEVICE void store_global(uintptr_t address, T value) {
#ifdef FB_HIP
  *reinterpret_cast<T*>(address) = value;
#else
  __stcs(reinterpret_cast<T*>(address), value);
#endif
}

// A quad of which only the first `left` elements exist, aligned only to an element.
FB_DEVICE uint4 fetch_ragged(uintptr_t address, int bytes, int left, uint32_t padding) {
  uint32_t e[kQuad];
#pragma unroll
  for (int i = 0; i < kQuad; i++) {
    e[i] = padding;
    if (i < left)
      e[i] = bytes == 4   ? load_global<uint32_t>(address + 4 * i)
             : bytes == 2 ? load_global<uint16_t>(address + 2 * i)
                          : load_global<uint8_t>(address + i);
  }
  if (bytes == 4) return {e[0], e[1], e[2], e[3]};
  if (bytes == 1) return {pack_bytes(e), 0, 0, 0};
  return {__byte_perm(e[0], e[1], 0x5410), __byte_perm(e[2], e[3], 0x5410), 0, 0};
}

template <int kBytes>
FB_DEVICE void store_ragged(uintptr_t address, int left, uint4 quad) {
  using Element =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;
  const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
  for (int i = 0; i < kQuad; i++)
    if (i < left)
      store_global(address + i * kBytes, Element(words[i * kBytes / 4] >> i * kBytes % 4 * 8));
}

struct Block {
  int64_t first;  // this lane's first element
  int left;       // elements from there to the tile's end
  bool whole;     // all 256 exist, and are aligned to 16 bytes

  // Elements past the tensor's end read as the low bits of `padding`.
  template <bool kWhole>
  FB_DEVICE void fetch(uintptr_t array, int bytes, Words& words, uint32_t padding) const {
#pragma unroll
    for (int h = 0; h < kHalves; h++) {
      const uintptr_t address = array + first * bytes + h * kHalf * bytes;
      if (!kWhole) {
        words[h] = fetch_ragged(address, bytes, left - h * kHalf, padding);
      } else if (bytes == 4) {
        words[h] = load_global<uint4>(address);
      } else if (bytes == 2) {
        const uint2 pair = load_global<uint2>(address);
        words[h].x = pair.x, words[h].y = pair.y;
      } else {
        words[h].x = load_global<uint32_t>(address);
      }
    }
  }

  template <int kBytes>
  FB_DEVICE void store_words(uintptr_t array, const Words& words) const {
    const uintptr_t address = array + first * kBytes;
    if (!whole) {
#pragma unroll
      for (int h = 0; h < kHalves; h++)
        store_ragged<kBytes>(address + h * kHalf * kBytes, left - h * kHalf, words[h]);
      return;
    }
#pragma unroll
    for (int h = 0; h < kHalves; h++) {
      if constexpr (kBytes == 4) store_global<uint4>(address + h * kHalf * kBytes, words[h]);
      if constexpr (kBytes == 2)
        store_global<uint2>(address + h * kHalf * kBytes, {words[h].x, words[h].y});
      if constexpr (kBytes == 1) store_global<uint32_t>(address + h * kHalf * kBytes, words[h].x);
    }
  }

  FB_DEVICE void store(uintptr_t array, fb_dtype dtype, const Values& values) const {
    Words words;
    if (dtype == FB_FLOAT32) {
#pragma unroll
      for (int h = 0; h < kHalves; h++)
        words[h] = {__float_as_uint(values[h][0]), __float_as_uint(values[h][1]),
                    __float_as_uint(values[h][2]), __float_as_uint(values[h][3])};
      return store_words<4>(array, words);
    }
    dtype == FB_BFLOAT16 ? pack<BFloat>(values, words) : pack<Half>(values, words);
    store_words<2>(array, words);
  }

  template <class T>
  static FB_DEVICE void pack(const Values& values, Words& words) {
#pragma unroll
    for (int h = 0; h < kHalves; h++)
      words[h] = {pack_pair<T>(values[h][0], values[h][1]),
                  pack_pair<T>(values[h][2], values[h][3]), 0, 0};
  }
};

FB_DEVICE void unpack(const Words& words, fb_dtype dtype, Values& values) {
  if (dtype == FB_FLOAT32) {
#pragma unroll
    for (int h = 0; h < kHalves; h++) {
      values[h][0] = __uint_as_float(words[h].x), values[h][1] = __uint_as_float(words[h].y);
      values[h][2] = __uint_as_float(words[h].z), values[h][3] = __uint_as_float(words[h].w);
    }
  } else if (dtype == FB_BFLOAT16) {
#pragma unroll
    for (int h = 0; h < kHalves; h++) unpack_quad<BFloat>({words[h].x, words[h].y}, values[h]);
  } else {
#pragma unroll
    for (int h = 0; h < kHalves; h++) unpack_quad<Half>({words[h].x, words[h].y}, values[h]);
  }
}

}  // namespace fb
