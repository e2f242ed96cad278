// Both products on Hopper, for 4-bit weights in their stored layout and 16-bit x.
//
// It computes the transposed product: decoded weights are wgmma's register operand, so they never
// return to shared memory, and x is the shared one, brought by the copy engine. A block has 128
// outputs by 16 to 256 rows. A team of two warpgroups decodes the next 64 steps while the last are
// multiplied. One more warpgroup feeds them: one warp copies x, and three take turns copying codes
// and decoding scales. The blocks of a cluster split the sum and add their parts in order through
// each other's shared memory, so there is no workspace.
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/wgmma_stage.cuh"
#include "gpu/product.cuh"

namespace fb::wgmma_tiles {
namespace {

constexpr int kTeamWarps = kOutputs / 16;
constexpr int kLoaders = 3;
constexpr int kLineBytes = kUnit * 2;  // of x

// Narrow tiles wait on decoding rather than on wgmma, so two teams take alternate units of the sum.
template <int kRows>
constexpr int kTeams = kRows <= 64 ? 2 : 1;
template <int kRows>
constexpr int kConsumers = kTeams<kRows> * kTeamWarps * kLanes;
template <int kRows>
constexpr int kThreads = kConsumers<kRows> + kWarpgroupThreads;

template <int kRows>
struct Shared {
  // A multiple of the loaders, so that each stage always has the same one.
  static constexpr int kStages = kRows <= 64 ? 2 * kLoaders : kLoaders;
  static constexpr int kInputStages = kRows <= 32 ? 16 : kRows <= 128 ? 8 : 4;

  union {
    struct {
      uint8_t pairs[PairTable::kBytes];
      uint8_t codes[kStages][kCodeBytes];
      uint8_t inputs[kInputStages][kRows * kLineBytes];
      uint32_t scales[kStages][kScaleWords * kLanes];
    } rings;
    float sums[kTeams<kRows>][kRows][kOutputs + 4];  // padded against bank conflicts
  };
  float nested_tables[kLoaders][FB_TABLE_LEVELS];
  uint64_t weights_full[kStages], weights_empty[kStages];
  uint64_t inputs_full[kInputStages], inputs_empty[kInputStages];
};

struct Arguments {
  CUtensorMap codes;
  CUtensorMap inputs;
  Product p;
  Scales scales;
  Tiling tiling;
  fb_format format;
  int unit_shift;  // from a unit's index to its block's
  int row_units;
};

#if FB_HOPPER

// One block's work. Stages count from the start of the sum.
struct Work {
  Slot slot;
  int output;
  int first_stage;
  int stages;

