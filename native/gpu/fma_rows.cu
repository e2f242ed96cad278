// GEMV: `linear` for a few rows in plain float32, for any format, shape and type. A block takes
// four rows of the weight, which share each load of x, and its threads stride over K in pieces of
// eight.
#include "gpu/kernels.cuh"
#include "gpu/tiling.cuh"

namespace fb::fma_rows {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kLanes;

template <class R, int kRows>
__global__ __launch_bounds__(kThreads) void multiply(const Product p, const FB_IN_PLACE R reader,
                                                     const Tiling tiling) {
  __shared__ Tables tables;
  __shared__ float partials[kWarps][kRows * kOutputs];
  const Tiling::Place place = tiling.place();
  const Slot slot = find_slot(p, place.slot, kRows);
  if (!slot.count) return;

  const int64_t output = int64_t(place.tile) * kOutputs;
  const int64_t depth = slot.expert < 0 ? 0 : p.inputs;
  typename R::Piece next[kOutputs];
  auto fetch = [&](int64_t col) {
#pragma unroll
    for (int o = 0; o < kOutputs; o++)
      next[o] = reader.fetch(slot.expert * p.n + output + o, col, col < depth && output + o < p.n);
  };
  fetch(threadIdx.x * kPiece);
  reader.fill(tables);
  __syncthreads();

  float sums[kRows][kOutputs] = {};
  for (int64_t col = threadIdx.x * kPiece; col < depth; col += kThreads * kPiece) {
    typename R::Piece pieces[kOutputs];
    InputPiece<R::kWholeWords> inputs[kRows] = {};
#pragma unroll
    for (int o = 0; o < kOutputs; o++) pieces[o] = next[o];
#pragma unroll
    for (int r = 0; r < kRows; r++) inputs[r].fetch(p, slot.first + r, col, r < slot.count);
    fetch(col + kThreads * kPiece);
    float x[kRows][kPiece];
#pragma unroll
    for (int r = 0; r < kRows; r++) inputs[r].decode(p.dtype, x[r]);
#pragma unroll
    for (int o = 0; o < kOutputs; o++) {
      float w[kPiece];
      reader.decode(tables, pieces[o], w);
#pragma unroll
      for (int r = 0; r < kRows; r++)
#pragma unroll
        for (int i = 0; i < kPiece; i++) sums[r][o] = fmaf(x[r][i], w[i], sums[r][o]);
    }
  }

#pragma unroll
  for (int i = 0; i < kRows * kOutputs; i++) {
    const float sum = lanes_sum(sums[i / kOutputs][i % kOutputs]);
    if (threadIdx.x % kLanes == 0) partials[threadIdx.x / kLanes][i] = sum;
  }
  __syncthreads();
  const int r = threadIdx.x / kOutputs, o = threadIdx.x % kOutputs;
  if (r >= slot.count || output + o >= p.n) return;
  float sum = 0;
  for (int warp = 0; warp < kWarps; warp++) sum += partials[warp][threadIdx.x];
  p.finish(slot.first + r, output + o, sum);
}

template <class R, int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Tiling tiling(plan, kOutputs, kRows, 1);
  return launch<multiply<R, kRows>>(context, tiling.blocks(), kThreads, 0, Product(plan, operands),
                                    R(*plan->weight), tiling);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  if (!is_whole_words(plan)) return start<Reader, 4>(context, plan, operands);
  return (plan->tuning[kTileRows] == 1 ? start<WordReader, 1> : start<WordReader, 4>)(context, plan,
                                                                                      operands);
}

}  // namespace fb::fma_rows
