/* Four float32 lanes. scalar/vector.h describes the names. */
#ifndef FEWBITS_CPU_VECTOR_H
#define FEWBITS_CPU_VECTOR_H

#include <arm_neon.h>

#include "cpu/elements.h"

#define FB_NAMED(name) name##_neon

enum { FB_LANES = 4 };
typedef float32x4_t fb_vector;

FB_SPECIALISED fb_vector fb_vset(float value) { return vdupq_n_f32(value); }
FB_SPECIALISED fb_vector fb_vadd(fb_vector a, fb_vector b) { return vaddq_f32(a, b); }
FB_SPECIALISED fb_vector fb_vsub(fb_vector a, fb_vector b) { return vsubq_f32(a, b); }
FB_SPECIALISED fb_vector fb_vmul(fb_vector a, fb_vector b) { return vmulq_f32(a, b); }
FB_SPECIALISED fb_vector fb_vdiv(fb_vector a, fb_vector b) { return vdivq_f32(a, b); }
FB_SPECIALISED fb_vector fb_vsqrt(fb_vector a) { return vsqrtq_f32(a); }
FB_SPECIALISED fb_vector fb_vfma(fb_vector a, fb_vector b, fb_vector c) {
  return vfmaq_f32(c, a, b);
}

FB_SPECIALISED fb_vector fb_vmax_magnitude(fb_vector largest, fb_vector a) {
  return vreinterpretq_f32_u32(
      vmaxq_u32(vreinterpretq_u32_f32(largest), vreinterpretq_u32_f32(vabsq_f32(a))));
}

FB_SPECIALISED float fb_vsum(fb_vector a) { return vaddvq_f32(a); }

FB_SPECIALISED float fb_vlargest(fb_vector a) {
  return fb_bits_float(vmaxvq_u32(vreinterpretq_u32_f32(a)));
}

FB_SPECIALISED fb_vector fb_vload(const void* array, int64_t index, fb_dtype dtype) {
  if (dtype == FB_FLOAT32) return vld1q_f32((const float*)array + index);
  const uint16x4_t bits = vld1_u16((const uint16_t*)array + index);
  if (dtype == FB_FLOAT16) return vcvt_f32_f16(vreinterpret_f16_u16(bits));
  return vreinterpretq_f32_u32(vshll_n_u16(bits, 16));
}

/* The lanes rounded to a 16-bit dtype. */
FB_SPECIALISED uint16x4_t fb_vnarrow(fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT16) return vreinterpret_u16_f16(vcvt_f16_f32(a));
  const uint32x4_t bits = vreinterpretq_u32_f32(a);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  const uint32x4_t rounded = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
  const uint32x4_t quiet = vorrq_u32(bits, vdupq_n_u32(0x400000));
  return vshrn_n_u32(vbslq_u32(vceqq_f32(a, a), rounded, quiet), 16);
}

FB_SPECIALISED void fb_vstore(void* array, int64_t index, fb_vector a, fb_dtype dtype) {
  if (dtype == FB_FLOAT32)
    vst1q_f32((float*)array + index, a);
  else
    vst1_u16((uint16_t*)array + index, fb_vnarrow(a, dtype));
}

FB_SPECIALISED void fb_vtranspose(fb_vector rows[FB_LANES]) {
  const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
  rows[0] = vzip1q_f32(even.val[0], odd.val[0]);
  rows[1] = vzip2q_f32(even.val[0], odd.val[0]);
  rows[2] = vzip1q_f32(even.val[1], odd.val[1]);
  rows[3] = vzip2q_f32(even.val[1], odd.val[1]);
}

#endif