  // The weight's row (within the expert) and column at which a stage's box starts.
  template <bool kTransposed>
  FB_DEVICE int2 corner(int stage) const {
    const int depth = (first_stage + stage) * kDepth;
    return kTransposed ? int2{depth, output} : int2{output, depth};
  }
};

template <int kRows>
FB_DEVICE void load_inputs(Shared<kRows>& shared, const Arguments& a, const Work& work) {
  constexpr int kRing = Shared<kRows>::kInputStages;
  for (int unit = 0; unit < work.stages * kUnits; unit++) {
    const int at = unit % kRing;
    const uint32_t full = shared_address(&shared.inputs_full[at]);
    barrier_wait(shared_address(&shared.inputs_empty[at]), unit / kRing % 2 ^ 1);
    barrier_expect(full, kRows * kLineBytes);
    copy_box(shared_address(shared.rings.inputs[at]), &a.inputs, int(work.slot.first),
             (work.first_stage * kUnits + unit) * kLineBytes, full);
  }
}

// Scales that do not exist are zero, which silences whatever codes the box holds there.
template <class T, int kRows, bool kTransposed, bool kNested>
FB_DEVICE void load_weights(Shared<kRows>& shared, const Arguments& a, const Work& work,
                            int loader) {
  using Layout = Decoder<T, kTransposed>;
  constexpr int kRing = Shared<kRows>::kStages;
  const int lane = threadIdx.x % kLanes, n = int(a.p.n), first_row = work.slot.expert * n;
  auto copy_codes = [&](int stage) {
    const int2 corner = work.corner<kTransposed>(stage);
    const uint32_t full = shared_address(&shared.weights_full[stage % kRing]);
    barrier_expect(full, kCodeBytes);
    copy_box(shared_address(shared.rings.codes[stage % kRing]), &a.codes, first_row + corner.x,
             corner.y / 2, full);
  };
  // Clamped, not skipped, so that all the loads are in flight together.
  StoredScale<kNested> stored[2 * kScaleWords];
  auto fetch_scales = [&](int stage) {
    const int2 corner = work.corner<kTransposed>(stage);
    const uint32_t unit = uint32_t(first_row) * a.row_units +
                          min(corner.y / kUnit + Layout::scale_unit(lane), a.row_units - 1);
#pragma unroll
    for (int i = 0; i < 2 * kScaleWords; i++) {
      const uint32_t row = min(corner.x + Layout::scale_row(lane, i / 2, i % 2), n - 1);
      stored[i].fetch(a.scales, (unit + row * a.row_units) >> a.unit_shift);
    }
  };

  if (!lane)
    for (int stage = loader; stage < min(kRing, work.stages); stage += kLoaders) copy_codes(stage);
  // Each loader has a copy of the nested table, and so need not wait for the others.
  float* nested_table = shared.nested_tables[loader];
  float offset = 0, levels[FB_TABLE_LEVELS / kLanes];
  if constexpr (kNested) {
    offset = *a.scales.nested_offset;
#pragma unroll
    for (int i = 0; i < FB_TABLE_LEVELS / kLanes; i++)
      levels[i] = a.scales.nested_table[i * kLanes + lane];
  }
  if (loader < work.stages) fetch_scales(loader);
  if constexpr (kNested) {
#pragma unroll
    for (int i = 0; i < FB_TABLE_LEVELS / kLanes; i++) nested_table[i * kLanes + lane] = levels[i];
    __syncwarp();
  }

#pragma unroll 1
  for (int stage = loader; stage < work.stages; stage += kLoaders) {
    const int at = stage % kRing;
    const int2 corner = work.corner<kTransposed>(stage);
    const int rows = corner.y / kUnit + Layout::scale_unit(lane) < a.row_units ? n - corner.x : 0;
    uint32_t words[kScaleWords];
#pragma unroll
    for (int word = 0; word < kScaleWords; word++) {
      float two[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float scale = stored[2 * word + half].decode(nested_table, offset);
        two[half] = Layout::scale_row(lane, word, half) < rows ? scale : 0;
      }
      words[word] = pack_pair<T>(two[0], two[1]);
    }
    if (stage >= kRing) {
      barrier_wait(shared_address(&shared.weights_empty[at]), stage / kRing % 2 ^ 1);
      if (!lane) copy_codes(stage);
    }
#pragma unroll
    for (int word = 0; word < kScaleWords; word++)
      shared.rings.scales[at][Layout::scale_place(lane, word)] = words[word];
    barrier_arrive(shared_address(&shared.weights_full[at]));
    if (stage + kLoaders < work.stages) fetch_scales(stage + kLoaders);
  }
}

template <class T, int kRows, bool kTransposed>
FB_DEVICE void consume(float (&sums)[kRows / 2], Shared<kRows>& shared, const Work& work) {
  constexpr int kRing = Shared<kRows>::kStages, kInputRing = Shared<kRows>::kInputStages;
  constexpr int kJump = kTeams<kRows>;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes % kTeamWarps;
  const int team = kJump == 1 ? 0 : shuffle(threadIdx.x / kLanes / kTeamWarps, 0);
  const PairTable table(shared.rings.pairs);
  const uint64_t first_input = operand_descriptor(shared_address(shared.rings.inputs));
  uint32_t w[2][4][4];       // one set is decoded while the other is being multiplied
  if (!work.stages) return;  // on a path of its own, or ptxas would serialize the loop below
  int at = 0, parity = 0;
  pin(sums);
  for (uint32_t stage = 0; stage < work.stages; stage++) {
    barrier_wait(shared_address(&shared.weights_full[at]), parity);
#pragma unroll
    for (int turn = 0; turn < kUnits / kJump; turn++) {
      const uint32_t unit = turn * kJump + team, step = stage * kUnits + unit,
                     input = step % kInputRing;
      Decoder<T, kTransposed>::decode(w[turn % 2], shared.rings.codes[at], shared.rings.scales[at],
                                      table, warp, lane, unit);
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
    __syncwarp();
    if (!lane) barrier_arrive(shared_address(&shared.weights_empty[at]));
    if (++at == kRing) at = 0, parity ^= 1;
  }
  wgmma_wait<0>();
  pin(sums);
}

// Transposes the sums through shared memory, where each block of the cluster finishes some rows.
template <class T, int kRows, bool kTransposed>
FB_DEVICE void finish(const float (&sums)[kRows / 2], Shared<kRows>& shared, const Product& p,
                      const Work& work, int split, int splits) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, col = work.output + lane * 4;
  [[maybe_unused]] float bias[4];  // CUDA 12.0 misses its use
#pragma unroll
  for (int i = 0; i < 4; i++)
    bias[i] = !kTransposed && col + i < p.outputs ? p.bias_at(col + i) : 0;
  sync_threads(1, kConsumers<kRows>);
#pragma unroll
  for (int i = 0; i < kRows / 2; i++)
    shared.sums[warp / kTeamWarps][i / 4 * 8 + lane % 4 * 2 + i % 2]
               [Decoder<T, kTransposed>::output(warp % kTeamWarps, lane / 4, i % 4 / 2)] = sums[i];
  if (splits > 1)
    sync_cluster();
  else
    sync_threads(1, kConsumers<kRows>);

  constexpr int kTogether = kRows <= 64 ? 2 : 4;  // rows whose loads are in flight at once
  const int stride = splits * (kConsumers<kRows> / kLanes);
  for (int first = warp * splits + split; first < work.slot.count; first += kTogether * stride) {
    float4 totals[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++) totals[i] = {bias[0], bias[1], bias[2], bias[3]};
#pragma unroll 2
    for (int part = 0; part < splits * kTeams<kRows>; part++) {
      const int from = part / kTeams<kRows>;
      float4 parts[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; i++) {
        const float* mine = &shared.sums[part % kTeams<kRows>][first + i * stride][lane * 4];
        parts[i] = first + i * stride >= work.slot.count ? float4{}
                   : from == split ? *reinterpret_cast<const float4*>(mine)
                                   : load_from_block(shared_address(mine), from);
      }
#pragma unroll
      for (int i = 0; i < kTogether; i++)
        totals[i] = {totals[i].x + parts[i].x, totals[i].y + parts[i].y, totals[i].z + parts[i].z,
                     totals[i].w + parts[i].w};
    }
#pragma unroll
    for (int i = 0; i < kTogether; i++) {
      const int row = first + i * stride;
      if (row >= work.slot.count || col >= p.outputs) break;
      T* y = static_cast<T*>(p.y) + (work.slot.first + row) * p.outputs + col;
      const uint32_t pairs[] = {pack_pair<T>(totals[i].x, totals[i].y),
                                pack_pair<T>(totals[i].z, totals[i].w)};
      if (p.outputs % 4 == 0) {
        *reinterpret_cast<uint2*>(y) = {pairs[0], pairs[1]};
        continue;
      }
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (col + j < p.outputs) y[j].bits = pairs[j / 2] >> j % 2 * 16;
    }
  }
  if (splits > 1) sync_cluster();  // a block may not leave while others read its memory
}

#endif

template <class T, int kRows, bool kTransposed>
__global__ __launch_bounds__(kThreads<kRows>,
                             1) void multiply(const __grid_constant__ Arguments a) {
#if FB_HOPPER
  constexpr int kConsumerWarps = kConsumers<kRows> / kLanes;
  // The widest tiles need more registers than an even share.
  constexpr bool kRebalance = kRows > 128;
  constexpr int kProducerRegisters = 88, kConsumerRegisters = 208;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  Shared<kRows>& shared = *reinterpret_cast<Shared<kRows>*>(memory);
  const int warp = shuffle(threadIdx.x / kLanes, 0), lane = threadIdx.x % kLanes;
  const Tiling::Place place = a.tiling.place();
  const int stages = (int(a.p.inputs) + kDepth - 1) / kDepth;
  Work work = {{}, int(place.tile) * kOutputs, int(a.tiling.share(stages, place.split))};
  work.stages = int(a.tiling.share(stages, place.split + 1)) - work.first_stage;

  if (warp < kConsumerWarps) {
    PairTable::fill<T>(shared.rings.pairs, a.format, kConsumers<kRows>);
  } else if (warp == kConsumerWarps) {
    if (lane < Shared<kRows>::kStages) {
      barrier_init(shared_address(&shared.weights_full[lane]), 1 + kLanes);
      barrier_init(shared_address(&shared.weights_empty[lane]), kConsumerWarps);
    }
    if (lane < Shared<kRows>::kInputStages) {
      barrier_init(shared_address(&shared.inputs_full[lane]), 1);
      barrier_init(shared_address(&shared.inputs_empty[lane]), kTeamWarps);
    }
    fence_barrier_init();
    if (!lane) prefetch_tensor_map(&a.inputs);
  } else if (const int stage = warp - kConsumerWarps - 1; !a.p.groups && stage < work.stages) {
    // Memory works on the first stages while the kernel ahead finishes.
    const int2 corner = work.corner<kTransposed>(stage);
    if (!lane) prefetch_box(&a.codes, corner.x, corner.y / 2);
    for (int row = corner.x + lane; row < min(corner.x + kBoxRows<kTransposed>, int(a.p.n));
         row += kLanes) {
      const uint32_t block = (uint32_t(row) * a.row_units + corner.y / kUnit) >> a.unit_shift;
      prefetch_l2(a.scales.nested_scales ? static_cast<const void*>(a.scales.codes() + block)
                                         : a.scales.plain() + block);
    }
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  work.slot = find_slot(a.p, place.slot, kRows);
  if (!work.slot.count) return;
  if (work.slot.expert < 0) work.stages = 0;

  if (warp >= kConsumerWarps) {
    if constexpr (kRebalance) release_registers<kProducerRegisters>();
    const int loader = warp - kConsumerWarps - 1;
    if (loader >= 0 && a.scales.nested_scales)
      load_weights<T, kRows, kTransposed, true>(shared, a, work, loader);
    else if (loader >= 0)
      load_weights<T, kRows, kTransposed, false>(shared, a, work, loader);
    else if (!lane)
      load_inputs(shared, a, work);
    __syncwarp();
    if (a.tiling.splits > 1) sync_cluster(), sync_cluster();
  } else {
    if constexpr (kRebalance) claim_registers<kConsumerRegisters>();
    float sums[kRows / 2] = {};
    consume<T, kRows, kTransposed>(sums, shared, work);
    finish<T, kRows, kTransposed>(sums, shared, a.p, work, place.split, a.tiling.splits);
  }
#endif
}

template <int kRows, bool kTransposed>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& weight = *plan->weight;
  Arguments a = {{},
                 {},
                 Product(plan, operands),
                 Scales(weight),
                 Tiling(plan, kOutputs, kRows, plan->tuning[kSplits]),
                 weight.format,
                 shift_of(weight.blocksize) - kUnitShift,
                 int(weight.cols / kUnit)};
  FB_TRY(make_tensor_map(&a.codes, reinterpret_cast<const void*>(weight.codes), weight.rows,
                         weight.cols / 2, kBoxRows<kTransposed>, kBoxBytes<kTransposed>));
  FB_TRY(make_tensor_map(&a.inputs, a.p.x, a.p.m, a.p.inputs * 2, kRows, kLineBytes));
  return with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch_overlapped<multiply<decltype(element), kRows, kTransposed>>(
        context, a.tiling.blocks(), kThreads<kRows>, sizeof(Shared<kRows>), a.tiling.splits, a);
  });
}

