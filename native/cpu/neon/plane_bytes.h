/* The loads of generic/planes.h, with or without dotprod. */
#include "cpu/neon/words.h"

#define STREAMS 4
#define REGISTER "+w"
#define pick_floats(values, index) fb_vpick(fb_voctet(values), index)

FB_SPECIALISED fb_words doubled_bytes(const uint8_t* bytes) {
  return (fb_words){bytes[0], bytes[0], bytes[1], bytes[1]};
}

FB_SPECIALISED void load_apart(const uint8_t* bytes, fb_words* even, fb_words* odd) {
  const uint8x16x2_t both = vld2q_u8(bytes);
  *even = (fb_words)both.val[0], *odd = (fb_words)both.val[1];
}

FB_SPECIALISED fb_words load_halved(const uint8_t* bytes) {
  const fb_words wide = (fb_words)vmovl_u8(vld1_u8(bytes));
  return wide | wide << 4;
}

FB_SPECIALISED fb_words look_up(const uint8_t* table, fb_words nibbles) {
  return (fb_words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}
