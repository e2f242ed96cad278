// Repacking, a piece to a thread. It runs once for each weight, on bytes that have just crossed
// PCIe.
#include "common/repack.h"
#include "gpu/device.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void repack_pieces(const fb_repacking r, int64_t pieces) {
  for (int64_t piece = int64_t(blockIdx.x) * kThreads + threadIdx.x; piece < pieces;
       piece += int64_t(gridDim.x) * kThreads)
    fb_repack_piece(&r, piece);
}

}  // namespace
}  // namespace fb

fb_status fb_backend_repack(const fb_context* context, const fb_repacking* r, int64_t pieces) {
  using namespace fb;
  const unsigned grid = striding_grid(context, fb_ceil_div(pieces, kThreads), 32);
  return launch<repack_pieces>(context, grid, kThreads, 0, *r, pieces);
}
