// What the interpreter's kernels share. A thread has `width` adjacent elements of a row, so the
// accumulator is in registers. Where a program takes whole rows, a row belongs to a power of two of
// lanes or to the whole block.
#pragma once

#include "gpu/layers/layers.cuh"

namespace fb::layers::interpreter {

constexpr int kMostThreads = FB_MOST_ROW / kVector;

// How a program's elements are dealt to threads.
struct Deal {
  uint32_t shape[FB_AXES];
  uint32_t row_threads, rows;

  Deal() = default;
  Deal(const fb_program& program, bool takes_rows, int width, unsigned block)
      : row_threads(uint32_t(fb_ceil_div(program.shape[3], width))),
        rows(uint32_t(fb_program_rows(&program))) {
    for (int axis = 0; axis < FB_AXES; axis++) shape[axis] = program.shape[axis];
    if (!takes_rows) return;
    if (row_threads > kLanes) row_threads = block;
    while (row_threads <= kLanes && (row_threads & (row_threads - 1))) row_threads++;
  }

  unsigned blocks(unsigned block) const {
    return unsigned(fb_ceil_div(int64_t(rows) * row_threads, block));
  }
};

// The block that a program would like. Few blocks are better, since a product that follows cannot
// start on an SM that holds one.
inline unsigned block_for(const fb_program& program, bool takes_rows, int width) {
  if (takes_rows && program.shape[3] > kLanes * width)
    return unsigned(fb_round_up(fb_ceil_div(program.shape[3], width), kLanes));
  const Deal deal(program, takes_rows, width, 0);
  return unsigned(fb_min(fb_round_up(int64_t(deal.rows) * deal.row_threads, kLanes), 256));
}

// A thread's elements. One that has none still takes part in reductions.
template <int kWidth>
struct Seat {
  uint32_t index[FB_AXES];
  int count;

  FB_DEVICE Seat(const Deal& deal, uint32_t block) {
    const uint32_t thread = block * blockDim.x + threadIdx.x, row = thread / deal.row_threads;
    const uint32_t upper = row / deal.shape[2];
    index[0] = upper / deal.shape[1], index[1] = upper - index[0] * deal.shape[1];
    index[2] = row - upper * deal.shape[2];
    index[3] = (thread - row * deal.row_threads) * kWidth;
    count = row < deal.rows ? max(0, min(kWidth, int(deal.shape[3] - index[3]))) : 0;
  }

  FB_DEVICE int64_t offset(const fb_strided& array) const {
    return fb_offset_of(&array, int(index[0]), int(index[1]), int(index[2]), int(index[3]));
  }
};

FB_DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }

// Every thread of the block calls this together. `partial` is free again after the next barrier.
template <bool kSum>
FB_DEVICE float over_row(float value, int row_threads, float (&partial)[kLanes]) {
  auto over_lanes = [](float x, int width) {
    for (int mask = width / 2; mask; mask /= 2)
      x = kSum ? x + shuffle_xor(x, mask) : larger(x, shuffle_xor(x, mask));
    return x;
  };
  if (row_threads <= kLanes) return over_lanes(value, row_threads);
  const unsigned lane = threadIdx.x % kLanes;
  value = over_lanes(value, kLanes);
  if (!lane) partial[threadIdx.x / kLanes] = value;
  __syncthreads();
  return over_lanes(lane < blockDim.x / kLanes ? partial[lane] : kSum ? 0 : -INFINITY, kLanes);
}

template <class T, int kWidth>
FB_DEVICE void round_vector(float (&values)[kWidth]) {
#pragma unroll
  for (int i = 0; i < kWidth; i += 2) {
    const float2 pair = unpack_pair<T>(pack_pair<T>(values[i], values[(i + 1) % kWidth]));
    values[i] = pair.x, values[(i + 1) % kWidth] = pair.y;
  }
}

template <int kWidth>
FB_DEVICE void apply_sigmoidal(int function, float (&values)[kWidth]) {
  const float linear = -kLog2e * fb_linear_term(function);
  const float cubic = -kLog2e * fb_cubic_term(function);
#pragma unroll
  for (float& x : values) {
    const float power = x * (function == FB_GELU_TANH ? fmaf(cubic * x, x, linear) : linear);
    x = __fdividef(function == FB_SIGMOID ? 1 : x, 1 + quick_exp2(power));
  }
}

// With one element, a thread's partner is the next lane.
template <int kWidth>
FB_DEVICE void turn_pairs(float (&values)[kWidth]) {
  if constexpr (kWidth == 1) {
    values[0] = shuffle_xor(values[0], 1) * (threadIdx.x % 2 ? 1 : -1);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const float first = values[i];
      values[i] = -values[i + 1], values[i + 1] = first;
    }
  }
}

inline bool has_short_offsets(const fb_program& program, const fb_strided& array) {
  double last = 0;
  for (int axis = 0; axis < FB_AXES; axis++)
    last += fabs(1.0 * array.strides[axis]) * program.shape[axis];
  return last <= INT32_MAX;
}

inline bool is_in_vectors(const fb_strided& array) {
  return array.strides[3] == 1 && array.address % 16 == 0 &&
         (array.strides[0] | array.strides[1] | array.strides[2]) % kVector == 0;
}

template <int kWidth>
FB_DEVICE void reduce(int opcode, float constant, int row_threads, int cols, int count,
                      float (&a)[kWidth], float (&partial)[kLanes]) {
  float found = opcode == FB_OP_AMAX ? -INFINITY : 0;
  if (opcode == FB_OP_AMAX) {
#pragma unroll
    for (int i = 0; i < kWidth; i++) found = i < count ? larger(found, a[i]) : found;
    found = over_row<false>(found, row_threads, partial);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; i++)
      found += i >= count ? 0 : opcode == FB_OP_NORM ? a[i] * a[i] : a[i];
    found = over_row<true>(found, row_threads, partial);
    found = opcode == FB_OP_SUM ? found * constant : __fdividef(found, cols);
  }
  const float factor = rsqrtf(found + constant);
#pragma unroll
  for (float& x : a)
    x = opcode == FB_OP_NORM ? x * factor : opcode == FB_OP_CENTER ? x - found : found;
}

template <int kWidth>
FB_DEVICE void combine(int opcode, float (&a)[kWidth], const float (&b)[kWidth]) {
  auto each = [&](auto operation) {
#pragma unroll
    for (int i = 0; i < kWidth; i++) a[i] = operation(a[i], b[i]);
  };
  switch (opcode) {
    case FB_OP_ADD:
      return each([](float x, float y) { return x + y; });
    case FB_OP_SUB:
      return each([](float x, float y) { return x - y; });
    case FB_OP_SUB_FROM:
      return each([](float x, float y) { return y - x; });
    case FB_OP_MUL:
      return each([](float x, float y) { return x * y; });
    case FB_OP_DIV:
      return each([](float x, float y) { return x / y; });
    case FB_OP_DIV_INTO:
      return each([](float x, float y) { return y / x; });
    case FB_OP_MAX:
      return each([](float x, float y) { return larger(x, y); });
    case FB_OP_MIN:
      return each([](float x, float y) { return x < y || x != x ? x : y; });
    default:
      return each([](float, float y) { return y; });
  }
}

// Launches it if it is a chain, which is faster than interpreting it.
bool start_chain(const fb_context* context, const fb_program& program, const fb_instruction* code,
                 fb_status* status);
// Likewise if its rows are whole vectors.
bool start_large(const fb_context* context, const fb_program& program, const fb_instruction* code,
                 fb_status* status);

}  // namespace fb::layers::interpreter
