// A weight of any format as 8-bit codes with one factor for each output, made anew for each
// product.
#include "gpu/nvidia/rounding.cuh"

namespace fb::gemm8 {
namespace {

constexpr int kCell = kStrip / 2;

// Any weight, piece by piece.
struct AnyStrips {
  Reader reader;
  const BFloat* decoded;  // all of it, or null. Trellis codes cannot be read in pieces

  FB_DEVICE void prefetch(int64_t row, int col) const {
    const fb_weight& w = reader.w;
    if (decoded && row < w.rows && col < w.cols) prefetch_l2(decoded + row * w.cols + col);
  }

  FB_DEVICE void load(const Tables& tables, int64_t row, int col, bool exists,
                      Strip& values) const {
    const int cols = int(reader.w.cols);
    if (decoded && cols % kPiece == 0) {
      const int count = exists ? max(0, min(kStripPieces, (cols - col) / kPiece)) : 0;
      layers::interpreter::load_strip<BFloat>(decoded + (count ? row * cols + col : 0), kPiece,
                                              count, values);
      return keep_pieces(values, count);
    }
    Strip apart;  // in memory, which `values` must not be
#pragma unroll 1
    for (int first = 0; first < kStrip; first += kPiece) {
      float piece[kPiece];
      if (!decoded) reader.decode(tables, reader.fetch(row, col + first, exists), piece);
#pragma unroll
      for (int i = 0; i < kPiece; i++) {
        const int at = col + first + i;
        apart[first + i] = !exists || at >= cols ? 0
                           : decoded             ? load_any(decoded, FB_BFLOAT16, row * cols + at)
                                                 : piece[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kStrip; i++) values[i] = apart[i];
  }
};

// Nibbles, bytes or planes in whole strips, whose blocks are whole cells and are found by shifts.
struct WholeStrips {
  Reader reader;
  int block_shift, band_shift;
  uint32_t row_blocks, bands;  // of an expert

  static bool takes(const Reader& reader) {
    const fb_weight& w = reader.w;
    const bool is_by_row = !w.format.flat && w.blocksize >= w.cols;
    return reader.aligned && !fb_is_grid(&w) && w.cols && w.cols % kStrip == 0 &&
           w.parts[FB_CODES] % kAccess == 0 && fb_element_count(&w) < int64_t(kCell) << 31 &&
           (is_by_row || (reader.block_shift >= 0 && w.blocksize >= kCell)) &&
           shift_of(w.format.block_rows) >= 0;
  }

  explicit WholeStrips(const Reader& reader)
      : reader(reader),
        block_shift(reader.block_shift < 0 ? 62 : reader.block_shift),
        band_shift(shift_of(reader.w.format.block_rows)),
        row_blocks(uint32_t(fb_ceil_div(reader.w.cols, reader.w.blocksize))),
        bands(uint32_t(fb_ceil_div(reader.w.matrix_rows, reader.w.format.block_rows))) {}

  FB_DEVICE void prefetch(int64_t row, int col) const {
    const fb_weight& w = reader.w;
    if (row >= w.rows || col >= w.cols) return;
    if (w.format.codes != FB_PLANES) {
      prefetch_l2(codes_at(row, col));
    } else {
#pragma unroll
      for (int width = 1; width <= 4; width *= 2)
        if (w.format.bits & width)
          prefetch_l2(reinterpret_cast<const char*>(w.parts[fb_plane_part(w.format.bits, width)]) +
                      uint64_t(row * w.cols + col) / kPiece * width);
    }
    prefetch_l2(reader.scales.codes() +
                uint64_t(block_at(row, col)) * fb_number_bytes(w.format.scales));
  }

  FB_DEVICE void load(const Tables& tables, int64_t row, int col, bool exists,
                      Strip& values) const {
    const fb_weight& w = reader.w;
    exists &= col < w.cols;
    row *= exists, col *= exists;
    const bool is_4bit = fb_is_4bit(&w);
    uint4 low, high = {};
    if (w.format.codes == FB_PLANES) {
      auto cell_at = [&](uint64_t index) {
        const uint2 first = reader.merged(reader.planes_at(index));
        const uint2 second = reader.merged(reader.planes_at(index + kPiece));
        return uint4{first.x, first.y, second.x, second.y};
      };
      low = cell_at(row * w.cols + col), high = cell_at(row * w.cols + col + kCell);
    } else {
      low = codes_at(row, col)[0];
      if (!is_4bit) high = codes_at(row, col)[1];
    }
    float2 terms[2];
#pragma unroll 1
    for (int cell = 0; cell <= (block_shift < 5); cell++) {
      terms[1] = exists ? terms_of(block_at(row, col + cell * kCell)) : float2{};
      if (!cell) terms[0] = terms[1];
    }
    const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    auto level = [&](uint32_t offset) {
      return *reinterpret_cast<const float*>(reinterpret_cast<const char*>(tables.levels) + offset);
    };
    if (is_4bit) {
      const int first = w.format.codes == FB_HIGH_NIBBLE_FIRST ? 4 : 0;
#pragma unroll
      for (int i = 0; i < kStrip; i++) {
        const uint32_t offsets = words[i / 8] >> (first ^ i % 2 * 4) << 2 & 0x3c3c3c3c;
        values[i] = level(__byte_perm(offsets, 0, 0x4440 + i % 8 / 2));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kStrip; i++)
        values[i] = level(4 * __byte_perm(words[i / 4], 0, 0x4440 + i % 4));
      if (!exists) {  // the level may be NaN
#pragma unroll
        for (int i = 0; i < kStrip; i++) values[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kStrip; i++)
      values[i] = fmaf(values[i], terms[i / kCell].x, terms[i / kCell].y);
  }

  // No magnitude in the strip is larger.
  FB_DEVICE uint32_t bound(int64_t row, int col, float largest_level) const {
    uint32_t largest = 0;
#pragma unroll 1
    for (int cell = 0; cell <= (block_shift < 5); cell++) {
      const float2 terms = terms_of(block_at(row, col + cell * kCell));
      largest = max(largest, magnitude_bits(fmaf(fabsf(terms.x), largest_level, fabsf(terms.y))));
    }
    return largest;
  }

 private:
  FB_DEVICE const uint4* codes_at(int64_t row, int col) const {
    const fb_weight& w = reader.w;
    return reinterpret_cast<const uint4*>(w.parts[FB_CODES] +
                                          (uint64_t(row * w.cols + col) >> fb_is_4bit(&w)));
  }

  FB_DEVICE uint32_t block_at(int64_t row, int col) const {
    const fb_weight& w = reader.w;
    if (w.format.flat) return uint32_t(uint64_t(row * w.cols + col) >> block_shift);
    uint32_t band = uint32_t(row);
    if (band_shift) {
      const uint32_t expert = band / uint32_t(w.matrix_rows);
      band = expert * bands + ((band - expert * uint32_t(w.matrix_rows)) >> band_shift);
    }
    return band * row_blocks + uint32_t(uint64_t(col) >> block_shift);
  }

  // What a level is multiplied by, and what is then added.
  FB_DEVICE float2 terms_of(uint32_t block) const {
    const fb_weight* w = &reader.w;
    if (reader.simple)
      return {reader.scales.at(block, uint64_t(block) >> reader.nested_shift) * w->format.gain, 0};
    const fb_factors factors = fb_factors_at(w, block);
    return {factors.scale * w->format.gain, fb_apply(0, factors, w->format.gain)};
  }
};

template <class Strips>
__global__ __launch_bounds__(kMostRowThreads, 2) void round_by_rows(const FB_IN_PLACE Strips weight,
                                                                    const Rounding r) {
  __shared__ Tables tables;
  wait_for_previous_kernel();
  let_next_kernel_start();
  weight.reader.fill(tables);
  __syncthreads();
  round_rows(r, [&](int64_t row, int col, Strip& values) {
    weight.prefetch(row + gridDim.x, col);
    weight.load(tables, row, col, true, values);
  });
}

constexpr int kTileRows = 2 * kStrip, kTileColumns = 4 * kStrip, kTilesPerBlock = 4;
constexpr int kTileThreads = kTileRows * kTileColumns / kStrip;

enum Pass { kMeasure, kWrite, kWriteUnderBounds };

// For `matmul`, whose sums run down the weight's columns. A block turns tiles round in shared
// memory. A first launch finds each column's largest magnitude, and a second writes the codes.
template <class Strips>
__global__ __launch_bounds__(kTileThreads, 4) void round_by_columns(const FB_IN_PLACE Strips weight,
                                                                    const Rounding r,
                                                                    uint32_t* maxima, Pass pass) {
  const bool measures = pass == kMeasure;
  // Padded so that neither the rows' stores nor the columns' loads meet in a bank.
  constexpr int kStripPitch = kStrip + 4, kPitch = 4 * kStripPitch, kHalf = kStrip * kPitch + 16;
  __shared__ Tables tables;
  __shared__ __align__(16) float tile[2 * kHalf];
  const fb_weight& w = weight.reader.w;
  const uint32_t across = uint32_t(fb_ceil_div(w.cols, kTileColumns));
  const uint32_t down = uint32_t(fb_ceil_div(r.depth, kTilesPerBlock * kTileRows));
  const uint32_t band = blockIdx.x / across, expert = band / down;
  const int left = blockIdx.x % across * kTileColumns,
            first = band % down * kTilesPerBlock * kTileRows;
  const int my_row = threadIdx.x / 4, my_strip = threadIdx.x % 4;
  const int my_col = threadIdx.x / 2, my_half = threadIdx.x % 2;
  const int64_t output = expert * w.cols + left + my_col;
  const bool has_output = left + my_col < w.cols;
  wait_for_previous_kernel();
  let_next_kernel_start();
  weight.reader.fill(tables);
  uint32_t largest = measures || !has_output
                         ? 0
                         : maxima[pass == kWriteUnderBounds ? output / kStrip * kStrip : output];
  const Scale scale(r, largest);
#pragma unroll 1
  for (int top = first; top < min(r.depth, first + kTilesPerBlock * kTileRows); top += kTileRows) {
    Strip values;
    __syncthreads();
    weight.prefetch(expert * w.matrix_rows + top + kTileRows + my_row, left + my_strip * kStrip);
    weight.load(tables, expert * w.matrix_rows + top + my_row, left + my_strip * kStrip,
                top + my_row < w.matrix_rows, values);
    float* mine =
        tile + my_row / kStrip * kHalf + my_row % kStrip * kPitch + my_strip * kStripPitch;
#pragma unroll
    for (int i = 0; i < kStrip; i += 4)
      *reinterpret_cast<float4*>(mine + i) = {values[i], values[i + 1], values[i + 2],
                                              values[i + 3]};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStrip; i++)
      values[i] =
          tile[my_half * kHalf + i * kPitch + my_col / kStrip * kStripPitch + my_col % kStrip];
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

constexpr int kBoundWarps = 8, kBoundRows = 4 * kBoundWarps;

// E4M3 has range to spare, so a bound from the scales alone can stand in for that first launch. A
// lane takes a strip of a few rows, and leaves the result at the strip's first column.
__global__ __launch_bounds__(kBoundWarps* kLanes) void bound_columns(
    const FB_IN_PLACE WholeStrips weight, uint32_t* maxima) {
  __shared__ uint32_t found[kBoundWarps][kLanes];
  const fb_weight& w = weight.reader.w;
  const uint32_t across = uint32_t(fb_ceil_div(w.cols, kLanes * kStrip));
  const uint32_t down = uint32_t(fb_ceil_div(w.matrix_rows, kBoundRows));
  const uint32_t band = blockIdx.x / across, expert = band / down;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int col = (blockIdx.x % across * kLanes + lane) * kStrip, top = band % down * kBoundRows;
  wait_for_previous_kernel();
  let_next_kernel_start();
  float level = 0;
  const int levels = w.format.codes == FB_PLANES ? 1 << w.format.bits : fb_level_count(&w);
  for (int code = lane; code < levels; code += kLanes)
    level = fmaxf(level, fabsf(fb_level(&w, code)));
  level = __uint_as_float(lanes_max(__float_as_uint(level)));
  uint32_t largest = 0;
#pragma unroll 1
  for (int row = top + warp; col < w.cols && row < fb_min(top + kBoundRows, w.matrix_rows);
       row += kBoundWarps)
    largest = max(largest, weight.bound(expert * w.matrix_rows + row, col, level));
  found[warp][lane] = largest;
  __syncthreads();
  if (warp || col >= w.cols) return;
  for (int other = 1; other < kBoundWarps; other++) largest = max(largest, found[other][lane]);
  atomicMax(maxima + expert * w.cols + col, largest);
}

template <class Strips>
fb_status start(const fb_context* context, const fb_plan* plan, const Strips& weight,
                const Rounding& r, uint32_t* maxima) {
  if (plan->product == FB_LINEAR) {
    const unsigned threads = row_threads(r);
    const unsigned grid = striding_grid(context, r.rows, 2 * kMostRowThreads / threads);
    return launch_overlapped<round_by_rows<Strips>>(context, grid, threads, 0, 1, weight, r);
  }
  const unsigned grid =
      unsigned(fb_max(plan->groups, 1) * fb_ceil_div(plan->weight->cols, kTileColumns) *
               fb_ceil_div(r.depth, kTilesPerBlock * kTileRows));
  FB_TRY(fb_backend_int8_clear(context, maxima, r.rows * sizeof *maxima));
  auto run = [&](Pass pass) {
    return launch_overlapped<round_by_columns<Strips>>(context, grid, kTileThreads, 0, 1, weight, r,
                                                       maxima, pass);
  };
  if constexpr (std::is_same_v<Strips, WholeStrips>) {
    if (r.type == FB_FP8_ACTIVATIONS && fb_plan_inputs(plan)) {
      const int64_t blocks = fb_max(plan->groups, 1) *
                             fb_ceil_div(plan->weight->cols, kLanes * kStrip) *
                             fb_ceil_div(fb_plan_inputs(plan), kBoundRows);
      FB_TRY(launch_overlapped<bound_columns>(context, unsigned(blocks), kBoundWarps * kLanes, 0, 1,
                                              weight, maxima));
      return run(kWriteUnderBounds);
    }
  }
  FB_TRY(run(kMeasure));
  return run(kWrite);
}

}  // namespace

double round_weight_clocks(const fb_plan* plan, fb_activations type) {
  const Reader reader(*plan->weight);
  const bool is_whole = WholeStrips::takes(reader);
  const fb_weight& w = reader.w;
  const bool is_trellis = fb_is_trellis(&w),
             has_full_blocks =
                 w.format.block_rows == FB_LARGEST_ROTATION && w.blocksize == FB_LARGEST_ROTATION;
  const double pass = is_trellis      ? 0.5
                      : !is_whole     ? (reader.aligned ? 0.85 : 2.4)
                      : reader.simple ? 0.2
                                      : 0.33;
  const double decoding = !is_trellis ? 0 : has_full_blocks ? 0.5 : 5.8;
  return decoding + pass * (plan->product == FB_LINEAR               ? 1
                            : is_whole && type == FB_FP8_ACTIVATIONS ? 1.4
                                                                     : 2.2);
}

fb_status round_weight(const fb_context* context, const fb_plan* plan, const Rounding& r,
                       uint32_t* maxima, BFloat* decoded) {
  const Reader reader(*plan->weight);
  if (WholeStrips::takes(reader)) return start(context, plan, WholeStrips(reader), r, maxima);
  if (decoded)
    FB_TRY(fb_dequantize(plan->weight, reinterpret_cast<uintptr_t>(decoded), FB_BFLOAT16,
                         context->target, context->stream));
  return start(context, plan, AnyStrips{reader, decoded}, r, maxima);
}

}  // namespace fb::gemm8
