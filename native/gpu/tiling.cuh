// Which tile of M (rows of x) by N (outputs), and which split of K, a thread block takes.
#pragma once

#include "gpu/product.cuh"

namespace fb {

// The rows of x are dealt out in slots of up to `tile` rows, each within one expert.
struct Slot {
  int64_t first;
  int count;   // 0 for a spare slot
  int expert;  // -1 for rows that no expert takes, which become zero
};

// Offsets stay on the device, so a grouped launch has slots for the most uneven split.
inline int64_t slot_count(const fb_plan* plan, int tile) {
  if (!plan->groups) return fb_ceil_div(plan->m, tile);
  return fb_min(plan->m, plan->m / tile + plan->groups + 2);
}

FB_DEVICE Slot plain_slot(const Product& p, int64_t slot, int tile) {
  return {slot * tile, int(fb_min(tile, p.m - slot * tile)), 0};
}

// The slots of a grouped product. The whole warp uses this together. Segment s ends at offsets[s];
// the first and last have no expert. Wrong offsets give wrong slots, but never one outside x.
class ExpertSlots {
 public:
  FB_DEVICE ExpertSlots(const Product& p, int tile, uint32_t base = 0) : p_(p), tile_(tile) {
    scan(base);
  }

  FB_DEVICE uint32_t count() const {
    uint32_t count = total_;
    for (uint32_t base = base_ + kPerScan; exists(base); base += kPerScan)
      count += ExpertSlots(p_, tile_, base).total_;
    return count;
  }

  // Once only.
  FB_DEVICE Slot find(uint32_t slot) {
    while (slot >= total_) {
      if (!exists(base_ + kPerScan)) return {0, 0, -1};
      slot -= total_;
      scan(base_ + kPerScan);
    }
    const int lane = threadIdx.x % kLanes;
    int first = 0, count = 0;
    uint32_t found = 0, left = slot - before_;
#pragma unroll
    for (int i = 0; i < kPerLane; i++) {
      if (left < slots_of(i)) {
        first = edges_[i] + int(left) * tile_;
        count = min(tile_, edges_[i + 1] - first);
        found = lane * kPerLane + i;
      }
      left -= slots_of(i);
    }
    found = shuffle(lanes_max(found), 0);  // shows the compiler that all lanes agree
    const int holder = found / kPerLane;
    const uint32_t segment = base_ + found;
    return {shuffle(first, holder), shuffle(count, holder),
            segment > uint32_t(p_.groups) ? -1 : int(segment) - 1};
  }

 private:
  static constexpr int kPerLane = 4, kPerScan = kPerLane * kLanes;

  FB_DEVICE bool exists(uint32_t segment) const { return segment < uint32_t(p_.groups) + 2; }

  FB_DEVICE uint32_t slots_of(int i) const {
    return (uint32_t(max(edges_[i + 1] - edges_[i], 0)) + tile_ - 1) / tile_;
  }

  FB_DEVICE void scan(uint32_t base) {
    const int lane = threadIdx.x % kLanes, m = int(p_.m);
#pragma unroll
    for (int i = 0; i <= kPerLane; i++) {
      const uint32_t segment = base + lane * kPerLane + i, groups = p_.groups;
      const int start = min(max(p_.offsets[min(segment - 1, groups)], 0), m);
      edges_[i] = !segment ? 0 : segment - 1 > groups ? m : start;
    }
    uint32_t mine = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; i++) mine += slots_of(i);
    uint32_t through = mine;
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      const uint32_t lower = shuffle(through, lane - step);
      if (lane >= step) through += lower;
    }
    base_ = base, before_ = through - mine, total_ = shuffle(through, kLanes - 1);
  }

  const Product& p_;
  const int tile_;
  int edges_[kPerLane + 1];
  uint32_t base_, before_, total_;
};

// The whole warp calls this together.
FB_DEVICE Slot find_slot(const Product& p, uint32_t slot, int tile) {
  return p.groups ? ExpertSlots(p, tile).find(slot) : plain_slot(p, slot, tile);
}

// A grid of output tiles by slots by splits of K, flattened into x with the split fastest.
// Blocks run through bands of slots, so those running together share their x and weights in L2.
struct Tiling {
  static constexpr uint32_t kBand = 8;
  uint32_t tiles;
  uint32_t slots;
  uint32_t splits;

  struct Place {
    uint32_t tile, slot, split;
  };

  Tiling(const fb_plan* plan, int64_t tile_outputs, int tile_rows, int split_count)
      : tiles(uint32_t(fb_ceil_div(fb_plan_outputs(plan), tile_outputs))),
        slots(uint32_t(slot_count(plan, tile_rows))),
        splits(split_count) {}

  unsigned blocks() const { return tiles * slots * splits; }

  FB_DEVICE Place place(uint32_t block = blockIdx.x) const {
    const uint32_t index = block / splits, split = block % splits;
    if (slots == 1) return {index, 0, split};
    const uint32_t band = index / tiles / kBand * kBand, within = index - band * tiles;
    const uint32_t width = min(kBand, slots - band);
    return {within / width, band + within % width, split};
  }

  // Where a split's share of `steps` begins.
  FB_DEVICE int64_t share(int64_t steps, uint32_t split) const {
    return splits == 1 ? steps * split : uint32_t(steps) * split / splits;
  }
};

}  // namespace fb
