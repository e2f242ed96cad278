/* Trellis codes: where a level's state lies in its tile, and the number that it stands for.
 * docs/trellis.md defines them. */
#ifndef FEWBITS_COMMON_TRELLIS_H
#define FEWBITS_COMMON_TRELLIS_H

#include "common/formats.h"

enum {
  FB_TILE = 16, /* rows, and columns */
  FB_TILE_LEVELS = FB_TILE * FB_TILE,
  FB_STATE_BITS = 16,
  FB_STATES = 1 << FB_STATE_BITS,
  FB_LARGEST_ROTATION = 128
};

#define FB_3INST_FACTOR 89226354u
#define FB_3INST_ADDEND 64248484u
#define FB_MCG_FACTOR 0xcbac1fedu
#define FB_MUL1_FACTOR 0x83dcd12du
#define FB_MUL1_STEP 0.00676727294921875f
#define FB_MUL1_LOWEST (1024 * FB_MUL1_STEP - 10.3828125f)

/* These take a word, or a vector of them. The first gives two float16, and the second the bits of
 * the upper one as a float32: it is always a normal number. */
#define FB_TWO_HALVES(x) (((x) & 0x8fff8fffu) ^ 0x3b603b60u)
#define FB_UPPER_HALF(x) (((x) & 0x80000000u) | (((x) >> 3 & 0x0fffe000u) + ((127u - 15) << 23)))
/* The sums of bytes 0 and 1, and of 2 and 3, in its halves. */
#define FB_BYTE_PAIRS(x) (((x) & 0x00ff00ffu) + ((x) >> 8 & 0x00ff00ffu))
/* Where in the ring a tile's element is, the reverse, and the last bit of that position's state. */
#define FB_RING_POSITION(row, col) \
  (((row) & 7) << 5 | ((col) & 6) << 2 | ((row) & 8) >> 1 | ((col) & 8) >> 2 | ((col) & 1))
#define FB_RING_ROW(position) ((position) >> 5 | ((position) & 4) << 1)
#define FB_RING_COLUMN(position) (((position) >> 2 & 6) | ((position) & 2) << 2 | ((position) & 1))
#define FB_LAST_BIT(position, tile_words) ((((position) + 1) * (tile_words) >> 3) - 1)
/* From the word that holds that bit, and the word before it. */
#define FB_STATE(before, word, last_bit) \
  (((word) >> (~(last_bit) & 31) | (before) << 1 << ((last_bit) & 31)) & (FB_STATES - 1))

/* The sum is exact, and too coarse for float16's subnormals to matter. Veltkamp's split then rounds
 * it to float16's 11 bits. */
#define FB_SPLITTER 8193.0f

FB_INLINE float fb_trellis_level(fb_number codebook, uint32_t state) {
  float sum;
  if (codebook == FB_TRELLIS_MUL1) {
    const uint32_t x = state * FB_MUL1_FACTOR;
    sum = (float)(FB_BYTE_PAIRS(x) * 0x10001u >> 16) * FB_MUL1_STEP + FB_MUL1_LOWEST;
  } else {
    const uint32_t x =
        FB_TWO_HALVES(codebook == FB_TRELLIS_MCG ? state * FB_MCG_FACTOR
                                                 : state * FB_3INST_FACTOR + FB_3INST_ADDEND);
    sum = fb_bits_float(FB_UPPER_HALF(x)) + fb_bits_float(FB_UPPER_HALF(x << 16));
  }
  const float large = FB_MUL(sum, FB_SPLITTER);
  return FB_ADD(large, FB_ADD(sum, -large));
}

/* The rows of one section of a matrix. Its levels are padded to whole blocks on both sides. */
FB_INLINE int64_t fb_section_rows(const fb_weight* w) {
  return w->matrix_rows / w->format.sections;
}

/* What product kernels get: the levels of one section of each matrix, as a weight of their own
 * that has no rotation and no scales. */
FB_INLINE fb_weight fb_levels_of(const fb_weight* w, int64_t section) {
  fb_weight levels = *w;
  levels.matrix_rows = fb_round_up(fb_section_rows(w), w->format.block_rows);
  levels.rows = w->rows / w->matrix_rows * levels.matrix_rows;
  levels.cols = levels.blocksize = fb_round_up(w->cols, w->blocksize);
  levels.format.block_rows = 1;
  const int64_t tiles = levels.matrix_rows * levels.cols / FB_TILE_LEVELS;
  levels.parts[FB_CODES] += (uintptr_t)(section * tiles * w->format.tile_words) * sizeof(uint32_t);
  return levels;
}

/* The first tile that holds a row of those levels. */
FB_INLINE uintptr_t fb_tiles_of_row(const fb_weight* levels, int64_t row) {
  const fb_format* f = &levels->format;
  if (f->sections > 1) row += row / levels->matrix_rows * (f->sections - 1) * levels->matrix_rows;
  const int64_t tiles = row / FB_TILE * (levels->cols / FB_TILE);
  return levels->parts[FB_CODES] + (uintptr_t)(tiles * f->tile_words) * sizeof(uint32_t);
}

FB_INLINE float fb_trellis_level_at(const fb_format* f, uintptr_t tiles, int64_t row, int64_t col) {
  const uint32_t words = (uint32_t)f->tile_words;
  const uint32_t last_bit = FB_LAST_BIT(FB_RING_POSITION((uint32_t)row, (uint32_t)col), words);
  const int64_t tile = col / FB_TILE * words;
  uint32_t before, word;
  FB_READ(uint32_t, word, tiles, tile + last_bit / 32);
  FB_READ(uint32_t, before, tiles, tile + (last_bit < 32 ? words : last_bit / 32) - 1);
  return fb_trellis_level(f->codes, FB_STATE(before, word, last_bit));
}

#endif
