// The scale loader of the fast kernels, for any format. It turns what a row stores for one unit of
// 64 columns into four words: a 16-bit scale and offset for each cell of 16. A weight is then one
// fused multiply-add of its level.
//
// No kernel is compiled for a kind of scale: the loader follows a recipe. Each part is read as the
// aligned word that holds the unit's numbers, so loads do not depend on the kind, and stay in
// flight.
#pragma once

#include "gpu/nvidia/recipes.cuh"
#include "gpu/scales.cuh"

namespace fb {

// Finds the block, or the run of blocks, that holds a unit.
struct UnitIndex {
  uint32_t row_units;  // padded to whole blocks
  int shift;

  FB_DEVICE uint32_t at(uint32_t row, int unit) const { return (row * row_units + unit) >> shift; }
};

// Levels of 8-bit codes in 16 bits, by arithmetic: a table would take two look-ups for each pair.
// An integer goes into the mantissa of a constant, which is then subtracted. bfloat16 has room for
// only seven bits, so the eighth chooses that constant. E4M3's NaN becomes 480.
struct ByteLevels {
  uint32_t spread, mask, flip, times, top_mask, top_flip;

  // Of two bytes of eight.
  static FB_DEVICE uint32_t selector(int first, int apart = 1) {
    return 0x8080 + 0x1100 * apart + 0x1111 * first;
  }

  template <class T>
  FB_DEVICE uint32_t pair(uint32_t low, uint32_t high, uint32_t selector) const {
    const uint32_t two = permute_bytes(low, high, selector);  // each sign-extended
    return fma_pairs<T>((two * spread & mask) ^ flip, times, (two & top_mask) ^ top_flip);
  }
};

// What the loader knows of a format, and of a weight's columns. Levels are centred, so that scale
// and offset do not cancel, and brought near 1, so that scales are not subnormal in float16.
struct BlockFormat {
  Recipe recipe;
  int usual;  // its index among the usual ones, or else their count
  UnitIndex blocks, runs;
  int band_shift;  // from a row to its scales' row
  int divides;
  float scale_gain, min_gain;
  float center, step;  // the old levels' center, and 1, in the new levels' unit
  ByteLevels bytes;
};

struct BlockParts {
  const uint32_t *scales, *offsets, *nested_scales, *nested_mins;
  const float *table, *table_offset;
  int last_row;  // of an expert
  int last_unit;
  int bands;  // rows of an expert's scales
};

// kFlat4 uses none of this: its format is empty, and its levels are its own.
BlockFormat block_format(const fb_plan* plan);
BlockParts block_parts(const fb_plan* plan);
Levels kernel_levels(const fb_plan* plan);

// A unit of one of an expert's rows. Past an edge it is the last one, whose scales are as finite as
// the result that they meet.
struct UnitPlace {
  uint32_t block, run;

  FB_DEVICE UnitPlace(const BlockFormat& f, const BlockParts& parts, int expert, int row,
                      int unit) {
    const uint32_t band = expert * parts.bands + (min(row, parts.last_row) >> f.band_shift);
    unit = min(unit, parts.last_unit);
    block = f.blocks.at(band, unit), run = f.runs.at(band, unit);
  }
};

FB_DEVICE const uint32_t* word_of(const uint32_t* part, uint32_t index, const NumberCode& code) {
  return part + (index << code.size_shift >> 2);
}

FB_DEVICE void prefetch_factors(const BlockFormat& f, const BlockParts& parts, UnitPlace at) {
  const Recipe& r = f.recipe;
  prefetch_l2(word_of(parts.scales, at.block, r.scale));
  if (r.offsets) prefetch_l2(word_of(parts.offsets, at.block, r.offset));
  if (r.nested.type) prefetch_l2(word_of(parts.nested_scales, at.run, r.nested));
  if (r.nested.type && r.offsets == kMins)
    prefetch_l2(word_of(parts.nested_mins, at.run, r.nested));
}

// The numbers of kCount units, between their load and their use. `place(i)` gives a UnitPlace.
template <Geometry kGeometry, int kCount>
class FactorLoader {
 public:
  template <class Place>
  FB_DEVICE void start(const BlockFormat& f, const BlockParts& parts, Place place) {
    fetch<false>(f.recipe, parts, place);
  }

  // Decodes the units that were asked for last, and asks for the next.
  // The recipe is one of those from kFirst to kLast, and the last of all is any that is not usual.
  template <class T, int kFirst = 0, int kLast = usual_recipes(kGeometry), class Place>
  FB_DEVICE void advance(const BlockFormat& f, const BlockParts& parts, Place next,
                         uint32_t (&cells)[kCount][kCells]) {
    if constexpr (kFirst < kLast) {
      constexpr int kMiddle = (kFirst + kLast) / 2;
      if (f.usual <= kMiddle)
        advance<T, kFirst, kMiddle>(f, parts, next, cells);
      else
        advance<T, kMiddle + 1, kLast>(f, parts, next, cells);
    } else if constexpr (kFirst < usual_recipes(kGeometry)) {
      constexpr Recipe kRecipe = usual_recipe(kGeometry, kFirst);
      decode<T, true>(kRecipe, f, parts, cells);
      fetch<true>(kRecipe, parts, next);
    } else {
      decode<T, false>(f.recipe, f, parts, cells);
      fetch<false>(f.recipe, parts, next);
    }
  }

