#include "cpu/int8.h"

#include "cpu/scalar/vector.h"

enum { DOT_X = 2 };

FB_SPECIALISED fb_vector load_codes(const int8_t* from) { return *from; }
FB_SPECIALISED fb_vector load_sums(const int32_t* from) { return (float)*from; }

FB_SPECIALISED void store_codes(int8_t* to, fb_vector a) {
  *to = (int8_t)fb_float_bits(a + FB_INT8_ROUNDER);
}

FB_SPECIALISED fb_vector drop_outliers(fb_vector a, fb_vector limit) {
  return fb_int8_is_outlier(a, limit) ? 0 : a;
}

FB_SPECIALISED fb_vector rotate_lanes(fb_vector a) { return a; }

#include "cpu/generic/int8.h"

/* A form that compilers vectorize for any processor. */
static void multiply(const int32_t* w, int64_t w_stride, int64_t count, const int32_t* x,
                     int64_t depth, int32_t* sums) {
  for (int64_t j = 0; j < count; j++) {
    const int16_t *codes = (const int16_t*)(w + j * w_stride), *xs = (const int16_t*)x;
    uint32_t totals[2 * FB_INT8_ROW_STEP] = {0};
    for (int64_t at = 0; at < depth; at++, codes += 2, xs += 2 * FB_INT8_ROW_STEP)
      for (int i = 0; i < 2 * FB_INT8_ROW_STEP; i += 2) {
        totals[i] += (uint32_t)(int16_t)(xs[i] * codes[0]);
        totals[i + 1] += (uint32_t)(int16_t)(xs[i + 1] * codes[1]);
      }
    for (int i = 0; i < FB_INT8_ROW_STEP; i++)
      sums[j * FB_INT8_ROW_STEP + i] = (int32_t)(totals[2 * i] + totals[2 * i + 1]);
  }
}

const fb_int8_tiles fb_int8_tiles_scalar = {FB_INT8_ROW_STEP, 4, FB_TWO_SHORTS, 8, multiply};
