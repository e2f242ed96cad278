/* What the three Arm fixed-point kernels share. A step is one unit, which two table look-ups turn
 * into low and high bytes: of its even elements, and of its odd ones. */
#include "cpu/fixed.h"
#include "cpu/neon/words.h"

#define FEWEST_STREAMS 2
#define STREAMS 2

/* The rounded values: even elements below 16, even ones from 16 up, then the odd ones likewise. */
FB_SPECIALISED int16x8x4_t round_unit(const fb_vector* values) {
  int16x8_t words[4];
  FB_UNROLL
  for (int i = 0; i < 4; i++)
    words[i] =
        vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(values[2 * i])), vcvtnq_s32_f32(values[2 * i + 1]));
  return (int16x8x4_t){{vuzp1q_s16(words[0], words[1]), vuzp1q_s16(words[2], words[3]),
                        vuzp2q_s16(words[0], words[1]), vuzp2q_s16(words[2], words[3])}};
}

/* Sixteen words as 256 * high + low, with both bytes signed. Low comes first. */
FB_SPECIALISED int8x16x2_t signed_bytes(int16x8_t first, int16x8_t second) {
  return (int8x16x2_t){{vmovn_high_s16(vmovn_s16(first), second),
                        vrshrn_high_n_s16(vrshrn_n_s16(first, 8), second, 8)}};
}

typedef struct tables {
  int8x16x2_t bytes;
  fb_geometry geometry;
} tables;

FB_SPECIALISED tables signed_tables(const fb_fixed_format* f, fb_geometry g) {
  return (tables){signed_bytes(vld1q_s16(f->levels), vld1q_s16(f->levels + 8)), g};
}

typedef struct weights {
  int8x16_t levels[4];
  fb_vector scales;
  fb_geometry geometry;
} weights;

FB_SPECIALISED fb_vector step_scales(fb_geometry g, const fb_stored_float* scales) {
  return fb_has_halves(g) ? vcombine_f32(vdup_n_f32(scales[0]), vdup_n_f32(scales[1]))
                          : fb_vset(*scales);
}

FB_SPECIALISED weights look_up(const tables* t, uint8x16_t bytes, const fb_stored_float* scales) {
  const uint8x16_t even = vshrq_n_u8(bytes, 4), odd = vandq_u8(bytes, vdupq_n_u8(15));
  return (weights){{vqtbl1q_s8(t->bytes.val[0], even), vqtbl1q_s8(t->bytes.val[1], even),
                    vqtbl1q_s8(t->bytes.val[0], odd), vqtbl1q_s8(t->bytes.val[1], odd)},
                   step_scales(t->geometry, scales),
                   t->geometry};
}

FB_SPECIALISED int8x16_t x_register(const char* x, int index) {
  return vld1q_s8((const int8_t*)x + index * FB_UNIT_BYTES);
}

FB_SPECIALISED void store_registers(const int8x16_t registers[4], fb_vector scales, char* out) {
  memcpy(out, registers, 4 * sizeof *registers);
  memcpy(out + 4 * sizeof *registers, &scales, sizeof scales);
}
