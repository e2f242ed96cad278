// The kernel table's models for narrow and trellis codes.
#pragma once

#include "gpu/costs.cuh"
#include "gpu/formats.cuh"
#include "gpu/nvidia/narrow.cuh"
#include "gpu/nvidia/widened.cuh"

namespace fb {

// What the narrow kernels' models share.
template <int kRows>
struct Narrow {
  static constexpr int kMostTiles = 65535, kMostWarps = narrow::most_warps(kRows);

  static bool supports(const fb_plan* plan) {
    const Device& device = device_of(plan->target);
    return plan->product == FB_LINEAR && may_round_weights(plan) && plan->m < 1 << 28 &&
           (kRows <= narrow::kMmaRows ? device.code >= 80 : device.has_wgmma) &&
           narrow::takes(plan->weight);
  }
  // A scheduler's clocks for one step of a warp.
  static double decoding(const fb_weight* w) {
    if (fb_is_trellis(w)) return w->format.tile_words > 32 ? 1200 : 1070;
    if (fb_is_grid(w)) return 880;
    const int bits = fb_is_4bit(w) ? 4 : w->format.bits;
    return (w->format.nested ? 560 : 680) + (bits & 4 ? 50 : 0) + (bits & 2 ? 80 : 0) +
           (bits & 1 ? 100 : 0);
  }
  // From the clocks of a block, with any launches before and after it.
  static double time(const fb_plan* plan, const narrow::Needs& needs, int64_t blocks, double clocks,
                     int splits) {
    const bool rotates = fb_is_trellis(plan->weight);
    const double outputs = double(needs.tiles(1)) * narrow::kBand;
    const double work =
        fb_ceil_div(blocks, device_of(plan->target).processors) * clocks / kClocksPerMicrosecond;
    const double around =
        rotates ? (kRows == 1 ? 2 : 4) : (kRows > narrow::kMmaRows) * 1.5 + (splits > 1) * kLaunch;
    const double sums = rotates || splits > 1 ? splits * outputs * plan->m * sizeof(float) : 0;
    return kOverlappedLaunch + around + memory_time(plan, sums) +
           overlapped(work, weight_time(plan) * outputs / fb_plan_n(plan));
  }
};

template <int kRows>
struct MmaNarrow : Narrow<kRows> {
  using Base = Narrow<kRows>;

  // Of shared memory. Loads of planes land in what is left to L1.
  static int room(const fb_plan* plan) {
    return device_of(plan->target).shared_bytes -
           (narrow::family_of(plan->weight) == narrow::kPlaneCodes ? 32 * 1024 : 0);
  }

  // One row lies in shared memory whole.
  static bool supports(const fb_plan* plan) {
    if (!Base::supports(plan)) return false;
    const int steps = int(fb_ceil_div(plan->weight->cols, narrow::kStep));
    return kRows > 1 || (narrow::takes_by_row(plan->weight) &&
                         narrow::Needs(plan, 1).shape(64, 1, 1, steps).shared_bytes <= room(plan));
  }
  static double cost(fb_plan* plan) {
    using namespace narrow;
    const Device& device = device_of(plan->target);
    const Needs needs(plan, kRows);
    const int rows = int(fb_min(fb_ceil_div(plan->m, fb_max(plan->groups, 1)), kRows));
    const int steps = int(fb_ceil_div(plan->weight->cols, kStep));
    const int64_t slots = busy_slots(plan, kRows), all_bands = needs.tiles(1) * slots;
    const double step_clocks = (kRows == 1 ? 0.65 : 1) * Base::decoding(plan->weight) +
                               (fb_ceil_div(rows, 8) - 1) * 150 * kFullMmaRate / mma_rate(device);
    const int64_t fewest_bands = fb_ceil_div(needs.tiles(1), Base::kMostTiles / 2);
    Best best = {plan};
    // Tiles that just fill a whole number of waves, down to the smallest, which always has room.
    for (int64_t waves = 1, bands = 0; bands != fewest_bands; waves += 1 + waves / 4) {
      bands =
          std::clamp<int64_t>(fb_ceil_div(all_bands, waves * device.processors), fewest_bands, 256);
      if (bands > fewest_bands && needs.tiles(int(bands)) * slots > waves * device.processors)
        bands++;
      for (int splits = 1; splits <= std::min(steps, Base::kMostWarps); splits++)
        for (int teams = int(fb_min(Base::kMostWarps / splits, bands)); teams;
             teams = teams * 3 / 4) {
          const Shape one = needs.shape(int(bands), teams, splits, 1);
          const int panel = std::min(steps, 1 + (room(plan) - one.shared_bytes) / one.table_at);
          if (one.shared_bytes > room(plan) ||
              panel < (kRows == 1 ? steps : std::min(steps, 2 * splits - 1)))
            continue;
          const int64_t panels = fb_ceil_div(steps, panel);
          const double rounds =
              std::ceil(double(fb_ceil_div(bands, teams)) * steps / panels / splits) * panels;
          // A team with a band fewer is a warp fewer for each scheduler, if it spans them all.
          const double sharing = splits % 4 ? fb_ceil_div(teams * splits, 4)
                                            : splits / 4.0 * bands / fb_ceil_div(bands, teams);
          const double round = overlapped(sharing * step_clocks, 2 * step_clocks + 500);
          const double clocks = 1000 + 1200 * panels + 25.0 * steps * rows + rounds * round +
                                0.5 * bands * splits * rows;
          if (best.offer(Base::time(plan, needs, needs.tiles(int(bands)) * slots, clocks, 1), kRows,
                         int(bands) * kBand, 1))
            plan->tuning[kWarps] = teams * splits, plan->tuning[kWarpSplits] = splits,
            plan->tuning[kPanelSteps] = panel;
          break;
        }
    }
    plan->workspace_bytes = needs.workspace_bytes(1);
    return best.time;
  }
};

#if FB_WITH_WGMMA
template <int kRows>
struct WgmmaNarrow : Narrow<kRows> {
  using Base = Narrow<kRows>;

