// Decodes trellis codes in blocks of 128 x 128, to the bits that hadamard_tasks.h gives.
//
// A thread block takes one. Each warp decodes a column of its tiles, which leaves a lane 16 rows of
// the same four columns, so four passes of the transform down are in registers. Shared memory then
// brings it the eight rows of the other three. A warp ends with whole rows, and transforms along.
#include "common/hadamard.h"
#include "gpu/overlap.cuh"
#include "gpu/trellis.cuh"

namespace fb {
namespace {

constexpr int kSide = FB_LARGEST_ROTATION, kTiles = kSide / FB_TILE;
constexpr int kThreads = kTiles * kLanes;

FB_DEVICE uint32_t sum_of_bytes(uint32_t x, uint32_t more) {
#if __CUDA_ARCH__ >= 610
  return __dp4a(x, 0x01010101u, more);
#else
  return (FB_BYTE_PAIRS(x) * 0x10001u >> 16) + more;
#endif
}

template <int kCount>
FB_DEVICE void rotate_down(int (&rows)[kCount][4]) {
#pragma unroll
  for (int stride = 1; stride < kCount; stride *= 2)
#pragma unroll
    for (int i = 0; i < 4 * kCount; i++) {
      if (i / 4 & stride) continue;
      const int upper = rows[i / 4][i % 4], lower = rows[i / 4 + stride][i % 4];
      rows[i / 4][i % 4] = upper + lower, rows[i / 4 + stride][i % 4] = upper - lower;
    }
}

// Of two states, in FB_LEVEL_UNITS. Converting to or from an integer takes as long as four other
// instructions, so floats whose mantissas are the integers stand in for both.
template <bool kMul1>
FB_DEVICE int2 integer_levels(fb_number codebook, uint32_t first, uint32_t second) {
  auto level = [&](uint32_t state) {
    if (!kMul1) return fb_trellis_level(codebook, state);
    const uint32_t sum = sum_of_bytes(state * FB_MUL1_FACTOR, __float_as_uint(0x1p23f));
    return fmaf(__uint_as_float(sum), FB_MUL1_STEP, FB_MUL1_LOWEST - 0x1p23f * FB_MUL1_STEP);
  };
  auto integer = [](float value) {
    return __float_as_int(fmaf(value, FB_LEVEL_UNITS, 0x1.8p23f)) - __float_as_int(0x1.8p23f);
  };
  float2 levels = {level(first), level(second)};
  if (kMul1) levels = unpack_pair<Half>(pack_pair<Half>(levels.x, levels.y));
  return {integer(levels.x), integer(levels.y)};
}

template <bool kMul1>
__global__ __launch_bounds__(kThreads, 2) void dequantize(const FB_IN_PLACE fb_weight w, float gain,
                                                          void* out, fb_dtype dtype) {
  __shared__ __align__(16) int half_block[kSide / 2][kSide + 8];  // padded against bank conflicts
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const uint32_t section_rows = uint32_t(fb_section_rows(&w)), tile_bytes = 4 * w.format.tile_words;
  const uint32_t across = uint32_t(fb_ceil_div(w.cols, kSide)),
                 down = (section_rows + kSide - 1) / kSide;
  const uint32_t band = blockIdx.x / across, left = blockIdx.x % across * kSide;
  const uint32_t section = band / down, top = band % down * kSide;

  // Little else could hide the wait for the scales.
  auto prefetch = [&](fb_part part, int64_t index) {
    prefetch_l1(reinterpret_cast<const char*>(w.parts[part]) +
                index * fb_number_bytes(w.format.scales));
  };
  prefetch(FB_INPUT_SCALES, section * w.cols + fb_min(left + 4 * lane, w.cols - 1));
  prefetch(FB_SCALES, int64_t(section) * section_rows + min(top + 4 * lane, section_rows - 1));

  const LaneStates<3> states(lane, w.format.tile_words);
  const uint8_t* ring =
      reinterpret_cast<const uint8_t*>(w.parts[FB_CODES]) +
      (uint64_t(band) * across * kTiles * kTiles + left / FB_TILE + warp) * tile_bytes;
  const fb_number codebook = kMul1                              ? FB_TRELLIS_MUL1
                             : w.format.codes == FB_TRELLIS_MCG ? FB_TRELLIS_MCG
                                                                : FB_TRELLIS_3INST;
  int levels[2 * kTiles][4];  // of rows 8i + lane / 4
#pragma unroll
  for (int tile = 0; tile < kTiles; tile++, ring += across * kTiles * tile_bytes)
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int2 two = integer_levels<kMul1>(codebook, states.at(ring, i), states.at(ring, i + 1));
      levels[2 * tile + i / 4][i % 4] = two.x, levels[2 * tile + i / 4][i % 4 + 1] = two.y;
    }
  rotate_down(levels);

