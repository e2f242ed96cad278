/* The tiles of VNNI, whose instruction takes one unsigned operand, so the weight's codes are
 * biased. The including file supplies TILES, PRODUCTS_PER_NANOSECOND, add_products, and the type
 * and constants of int8_tiles.h. */
FB_SPECIALISED words load_words(const int32_t* from) { return *(const words*)from; }
FB_SPECIALISED void store_words(int32_t* to, words a) { *(words*)to = a; }
FB_SPECIALISED words first_sums(const int32_t* x) { return load_words(x); }

#include "cpu/generic/int8_tiles.h"

const fb_int8_tiles TILES = {TILE_ROWS, TILE_OUTPUTS, FB_FOUR_BYTES_BIASED, PRODUCTS_PER_NANOSECOND,
                             multiply};
