/* The arithmetic that defines the formats, one element at a time, for host and device alike.
 * Vector kernels must give the same bytes as these. */
#ifndef FEWBITS_COMMON_NUMERICS_H
#define FEWBITS_COMMON_NUMERICS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "fewbits.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FB_INLINE static inline __host__ __device__
#else
#define FB_INLINE static inline
#endif

#ifdef __GNUC__
#define FB_ALWAYS_INLINE FB_INLINE __attribute__((always_inline))
#define FB_UNREACHABLE() __builtin_unreachable()
#else
#define FB_ALWAYS_INLINE FB_INLINE
#define FB_UNREACHABLE() __assume(0)
#endif

/* Operations that round once and never fuse. Host code is built with -ffp-contract=off. */
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define FB_MUL(a, b) __fmul_rn(a, b)
#define FB_ADD(a, b) __fadd_rn(a, b)
#define FB_DIV(a, b) __fdiv_rn(a, b)
#else
#define FB_MUL(a, b) ((a) * (b))
#define FB_ADD(a, b) ((a) + (b))
#define FB_DIV(a, b) ((a) / (b))
#endif

/* On the host a part may lie at any address, as in a mapped file. */
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(__SYCL_DEVICE_ONLY__)
#define FB_READ(type, value, part, index) ((value) = ((const type*)(part))[index])
#else
#define FB_READ(type, value, part, index) \
  memcpy(&(value), (const char*)(part) + (index) * sizeof(type), sizeof(type))
#endif

/* A block is normalised by at least this, so an all-zero block divides safely. */
#define FB_SMALLEST_SCALE 1e-38f
#define FB_INT8_STEP (1.0f / 127.0f)

enum {
  FB_TABLE_LEVELS = 256,
  FB_NESTED_BLOCKSIZE = 256, /* of the 4-bit formats */
  FB_MIN_BLOCKSIZE_4BIT = 32,
  FB_MAX_BLOCKSIZE_4BIT = 4096,
  /* The nested offset is a float64 mean, summed in this fixed order: pad the scales with zeros to
   * groups of FB_SUM_GROUP; in each, add the upper half onto the lower until one value is left;
   * repeat on those sums until there is one. Then divide by the count and round to float32. */
  FB_SUM_GROUP = 256
};

FB_INLINE int64_t fb_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FB_INLINE int64_t fb_round_up(int64_t a, int64_t b) { return fb_ceil_div(a, b) * b; }
FB_INLINE int64_t fb_min(int64_t a, int64_t b) { return a < b ? a : b; }
FB_INLINE int64_t fb_max(int64_t a, int64_t b) { return a > b ? a : b; }
FB_INLINE bool fb_has_odd_bits(int byte) { return 0x6996 >> ((byte ^ byte >> 4) & 15) & 1; }

enum { FB_MAGNITUDE_MASK = 0x7fffffff, FB_INFINITY_BITS = 0x7f800000 };

typedef union fb_float_word {
  float value;
  uint32_t bits;
} fb_float_word;

FB_INLINE uint32_t fb_float_bits(float value) {
  fb_float_word word;
  word.value = value;
  return word.bits;
}

FB_INLINE float fb_bits_float(uint32_t bits) {
  fb_float_word word;
  word.bits = bits;
  return word.value;
}

FB_INLINE float fb_from_bfloat16(uint16_t bits) { return fb_bits_float((uint32_t)bits << 16); }

FB_INLINE float fb_from_float16(uint16_t bits) {
  const uint32_t sign = (uint32_t)(bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest < 0x400) return fb_bits_float(sign | fb_float_bits((float)rest * 0x1p-24f));
  if (rest < 0x7c00) return fb_bits_float(sign | ((rest << 13) + ((127 - 15) << 23)));
  return fb_bits_float(sign | FB_INFINITY_BITS | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0));
}

FB_INLINE int fb_dtype_bytes(fb_dtype dtype) { return dtype == FB_FLOAT32 ? 4 : 2; }
FB_INLINE int64_t fb_element_count(const fb_weight* w) { return w->rows * w->cols; }

/* Unless blocks are flat. A row that is one block has a scale even if it has no columns. */
FB_INLINE int64_t fb_row_blocks(const fb_weight* w) {
  return w->blocksize == w->cols ? 1 : fb_ceil_div(w->cols, w->blocksize);
}

FB_INLINE int64_t fb_block_count(const fb_weight* w) {
  if (w->format.flat) return fb_ceil_div(fb_element_count(w), w->blocksize);
  if (!w->rows) return 0;
  return w->rows / w->matrix_rows * fb_ceil_div(w->matrix_rows, w->format.block_rows) *
         fb_row_blocks(w);
}

FB_INLINE float fb_unnest(float level, float nested_scale, float offset) {
  return FB_ADD(FB_MUL(level, nested_scale), offset);
}

/* For float32 or FB_LOOKUP scales only. */
FB_INLINE float fb_block_scale(const fb_weight* w, int64_t block) {
  if (!w->nested_blocksize) return ((const float*)w->parts[FB_SCALES])[block];
  const uint8_t code = ((const uint8_t*)w->parts[FB_SCALES])[block];
  return fb_unnest(((const float*)w->parts[FB_NESTED_TABLE])[code],
                   ((const float*)w->parts[FB_NESTED_SCALES])[block / w->nested_blocksize],
                   *(const float*)w->parts[FB_NESTED_OFFSET]);
}

FB_INLINE int fb_code_4bit(const uint8_t* codes, int64_t index) {
  return codes[index / 2] >> (index % 2 ? 0 : 4) & 15;
}

FB_INLINE float fb_decode_int8(int8_t code, float scale) {
  return FB_MUL(FB_MUL((float)code, scale), FB_INT8_STEP);
}

/* What a block's values are multiplied by before they are encoded. */
FB_INLINE float fb_inverse_scale(float absmax) {
  return FB_DIV(1.0f, absmax < FB_SMALLEST_SCALE ? FB_SMALLEST_SCALE : absmax);
}

/* The nearest of 256 ascending levels; a tie goes to the lower. Midpoints are exact in float64. */
FB_INLINE int fb_nearest_level(const float* levels, float u) {
  int code = 0;
  for (int step = FB_TABLE_LEVELS / 2; step; step /= 2)
    if (2.0 * u > (double)levels[code + step - 1] + levels[code + step]) code += step;
  return code;
}

/* With a larger scale, the block might decode to infinity in its own dtype. */
FB_INLINE float fb_largest_scale(fb_dtype dtype) {
  return dtype == FB_FLOAT16 ? 65504.0f : 0x1.fep127f;
}

/* The nested code of a block's scale. `nested_scale` is the largest |scale - offset| of its run.
 * Beside much larger neighbours the nearest code can decode to the wrong sign, which would negate
 * the whole block, so it is moved until the sign is right. It is also kept from rounding up to a
 * scale that would decode to infinity in `dtype`. */
FB_INLINE int fb_nest(const float* levels, float scale, float nested_scale, float offset,
                      fb_dtype dtype) {
  int code =
      fb_nearest_level(levels, FB_MUL(FB_ADD(scale, -offset), fb_inverse_scale(nested_scale)));
  while (scale > 0 && code < FB_TABLE_LEVELS - 1 &&
         fb_unnest(levels[code], nested_scale, offset) <= 0)
    code++;
  const float largest = scale > fb_largest_scale(dtype) ? scale : fb_largest_scale(dtype);
  while (code > 0 && fb_unnest(levels[code], nested_scale, offset) > largest) code--;
  return code;
}

#endif
