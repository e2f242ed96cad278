// The GEMM of gemm8.cuh on Hopper.
//
// It computes the transposed product, so that a weight of nibbles can be decoded straight into
// wgmma's register operand. One block stays on each SM and takes tiles of 128 outputs by 128 or 256
// rows in turn. Its first warpgroup keeps a ring of stages full through TMA, running on into the
// next tile, while the other two multiply 64 outputs each. Results are turned round in shared
// memory, and TMA takes them to y during the next tile.
#include "gpu/kernels.cuh"
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/gemm8_wgmma_epilogue.cuh"
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;

#if FB_HOPPER

// A thread that multiplies, with the loop over K for each kind of weight.
template <Operand kOperand, int kRows>
class Consumer : Epilogue<kOperand, kRows> {
  using Base = Epilogue<kOperand, kRows>;
  using Base::a_, Base::g_, Base::shared_, Base::ring_, Base::group_;
  using Base::thread, Base::lane, Base::my_output, Base::sync_group, Base::release;
  using typename Base::Memory, typename Base::Code, typename Base::Sums;

 public:
  FB_DEVICE Consumer(const Arguments& a, Memory& shared) : Base(a, shared) {}

  FB_DEVICE void run() {
    const int outlier_steps = kOperand == kInt8 ? g_.outlier_steps(g_.outlier_count()) : 0;
    Tile<kRows> next(a_);
    fetch_first_cells(next);
    while (next.exists()) {
      const Tile<kRows> tile = next;
      const int steps = tile.template steps<kOperand>(g_), output = tile.output + my_output();
      float x_factors[kRows / kWarpgroupThreads] = {};
      uint32_t scales[2] = {}, biases[2] = {};
      Sums sums = {};
      // They are not touched until the sums are done.
      auto fetch_terms = [&] {
        if (!g_.x_factors) return;
#pragma unroll
        for (int i = 0; i < kRows / kWarpgroupThreads; i++)
          x_factors[i] = g_.x_factor(tile.slot, i * kWarpgroupThreads + thread());
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const int mine = min(output + 8 * half, int(g_.p.outputs) - 1);
          if constexpr (kOperand == kNibbles)
            scales[half] = __float_as_uint(row_scales_[half]);
          else if constexpr (kOperand != kFp8InSpans)
            scales[half] = load_bits(g_.w.scales, g_.w.dtype, g_.factors_of(tile.slot, mine));
          if (g_.p.bias) biases[half] = load_bits(g_.p.bias, g_.p.bias_dtype, mine);
        }
      };
      if (steps) {
        if constexpr (kOperand == kNibbles)
          multiply_nibbles(sums, steps, fetch_terms);
        else if constexpr (kOperand == kFp8InSpans)
          fetch_terms(), multiply_spans(sums, tile, steps);
        else
          multiply_steps<Code>(sums, steps, fetch_terms);
      }
      next.advance(a_);
      fetch_first_cells(next);
      AdapterSlice factor;
      if (g_.adapter.rank) factor.fetch(g_, output, 0);
      if (kOperand != kFp8InSpans && g_.x_factors) Base::scale_rows(sums, x_factors);
      if constexpr (kOperand == kInt8) {
        if (outlier_steps && g_.p.dtype == FB_FLOAT16)
          multiply_steps<Half>(sums, outlier_steps, [] {});
        else if (outlier_steps)
          multiply_steps<BFloat>(sums, outlier_steps, [] {});
      }
      if (kOperand != kInt8 || g_.x_factors) {
        auto terms_of = [&](int half) {
          const float scale = as_float(g_.w.dtype, scales[half]) * g_.w.gain;
          return float2{kOperand == kFp8InSpans ? 1 : scale,
                        as_float(g_.p.bias_dtype, biases[half])};
        };
        const float2 terms[] = {terms_of(0), terms_of(1)};
#pragma unroll
        for (int i = 0; i < kRows / 2; i++)
          sums[i] = __float_as_uint(
              fmaf(__uint_as_float(sums[i]), terms[i % 4 / 2].x, terms[i % 4 / 2].y));
      }
      if (g_.adapter.rank) Base::add_adapter(sums, factor, output);
      if (kOperand != kNibbles && g_.p.dtype == FB_FLOAT32)
        Base::store_words(sums, tile);
      else
        Base::store_halves(sums, tile);
    }
    if (!thread()) Base::await_stores();
  }

 private:
  template <class T, int kAdds = 1>
  FB_DEVICE void start_step(Sums& sums) {
    const uint64_t x = operand_descriptor(ring_.stage());
    const uint64_t w = moved_by(x, Memory::kInputBytes + group_ * kGroupOutputs * kStepBytes);
    barrier_wait(ring_.full(), ring_.parity);
    wgmma_fence();
    multiply_slice<T, kAdds>(sums, w, x);
#pragma unroll
    for (int slice = 1; slice < kSlices; slice++)
      multiply_slice<T>(sums, moved_by(w, 32 * slice), moved_by(x, 32 * slice));
    wgmma_commit();
  }

  // Adds the next `steps` stages, at least one, to the sums. `meanwhile` runs under the first.
  template <class T, class Work>
  FB_DEVICE void multiply_steps(Sums& sums, int steps, Work meanwhile) {
    uint32_t previous = 0;
    int step = 0;
    pin(sums);
#pragma unroll 1
    do {
      start_step<T>(sums);
      if (!step) meanwhile();
      wgmma_wait<1>();
      if (step) release(previous);
      previous = ring_.empty();
      ring_.advance();
    } while (++step < steps);
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  // One warpgroup scales its step's sums while the other multiplies.
  FB_DEVICE void multiply_spans(Sums& totals, const Tile<kRows>& tile, int steps) {
    const int output = tile.output + my_output();
    const fb_dtype dtype = g_.w.dtype;
    const char* scales = static_cast<const char*>(g_.w.scales);
    const char* firsts[] = {scales + g_.factors_of(tile.slot, output) * fb_dtype_bytes(dtype),
                            scales + g_.factors_of(tile.slot, output + 8) * fb_dtype_bytes(dtype)};
    // Nothing touches these until the step after their loads.
    float x_factor;
    uint32_t w_bits[2];
    auto fetch = [&](int span) {
      x_factor = g_.x_factor(tile.slot, thread(), span);
#pragma unroll
      for (int half = 0; half < 2; half++) w_bits[half] = load_bits(firsts[half], dtype, span);
    };
    auto w_factor = [&](uint32_t bits) { return g_.w.gain * as_float(dtype, bits); };
    Sums sums = {};
    fetch(0);
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring_.advance()) {
      float* x_factors = shared_.x_factors[group_] + step % 2 * kBoxRows;
      pin(sums);
      start_step<E4m3, 0>(sums);
      x_factors[thread()] = x_factor;
      const float w_factors[] = {w_factor(w_bits[0]), w_factor(w_bits[1])};
      fetch(min(step + 1, steps - 1) >> g_.span_shift);
      sync_group();
      wgmma_wait<0>();
      pin(sums);
      release(ring_.empty());
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 4) {
        const float2 two = reinterpret_cast<const float2*>(x_factors)[i + lane() % 4];
#pragma unroll
        for (int j = 0; j < 4; j++)
          totals[i + j] =
              __float_as_uint(fmaf(__uint_as_float(sums[i + j]) * (j % 2 ? two.y : two.x),
                                   w_factors[j / 2], __uint_as_float(totals[i + j])));
      }
    }
    sync_group();
  }

  // Before the epilogue of the tile ahead, which hides the wait for them.
  FB_DEVICE void fetch_first_cells(const Tile<kRows>& tile) {
    if constexpr (kOperand == kNibbles) {
      if (!tile.exists()) return;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int64_t row = g_.factors_of(tile.slot, tile.output + my_output() + 8 * half);
        first_cells_[half] = g_.cells.at(0, int(row))[lane() % 4 >> g_.cells.shift];
        row_scales_[half] = static_cast<const float*>(g_.w.scales)[row];
      }
    }
  }

  // A lane has all of 32 columns, so one table serves them, and x is in the order that results. The
  // next step's tables are made under this one's wgmmas.
  template <class Work>
  FB_DEVICE void multiply_nibbles(Sums& sums, int steps, Work meanwhile) {
    auto inverse = [](float power) { return __uint_as_float(0x7f000000 - __float_as_uint(power)); };
    const float inverses[] = {inverse(row_scales_[0]), inverse(row_scales_[1])};
    const int row = my_output(), access = lane() % 4 ^ row / 2 % 4;  // the 64-byte swizzle
    const int mine = Memory::kInputBytes + row * Memory::kWeightRowBytes + access * kAccess;
    // One set serves this step, while the other is made ready for the next.
    NibbleTable tables[2][2];
    uint4 codes[2][2];
    uint32_t cells[2][2] = {{first_cells_[0], first_cells_[1]}};
    const int my_cell = Memory::kCodeBytes + 4 * ((4 * row + lane() % 4) >> g_.cells.shift);
    const int cells_apart = 8 * kAccess >> g_.cells.shift;
    auto read_codes = [&](int set) {
      barrier_wait(ring_.full(), ring_.parity);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint8_t* stage = shared_.stages[ring_.index];
        codes[set][half] =
            *reinterpret_cast<const uint4*>(stage + mine + half * 8 * Memory::kWeightRowBytes);
        cells[!set][half] =
            *reinterpret_cast<const uint32_t*>(stage + my_cell + half * cells_apart);
      }
    };
    auto fill_tables = [&](int set, int word) {
#pragma unroll
      for (int half = 0; half < 2; half++)
        tables[set][half].fill(word, a_.levels, cells[set][half], inverses[half]);
    };
