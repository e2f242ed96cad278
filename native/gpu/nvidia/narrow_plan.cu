// The narrow kernel on the host: which weights it takes, its memory, and its launches.
#include <algorithm>
#include <cmath>

#include "common/hadamard.h"
#include "gpu/nvidia/narrow.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

constexpr int kAlignment = 256;      // in workspace
constexpr int kBoxAlignment = 1024;  // of wgmma's x in shared memory

int plane_bits(const fb_weight& w) { return w.format.codes == FB_PLANES ? w.format.bits : 4; }

// How far apart two codes' bytes are.
int byte_step(const fb_weight& w) { return plane_bits(w) & 4 ? 1 : 16; }

float center_byte(const fb_weight& w) {
  const float* levels = w.format.levels;
  return (w.format.center - levels[0]) / (levels[1] - levels[0]) * byte_step(w);
}

bool is_byte(float value) { return value >= 0 && value < 256 && value == std::floor(value); }

bool takes_planes(const fb_weight& w) {
  const float* levels = w.format.levels;
  if (w.format.codes != FB_PLANES) {
    if (w.format.codes != FB_LOW_NIBBLE_FIRST) return false;
    for (int code = 0; code < 16; code++)
      if (levels[code] != levels[0] + code) return false;
  }
  const int bits = plane_bits(w);
  for (const int width : {1, 2, 4})
    if (bits & width && w.parts[fb_plane_part(bits, width)] % 16) return false;
  return w.cols % kUnit == 0 && is_byte(center_byte(w)) && has_block_factors(w);
}

PlaneCodes plane_codes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  const int bits = plane_bits(w), ones_shift = bits & 2 ? 6 : 4;
  auto plane = [&](int width) { return w.parts[fb_plane_part(bits, width)]; };
  const int twos_at = bits & 4 ? PlaneCodes::kFoursBytes : 0;
  const float unit = (w.format.levels[1] - w.format.levels[0]) / byte_step(w) *
                     byte_unit(plan->dtype == FB_FLOAT16);
  return {reinterpret_cast<const uint4*>(plane(4)),
          reinterpret_cast<const uint4*>(plane(2)),
          reinterpret_cast<const uint2*>(plane(1)),
          bits,
          twos_at,
          twos_at + (bits & 2 ? PlaneCodes::kTwosBytes : 0),
          uint32_t(w.cols / kUnit),
          uint32_t(fb_element_count(&w) / kUnit - 1),
          0x41041u << ones_shift,  // takes bit 2i of a byte to byte i
          0x01010101u << ones_shift,
          center_byte(w),
          block_format(w, kPlanes, {w.format.center, unit}),
          block_parts(plan)};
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
    if (!is_byte(plain) ||
        !(bytes.is_shifted ? is_byte(flagged) && plain - flagged == lowering : flagged == -plain))
      return false;
  }
  const int64_t size = fb_block_count(&w) * fb_grid_type_of(w.format.codes).bytes;
  return w.parts[FB_CODES] % 16 == 0 && size % 16 == 0;
}

GridCodes grid_codes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  const GridBytes bytes(w);
  const int size = fb_grid_type_of(w.format.codes).bytes;
  const int count = (size + (16 - (size & -size & 15)) % 16 + 15) / 16;
  uint32_t levels[2] = {};
  for (int rank = 0; rank < bytes.ranks; rank++)
    levels[rank / 4] |= uint32_t(bytes.at(w, rank)) << rank % 4 * 8;
  return {reinterpret_cast<const uint4*>(w.parts[FB_CODES]),
          reinterpret_cast<const uint16_t*>(w.parts[FB_SCALES]),
          w.format.codes,
          uint32_t(size / 4),
          uint32_t(w.cols / FB_GRID_BLOCK),
          uint32_t(fb_block_count(&w) * size / 16 - 1),
          count,
          (count | 1) * 16,
          {levels[0], levels[1]},
          uint32_t(int(bytes.at(w, 0) - bytes.at(w, 8))) * 0x01010101,
          float(bytes.center),
          w.format.gain};
}

bool is_short(const fb_format& f) {
  for (int lane = 0; lane < kLanes; lane++)
    if ((FB_LAST_BIT(8 * lane + 7, f.tile_words) | 31) - FB_LAST_BIT(8 * lane, f.tile_words) >
        64 - FB_STATE_BITS)
      return false;
  return f.codes == FB_TRELLIS_MUL1 && f.tile_words * 4 <= TrellisCodes::kShortPitch;
}

// Of a section's levels.
TrellisCodes trellis_codes(const fb_weight& levels, int section) {
  const fb_format& f = levels.format;
  const int64_t tiles = levels.matrix_rows * levels.cols / FB_TILE_LEVELS;
  const int64_t sections = levels.rows / levels.matrix_rows * f.sections - section;
  return {reinterpret_cast<const uint4*>(levels.parts[FB_CODES]),
          f.codes,
          uint32_t(f.tile_words / 4),
          uint32_t(levels.cols / FB_TILE),
          uint32_t(tiles * f.sections),
          uint32_t(sections * tiles * f.tile_words / 4 - 1),
          is_short(f)};
}

