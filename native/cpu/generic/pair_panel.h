/* Panel kernels whose words are pairs of bfloat16, so that one instruction does two products in
 * each lane. The including file supplies PANEL, PAIR_NANOSECONDS and what panel_tile.h needs. */
#include "cpu/generic/panel_tile.h"

static bool check_row(float* row, int64_t depth) {
  const uint16_t smallest = fb_to_bfloat16(FB_SMALLEST_RUN);
  const uint16_t* values = (const uint16_t*)row;
  for (int64_t k = 0; k < 2 * depth; k += FB_RUN) {
    uint16_t largest = 0;
    for (int i = 0; i < FB_RUN; i++) {
      const uint16_t size = values[k + i] & 0x7fff;
      largest = size > largest ? size : largest;
    }
    if (largest && largest < smallest) return false;
  }
  return true;
}

const fb_panel_kernels PANEL = {.element = FB_BFLOAT16,
                                .group = FB_RUN,
                                .group_words = FB_RUN / 2,
                                .tile_outputs = TILE_OUTPUTS,
                                .tile_rows = TILE_ROWS,
                                .panel_outputs = PANEL_OUTPUTS,
                                .word_nanoseconds = TILE_SIZE * PAIR_NANOSECONDS,
                                .tile = tile,
                                .prepare = check_row};
