// The kernel table: what each product kernel accepts, and a model of its time in microseconds.
// The constants are rough, fitted on an H100; other GPUs scale them by processors and bandwidth.
#include <algorithm>
#include <cmath>

#include "gpu/costs.cuh"
#include "gpu/formats.cuh"

#ifndef FB_HIP
#include "gpu/nvidia/narrow_costs.cuh"
#endif

// HIP would copy a constant table to the GPU, where the functions that it names do not exist.
#ifndef __HIP_DEVICE_COMPILE__

namespace fb {
namespace {

// A split kernel counts its steps in 32 bits, and more splits only help a grid that is small.
int most_splits(const fb_plan* plan, int tile_outputs, int tile_rows, int depth, int limit) {
  const int64_t steps = fb_ceil_div(fb_plan_inputs(plan), depth);
  const int64_t blocks =
      fb_ceil_div(fb_plan_outputs(plan), tile_outputs) * slot_count(plan, tile_rows);
  if (steps > INT32_MAX / limit || blocks > 8 * device_of(plan->target).processors) return 1;
  return int(fb_max(1, fb_min(steps, limit)));
}

// For the kernels that split the sum through workspace.
// `clocks` is one processor's time for one step. A block waits `lone_clocks` more on its own loads
// unless another is there, and takes `extra_steps` to start and finish.
double tiles_cost(fb_plan* plan, int tile_rows, int tile_outputs, int depth, double clocks,
                  double lone_clocks = 1800, double extra_steps = 1) {
  const int processors = device_of(plan->target).processors;
  const int64_t outputs = fb_plan_outputs(plan), steps = fb_ceil_div(fb_plan_inputs(plan), depth);
  const int64_t blocks = fb_ceil_div(outputs, tile_outputs) * busy_slots(plan, tile_rows);
  const double partial_bytes = double(plan->m) * outputs * sizeof(float);
  Best best = {plan};
  for (int splits = 1; splits <= most_splits(plan, tile_outputs, tile_rows, depth, 16); splits++) {
    const double each =
        std::max(fb_ceil_div(blocks * splits, processors) * clocks, lone_clocks + clocks / 2);
    const double work = each * (fb_ceil_div(steps, splits) + extra_steps) / kClocksPerMicrosecond;
    const double adding = splits == 1 ? 0 : kLaunch + memory_time(plan, 2 * splits * partial_bytes);
    best.offer(kLaunch + overlapped(work, weight_time(plan)) + adding, tile_rows, tile_outputs,
               splits);
  }
  if (plan->tuning[kSplits] > 1)
    plan->workspace_bytes = int64_t(partial_bytes) * plan->tuning[kSplits];
  return best.time;
}

template <int kRows>
struct FmaRows {
  static bool supports(const fb_plan* plan) {
    return plan->product == FB_LINEAR && (kRows == 4 || is_whole_words(plan)) &&
           grid_fits(plan, fma_rows::kOutputs, kRows);
  }
  static double cost(fb_plan* plan) {
    const double clocks_per_weight =
        (fb_has_simple_scales(plan->weight) ? 0.08 : 0.3) + 0.02 * kRows;
    const double weights =
        double(busy_slots(plan, kRows)) * fb_plan_n(plan) * fb_round_up(plan->weight->cols, 1024);
    plan->tuning[kTileRows] = kRows;
    const double busy = weights * clocks_per_weight / device_of(plan->target).processors;
    const double longest = 1.4 * plan->weight->cols;  // one warp waits for each load in turn
    return kLaunch + overlapped(weight_time(plan), std::max(busy, longest) / kClocksPerMicrosecond);
  }
};

template <int kRows>
struct FmaTiles {
  static bool supports(const fb_plan* plan) {
    return (kRows == 128 || is_whole_words(plan)) && grid_fits(plan, fma_tiles::kOutputs, kRows);
  }
  static double cost(fb_plan* plan) {
    const double row_clocks = 42 * kFullFloat32Rate / float32_rate(device_of(plan->target));
    return tiles_cost(plan, kRows, fma_tiles::kOutputs, fma_tiles::kDepth,
                      600 + row_clocks * kRows);
  }
};

// Decoding once, for the caller's own matmul.
struct Dense {
  static bool supports(const fb_plan* plan) {
    return !plan->groups && (plan->dtype == FB_FLOAT32 ? !plan->exact : may_round_weights(plan));
  }
  static double cost(fb_plan* plan) {
    const Device& device = device_of(plan->target);
    const double weights = double(fb_element_count(plan->weight));
    const double rate = dense_rate(device, plan->dtype);
    // cuBLAS is no faster in float32 with fewer rows than this.
    const int64_t rows = plan->dtype == FB_FLOAT32 ? fb_max(plan->m, 48) : plan->m;
    const double multiplying = weights * rows / (rate * device.processors) / kClocksPerMicrosecond;
    const double decoded = memory_time(plan, fb_dtype_bytes(plan->dtype) * weights);
    const double decoding =
        (weight_time(plan) + decoded) * (fb_is_flat_4bit(plan->weight) ? 1 : 1.3);
    const fb_weight* w = plan->weight;
    const bool has_full_blocks =
        w->format.block_rows == FB_LARGEST_ROTATION && w->blocksize == FB_LARGEST_ROTATION;
    const double clocks = !fb_is_trellis(w) ? 0.3 * fb_is_narrow(w) : has_full_blocks ? 0.43 : 5.8;
    return 3 * kLaunch + std::max(decoding, pass_time(plan, clocks)) +
           overlapped(multiplying, decoded);
  }
};

#ifndef FB_HIP

// LLM.int8's `linear` has kernels of its own, in which a row does not depend on its batch.
Geometry geometry(const fb_plan* plan, decltype(geometry_of) of = geometry_of) {
  constexpr int64_t kMostRows = 1 << 30;
  const bool is_int8_layer =
      fb_is_llm_int8(plan->weight) && plan->product == FB_LINEAR && !plan->groups;
  return plan->m >= kMostRows || is_int8_layer ? kNoGeometry : of(plan->weight);
}

template <int kRows>
struct MmaTiles {
  static bool supports(const fb_plan* plan) {
    return may_round_weights(plan) && (kRows == 64 || is_whole_words(plan)) &&
           device_of(plan->target).code >= (plan->dtype == FB_FLOAT16 ? 75 : 80) &&
           grid_fits(plan, mma_tiles::kOutputs, kRows);
  }
  static double cost(fb_plan* plan) {
    using namespace mma_tiles;
    const double decode_clocks = fb_has_simple_scales(plan->weight) ? 1450
                                 : fb_is_narrow(plan->weight)       ? 6000
                                                                    : 4000;
    return tiles_cost(
        plan, kRows, kOutputs, kDepth,
        decode_clocks + kRows * kOutputs * kDepth / mma_rate(device_of(plan->target)));
  }
};

// Tiles of this many outputs, over a weight and its siblings.
int64_t joint_tiles(const fb_plan* plan, int outputs) {
  int64_t tiles = fb_ceil_div(fb_plan_n(plan), outputs);
  for (int i = 0; i < plan->sibling_count; i++)
    tiles += fb_ceil_div(plan->siblings[i].weight->rows, outputs);
  return tiles;
}

template <int kRows>
struct MmaRows {
  static bool supports(const fb_plan* plan) {
    const Device& device = device_of(plan->target);
    return plan->product == FB_LINEAR && may_round(plan) && geometry(plan) != kNoGeometry &&
           device.code >= 80 &&
           device.shared_bytes >= mma_rows::shared_bytes(geometry(plan), mma_rows::kFewestWarps, 1,
                                                         mma_rows::kOutputStep, kRows / 2) &&
           grid_fits(plan, mma_rows::kOutputStep, kRows);
  }
  static double cost(fb_plan* plan) {
    using namespace mma_rows;
    const Device& device = device_of(plan->target);
    constexpr int kMostOutputs = 256;
    const Geometry kind = geometry(plan);
    const int rows = int(fb_min(plan->m, kRows));
    const int64_t chunks = fb_ceil_div(plan->weight->cols, kDepth), slots = busy_slots(plan, kRows);
    // A step takes a warp this long alone, and this much of its processor.
    constexpr double kLoneClocks = 900;
    const double decoding = kind == kFlat4 ? 70 : kind == kBlock4 ? 100 : 160;
    // As in the other rows, multiplying adds to decoding. The fitted clocks are at the full rate.
    const double slower_mma =
        kRows * kOutputStep * kDepth * (1 / mma_rate(device) - 1 / kFullMmaRate);
    const double step_clocks = decoding + 6.4 * kRows + slower_mma;
    // The slots of a tile run side by side, so all but the first find its weights in L2.
    const double reading = weight_time(plan) * joint_tiles(plan, 1) / fb_plan_n(plan);
    const int64_t all_outputs = joint_tiles(plan, 1) * slots;
    const int64_t fewest_waves = fb_ceil_div(all_outputs, kMostOutputs * device.processors);
    Best best = {plan};
    // Tiles that just fill a whole number of waves, down to the smallest, which always has room.
    for (const int64_t wanted :
         {fewest_waves, fewest_waves + 1, 2 * fewest_waves + 2, all_outputs}) {
      int outputs =
          int(fb_round_up(fb_ceil_div(all_outputs, wanted * device.processors), kOutputStep));
      // Each sibling ends in a part-filled tile, which may spill into another wave.
      if (plan->sibling_count && outputs < kMostOutputs &&
          joint_tiles(plan, outputs) * slots > wanted * device.processors)
        outputs += kOutputStep;
      const int64_t waves = fb_ceil_div(joint_tiles(plan, outputs) * slots, device.processors);
      for (int splits = 1; splits <= fb_min(chunks, kMostWarps); splits++) {
        int teams = kMostWarps / splits;
        while (teams && shared_bytes(kind, teams * splits, splits, outputs,
                                     row_pairs(plan->m, kRows)) > device.shared_bytes)
          teams--;
        if (teams * splits < kFewestWarps) continue;
        const int64_t tiles = outputs / kOutputStep, rounds = fb_ceil_div(chunks, splits);
        const double busy = chunks * (50 * fb_min(teams, tiles) + 8.4 * rows + tiles * step_clocks);
        const double longest = rounds * fb_ceil_div(tiles, teams) * kLoneClocks;
        const double clocks = 2000 + 0.86 * outputs * rows + overlapped(busy, longest);
        const double work = waves * clocks / kClocksPerMicrosecond;
        if (best.offer(kOverlappedLaunch + overlapped(work, reading), kRows, outputs, splits))
          plan->tuning[kWarps] = teams * splits;
      }
    }
    return best.time;
  }
};

struct MmaColumns {
  static bool supports(const fb_plan* plan) {
    using namespace mma_columns;
    const Device& device = device_of(plan->target);
    return plan->product == FB_MATMUL && !plan->groups && may_round_weights(plan) &&
           geometry(plan) == kBlock4 && fb_plan_inputs(plan) % kPiece == 0 && device.code >= 80 &&
           device.shared_bytes >= kSharedBytes && grid_fits(plan, kOutputs, kRows);
  }
  static double cost(fb_plan* plan) {
    using namespace mma_columns;
    const double adding_warps = 0.5 * fb_min(plan->m, kRows);
    return tiles_cost(plan, kRows, kOutputs, kDepth, 2000, 0, 0.25) - kLaunch + kOverlappedLaunch +
           adding_warps;
  }
};

struct FmaColumns {
  static bool supports(const fb_plan* plan) {
    return plan->product == FB_MATMUL && may_round(plan) && geometry(plan) == kFlat4 &&
           fb_plan_inputs(plan) < 1 << 24 && device_of(plan->target).code >= 80 &&
           grid_fits(plan, fma_columns::kOutputs, 1);
  }
  static double cost(fb_plan* plan) {
    using namespace fma_columns;
    constexpr int kMostSplits = 32;
    constexpr double kClocksPerWeight = 0.027;
    const int processors = device_of(plan->target).processors;
    const int64_t outputs = fb_plan_outputs(plan),
                  blocks = fb_ceil_div(outputs, kOutputs) * plan->m;
    const int splits = int(fb_max(1, std::min({int64_t(kMostSplits), fb_plan_inputs(plan) / kDepth,
                                               2 * processors / blocks})));
    const double each = kClocksPerWeight * kOutputs * fb_plan_inputs(plan) / splits + 1000;
    const double work = fb_ceil_div(blocks * splits, processors) * each / kClocksPerMicrosecond;
    Best{plan}.offer(0, 1, kOutputs, splits);
    plan->workspace_bytes = splits > 1 ? splits * plan->m * outputs * sizeof(float) : 0;
    return (splits > 1 ? kLaunch : kOverlappedLaunch) + overlapped(work, weight_time(plan));
  }
};

template <int kRows>
struct MmaRing {
  static bool supports(const fb_plan* plan) {
    using namespace mma_ring;
    const Device& device = device_of(plan->target);
    return may_round_weights(plan) && geometry(plan) != kNoGeometry &&
           fb_plan_inputs(plan) % kPiece == 0 && device.code >= 80 &&
           device.shared_bytes >= shared_bytes(geometry(plan), kRows, kShallowRing) &&
           grid_fits(plan, kOutputs, kRows);
  }
  static double cost(fb_plan* plan) {
    using namespace mma_ring;
    const double clocks = 900 + kRows * kOutputs * kDepth / mma_rate(device_of(plan->target));
    return tiles_cost(plan, kRows, kOutputs, kDepth, clocks, 0, 3000 / clocks);
  }
};

#if FB_WITH_WGMMA
template <int kRows, int kOutputs = wgmma_tiles::kSheet>
struct WgmmaTiles {
  static Geometry kind(const fb_plan* plan) { return geometry(plan, expanded_geometry_of); }
  static wgmma_tiles::Box box(const fb_plan* plan) {
    using namespace wgmma_tiles;
    if (plan->product == FB_MATMUL) return kOutputs == kSheet ? kTall : kWide;
    return kOutputs == kSheet ? kLinear : kLong;
  }
  static bool supports(const fb_plan* plan) {
    return may_round_weights(plan) && kind(plan) != kNoGeometry &&
           box_outputs(box(plan)) == kOutputs &&
           wgmma_tiles::has_tile(kind(plan), kRows, box(plan)) &&
           device_of(plan->target).has_wgmma && fb_plan_inputs(plan) % kPiece == 0 &&
           grid_fits(plan, kOutputs, kRows);
  }
  // Clocks that the block geometries add to a stage's decoding. A large tile hides some of them.
  static double scaling(const fb_plan* plan) {
    const fb_format& format = plan->weight->format;
    if (kind(plan) == kFlat4) return 0;
    // The warps that expand planes are slower than those that decode.
    const double expanding = format.codes != FB_PLANES ? 0 : format.bits == 6 ? 1350 : 2100;
    if (kRows > 128 || box(plan) == wgmma_tiles::kLong) return 250 + expanding;
    if (kind(plan) == kBlock8) return 500 + expanding;
    return 200 + (format.nested ? 200 : 0) + (format.mins ? 150 : 0);
  }
  // Of one launch, for this many tiles of outputs.
  static double time(const fb_plan* plan, int64_t tiles, int cluster, int splits) {
    using namespace wgmma_tiles;
    const int resident = resident_blocks(plan->target, cluster);
    if (!resident) return HUGE_VAL;
    // A tall box has twice the rows to fetch scales for, and mins are twice the parts.
    const double turning = box(plan) != kTall ? 0 : plan->weight->format.mins ? 1000 : 350;
    const double multiplying = 8.5 * kRows + 1.4 * std::max(kRows - 128, 0);
    const double stage_clocks =
        (900 + scaling(plan) + turning + multiplying) * (box(plan) == kLong ? 1.45 : 1);
    const int64_t depth = grain(fb_plan_inputs(plan), kRows, box(plan)) * kUnit;
    const int64_t steps = fb_ceil_div(fb_plan_inputs(plan), depth * cluster * splits) * depth;
    const double stages = double(steps) / (stage_units(box(plan)) * kUnit);
    const double width = double(kOutputs) / kSheet;
    const double row_adding = box(plan) == kWide   ? 12 + 4 * cluster
                              : box(plan) == kLong ? 10 * cluster - 12
                                                   : 4 + 2 * cluster;
    const double adding = cluster > 1 ? 1000 + row_adding * fb_min(plan->m, kRows) : 0;
    const double starting = plan->weight->format.codes == FB_PLANES ? 3250 : 1750;
    const double clocks = starting + 19 * width * kRows + adding + stages * stage_clocks;
    // Busy processors share L2 and a power limit.
    const int64_t blocks = tiles * busy_slots(plan, kRows) * cluster * splits;
    const double crowding =
        1 + 0.28 * std::min(1.0, 1.0 * blocks / device_of(plan->target).processors);
    const double work = fb_ceil_div(blocks, resident) * clocks * crowding / kClocksPerMicrosecond;
    const double share = double(tiles) / fb_ceil_div(fb_plan_outputs(plan), kOutputs);
    return kOverlappedLaunch + overlapped(work, share * weight_time(plan));
  }
  static double cost(fb_plan* plan) {
    using namespace wgmma_tiles;
    const int processors = device_of(plan->target).processors;
    const int64_t tiles = fb_ceil_div(fb_plan_outputs(plan), kOutputs),
                  slots = slot_count(plan, kRows);
    const int most = most_splits(plan, kOutputs, kRows, stage_units(box(plan)) * kUnit, 16);
    // Whole waves may go unsplit, so that only a last, part-filled one pays for splitting. A long
    // box has too many sums to share for that.
    const int64_t in_whole_waves =
        plan->groups || box(plan) == kLong ? 0 : tiles * slots / processors * processors / slots;
    // Workspace only serves to fill one wave, and is written four sums at a time.
    const int64_t most_in_workspace =
        fb_plan_outputs(plan) % 4 ? 1
                                  : fb_min(most, processors / (tiles * busy_slots(plan, kRows)));
    const double partial_bytes = double(plan->m) * fb_plan_outputs(plan) * sizeof(float);
    Best best = {plan};
    auto offer = [&](double estimate, int cluster, int splits, int64_t unsplit) {
      if (!best.offer(estimate, kRows, kOutputs, splits)) return;
      // Pairs only pay over several waves, and only in a launch that does not split.
      const int64_t alone = cluster > 1 ? unsplit : splits > 1 ? 0 : tiles;
      plan->tuning[kPaired] =
          may_pair(kRows) && !plan->groups && alone % 2 == 0 && alone * slots > processors;
      plan->tuning[kCluster] = cluster, plan->tuning[kUnsplitTiles] = int(unsplit);
      plan->workspace_bytes = splits > 1 ? int64_t(partial_bytes) * splits : 0;
    };
    for (int cluster = 1; cluster <= std::min(most, kLargestCluster); cluster++) {
      offer(time(plan, tiles, cluster, 1), cluster, 1, 0);
      if (const int64_t unsplit = cluster > 1 ? in_whole_waves % tiles : 0)
        offer(time(plan, unsplit, 1, 1) + time(plan, tiles - unsplit, cluster, 1), cluster, 1,
              unsplit);
      for (int splits = 2; splits * cluster <= most_in_workspace; splits++)
        offer(time(plan, tiles, cluster, splits) + kLaunch +
                  memory_time(plan, splits * partial_bytes),
              cluster, splits, 0);
    }
    return best.time;
  }
};
#endif

#endif

template <class Model>
constexpr fb_kernel row(const char* name, Launcher* launcher) {
  return {name, Model::supports, Model::cost, launcher};
}

const fb_kernel kernels[] = {
    row<FmaRows<1>>("fma_rows_1", fma_rows::run),
    row<FmaRows<4>>("fma_rows_4", fma_rows::run),
    row<FmaTiles<32>>("fma_tiles_32", fma_tiles::run),
    row<FmaTiles<128>>("fma_tiles_128", fma_tiles::run),
#ifndef FB_HIP
    row<MmaRows<8>>("mma_rows_8", mma_rows::run),
    row<MmaRows<16>>("mma_rows_16", mma_rows::run),
    row<MmaNarrow<1>>("mma_narrow_1", narrow::run),
    row<MmaNarrow<32>>("mma_narrow_32", narrow::run),
    row<Widened>("widened_mma", widened::run),
    row<MmaColumns>("mma_columns_4", mma_columns::run),
    row<FmaColumns>("fma_columns_1", fma_columns::run),
    row<MmaRing<32>>("mma_ring_32", mma_ring::run),
    row<MmaRing<64>>("mma_ring_64", mma_ring::run),
    row<MmaTiles<32>>("mma_tiles_32", mma_tiles::run),
    row<MmaTiles<64>>("mma_tiles_64", mma_tiles::run),
    row<MmaTiles<128>>("mma_tiles_128", mma_tiles::run),
#if FB_WITH_WGMMA
    row<WgmmaTiles<16>>("wgmma_tiles_16", wgmma_tiles::run),
    row<WgmmaTiles<32>>("wgmma_tiles_32", wgmma_tiles::run),
    row<WgmmaTiles<64>>("wgmma_tiles_64", wgmma_tiles::run),
    row<WgmmaTiles<104>>("wgmma_tiles_104", wgmma_tiles::run),
    row<WgmmaTiles<128>>("wgmma_tiles_128", wgmma_tiles::run),
    row<WgmmaTiles<192>>("wgmma_tiles_192", wgmma_tiles::run),
    row<WgmmaTiles<208>>("wgmma_tiles_208", wgmma_tiles::run),
    row<WgmmaTiles<256>>("wgmma_tiles_256", wgmma_tiles::run),
    row<WgmmaNarrow<64>>("wgmma_narrow_64", narrow::run),
    row<WgmmaNarrow<128>>("wgmma_narrow_128", narrow::run),
    row<WgmmaTiles<128, 192>>("wgmma_long_128", wgmma_tiles::run),
    row<WgmmaTiles<16, 256>>("wgmma_wide_16", wgmma_tiles::run),
    row<WgmmaTiles<32, 256>>("wgmma_wide_32", wgmma_tiles::run),
    row<WgmmaTiles<64, 256>>("wgmma_wide_64", wgmma_tiles::run),
    row<WgmmaTiles<128, 256>>("wgmma_wide_128", wgmma_tiles::run),
#endif
#endif
    row<Dense>("decode_then_dense", nullptr),
    {},
};

}  // namespace
}  // namespace fb

#ifdef FB_HIP
const fb_kernel* const fb_kernel_sections[] = {fb::kernels, fb_int8_kernels, nullptr};
#else
const fb_kernel* const fb_kernel_sections[] = {fb::kernels, fb_int8_kernels, fb_rounding_kernels,
                                               nullptr};
#endif

bool fb_backend_rotates([[maybe_unused]] const fb_kernel* row) {
#ifdef FB_HIP
  return false;
#else
  return row->launch == fb::narrow::run || row->activations;
#endif
}

bool fb_backend_joins([[maybe_unused]] const fb_kernel* row, [[maybe_unused]] const fb_plan* plan) {
#ifdef FB_HIP
  return false;
#else
  if (row->activations) return fb::share_rounding(plan);
  if (row->launch == fb::narrow::run) return fb::narrow::joins(plan);
  return row->launch == fb::mma_rows::run && fb::mma_rows::joins(plan);
#endif
}

#endif
