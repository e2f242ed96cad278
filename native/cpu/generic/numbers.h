/* fb_number_at, a register at a time. It follows a words.h. */
#include "common/decode.h"

FB_SPECIALISED fb_words load_nibbles(uintptr_t part, int64_t index) {
  if (FB_LANES == 1) return (fb_words){(uint32_t)fb_field_at(part, 4, index)};
  const uint8_t* at = (const uint8_t*)part + (index >> 1);
  uint64_t fields = 0;
  memcpy(&fields, at, (FB_LANES + 1) / 2);
  if (index & 1) fields = fields >> 4 | (uint64_t)at[FB_LANES / 2] << (4 * FB_LANES - 4);
  const fb_words lane = fb_vcount_from(0), zero = lane * 0, is_first = (lane / 8) - 1;
  const fb_words words =
      ((zero + (uint32_t)fields) & is_first) | ((zero + (uint32_t)(fields >> 32)) & ~is_first);
  return words >> lane % 8 * 4 & 15;
}

/* One float16, in every lane. */
FB_SPECIALISED fb_vector spread_half(uintptr_t part, int64_t index) {
  uint16_t half, each[FB_LANES];
  FB_READ(uint16_t, half, part, index);
  for (int i = 0; i < FB_LANES; i++) each[i] = half;
  return fb_vload(each, 0, FB_FLOAT16);
}

/* `type` is a constant, and neither FB_LOOKUP nor codes of fewer than 8 bits. The part may lie at
 * any address. */
FB_SPECIALISED fb_vector load_numbers(uintptr_t part, int64_t index, fb_number type) {
  if (type == FB_U4) return fb_vfrom_integers(load_nibbles(part, index));
  const uint8_t* at = (const uint8_t*)part + index * fb_number_bytes(type);
  if (fb_number_bytes(type) > 1) {
    float aligned[FB_LANES];
    memcpy(aligned, at, (size_t)(FB_LANES * fb_number_bytes(type)));
    return fb_vload(aligned, 0,
                    type == FB_F32   ? FB_FLOAT32
                    : type == FB_F16 ? FB_FLOAT16
                                     : FB_BFLOAT16);
  }
  if (type == FB_I8) return fb_vfrom_integers(fb_vload_signed(at));
  if (type == FB_E4M3) return fb_vload_e4m3(at);
  const fb_words bytes = fb_vload_codes(at), two = fb_vbits(fb_vset(fb_bits_float(2)));
  if (type == FB_U8) return fb_vfrom_integers(bytes);
  if (type == FB_E8M0) /* one more bit makes 0 a subnormal, and 255 NaN */
    return fb_vselect(fb_vbelow((bytes + 1) & 255, two), fb_vfrom_bits(bytes << 23 | 1u << 22),
                      fb_vfrom_bits(bytes << 23));
  return fb_vselect(fb_vbelow(bytes, two), fb_vfrom_bits((bytes + 1) << 21),
                    fb_vfrom_bits((bytes - 1) << 23));
}
