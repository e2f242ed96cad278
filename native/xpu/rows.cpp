// GEMV: a few rows of x times a weight, which is decoded in registers and never stored.
//
// A sub-group owns two rows of the weight. Its lanes take adjacent pieces along K, so codes and x
// are read in whole lines, and one reduction over the sub-group ends each sum. The order of a sum
// depends on K alone, so a row's result does not depend on its batch.
#include "xpu/product.hpp"

namespace fb {

template <int kRows>
fb_status multiply_rows(const fb_context* context, const fb_plan* plan,
                        const fb_operands* operands) {
  constexpr int kOutputs = 2;
  const Product p(plan, operands);
  const int64_t slots = slot_count(plan, kRows);
  const int64_t tasks = slots * fb_ceil_div(p.outputs, kSubGroups * kOutputs);
  FB_TRY(p.prepare(context));
  return for_groups<Levels>(context, tasks, [=](int64_t task, Item item, Levels& levels) {
    p.weight.fill(item, levels);
    const sycl::sub_group lanes = item.get_sub_group();
    // Neighbouring work-groups share their weights through the cache.
    const Slot slot = p.slot<kRows>(task % slots);
    const int64_t left = (task / slots * kSubGroups + lanes.get_group_linear_id()) * kOutputs;
    if (!slot.rows || left >= p.outputs) return;

    float sums[kRows][kOutputs] = {};
    for (int64_t col = lane_of(lanes) * kPiece; col < p.x.cols; col += kLanes * kPiece) {
      Piece w[kOutputs];
#pragma unroll
      for (int j = 0; j < kOutputs; j++)
        p.weight.read(levels, slot.weight_row + fb_min(left + j, p.outputs - 1), col, w[j]);
#pragma unroll
      for (int i = 0; i < kRows; i++) {
        if (i >= slot.rows) continue;
        Piece x;
        p.x.read(slot.top + i, col, x);
#pragma unroll
        for (int j = 0; j < kOutputs; j++)
#pragma unroll
          for (int k = 0; k < kPiece; k++) sums[i][j] = sycl::fma(x[k], w[j][k], sums[i][j]);
      }
    }

    // Each lane keeps one total, so they are stored together.
    static_assert(kRows * kOutputs <= kLanes);
    const int row = lane_of(lanes) / kOutputs, output = lane_of(lanes) % kOutputs;
    float mine = 0;
#pragma unroll
    for (int i = 0; i < kRows * kOutputs; i++) {
      const float total =
          sycl::reduce_over_group(lanes, sums[i / kOutputs][i % kOutputs], sycl::plus<float>());
      if (i == lane_of(lanes)) mine = total;
    }
    if (row < slot.rows && left + output < p.outputs) p.finish(slot.top + row, left + output, mine);
  });
}

template Launcher multiply_rows<1>;
template Launcher multiply_rows<4>;

}  // namespace fb
