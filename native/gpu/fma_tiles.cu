// GEMM: both products in plain float32, for any format, shape and type. A block decodes a tile of
// the weight, 128 along N by 32 along K, into shared memory while the next are being fetched, and
// each thread keeps eight outputs of two or eight rows in registers.
#include "gpu/kernels.cuh"
#include "gpu/tiling.cuh"

namespace fb::fma_tiles {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = 16;  // threads form a square
constexpr int kPiecesDeep = kDepth / kPiece;
constexpr int kPiecesWide = kOutputs / kPiece;
constexpr int kWeightPieces = kOutputs * kPiecesDeep / kThreads;

// Tiles are [k][position]. This spreads transposing stores over all the banks.
FB_DEVICE int swizzled(int step, int position) { return position ^ step / kPiece * kPiece; }

template <class R, int kRows>
__global__ __launch_bounds__(kThreads,
                             R::kWholeWords ? 2 : 1) void multiply(const FB_IN_PLACE Product p,
                                                                   const FB_IN_PLACE R reader,
                                                                   const Tiling tiling) {
  constexpr int kMine = kRows / kSide;
  constexpr int kRun = kMine < 4 ? kMine : 4;  // adjacent rows of one thread
  constexpr int kInputPieces = (kRows * kPiecesDeep + kThreads - 1) / kThreads;
  __shared__ Tables tables;
  __shared__ __align__(16) float weights[kDepth][kOutputs];
  __shared__ __align__(16) float inputs[kDepth][kRows];
  const Tiling::Place place = tiling.place();
  const Slot slot = find_slot(p, place.slot, kRows);
  if (!slot.count) return;
  reader.fill(tables);

  const int64_t output = int64_t(place.tile) * kOutputs;
  const int64_t steps = slot.expert < 0 ? 0 : fb_ceil_div(p.inputs, kDepth);
  const int64_t begin = tiling.share(steps, place.split),
                end = tiling.share(steps, place.split + 1);
  typename R::Piece pieces[kWeightPieces];
  InputPiece<R::kWholeWords> input_pieces[kInputPieces] = {};

  auto fetch = [&](int64_t depth) {
#pragma unroll
    for (int i = 0; i < kWeightPieces; i++) {
      const int at = i * kThreads + threadIdx.x;
      const int64_t row = p.transposed ? depth + at / kPiecesWide : output + at / kPiecesDeep;
      const int64_t col =
          p.transposed ? output + at % kPiecesWide * kPiece : depth + at % kPiecesDeep * kPiece;
      pieces[i] = reader.fetch(slot.expert * p.n + row, col, row < p.n);
    }
#pragma unroll
    for (int i = 0; i < kInputPieces; i++) {
      const int at = i * kThreads + threadIdx.x, row = at / kPiecesDeep;
      input_pieces[i].fetch(p, slot.first + row, depth + at % kPiecesDeep * kPiece,
                            row < slot.count);
    }
  };

  auto publish = [&] {
    float values[kPiece];
#pragma unroll
    for (int i = 0; i < kWeightPieces; i++) {
      const int at = i * kThreads + threadIdx.x;
      reader.decode(tables, pieces[i], values);
      if (p.transposed) {
        const int step = at / kPiecesWide;
        store_vector(&weights[step][swizzled(step, at % kPiecesWide * kPiece)], values);
        continue;
      }
      const int step = at % kPiecesDeep * kPiece;
#pragma unroll
      for (int j = 0; j < kPiece; j++)
        weights[step + j][swizzled(step, at / kPiecesDeep)] = values[j];
    }
#pragma unroll
    for (int i = 0; i < kInputPieces; i++) {
      const int at = i * kThreads + threadIdx.x, step = at % kPiecesDeep * kPiece;
      if (at >= kRows * kPiecesDeep) continue;
      input_pieces[i].decode(p.dtype, values);
#pragma unroll
      for (int j = 0; j < kPiece; j++)
        inputs[step + j][swizzled(step, at / kPiecesDeep)] = values[j];
    }
  };

  auto my_row = [](int r) {
    return (r / kRun * kSide + int(threadIdx.x) / kSide) * kRun + r % kRun;
  };
  auto my_output = [](int o) { return (o / 4 * kSide + int(threadIdx.x) % kSide) * 4 + o % 4; };
  struct alignas(4 * kRun) Run {
    float values[kRun];
  };
  float sums[kMine][2][4] = {};
  // The first pass only fetches.
  for (int64_t step = begin - 1; step < end; step++) {
    __syncthreads();
    if (step >= begin) publish();
    __syncthreads();
    if (step + 1 < end) fetch((step + 1) * kDepth);
    if (step < begin) continue;
#pragma unroll 1
    for (int base = 0; base < kDepth; base += kPiece) {
#pragma unroll
      for (int k = 0; k < kPiece; k++) {
        float w[2][4];
#pragma unroll
        for (int half = 0; half < 2; half++)
          load_vector(&weights[base + k][swizzled(base, my_output(half * 4))], w[half]);
#pragma unroll
        for (int run = 0; run < kMine; run += kRun) {
          const Run x = reinterpret_cast<const Run&>(inputs[base + k][swizzled(base, my_row(run))]);
#pragma unroll
          for (int r = 0; r < kRun; r++)
#pragma unroll
            for (int o = 0; o < 8; o++)
              sums[run + r][o / 4][o % 4] =
                  fmaf(x.values[r], w[o / 4][o % 4], sums[run + r][o / 4][o % 4]);
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kMine; r++)
#pragma unroll
    for (int half = 0; half < 2; half++)
      if (my_row(r) < slot.count)
        deliver(p, tiling.splits, place.split, slot.first + my_row(r), output + my_output(half * 4),
                {sums[r][half][0], sums[r][half][1], sums[r][half][2], sums[r][half][3]});
}

template <class R, int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Tiling tiling(plan, kOutputs, kRows, plan->tuning[kSplits]);
  FB_TRY(launch<multiply<R, kRows>>(context, tiling.blocks(), kThreads, 0, Product(plan, operands),
                                    R(*plan->weight), tiling));
  return add_partials(context, plan, operands);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  if (!is_whole_words(plan)) return start<Reader, 128>(context, plan, operands);
  return (plan->tuning[kTileRows] == 32 ? start<WordReader, 32>
                                        : start<WordReader, 128>)(context, plan, operands);
}

}  // namespace fb::fma_tiles
