// What the kernel table's models of time share. Times are microseconds.
#pragma once

#include <algorithm>
#include <cmath>

#include "gpu/kernels.cuh"
#include "gpu/tiling.cuh"

namespace fb {

constexpr double kClocksPerMicrosecond = 1700;
constexpr double kLaunch = 2.5;
[[maybe_unused]] constexpr double kOverlappedLaunch = 0.5;
constexpr double kUsableBandwidth = 0.9;

inline double memory_time(const fb_plan* plan, double bytes) {
  return bytes / (kUsableBandwidth * device_of(plan->target).bytes_per_microsecond);
}

// Multiply-adds that a processor does in a clock: in float32, by mma, and by the caller's matmul.
constexpr double kFullFloat32Rate = 110;
#ifdef FB_HIP
// From AMD's specifications, less than the peak. A capability is the name's start: 103 for gfx103x.
inline double float32_rate(const Device& device) {
  return device.capability >= 100 ? kFullFloat32Rate : 55;
}
inline double dense_rate(const Device& device, fb_dtype dtype) {
  const bool has_matrix_cores = device.capability / 10 != 10;
  return has_matrix_cores && dtype != FB_FLOAT32 ? 384 : float32_rate(device);
}
#else
// The second is between GeForce's 256 and the 512 of workstation and inference cards.
constexpr double kFullMmaRate = 1024, kLesserMmaRate = 384;

inline double float32_rate(const Device& device) {
  return device.capability > 80 ? kFullFloat32Rate : 55;
}
inline double mma_rate(const Device& device) {
  const bool is_full =
      device.capability == 80 || (device.capability >= 90 && device.capability < 120);
  return is_full ? kFullMmaRate : kLesserMmaRate;
}
inline double dense_rate(const Device& device, fb_dtype dtype) {
  if (dtype == FB_FLOAT32 || device.capability < (dtype == FB_FLOAT16 ? 70 : 80))
    return float32_rate(device);
  return device.capability == 90 ? 1900 : device.capability / 10 == 10 ? 3700 : mma_rate(device);
}
#endif

// Slots that are likely to have rows: each active expert is guessed to waste half a slot.
inline int64_t busy_slots(const fb_plan* plan, int tile_rows) {
  return std::min(slot_count(plan, tile_rows), fb_ceil_div(plan->m, tile_rows) + plan->groups / 2);
}

// For each weight, with a guess for the scales of codes that are not bytes.
inline double bits_of(const fb_weight* w) {
  if (fb_is_trellis(w)) return w->format.tile_words / 8.0;
  if (fb_is_grid(w)) return fb_grid_type_of(w->format.codes).bytes / 32.0;
  return w->format.codes == FB_PLANES ? w->format.bits + 0.5 : fb_is_4bit(w) ? 4.5 : 8;
}

inline double weight_time(const fb_plan* plan) {
  const double bytes = bits_of(plan->weight) / 8;
  const double experts = double(fb_max(1, fb_min(plan->groups, plan->m)));
  return memory_time(plan, bytes * experts * fb_plan_n(plan) * plan->weight->cols);
}

// Of a pass over the whole weight, in which a processor takes so many clocks for each element.
inline double pass_time(const fb_plan* plan, double clocks) {
  return clocks * fb_element_count(plan->weight) / device_of(plan->target).processors /
         kClocksPerMicrosecond;
}

// Of two things that overlap, though never perfectly.
inline double overlapped(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

inline bool grid_fits(const fb_plan* plan, int tile_outputs, int tile_rows) {
  return double(fb_ceil_div(fb_plan_outputs(plan), tile_outputs)) * slot_count(plan, tile_rows) <=
         INT32_MAX;
}

// Fills the plan with the cheapest of the tunings offered.
struct Best {
  fb_plan* plan;
  double time = HUGE_VAL;

  bool offer(double estimate, int tile_rows, int tile_outputs, int splits) {
    if (estimate >= time) return false;
    time = estimate;
    plan->tuning[kTileRows] = tile_rows;
    plan->tuning[kTileOutputs] = tile_outputs;
    plan->tuning[kSplits] = splits;
    return true;
  }
};

// Tensor cores multiply rounded levels and truncate their sums, which is not plain float32.
inline bool may_round(const fb_plan* plan) { return plan->dtype != FB_FLOAT32 && !plan->exact; }

// Rounding a scaled weight too is only within the error bound when a sum has many terms.
inline bool may_round_weights(const fb_plan* plan) {
  return may_round(plan) && fb_plan_inputs(plan) >= kUnit;
}

}  // namespace fb
