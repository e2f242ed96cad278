/* The kernels of the search. They work on a tile: as many blocks as there are lanes, transposed so
 * that each lane is one block. So no sum or decision ever crosses lanes. */
#ifndef FEWBITS_CPU_SEARCH_H
#define FEWBITS_CPU_SEARCH_H

#include "common/search.h"
#include "cpu/codec4.h"

enum { FB_MOST_LANES = 16, FB_PAIRS = FB_LEVELS_4BIT / 2, FB_CODES_PER_WORD = 8 };

/* The sorted levels as eight pairs, since eight floats are what one permute can choose from. */
typedef struct fb_pair_book {
  float bounds[FB_PAIRS]; /* above each pair; the low bits of an even one hold its own index */
  float middles[FB_PAIRS];
  float halves[FB_PAIRS]; /* of the distance between the two */
  float codes[FB_PAIRS];  /* as bits: the upper level's code << 4 | the lower's */
  float trials[FB_TRIALS];
  float largest_scale;
} fb_pair_book;

typedef struct fb_tile {
  const fb_pair_book* book;
  int64_t blocksize;
  float* values;     /* (blocksize, lanes) */
  float* importance; /* likewise, or null */
  float absmax[FB_MOST_LANES];
} fb_tile;

/* `scales` and `errors` have an element per lane. */
typedef struct fb_search_kernels {
  int lanes;
  /* Divides the values by absmax, as the other kernels expect. */
  void (*normalise)(const fb_tile* tile);
  void (*choose)(const fb_tile* tile, float* scales);
  /* The errors relative to absmax. Doubted ones include the allowance for rounding. */
  void (*measure)(const fb_tile* tile, const float* scales, bool doubted, float* errors);
  /* `words` is (blocksize / 8, lanes), the first code of each in its top bits. */
  void (*encode)(const fb_tile* tile, const float* scales, uint32_t* words);
} fb_search_kernels;

extern const fb_search_kernels fb_search_scalar, fb_search_neon, fb_search_avx2, fb_search_avx512;

#endif
