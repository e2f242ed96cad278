/* How trellis_products.h gets its states. The including file supplies its words.h. */
#include "cpu/generic/trellis_states.h"

/* In a tile whose windows can hold four states. Beyond it they hold two. */
enum { MOST_WORDS_FOR_FOUR = 4 * 8 };

typedef struct cutter {
  reader reader;
  fb_words shifts[4];
} cutter;

/* For a register of windows from `first` on, of which each holds `share` states. */
FB_SPECIALISED cutter cutter_of(uint32_t words, uint32_t first, uint32_t share) {
  const fb_words starts = fb_vcount_from(first) * share, ends = starts + share - 1;
  cutter c = {.reader = reader_of(words, ends, first * share + share - 1)};
  FB_UNROLL
  for (uint32_t i = 0; i < share; i++)
    c.shifts[i] = FB_LAST_BIT(ends, words) - FB_LAST_BIT(starts + i, words);
  return c;
}

FB_SPECIALISED fb_words windows_of(const cutter* c, const char* tile) {
  return read_windows(&c->reader, tile);
}

FB_SPECIALISED fb_words state_in(const cutter* c, fb_words windows, int index, int share) {
  return (index == share - 1 ? windows : windows >> c->shifts[index]) & (FB_STATES - 1);
}