  static bool supports(const fb_plan* plan) {
    return Base::supports(plan) && narrow::Needs(plan, kRows).tiles(4) <= Base::kMostTiles;
  }
  static double cost(fb_plan* plan) {
    using namespace narrow;
    const Device& device = device_of(plan->target);
    const Needs needs(plan, kRows);
    const int64_t steps = fb_ceil_div(plan->weight->cols, kStep), slots = busy_slots(plan, kRows);
    const double decode = Base::decoding(plan->weight), multiply = 7.0 * kRows;
    const int most_parts = plan->sibling_count && !fb_is_trellis(plan->weight) ? 1 : 16;
    Best best = {plan};
    for (int bands = 4; bands <= Base::kMostWarps; bands += 4)
      for (int splits = 1; splits <= 2 && bands * splits <= Base::kMostWarps; splits++) {
        if (needs.shape(bands, bands, splits, 2 * splits).shared_bytes > device.shared_bytes) break;
        const int64_t blocks = needs.tiles(bands) * slots;
        const double alone = kRows == 64 ? 4.3 * decode + multiply : 3 * decode;
        const double round = std::max(bands * splits / 4 * (decode + multiply), alone);
        for (int parts = 1; parts <= std::clamp<int64_t>(2 * device.processors / blocks, 1,
                                                         fb_min(most_parts, steps));
             parts++) {
          const double clocks =
              3000 + 2.0 * bands * kRows + fb_ceil_div(steps, parts * splits) * round;
          if (best.offer(Base::time(plan, needs, blocks * parts, clocks, parts), kRows,
                         bands * kBand, parts))
            plan->tuning[kWarps] = bands * splits, plan->tuning[kWarpSplits] = splits,
            plan->tuning[kPanelSteps] = 2 * splits;
        }
      }
    plan->workspace_bytes = needs.workspace_bytes(plan->tuning[kSplits]);
    return best.time;
  }
};
#endif

struct Widened {
  static constexpr uintptr_t kAnyAlignedAddress = 256;

  static bool supports(const fb_plan* plan) {
    const fb_weight& w = *plan->weight;
    if (!fb_is_narrow(&w) || !may_round_weights(plan) || device_of(plan->target).code < 80 ||
        !Reader(w).aligned || !widened::has_whole_levels(w))
      return false;
    const widened::Wide wide(w, kAnyAlignedAddress);
    return geometry_of(&wide.weight) != kNoGeometry;
  }
  static double cost(fb_plan* plan) {
    const widened::Wide wide(*plan->weight, kAnyAlignedAddress);
    fb_plan inner = *plan;
    inner.weight = &wide.weight, inner.kernel = FB_ANY_KERNEL, inner.has_dense = 0;
    if (fb_make_plan(&inner) != FB_OK) return HUGE_VAL;
    memcpy(plan->tuning, inner.tuning, sizeof inner.tuning);
    plan->tuning[widened::kInnerKernel] = inner.kernel;
    plan->workspace_bytes = wide.bytes + inner.workspace_bytes;
    // Idle experts are widened too. Blocks of 16 are slower than the other row estimates.
    const double weights = double(fb_element_count(plan->weight));
    return kLaunch + overlapped(memory_time(plan, 1.6 * weights), pass_time(plan, 0.13)) +
           1.08 * inner.microseconds;
  }
};

}  // namespace fb
