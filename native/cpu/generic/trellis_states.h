/* From a tile's words to states, and from those to levels. The including file supplies its words.h.
 *
 * A register's states end within eight adjacent words of the ring. So they take two look-ups, whose
 * indices and shifts are the same in every tile. */
#include "cpu/trellis.h"

#define LOAD(array, index) fb_vload(array, index, FB_FLOAT32)
#define STORE(array, index, value) fb_vstore(array, index, value, FB_FLOAT32)

enum { OCTET = 8 };

typedef struct reader {
  uint32_t own, earlier, last; /* in bytes: two octets, and the word that comes before the first */
  fb_words at, before_at, right, left;
  fb_mask wraps;
} reader;

/* For lanes whose states end at these positions. `first` is the lowest of them. */
FB_SPECIALISED reader reader_of(uint32_t words, fb_words positions, uint32_t first) {
  const int64_t lowest = FB_LAST_BIT(first, words) / 32;
  const uint32_t own = (uint32_t)fb_min(lowest, words - OCTET);
  const uint32_t earlier = (uint32_t)fb_min(fb_max(lowest - 1, 0), words - OCTET);
  const fb_words last_bit = FB_LAST_BIT(positions, words), index = last_bit >> 5;
  const fb_words left = (last_bit & 31) + 1;
  return (reader){.own = 4 * own,
                  .earlier = 4 * earlier,
                  .last = 4 * (words - 1),
                  .at = index - own,
                  .before_at = (index - 1 - earlier) & (OCTET - 1),
                  .right = ~last_bit & 31,
                  .left = left - (left >> 5),
                  .wraps = fb_vbelow(index, fb_vbits(fb_vset(0)) + 1)};
}

/* The codes may lie at any address. */
FB_SPECIALISED fb_vector pick_words(const char* words, fb_words index) {
  if (FB_LANES == 1) return fb_vgather(words, index);
  return fb_vpick(fb_voctet((const void*)words), index);
}

/* Each lane's state, and above it the 15 bits that come before it in the ring. */
FB_SPECIALISED fb_words read_windows(const reader* r, const char* tile) {
  const fb_vector before = fb_vselect(r->wraps, fb_vset(*(const fb_stored_float*)(tile + r->last)),
                                      pick_words(tile + r->earlier, r->before_at));
  return fb_vbits(pick_words(tile + r->own, r->at)) >> r->right | fb_vbits(before) << r->left;
}

/* A level of mul1, but for its rounding, is FB_MUL1_STEP times this plus FB_MUL1_LOWEST. */
FB_SPECIALISED fb_vector steps_of(fb_words states) {
  return fb_vfrom_integers(fb_vsum_bytes(states * FB_MUL1_FACTOR));
}

/* Beside 2^13 times itself, a sum is rounded to float16's 11 bits. All else is exact. */
FB_SPECIALISED fb_vector levels_of(fb_number codebook, fb_words states) {
  fb_vector large;
  if (codebook == FB_TRELLIS_MUL1) {
    large = fb_vfma(steps_of(states), fb_vset(0x1p13f * FB_MUL1_STEP),
                    fb_vset(0x1p13f * FB_MUL1_LOWEST));
  } else {
    const fb_words x =
        FB_TWO_HALVES(codebook == FB_TRELLIS_MCG ? states * FB_MCG_FACTOR
                                                 : states * FB_3INST_FACTOR + FB_3INST_ADDEND);
    large = (fb_vfrom_bits(FB_UPPER_HALF(x)) + fb_vfrom_bits(FB_UPPER_HALF(x << 16))) * 0x1p13f;
  }
  return fb_vfma(large, fb_vset(0x1p-13f), large) - large;
}