int code_bytes(const fb_plan* plan) {
  const fb_weight& w = *plan->weight;
  if (fb_is_grid(&w)) return kBand * grid_codes(plan).pitch;
  if (fb_is_trellis(&w))
    return kStep / FB_TILE *
           (is_short(w.format) ? TrellisCodes::kShortPitch : TrellisCodes::kLongPitch);
  const int bits = plane_bits(w);
  return (bits & 4 ? PlaneCodes::kFoursBytes : 0) + (bits & 2 ? PlaneCodes::kTwosBytes : 0) +
         (bits & 1 ? PlaneCodes::kOnesBytes : 0);
}

int table_bytes(const fb_weight& w) {
  if (!fb_is_grid(&w)) return 0;
  const fb_grid_type type = fb_grid_type_of(w.format.codes);
  return 8 / type.rows_in_word << (type.low.bits + type.high.bits);
}

// Calls `visit` with the plan and the operands that each sibling would have alone, and each of its
// sections.
template <class Visit>
void for_members(const fb_plan* plan, const fb_operands& operands, Visit visit) {
  for (int i = -1; i < plan->sibling_count; i++) {
    const fb_plan alone = i < 0 ? *plan : fb_sibling_plan(plan, i);
    fb_operands own = operands;
    if (i >= 0) {
      own.bias = reinterpret_cast<const void*>(plan->siblings[i].bias);
      own.y = reinterpret_cast<void*>(plan->siblings[i].y);
    }
    const int sections = fb_is_trellis(alone.weight) ? alone.weight->format.sections : 1;
    for (int section = 0; section < sections; section++) visit(&alone, own, section);
  }
}

int64_t outputs_of(const fb_plan* member) {
  return fb_is_trellis(member->weight) ? fb_levels_of(member->weight, 0).matrix_rows
                                       : fb_plan_n(member);
}

int64_t padded_inputs(const fb_plan* plan) { return fb_round_up(plan->weight->cols, kStep); }
int64_t x_bytes(const fb_plan* plan) { return plan->m * padded_inputs(plan) * 2; }

int64_t sums_bytes(const fb_plan* member, int splits) {
  return fb_round_up(splits * member->m * outputs_of(member) * sizeof(float), kAlignment);
}

int64_t divisors_bytes(const fb_plan* plan) {
  return fb_round_up(plan->m * sizeof(float), kAlignment);
}

// Hands out the workspace from its start.
struct Room {
  char* next;

  template <class E>
  E* take(int64_t bytes) {
    return reinterpret_cast<E*>((next += bytes) - bytes);
  }
};

template <class Codes>
struct Launch {
  const fb_plan* plan;
  Arguments<Codes> a;
  int count = 0;
  uint32_t tiles = 0;

  Launch(const fb_plan* whole, const Product& p)
      : plan(whole), a{{{{}, p}, {{}, p}, {{}, p}, {{}, p}}, {}, {}, 0, 0, 0} {
    const int teams = plan->tuning[kTileOutputs] / kBand;
    std::fill_n(a.first_tile, kMostMembers, UINT32_MAX);
    a.shape = Needs(plan, plan->tuning[kTileRows])
                  .shape(teams, plan->tuning[kWarps] / teams, plan->tuning[kStages]);
    a.team_factor = int(fb_ceil_div(256, teams));
    a.steps = int(padded_inputs(plan) / kStep);
    a.block_steps = int(fb_ceil_div(a.steps, plan->tuning[kSplits]));
  }

  void add(const Codes& codes, const Product& p) {
    a.first_tile[count] = tiles, a.each[count++] = {codes, p};
    tiles += uint32_t(fb_ceil_div(p.n, plan->tuning[kTileOutputs]));
  }

  fb_status start(const fb_context* context) const {
    const int rows = plan->tuning[kTileRows];
    const dim3 grid(unsigned(slot_count(plan, rows)), tiles, plan->tuning[kSplits]);
#if FB_WITH_WGMMA
    if (rows != kMmaRows) return start_wgmma(context, grid, plan->dtype, rows, a);
#endif
    return start_mma(context, grid, plan->dtype, a);
  }
};

template <class Codes>
fb_status run_scaled(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                     Codes (*codes_of)(const fb_plan*)) {
  const Product given(plan, operands);
  Room room = {static_cast<char*>(operands->workspace)};
  fb_operands inner = *operands;
  int64_t inputs = given.inputs;
#if FB_WITH_WGMMA
  if (plan->tuning[kTileRows] != kMmaRows) {
    void* x = room.take<void>(x_bytes(plan));
    FB_TRY(interleave(context, given, x));
    inner.x = x, inner.workspace = room.next, inputs = padded_inputs(plan);
  }
#endif
  Launch<Codes> launch(plan, given);
  for_members(plan, inner, [&](const fb_plan* member, const fb_operands& own, int) {
    Product p(member, &own);
    p.inputs = inputs;
    launch.add(codes_of(member), p);
  });
  FB_TRY(launch.start(context));
  return add_partials(context, plan, &inner);
}

