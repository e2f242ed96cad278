// Products with narrow codes that no narrow kernel has, as `matmul`: the codes are widened to
// nibbles or bytes in workspace, for a kernel of the block geometries.
#pragma once

#include <cmath>

#include "common/decode.h"
#include "gpu/kernels.cuh"

namespace fb::widened {

constexpr int kInnerKernel = kPaired + 1;  // the slot of a plan's tuning that has its row

inline bool has_whole_levels(const fb_weight& w) {
  const float* levels = w.format.levels;
  return fb_widens_to_nibbles(&w) ||
         (levels[1] - levels[0] == 1 && levels[0] == std::floor(levels[0]) &&
          std::abs(levels[0]) <= 128);
}

// The same values as a narrow weight. Its new parts take `bytes` from `address` on.
struct Wide {
  fb_weight weight;
  int64_t bytes = 0;

  Wide(const fb_weight& narrow, uintptr_t address) : weight(narrow) {
    constexpr int kAlignment = 256;
    fb_format& f = weight.format;
    auto make = [&](fb_part part, int64_t size) {
      weight.parts[part] = address + bytes, bytes += fb_round_up(size, kAlignment);
    };
    f.codes = fb_wide_codes(&narrow), f.bits = 0;
    make(FB_CODES, fb_element_count(&narrow) >> fb_is_4bit(&weight));
    if (fb_is_grid(&narrow)) {
      weight.blocksize = 1 << fb_grid_type_of(narrow.format.codes).scale_shift;
      weight.nested_blocksize = FB_GRID_BLOCK / weight.blocksize;
      weight.parts[FB_NESTED_SCALES] = narrow.parts[FB_SCALES];
      f.nested = f.scales, f.scales = FB_I8;
      make(FB_SCALES, fb_block_count(&weight));
      return;
    }
    for (int code = 0; code < 16; code++)
      f.levels[code] = fb_level(&narrow, code % (1 << narrow.format.bits));
    if (f.scales != FB_U4) return;
    f.scales = FB_U8;
    make(FB_SCALES, fb_block_count(&weight));
    if (f.mins) make(FB_MINS, fb_block_count(&weight));
  }
};

Launcher run;

}  // namespace fb::widened
