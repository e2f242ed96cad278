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

// fb_factors_at for GGUF's k-quants, in a tenth of the instructions.
FB_DEVICE bool is_k_quant(const Reader& reader) {
  const fb_format& f = reader.w.format;
  return f.nested == FB_F16 && !f.nested_divides && !f.zero_points && reader.nested_shift >= 0 &&
         (f.scales == FB_U4 || f.scales == FB_U8 || f.scales == FB_I8);
}

FB_DEVICE fb_factors k_quant_factors(const Reader& reader, int64_t block) {
  const fb_weight& w = reader.w;
  const int is_nibble = w.format.scales == FB_U4;
  auto factor = [&](fb_part part, fb_part nested) {
    const int byte = reinterpret_cast<const uint8_t*>(w.parts[part])[block >> is_nibble];
    const int stored = is_nibble                  ? byte >> (block & 1) * 4 & 15
                       : w.format.scales == FB_I8 ? int8_t(byte)
                                                  : byte;
    return FB_MUL(float(stored),
                  fb_number_at(w.parts[nested], FB_F16, block >> reader.nested_shift, 0));
  };
  return {factor(FB_SCALES, FB_NESTED_SCALES), 0,
          w.format.mins ? factor(FB_MINS, FB_NESTED_MINS) : -0.0f};
}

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
  if (!kInPlanes) reader.fill(tables);
  for (int64_t tile = int64_t(blockIdx.x) * kTile; tile < count;
       tile += int64_t(gridDim.x) * kTile) {
    auto first_of = [&](int step) { return (step * kThreads + threadIdx.x) * kPiece; };
    const uint32_t length = uint32_t(fb_min(count - tile, kTile));
    uint3 codes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      const int64_t first = tile + min(first_of(step), length - kPiece);
      const uint2 wide = kInPlanes ? uint2{} : reader.codes_at(first);
      codes[step] = kInPlanes ? reader.planes_at(first) : uint3{wide.x, wide.y, 0};
    }
    fb_factors found = {};
    const bool is_usual = is_stream && is_k_quant(reader);
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (const uint32_t cell = i * kThreads + threadIdx.x; is_usual)
        factors[cell] =
            k_quant_factors(reader, (tile + min(cell * kCell, length - 1)) >> reader.block_shift);
#pragma unroll 1
    for (uint32_t cell = 2 * threadIdx.x; !is_usual && cell < 2 * threadIdx.x + 2; cell++) {
      const int64_t index = tile + min(cell * kCell, length - 1);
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
      if constexpr (kInPlanes) {
        // A byte as the mantissa of 2^23, since converting it or looking it up is slower.
        const uint2 bytes = reader.merged(codes[step]);
        const float* levels = w->format.levels;
#pragma unroll
        for (int i = 0; i < kPiece; i++) {
          const uint32_t bits = __byte_perm(i < 4 ? bytes.x : bytes.y, 0x4b000000, 0x7650 + i % 4);
          values[i] = levels[0] + (__uint_as_float(bits) - 0x1p23f) * (levels[1] - levels[0]);
        }
      } else {
        reader.look_up(tables, {codes[step].x, codes[step].y}, values);
      }
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] = fb_apply(values[i], mine, w->format.gain);
      if (first_of(step) < length) store_vector(out + tile + first_of(step), values);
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
