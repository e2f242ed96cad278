// The interpreter inside the prologue that rounds x to 8 bits, for aligned rows of floats. A thread
// has a strip of four vectors, so decoding an instruction costs little beside moving its operand.
#pragma once

#include "gpu/layers/interpreter.cuh"

namespace fb::layers::interpreter {

constexpr int kStripVectors = 4;
constexpr int kStripElements = kStripVectors * kVector;
constexpr int kMostStripInstructions = 32;
constexpr int kResidentStrips = 1024;  // on an SM
constexpr int kStripSlots = 4;         // the last ones, which records take first

inline bool fits_strip(const fb_program& program, const fb_instruction& now) {
  if (now.opcode >= FB_OP_SUM) return now.opcode != FB_OP_AMAX;
  if (now.opcode > FB_OP_MUL && now.opcode != FB_OP_STORE) return false;
  if (now.function && !fb_is_sigmoidal(now.function)) return false;
  const bool is_strip = now.place == FB_SLOT || (now.place == FB_ARRAY && now.array.strides[3]);
  const bool may_apply = now.opcode == FB_OP_MUL && is_strip;
  if (now.opcode != FB_OP_LOAD && (now.place == FB_ACCUMULATOR || (now.function && !may_apply)))
    return false;
  if (now.place != FB_ARRAY)
    return now.place != FB_SLOT || now.index >= FB_MOST_SLOTS - kStripSlots;
  const fb_strided& array = now.array;
  return array.element <= FB_BFLOAT16 && has_short_offsets(program, array) &&
         (!array.strides[3] || is_in_vectors(array));
}

// Whether run_strip can run it.
inline bool fits_strips(const fb_program& program, const fb_instruction* code) {
  for (int i = 0; i < program.count; i++)
    if (!fits_strip(program, code[i])) return false;
  return program.shape[3] % kVector == 0 && program.count <= kMostStripInstructions;
}

// An elementwise program comes as one long row. This cuts it into rows of `cols`, if it can.
inline void fold_into_rows(fb_program& program, fb_instruction* code, int cols) {
  if (fb_program_rows(&program) > 1 || program.shape[3] % cols ||
      fb_takes_rows(code, program.count))
    return;
  program.shape[2] = program.shape[3] / cols, program.shape[3] = cols;
  for (int i = 0; i < program.count; i++)
    code[i].array.strides[2] = code[i].array.strides[3] * cols;
}

struct StripPlace {
  uint32_t index[FB_AXES - 1];
  int first, step;  // the columns at which its vectors start
  int count;        // of those that exist

  FB_DEVICE StripPlace(const uint32_t (&shape)[FB_AXES], uint32_t row, int first, int step,
                       bool exists = true)
      : index{0, 0, row}, first(first), step(step), count(0) {
    if (shape[0] * shape[1] > 1) {
      const uint32_t upper = row / shape[2];
      index[0] = upper / shape[1], index[1] = upper - index[0] * shape[1];
      index[2] = row - upper * shape[2];
    }
#pragma unroll
    for (int v = 0; v < kStripVectors; v++) count += exists && first + v * step < int(shape[3]);
  }

