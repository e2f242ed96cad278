// The few things that CUDA and HIP spell differently. Outside nvidia/, kernels use only these, the
// common kernel language and `gpu(Name)` for the runtime's names.
#pragma once

#include <stdint.h>

#ifdef FB_HIP
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define gpu(name) hip##name
#else
#include <cuda_runtime.h>
#define gpu(name) cuda##name
#endif

#define FB_DEVICE __device__ __forceinline__

// Whether the kernels that need sm_90a are in this library.
#if !defined(FB_HIP) && __CUDACC_VER_MAJOR__ >= 12
#define FB_WITH_WGMMA 1
#else
#define FB_WITH_WGMMA 0
#endif

// A kernel parameter whose address may be taken without a copy being made.
#if !defined(FB_HIP) && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700)
#define FB_IN_PLACE __grid_constant__
#else
#define FB_IN_PLACE
#endif

namespace fb {

// Kernels work in groups of 32 lanes. A 64-lane wave is two of them.
constexpr int kLanes = 32;

#ifdef FB_HIP
constexpr auto kAttributeSmCount = hipDeviceAttributeMultiprocessorCount;
constexpr auto kAttributeMajor = hipDeviceAttributeComputeCapabilityMajor;
constexpr auto kAttributeMinor = hipDeviceAttributeComputeCapabilityMinor;
constexpr auto kAttributeSharedPerBlock = hipDeviceAttributeMaxSharedMemoryPerBlock;
constexpr auto kAttributeMemoryKilohertz = hipDeviceAttributeMemoryClockRate;
constexpr auto kAttributeMemoryBusBits = hipDeviceAttributeMemoryBusWidth;

inline hipError_t allocate_pinned(void** address, size_t bytes) {
  return hipHostMalloc(address, bytes, hipHostMallocPortable | hipHostMallocMapped);
}
inline hipError_t free_pinned(void* address) { return hipHostFree(address); }

template <class T>
FB_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor(value, mask, kLanes);
}
// Callers rely on `lane` being taken modulo 32, as CUDA does. Not every HIP release does so.
template <class T>
FB_DEVICE T shuffle(T value, int lane) {
  return __shfl(value, lane & (kLanes - 1), kLanes);
}

template <class Vector>
FB_DEVICE void store_whole(Vector* global, Vector value) {
  *global = value;
}

FB_DEVICE float quick_exp2(float value) { return exp2f(value); }

FB_DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
FB_DEVICE uint16_t float_to_half(float value) {
#ifdef __AMDGCN__
  // Or a product before this merges with it into v_fma_mixlo_f16, which may round differently.
  asm("" : "+v"(value));
#endif
  return __half_as_ushort(__float2half_rn(value));
}
#else
constexpr auto kAttributeSmCount = cudaDevAttrMultiProcessorCount;
constexpr auto kAttributeMajor = cudaDevAttrComputeCapabilityMajor;
constexpr auto kAttributeMinor = cudaDevAttrComputeCapabilityMinor;
constexpr auto kAttributeSharedPerBlock = cudaDevAttrMaxSharedMemoryPerBlockOptin;
constexpr auto kAttributeMemoryKilohertz = cudaDevAttrMemoryClockRate;
constexpr auto kAttributeMemoryBusBits = cudaDevAttrGlobalMemoryBusWidth;

inline cudaError_t allocate_pinned(void** address, size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
}
inline cudaError_t free_pinned(void* address) { return cudaFreeHost(address); }

// All 32 lanes of the group must take part in a shuffle.
template <class T>
FB_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
template <class T>
FB_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

// nvcc splits a plain store of floats that a loop carries into one for each, four times as slow.
template <class Vector>
FB_DEVICE void store_whole(Vector* global, Vector value) {
  __stwb(global, value);
}

// One instruction, since it leaves out subnormal results.
FB_DEVICE float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FB_DEVICE float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
FB_DEVICE uint16_t float_to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Two floats rounded to nearest even, `low` in the low 16 bits.
#if !defined(FB_HIP) && __CUDA_ARCH__ >= 800
FB_DEVICE uint32_t floats_to_halves(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
FB_DEVICE uint32_t floats_to_bfloats(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#else
FB_DEVICE uint32_t floats_to_halves(float low, float high) {
  return float_to_half(low) | uint32_t(float_to_half(high)) << 16;
}
FB_DEVICE uint32_t floats_to_bfloats(float low, float high) {
  auto round = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}
#endif

}  // namespace fb
