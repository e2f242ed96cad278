#include "cpu/neon/vector.h"

enum { DOT_X = 6 };

FB_SPECIALISED fb_vector load_codes(const int8_t* from) {
  int32_t word;
  memcpy(&word, from, sizeof word);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word))))));
}

FB_SPECIALISED fb_vector load_sums(const int32_t* from) { return vcvtq_f32_s32(vld1q_s32(from)); }

FB_SPECIALISED void store_codes(int8_t* to, fb_vector a) {
  const int16x4_t shorts = vmovn_s32(vcvtnq_s32_f32(a));
  const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
  memcpy(to, &bytes, FB_LANES);
}

FB_SPECIALISED fb_vector drop_outliers(fb_vector a, fb_vector limit) {
  return vbslq_f32(vcageq_f32(a, limit), fb_vset(0), a);
}

FB_SPECIALISED fb_vector rotate_lanes(fb_vector a) {
  a = fb_vfma(a, (fb_vector){1, -1, 1, -1}, vrev64q_f32(a));
  return fb_vfma(a, (fb_vector){1, 1, -1, -1}, vextq_f32(a, a, 2));
}

#include "cpu/generic/int8.h"

/* The product of two codes fits in 16 bits, and neighbours are then added into 32. */
enum { WORD_LANES = 4, TILE_VECTORS = 4, TILE_OUTPUTS = 4 };
typedef int32x4_t words;

FB_SPECIALISED words load_words(const int32_t* from) { return vld1q_s32(from); }
FB_SPECIALISED void store_words(int32_t* to, words a) { vst1q_s32(to, a); }

FB_SPECIALISED words first_sums(const int32_t* x) {
  (void)x;
  return vdupq_n_s32(0);
}

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return vpadalq_s16(sums,
                     vmulq_s16(vreinterpretq_s16_s32(x), vreinterpretq_s16_s32(vdupq_n_s32(w))));
}

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles fb_int8_tiles_neon = {TILE_ROWS, TILE_OUTPUTS, FB_TWO_SHORTS, 20, multiply};
