// The vector of common/optimizer_rule.h: one float per work-item.
#pragma once

#include "xpu/launch.hpp"

#define FB_SPECIALISED FB_DEVICE

using fb_vector = float;
using fb_words = uint32_t;
using fb_mask = bool;
using fb_octet = const float*;

FB_DEVICE float fb_vset(float a) { return a; }
FB_DEVICE float fb_vfma(float a, float b, float c) { return sycl::fma(a, b, c); }
FB_DEVICE float fb_vdiv(float a, float b) { return a / b; }
FB_DEVICE float fb_vsqrt(float a) { return sycl::sqrt(a); }
FB_DEVICE float fb_vabs(float a) { return sycl::fabs(a); }
FB_DEVICE float fb_vmin(float a, float b) { return sycl::fmin(a, b); }
FB_DEVICE float fb_vmax(float a, float b) { return sycl::fmax(a, b); }
FB_DEVICE bool fb_vless(float a, float b) { return a < b; }
FB_DEVICE bool fb_vboth(bool a, bool b) { return a && b; }
FB_DEVICE float fb_vselect(bool mask, float a, float b) { return mask ? a : b; }
FB_DEVICE float fb_vcopysign(float size, float sign) { return sycl::copysign(size, sign); }
FB_DEVICE uint32_t fb_vbits(float a) { return sycl::bit_cast<uint32_t>(a); }
FB_DEVICE float fb_vfrom_bits(uint32_t a) { return sycl::bit_cast<float>(a); }
FB_DEVICE float fb_vpick(const float* table, uint32_t index) { return table[index % 8]; }
