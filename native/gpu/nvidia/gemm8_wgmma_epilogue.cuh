// The Hopper GEMM of 8-bit operands: what becomes of a tile's sums.
#pragma once

#include "gpu/nvidia/gemm8_wgmma_ring.cuh"
#include "gpu/nvidia/gemm8_wgmma_slices.cuh"

namespace fb::gemm8 {

#if FB_HOPPER

// One of the threads that multiply. Lane 4g + t has outputs g and g + 8 of its warp's 16, and in
// each block of 8 rows it has rows 2t and 2t + 1 of the first, then those of the second.
template <Operand kOperand, int kRows>
struct Epilogue {
  using Memory = Shared<kOperand, kRows>;
  using Code = std::conditional_t<kOperand == kInt8, int8_t, E4m3>;
  using Sums = uint32_t[kRows / 2];

  FB_DEVICE Epilogue(const Arguments& a, Memory& shared)
      : a_(a),
        g_(a.g),
        shared_(shared),
        ring_{shared},
        group_(shuffle(threadIdx.x / kWarpgroupThreads, 0) - 1) {}

  static FB_DEVICE int thread() { return threadIdx.x % kWarpgroupThreads; }
  static FB_DEVICE int lane() { return threadIdx.x % kLanes; }
  FB_DEVICE int my_output() const {
    return group_ * kGroupOutputs + thread() / kLanes * 16 + lane() / 4;
  }
  FB_DEVICE void sync_group() const {
    __syncwarp();
    sync_threads(kFirstGroupBarrier + group_, kWarpgroupThreads);
  }

  // In both blocks of a pair, since each copies x for the other.
  FB_DEVICE void release(uint32_t empty) const {
    if (lane() <= int(a_.paired)) barrier_arrive_in_cluster(in_block(empty, lane()));
  }

  // Its thin operand is in the next stage, and `factor` holds the first slice of the other.
  FB_DEVICE void add_adapter(Sums& sums, AdapterSlice& factor, int output) {
    uint64_t thin = operand_descriptor(ring_.stage());
    barrier_wait(ring_.full(), ring_.parity);
    auto add_all = [&](auto type) {
      int first = 0;
#pragma unroll 1
      do {
        uint32_t pairs[4];
        factor.pack<decltype(type)>(g_.adapter, pairs);
        pin(pairs), pin(sums);
        wgmma_fence();
        multiply_slice<decltype(type)>(sums, pairs, thin);
        wgmma_commit();
        first += AdapterSlice::kRanks, thin = moved_by(thin, 32);
        if (first < g_.adapter.rank) factor.fetch(g_, output, first);
        wgmma_wait<0>();
        pin(sums);
      } while (first < g_.adapter.rank);
    };
    g_.p.dtype == FB_FLOAT16 ? add_all(Half()) : add_all(BFloat());
    release(ring_.empty());
    ring_.advance();
  }

  // A barrier follows in either way of storing, so the factors are free by the next tile.
  FB_DEVICE void scale_rows(Sums& sums, const float (&mine)[kRows / kWarpgroupThreads]) {
    float* factors = shared_.x_factors[group_];
#pragma unroll
    for (int i = 0; i < kRows / kWarpgroupThreads; i++)
      factors[i * kWarpgroupThreads + thread()] = mine[i];
    sync_group();
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      const float2 two = reinterpret_cast<const float2*>(factors)[i + lane() % 4];
#pragma unroll
      for (int j = 0; j < 4; j++)
        sums[i + j] = __float_as_uint(sum_as_float<Code>(sums[i + j]) * (j % 2 ? two.y : two.x));
    }
  }

  // Eight lanes fill a sector.
  FB_DEVICE void store_words(const Sums& sums, const Tile<kRows>& tile) {
    const int top = lane() % 4 * 2, output = tile.output + my_output();
    const int64_t pitch = g_.p.outputs;
    const int rows[] = {output < pitch ? tile.slot.count - top : 0,
                        output + 8 < pitch ? tile.slot.count - top : 0};
    uint32_t* out = static_cast<uint32_t*>(g_.p.y) + (tile.slot.first + top) * pitch + output;
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4, out += 8 * pitch) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (2 * i + j % 2 < rows[j / 2]) out[j % 2 * pitch + j / 2 * 8] = sums[i + j];
    }
    sync_group();
  }

  template <class T>
  FB_DEVICE void turn_round(const uint32_t* sums) const {
    const uint32_t first =
        shared_address(shared_.results[group_]) +
        swizzled(lane() / 16 * 8 + lane() % 8, thread() / kLanes * 2 + lane() / 8 % 2);
#pragma unroll
    for (int i = 0; i < Memory::kResultRows / 2; i += 8) {
      auto pair = [&](int at) {
        return pack_pair<T>(__uint_as_float(sums[i + at]), __uint_as_float(sums[i + at + 1]));
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       first + 2 * i * kStepBytes),
                   "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6))
                   : "memory");
    }
  }

  static FB_DEVICE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

  FB_DEVICE void store_halves(const Sums& sums, const Tile<kRows>& tile) {
    const Product& p = g_.p;
    const int left = tile.output + group_ * kGroupOutputs;
    const uint8_t* results = shared_.results[group_];
#pragma unroll
    for (int top = 0; top < kRows; top += Memory::kResultRows) {
      if (!thread()) await_stores();
      sync_group();
      if (p.dtype == FB_FLOAT16)
        turn_round<Half>(sums + top / 2);
      else
        turn_round<BFloat>(sums + top / 2);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      sync_group();
      const int rows = left < p.outputs ? min(tile.slot.count - top, Memory::kResultRows) : 0;
      // TMA stops at y's edges, but not at the end of an expert's rows.
      if (a_.maps_y && (!p.groups || rows % kBoxRows == 0)) {
        if (thread()) continue;
#pragma unroll 1
        for (int row = 0; row < rows; row += kBoxRows)
          asm volatile(
              "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(
                  &a_.y),
              "r"(2 * left), "r"(int(tile.slot.first) + top + row),
              "r"(shared_address(results + row * kStepBytes))
              : "memory");
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        continue;
      }
      const int access = thread() % kStepAccesses, col = left + access * kPiece;
#pragma unroll 1
      for (int row = thread() / kStepAccesses; row < rows && col < p.outputs;
           row += kWarpgroupThreads / kStepAccesses) {
        const uint16_t* from = reinterpret_cast<const uint16_t*>(results + swizzled(row, access));
        uint16_t* to =
            static_cast<uint16_t*>(p.y) + (tile.slot.first + top + row) * p.outputs + col;
        if (a_.maps_y)
          *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
        else
#pragma unroll 1
          for (int i = 0; i < kPiece && col + i < p.outputs; i++) to[i] = from[i];
      }
    }
    __syncwarp();
  }

  const Arguments& a_;
  const Gemm& g_;
  Memory& shared_;
  Ring<Memory> ring_;
  const int group_;
};

#endif

}  // namespace fb::gemm8
