/* GGUF's IQ types, in which a code names a row of a grid: 8 values, or in IQ3 four.
 *
 * A block of 256 elements is its file's bytes less the float16 that opens them, which is the
 * weight's scale. Each 8 elements decode to a word of nibbles that index the format's levels: a
 * value's rank, and above it a sign, or in IQ1 the side to which it is shifted. A level is then
 * multiplied by an odd number that 16 or 32 elements share. */
#ifndef FEWBITS_COMMON_GRIDS_H
#define FEWBITS_COMMON_GRIDS_H

#include "common/formats.h"
#include "common/grid_rows.h"

enum { FB_GRID_BLOCK = 256, FB_GRID_WORDS = FB_GRID_BLOCK / 8 };

/* Item i has `bits` bits, from bit start + i / 4 * outer + i % 4 * inner of the block. None
 * straddles two 32-bit words. */
typedef struct fb_grid_field {
  uint32_t bits, start, outer, inner;
} fb_grid_field;

typedef struct fb_grid_type {
  int bytes; /* of a block */
  const uint16_t* rows;
  int rows_in_word, scale_shift;
  fb_grid_field low, high; /* of a row's number: its first byte or all, and the rest */
  fb_grid_field signs;     /* of a word: 8, or 7 that an eighth makes even, or 1 for all */
  fb_grid_field scales;    /* n stands for 2n + 1 */
} fb_grid_type;

// clang-format off
#define FB_GRID_TYPES(X) \
  X(FB_IQ2_XXS, 64, fb_rows_iq2_xxs(), 1, 5, {8, 0, 64, 8}, {0, 0, 0, 0}, \
    {7, 32, 64, 7}, {4, 60, 256, 64}) \
  X(FB_IQ2_XS, 72, fb_rows_iq2_xs(), 1, 4, {9, 0, 64, 16}, {0, 0, 0, 0}, \
    {7, 9, 64, 16}, {4, 512, 16, 4}) \
  X(FB_IQ2_S, 80, fb_rows_iq2_s(), 1, 4, {8, 0, 32, 8}, {2, 512, 8, 2}, {8, 256, 32, 8}, \
    {4, 576, 16, 4}) \
  X(FB_IQ3_XXS, 96, fb_rows_iq3_xxs(), 2, 5, {8, 0, 32, 8}, {0, 0, 0, 0}, \
    {7, 512, 32, 7}, {4, 540, 128, 32}) \
  X(FB_IQ3_S, 108, fb_rows_iq3_s(), 2, 5, {8, 0, 32, 8}, {1, 512, 4, 1}, {8, 576, 32, 8}, \
    {4, 832, 16, 4}) \
  X(FB_IQ1_S, 48, fb_rows_iq1_s(), 1, 5, {8, 0, 32, 8}, {3, 256, 16, 3}, {1, 271, 16, 0}, \
    {3, 268, 64, 16}) \
  X(FB_IQ1_M, 56, fb_rows_iq1_s(), 1, 4, {8, 0, 32, 8}, {3, 256, 16, 4}, {1, 259, 16, 4}, \
    {3, 384, 16, 3})
// clang-format on

FB_ALWAYS_INLINE fb_grid_type fb_grid_type_of(fb_number codes) {
#define FB_RETURN_IF(name, ...)              \
  if (codes == name) {                       \
    const fb_grid_type type = {__VA_ARGS__}; \
    return type;                             \
  }
  FB_GRID_TYPES(FB_RETURN_IF)
  FB_UNREACHABLE();
}

#define FB_GRID_BIT(field, i) ((field).start + (i) / 4 * (field).outer + (i) % 4 * (field).inner)

FB_ALWAYS_INLINE uint32_t fb_grid_item(const uint8_t* block, fb_grid_field field, uint32_t i) {
  const uint32_t bit = FB_GRID_BIT(field, i);
  const uint32_t next = bit % 8 + field.bits > 8 ? block[bit / 8 + 1] : 0;
  return (block[bit / 8] | next << 8) >> bit % 8 & ((1u << field.bits) - 1);
}

/* These take an element of the flat weight. */

FB_INLINE const uint8_t* fb_grid_block(const fb_weight* w, fb_grid_type type, int64_t index) {
  return (const uint8_t*)w->parts[FB_CODES] +
         (uint64_t)index / FB_GRID_BLOCK * (uint32_t)type.bytes;
}

FB_INLINE int fb_grid_scale(const fb_weight* w, fb_grid_type type, int64_t index) {
  const uint32_t item = (uint32_t)index % FB_GRID_BLOCK >> type.scale_shift;
  return 2 * (int)fb_grid_item(fb_grid_block(w, type, index), type.scales, item) + 1;
}

/* The ranks of a row's values, a nibble each. */
FB_ALWAYS_INLINE uint32_t fb_grid_ranks(fb_grid_type type, uint32_t row) {
  const uint32_t stored = type.rows[row];
  return type.rows_in_word == 2 ? stored : (stored | stored << 14) & 0x33333333;
}

/* The word that holds the element. */
FB_ALWAYS_INLINE uint32_t fb_grid_word(const fb_weight* w, fb_grid_type type, int64_t index) {
  const uint8_t* block = fb_grid_block(w, type, index);
  const uint32_t at = (uint32_t)index % FB_GRID_BLOCK / 8, count = (uint32_t)type.rows_in_word;
  uint32_t word = 0, signs = fb_grid_item(block, type.signs, at);
  for (uint32_t i = 0; i < count; i++)
    word |= fb_grid_ranks(type, fb_grid_item(block, type.low, at * count + i) |
                                    fb_grid_item(block, type.high, at * count + i) << 8)
            << 16 * i;
  if (type.signs.bits == 7) signs |= (uint32_t)fb_has_odd_bits((int)signs) << 7;
  if (type.signs.bits == 1) signs *= 255;
  signs = (signs | signs << 12) & 0x000f000f;
  signs = (signs | signs << 6) & 0x03030303;
  return word | ((signs << 3 | signs << 6) & 0x88888888);
}

FB_INLINE float fb_grid_level(const fb_weight* w, int64_t index) {
  const fb_grid_type type = fb_grid_type_of(w->format.codes);
  return w->format.levels[fb_grid_word(w, type, index) >> (index & 7) * 4 & 15] *
         (float)fb_grid_scale(w, type, index);
}

#endif
