/* Levels and x stay split into signed bytes, whose four products are summed by Horner's rule. */
#include "cpu/neon/fixed_steps.h"

#define KERNELS fb_fixed_dotprod
#define GEOMETRIES FB_UNSIGNED_32
#define DECODE_NANOSECONDS 1.3
#define ROW_NANOSECONDS 2.3

FB_SPECIALISED void store_unit(const fb_vector* values, float scale, char* out) {
  const int16x8x4_t words = round_unit(values);
  const int8x16x2_t even = signed_bytes(words.val[0], words.val[1]);
  const int8x16x2_t odd = signed_bytes(words.val[2], words.val[3]);
  store_registers((int8x16_t[]){even.val[0], even.val[1], odd.val[0], odd.val[1]}, fb_vset(scale),
                  out);
}

#define make_tables signed_tables
#define source_of(geometry, i) (i)

/* A signed code is a low byte, and there is no high one. */
FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  (void)units;
  if (!fb_has_bytes(t->geometry)) return look_up(t, vld1q_u8(codes), scales);
  const int8x16x2_t bytes = vld2q_s8((const int8_t*)codes);
  return (weights){{bytes.val[0], vdupq_n_s8(0), bytes.val[1], vdupq_n_s8(0)},
                   step_scales(t->geometry, scales),
                   t->geometry};
}

/* Adds one byte of the levels times one byte of x: 0 is the low byte and 1 the high. */
FB_SPECIALISED int32x4_t add_products(int32x4_t sum, const weights* w, int of_w, const char* x,
                                      int of_x) {
  if (of_w && fb_has_bytes(w->geometry)) return sum;
  sum = vdotq_s32(sum, w->levels[of_w], x_register(x, of_x));
  return vdotq_s32(sum, w->levels[2 + of_w], x_register(x, 2 + of_x));
}

FB_SPECIALISED int32x4_t shift_byte(int32x4_t sum) {
  return vreinterpretq_s32_u32(vshlq_n_u32(vreinterpretq_u32_s32(sum), 8));
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  int32x4_t sum = shift_byte(add_products(vdupq_n_s32(0), w, 1, x, 1));
  sum = shift_byte(add_products(add_products(sum, w, 1, x, 0), w, 0, x, 1));
  return vcvtq_f32_s32(add_products(sum, w, 0, x, 0));
}

#include "cpu/generic/fixed.h"
