/* The `multiply` of an fb_int8_tiles, held in registers: each word of the weight is broadcast
 * against the same word of many rows of x. The including file supplies the type `words`, the
 * constants WORD_LANES, TILE_VECTORS and TILE_OUTPUTS, and:
 *   load_words(from), store_words(to, words)
 *   first_sums(x)                      what the sums of these rows start from
 *   add_products(sums, x, w_word)      sums + each lane of x . the word */
#include "cpu/int8.h"

enum { TILE_ROWS = TILE_VECTORS * WORD_LANES, TILE_SIZE = TILE_OUTPUTS * TILE_VECTORS };

static void multiply(const int32_t* w, int64_t w_stride, int64_t count, const int32_t* x,
                     int64_t depth, int32_t* sums) {
  for (int64_t output = 0; output < count; output += TILE_OUTPUTS) {
    words totals[TILE_SIZE];
    FB_UNROLL
    for (int t = 0; t < TILE_SIZE; t++)
      totals[t] = first_sums(x - TILE_ROWS + t % TILE_VECTORS * WORD_LANES);
    for (int64_t at = 0; at < depth; at++) {
      words xs[TILE_VECTORS];
      FB_UNROLL
      for (int v = 0; v < TILE_VECTORS; v++)
        xs[v] = load_words(x + at * TILE_ROWS + v * WORD_LANES);
      FB_UNROLL
      for (int t = 0; t < TILE_SIZE; t++)
        totals[t] = add_products(totals[t], xs[t % TILE_VECTORS],
                                 w[(output + t / TILE_VECTORS) * w_stride + at]);
    }
    FB_UNROLL
    for (int t = 0; t < TILE_SIZE; t++)
      store_words(sums + output * TILE_ROWS + t * WORD_LANES, totals[t]);
  }
}
