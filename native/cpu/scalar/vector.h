/* A register of float32 lanes: here, just one. Every instruction set has a vector.h with these
 * names, so a kernel written with them (see generic/) compiles for all. No address needs to be
 * aligned beyond its element. */
#ifndef FEWBITS_CPU_VECTOR_H
#define FEWBITS_CPU_VECTOR_H

#include "cpu/elements.h"

/* FB_NAMED(kernel) is kernel_scalar, kernel_avx2 and so on. */
#define FB_NAMED(name) name##_scalar

enum { FB_LANES = 1 };
typedef float fb_vector;

FB_SPECIALISED fb_vector fb_vset(float value) { return value; }
FB_SPECIALISED fb_vector fb_vadd(fb_vector a, fb_vector b) { return a + b; }
FB_SPECIALISED fb_vector fb_vsub(fb_vector a, fb_vector b) { return a - b; }
FB_SPECIALISED fb_vector fb_vmul(fb_vector a, fb_vector b) { return a * b; }
FB_SPECIALISED fb_vector fb_vdiv(fb_vector a, fb_vector b) { return a / b; }
FB_SPECIALISED fb_vector fb_vsqrt(fb_vector a) { return sqrtf(a); }

/* a * b + c: fused everywhere but here. */
FB_SPECIALISED fb_vector fb_vfma(fb_vector a, fb_vector b, fb_vector c) { return a * b + c; }

/* The larger of `largest`, which is not negative, and |a|; NaN if either is. */
FB_SPECIALISED fb_vector fb_vmax_magnitude(fb_vector largest, fb_vector a) {
  return fb_max_magnitude(largest, a);
}

/* Across the lanes: their sum, and the largest of those that fb_vmax_magnitude gave. */
FB_SPECIALISED float fb_vsum(fb_vector a) { return a; }
FB_SPECIALISED float fb_vlargest(fb_vector a) { return a; }

FB_SPECIALISED fb_vector fb_vload(const void* array, int64_t index, fb_dtype dtype) {
  return fb_load(array, index, dtype);
}

FB_SPECIALISED void fb_vstore(void* array, int64_t index, fb_vector a, fb_dtype dtype) {
  fb_store(array, index, a, dtype);
}

FB_SPECIALISED void fb_vtranspose(fb_vector rows[FB_LANES]) { (void)rows; }

#endif
