#include <arm_neon.h>

#include "cpu/elements.h"

enum { WORD_LANES = 4, TILE_VECTORS = 4, TILE_OUTPUTS = 4 };
typedef int32x4_t words;

FB_SPECIALISED words load_words(const int32_t* from) { return vld1q_s32(from); }
FB_SPECIALISED void store_words(int32_t* to, words a) { vst1q_s32(to, a); }

FB_SPECIALISED words first_sums(const int32_t* x) {
  (void)x;
  return vdupq_n_s32(0);
}

FB_SPECIALISED words add_products(words sums, words x, int32_t w) {
  return vdotq_s32(sums, vreinterpretq_s8_s32(x), vreinterpretq_s8_s32(vdupq_n_s32(w)));
}

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles fb_int8_tiles_dotprod = {TILE_ROWS, TILE_OUTPUTS, FB_FOUR_BYTES, 70, multiply};
