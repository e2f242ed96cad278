// The Hopper GEMM of 8-bit operands: its wgmma instructions.
#pragma once

#include "gpu/nvidia/gemm8.cuh"
#include "gpu/nvidia/hopper.cuh"

namespace fb::gemm8 {

#if FB_HOPPER

constexpr int kSlices = kStepBytes / 32;  // of a step, one for each wgmma

// d (64 x 2 kCount) += a @ b over 32 bytes of each row, or = unless kAdds. T says what they hold.
// clang-format off
template <class T, int kAdds = 1, int kCount>
FB_DEVICE void multiply_slice(uint32_t (&d)[kCount], uint64_t a, uint64_t b) {
#define FB_SLICE_AS(n, count, inputs, types, options)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" FB_SLOTS_##count "}, " \
               inputs options : FB_BIND_##count("+r", d, 0) : "l"(a), "l"(b), "n"(kAdds))
#define FB_SLICE(n, count, inputs)                                       \
  if constexpr (kCount == count && std::is_same_v<T, int8_t>)            \
    FB_SLICE_AS(n, count, inputs, "k32.s32.s8.s8", ";");                 \
  else if constexpr (kCount == count && std::is_same_v<T, E4m3>)         \
    FB_SLICE_AS(n, count, inputs, "k32.f32.e4m3.e4m3", ", 1, 1;");       \
  else if constexpr (kCount == count && std::is_same_v<T, Half>)         \
    FB_SLICE_AS(n, count, inputs, "k16.f32.f16.f16", ", 1, 1, 0, 0;");   \
  else if constexpr (kCount == count)                                    \
    FB_SLICE_AS(n, count, inputs, "k16.f32.bf16.bf16", ", 1, 1, 0, 0;")
  FB_SLICE(128, 64, "%64, %65, %66");
  FB_SLICE(256, 128, "%128, %129, %130");
#undef FB_SLICE
#undef FB_SLICE_AS
}

// The same with a in registers, as for mma.
template <class T, int kCount>
FB_DEVICE void multiply_slice(uint32_t (&d)[kCount], const uint32_t (&a)[4], uint64_t b) {
#define FB_SLICE_AS(n, count, inputs, types, options)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" FB_SLOTS_##count "}, " \
               inputs options : FB_BIND_##count("+r", d, 0)                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FB_SLICE(n, count, inputs)                                       \
  if constexpr (kCount == count && std::is_same_v<T, E4m3>)              \
    FB_SLICE_AS(n, count, inputs, "k32.f32.e4m3.e4m3", ", 1, 1, 1;");    \
  else if constexpr (kCount == count && std::is_same_v<T, Half>)         \
    FB_SLICE_AS(n, count, inputs, "k16.f32.f16.f16", ", 1, 1, 1, 0;");   \
  else if constexpr (kCount == count)                                    \
    FB_SLICE_AS(n, count, inputs, "k16.f32.bf16.bf16", ", 1, 1, 1, 0;")
  FB_SLICE(128, 64, "{%64,%65,%66,%67}, %68");
  FB_SLICE(256, 128, "{%128,%129,%130,%131}, %132");
#undef FB_SLICE
#undef FB_SLICE_AS
}
// clang-format on

// Nothing waits for this load until as_float has the result.
FB_DEVICE uint32_t load_bits(const void* array, fb_dtype dtype, int64_t index) {
  uint32_t bits;
  const char* at = static_cast<const char*>(array) + index * fb_dtype_bytes(dtype);
  asm volatile(
      "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;\n"
      "@wide ld.global.u32 %0, [%1]; @!wide ld.global.u16 %0, [%1]; }"
      : "=r"(bits)
      : "l"(at), "r"(int(dtype == FB_FLOAT32)));
  return bits;
}

FB_DEVICE float as_float(fb_dtype dtype, uint32_t bits) {
  return dtype == FB_FLOAT16 ? half_to_float(bits)
                             : __uint_as_float(dtype == FB_FLOAT32 ? bits : bits << 16);
}

// A lane's share of 16 ranks of an adapter's factor. Nothing waits for the loads until `pack`.
struct AdapterSlice {
  static constexpr int kRanks = 16;
  uint32_t bits[8];

  FB_DEVICE void fetch(const Gemm& g, int output, int first) {
    const Adapter& a = g.adapter;
    auto load = [&](auto* from) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int rank = first + threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8;
        const int col = min(output + i / 2 % 2 * 8, int(g.p.outputs) - 1);
        bits[i] = rank < a.rank ? from[rank * a.rank_stride + col * a.output_stride] : 0;
      }
    };
    if (a.dtype == FB_FLOAT32)
      load(static_cast<const uint32_t*>(a.factor));
    else
      load(static_cast<const uint16_t*>(a.factor));
  }

  template <class T>
  FB_DEVICE void pack(const Adapter& a, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = pack_pair<T>(a.scale * as_float(a.dtype, bits[2 * i]),
                              a.scale * as_float(a.dtype, bits[2 * i + 1]));
  }
};

#endif

}  // namespace fb::gemm8
