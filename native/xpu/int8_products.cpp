// Products of int8 codes with exact sums: the primitive, and LLM.int8 with many rows. Tiles sit in
// local memory as words of four codes, which a GPU multiplies and adds in one instruction.
#include <sycl/ext/oneapi/dot_product.hpp>

#include "common/int8.h"
#include "xpu/product.hpp"

namespace fb {
namespace {

constexpr int kTileWords = 16;  // of each row, in one step

// The padding spreads a row that is stored down a column over the banks.
using CodeTile = int32_t[kTileWords][kTileOutputs + 1];

struct CodeTiles {
  CodeTile a, b;
};

struct Codes {
  const int8_t* address;
  int64_t rows, cols;

  // Outside the array it reads zeros.
  FB_DEVICE int32_t word(int64_t row, int64_t col) const {
    if (row >= rows || col >= cols) return 0;
    const int8_t* first = address + row * cols + col;
    if ((reinterpret_cast<uintptr_t>(address) | cols) % sizeof(int32_t) == 0)
      return *reinterpret_cast<const int32_t*>(first);
    uint32_t packed = 0;
    for (int i = 0; i < 4 && col + i < cols; i++) packed |= uint32_t(uint8_t(first[i])) << 8 * i;
    return int32_t(packed);
  }

  FB_DEVICE void fill(int64_t top, int64_t start, int thread, CodeTile& tile) const {
    const int at = thread % kTileWords;
    for (int row = thread / kTileWords; row < kTileOutputs; row += kThreads / kTileWords)
      tile[at][row] = word(top + row, start + 4 * at);
  }
};

// Calls finish(row, col, sum) for each element of a @ b.T.
template <class Finish>
fb_status multiply_codes(const fb_context* context, Codes a, Codes b, Finish finish) {
  const int64_t slots = fb_ceil_div(a.rows, kTileOutputs);
  const int64_t tasks = slots * fb_ceil_div(b.rows, kTileOutputs);
  return for_groups<CodeTiles>(context, tasks, [=](int64_t task, Item item, CodeTiles& tiles) {
    const int64_t top = task % slots * kTileOutputs, left = task / slots * kTileOutputs;
    const int thread = item.get_local_id(0), down = thread / kSide, across = thread % kSide;
    int32_t sums[kOutputsEach][kOutputsEach] = {};
    for (int64_t start = 0; start < a.cols; start += 4 * kTileWords) {
      a.fill(top, start, thread, tiles.a);
      b.fill(left, start, thread, tiles.b);
      sycl::group_barrier(item.get_group());
      for (int step = 0; step < kTileWords; step++)
#pragma unroll
        for (int i = 0; i < kOutputsEach; i++)
#pragma unroll
          for (int j = 0; j < kOutputsEach; j++)
            sums[i][j] = sycl::ext::oneapi::dot_acc(tiles.a[step][i * kSide + down],
                                                    tiles.b[step][j * kSide + across], sums[i][j]);
      sycl::group_barrier(item.get_group());
    }
#pragma unroll
    for (int i = 0; i < kOutputsEach; i++)
#pragma unroll
      for (int j = 0; j < kOutputsEach; j++) {
        const int64_t row = top + i * kSide + down, col = left + j * kSide + across;
        if (row < a.rows && col < b.rows) finish(row, col, sums[i][j]);
      }
  });
}

// Writes the number of marked columns, then the columns in ascending order.
fb_status list_outliers(const fb_context* context, const uint8_t* marks, int cols, int32_t* list) {
  return for_sub_groups(context, 1, [=](int64_t, sycl::sub_group lanes) {
    int count = 0;
    for (int start = 0; start < cols; start += kLanes) {
      const int col = start + lane_of(lanes), marked = col < cols && marks[col];
      const int before = sycl::exclusive_scan_over_group(lanes, marked, sycl::plus<int>());
      if (marked) list[1 + count + before] = col;
      count += sycl::reduce_over_group(lanes, marked, sycl::plus<int>());
    }
    if (lanes.leader()) list[0] = count;
  });
}

// The workspace holds the codes of x, their scales, the list of outlier columns, and their marks.
struct Int8Workspace {
  explicit Int8Workspace(const fb_plan* plan)
      : scales(fb_round_up(plan->m * plan->weight->cols, sizeof(float))),
        list(scales + plan->m * sizeof(float)),
        marks(list + (plan->weight->cols + 1) * sizeof(int32_t)),
        end(marks + plan->weight->cols) {}

  int64_t scales, list, marks, end;
};

}  // namespace

int64_t multiply_int8_workspace(const fb_plan* plan) { return Int8Workspace(plan).end; }

fb_status multiply_int8(const fb_context* context, const fb_plan* plan,
                        const fb_operands* operands) {
  const Product p(plan, operands);
  const int64_t k = p.x.cols;
  const Int8Workspace at(plan);
  int8_t* const scratch = static_cast<int8_t*>(operands->workspace);
  float* const x_scales = reinterpret_cast<float*>(scratch + at.scales);
  uint8_t* const marks = plan->threshold ? reinterpret_cast<uint8_t*>(scratch + at.marks) : nullptr;
  int32_t* const list = reinterpret_cast<int32_t*>(scratch + at.list);
  const fb_int8_encoding encoding = {
      p.x.address, p.x.dtype, p.m, k, fb_int8_limit(plan->threshold), scratch, x_scales, marks};
  if (marks) FB_TRY(clear(context, marks, k));
  FB_TRY(fb_backend_int8_quantize(context, &encoding, false));
  if (marks) FB_TRY(list_outliers(context, marks, int(k), list));

  const Codes w = {reinterpret_cast<const int8_t*>(plan->weight->parts[FB_CODES]), p.n, k};
  const float* w_scales = reinterpret_cast<const float*>(plan->weight->parts[FB_SCALES]);
  return multiply_codes(context, {scratch, p.m, k}, w, [=](int64_t row, int64_t col, int32_t sum) {
    float total = fb_int8_rescaled(sum, x_scales[row], w_scales[col]);
    for (int i = 1; marks && i <= list[0]; i++)
      total = sycl::fma(load(p.x.address, p.x.dtype, row * k + list[i]),
                        fb_decode_int8(w.address[col * k + list[i]], w_scales[col]), total);
    p.finish(row, col, total);
  });
}

}  // namespace fb

fb_status fb_backend_int8_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                 int32_t* sums, int64_t m, int64_t n, int64_t k) {
  return fb::multiply_codes(
      context, {a, m, k}, {b, n, k},
      [=](int64_t row, int64_t col, int32_t sum) { sums[row * n + col] = sum; });
}
