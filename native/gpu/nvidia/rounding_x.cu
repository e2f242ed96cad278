// The prologue of every product with 8-bit activations: x becomes codes and their factors.
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

template <class T>
FB_DEVICE void load_pieces(const Product& p, const Rounding& r, int64_t row, int col,
                           Strip& values) {
  const int first = piece_column(r, col, 0), step = piece_column(r, col, 1) - first;
  const uint32_t shape[] = {1, 1, 1, uint32_t(p.inputs)};
  const int count = layers::interpreter::StripPlace(shape, 0, first, step).count;
  layers::interpreter::load_strip<T>(
      static_cast<const T*>(p.x) + row * p.inputs + (count ? first : 0), step, count, values);
  keep_pieces(values, count);
}

__device__ __noinline__ float load_element(const Product& p, int64_t row, int col) {
  return col < p.inputs ? load_any(p.x, p.dtype, row * p.inputs + col) : 0;
}

__global__ __launch_bounds__(kMostRowThreads, 2) void round_input(const FB_IN_PLACE Product p,
                                                                  const Rounding r, bool follows) {
  const Turn turn(follows);
  round_rows(r, [&](int64_t row, int col, Strip& values) {
    if (p.inputs % kPiece || !p.inputs) {  // and so in the order of the columns
#pragma unroll
      for (int i = 0; i < kStrip; i++) values[i] = load_element(p, row, col + i);
    } else if (p.dtype == FB_BFLOAT16) {
      load_pieces<BFloat>(p, r, row, col, values);
    } else if (p.dtype == FB_FLOAT16) {
      load_pieces<Half>(p, r, row, col, values);
    } else {
      load_pieces<float>(p, r, row, col, values);
    }
    if (!r.marks) return;
    uint32_t marked = 0;
#pragma unroll
    for (int i = 0; i < kStrip; i++)
      if (fb_int8_is_outlier(values[i], r.limit)) values[i] = 0, marked |= 1u << i;
    // Most rows mark the same few columns, and stores to one address queue up.
    for (; marked; marked &= marked - 1)
      if (uint8_t& mark = r.marks[col + __ffs(marked) - 1]; !mark) mark = 1;
  });
  turn.end();
}

}  // namespace

fb_status round_x(const fb_context* context, const Product& p, const Rounding& r, bool follows) {
  return launch_overlapped<round_input>(context, unsigned(r.rows), row_threads(r), 0, 1, p, r,
                                        follows);
}

}  // namespace fb::gemm8