  const int64_t col = left + 4 * lane;
  float scales[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (col < w.cols)
      scales[i] = load_any(reinterpret_cast<const void*>(w.parts[FB_INPUT_SCALES]),
                           dtype_of(w.format.scales), section * w.cols + col + i);
#pragma unroll 1
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int i = 0; i < kTiles; i++) {
      int2* to =
          reinterpret_cast<int2*>(&half_block[8 * i + lane / 4][warp * FB_TILE + lane % 4 * 2]);
      to[0] = {levels[i][0], levels[i][1]}, to[4] = {levels[i][2], levels[i][3]};
#pragma unroll
      for (int j = 0; j < 4; j++) levels[i][j] = levels[kTiles + i][j];
    }
    const uint32_t first = top + half * kSide / 2 + 8 * warp;
    const int64_t row = int64_t(section) * section_rows + first;
    const float row_scale = first + lane % 8 < section_rows
                                ? FB_MUL(load_any(reinterpret_cast<const void*>(w.parts[FB_SCALES]),
                                                  dtype_of(w.format.scales), row + lane % 8),
                                         gain)
                                : 0;
    __syncthreads();
    int rows[8][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int4 four = *reinterpret_cast<int4*>(&half_block[8 * warp + i][4 * lane]);
      rows[i][0] = four.x, rows[i][1] = four.y, rows[i][2] = four.z, rows[i][3] = four.w;
    }
    __syncthreads();
    rotate_down(rows);
    float values[8][4];
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) values[i][j] = float(rows[i][j]) * (1 / FB_LEVEL_UNITS);
      hadamard(values[i], kSide);
      const float scale = shuffle(row_scale, i);
#pragma unroll
      for (int j = 0; j < 4; j++) values[i][j] = FB_MUL(FB_MUL(values[i][j], scales[j]), scale);
    }
    // A branch and an address for each row would be a ninth of all the instructions.
    auto store = [&](auto* elements, fb_dtype known) {
      elements += row * w.cols + col;
#pragma unroll
      for (int i = 0; i < 8; i++, elements += w.cols)
        if (first + i < section_rows)
          store_four(elements, known, 0, {values[i][0], values[i][1], values[i][2], values[i][3]});
    };
    if (col >= w.cols) continue;
    if (dtype == FB_FLOAT32)
      store(static_cast<float*>(out), FB_FLOAT32);
    else if (dtype == FB_FLOAT16)
      store(static_cast<uint16_t*>(out), FB_FLOAT16);
    else
      store(static_cast<uint16_t*>(out), FB_BFLOAT16);
  }
}

}  // namespace

fb_status dequantize_trellis(const fb_context* context, const fb_weight* weight, void* out,
                             fb_dtype dtype) {
  const fb_weight levels = fb_levels_of(weight, 0);
  const unsigned grid =
      unsigned(fb_element_count(&levels) * weight->format.sections / (kSide * kSide));
  const float gain = fb_rotation_gain(weight);
  return weight->format.codes == FB_TRELLIS_MUL1
             ? launch<dequantize<true>>(context, grid, kThreads, 0, *weight, gain, out, dtype)
             : launch<dequantize<false>>(context, grid, kThreads, 0, *weight, gain, out, dtype);
}

}  // namespace fb
