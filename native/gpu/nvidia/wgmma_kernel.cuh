// GEMM: both products on Hopper, for weights in their stored layout and 16-bit x.
//
// It computes the transposed product: decoded weights are wgmma's register operand, so they never
// return to shared memory, and x is the shared one, brought by TMA. A block's tile has N = 128 to
// 256 by M = 16 to 256. A team of two or three warpgroups decodes its next turn while the last is
// multiplied. One more warpgroup feeds them: one warp copies x, and three take turns copying codes
// and decoding kFlat4's scales. The blocks of a cluster do split-K, and add their partial sums in
// order through distributed shared memory. Clusters of four or more leave some SMs out, so split-K
// may go through workspace as well.
#pragma once

#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/wgmma_adapter.cuh"
#include "gpu/nvidia/wgmma_epilogue.cuh"
#include "gpu/nvidia/wgmma_factors.cuh"
#include "gpu/nvidia/wgmma_flat.cuh"
#include "gpu/nvidia/wgmma_loaders.cuh"
#include "gpu/nvidia/wgmma_planes.cuh"

namespace fb::wgmma_tiles {
namespace {

#if FB_HOPPER

template <class T, Geometry kGeometry, int kRows, Box kBox>
using Decoder = std::conditional_t<
    kGeometry == kFlat4, FlatDecoder<T, kRows, kBox>,
    std::conditional_t<is_transposed(kBox), ColumnDecoder<T, kGeometry, kRows, kBox>,
                       RowDecoder<T, kGeometry, kRows, kBox>>>;

template <Geometry kGeometry>
FB_DEVICE bool has_planes(const Arguments& a) {
  return kGeometry == kBlock8 && a.planes.bits;
}

template <class T, Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void consume(float (&sums)[sheets(kBox)][kRows / 2],
                       Shared<kGeometry, kRows, kBox>& shared, const Arguments& a,
                       const Work& work) {
  using Memory = Shared<kGeometry, kRows, kBox>;
  constexpr int kStages = Memory::kStages, kInputRing = Memory::kInputStages;
  constexpr int kJump = Memory::kTeams;
  // A unit along K takes a turn for each sheet, and a turn has a part of it for all the sheets.
  constexpr int kParts = sheets(kBox), kSteps = 4 / kParts;
  constexpr int kMine = kTurns / kJump;
  // Reading a turn's codes during the one before spares it a wait, but holds registers. These are
  // the tiles that it was measured to speed up.
  constexpr bool kAhead =
      kGeometry == kBlock8 ? kJump == 1 : kBox == kTall || (kBox == kWide && kRows != 64);
  const int team = kJump == 1 ? 0 : shuffle(threadIdx.x / kLanes / kTeamWarps<kBox>, 0);
  const uint64_t first_input = operand_descriptor(shared_address(shared.rings.inputs));
  uint32_t w[2][4][4];       // one set is decoded while the other is being multiplied
  if (!work.stages) return;  // on a path of its own, or ptxas would serialize the loop below
  Decoder<T, kGeometry, kRows, kBox> decoder(shared, a, work, team);
  TurnCodes<kGeometry, kBox> codes(team);
  if (kGeometry != kFlat4) codes.pin_addresses();
  // Of the stage's four turns, the one that is the first team's n-th.
  auto place_of = [](int n) { return n / kParts * kJump * kParts + n % kParts; };
  const InputRelease free_input(shared, a);
  int at = 0, parity = 0;
  pin(sums);
  for (uint32_t stage = 0; stage < work.stages; stage++) {
    decoder.publish(stage);
    barrier_wait(shared_address(&shared.weights_full[at]), parity);
#pragma unroll
    for (int turn = 0; turn < kMine; turn++) {
      const int part = turn % kParts;
      const uint32_t step = stage * stage_units(kBox) + place_of(turn) / kParts + team,
                     input = step % kInputRing;
      // A branch holds up the loads of codes, so K may only end in the middle of a stage.
      if (turn == kMine / 2 && !part && step >= work.units) goto drain;
      if (!turn || !kAhead) codes.read(shared.rings.codes[at], place_of(turn));
      decoder.decode(w[turn % 2], codes, {stage, at, uint32_t(place_of(turn) + team * kParts)});
      if (!part) barrier_wait(shared_address(&shared.inputs_full[input]), step / kInputRing % 2);
      if (kAhead && turn + 1 < kMine) codes.read(shared.rings.codes[at], place_of(turn + 1));
      const uint64_t x = moved_by(first_input, input * kRows * kLineBytes);
      pin(w[turn % 2]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int sheet = i % kParts, k = i / kParts;
        wgmma<T>(sums[sheet], w[turn % 2][sheet * kSteps + k],
                 moved_by(x, (part * kSteps + k) * 32));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (!part && (stage || turn)) free_input(step - kJump);
    }
    if (stage + kStages < work.stages)
      arrive_threads(kFirstStageBarrier + at,
                     Memory::kConsumers + (has_planes<kGeometry>(a) ? kPlaneThreads : kLanes));
    if (++at == kStages) at = 0, parity ^= 1;
  }
drain:
  wgmma_wait<0>();
  pin(sums);
}

// For each thread, or 0 for an even share. Large tiles need more, and so do two teams that fetch
// scales.
struct Registers {
  int producer, consumer;
};

FB_DEVICE constexpr Registers registers(Geometry geometry, int rows, Box box) {
  const bool is_flat = geometry == kFlat4;
  if (box == kLong) return is_flat ? Registers{104, 136} : Registers{40, 152};
  if (rows * sheets(box) > 128) return is_flat ? Registers{88, 208} : Registers{40, 232};
  return !is_flat && teams(rows, box) == 2 ? Registers{32, 112} : Registers{};
}

#endif

template <class T, Geometry kGeometry, int kRows, Box kBox>
__global__ __launch_bounds__(Shared<kGeometry, kRows, kBox>::kThreads,
                             1) void multiply(const __grid_constant__ Arguments a) {
#if FB_HOPPER
  using Memory = Shared<kGeometry, kRows, kBox>;
  constexpr int kConsumerWarps = Memory::kConsumers / kLanes;
  constexpr Registers kRegisters = registers(kGeometry, kRows, kBox);
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  const int warp = shuffle(threadIdx.x / kLanes, 0), lane = threadIdx.x % kLanes;
  const uint32_t paired = may_pair(kRows) ? a.paired : 0;
  const Tiling::Place place = a.tiling.place(blockIdx.x >> paired);
  const int tile = a.first_tile + (place.tile << paired) + (blockIdx.x & paired);
  auto first_unit = [&](uint32_t split) { return int(a.tiling.share(a.grains, split) * a.grain); };
  Work work = {{}, tile * box_outputs(kBox), first_unit(place.split)};
  work.units = first_unit(place.split + 1) - work.first_unit;
  work.stages = (work.units + stage_units(kBox) - 1) / stage_units(kBox);
  // Most of a grouped launch's blocks may be spare, so they leave before any setting up.
  if (a.p.groups) wait_for_previous_kernel();  // for the offsets
  work.slot = find_slot(a.p, place.slot, kRows);
  if (!work.slot.count) return;
  if (work.slot.expert < 0) work.stages = work.units = 0;

  if (warp < kConsumerWarps) {
    // Lanes would take turns at this, so it is spread over the warps.
    if (!lane) {
      if (warp < Memory::kStages)
        barrier_init(shared_address(&shared.weights_full[warp]), kGeometry == kFlat4 ? 1 + kLanes
                                                                 : has_planes<kGeometry>(a)
                                                                     ? kPlaneThreads
                                                                     : 1);
      if (warp < Memory::kInputStages) {
        barrier_init(shared_address(&shared.inputs_full[warp]), 1);
        barrier_init(shared_address(&shared.inputs_empty[warp]), kTeamWarps<kBox> << paired);
      }
      fence_barrier_init();
    }
    if (kGeometry != kBlock8) PairTable::fill<T>(shared.rings.pairs, a.levels, Memory::kConsumers);
  } else if (warp == kConsumerWarps) {
    if (!lane) prefetch_tensor_map(&a.inputs);
    if (kGeometry == kFlat4 && a.scales.nested_scales) prefetch_nesting(a.scales, lane);
  } else if (warp == kConsumerWarps + 1 && !a.p.groups) {
    // Memory works on the first stage while the kernel ahead finishes.
    const int2 corner = work.corner<kBox>(0);
    if (!lane && !has_planes<kGeometry>(a))
      prefetch_box(&a.codes, corner.x, corner.y / (kUnit / kUnitBytes<kGeometry>));
#pragma unroll
    for (int i = 0; i < kBoxRows<kBox>; i += kLanes) {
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
  if (paired) meet_cluster();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp >= kConsumerWarps) {
    if constexpr (kRegisters.producer) release_registers<kRegisters.producer>();
    const int loader = warp - kConsumerWarps - 1;
    if (loader < 0) {
      if (!lane) load_inputs(shared, a, work);
    } else if (has_planes<kGeometry>(a)) {
      if constexpr (kGeometry == kBlock8) load_planes(shared, a, work);
    } else if constexpr (kGeometry != kFlat4) {
      load_codes(shared, a, work, loader);
    } else if (a.whole_runs) {
      if (a.scales.nested_scales)
        load_weights<T, kRows, kBox, true, kBoxUnits<kBox>>(shared, a, work, loader);
      else
        load_weights<T, kRows, kBox, false, kBoxUnits<kBox>>(shared, a, work, loader);
    } else if (a.scales.nested_scales) {
      load_weights<T, kRows, kBox, true, 1>(shared, a, work, loader);
    } else {
      load_weights<T, kRows, kBox, false, 1>(shared, a, work, loader);
    }
    __syncwarp();
    if (a.cluster > 1) meet_cluster(), meet_cluster();
  } else {
    if constexpr (kRegisters.consumer) claim_registers<kRegisters.consumer>();
    float sums[sheets(kBox)][kRows / 2] = {};
    if constexpr (may_adapt(kGeometry, kRows))
      if (!place.split) add_adapter<T, kRows, kBox>(sums, a.adapter, work);
    consume<T, kGeometry, kRows, kBox>(sums, shared, a, work);
    epilogue<T, kGeometry, kRows, kBox>(sums, shared, a, work, place.split);
  }
  if (paired) meet_cluster();  // a block may not leave while the other arrives at its barriers
#endif
}

template <Geometry kGeometry, int kRows, Box kBox>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                const fb_thin_product& adapter) {
  using Memory = Shared<kGeometry, kRows, kBox>;
  const fb_weight& weight = *plan->weight;
  const uint32_t units = grain(fb_plan_inputs(plan), kRows, kBox);
  Arguments a = {{},
                 {},
                 Product(plan, operands),
                 Scales(weight),
                 Tiling(plan, box_outputs(kBox), kRows, 1),
                 0,
                 1,
                 0,
                 units,
                 uint32_t(fb_ceil_div(fb_plan_inputs(plan), units * kUnit)),
                 kernel_levels(plan),
                 shift_of(weight.blocksize) - kUnitShift,
                 int(weight.cols / kUnit),
                 weight.blocksize == kUnit && weight.cols / kUnit % kBoxUnits<kBox> == 0 &&
                     weight.parts[FB_SCALES] % 16 == 0,
                 block_format(plan),
                 block_parts(plan),
                 weight.format.codes == FB_PLANES ? planes_of(weight) : Planes{},
                 adapter};
  if (!a.planes.bits)
    FB_TRY(make_tensor_map(&a.codes, reinterpret_cast<const void*>(weight.parts[FB_CODES]),
                           weight.rows, weight.cols / kUnit * kUnitBytes<kGeometry>, kBoxRows<kBox>,
                           kCopyBytes<kGeometry, kBox>));
  FB_TRY(make_tensor_map(&a.inputs, a.p.x, a.p.m, a.p.inputs * 2, kRows, kLineBytes));
  auto launch_tiles = [&](int first, int end, int cluster) {
    a.paired = cluster == 1 && plan->tuning[kPaired];
    a.first_tile = first, a.tiling.tiles = (end - first) >> a.paired;
    a.cluster = cluster, a.tiling.splits = cluster * plan->tuning[kSplits];
    return with_16bit_dtype(plan->dtype, [&](auto element) {
      return launch_overlapped<multiply<decltype(element), kGeometry, kRows, kBox>>(
          context, a.tiling.blocks() << a.paired, Memory::kThreads, sizeof(Memory),
          cluster << a.paired, a);
    });
  };
  const int tiles = a.tiling.tiles, unsplit = plan->tuning[kUnsplitTiles];
  if (unsplit) FB_TRY(launch_tiles(0, unsplit, 1));
  FB_TRY(launch_tiles(unsplit, tiles, plan->tuning[kCluster]));
  return add_partials(context, plan, operands);
}

using Starter = fb_status(const fb_context*, const fb_plan*, const fb_operands*,
                          const fb_thin_product&);

template <Geometry kGeometry, Box kBox, int kRows, int... kOthers>
Starter* instance_for(int rows) {
  if constexpr (has_tile(kGeometry, kRows, kBox))
    if (rows == kRows) return start<kGeometry, kRows, kBox>;
  if constexpr (sizeof...(kOthers) > 0) return instance_for<kGeometry, kBox, kOthers...>(rows);
  return nullptr;
}

template <Geometry kGeometry, Box kBox>
constexpr auto kInstanceFor = instance_for<kGeometry, kBox, 16, 32, 64, 104, 128, 192, 208, 256>;

template <Geometry kGeometry>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                const fb_thin_product& adapter = {}) {
  const bool is_narrow = plan->tuning[kTileOutputs] == kSheet;
  const auto find =
      plan->product == FB_MATMUL
          ? (is_narrow ? kInstanceFor<kGeometry, kTall> : kInstanceFor<kGeometry, kWide>)
          : (is_narrow ? kInstanceFor<kGeometry, kLinear> : kInstanceFor<kGeometry, kLong>);
  return find(plan->tuning[kTileRows])(context, plan, operands, adapter);
}

}  // namespace
}  // namespace fb::wgmma_tiles
