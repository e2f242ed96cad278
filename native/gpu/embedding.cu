// Gathers decoded rows of a weight of any format: a thread for every eight elements of the result.
// Null `indices` stand for 0, 1, 2 and so on, which dequantizes the weight.
#include "gpu/device.cuh"
#include "gpu/reader.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void gather(const FB_IN_PLACE Reader reader, int64_t rows,
                                                   const void* indices, int index_bytes,
                                                   int64_t count, void* out, fb_dtype dtype) {
  __shared__ Tables tables;
  reader.fill(tables);
  __syncthreads();
  const int64_t pieces = fb_ceil_div(reader.w.cols, kPiece);
  for (int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x; at < count * pieces;
       at += int64_t(gridDim.x) * kThreads) {
    const int64_t position = at / pieces, col = (at - position * pieces) * kPiece;
    const int64_t row = !indices           ? position
                        : index_bytes == 4 ? static_cast<const int32_t*>(indices)[position]
                                           : static_cast<const int64_t*>(indices)[position];
    const bool exists = row >= 0 && row < rows;
    float values[kPiece];
    reader.decode(tables, reader.fetch(row, col, exists), values);
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      if (!exists) values[i] = __uint_as_float(~0u);

    const int64_t first = position * reader.w.cols + col;
    if (reader.w.cols % kPiece) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        if (col + i < reader.w.cols) store_any(out, dtype, first + i, values[i]);
    } else if (dtype == FB_FLOAT32) {
      store_vector(static_cast<float*>(out) + first, values);
    } else if (dtype == FB_FLOAT16) {
      store_vector(static_cast<Half*>(out) + first, values);
    } else {
      store_vector(static_cast<BFloat*>(out) + first, values);
    }
  }
}

}  // namespace
}  // namespace fb

fb_status fb_backend_embedding(const fb_context* context, const fb_weight* weight,
                               const void* indices, int index_bytes, int64_t count, void* out,
                               fb_dtype dtype) {
  using namespace fb;
  const int64_t blocks = fb_ceil_div(count * fb_ceil_div(weight->cols, kPiece), kThreads);
  return launch<gather>(context, striding_grid(context, blocks, 32), kThreads, 0, Reader(*weight),
                        weight->rows, indices, index_bytes, count, out, dtype);
}
