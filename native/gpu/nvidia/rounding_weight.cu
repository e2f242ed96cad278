// A weight of any format as 8-bit codes with one factor for each output, made anew for each product.
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kCell = kStrip / 2;

// Of whole cells, it finds each block's factors once. Any other weight goes piece by piece.
struct StripReader {
  Reader reader;
  bool has_cells, has_strips;

  explicit StripReader(const fb_weight& w)
      : reader(w),
        has_cells(reader.aligned && w.blocksize % kCell == 0 && w.cols % kStrip == 0),
        has_strips(w.blocksize % kStrip == 0) {}

  FB_DEVICE void load(const Tables& tables, int64_t row, int col, bool exists,
                      Strip& values) const {
    const fb_weight& w = reader.w;
    auto& pieces = reinterpret_cast<float (&)[kStripPieces][kPiece]>(values);
    if (!exists || col >= w.cols) {
#pragma unroll
      for (float& value : values) value = 0;
    } else if (has_cells) {
      uint2 codes[kStripPieces];
#pragma unroll
      for (int i = 0; i < kStripPieces; i++)
        codes[i] = reader.codes_at(row * w.cols + col + i * kPiece);
      const float2 first = terms_at(row, col), second = has_strips ? first : terms_at(row, col + kCell);
#pragma unroll
      for (int i = 0; i < kStripPieces; i++) reader.look_up(tables, codes[i], pieces[i]);
#pragma unroll
      for (int i = 0; i < kStrip; i++)
        values[i] = i < kCell ? fmaf(values[i], first.x, first.y) : fmaf(values[i], second.x, second.y);
    } else {
      Strip apart;  // in memory, which `values` must not be
      load_by_pieces(tables, row, col, apart);
#pragma unroll
      for (int i = 0; i < kStrip; i++) values[i] = apart[i];
    }
  }

 private:
  // What a level is multiplied by, and what is then added.
  FB_DEVICE float2 terms_at(int64_t row, int col) const {
    if (!reader.simple) return any_terms_at(row, col);
    const fb_weight& w = reader.w;
    const uint64_t block = w.format.flat ? uint64_t(row * w.cols + col) >> reader.block_shift : row;
    return {reader.scales.at(block, block >> reader.nested_shift) * w.format.gain, 0};
  }

  FB_DEVICE float2 any_terms_at(int64_t row, int col) const {
    const fb_weight* w = &reader.w;
    const fb_factors factors = fb_factors_at(w, fb_span_at(w, row, col).block);
    return {factors.scale * w->format.gain, fb_apply(0, factors, w->format.gain)};
  }

  __device__ __noinline__ void load_by_pieces(const Tables& tables, int64_t row, int col, Strip& values) const {
#pragma unroll 1
    for (int first = 0; first < kStrip; first += kPiece) {
      float piece[kPiece];
      reader.decode(tables, reader.fetch(row, col + first, true), piece);
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[first + i] = col + first + i < reader.w.cols ? piece[i] : 0;
    }
  }
};

__global__ __launch_bounds__(kMostRowThreads, 2) void round_by_rows(
    const FB_IN_PLACE StripReader weight, const Rounding r) {
  __shared__ Tables tables;
  wait_for_previous_kernel();
  let_next_kernel_start();
  weight.reader.fill(tables);
  __syncthreads();
  round_rows(r, [&](int64_t row, int col, Strip& values) {
    weight.load(tables, row, col, true, values);
  });
}

constexpr int kTileRows = 2 * kStrip, kTileColumns = 4 * kStrip, kTilesPerBlock = 4;
constexpr int kTileThreads = kTileRows * kTileColumns / kStrip;

// For `matmul`, whose sums run down the weight's columns. A block turns tiles round in shared
// memory. A first launch finds each column's largest magnitude, and a second writes the codes.
__global__ __launch_bounds__(kTileThreads, 4) void round_by_columns(
    const FB_IN_PLACE StripReader weight, const Rounding r, uint32_t* maxima, bool measures) {
  // Padded so that neither the rows' stores nor the columns' loads meet in a bank.
  constexpr int kStripPitch = kStrip + 4, kPitch = 4 * kStripPitch, kHalf = kStrip * kPitch + 16;
  __shared__ Tables tables;
  __shared__ __align__(16) float tile[2 * kHalf];
  const fb_weight& w = weight.reader.w;
  const uint32_t across = uint32_t(fb_ceil_div(w.cols, kTileColumns));
  const uint32_t down = uint32_t(fb_ceil_div(r.depth, kTilesPerBlock * kTileRows));
  const uint32_t band = blockIdx.x / across, expert = band / down;
  const int left = blockIdx.x % across * kTileColumns, first = band % down * kTilesPerBlock * kTileRows;
  const int my_row = threadIdx.x / 4, my_strip = threadIdx.x % 4;
  const int my_col = threadIdx.x / 2, my_half = threadIdx.x % 2;
  const int64_t output = expert * w.cols + left + my_col;
  const bool has_output = left + my_col < w.cols;
  wait_for_previous_kernel();
  let_next_kernel_start();
  weight.reader.fill(tables);
  uint32_t largest = measures || !has_output ? 0 : maxima[output];
  const Scale scale(r, largest);
#pragma unroll 1
  for (int top = first; top < min(r.depth, first + kTilesPerBlock * kTileRows); top += kTileRows) {
    Strip values;
    __syncthreads();
    weight.load(tables, expert * w.matrix_rows + top + my_row, left + my_strip * kStrip,
                top + my_row < w.matrix_rows, values);
    store_vector(tile + my_row / kStrip * kHalf + my_row % kStrip * kPitch + my_strip * kStripPitch,
                 values);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStrip; i++)
      values[i] = tile[my_half * kHalf + i * kPitch + my_col / kStrip * kStripPitch + my_col % kStrip];
    if (r.rotated) rotate(values);
    if (measures)
      largest = max(largest, largest_of(values));
    else if (has_output)
      store_codes(r, values, scale.multiplier, output, top + my_half * kStrip);
  }
  largest = lanes_max(largest, 2);
  if (!has_output || my_half) return;
  if (measures)
    atomicMax(maxima + output, largest);
  else if (!first)
    r.factors[output] = scale.factor;
}

}  // namespace

fb_status round_weight(const fb_context* context, const fb_plan* plan, const Rounding& r,
                       uint32_t* maxima) {
  const StripReader weight(*plan->weight);
  if (plan->product == FB_LINEAR) {
    const unsigned threads = row_threads(r);
    const unsigned grid = striding_grid(context, r.rows, 2 * kMostRowThreads / threads);
    return launch_overlapped<round_by_rows>(context, grid, threads, 0, 1, weight, r);
  }
  const unsigned grid = unsigned(fb_max(plan->groups, 1) * fb_ceil_div(plan->weight->cols, kTileColumns) *
                                 fb_ceil_div(r.depth, kTilesPerBlock * kTileRows));
  FB_TRY(fb_backend_int8_clear(context, maxima, r.rows * sizeof *maxima));
  for (const bool measures : {true, false})
    FB_TRY(launch_overlapped<round_by_columns>(context, grid, kTileThreads, 0, 1, weight, r, maxima,
                                               measures));
  return FB_OK;
}

}  // namespace fb::gemm8
