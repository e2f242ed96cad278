// Decodes any format whose blocks are made of whole cells of 16 elements. While a tile's codes are
// on their way, each thread works out the factors of two of its cells, for all to use.
#include "gpu/formats.cuh"
#include "gpu/reader.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kSteps = 4;
constexpr int kCell = 16;
constexpr int kTile = kThreads * kSteps * kPiece;

template <class T, bool kInPlanes>
__global__ __launch_bounds__(kThreads) void dequantize(const FB_IN_PLACE Reader reader,
                                                       T* __restrict__ out) {
  __shared__ Tables tables;
  __shared__ fb_factors factors[kTile / kCell];
  const fb_weight* w = &reader.w;
  const int64_t count = fb_element_count(w);
  const bool are_paired = w->blocksize % (2 * kCell) == 0 && w->cols % (2 * kCell) == 0;
  const bool is_stream =  // of whole blocks, which then need no division to be found
      reader.block_shift >= 0 && !(w->cols & (w->blocksize - 1)) && w->format.block_rows == 1;
  reader.fill(tables);
  for (int64_t tile = int64_t(blockIdx.x) * kTile; tile < count;
       tile += int64_t(gridDim.x) * kTile) {
    auto first_of = [&](int step) { return tile + (step * kThreads + threadIdx.x) * kPiece; };
    uint3 codes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      const int64_t first = fb_min(first_of(step), count - kPiece);
      const uint2 wide = kInPlanes ? uint2{} : reader.codes_at(first);
      codes[step] = kInPlanes ? reader.planes_at(first) : uint3{wide.x, wide.y, 0};
    }
    fb_factors found = {};
#pragma unroll 1
    for (int cell = 2 * threadIdx.x; cell < 2 * int(threadIdx.x) + 2; cell++) {
      const int64_t index = fb_min(tile + cell * kCell, count - 1);
      if (cell % 2 == 0 || !are_paired) {
        int64_t block = index >> max(reader.block_shift, 0);
        if (!is_stream) {
          const int64_t row = index / w->cols;
          block = fb_span_at(w, row, index - row * w->cols).block;
        }
        found = fb_factors_at(w, block);
      }
      factors[cell] = found;
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      const fb_factors mine = factors[(step * kThreads + threadIdx.x) / (kCell / kPiece)];
      float values[kPiece];
      reader.look_up(tables,
                     kInPlanes ? reader.merged(codes[step]) : uint2{codes[step].x, codes[step].y},
                     values);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = fb_apply(values[i], mine, w->format.gain);
      if (first_of(step) < count) store_vector(out + first_of(step), values);
    }
    __syncthreads();
  }
}

}  // namespace

fb_status dequantize_blocks(const fb_context* context, const fb_weight* weight, void* out,
                            fb_dtype dtype) {
  const Reader reader(*weight);
  if (!reader.aligned || weight->blocksize % kCell || weight->cols % kCell)
    return fb_backend_embedding(context, weight, nullptr, 0, weight->rows, out, dtype);
  const unsigned grid = striding_grid(context, fb_ceil_div(fb_element_count(weight), kTile), 64);
  return with_dtype(dtype, [&](auto element) {
    using T = decltype(element);
    const auto start = weight->format.codes == FB_PLANES ? launch<dequantize<T, true>, Reader, T*>
                                                         : launch<dequantize<T, false>, Reader, T*>;
    return start(context, grid, kThreads, 0, reader, static_cast<T*>(out));
  });
}

}  // namespace fb
