// Recipes: what a format stores for one unit of a row, as constants for the scale loader.
#pragma once

#include <cmath>

#include "gpu/kernels.cuh"
#include "gpu/nvidia/ptx.cuh"

namespace fb {

constexpr int kCells = 4;  // of 16 columns, in a unit

// Every kind of number becomes a float by the same four instructions. It is moved to the top of a
// word, then down to where a float32 has such bits.
struct NumberCode {
  fb_number type;
  int size_shift;  // log2 of the bytes of a unit's numbers
  uint32_t selectors[kCells];
  int shift;
  uint32_t mask, flip;
  float times, plus;
  float largest;  // beyond it are its infinity and NaN

  // If the constants are kKnown to the compiler, most of this folds away.
  template <bool kKnown>
  FB_DEVICE float decode(uint32_t low, uint32_t high, int cell) const {
    const int top = bits<kKnown>(low, high, cell), byte = selectors[cell] % 4;
    if (kKnown && (type == FB_U8 || type == FB_I8))
      return __uint_as_float(__byte_perm(low ^ flip % 256 * 0x01010101, flip, 0x7650 + byte)) +
             plus;
#if __CUDA_ARCH__ >= 900
    if (kKnown && type == FB_E4M3)
      return half_to_float(e4m3_pair(low >> byte / 2 * 16) >> byte % 2 * 16);
#endif
    if (kKnown && type == FB_F32) return __int_as_float(top);
    if (kKnown && type == FB_F16) return half_to_float(top >> 16);
    const float value = fmaf(__uint_as_float((top >> shift & mask) ^ flip), times, plus);
    return (!kKnown || type == FB_E4M3) && fabsf(value) > largest ? __uint_as_float(~0u) : value;
  }

  template <bool kKnown>
  FB_DEVICE uint32_t bits(uint32_t low, uint32_t high, int cell) const {
    return kKnown ? __byte_perm(low, high, selectors[cell])
                  : permute_bytes(low, high, selectors[cell]);
  }
};

__host__ __device__ constexpr NumberCode number_code(fb_number type, int in_unit) {
  constexpr uint32_t kTwoTo23 = 0x4b000000;
  const int bytes = type == FB_F32 ? 4 : type == FB_F16 || type == FB_BF16 ? 2 : 1;
  NumberCode code = {type, bytes / 2 + in_unit / 2, {}, 0, ~0u, 0, 1, -0.0f, INFINITY};
  for (int cell = 0; cell < kCells; cell++)
    code.selectors[cell] = (bytes == 4   ? 0x3210
                            : bytes == 2 ? 0x1010
                                         : 0) +
                           0x1111 * bytes * (cell * in_unit / kCells);
  if (type == FB_BF16) code.mask = 0xffff0000;
  if (type == FB_F16)
    code.shift = 3, code.mask = 0x8fffe000, code.times = 0x1p112f, code.largest = 65504;
  if (type == FB_E4M3)
    code.shift = 4, code.mask = 0x87f00000, code.times = 0x1p120f, code.largest = 448;
  if (type == FB_E8M0) code.shift = 1, code.mask = 0x7f800000;
  if (type == FB_U8 || type == FB_I8) {
    const int sign = type == FB_I8 ? 128 : 0;
    code.shift = 24, code.mask = 0xff, code.flip = kTwoTo23 | sign, code.plus = -0x1p23f - sign;
  }
  return code;
}

enum Offsets { kNoOffsets, kZeroPoints, kMins };

struct Recipe {
  int unit_blocks;  // 1, 2 or 4
  Offsets offsets;
  NumberCode scale, offset, nested;
};

__host__ __device__ constexpr Recipe recipe_of(fb_number scales, int unit_blocks,
                                               Offsets offsets = kNoOffsets,
                                               fb_number nested = FB_ABSENT) {
  return {unit_blocks, offsets, number_code(scales, unit_blocks),
          number_code(offsets == kMins ? scales : FB_I8, unit_blocks), number_code(nested, 1)};
}

// The loader has a branch for each of these in which the constants are known. That takes a third of
// the instructions. Any other recipe is read from the kernel's arguments.
__host__ __device__ constexpr int usual_recipes(Geometry geometry) {
  return geometry == kBlock4 ? 9 : 3;
}

__host__ __device__ constexpr Recipe usual_recipe(Geometry geometry, int index) {
  if (index == 0) return recipe_of(FB_F16, 2);  // Q4_0, Q8_0
  if (geometry == kBlock8)
    return index == 1 ? recipe_of(FB_F32, 1)                         // FP8
                      : recipe_of(FB_I8, 4, kNoOffsets, FB_F16);     // Q6_K
  if (index == 1) return recipe_of(FB_F32, 2);                       // NF4 in blocks of 32
  if (index == 2) return recipe_of(FB_F16, 1, kZeroPoints);          // GPTQ, AWQ
  if (index == 3) return recipe_of(FB_F16, 1);                       // the same, symmetric
  if (index == 4) return recipe_of(FB_E8M0, 2);                      // MXFP4
  if (index == 5) return recipe_of(FB_E4M3, 4, kNoOffsets, FB_F32);  // NVFP4
  if (index == 6) return recipe_of(FB_F16, 2, kMins);                // Q4_1
  if (index == 7) return recipe_of(FB_I8, 2, kNoOffsets, FB_F16);    // IQ4_XS
  return recipe_of(FB_U8, 2, kMins, FB_F16);                         // Q4_K
}

}  // namespace fb
