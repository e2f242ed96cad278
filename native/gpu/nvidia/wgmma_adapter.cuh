// LoRA inside the wgmma kernel: a tile's sums begin as the adapter's second product, which a warp
// makes by mma while its first stage is on the way. Both instructions lay their sums out alike.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

__host__ __device__ constexpr bool may_adapt(Geometry geometry, int rows) {
  return geometry == kFlat4 && rows > 64;
}

// False for a plan of any other kernel.
bool takes_adapter(const fb_plan* plan, const fb_thin_product& adapter);
fb_status run_adapted(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                      const fb_thin_product& adapter);

#if FB_HOPPER

// The outputs that are rows g and g + 8 of the lane's sums.
template <Box kBox>
FB_DEVICE int output_of(int sheet, int half) {
  if constexpr (is_transposed(kBox))
    return ColumnCodes<kFlat4, kBox>::first_output() + 2 * sheet + half;
  else
    return warp_in_team<kBox>() * 16 + lane_index() / 4 + 8 * half;
}

// A sum may run in any order, so lane 4g + t takes four adjacent ranks of each 16. Loads past an
// edge are clamped: those rows and outputs are never stored, and those ranks meet zeros.
template <class T, int kRows, Box kBox>
FB_DEVICE void add_adapter(float (&sums)[sheets(kBox)][kRows / 2], const fb_thin_product& p,
                           const Work& work) {
  const int g = lane_index() / 4;
#pragma unroll 1
  for (int first = 0; first < p.rank; first += 16) {
    const int own = first + lane_index() % 4 * 4, j = min(own, p.rank - 4);
    const T* thin = reinterpret_cast<const T*>(p.thin) + int64_t(work.slot.first) * p.rank + j;
    uint2 rows[kRows / 8];
#pragma unroll
    for (int n = 0; n < kRows / 8; n++)
      rows[n] = __ldcg(
          reinterpret_cast<const uint2*>(thin + min(8 * n + g, int(work.slot.count) - 1) * p.rank));
#pragma unroll
    for (int sheet = 0; sheet < sheets(kBox); sheet++) {
      float values[2][4];
      auto fetch = [&](auto element) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const int output = min(work.output + output_of<kBox>(sheet, i / 4), p.cols - 1);
          values[i / 4][i % 4] = to_float(reinterpret_cast<const decltype(element)*>(
              p.factor.address)[(j + i % 4) * p.factor.strides[2] + output * p.factor.strides[3]]);
        }
      };
      p.factor.element == FB_FLOAT32 ? fetch(float()) : fetch(T());
      const float scale = own < p.rank ? p.scale : 0;
      uint32_t factor[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        factor[i] =
            pack_pair<T>(scale * values[i % 2][i / 2 * 2], scale * values[i % 2][i / 2 * 2 + 1]);
#pragma unroll
      for (int n = 0; n < kRows / 8; n++) {
        float* at = &sums[sheet][4 * n];
        float four[4] = {at[0], at[1], at[2], at[3]};
        mma<T>(four, factor, rows[n].x, rows[n].y);
#pragma unroll
        for (int i = 0; i < 4; i++) at[i] = four[i];
      }
    }
  }
}

#endif

}  // namespace fb::wgmma_tiles
