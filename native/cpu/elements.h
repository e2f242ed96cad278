/* One element of any dtype, read as float32 or rounded from it. Each instruction set's vector.h
 * has the same for a register, with the same results. */
#ifndef FEWBITS_CPU_ELEMENTS_H
#define FEWBITS_CPU_ELEMENTS_H

#include <math.h>
#include <string.h>

#include "common/formats.h"

/* For a kernel body that its callers specialise by passing constants. */
#define FB_SPECIALISED static inline __attribute__((always_inline))

/* Before a loop over a tile's registers, which must be unrolled for them to be registers. */
#ifdef __clang__
#define FB_UNROLL _Pragma("unroll")
#else
#define FB_UNROLL _Pragma("GCC unroll 32")
#endif

/* Calls function(arguments..., dtype) with the dtype as a constant. */
#define FB_WITH_DTYPE(dtype, function, ...)                    \
  ((dtype) == FB_FLOAT32   ? function(__VA_ARGS__, FB_FLOAT32) \
   : (dtype) == FB_FLOAT16 ? function(__VA_ARGS__, FB_FLOAT16) \
                           : function(__VA_ARGS__, FB_BFLOAT16))

/* A weight's parts may lie at any address, as in a mapped file. */
typedef float fb_stored_float __attribute__((aligned(1), may_alias));

/* These order as |value| does, with NaN above infinity. */
FB_INLINE uint32_t fb_magnitude_bits(float value) {
  return fb_float_bits(value) & FB_MAGNITUDE_MASK;
}

/* The larger of |a| and |b|, or NaN if either is. */
FB_INLINE float fb_max_magnitude(float a, float b) {
  return fb_bits_float((uint32_t)fb_max(fb_magnitude_bits(a), fb_magnitude_bits(b)));
}

FB_INLINE uint16_t fb_to_bfloat16(float value) {
  const uint32_t bits = fb_float_bits(value);
  if (isnan(value)) return (uint16_t)(bits >> 16 | 0x40);
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

FB_INLINE uint16_t fb_to_float16(float value) {
  const uint32_t sign = fb_float_bits(value) >> 16 & 0x8000, rest = fb_magnitude_bits(value);
  const float size = fb_bits_float(rest);
  if (isnan(value)) return (uint16_t)(sign | 0x7e00 | (rest >> 13 & 0x3ff));
  if (size >= 65520.0f) return (uint16_t)(sign | 0x7c00);
  /* Beside 0.5, float32's last place is float16's subnormal step, so the sum does the rounding. */
  if (size < 0x1p-14f) return (uint16_t)(sign | (fb_float_bits(size + 0.5f) & 0x7ff));
  return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

FB_INLINE float fb_load(const void* array, int64_t index, fb_dtype dtype) {
  if (dtype == FB_FLOAT32) return ((const float*)array)[index];
  uint16_t bits; /* a weight's part may lie at any address */
  FB_READ(uint16_t, bits, array, index);
  return dtype == FB_FLOAT16 ? fb_from_float16(bits) : fb_from_bfloat16(bits);
}

FB_INLINE void fb_store(void* array, int64_t index, float value, fb_dtype dtype) {
  if (dtype == FB_FLOAT32)
    ((float*)array)[index] = value;
  else
    ((uint16_t*)array)[index] = dtype == FB_FLOAT16 ? fb_to_float16(value) : fb_to_bfloat16(value);
}

/* The address of an element. Like strchr, it serves constant and writable arrays alike. */
FB_INLINE void* fb_at(const void* array, int64_t index, fb_dtype dtype) {
  return (char*)array + index * fb_dtype_bytes(dtype);
}

/* Asks for the cache line `ahead` bytes past `address`, which may be outside the array. */
FB_SPECIALISED void fb_prefetch(const void* address, int64_t ahead) {
  __builtin_prefetch((const void*)((uintptr_t)address + (uintptr_t)ahead));
}

/* The same, but only as far as the second-level cache. */
FB_SPECIALISED void fb_prefetch_far(const void* address, int64_t ahead) {
  __builtin_prefetch((const void*)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

#endif
