// The interpreter inside the prologue that rounds x to 8 bits, for aligned rows of floats. A thread
// has a strip of four vectors, so decoding an instruction costs little beside moving its operand.
#pragma once

#include "gpu/layers/interpreter.cuh"

namespace fb::layers::interpreter {

constexpr int kStripVectors = 4;
constexpr int kStripElements = kStripVectors * kVector;
constexpr int kMostStripInstructions = 32;
constexpr int kResidentStrips = 512;  // on an SM
constexpr int kStripSlots = 4;        // the last ones, which records take first

inline bool fits_strip(const fb_program& program, const fb_instruction& now) {
  if (now.opcode >= FB_OP_SUM) return now.opcode != FB_OP_AMAX;
  if (now.opcode > FB_OP_MUL && now.opcode != FB_OP_STORE) return false;
  if (now.function && !fb_is_sigmoidal(now.function)) return false;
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

// An operand's load would wait for the one before, so those that come from memory are asked for.
FB_DEVICE void prefetch_strip(const fb_instruction* code, int count, const StripPlace& place) {
#pragma unroll 1
  for (int i = 0; place.count && i < count; i++) {
    const fb_strided& array = code[i].array;
    if (code[i].place != FB_ARRAY || code[i].opcode >= FB_OP_STORE || !array.strides[2]) continue;
    const char* first = place.address(array);
    const int apart = place.step * array.strides[3] * fb_dtype_bytes(fb_dtype(array.element));
#pragma unroll
    for (int v = 0; v < kStripVectors; v++)
      if (v < place.count) prefetch_l2(first + v * apart);
  }
}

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

FB_DEVICE void load_strip(const fb_strided& array, const StripPlace& place, Strip& values) {
  const char* first = place.count ? place.address(array) : at<char>(array.address);
  if (!array.strides[3]) {
    const float value = load_any(first, fb_dtype(array.element), 0);
#pragma unroll
    for (float& each : values) each = value;
  } else if (array.element == FB_BFLOAT16) {
    load_strip<BFloat>(first, place.step, place.count, values);
  } else if (array.element == FB_FLOAT16) {
    load_strip<Half>(first, place.step, place.count, values);
  } else {
    load_strip<float>(first, place.step, place.count, values);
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

FB_DEVICE void combine_strips(const fb_instruction& now, Strip& a, Strip& b) {
  if (const float constant = now.constant; constant != 0) {
#pragma unroll
    for (float& value : b) value += constant;
  }
  // With the function known, the choices inside fold away.
  if (now.function == FB_SILU) apply_sigmoidal(FB_SILU, b);
  if (now.function == FB_GELU_TANH) apply_sigmoidal(FB_GELU_TANH, b);
  if (now.function == FB_SIGMOID) apply_sigmoidal(FB_SIGMOID, b);
  auto each = [&](auto operation) {
#pragma unroll
    for (int i = 0; i < kStripElements; i++) a[i] = operation(a[i], b[i]);
  };
  const float sign = now.opcode == FB_OP_SUB ? -1 : 1;
  if (now.opcode == FB_OP_LOAD)
    each([](float, float y) { return y; });
  else if (now.opcode == FB_OP_MUL)
    each([](float x, float y) { return x * y; });
  else if (now.opcode == FB_OP_SUB_FROM)
    each([](float x, float y) { return y - x; });
  else
    each([=](float x, float y) { return fmaf(y, sign, x); });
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
      Strip b;
      if (now.place == FB_ARRAY) {
        load_strip(now.array, place, b);
      } else if (now.place == FB_SLOT) {
        load_strip<float>(slot, kVector, kStripVectors, b);
      } else {
#pragma unroll
        for (int e = 0; e < kStripElements; e++) b[e] = now.place == FB_ZERO ? 0 : a[e];
      }
      combine_strips(now, a, b);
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
