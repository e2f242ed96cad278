// The Hopper GEMM of 8-bit operands: its shared memory, and the warps that keep it full.
#pragma once

#include "gpu/nvidia/gemm8.cuh"
#include "gpu/nvidia/hopper.cuh"

namespace fb::gemm8 {

// What the weight's tile holds.
enum Operand { kInt8, kFp8, kFp8InSpans, kNibbles };

constexpr int kGroups = 2, kGroupOutputs = kOutputs / kGroups;
constexpr int kConsumerThreads = kGroups * kWarpgroupThreads;
constexpr int kBoxRows = 128, kBoxBytes = kBoxRows * kStepBytes;

struct alignas(kMapAlignment) Arguments {
  CUtensorMap x, w, x_panel, w_panel, y;  // an adapter's thin operand is x's panel
  Gemm g;
  Tiling tiling;    // of pairs, if blocks are paired
  uint32_t paired;  // two blocks take adjacent outputs, and share each copy of x
  bool maps_y, follows;
  float levels[16];
};

template <Operand kOperand, int kRows>
struct Shared {
  static constexpr int kRingBytes = 192 * 1024, kTileBytes = 224 * 1024;
  static constexpr int kWeightRowBytes = kOperand == kNibbles ? kStepBytes / 2 : kStepBytes;
  static constexpr int kInputBytes = kRows * kStepBytes;
  static constexpr int kCodeBytes = kInputBytes + kOutputs * kWeightRowBytes;
  static constexpr int kCellBytes = kOperand == kNibbles ? kOutputs * kAccess : 0;
  static constexpr int kStageBytes = kCodeBytes + kCellBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr int kResultRows =
      kStages * kStageBytes + kGroups * kInputBytes <= kTileBytes ? kRows : kBoxRows;

  uint8_t stages[kStages][kStageBytes];  // x's tile, the weight's, the next step's cells
  uint8_t results[kGroups][kResultRows * kStepBytes];  // in 16 bits, on their way to y
  float x_factors[kGroups][2 * kBoxRows];
  uint64_t full[kStages], empty[kStages];
};

#if FB_HOPPER

constexpr int kProducerBarrier = 1, kFirstGroupBarrier = 2;

// A thread's place in the ring.
template <class Memory>
struct Ring {
  Memory& shared;
  int index = 0, parity = 0;

  FB_DEVICE uint32_t stage() const { return shared_address(shared.stages[index]); }
  FB_DEVICE uint32_t full() const { return shared_address(&shared.full[index]); }
  FB_DEVICE uint32_t empty() const { return shared_address(&shared.empty[index]); }
  FB_DEVICE void advance() {
    if (++index == Memory::kStages) index = 0, parity ^= 1;
  }
};

// The tiles of one block. The whole warp uses this together.
template <int kRows>
struct Tile {
  uint32_t index;
  Slot slot = {};
  int output = 0;

  FB_DEVICE explicit Tile(const Arguments& a) : index(blockIdx.x >> a.paired) { find(a); }

  FB_DEVICE bool exists() const { return slot.count; }
  FB_DEVICE void advance(const Arguments& a) { index += gridDim.x >> a.paired, find(a); }

  // Nibbles are decoded into two sets of registers in turn, so they take an even number.
  template <Operand kOperand>
  FB_DEVICE int steps(const Gemm& g) const {
    return slot.expert < 0 ? 0 : kOperand == kNibbles ? (g.steps() + 1) & ~1 : g.steps();
  }

 private:
  FB_DEVICE void find(const Arguments& a) {
    for (slot.count = 0; index < a.tiling.tiles * a.tiling.slots; index += gridDim.x >> a.paired) {
      const Tiling::Place place = a.tiling.place(index);
      slot = find_slot(a.g.p, place.slot, kRows);
      output = ((place.tile << a.paired) + (blockIdx.x & a.paired)) * kOutputs;
      if (slot.count) return;
    }
  }
};

// The first thread does everything but gather outliers, which is seldom needed.
template <Operand kOperand, int kRows>
FB_DEVICE void produce(const Arguments& a, Shared<kOperand, kRows>& shared) {
  using Memory = Shared<kOperand, kRows>;
  const Gemm& g = a.g;
  const int count = kOperand == kInt8 ? g.outlier_count() : 0;
  const int outlier_steps = kOperand == kInt8 ? g.outlier_steps(count) : 0;
  const bool first = threadIdx.x == 0;
  if (threadIdx.x >= kLanes && outlier_steps <= g.panel_steps) return;
  const int further = g.adapter.rank ? 1 : min(outlier_steps, g.panel_steps);
  const int cell_bytes = Memory::kCellBytes >> g.cells.shift;
  Ring<Memory> ring = {shared};
  for (Tile<kRows> tile(a); tile.exists(); tile.advance(a)) {
    const int steps = tile.template steps<kOperand>(g), top = int(tile.slot.first);
    const int w_row = tile.slot.expert * int(g.p.outputs) + tile.output;
    for (int step = 0; step < steps + further; step++, ring.advance()) {
      if (!first) continue;
      const bool is_code = step < steps, has_weight = is_code || !g.adapter.rank;
      const int along = is_code ? step : step - steps;
      const CUtensorMap* x = is_code ? &a.x : &a.x_panel;
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_expect(ring.full(),
                     has_weight ? Memory::kCodeBytes + cell_bytes : Memory::kInputBytes);
      if (kOperand == kNibbles && is_code)
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(ring.stage() + Memory::kCodeBytes),
            "l"(g.cells.at(min(step + 1, steps - 1), w_row)), "r"(cell_bytes), "r"(ring.full())
            : "memory");
      if (has_weight)
        copy_box(ring.stage() + Memory::kInputBytes, is_code ? &a.w : &a.w_panel, w_row,
                 along * Memory::kWeightRowBytes, ring.full());
      if (a.paired) {
        const int half = blockIdx.x % 2;
        copy_box(ring.stage() + half * kBoxBytes, x, top + half * kBoxRows, along * kStepBytes,
                 ring.full(), 0b11);
        continue;
      }
#pragma unroll
      for (int box = 0; box < kRows / kBoxRows; box++)
        copy_box(ring.stage() + box * kBoxBytes, x, top + box * kBoxRows, along * kStepBytes,
                 ring.full());
    }
    __syncwarp();
    for (int step = g.panel_steps; kOperand == kInt8 && step < outlier_steps;
         step++, ring.advance()) {
      if (first) barrier_wait(ring.empty(), ring.parity ^ 1);
      __syncwarp();
      sync_threads(kProducerBarrier, kWarpgroupThreads);
      g.gather_step(shared.stages[ring.index], top, kRows, tile.output, kOutputs, step, count,
                    threadIdx.x, kWarpgroupThreads);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      sync_threads(kProducerBarrier, kWarpgroupThreads);
      if (first) barrier_arrive(ring.full());
      __syncwarp();
    }
  }
}

#endif

}  // namespace fb::gemm8
