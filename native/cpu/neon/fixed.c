/* Bytes are joined into 16-bit levels for the widening multiply-add. */
#include "cpu/neon/fixed_steps.h"

#define KERNELS fb_fixed_neon
#define ELEMENT(r, j) ((r) % 2 * 16 + 2 * (j) + (r) / 2)
#define DECODE_NANOSECONDS 2.0
#define ROW_NANOSECONDS 2.5

FB_SPECIALISED void store_unit(const fb_vector* values, float scale, char* out) {
  const int16x8x4_t words = round_unit(values);
  store_registers((const int8x16_t*)words.val, fb_vset(scale), out);
}

FB_SPECIALISED tables make_tables(const fb_code_book* book, int scale_shift) {
  (void)scale_shift;
  return (tables){{vreinterpretq_s8_u8(vld1q_u8(book->fixed_bytes[0])),
                   vreinterpretq_s8_u8(vld1q_u8(book->fixed_bytes[1]))}};
}

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  (void)units;
  const weights w = look_up(t, codes, *scales);
  return (weights){{vzip1q_s8(w.levels[0], w.levels[1]), vzip2q_s8(w.levels[0], w.levels[1]),
                    vzip1q_s8(w.levels[2], w.levels[3]), vzip2q_s8(w.levels[2], w.levels[3])},
                   w.scales};
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  int32x4_t sum = vdupq_n_s32(0);
  FB_UNROLL
  for (int i = 0; i < 4; i++) {
    const int16x8_t a = vreinterpretq_s16_s8(w->levels[i]),
                    b = vreinterpretq_s16_s8(x_register(x, i));
    sum = vmlal_high_s16(vmlal_s16(sum, vget_low_s16(a), vget_low_s16(b)), a, b);
  }
  return vcvtq_f32_s32(sum);
}

#include "cpu/generic/fixed.h"
