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

FB_SPECIALISED tables make_tables(const fb_fixed_format* f, fb_geometry g) {
  return (tables){{{vreinterpretq_s8_u8(vld1q_u8(f->level_bytes[0])),
                    vreinterpretq_s8_u8(vld1q_u8(f->level_bytes[1]))}},
                  g};
}

/* For two scales to a unit, its even groups of four elements go first. */
FB_SPECIALISED int source_of(fb_geometry g, int i) {
  return fb_has_halves(g) ? i % 16 / 4 * 8 + i / 16 * 4 + i % 4 : i;
}

FB_SPECIALISED uint8x16_t arranged(fb_geometry g, uint8x16_t pairs) {
  static const uint8_t groups[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return fb_has_halves(g) ? vqtbl1q_u8(pairs, vld1q_u8(groups)) : pairs;
}

FB_SPECIALISED int8x16_t widened(const tables* t, uint8x8_t bytes) {
  return vreinterpretq_s8_s16(t->geometry == FB_UNSIGNED_32 ? vreinterpretq_s16_u16(vmovl_u8(bytes))
                                                            : vmovl_s8(vreinterpret_s8_u8(bytes)));
}

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  (void)units;
  const fb_geometry g = t->geometry;
  if (fb_has_bytes(g)) {
    const uint8x16x2_t bytes = vld2q_u8(codes);
    const uint8x16_t even = arranged(g, bytes.val[0]), odd = arranged(g, bytes.val[1]);
    return (weights){{widened(t, vget_low_u8(even)), widened(t, vget_high_u8(even)),
                      widened(t, vget_low_u8(odd)), widened(t, vget_high_u8(odd))},
                     step_scales(g, scales),
                     g};
  }
  const weights w = look_up(t, arranged(g, vld1q_u8(codes)), scales);
  return (weights){{vzip1q_s8(w.levels[0], w.levels[1]), vzip2q_s8(w.levels[0], w.levels[1]),
                    vzip1q_s8(w.levels[2], w.levels[3]), vzip2q_s8(w.levels[2], w.levels[3])},
                   w.scales,
                   g};
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  int32x4_t low = vdupq_n_s32(0), high = low;
  FB_UNROLL
  for (int i = 0; i < 4; i++) {
    const int16x8_t a = vreinterpretq_s16_s8(w->levels[i]),
                    b = vreinterpretq_s16_s8(x_register(x, i));
    low = vmlal_s16(low, vget_low_s16(a), vget_low_s16(b));
    if (fb_has_halves(w->geometry))
      high = vmlal_high_s16(high, a, b);
    else
      low = vmlal_high_s16(low, a, b);
  }
  return vcvtq_f32_s32(fb_has_halves(w->geometry) ? vpaddq_s32(low, high) : low);
}

#include "cpu/generic/fixed.h"
