// The scales of a weight of nibbles, in the one form that the Hopper GEMM of FP8 decodes by.
#include "gpu/nvidia/factors.cuh"
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // which share a row
constexpr int kInFlight = 4;  // units, for each of them

struct Job {
  BlockFormat format;
  BlockParts parts;
  Scales scales;
  int unit_shift;  // kFlat4's, from a unit to its block; else -1
  int rows, matrix_rows, units;
  float largest_level;
  Cells cells;
  float* row_scales;
  bool follows;
};

__global__ __launch_bounds__(kThreads) void write(const FB_IN_PLACE Job job) {
  const int lane = threadIdx.x % kRowLanes;
  const int row = min(blockIdx.x * (kThreads / kRowLanes) + threadIdx.x / kRowLanes, job.rows - 1);
  const int expert = row / job.matrix_rows, padded = (job.units + 3) & ~3;
  // The wait for the kernel ahead, or for the first loads, hides that for the others.
  for (int unit = lane * kRowLanes; unit < job.units; unit += kRowLanes * kRowLanes) {
    const uint32_t block = (row * uint32_t(job.units) + unit) >> max(job.unit_shift, 0);
    if (job.unit_shift < 0)
      prefetch_factors(job.format, job.parts,
                       {job.format, job.parts, expert, row - expert * job.matrix_rows, unit});
    else
      prefetch_l2(job.scales.nested_scales ? static_cast<const void*>(job.scales.codes() + block)
                                           : job.scales.plain() + block);
  }
  const Turn turn(job.follows);
  auto places_from = [&](int first) {
    return [&, first](int i) {
      return UnitPlace(job.format, job.parts, expert, row - expert * job.matrix_rows,
                       first + i * kRowLanes);
    };
  };
  FactorLoader<kBlock4, kInFlight> loader;
  if (job.unit_shift < 0) loader.start(job.format, job.parts, places_from(lane));
  uint32_t largest = 0;
#pragma unroll 1
  for (int first = lane; first < padded; first += kInFlight * kRowLanes) {
    uint32_t cells[kInFlight][kCells];
    if (job.unit_shift < 0) {
      loader.advance<BFloat>(job.format, job.parts, places_from(first + kInFlight * kRowLanes),
                             cells);
    } else {
#pragma unroll
      for (int i = 0; i < kInFlight; i++) {
        const uint32_t unit = min(first + i * kRowLanes, job.units - 1);
        const uint32_t block = (row * uint32_t(job.units) + unit) >> job.unit_shift;
        cells[i][0] = cells[i][2] =
            pack_pair<BFloat>(job.scales.at(block, block / FB_NESTED_BLOCKSIZE), 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; i++) {
      const int unit = first + i * kRowLanes;
      const uint2 two = unit < job.units ? uint2{cells[i][0], cells[i][2]} : uint2{};
      for (const float2 terms : {unpack_pair<BFloat>(two.x), unpack_pair<BFloat>(two.y)})
        largest =
            max(largest, magnitude_bits(fmaf(fabsf(terms.x), job.largest_level, fabsf(terms.y))));
      if (unit >= padded) continue;
      uint32_t* out = job.cells.at(unit / 2, row);
      if (job.cells.shift)
        out[unit % 2] = two.x;
      else
        reinterpret_cast<uint2*>(out)[unit % 2] = two;
    }
  }
  largest = lanes_max(largest, kRowLanes);
  if (!lane) job.row_scales[row] = e4m3_scale(largest, true);
  turn.end();
}

}  // namespace

fb_status write_cells(const fb_context* context, const fb_plan* plan, const Cells& cells,
                      float* row_scales, bool follows) {
  const fb_weight& w = *plan->weight;
  float largest_level = 0;
  for (const float level : kernel_levels(plan).by_code)
    largest_level = fmaxf(largest_level, fabsf(level));
  const Job job = {block_format(plan),
                   block_parts(plan),
                   Scales(w),
                   geometry_of(&w) == kFlat4 ? shift_of(w.blocksize) - kUnitShift : -1,
                   int(w.rows),
                   int(w.matrix_rows),
                   int(w.cols / kUnit),
                   largest_level,
                   cells,
                   row_scales,
                   follows};
  const unsigned grid = unsigned(fb_ceil_div(w.rows, kThreads / kRowLanes));
  return launch_overlapped<write>(context, grid, kThreads, 0, 1, job);
}

}  // namespace fb::gemm8