  // Offsets fit in 31 bits.
  FB_DEVICE char* address(const fb_strided& array) const {
    const int offset = index[0] * array.strides[0] + index[1] * array.strides[1] +
                       index[2] * array.strides[2] + first * array.strides[3];
    return at<char>(array.address, int64_t(offset) * fb_dtype_bytes(fb_dtype(array.element)));
  }
};

using Strip = float[kStripElements];

// A vector that does not exist repeats the first, so that no load has a branch.
template <class T>
FB_DEVICE void load_strip(const void* first, int step, int count, Strip& values) {
#pragma unroll
  for (int v = 0; v < kStripVectors; v++) {
    float vector[kVector];
    load_vector(static_cast<const T*>(first) + (v < count ? v * step : 0), vector);
#pragma unroll
    for (int i = 0; i < kVector; i++) values[v * kVector + i] = vector[i];
  }
}

template <class T>
FB_DEVICE void store_strip(void* first, int step, int count, const Strip& values) {
#pragma unroll
  for (int v = 0; v < kStripVectors; v++) {
    float vector[kVector];
#pragma unroll
    for (int i = 0; i < kVector; i++) vector[i] = values[v * kVector + i];
    if (v < count) store_vector(static_cast<T*>(first) + v * step, vector);
  }
}

FB_DEVICE void store_strip(const fb_strided& array, const StripPlace& place, const Strip& values) {
  char* first = place.address(array);
  if (!array.strides[3]) {
    if (place.count && !place.first) store_any(first, fb_dtype(array.element), 0, values[0]);
  } else if (array.element == FB_BFLOAT16) {
    store_strip<BFloat>(first, place.step, place.count, values);
  } else if (array.element == FB_FLOAT16) {
    store_strip<Half>(first, place.step, place.count, values);
  } else {
    store_strip<float>(first, place.step, place.count, values);
  }
}

FB_DEVICE void reduce_strip(const fb_instruction& now, const StripPlace& place, int row_threads,
                            int cols, float (&partial)[kLanes], Strip& a) {
  const int opcode = now.opcode;
  float sums[kStripVectors] = {}, total = 0;
  if (opcode == FB_OP_NORM) {
#pragma unroll
    for (int i = 0; i < kStripElements; i++)
      sums[i / kVector] = fmaf(a[i], a[i], sums[i / kVector]);
  } else {
#pragma unroll
    for (int i = 0; i < kStripElements; i++) sums[i / kVector] += a[i];
  }
#pragma unroll
  for (int v = 0; v < kStripVectors; v++) total += v < place.count ? sums[v] : 0;
  total = over_row<true>(total, row_threads, partial);
  if (opcode == FB_OP_SUM) {
#pragma unroll
    for (float& x : a) x = total * now.constant;
    return;
  }
  const float mean = __fdividef(total, cols);
  const float factor = opcode == FB_OP_NORM ? rsqrtf(mean + now.constant) : 1;
  const float addend = opcode == FB_OP_NORM ? -0.0f : -mean;
#pragma unroll
  for (float& x : a) x = fmaf(x, factor, addend);
}

// An operand stays packed until each vector is used, so that two blocks fit an SM's registers.
template <class T, class Operation>
FB_DEVICE void combine_with(const char* first, int step, int count, Strip& a, Operation operation) {
  constexpr int kWords = kVector * sizeof(T) / 16, kAtOnce = kStripVectors / kWords;
#pragma unroll
  for (int start = 0; start < kStripVectors; start += kAtOnce) {
    uint4 packed[kAtOnce][kWords];
#pragma unroll
    for (int v = start; v < start + kAtOnce; v++)
#pragma unroll
      for (int i = 0; i < kWords; i++)
        packed[v - start][i] =
            reinterpret_cast<const uint4*>(first + (v < count ? v * step * int(sizeof(T)) : 0))[i];
#pragma unroll
    for (int v = start; v < start + kAtOnce; v++) {
      float b[kVector];
      load_vector(reinterpret_cast<const T*>(packed[v - start]), b);
      operation(a + v * kVector, b);
    }
  }
}

// As apply_sigmoidal, in one body for the three functions.
struct Sigmoidal {
  float linear, cubic;
  bool is_bare;

  FB_DEVICE explicit Sigmoidal(int function)
      : linear(-kLog2e * fb_linear_term(function)),
        cubic(function == FB_GELU_TANH ? -kLog2e * fb_cubic_term(function) : 0),
        is_bare(function == FB_SIGMOID) {}