#pragma unroll
    for (int word = 0; word < kSlices; word++) fill_tables(0, word);
    meanwhile();
    read_codes(0);
    uint32_t w[kSlices][4], previous = 0;
    int first = 0;
    pin(sums);
#pragma unroll 1
    do {
#pragma unroll
      for (int set = 0; set < 2; set++) {
        const uint64_t x = operand_descriptor(ring_.stage());
        const uint32_t empty = ring_.empty();
        ring_.advance();
#pragma unroll
        for (int slice = 0; slice < kSlices; slice++) {
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const uint4& four = codes[set][half];
            const uint32_t words[] = {four.x, four.y, four.z, four.w};
            tables[set][half].look_up(words[slice], w[slice][half], w[slice][2 + half]);
          }
          pin(w[slice]);
          wgmma_fence();
          multiply_slice<E4m3>(sums, w[slice], moved_by(x, 32 * slice));
          wgmma_commit();
          if (slice == 2 && (!set || first + 2 < steps)) read_codes(!set);
          fill_tables(!set, slice);
          wgmma_wait<1>();  // with more in flight, ptxas would serialize them
          if (!slice && (first || set)) release(previous);
        }
        previous = empty;
      }
    } while ((first += 2) < steps);
    wgmma_wait<0>();
    pin(sums);
    release(previous);
  }

  uint32_t first_cells_[2];
  float row_scales_[2];
};

