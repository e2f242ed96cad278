// The vector of common/optimizer_rule.h: one float per thread.
#pragma once

#include "gpu/portability.cuh"

#define FB_SPECIALISED FB_DEVICE

using fb_vector = float;
using fb_words = uint32_t;
using fb_mask = bool;
using fb_octet = float;  // lane i holds entry i % 8

FB_DEVICE float fb_vset(float a) { return a; }
FB_DEVICE float fb_vfma(float a, float b, float c) { return fmaf(a, b, c); }
FB_DEVICE float fb_vabs(float a) { return fabsf(a); }
FB_DEVICE float fb_vmin(float a, float b) { return fminf(a, b); }
FB_DEVICE float fb_vmax(float a, float b) { return fmaxf(a, b); }
FB_DEVICE bool fb_vless(float a, float b) { return a < b; }
FB_DEVICE bool fb_vboth(bool a, bool b) { return a & b; }
FB_DEVICE float fb_vselect(bool mask, float a, float b) { return mask ? a : b; }
FB_DEVICE float fb_vcopysign(float size, float sign) { return copysignf(size, sign); }
FB_DEVICE uint32_t fb_vbits(float a) { return __float_as_uint(a); }
FB_DEVICE float fb_vfrom_bits(uint32_t a) { return __uint_as_float(a); }

FB_DEVICE float fb_vpick(float table, uint32_t index) { return fb::shuffle(table, int(index)); }

// These two are within 2 ulp, for a normal divisor or radicand. The exact ones would cost as much
// as the rest of the rule.
#ifdef FB_HIP
FB_DEVICE float fb_vdiv(float a, float b) { return __fdividef(a, b); }
FB_DEVICE float fb_vsqrt(float a) { return __fsqrt_rn(a); }
#else
FB_DEVICE float fb_vdiv(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

FB_DEVICE float fb_vsqrt(float a) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
#endif
