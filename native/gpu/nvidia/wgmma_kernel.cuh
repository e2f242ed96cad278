// Both products on Hopper, for weights in their stored layout and 16-bit x.
//
// It computes the transposed product: decoded weights are wgmma's register operand, so they never
// return to shared memory, and x is the shared one, brought by the copy engine. A block has 128
// outputs by 16 to 256 rows. A team of two warpgroups decodes the next 64 steps while the last are
// multiplied. One more warpgroup feeds them: one warp copies x, and three take turns copying codes
// and decoding kFlat4's scales. The blocks of a cluster split the sum and add their parts in order
// through each other's shared memory, so there is no workspace.
#pragma once

#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/wgmma_factors.cuh"
#include "gpu/nvidia/wgmma_finish.cuh"
#include "gpu/nvidia/wgmma_loaders.cuh"

namespace fb::wgmma_tiles {
namespace {

#if FB_HOPPER

template <class T, Geometry kGeometry, int kRows, bool kTransposed>
FB_DEVICE void consume(float (&sums)[kRows / 2], Shared<kGeometry, kRows, kTransposed>& shared,
                       const Arguments& a, const Work& work) {
  constexpr int kStages = Shared<kGeometry, kRows, kTransposed>::kStages;
  constexpr int kInputRing = Shared<kGeometry, kRows, kTransposed>::kInputStages;
  constexpr int kJump = kTeams<kRows>;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes % kTeamWarps;
  const int team = kJump == 1 ? 0 : shuffle(threadIdx.x / kLanes / kTeamWarps, 0);
  const PairTable table(shared.rings.pairs);
  const uint64_t first_input = operand_descriptor(shared_address(shared.rings.inputs));
  uint32_t w[2][4][4];       // one set is decoded while the other is being multiplied
  if (!work.stages) return;  // on a path of its own, or ptxas would serialize the loop below
  BlockDecoder<T, kGeometry, kRows, kTransposed> blocks(shared, a, work, team);
  if constexpr (kGeometry != kFlat4) blocks.start();
  int at = 0, parity = 0;
  pin(sums);
  for (uint32_t stage = 0; stage < work.stages; stage++) {
    if constexpr (kGeometry != kFlat4) blocks.publish(stage);
    barrier_wait(shared_address(&shared.weights_full[at]), parity);
#pragma unroll
    for (int turn = 0; turn < kUnits / kJump; turn++) {
      const uint32_t unit = turn * kJump + team, step = stage * kUnits + unit,
                     input = step % kInputRing;
      if (turn && step >= work.units) goto drain;
      if constexpr (kGeometry == kFlat4)
        Decoder<T, kTransposed>::decode(w[turn % 2], shared.rings.codes[at],
                                        shared.rings.scales.words[at], table, warp, lane, unit);
      else
        blocks.decode(w[turn % 2], shared.rings.codes[at], stage, turn);
      barrier_wait(shared_address(&shared.inputs_full[input]), step / kInputRing % 2);
      pin(w[turn % 2]);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; k++)  // descriptors count 16 bytes
        wgmma<T>(sums, w[turn % 2][k], first_input + (input * kRows * kLineBytes + k * 32) / 16);
      wgmma_commit();
      wgmma_wait<1>();
      if (!lane && (stage || turn))
        barrier_arrive(shared_address(&shared.inputs_empty[(step - kJump) % kInputRing]));
    }
    if (stage + kStages < work.stages)
      arrive_threads(kFirstStageBarrier + at, kConsumers<kRows> + kLanes);
    if (++at == kStages) at = 0, parity ^= 1;
  }
drain:
  wgmma_wait<0>();
  pin(sums);
}

#endif

template <class T, Geometry kGeometry, int kRows, bool kTransposed>
__global__ __launch_bounds__(kThreads<kRows>,
                             1) void multiply(const __grid_constant__ Arguments a) {
#if FB_HOPPER
  constexpr int kConsumerWarps = kConsumers<kRows> / kLanes;
  // The widest tiles need more registers than an even share.
  constexpr bool kRebalance = kRows > 128;
  constexpr int kProducerRegisters = 88, kConsumerRegisters = 208;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  Shared<kGeometry, kRows, kTransposed>& shared =
      *reinterpret_cast<Shared<kGeometry, kRows, kTransposed>*>(memory);
  const int warp = shuffle(threadIdx.x / kLanes, 0), lane = threadIdx.x % kLanes;
  const Tiling::Place place = a.tiling.place();
  const int stages = (int(a.p.inputs) + kDepth - 1) / kDepth;
  Work work = {
      {}, (a.first_tile + int(place.tile)) * kOutputs, int(a.tiling.share(stages, place.split))};
  work.stages = int(a.tiling.share(stages, place.split + 1)) - work.first_stage;
  const int units = max((int(a.p.inputs) + kUnit - 1) / kUnit - work.first_stage * kUnits, 0);
  work.units = min(work.stages * kUnits, (units + kTeams<kRows> - 1) & -kTeams<kRows>);

  if (warp < kConsumerWarps) {
    // Lanes would take turns at this, so it is spread over the warps.
    if (!lane) {
      if (warp < Shared<kGeometry, kRows, kTransposed>::kStages)
        barrier_init(shared_address(&shared.weights_full[warp]),
                     kGeometry == kFlat4 ? 1 + kLanes : 1);
      if (warp < Shared<kGeometry, kRows, kTransposed>::kInputStages) {
        barrier_init(shared_address(&shared.inputs_full[warp]), 1);
        barrier_init(shared_address(&shared.inputs_empty[warp]), kTeamWarps);
      }
      fence_barrier_init();
    }
    if (kGeometry != kBlock8) PairTable::fill<T>(shared.rings.pairs, a.levels, kConsumers<kRows>);
  } else if (warp == kConsumerWarps) {
    if (!lane) prefetch_tensor_map(&a.inputs);
    if (kGeometry == kFlat4 && a.scales.nested_scales) prefetch_nesting(a.scales, lane);
  } else if (warp == kConsumerWarps + 1 && !a.p.groups) {
    // Memory works on the first stage while the kernel ahead finishes.
    const int2 corner = work.corner<kTransposed>(0);
    if (!lane) prefetch_box(&a.codes, corner.x, corner.y / (kUnit / kUnitBytes<kGeometry>));
#pragma unroll
    for (int i = 0; i < kBoxRows<kTransposed>; i += kLanes) {
      const uint32_t row = min(corner.x + i + lane, int(a.p.n) - 1);
      if constexpr (kGeometry != kFlat4) {
        prefetch_factors(a.format, a.parts, {a.format, a.parts, 0, int(row), corner.y / kUnit});
      } else {
        const uint32_t block = (row * a.row_units + corner.y / kUnit) >> a.unit_shift;
        prefetch_l2(a.scales.nested_scales ? static_cast<const void*>(a.scales.codes() + block)
                                           : a.scales.plain() + block);
      }
    }
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  work.slot = find_slot(a.p, place.slot, kRows);
  if (!work.slot.count) return;
  if (work.slot.expert < 0) work.stages = work.units = 0;

  if (warp >= kConsumerWarps) {
    if constexpr (kRebalance) release_registers<kProducerRegisters>();
    const int loader = warp - kConsumerWarps - 1;
    [[maybe_unused]] constexpr int kRun = kBoxUnits<kTransposed>;
    if (loader < 0) {
      if (!lane) load_inputs(shared, a, work);
    } else if constexpr (kGeometry != kFlat4) {
      load_codes(shared, a, work, loader);
    } else if (a.whole_runs) {
      if (a.scales.nested_scales)
        load_weights<T, kRows, kTransposed, true, kRun>(shared, a, work, loader);
      else
        load_weights<T, kRows, kTransposed, false, kRun>(shared, a, work, loader);
    } else if (a.scales.nested_scales) {
      load_weights<T, kRows, kTransposed, true, 1>(shared, a, work, loader);
    } else {
      load_weights<T, kRows, kTransposed, false, 1>(shared, a, work, loader);
    }
    __syncwarp();
    if (a.tiling.splits > 1) meet_cluster(), meet_cluster();
  } else {
    if constexpr (kRebalance) claim_registers<kConsumerRegisters>();
    float sums[kRows / 2] = {};
    consume<T, kGeometry, kRows, kTransposed>(sums, shared, a, work);
    finish<T, kGeometry, kRows, kTransposed>(sums, shared, a.p, work, place.split, a.tiling.splits);
  }
#endif
}

template <Geometry kGeometry, int kRows, bool kTransposed>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  Arguments a = {{},
                 {},
                 Product(plan, operands),
                 Scales(weight),
                 Tiling(plan, kOutputs, kRows, 1),
                 0,
                 kernel_levels(plan),
                 shift_of(weight.blocksize) - kUnitShift,
                 int(weight.cols / kUnit),
                 weight.blocksize == kUnit && weight.cols / kUnit % kBoxUnits<kTransposed> == 0 &&
                     weight.parts[FB_SCALES] % 16 == 0,
                 block_format(plan),
                 block_parts(plan)};
  FB_TRY(make_tensor_map(&a.codes, reinterpret_cast<const void*>(weight.parts[FB_CODES]),
                         weight.rows, weight.cols / kUnit * kUnitBytes<kGeometry>,
                         kBoxRows<kTransposed>, kBoxBytes<kGeometry, kTransposed>));
  FB_TRY(make_tensor_map(&a.inputs, a.p.x, a.p.m, a.p.inputs * 2, kRows, kLineBytes));
  auto launch_tiles = [&](int first, int end, int splits) {
    a.first_tile = first, a.tiling.tiles = end - first, a.tiling.splits = splits;
    return with_16bit_dtype(plan->dtype, [&](auto element) {
      return launch_overlapped<multiply<decltype(element), kGeometry, kRows, kTransposed>>(
          context, a.tiling.blocks(), kThreads<kRows>,
          sizeof(Shared<kGeometry, kRows, kTransposed>), splits, a);
    });
  };
  const int tiles = a.tiling.tiles, unsplit = plan->tuning[kUnsplitTiles];
  if (unsplit) FB_TRY(launch_tiles(0, unsplit, 1));
  return launch_tiles(unsplit, tiles, plan->tuning[kSplits]);
}

template <Geometry kGeometry, bool kTransposed, int kRows, int... kOthers>
Launcher* instance_for(int rows) {
  if constexpr (has_tile(kGeometry, kRows, kTransposed))
    if (rows == kRows) return start<kGeometry, kRows, kTransposed>;
  if constexpr (sizeof...(kOthers) > 0)
    return instance_for<kGeometry, kTransposed, kOthers...>(rows);
  return nullptr;
}

template <Geometry kGeometry, bool kTransposed>
constexpr auto kInstanceFor =
    instance_for<kGeometry, kTransposed, 16, 32, 64, 104, 128, 192, 208, 256>;

template <Geometry kGeometry>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const auto find =
      plan->product == FB_MATMUL ? kInstanceFor<kGeometry, true> : kInstanceFor<kGeometry, false>;
  return find(plan->tuning[kTileRows])(context, plan, operands);
}

}  // namespace
}  // namespace fb::wgmma_tiles
