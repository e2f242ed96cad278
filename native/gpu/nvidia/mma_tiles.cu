// GEMM: both products on tensor cores from sm_75 on, for any format and shape and 16-bit x. A block
// decodes a tile of the weight, 128 along N by 64 along K, into shared memory, exactly as
// `dequantize` would, while the next are being fetched. The tile keeps the weight's own
// orientation: for `matmul`, ldmatrix transposes it.
#include "gpu/kernels.cuh"
#include "gpu/nvidia/ptx.cuh"
#include "gpu/tiling.cuh"

namespace fb::mma_tiles {
namespace {

constexpr int kThreads = 256;
constexpr int kLinePieces = kDepth / kPiece;  // a line of shared memory is 64 elements
constexpr int kLinesAtOnce = kThreads / kLinePieces;
constexpr int kWarpOutputs = 32;

FB_DEVICE int swizzled(int line, int piece) { return line * kLinePieces + (piece ^ line % 8); }

template <class T, class R, int kRows>
__global__ __launch_bounds__(kThreads, 2) void multiply(const FB_IN_PLACE Product p,
                                                        const FB_IN_PLACE R reader,
                                                        const Tiling tiling) {
#if __CUDA_ARCH__ < 800
  if (!std::is_same_v<T, Half>) return;
#endif
  constexpr int kRowTiles =
      kRows / 2 / 16;  // warps are two along the rows by four along the outputs
  __shared__ Tables tables;
  // A line is one output's steps; transposed, it is 64 outputs of one step, in two sets of lines.
  __shared__ uint4 weights[kOutputs * kLinePieces];
  __shared__ uint4 inputs[kRows * kLinePieces];
  const Tiling::Place place = tiling.place();
  const Slot slot = find_slot(p, place.slot, kRows);
  if (!slot.count) return;
  reader.fill(tables);

  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int my_line = threadIdx.x / kLinePieces, my_piece = threadIdx.x % kLinePieces;
  const int warp_output = warp % 4 * kWarpOutputs, warp_row = warp / 4 * (kRows / 2);
  const int64_t output = int64_t(place.tile) * kOutputs;
  const int64_t steps = slot.expert < 0 ? 0 : fb_ceil_div(p.inputs, kDepth);
  const int64_t begin = tiling.share(steps, place.split),
                end = tiling.share(steps, place.split + 1);
  typename R::Piece pieces[kOutputs / kLinesAtOnce];
  uint4 input_pieces[kRows / kLinesAtOnce];

  auto fetch = [&](int64_t depth) {
#pragma unroll
    for (int i = 0; i < kOutputs / kLinesAtOnce; i++) {
      const int line = i * kLinesAtOnce + my_line;
      const int64_t row = p.transposed ? depth + line % kDepth : output + line;
      const int64_t col =
          (p.transposed ? output + line / kDepth * kDepth : depth) + my_piece * kPiece;
      pieces[i] = reader.fetch(slot.expert * p.n + row, col, row < p.n);
    }
#pragma unroll
    for (int i = 0; i < kRows / kLinesAtOnce; i++) {
      const int line = i * kLinesAtOnce + my_line;
      input_pieces[i] = p.fetch_x<uint16_t, R::kWholeWords>(
          slot.first + line, depth + my_piece * kPiece, line < slot.count);
    }
  };

  auto publish = [&] {
#pragma unroll
    for (int i = 0; i < kRows / kLinesAtOnce; i++)
      inputs[swizzled(i * kLinesAtOnce + my_line, my_piece)] = input_pieces[i];
#pragma unroll
    for (int i = 0; i < kOutputs / kLinesAtOnce; i++) {
      float values[kPiece];
      reader.decode(tables, pieces[i], values);
      store_vector(reinterpret_cast<T*>(&weights[swizzled(i * kLinesAtOnce + my_line, my_piece)]),
                   values);
    }
  };

  float sums[kRowTiles][kWarpOutputs / 8][4] = {};
  // The first pass only fetches.
  for (int64_t step = begin - 1; step < end; step++) {
    __syncthreads();
    if (step >= begin) publish();
    __syncthreads();
    if (step + 1 < end) fetch((step + 1) * kDepth);
    if (step < begin) continue;
#pragma unroll 1
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t w[kWarpOutputs / 16][4];
#pragma unroll
      for (int i = 0; i < kWarpOutputs / 16; i++) {
        const int o = warp_output + i * 16 + lane / 16 * 8, deep = k + lane / 8 % 2 * 8;
        if (p.transposed)
          load_matrices<true>(
              w[i],
              shared_address(
                  &weights[swizzled(o / kDepth * kDepth + deep + lane % 8, o % kDepth / kPiece)]));
        else
          load_matrices(w[i], shared_address(&weights[swizzled(o + lane % 8, deep / kPiece)]));
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; r++) {
        uint32_t x[4];
        load_matrices(
            x, shared_address(
                   &inputs[swizzled(warp_row + r * 16 + lane % 16, k / kPiece + lane / 16)]));
#pragma unroll
        for (int o = 0; o < kWarpOutputs / 8; o++)
          mma<T>(sums[r][o], x, w[o / 2][o % 2 * 2], w[o / 2][o % 2 * 2 + 1]);
      }
    }
  }

  // Neighbouring lanes swap halves, so that each has four adjacent outputs of one row.
  const bool odd = lane % 2;
#pragma unroll
  for (int r = 0; r < kRowTiles; r++)
#pragma unroll
    for (int o = 0; o < kWarpOutputs / 8; o++) {
      const float (&s)[4] = sums[r][o];
      const float a = shuffle_xor(odd ? s[0] : s[2], 1), b = shuffle_xor(odd ? s[1] : s[3], 1);
      const int row = warp_row + r * 16 + odd * 8 + lane / 4;
      if (row < slot.count)
        deliver(p, tiling.splits, place.split, slot.first + row,
                output + warp_output + o * 8 + lane % 4 / 2 * 4,
                odd ? float4{a, b, s[2], s[3]} : float4{s[0], s[1], a, b});
    }
}

template <class R, int kRows>
fb_status start(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Tiling tiling(plan, kOutputs, kRows, plan->tuning[kSplits]);
  FB_TRY(with_16bit_dtype(plan->dtype, [&](auto element) {
    return launch<multiply<decltype(element), R, kRows>>(
        context, tiling.blocks(), kThreads, 0, Product(plan, operands), R(*plan->weight), tiling);
  }));
  return add_partials(context, plan, operands);
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const int rows = plan->tuning[kTileRows];
  if (!is_whole_words(plan)) return start<Reader, 64>(context, plan, operands);
  return (rows == 32   ? start<WordReader, 32>
          : rows == 64 ? start<WordReader, 64>
                       : start<WordReader, 128>)(context, plan, operands);
}

}  // namespace fb::mma_tiles
