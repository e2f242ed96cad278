/* fb_grid_item, a register at a time. A type is a constant here, so where its fields lie in a block
 * folds into one permute, a shift and a mask. It follows a words.h. */
#include "cpu/generic/numbers.h"

/* Eight words of a block, from `word` on, and in each lane the one that `wanted` names. */
FB_SPECIALISED fb_words words_near(const uint8_t* block, fb_grid_type type, uint32_t word,
                                   fb_words wanted) {
  const uint32_t first = (uint32_t)fb_min(word, type.bytes / 4 - 8);
  return fb_vbits(fb_vpick(fb_voctet((const void*)(block + 4 * first)), (wanted - first) % 8));
}

/* The items that `items` names, which lie from `least` to `most`. */
FB_SPECIALISED fb_words field_at(const uint8_t* block, fb_grid_type type, fb_grid_field field,
                                 fb_words items, uint32_t least, uint32_t most) {
  const fb_words bit = FB_GRID_BIT(field, items);
  const uint32_t first = FB_GRID_BIT(field, least) / 32;
  fb_words words = words_near(block, type, first, bit / 32);
  if (FB_GRID_BIT(field, most) / 32 >= first + 8) {
    const fb_words is_far = 0 - (bit / 32 - first) / 8;
    words = (words & ~is_far) | (words_near(block, type, first + 8, bit / 32) & is_far);
  }
  return words >> bit % 32 & ((1u << field.bits) - 1);
}
