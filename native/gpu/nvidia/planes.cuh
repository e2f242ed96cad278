// Codes in planes as bytes, for the kernels on tensor cores. Each plane's fields go to fixed bits
// of a byte: 0 to 3, 4 and 5, and 6, or 4 if that is free. Nibbles are one plane of 4.
#pragma once

#include <cmath>

#include "gpu/kernels.cuh"
#include "gpu/nvidia/ptx.cuh"

namespace fb {

struct Planes {
  uintptr_t fours, twos, ones;
  int bits;            // 0 if the weight has none
  float lowest, step;  // a level is `lowest` plus `step` times its byte
  float center_byte;
};

inline Planes planes_of(const fb_weight& w) {
  const fb_format& f = w.format;
  const int bits = f.codes == FB_PLANES ? f.bits : 4;
  auto plane = [&](int width) { return bits & width ? w.parts[fb_plane_part(bits, width)] : 0; };
  const float step = (f.levels[1] - f.levels[0]) / (bits & 4 ? 1 : 16);
  return {plane(4), plane(2), plane(1), bits, f.levels[0], step, (f.center - f.levels[0]) / step};
}

inline bool is_byte(float value) { return value >= 0 && value < 128 && value == std::floor(value); }

// Whether kernels can load the planes 16 bytes at a time, and centre their bytes exactly.
inline bool is_expandable(const Planes& planes) {
  return (planes.fours | planes.twos | planes.ones) % 16 == 0 && is_byte(planes.center_byte);
}

// As `geometry_of`, for a kernel that makes planes into bytes as it loads them.
Geometry expanded_geometry_of(const fb_weight* weight);

// 32 columns of each of kCount rows. The even columns of eight share a word, and the odd ones the
// next. `fours(row, i)` gives a word of that plane, and so on. `bytes` start as zeros.
template <int kCount, class Fours, class Twos, class Ones>
FB_DEVICE void expand_planes(int bits, Fours fours, Twos twos, Ones ones,
                             uint32_t (&bytes)[kCount][8]) {
  if (bits & 4)
#pragma unroll
    for (int i = 0; i < 8 * kCount; i++)
      bytes[i / 8][i % 8] = fours(i / 8, i % 8 / 2) >> i % 2 * 4 & 0x0f0f0f0f;
  if (bits & 2)
#pragma unroll
    for (int i = 0; i < 8 * kCount; i++) {
      const uint32_t word = twos(i / 8, i % 8 / 4);
      const uint32_t pairs = __byte_perm(word, word >> 4, i % 4 / 2 ? 0x7362 : 0x5140);
      bytes[i / 8][i % 8] |= pairs * (i % 2 ? 4 : 16) & 0x30303030;
    }
  if (bits & 1) {
    const int shift = bits & 2 ? 6 : 4;
    constexpr uint32_t kSpread = 0x41041;  // takes bit 2i of a byte to byte i
#pragma unroll
    for (int i = 0; i < 8 * kCount; i++) {
      const uint32_t alternate = ones(i / 8) >> i % 2 & 0x55555555;
      bytes[i / 8][i % 8] |=
          __byte_perm(alternate, 0, 0x4440 + i % 8 / 2) * (kSpread << shift) & 0x01010101u << shift;
    }
  }
}

}  // namespace fb
