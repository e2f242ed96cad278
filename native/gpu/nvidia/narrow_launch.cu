// The narrow kernels on the host: their arguments and launches.
#include <algorithm>

#include "gpu/nvidia/narrow_members.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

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
    if (rows > kMmaRows) return start_wgmma(context, grid, plan->dtype, rows, a);
#endif
    return (rows == 1 ? start_row<Codes> : start_mma<Codes>)(context, grid, plan->dtype, a);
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
  if (plan->tuning[kTileRows] > kMmaRows) {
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
  const bool by_row = plan->tuning[kTileRows] == 1;
  Room all_x = {room.next};  // end to end, as one matrix
  for_members(plan, {},
              [&](const fb_plan*, const fb_operands&, int) { room.take<void>(x_bytes(plan)); });
  const Rotation none = {0, 0, {}, 0, 0, 0, 0, 0, 0, {}, {}, {}, given, 0};
  Rotations all = {{none, none, none, none}};
  for_members(plan, *operands, [&](const fb_plan* member, const fb_operands& own, int section) {
    const fb_weight& w = *member->weight;
    fb_weight levels;
    const fb_plan inner = fb_plan_of_levels(member, section, &levels);
    const int64_t rows = fb_section_rows(&w), skipped = section * fb_number_bytes(w.format.scales);
    uint32_t* x = all_x.take<uint32_t>(x_bytes(plan));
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
                              by_row ? nullptr : room.take<float>(divisors_bytes(plan)),
                              sums,
                              Product(member, &own),
                              section * rows};
    const fb_operands between = {by_row ? own.x : x, nullptr, own.offsets, sums, sums};
    Product p(&inner, &between);
    p.inputs = by_row ? w.cols : padded_inputs(plan);
    launch.add(trellis_codes(w, section), p);
  });
  if (!by_row)
    FB_TRY(rotate_inputs(context, all, launch.count, plan->tuning[kTileRows] == kMmaRows));
  FB_TRY(launch.start(context));
  return rotate_outputs(context, all, launch.count, splits);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Family family = family_of(plan->weight);
  return family == kTrellisCodes ? run_rotated(context, plan, operands)
         : family == kGridCodes  ? run_scaled(context, plan, operands, grid_codes)
                                 : run_scaled(context, plan, operands, plane_codes);
}

}  // namespace fb::narrow
