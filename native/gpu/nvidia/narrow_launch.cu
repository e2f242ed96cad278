// The narrow kernels on the host: the memory that a plan needs, and its launches.
#include <algorithm>

#include "common/hadamard.h"
#include "gpu/nvidia/narrow.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

constexpr int kAlignment = 256;  // in workspace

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
    const int32_t* tuning = plan->tuning;
    const int splits = tuning[kWarpSplits];
    std::fill_n(a.first_tile, kMostMembers, UINT32_MAX);
    a.shape = Needs(plan, tuning[kTileRows])
                  .shape(tuning[kTileOutputs] / kBand, tuning[kWarps] / splits, splits,
                         tuning[kPanelSteps]);
    a.split_factor = int(fb_ceil_div(256, splits));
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

int64_t Needs::tiles(int bands) const {
  int64_t total = 0;
  for (int i = 0; i < count_; i++) total += fb_ceil_div(outputs_[i], bands * kBand);
  return total;
}

Shape Needs::shape(int bands, int teams, int splits, int panel) const {
  const bool is_mma = tile_rows_ == kMmaRows;
  const int rows = is_mma ? int(fb_min(plan_->m, kMmaRows)) : tile_rows_;
  const int pairs = rows > 8 ? (rows + 7) / 8 * 4 : (rows + 1) / 2;  // later tiles are read whole
  const int table_at = panel * pairs * kStep * 4, codes_at = table_at + table_bytes_;
  const int sums_at = codes_at + 2 * teams * splits * code_bytes_;
  const int sums = splits * 2 * pairs * (bands * kBand + (is_mma ? 0 : 4)) * sizeof(float);
  return {
      bands,    teams,    splits,      panel,   pairs,
      table_at, codes_at, code_bytes_, sums_at, is_mma ? sums_at + sums : std::max(sums_at, sums)};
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
