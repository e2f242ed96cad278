// PTX instructions of sm_75 and later. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "gpu/elements.cuh"

namespace fb {

// Has a value in its register at this point. The compiler can then neither move its use across
// wgmma's fence or wait, nor work it out again in each pass of a later loop.
FB_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FB_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
FB_DEVICE void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
FB_DEVICE void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) pin(values[i]);
}

// Stronger than `pin`, which ptxas does not see: it cannot know that this changes nothing.
FB_DEVICE uint32_t opaque(uint32_t value) {
  const uint32_t lane = threadIdx.x % kLanes;
  return shuffle(value + lane, lane) - lane;
}

FB_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// sm_80. Copies `valid` bytes and fills the rest of kBytes with zeros; with 0, nothing is read.
template <int kBytes>
FB_DEVICE void copy_async(uint32_t shared, const void* global, int valid = kBytes) {
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared),
                 "l"(global), "r"(valid)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared),
                 "l"(global), "n"(kBytes), "r"(valid)
                 : "memory");
}

FB_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still in flight.
template <int kPending>
FB_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FB_DEVICE void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

FB_DEVICE void prefetch_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// sm_90 and CUDA 12. The address and `bytes` are multiples of 16. Lanes take turns, slowly.
FB_DEVICE void prefetch_l2(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8i + r names row r of matrix i, and lane 4g + t
// receives elements 2t and 2t + 1 of row g, or of column g if transposed.
template <bool kTransposed = false>
FB_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t shared) {
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared)
                 : "memory");
}

// sm_80. Two 16-bit products. Before sm_90, bfloat16 has only the fused form, here adding -0.
template <class T>
FB_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  if constexpr (std::is_same_v<T, Half>)
    asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else
#if __CUDA_ARCH__ >= 900
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
#endif
  return product;
}

// sm_80. Two of a * b + c in 16 bits, each rounded once.
template <class T>
FB_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Half>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// sm_90. Two E4M3 numbers as float16.
FB_DEVICE uint32_t e4m3_pair(uint16_t two) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
  return halves;
}

// As __byte_perm, but a selector's fourth bit fills the byte with the sign of the one chosen.
FB_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// A load that brings the rest of its line to L2.
FB_DEVICE uint32_t load_word(const uint32_t* global) {
  uint32_t word;
  asm volatile("ld.global.L2::128B.b32 %0, [%1];" : "=r"(word) : "l"(global) : "memory");
  return word;
}

FB_DEVICE void load_words(const uint32_t* global, uint32_t& first, uint32_t& second) {
  asm volatile("ld.global.L2::128B.v2.b32 {%0,%1}, [%2];"
               : "=r"(first), "=r"(second)
               : "l"(global)
               : "memory");
}

// For __byte_perm, to take one half of each of two words.
constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;

// c (16 x 8) += a (16 x 16) @ b (16 x 8). Before sm_80 there is only Half, in two steps.
template <class T>
FB_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define FB_MMA(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>)
    FB_MMA("f16");
  else
    FB_MMA("bf16");
#undef FB_MMA
#elif __CUDA_ARCH__ >= 750
#pragma unroll
  for (int half = 0; half < 2; half++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// c (16 x 8) += a (16 x 32) @ b (32 x 8), in signed bytes.
FB_DEVICE void mma_bytes(uint32_t* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
#endif
}

// A kernel started by launch_overlapped may begin before the one ahead of it in the stream has
// ended. Until this returns it may set up shared memory and prefetch, but not load or store.
FB_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FB_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fb
