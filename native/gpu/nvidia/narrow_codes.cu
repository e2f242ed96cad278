// Which weights the narrow kernels take, and the constants with which their decoders read one.
#include "gpu/nvidia/narrow.cuh"

namespace fb::narrow {
namespace {

PlaneKind kind_of(const fb_weight& w) {
  const fb_format& f = w.format;
  const int bits = planes_of(w).bits;
  if (f.nested != FB_F16 || f.nested_divides || f.zero_points || bits < 2 || bits > 6)
    return kPlain;
  const fb_number scales = bits == 2 ? FB_U4 : bits % 3 ? FB_U8 : FB_I8;
  const int block = scales == FB_U8 ? 32 : 16;
  return f.scales == scales && !f.mins == (scales == FB_I8) && (f.mins || !f.center) &&
                 w.blocksize == block && w.nested_blocksize == kStep / block && w.cols % kStep == 0
             ? PlaneKind(kQ2K + bits - 2)
             : kPlain;
}

bool has_plain_scales(const fb_weight& w) {
  const fb_format& f = w.format;
  const int least = f.scales == FB_F32 ? kUnit : kUnit / 2;
  const bool is_words =
      fb_block_count(&w) * (f.zero_points ? 1 : fb_number_bytes(f.scales)) % 4 == 0;
  return is_words && f.scales <= FB_BF16 && f.nested == FB_ABSENT && w.blocksize >= least &&
         (w.blocksize >= w.cols || shift_of(w.blocksize) >= 0);
}

bool takes_planes(const fb_weight& w) {
  const fb_format& f = w.format;
  if (f.codes != FB_PLANES) {
    // Other nibbles have faster kernels.
    if (f.codes != FB_LOW_NIBBLE_FIRST || kind_of(w) != kQ4K) return false;
    for (int code = 0; code < 16; code++)
      if (f.levels[code] != f.levels[0] + code) return false;
  }
  for (const fb_part part : {FB_SCALES, FB_MINS, FB_ZERO_POINTS})
    if (w.parts[part] % 4) return false;
  return w.cols % kUnit == 0 && !f.flat && f.block_rows == 1 && f.gain == 1 &&
         is_expandable(planes_of(w)) && (kind_of(w) != kPlain || has_plain_scales(w));
}

// A byte of the table, and for IQ1 what its flag takes off.
struct GridBytes {
  int center, ranks;
  bool is_shifted;

  explicit GridBytes(const fb_weight& w) {
    const fb_grid_type type = fb_grid_type_of(w.format.codes);
    is_shifted = type.signs.bits == 1;
    center = is_shifted ? 16 : 0, ranks = type.rows_in_word == 2 ? 8 : 3;
  }