  FB_DEVICE float operator()(float x) const {
    const float slope = cubic ? fmaf(cubic * x, x, linear) : linear;
    return __fdividef(is_bare ? 1 : x, 1 + quick_exp2(x * slope));
  }
};

// A function is applied only by a load, or by a product with an array or a slot.
FB_DEVICE void combine_strip(const fb_instruction& now, const StripPlace& place, const float* slot,
                             Strip& a) {
  const int opcode = now.opcode;
  const bool is_array = now.place == FB_ARRAY;
  const float constant = now.constant ? now.constant : -0.0f, sign = opcode == FB_OP_SUB ? -1 : 1;
  const char* first = !is_array     ? reinterpret_cast<const char*>(slot)
                      : place.count ? place.address(now.array)
                                    : at<char>(now.array.address);
  const int element = is_array ? now.array.element : FB_FLOAT32;
  auto each = [&](auto operation) {
    auto on_vector = [&](float* x, const float (&b)[kVector]) {
#pragma unroll
      for (int i = 0; i < kVector; i++) x[i] = operation(x[i], b[i]);
    };
    if (element == FB_BFLOAT16)
      combine_with<BFloat>(first, place.step, place.count, a, on_vector);
    else if (element == FB_FLOAT16)
      combine_with<Half>(first, place.step, place.count, a, on_vector);
    else
      combine_with<float>(first, is_array ? place.step : kVector,
                          is_array ? place.count : kStripVectors, a, on_vector);
  };
  if (now.place == FB_ZERO || (is_array && !now.array.strides[3])) {
    const float b = (is_array ? load_any(first, fb_dtype(element), 0) : 0) + now.constant;
    const float factor = opcode == FB_OP_MUL ? b : opcode == FB_OP_SUB_FROM ? -1 : 1;
    const float addend = opcode == FB_OP_MUL ? -0.0f : sign * b;
#pragma unroll
    for (float& x : a) x = opcode == FB_OP_LOAD ? b : fmaf(x, factor, addend);
  } else if (opcode == FB_OP_LOAD) {
    if (now.place != FB_ACCUMULATOR) each([](float, float y) { return y; });
    if (now.constant) {
#pragma unroll
      for (float& x : a) x += constant;
    }
  } else if (opcode != FB_OP_MUL) {
    const float own = opcode == FB_OP_SUB_FROM ? -1 : 1;
    each([=](float x, float y) { return fmaf(x, own, fmaf(y, sign, sign * constant)); });
  } else if (!now.function) {
    each([=](float x, float y) { return x * (y + constant); });
  } else {
    const Sigmoidal function(now.function);
    each([=](float x, float y) { return x * function(y + constant); });
  }
  if (opcode == FB_OP_LOAD && now.function == FB_GELU_TANH) {
    apply_sigmoidal(FB_GELU_TANH, a);
  } else if (opcode == FB_OP_LOAD && now.function) {
    apply_sigmoidal(now.function == FB_SILU ? FB_SILU : FB_SIGMOID, a);
  }
}

// Leaves the accumulator in `a`, with anything in the vectors that do not exist. The whole block
// calls this together if the program takes rows. A store with no address only rounds.
FB_DEVICE void run_strip(const fb_instruction* code, int count, const StripPlace& place,
                         int row_threads, int cols, Strip& a) {
  __shared__ float partial[2][kLanes];
  alignas(16) float slots[kStripSlots][kStripElements];
  int reductions = 0;
#pragma unroll
  for (float& value : a) value = 0;
#pragma unroll 1
  for (int i = 0; i < count; i++) {
    const fb_instruction& now = code[i];
    float* slot = slots[unsigned(now.index) % kStripSlots];
    if (now.opcode < FB_OP_STORE) {
      combine_strip(now, place, slot, a);
    } else if (now.opcode == FB_OP_TURN) {
      turn_pairs(a);
    } else if (now.opcode != FB_OP_STORE) {
      reduce_strip(now, place, row_threads, cols, partial[reductions++ % 2], a);
    } else if (now.place == FB_SLOT) {
      store_strip<float>(slot, kVector, kStripVectors, a);
    } else if (now.array.address) {
      store_strip(now.array, place, a);
    }
    if (now.rounding == FB_FLOAT16) round_vector<Half>(a);
    if (now.rounding == FB_BFLOAT16) round_vector<BFloat>(a);
  }
}

}  // namespace fb::layers::interpreter
