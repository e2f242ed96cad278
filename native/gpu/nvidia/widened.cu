// Widens a weight, eight codes at a time, and hands it to the kernel that the plan names.
#include "gpu/nvidia/widened.cuh"
#include "gpu/overlap.cuh"
#include "gpu/reader.cuh"

namespace fb::widened {
namespace {

constexpr int kThreads = 256, kSteps = 4;

FB_DEVICE void store(const fb_weight& w, const fb_weight& wide, int64_t piece, uint2 codes) {
  const int64_t first = piece * kPiece;
  auto part = [&](fb_part which) { return reinterpret_cast<uint8_t*>(wide.parts[which]); };
  uint32_t* words = reinterpret_cast<uint32_t*>(part(FB_CODES));
  if (fb_is_grid(&w)) {
    words[piece] = codes.x;
    if (!(first & (wide.blocksize - 1)))
      part(FB_SCALES)[first >> (wide.blocksize == 16 ? 4 : 5)] = uint8_t(__uint_as_float(codes.y));
  } else if (fb_is_4bit(&wide)) {
    words[piece] = __byte_perm(codes.x | codes.x >> 4, codes.y | codes.y >> 4, 0x6420);
  } else {
    const uint32_t lowest = uint8_t(int(w.format.levels[0])) * 0x01010101u;
    reinterpret_cast<uint2*>(words)[piece] = {__vadd4(codes.x, lowest), __vadd4(codes.y, lowest)};
  }
}

__global__ __launch_bounds__(kThreads) void widen(const __grid_constant__ Reader reader,
                                                  const __grid_constant__ fb_weight wide) {
  const int64_t count = fb_element_count(&reader.w) / kPiece;
  const bool is_grid = fb_is_grid(&reader.w);
  auto piece = [](int step) {
    return (int64_t(blockIdx.x) * kSteps + step) * kThreads + threadIdx.x;
  };
  await_inputs();
  uint3 planes[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; step++)
    if (!is_grid) planes[step] = reader.planes_at(fb_min(piece(step), count - 1) * kPiece);
#pragma unroll
  for (int step = 0; step < kSteps; step++)
    if (piece(step) < count)
      store(reader.w, wide, piece(step),
            is_grid ? reader.codes_at(piece(step) * kPiece) : reader.merged(planes[step]));
}

__global__ __launch_bounds__(kThreads) void widen_scales(const uint8_t* from, uint16_t* to,
                                                         int64_t count) {
  const int64_t at = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (at < count) to[at] = (from[at] | from[at] << 4) & 0x0f0f;
}

}  // namespace

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const fb_weight& w = *plan->weight;
  auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  auto grid = [](int64_t count) { return unsigned(fb_ceil_div(count, kThreads)); };
  const Wide wide(w, address(operands->workspace));
  for (const fb_part part : {FB_SCALES, FB_MINS})
    if (w.format.scales == FB_U4 && (part == FB_SCALES || w.format.mins))
      FB_TRY(launch<widen_scales>(context, grid(fb_block_count(&w) / 2), kThreads, 0,
                                  reinterpret_cast<const uint8_t*>(w.parts[part]),
                                  reinterpret_cast<uint16_t*>(wide.weight.parts[part]),
                                  fb_block_count(&w) / 2));
  FB_TRY(start_early<widen>(context, grid(fb_ceil_div(fb_element_count(&w), kSteps * kPiece)),
                            kThreads, 0, Reader(w), wide.weight));
  fb_plan inner = *plan;
  inner.weight = &wide.weight, inner.kernel = plan->tuning[kInnerKernel];
  inner.workspace_bytes -= wide.bytes;
  return fb_multiply(&inner, address(operands->x), address(operands->bias),
                     address(operands->offsets), address(operands->y),
                     address(operands->workspace) + wide.bytes, context->stream);
}

}  // namespace fb::widened
