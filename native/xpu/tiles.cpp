// GEMM: any product, in float32. A work-group decodes a tile of the weight into local memory beside
// a tile of x, so each weight is decoded once for up to 64 rows, and each item keeps a small block
// of sums in registers. Both tiles lie step by step along K, so a sub-group reads adjacent words.
#include "xpu/product.hpp"

namespace fb {
namespace {

constexpr int kTileDepth = 32;
static_assert(kTileDepth * kTileOutputs == kThreads * kPiece, "an item decodes one piece a step");

template <int kRows>
struct FloatTiles {
  Levels levels;
  // The padding spreads a piece that is stored down a column over the banks.
  float x[kTileDepth][kRows + 1];
  float w[kTileDepth][kTileOutputs + 1];
};

// Whatever lies outside x or the weight is zero.
template <int kRows>
FB_DEVICE void fill_tiles(const Product& p, bool backward, const Slot& slot, int64_t left,
                          int64_t start, int thread, FloatTiles<kRows>& tiles) {
  const int line = thread / (kTileDepth / kPiece), along = thread % (kTileDepth / kPiece) * kPiece;
  if (line < kRows) {
    Piece x = {};
    if (line < slot.rows && start + along < p.x.cols) p.x.read(slot.top + line, start + along, x);
#pragma unroll
    for (int i = 0; i < kPiece; i++) tiles.x[along + i][line] = x[i];
  }
  // A piece of the weight runs along K in a linear layer, and along N backward.
  const int step = backward ? thread / (kTileOutputs / kPiece) : along;
  const int output = backward ? thread % (kTileOutputs / kPiece) * kPiece : line;
  Piece w = {};
  if (start + step < p.x.cols && left + output < p.outputs)
    p.weight.read(tiles.levels, slot.weight_row + (backward ? start + step : left + output),
                  backward ? left + output : start + step, w);
#pragma unroll
  for (int i = 0; i < kPiece; i++)
    tiles.w[backward ? step : step + i][backward ? output + i : output] = w[i];
}

}  // namespace

template <int kRows>
fb_status multiply_tiles(const fb_context* context, const fb_plan* plan,
                         const fb_operands* operands) {
  using Tiles = FloatTiles<kRows>;
  constexpr int kRowsEach = kRows / kSide;
  const Product p(plan, operands);
  const bool backward = plan->product == FB_MATMUL;
  const int64_t slots = slot_count(plan, kRows);
  const int64_t tasks = slots * fb_ceil_div(p.outputs, kTileOutputs);
  FB_TRY(p.prepare(context));
  return for_groups<Tiles>(context, tasks, [=](int64_t task, Item item, Tiles& tiles) {
    p.weight.fill(item, tiles.levels);
    const Slot slot = p.slot<kRows>(task % slots);
    const int64_t left = task / slots * kTileOutputs, inputs = slot.rows ? p.x.cols : 0;
    const int thread = item.get_local_id(0), down = thread / kSide, across = thread % kSide;
    float sums[kRowsEach][kOutputsEach] = {};
    for (int64_t start = 0; start < inputs; start += kTileDepth) {
      fill_tiles(p, backward, slot, left, start, thread, tiles);
      sycl::group_barrier(item.get_group());
      for (int step = 0; step < kTileDepth; step++)
#pragma unroll
        for (int i = 0; i < kRowsEach; i++)
#pragma unroll
          for (int j = 0; j < kOutputsEach; j++)
            sums[i][j] = sycl::fma(tiles.x[step][i * kSide + down],
                                   tiles.w[step][j * kSide + across], sums[i][j]);
      sycl::group_barrier(item.get_group());
    }
#pragma unroll
    for (int i = 0; i < kRowsEach; i++)
#pragma unroll
      for (int j = 0; j < kOutputsEach; j++) {
        const int row = i * kSide + down;
        const int64_t output = left + j * kSide + across;
        if (row < slot.rows && output < p.outputs) p.finish(slot.top + row, output, sums[i][j]);
      }
  });
}

template Launcher multiply_tiles<16>;
template Launcher multiply_tiles<64>;

}  // namespace fb