#endif

template <Operand kOperand, int kRows>
__global__ __launch_bounds__(kThreads, 1) void multiply(
    [[maybe_unused]] const __grid_constant__ Arguments a) {
#if FB_HOPPER
  using Memory = Shared<kOperand, kRows>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  if (threadIdx.x < Memory::kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), kConsumerThreads / kLanes << a.paired);
    fence_barrier_init();
  } else if (threadIdx.x == kLanes) {
    prefetch_tensor_map(&a.x);
    prefetch_tensor_map(&a.w);
  }
  __syncthreads();
  if (a.paired) meet_cluster();
  const Turn turn(a.follows);
  if (threadIdx.x < kWarpgroupThreads) {
    release_registers<72>();
    produce(a, shared);
  } else {
    claim_registers<216>();
    Consumer<kOperand, kRows>(a, shared).run();
  }
  turn.end();
  if (a.paired) meet_cluster();  // a block may not leave while the other arrives at its barriers
#endif
}

template <Operand kOperand, int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const Gemm& g, bool follows) {
  using Memory = Shared<kOperand, kRows>;
  const Product& p = g.p;
  Arguments a = {{}, {}, {}, {}, {}, g, Tiling(plan, kOutputs, kRows, 1), 0, false, follows, {}};
  const int64_t w_rows = p.outputs * fb_max(p.groups, 1);
  FB_TRY(make_tensor_map(&a.x, g.x_codes, p.m, g.depth, kBoxRows, kStepBytes));
  FB_TRY(make_tensor_map(&a.w, g.w_codes, w_rows, kOperand == kNibbles ? p.inputs / 2 : g.depth,
                         kOutputs, Memory::kWeightRowBytes));
  if (g.panel_steps) {
    const int row_bytes = g.panel_steps * kStepBytes;
    FB_TRY(make_tensor_map(&a.x_panel, g.x_panel, p.m, row_bytes, kBoxRows, kStepBytes));
    FB_TRY(make_tensor_map(&a.w_panel, g.w_panel, w_rows, row_bytes, kOutputs, kStepBytes));
  }
  if (const Adapter& adapter = g.adapter; adapter.rank)
    FB_TRY(make_tensor_map(&a.x_panel, adapter.thin, p.m, 2 * adapter.rank, kBoxRows, kStepBytes));
  a.maps_y = p.dtype != FB_FLOAT32 && p.outputs % kPiece == 0;
  if (a.maps_y) FB_TRY(make_tensor_map(&a.y, p.y, p.m, 2 * p.outputs, kBoxRows, kStepBytes));
  if (kOperand == kNibbles) memcpy(a.levels, kernel_levels(plan).by_code, sizeof a.levels);
  // Alone, a block of 256 rows would take more from L2 than that can give to every SM.
  int resident = wgmma_tiles::resident_blocks(plan->target, 2);
  a.paired = kRows > kBoxRows && resident && (a.tiling.tiles % 2 == 0 || a.tiling.tiles > 16);
  if (!a.paired) resident = device_of(plan->target).processors;
  a.tiling.tiles = (a.tiling.tiles + a.paired) >> a.paired;
  const unsigned grid = unsigned(fb_min(a.tiling.blocks(), resident >> a.paired)) << a.paired;
  return launch_overlapped<multiply<kOperand, kRows>>(context, grid, kThreads, sizeof(Memory),
                                                      1 << a.paired, a);
}

template <Operand kOperand>
constexpr auto start_for(int tile_rows) {
  return tile_rows > kBoxRows ? start<kOperand, 2 * kBoxRows> : start<kOperand, kBoxRows>;
}

}  // namespace

fb_status multiply_by_wgmma(const fb_context* context, const fb_plan* plan, const Gemm& g,
                            int tile_rows, bool follows) {
  const auto run = g.type == FB_INT8_ACTIVATIONS ? start_for<kInt8>(tile_rows)
                   : g.cells.words               ? start_for<kNibbles>(tile_rows)
                   : g.spans > 1                 ? start<kFp8InSpans, kBoxRows>
                                                 : start_for<kFp8>(tile_rows);
  return run(context, plan, g, follows);
}

}  // namespace fb::gemm8
