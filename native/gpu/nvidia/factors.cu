// Which weights the fast kernels take, and the constants with which their scale loader reads one.
#include <algorithm>
#include <cmath>

#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/planes.cuh"

namespace fb {
namespace {

constexpr int kCellColumns = kUnit / kCells;

int ceil_log2(int64_t size) {
  int shift = 0;
  while (int64_t(1) << shift < size) shift++;
  return shift;
}

// Columns under one nested scale.
int64_t run_columns(const fb_weight& w) { return w.blocksize * w.nested_blocksize; }

bool is_whole_row(const fb_weight& w, int64_t columns) {
  return !w.format.flat && columns >= w.cols;
}

int unit_blocks(const fb_weight& w) { return int(fb_max(kUnit / w.blocksize, 1)); }

fb_number offset_number(const fb_format& f) { return f.mins ? f.scales : FB_I8; }

bool has_block_factors(const fb_weight& w) {
  constexpr int64_t kMostElements = int64_t(1) << 33;  // so that offsets in bytes fit 32 bits
  const fb_format& f = w.format;
  auto is_indexable = [&](int64_t columns, int least) {
    return is_whole_row(w, columns) ||
           (shift_of(columns) >= 0 && columns >= least && columns < int64_t(1) << 30);
  };
  // A unit's numbers are read as an aligned word, or pair of words.
  auto is_words = [&](fb_part part, int64_t count, fb_number type) {
    return w.parts[part] % 4 == 0 && count * fb_number_bytes(type) % 4 == 0;
  };
  if (fb_element_count(&w) >= kMostElements || shift_of(f.block_rows) < 0 ||
      w.blocksize >= int64_t(1) << 30 || w.nested_blocksize >= int64_t(1) << 30 ||
      !is_indexable(w.blocksize, kCellColumns))
    return false;
  const int64_t blocks = fb_block_count(&w);
  const int64_t scale_bytes = unit_blocks(w) * fb_number_bytes(f.scales);
  if (scale_bytes > (f.mins ? 4 : 8) || w.parts[FB_SCALES] % scale_bytes ||
      !is_words(FB_SCALES, blocks, f.scales))
    return false;
  if ((f.mins || f.zero_points) &&
      !is_words(f.mins ? FB_MINS : FB_ZERO_POINTS, blocks, offset_number(f)))
    return false;
  if (f.nested == FB_ABSENT) return true;
  const int64_t runs = fb_ceil_div(blocks, w.nested_blocksize);
  return is_indexable(run_columns(w), kUnit) && is_words(FB_NESTED_SCALES, runs, f.nested) &&
         (!f.mins || is_words(FB_NESTED_MINS, runs, f.nested));
}

UnitIndex unit_index(const fb_weight& w, int64_t columns) {
  const int64_t units = w.cols / kUnit;
  const int shift = ceil_log2(is_whole_row(w, columns) ? units : fb_ceil_div(columns, kUnit));
  return {uint32_t(w.format.flat ? units : fb_round_up(units, int64_t(1) << shift)), shift};
}

// A kernel's level is (level - center) / unit.
struct LevelMap {
  int center;
  float unit;
  int center_byte;
};

LevelMap level_map(const fb_plan* plan) {
  const fb_format& f = plan->weight->format;
  if (fb_is_4bit(plan->weight)) {
    float largest = 0;
    for (const float level : f.levels) largest = std::max(largest, std::abs(level - f.center));
    return {f.center, std::isnormal(largest) ? std::ldexp(1.0f, std::ilogb(largest)) : 1, 0};
  }
  const float unit = plan->dtype == FB_BFLOAT16 ? 1.0f : f.codes == FB_E4M3 ? 256.0f : 128.0f;
  if (f.codes == FB_PLANES) {
    const Planes planes = planes_of(*plan->weight);
    return {f.center, unit * planes.step, int(planes.center_byte)};
  }
  const int center = f.codes != FB_U8 ? 0 : f.center > 0 && f.center <= 64 ? f.center : 128;
  return {center, unit, center};
}

ByteLevels byte_levels(const fb_plan* plan) {
  auto twice = [](uint32_t spread, uint32_t mask, uint32_t flip, uint32_t times, uint32_t top_mask,
                  uint32_t top_flip) {
    constexpr uint32_t kBoth = 0x10001;
    return ByteLevels{spread,        mask * kBoth,     flip * kBoth,
                      times * kBoth, top_mask * kBoth, top_flip * kBoth};
  };
  const fb_number codes = plan->weight->format.codes;
  const uint32_t center = level_map(plan).center_byte;
  if (plan->dtype == FB_FLOAT16) {
    constexpr uint32_t k1 = 0x3c00, k1024 = 0x6400, k128th = 0x2000, kMinus8 = 0xc800;
    if (codes == FB_E4M3) return twice(128, 0xbf80, 0, k1, 0, 0);
    const uint32_t sign = codes == FB_I8 ? 128 : 0;
    return twice(1, 0xff, k1024 | sign, k128th, 0, kMinus8 + sign + center);
  }
  constexpr uint32_t k1 = 0x3f80, k128 = 0x4300, kMinus128 = 0xc300, kTwoTo120 = 0x7b80;
  if (codes == FB_E4M3) return twice(16, 0x87f0, 0, kTwoTo120, 0, 0);
  return twice(1, 0x7f, k128, k1, center % 128 ? 0 : 0x80, kMinus128 + center);
}

bool is_whole_units(const fb_weight* w) {
  constexpr int64_t kMostCols = 1 << 24, kMostElements = int64_t(kUnit) << 31, kMostRows = 1 << 30;
  return w->rows && w->cols && w->cols % kUnit == 0 && w->cols < kMostCols && w->rows < kMostRows &&
         fb_element_count(w) < kMostElements && w->parts[FB_CODES] % 16 == 0;
}

}  // namespace

Geometry geometry_of(const fb_weight* w) {
  if (!is_whole_units(w)) return kNoGeometry;
  if (fb_is_flat_4bit(w) && w->blocksize >= kUnit && w->parts[FB_SCALES] % 4 == 0) return kFlat4;
  if (w->format.codes == FB_LOOKUP || fb_is_trellis(w) || fb_is_narrow(w) || !has_block_factors(*w))
    return kNoGeometry;
  return fb_is_4bit(w) ? kBlock4 : kBlock8;
}

Geometry expanded_geometry_of(const fb_weight* w) {
  if (w->format.codes != FB_PLANES) return geometry_of(w);
  return is_whole_units(w) && is_expandable(planes_of(*w)) && w->format.scales != FB_U4 &&
                 has_block_factors(*w)
             ? kBlock8
             : kNoGeometry;
}

BlockFormat block_format(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  const fb_format& format = w.format;
  BlockFormat f = {};
  const Geometry geometry = expanded_geometry_of(&w);
  if (geometry == kFlat4) return f;
  const Offsets offsets = format.mins ? kMins : format.zero_points ? kZeroPoints : kNoOffsets;
  const bool is_halved = format.scales == FB_E8M0_HALF;
  f.recipe = recipe_of(is_halved ? FB_E8M0 : format.scales, unit_blocks(w), offsets, format.nested);
  f.usual = usual_recipes(geometry);
  for (int index = 0; index < usual_recipes(geometry); index++) {
    const Recipe usual = usual_recipe(geometry, index);
    if (!memcmp(&usual, &f.recipe, sizeof usual)) f.usual = index;
  }
  f.blocks = unit_index(w, w.blocksize);
  f.runs = unit_index(w, run_columns(w));
  f.band_shift = shift_of(format.block_rows);
  f.divides = format.nested_divides;
  const LevelMap map = level_map(plan);
  f.min_gain = is_halved ? format.gain / 2 : format.gain;
  f.scale_gain = f.min_gain * map.unit;
  f.step = 1 / map.unit;
  f.center = map.center * f.step;
  if (!fb_is_4bit(&w)) f.bytes = byte_levels(plan);
  return f;
}

BlockParts block_parts(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  auto words = [&](fb_part part) { return reinterpret_cast<const uint32_t*>(w.parts[part]); };
  return {words(FB_SCALES),
          words(w.format.mins ? FB_MINS : FB_ZERO_POINTS),
          words(FB_NESTED_SCALES),
          words(FB_NESTED_MINS),
          reinterpret_cast<const float*>(w.parts[FB_NESTED_TABLE]),
          reinterpret_cast<const float*>(w.parts[FB_NESTED_OFFSET]),
          int(w.matrix_rows - 1),
          int(w.cols / kUnit - 1),
          int(fb_ceil_div(w.matrix_rows, w.format.block_rows))};
}

Levels kernel_levels(const fb_plan* plan) {
  Levels levels(*plan->weight);
  if (geometry_of(plan->weight) != kBlock4) return levels;
  const LevelMap map = level_map(plan);
  for (float& level : levels.by_code) level = (level - map.center) / map.unit;
  return levels;
}

}  // namespace fb
