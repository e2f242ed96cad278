/* The widener of narrow.h. Planes are plain loops, which compilers vectorise. */
#include "cpu/narrow.h"

#include "cpu/generic/grids.h"

/* Eight fields of 1 or 2 bits, each moved to a nibble. */
FB_SPECIALISED uint32_t spread_plane(const uint8_t* plane, int64_t word, int width) {
  uint16_t stored = plane[word];
  if (width == 2) memcpy(&stored, plane + 2 * word, sizeof stored);
  uint32_t v = stored;
  if (width == 1) return SPREAD_BITS(v);
  v = (v | v << 8) & 0x00ff00ff;
  v = (v | v << 4) & 0x0f0f0f0f;
  return (v | v << 2) & 0x33333333;
}

/* The last `bits` % 4 bits of each code. */
FB_SPECIALISED void to_nibbles(const fb_weight* w, int64_t first, int64_t count,
                               uint8_t* restrict out, int bits) {
  const uint8_t* twos = bits & 2 ? (const uint8_t*)w->parts[fb_plane_part(bits, 2)] + first / 4 : 0;
  const uint8_t* ones = bits & 1 ? (const uint8_t*)w->parts[fb_plane_part(bits, 1)] + first / 8 : 0;
  for (int64_t word = 0; word < count / 8; word++) {
    const uint32_t nibbles = (bits & 2 ? spread_plane(twos, word, 2) : 0) |
                             (bits & 1 ? spread_plane(ones, word, 1) << (bits & 2) : 0);
    memcpy(out + 4 * word, &nibbles, sizeof nibbles);
  }
}

FB_SPECIALISED void to_bytes(const fb_weight* w, int64_t first, int64_t count,
                             uint8_t* restrict out, int bits) {
  enum { PIECE = 2048 };
  /* Adding this and flipping the top bits subtracts from each byte, with no borrow between them. */
  const uint16_t raised = (uint16_t)(0x0101 * (128 + (int)w->format.levels[0]));
  for (int64_t done = 0; done < count; done += PIECE) {
    const uint8_t* low = (const uint8_t*)w->parts[FB_CODES] + (first + done) / 2;
    const int64_t length = fb_min(PIECE, count - done);
    uint8_t high[PIECE / 2];
    to_nibbles(w, first + done, length, high, bits);
    for (int64_t i = 0; i < length / 2; i++) {
      const uint16_t a = low[i], b = (uint16_t)(high[i] << 4);
      const uint16_t codes = (uint16_t)(((a | a << 4) & 0x0f0f) | ((b | b << 4) & 0xf0f0));
      const uint16_t levels = (uint16_t)((codes + raised) ^ 0x8080);
      memcpy(out + done + 2 * i, &levels, sizeof levels);
    }
  }
}

void FB_NAMED(fb_widen_codes)(const fb_weight* w, int64_t first, int64_t count, uint8_t* out) {
  if (fb_is_grid(w)) {
    widen_grid(w, first, count, out);
    return;
  }
#define WIDEN_IF(constant, to) \
  if (w->format.bits == constant) to(w, first, count, out, constant)
  WIDEN_IF(1, to_nibbles);
  WIDEN_IF(2, to_nibbles);
  WIDEN_IF(3, to_nibbles);
  WIDEN_IF(5, to_bytes);
  WIDEN_IF(6, to_bytes);
  WIDEN_IF(7, to_bytes);
}