fb_status run_rotated(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Product given(plan, operands);
  const int splits = plan->tuning[kSplits];
  Room room = {static_cast<char*>(operands->workspace)};
  Launch<TrellisCodes> launch(plan, given);
  const Rotation none = {0, 0, {}, 0, 0, 0, 0, 0, 0, {}, {}, {}, given, 0};
  Rotations all = {{none, none, none, none}};
  for_members(plan, *operands, [&](const fb_plan* member, const fb_operands& own, int section) {
    const fb_weight& w = *member->weight;
    fb_weight levels;
    const fb_plan inner = fb_plan_of_levels(member, section, &levels);
    const int64_t rows = fb_section_rows(&w), skipped = section * fb_number_bytes(w.format.scales);
    uint32_t* x = room.take<uint32_t>(x_bytes(plan));
    float* sums = room.take<float>(sums_bytes(member, splits));
    all.each[launch.count] = {w.parts[FB_INPUT_SCALES] + skipped * w.cols,
                              w.parts[FB_SCALES] + skipped * rows,
                              w.format.scales,
                              w.format.sections,
                              int(w.blocksize),
                              w.format.block_rows,
                              int(rows),
                              int(levels.matrix_rows),
                              fb_rotation_gain(&w),
                              x,
                              room.take<float>(divisors_bytes(plan)),
                              sums,
                              Product(member, &own),
                              section * rows};
    const fb_operands between = {x, nullptr, own.offsets, sums, sums};
    Product p(&inner, &between);
    p.inputs = padded_inputs(plan);
    launch.add(trellis_codes(levels, section), p);
  });
  FB_TRY(rotate_inputs(context, all, launch.count, plan->tuning[kTileRows] == kMmaRows));
  FB_TRY(launch.start(context));
  return rotate_outputs(context, all, launch.count, splits);
}

}  // namespace

bool takes(const fb_weight* w) {
  // So that indices fit 32 bits, and a grid's sides 16.
  constexpr int64_t kMostElements = int64_t(1) << 33, kMostCols = 1 << 23;
  if (!w->rows || !w->cols || w->cols >= kMostCols) return false;
  if (!fb_is_trellis(w))
    return fb_element_count(w) < kMostElements * (fb_is_grid(w) ? 4 : 1) &&
           (fb_is_grid(w) ? takes_grid(*w) : takes_planes(*w));
  const fb_weight levels = fb_levels_of(w, 0);
  return fb_is_rotated(w) && w->parts[FB_CODES] % 16 == 0 && w->format.sections <= kMostMembers &&
         fb_element_count(&levels) * w->format.sections < 4 * kMostElements;
}

bool joins(const fb_plan* plan) {
  int count = 0;
  bool are_alike = true;
  for_members(plan, {}, [&](const fb_plan* member, const fb_operands&, int) {
    count++, are_alike &= family_of(member->weight) == family_of(plan->weight);
  });
  return are_alike && count <= kMostMembers;
}

Needs::Needs(const fb_plan* plan, int rows) : plan_(plan), tile_rows_(rows) {
  for_members(plan, {}, [&](const fb_plan* member, const fb_operands&, int) {
    code_bytes_ = std::max(code_bytes_, code_bytes(member));
    table_bytes_ = std::max(table_bytes_, table_bytes(*member->weight));
    if (count_ < kMostMembers) outputs_[count_++] = outputs_of(member);
  });
}

int64_t Needs::tiles(int teams) const {
  int64_t total = 0;
  for (int i = 0; i < count_; i++) total += fb_ceil_div(outputs_[i], teams * kBand);
  return total;
}

Shape Needs::shape(int teams, int splits, int stages) const {
  const int rows = int(fb_min(plan_->m, tile_rows_));
  const bool is_mma = tile_rows_ == kMmaRows;
  const int x = is_mma ? rows * kRowPitch : tile_rows_ * kStep * 2;
  const int stage =
      int(fb_round_up(splits * (x + teams * code_bytes_), is_mma ? 16 : kBoxAlignment));
  const int sums = splits * rows * (teams * kBand + 4) * sizeof(float);
  return {teams, splits,      stages, table_bytes_,
          x,     code_bytes_, stage,  std::max(table_bytes_ + stages * stage, sums)};
}

int64_t Needs::workspace_bytes(int splits) const {
  if (!fb_is_trellis(plan_->weight))
    return (tile_rows_ == kMmaRows ? 0 : x_bytes(plan_)) +
           (splits > 1 ? sums_bytes(plan_, splits) : 0);
  int64_t bytes = 0;
  for_members(plan_, {}, [&](const fb_plan* member, const fb_operands&, int) {
    bytes += x_bytes(plan_) + sums_bytes(member, splits) + divisors_bytes(plan_);
  });
  return bytes;
}

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Family family = family_of(plan->weight);
  return family == kTrellisCodes ? run_rotated(context, plan, operands)
         : family == kGridCodes  ? run_scaled(context, plan, operands, grid_codes)
                                 : run_scaled(context, plan, operands, plane_codes);
}

}  // namespace fb::narrow
