// What the kernels of a layer share. In a decode step each runs for a few microseconds, so what
// counts is its chain of dependent loads, and that it starts before the kernel ahead of it has
// ended.
#pragma once

#include <initializer_list>

#include "common/layers.h"
#include "gpu/device.cuh"
#include "gpu/elements.cuh"
#include "gpu/overlap.cuh"

namespace fb::layers {

fb_status attend_workspace(const fb_context* context, const fb_attention* a, int64_t* bytes);
fb_status attend(const fb_context* context, const fb_attention* a);
fb_status multiply_dense(const fb_context* context, const fb_dense* dense);
fb_status interpret(const fb_context* context, const fb_programs* programs);
fb_status convolve(const fb_context* context, const fb_convolution* convolution);
fb_status recur(const fb_context* context, const fb_recurrence* recurrence);
fb_status route(const fb_context* context, const fb_router* router);
fb_status dispatch(const fb_context* context, const fb_mixture* mixture);
fb_status combine(const fb_context* context, const fb_mixture* mixture);
fb_status pick(const fb_context* context, const fb_greedy* greedy);
fb_status sample(const fb_context* context, const fb_sampling* sampling);

constexpr int kVector = 8;  // elements that a thread moves at a time
constexpr float kLog2e = 1.44269504f;

// Takes the bitwise or of row lengths, and of addresses.
inline fb_status require_vectors(const char* what, int64_t lengths, uintptr_t addresses) {
  if (lengths % kVector == 0 && addresses % 16 == 0) return FB_OK;
  return fb_fail(FB_UNSUPPORTED, "%s: rows must be aligned multiples of %d elements", what,
                 kVector);
}

template <class T, class Address>
FB_DEVICE T* at(Address address, int64_t index = 0) {
  return reinterpret_cast<T*>(address) + index;
}

// Of an address that was read from memory, the compiler does not know that it is global.
template <class T, class Address>
FB_DEVICE T* global_at(Address address, int64_t index = 0) {
  T* first = at<T>(address);
#ifndef FB_HIP
  __builtin_assume(__isGlobal(first));
#endif
  return first + index;
}

template <class T>
FB_DEVICE float rounded(float value) {
  return to_float(from_float<T>(value));
}

FB_DEVICE void load_any_vector(uintptr_t array, fb_dtype dtype, int64_t index,
                               float (&values)[kVector]) {
  if (dtype == FB_FLOAT32)
    load_vector(at<float>(array, index), values);
  else if (dtype == FB_FLOAT16)
    load_vector(at<Half>(array, index), values);
  else
    load_vector(at<BFloat>(array, index), values);
}

FB_DEVICE void store_any_vector(uintptr_t array, fb_dtype dtype, int64_t index,
                                const float (&values)[kVector]) {
  if (dtype == FB_FLOAT32)
    store_vector(at<float>(array, index), values);
  else if (dtype == FB_FLOAT16)
    store_vector(at<Half>(array, index), values);
  else
    store_vector(at<BFloat>(array, index), values);
}

// Threads for a row, a vector to each.
inline unsigned threads_for(int64_t cols, int most) {
  return unsigned(fb_min(fb_round_up(cols / kVector, kLanes), most));
}

// The sum over a block of whole warps, for every thread. Each use in a kernel has its own kUse.
template <int kUse = 0, class T>
FB_DEVICE T block_sum(T value) {
  __shared__ T sums[kLanes];
  const unsigned lane = threadIdx.x % kLanes;
  value = lanes_sum(value);
  if (!lane) sums[threadIdx.x / kLanes] = value;
  __syncthreads();
  return lanes_sum(lane < blockDim.x / kLanes ? sums[lane] : T(0));
}

}  // namespace fb::layers