template <int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return (plan->product == FB_MATMUL ? start<kRows, true> : start<kRows, false>)(context, plan,
                                                                                 operands);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  switch (plan->tuning[kTileRows]) {
    case 16:
      return start<16>(context, plan, operands);
    case 32:
      return start<32>(context, plan, operands);
    case 64:
      return start<64>(context, plan, operands);
    case 128:
      return start<128>(context, plan, operands);
    case 192:
      return start<192>(context, plan, operands);
    default:
      return start<256>(context, plan, operands);
  }
}

// A cluster lives in one group of processors, and the groups' sizes differ from chip to chip.
int resident_blocks(int32_t target, int splits) {
  if (splits == 1) return device_of(target).processors;
  static std::atomic<int> known[kMaxDevices][kMostSplits + 1];
  if (const int blocks = known[target][splits].load()) return blocks;
  constexpr auto kKernel = multiply<BFloat, 64, false>;  // every width takes a whole processor
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {unsigned(splits), 1, 1};
  const cudaLaunchConfig_t config = {unsigned(splits), kThreads<64>, sizeof(Shared<64>),
                                     nullptr,          &cluster,     1};
  int clusters = 0;
  if (allow_shared<kKernel>(target, sizeof(Shared<64>)) != FB_OK ||
      check(cudaOccupancyMaxActiveClusters(&clusters, kKernel, &config), "sizing clusters") !=
          FB_OK)
    return 0;
  return known[target][splits] = clusters * splits;
}

}  // namespace fb::wgmma_tiles