  float at(const fb_weight& w, int code) const { return 8 * w.format.levels[code] + center; }
};

bool takes_grid(const fb_weight& w) {
  const GridBytes bytes(w);
  const float lowering = bytes.at(w, 0) - bytes.at(w, 8);
  for (int rank = 0; rank < bytes.ranks; rank++) {
    const float plain = bytes.at(w, rank), flagged = bytes.at(w, 8 + rank);
    if (!is_byte(plain) || !(bytes.is_shifted ? is_byte(flagged) && plain - flagged == lowering
                                              : plain && flagged == -plain))
      return false;
    if (w.format.codes == FB_IQ3_S && int(plain) % 16 != 8) return false;  // see with_signs
  }
  const int64_t size = fb_block_count(&w) * fb_grid_type_of(w.format.codes).bytes;
  return w.parts[FB_CODES] % 16 == 0 && size % 16 == 0;
}

int table_rows(const fb_weight& w) {
  const fb_grid_type type = fb_grid_type_of(w.format.codes);
  return 1 << (type.low.bits + type.high.bits);
}

// Where there is room, each row of a table is repeated in every bank, so that no look-ups conflict.
int table_pitch(const fb_plan* plan, int tile_rows) {
  const int most_rows = tile_rows == 1 ? 512 : tile_rows > 64 ? 256 : 0;
  const bool has_room =
      table_rows(*plan->weight) <= most_rows && device_of(plan->target).shared_bytes >= 160 * 1024;
  return has_room ? 4 * kLanes : sizeof(uint2);
}

bool is_short(const fb_format& f) {
  for (int lane = 0; lane < kLanes; lane++)
    if ((FB_LAST_BIT(8 * lane + 7, f.tile_words) | 31) - FB_LAST_BIT(8 * lane, f.tile_words) >
        64 - FB_STATE_BITS)
      return false;
  return f.codes == FB_TRELLIS_MUL1 && f.tile_words * 4 <= TrellisCodes::kShortPitch;
}

}  // namespace

bool takes(const fb_weight* w) {
  // So that indices fit 32 bits, and a grid's sides 16.
  constexpr int64_t kMostElements = int64_t(1) << 35, kMostSide = 1 << 23;
  if (!w->rows || !w->cols || w->cols >= kMostSide || w->matrix_rows >= kMostSide) return false;
  if (!fb_is_trellis(w))
    return fb_element_count(w) < kMostElements &&
           (fb_is_grid(w) ? takes_grid(*w) : takes_planes(*w));
  const fb_weight levels = fb_levels_of(w, 0);
  return fb_is_rotated(w) && w->parts[FB_CODES] % 16 == 0 && w->format.sections <= kMostMembers &&
         fb_element_count(&levels) * w->format.sections < kMostElements;
}

bool takes_by_row(const fb_weight* w) {
  return !fb_is_trellis(w) || (w->format.codes == FB_TRELLIS_MUL1 && w->format.scales != FB_F32 &&
                               w->cols % kPiece == 0 && w->parts[FB_INPUT_SCALES] % 16 == 0);
}

PlaneCodes plane_codes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  const fb_format& f = w.format;
  const bool has_two = w.blocksize == kUnit / 2;
  const int scale_bytes = fb_number_bytes(f.scales), offset_bytes = f.mins ? scale_bytes : 1;
  auto selector = [&](int bytes, int half) -> uint32_t {
    return bytes == 4   ? 0x3210
           : bytes == 2 ? 0x1044 + 0x2200 * (half && has_two)
                        : 0x7650 + (half && has_two);
  };
  return {planes_of(w),
          w.parts[FB_SCALES],
          f.mins          ? w.parts[FB_MINS]
          : f.zero_points ? w.parts[FB_ZERO_POINTS]
                          : 0,
          w.parts[FB_NESTED_SCALES],
          w.parts[FB_NESTED_MINS],
          kind_of(w),
          uint32_t(w.cols / kUnit),
          float(f.center),
          uint32_t(fb_row_blocks(&w) >> has_two),
          has_two                 ? 0
          : w.blocksize >= w.cols ? 31
                                  : shift_of(w.blocksize / kUnit),
          scale_bytes / 2 + has_two,
          offset_bytes / 2 + has_two,
          {selector(scale_bytes, 0), selector(scale_bytes, 1)},
          {selector(offset_bytes, 0), selector(offset_bytes, 1)},
          f.scales == FB_F16,
          bool(f.mins)};
}

GridCodes grid_codes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  const GridBytes bytes(w);
  const int size = fb_grid_type_of(w.format.codes).bytes;
  uint32_t levels[2] = {};
  for (int rank = 0; rank < bytes.ranks; rank++)
    levels[rank / 4] |= uint32_t(bytes.at(w, rank)) << rank % 4 * 8;
  return {reinterpret_cast<const uint4*>(w.parts[FB_CODES]),
          reinterpret_cast<const uint16_t*>(w.parts[FB_SCALES]),
          w.format.codes,
          GridBlock(size),
          uint32_t(w.cols / FB_GRID_BLOCK),
          uint32_t(fb_block_count(&w) * size / 16 - 1),
          uint32_t(table_pitch(plan, plan->tuning[kTileRows])),
          {levels[0], levels[1]},
          uint32_t(int(bytes.at(w, 0) - bytes.at(w, 8))) * 0x01010101,
          float(bytes.center),
          w.format.gain};
}

TrellisCodes trellis_codes(const fb_weight& w, int section) {
  const fb_weight levels = fb_levels_of(&w, section);
  const fb_format& f = levels.format;
  const int64_t tiles = levels.matrix_rows * levels.cols / FB_TILE_LEVELS;
  const int64_t sections = levels.rows / levels.matrix_rows * f.sections - section;
  return {reinterpret_cast<const uint4*>(levels.parts[FB_CODES]),
          f.codes,
          uint32_t(f.tile_words / 4),
          uint32_t(levels.cols / FB_TILE),
          uint32_t(tiles * f.sections),
          uint32_t(sections * tiles * f.tile_words / 4 - 1),
          is_short(f),
          reinterpret_cast<const uint4*>(w.parts[FB_INPUT_SCALES] +
                                         section * w.cols * sizeof(uint16_t)),
          f.sections * w.cols / kPiece,
          f.scales,
          int(w.blocksize)};
}

int code_bytes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  if (!fb_is_trellis(&w)) return fb_is_grid(&w) ? kBand * grid_codes(plan).block.pitch : 0;
  return kStep / FB_TILE *
         (is_short(w.format) ? TrellisCodes::kShortPitch : TrellisCodes::kLongPitch);
}

int table_bytes(const fb_plan* plan, int tile_rows) {
  return fb_is_grid(plan->weight) ? table_rows(*plan->weight) * table_pitch(plan, tile_rows) : 0;
}

}  // namespace fb::narrow
