/* A register holds the low bytes of eight values and then their high bytes, so one 2 x 2 matrix
 * product gives all four products of bytes. x's scales weigh each lane by its power of 256. */
#include "cpu/neon/fixed_steps.h"

#define KERNELS fb_fixed_i8mm
#define GEOMETRIES FB_NIBBLES_16 /* each lane sums a whole unit */
#define DECODE_NANOSECONDS 1.2
#define ROW_NANOSECONDS 0.9

FB_SPECIALISED void pair_halves(int8x16_t low, int8x16_t high, int8x16_t out[2]) {
  out[0] = vcombine_s8(vget_low_s8(low), vget_low_s8(high));
  out[1] = vcombine_s8(vget_high_s8(low), vget_high_s8(high));
}

FB_SPECIALISED void store_unit(const fb_vector* values, float scale, char* out) {
  const int16x8x4_t words = round_unit(values);
  int8x16_t registers[4];
  FB_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const int8x16x2_t bytes = signed_bytes(words.val[i], words.val[i + 1]);
    pair_halves(bytes.val[0], bytes.val[1], registers + i);
  }
  store_registers(registers, vmulq_n_f32((fb_vector){1, 256, 256, 65536}, scale), out);
}

#define make_tables signed_tables
#define source_of(geometry, i) (i)

FB_SPECIALISED weights decode_step(const tables* t, const uint8_t* codes,
                                   const fb_stored_float* scales, int units) {
  (void)units;
  weights w = look_up(t, vld1q_u8(codes), scales);
  pair_halves(w.levels[0], w.levels[1], w.levels);
  pair_halves(w.levels[2], w.levels[3], w.levels + 2);
  return w;
}

FB_SPECIALISED fb_vector dot_step(const weights* w, const char* x) {
  int32x4_t sum = vdupq_n_s32(0);
  FB_UNROLL
  for (int i = 0; i < 4; i++) sum = vmmlaq_s32(sum, w->levels[i], x_register(x, i));
  return vcvtq_f32_s32(sum);
}

#include "cpu/generic/fixed.h"
