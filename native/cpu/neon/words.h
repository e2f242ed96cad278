/* scalar/words.h describes the names. */
#ifndef FEWBITS_CPU_WORDS_H
#define FEWBITS_CPU_WORDS_H

#include "cpu/neon/vector.h"

typedef uint32x4_t fb_mask;
typedef uint8x16x2_t fb_octet;

#include "cpu/generic/words.h"

FB_SPECIALISED fb_vector fb_vmin(fb_vector a, fb_vector b) { return vminnmq_f32(a, b); }
FB_SPECIALISED fb_vector fb_vmax(fb_vector a, fb_vector b) { return vmaxnmq_f32(a, b); }
FB_SPECIALISED fb_mask fb_vless(fb_vector a, fb_vector b) { return vcltq_f32(a, b); }
FB_SPECIALISED fb_mask fb_vboth(fb_mask a, fb_mask b) { return vandq_u32(a, b); }

FB_SPECIALISED fb_vector fb_vselect(fb_mask mask, fb_vector a, fb_vector b) {
  return vbslq_f32(mask, a, b);
}

FB_SPECIALISED fb_mask fb_vbelow(fb_words a, fb_words b) { return (fb_mask)(a < b); }
FB_SPECIALISED bool fb_vany_zero(fb_words a) { return !vminvq_u32((uint32x4_t)a); }

FB_SPECIALISED fb_octet fb_voctet(const float eight[8]) {
  return (fb_octet){{vld1q_u8((const uint8_t*)eight), vld1q_u8((const uint8_t*)(eight + 4))}};
}

FB_SPECIALISED fb_vector fb_vpick(fb_octet octet, fb_words index) {
  const fb_words bytes = (index & 7) * 0x04040404u + 0x03020100u;
  return vreinterpretq_f32_u8(vqtbl2q_u8(octet, (uint8x16_t)bytes));
}

FB_SPECIALISED fb_vector fb_vgather(const void* table, fb_words index) {
  const fb_stored_float* entries = table;
  return (fb_vector){entries[index[0]], entries[index[1]], entries[index[2]], entries[index[3]]};
}

FB_SPECIALISED fb_words fb_vsum_bytes(fb_words a) {
  return (fb_words)vpaddlq_u16(vpaddlq_u8((uint8x16_t)a));
}

FB_SPECIALISED fb_words fb_vload_codes(const uint8_t* codes) {
  uint32_t four;
  memcpy(&four, codes, sizeof four);
  return (fb_words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

FB_SPECIALISED void fb_vstore_codes(uint8_t* codes, fb_words a) {
  const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)a, vcreate_u8(0x0c080400));
  const uint32_t four = vget_lane_u32(vreinterpret_u32_u8(bytes), 0);
  memcpy(codes, &four, sizeof four);
}

FB_SPECIALISED int16x4_t fb_vwiden_signed(const uint8_t* codes) {
  uint32_t four;
  memcpy(&four, codes, sizeof four);
  return vget_low_s16(vmovl_s8(vcreate_s8(four)));
}

FB_SPECIALISED fb_words fb_vload_signed(const uint8_t* codes) {
  return (fb_words)vmovl_s16(fb_vwiden_signed(codes));
}

FB_SPECIALISED fb_vector fb_vload_e4m3(const uint8_t* codes) {
  const uint16x4_t bits = vshl_n_u16(vreinterpret_u16_s16(fb_vwiden_signed(codes)), 7);
  const uint16x4_t carry = vand_u16(vadd_u16(bits, vdup_n_u16(0x80)), vdup_n_u16(0x4000));
  return vmulq_n_f32(vcvt_f32_f16(vreinterpret_f16_u16(veor_u16(bits, carry))), 256);
}

#endif
