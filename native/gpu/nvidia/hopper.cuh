// PTX instructions of sm_90a: barriers, TMA, clusters and wgmma.
// Device code that uses them goes inside `#if FB_HOPPER`.
#pragma once

#include <cuda.h>

#include "gpu/device.cuh"
#include "gpu/nvidia/ptx.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define FB_HOPPER 1
#else
#define FB_HOPPER 0
#endif

namespace fb {

// For a kernel's argument that starts with tensor maps. Under MSVC, cuda.h leaves them unaligned.
constexpr size_t kMapAlignment = alignof(CUtensorMap) > 64 ? alignof(CUtensorMap) : 64;

// Describes a row-major matrix of bytes, and the box that one copy moves. The address and
// `row_bytes` are multiples of 16. `box_bytes`, 64 or 128, is also the width of the swizzle: the
// 16-byte piece at offset o of the box lands at o ^ (o >> 3 & (box_bytes - 16)). Whatever lies
// outside the matrix arrives as zeros.
fb_status make_tensor_map(CUtensorMap* map, const void* address, int64_t rows, int64_t row_bytes,
                          int box_rows, int box_bytes);

// A swizzled box starts at a multiple of this in shared memory.
constexpr int kSwizzleAlignment = 1024;
constexpr int kWarpgroupThreads = 128;

#if FB_HOPPER

FB_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Between barrier_init and the __syncthreads that publishes it.
FB_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FB_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At a barrier of this block, or of another in the cluster.
FB_DEVICE void barrier_arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until copies of `bytes` in all have landed.
FB_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the phase of this parity to end. On a new barrier, parity 1 passes at once.
FB_DEVICE void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

FB_DEVICE void copy_box(uint32_t shared, const CUtensorMap* map, int row, int byte,
                        uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared),
      "l"(map), "r"(byte), "r"(row), "r"(barrier)
      : "memory");
}

// To the same place, and the same barrier, in each block of the cluster whose bit is set.
FB_DEVICE void copy_box(uint32_t shared, const CUtensorMap* map, int row, int byte,
                        uint32_t barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared),
      "l"(map), "r"(byte), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

FB_DEVICE void prefetch_box(const CUtensorMap* map, int row, int byte) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(byte),
               "r"(row));
}

FB_DEVICE void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// A barrier for `threads` of the block's threads. `id` is 1 to 15.
FB_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards that barrier without waiting.
FB_DEVICE void arrive_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Waits for every thread of the cluster that has not exited, and orders no memory.
FB_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Likewise, and publishes this block's shared memory. A fence for all memory costs far more.
FB_DEVICE void sync_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  meet_cluster();
}

// The same place in the shared memory of another block of the cluster.
FB_DEVICE uint32_t in_block(uint32_t shared, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank));
  return shared;
}

FB_DEVICE float4 load_from_cluster(uint32_t address) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

template <int kRegisters>
FB_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FB_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A wgmma operand whose rows are 128 swizzled bytes along K. `shared` may point 32, 64 or 96
// bytes into the first row.
FB_DEVICE uint64_t operand_descriptor(uint32_t shared) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRows = uint64_t(1024 >> 4) << 32;
  return kSwizzle128 | kEightRows | 1u << 16 | (shared & 0x3ffff) >> 4;
}

// The same operand, further on. A 64-bit sum would take three instructions for each wgmma.
FB_DEVICE uint64_t moved_by(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32 << 32 | (uint32_t(descriptor) + bytes / 16);
}

FB_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FB_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FB_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma names each accumulator register. FB_SLOTS_n is the text for n of them, as operands 0 to
// n - 1, and FB_BIND_n(constraint, array, 0) binds them.
// clang-format off
#define FB_SLOTS_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FB_SLOTS_16 FB_SLOTS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FB_SLOTS_32 FB_SLOTS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FB_SLOTS_52 FB_SLOTS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51"
#define FB_SLOTS_64 FB_SLOTS_52 ",%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FB_SLOTS_96 FB_SLOTS_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FB_SLOTS_104 FB_SLOTS_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FB_SLOTS_128 FB_SLOTS_104 ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115" \
  ",%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FB_BIND_4(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define FB_BIND_8(c, d, i) FB_BIND_4(c, d, i), FB_BIND_4(c, d, i + 4)
#define FB_BIND_16(c, d, i) FB_BIND_8(c, d, i), FB_BIND_8(c, d, i + 8)
#define FB_BIND_32(c, d, i) FB_BIND_16(c, d, i), FB_BIND_16(c, d, i + 16)
#define FB_BIND_52(c, d, i) FB_BIND_32(c, d, i), FB_BIND_16(c, d, i + 32), FB_BIND_4(c, d, i + 48)
#define FB_BIND_64(c, d, i) FB_BIND_32(c, d, i), FB_BIND_32(c, d, i + 32)
#define FB_BIND_96(c, d, i) FB_BIND_64(c, d, i), FB_BIND_32(c, d, i + 64)
#define FB_BIND_104(c, d, i) FB_BIND_96(c, d, i), FB_BIND_8(c, d, i + 96)
#define FB_BIND_128(c, d, i) FB_BIND_64(c, d, i), FB_BIND_64(c, d, i + 64)

// d (64 x 2 kCount) += a (64 x 16, in registers as for mma) @ b (16 x 2 kCount, in shared memory).
template <class T, int kCount>
FB_DEVICE void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
#define FB_WGMMA_AS(type, n, count, inputs)                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" FB_SLOTS_##count "}, " inputs ", 1, 1, 1, 0;"              \
               : FB_BIND_##count("+f", d, 0)                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FB_WGMMA(n, count, inputs)                                                                \
  if constexpr (kCount == count && std::is_same_v<T, Half>) FB_WGMMA_AS("f16", n, count, inputs); \
  else if constexpr (kCount == count) FB_WGMMA_AS("bf16", n, count, inputs)
  FB_WGMMA(16, 8, "{%8,%9,%10,%11}, %12");
  else FB_WGMMA(32, 16, "{%16,%17,%18,%19}, %20");
  else FB_WGMMA(64, 32, "{%32,%33,%34,%35}, %36");
  else FB_WGMMA(104, 52, "{%52,%53,%54,%55}, %56");
  else FB_WGMMA(128, 64, "{%64,%65,%66,%67}, %68");
  else FB_WGMMA(192, 96, "{%96,%97,%98,%99}, %100");
  else FB_WGMMA(208, 104, "{%104,%105,%106,%107}, %108");
  else FB_WGMMA(256, 128, "{%128,%129,%130,%131}, %132");
  else static_assert(kCount < 0, "no wgmma of this width");
#undef FB_WGMMA
#undef FB_WGMMA_AS
}
// clang-format on

#endif

}  // namespace fb