 private:
  struct Unit {
    uint32_t scales, offsets, nested;
    uint32_t extra;    // a second word of scales, or else the nested min
    uint32_t indices;  // the low byte of the block's, then of the run's
  };

  template <bool kKnown, class Place>
  FB_DEVICE void fetch(const Recipe& r, const BlockParts& parts, Place place) {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const UnitPlace at = place(i);
      Unit& unit = units_[i];
      const uint32_t* scales = word_of(parts.scales, at.block, r.scale);
      unit.indices = r.nested.type ? __byte_perm(at.block, at.run, 0x40) : at.block;
      const bool is_long = r.scale.size_shift > 2;
      if (kKnown && is_long)
        load_words(scales, unit.scales, unit.extra);
      else
        unit.scales = load_word(scales);
      if (r.offsets) unit.offsets = load_word(word_of(parts.offsets, at.block, r.offset));
      if (r.nested.type) unit.nested = load_word(word_of(parts.nested_scales, at.run, r.nested));
      // One load for both, since a second to the same register would wait for those above.
      if (is_long ? !kKnown : r.nested.type && r.offsets == kMins)
        unit.extra = load_word(is_long ? scales + 1 : word_of(parts.nested_mins, at.run, r.nested));
    }
  }

  // Moves a unit's first number to the start of its word. The shift counts modulo 32.
  static FB_DEVICE uint32_t aligned(uint32_t word, uint32_t index, const NumberCode& code) {
    return __funnelshift_r(word, 0, index << (code.size_shift + 3));
  }

  template <class T, bool kKnown>
  FB_DEVICE void decode(const Recipe& r, const BlockFormat& f, const BlockParts& parts,
                        uint32_t (&cells)[kCount][kCells]) const {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const Unit& unit = units_[i];
      auto nested = [&](uint32_t word) {
        const float value =
            r.nested.decode<kKnown>(aligned(word, unit.indices >> 8, r.nested), 0, 0);
        return (!kKnown || r.nested.type == FB_F32) && f.divides ? __fdividef(1, value) : value;
      };
      const uint32_t scales = aligned(unit.scales, unit.indices, r.scale),
                     offsets = aligned(unit.offsets, unit.indices, r.offset);
      // Even a needless read of it may wait for the loads of the next unit.
      const uint32_t more_scales = r.scale.size_shift > 2 ? unit.extra : 0;
      float scale_gain = f.scale_gain, min_gain = f.min_gain;
      if (r.nested.type) {
        scale_gain *= nested(unit.nested);
        if (r.offsets == kMins) min_gain *= nested(unit.extra);
      }
      auto decode_cell = [&](int cell) {
        const float scale = r.scale.type == FB_LOOKUP
                                ? fmaf(parts.table[r.scale.bits<kKnown>(scales, 0, cell) >> 24],
                                       scale_gain, *parts.table_offset * f.scale_gain)
                                : r.scale.decode<kKnown>(scales, more_scales, cell) * scale_gain;
        float offset = f.center * scale;
        if (r.offsets)
          offset = fmaf(r.offset.decode<kKnown>(offsets, 0, cell),
                        r.offsets == kMins ? min_gain : -f.step * scale, offset);
        return pack_pair<T>(scale, offset);
      };
      uint32_t (&out)[kCells] = cells[i];
      out[0] = out[1] = out[2] = out[3] = decode_cell(0);
      if (r.unit_blocks > 1) out[2] = out[3] = decode_cell(2);
      if (r.unit_blocks > 2) out[1] = decode_cell(1), out[3] = decode_cell(3);
    }
  }

  Unit units_[kCount] = {};
};

// The cells that a warp fetched for 16 rows and four units. Lane 4g + t brings unit t of two rows.
// A vector has two cells of both, the even ones or the odd.
struct alignas(4 * sizeof(uint4)) WarpCells {
  uint4 of_parity[2][kLanes];
};

// A lane's two rows of those. Units are swizzled against bank conflicts.
class LaneCells {
 public:
  FB_DEVICE LaneCells(WarpCells& all, int lane)
      : first_(shared_address(&all.of_parity[0][lane / 4 * 4 + (lane / 4 & 2)])) {}

  FB_DEVICE uint4& at(uint32_t unit, uint32_t parity) const {
    void* even = __cvta_shared_to_generic(first_ ^ (unit ^ parity) * sizeof(uint4));
    return static_cast<uint4*>(even)[parity * kLanes];
  }

  FB_DEVICE void store(int unit, int parity, const uint32_t (&cells)[2][kCells]) const {
    at(unit, parity) = {cells[0][parity], cells[1][parity], cells[0][2 + parity],
                        cells[1][2 + parity]};
  }

  FB_DEVICE void pin_address() { pin(first_); }

 private:
  uint32_t first_;
};

// Two weights of one cell, from their levels.
template <class T>
FB_DEVICE uint32_t scaled_pair(uint32_t levels, uint32_t cell) {
  uint32_t scale, offset;  // written so, they become modifiers of the multiply-add's operands
  asm("{ .reg .b16 low, high;\n"
      "mov.b32 {low, high}, %2;\n"
      "mov.b32 %0, {low, low};\n"
      "mov.b32 %1, {high, high}; }"
      : "=r"(scale), "=r"(offset)
      : "r"(cell));
  return fma_pairs<T>(levels, scale, offset);
}

}  // namespace fb
