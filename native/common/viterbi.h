/* The search for trellis codes, as far as it decides which are found: every backend finds the same.
 *
 * Levels and costs are 16-bit integers that saturate. A ring has no start, so a short search across
 * its seam first chooses the bits there. The whole search then starts and ends with them. Each
 * position's costs are kept in place of back pointers, which keeps the inner loop short. Of equal
 * costs, the lowest state wins. */
#ifndef FEWBITS_COMMON_VITERBI_H
#define FEWBITS_COMMON_VITERBI_H

#include <math.h>

#include "common/trellis.h"

enum { FB_MOST_DOUBLINGS = 3 };

#define FB_SEARCH_UNITS 8192.0f /* of an integer level. Every codebook lies within 4 of zero */

/* What a position adds to the state before it. */
FB_INLINE int fb_added_bits(int tile_words, int position) {
  return position & 1 ? tile_words / 4 - tile_words / 8 : tile_words / 8;
}

/* Positions on each side of the seam. */
FB_INLINE int fb_seam_reach(int tile_words) { return 96 * 8 / tile_words; }

/* Of an error before it is squared, so that a fine code's is not rounded away. */
FB_INLINE int fb_doublings(int tile_words) {
  return (int)fb_max(0, fb_min(fb_added_bits(tile_words, 1) - 4, FB_MOST_DOUBLINGS));
}

/* Beyond the codebook, every branch of a fine code would have the same saturated cost. So values
 * are cut to the codebook's range, or to this far from zero if that is further. */
FB_INLINE int fb_least_range(int tile_words) {
  return fb_doublings(tile_words) > 1 ? 0 : INT16_MAX;
}

FB_INLINE int16_t fb_integer_level(fb_number codebook, uint32_t state) {
  return (int16_t)rintf(FB_SEARCH_UNITS * fb_trellis_level(codebook, state));
}

FB_INLINE int16_t fb_integer_value(float value, int lowest, int highest) {
  return (int16_t)rintf(fminf(fmaxf(value * FB_SEARCH_UNITS, (float)lowest), (float)highest));
}

FB_ALWAYS_INLINE int fb_saturated(int value) {
  const int raised = value < INT16_MIN ? INT16_MIN : value;
  return raised > INT16_MAX ? INT16_MAX : raised;
}

FB_ALWAYS_INLINE int fb_branch_cost(int level, int value, int doublings) {
  const int error = fb_saturated((value - level) * (1 << doublings));
  return (error * error + (1 << 14)) >> 15;
}

/* One word of the ring that has these states. */
FB_INLINE uint32_t fb_ring_word(const int* states, int tile_words, int index) {
  uint32_t word = 0;
  for (int bit = 32 * index; bit < 32 * index + 32; bit++) {
    const int position = (8 * bit + 7) / tile_words;
    word =
        word << 1 | (uint32_t)(states[position] >> (FB_LAST_BIT(position, tile_words) - bit) & 1);
  }
  return word;
}

#endif
