// The wgmma kernel's last step: from accumulators, across teams and the cluster, to y.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

FB_DEVICE void add(float4& total, float4 part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

// Transposes the sums through shared memory, where each block of the cluster finishes some rows.
template <class T, Geometry kGeometry, int kRows, bool kTransposed>
FB_DEVICE void finish(const float (&sums)[kRows / 2], Shared<kGeometry, kRows, kTransposed>& shared,
                      const Product& p, const Work& work, int split, int splits) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, col = work.output + lane * 4;
  float4 bias = {};
  if (!kTransposed && p.bias) {
    auto at = [&](int i) { return p.bias_at(min(col + i, int(p.outputs) - 1)); };
    bias = {at(0), at(1), at(2), at(3)};
  }
  // For `matmul`, each four outputs are shuffled by the pair of rows, against bank conflicts.
  auto place = [&](int i) -> float& {
    const int output = output_of<kGeometry, kTransposed>(warp % kTeamWarps, lane / 4, i % 4 / 2);
    return shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2][kTransposed ? output ^ lane % 4 : output];
  };
  sync_threads(kConsumersBarrier, kConsumers<kRows>);
  if constexpr (kTeams<kRows> == 1) {
#pragma unroll
    for (int i = 0; i < kRows / 2; i++) place(i) = sums[i];
  } else {
    // Each team stores one half, then adds to the other.
    constexpr int kHalf = kRows / 4, kApart = kRows / 2 * (kOutputs + 4);
    const bool team = warp / kTeamWarps;
#pragma unroll
    for (int i = 0; i < kHalf; i++) (&place(i))[team * kApart] = team ? sums[kHalf + i] : sums[i];
    sync_threads(kConsumersBarrier, kConsumers<kRows>);
#pragma unroll
    for (int i = 0; i < kHalf; i++) (&place(i))[!team * kApart] += team ? sums[i] : sums[kHalf + i];
  }
  if (splits > 1)
    sync_cluster();
  else
    sync_threads(kConsumersBarrier, kConsumers<kRows>);

  constexpr int kTogether = Shared<kGeometry, kRows, kTransposed>::kTogether, kPartsTogether = 4;
  const int stride = splits * (kConsumers<kRows> / kLanes) * kTogether;
#pragma unroll 1
  for (int first = (warp * splits + split) * kTogether; first < work.slot.count; first += stride) {
    float4 totals[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++) totals[i] = bias;
    const float* mine = &shared.sums[first][lane * 4];
    if (splits == 1) {
#pragma unroll
      for (int i = 0; i < kTogether; i++)
        add(totals[i], *reinterpret_cast<const float4*>(mine + i * (kOutputs + 4)));
    } else {
#pragma unroll 1
      for (int rank = 0; rank < splits; rank += kPartsTogether) {
        float4 parts[kPartsTogether][kTogether] = {};
#pragma unroll
        for (int j = 0; j < kPartsTogether; j++)
#pragma unroll
          for (int i = 0; i < kTogether; i++)
            if (rank + j < splits)
              parts[j][i] = load_from_cluster(in_block(shared_address(mine), rank + j) +
                                              i * sizeof shared.sums[0]);
#pragma unroll
        for (int j = 0; j < kPartsTogether; j++)
#pragma unroll
          for (int i = 0; i < kTogether; i++) add(totals[i], parts[j][i]);
      }
    }
    T* y = static_cast<T*>(p.y) + (work.slot.first + first) * p.outputs + col;
    const int outputs = int(p.outputs), rows = col < outputs ? work.slot.count - first : 0;
    uint2 packed[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++) {
      const uint32_t low = pack_pair<T>(totals[i].x, totals[i].y),
                     high = pack_pair<T>(totals[i].z, totals[i].w);
      const uint32_t order = 0x3210 ^ (first + i) / 2 % 4 * 0x2222;
      packed[i] = kTransposed ? uint2{__byte_perm(low, high, order), __byte_perm(high, low, order)}
                              : uint2{low, high};
    }
    if (kTransposed || outputs % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kTogether; i++, y += outputs)
        if (i < rows) *reinterpret_cast<uint2*>(y) = packed[i];
    } else {
#pragma unroll
      for (int i = 0; i < kTogether; i++, y += outputs)
#pragma unroll
        for (int j = 0; j < 4; j++)
          if (i < rows && col + j < outputs)
            y[j].bits = (j < 2 ? packed[i].x : packed[i].y) >> j % 2 * 16;
    }
  }
  if (splits > 1) meet_cluster();  // a block may not leave while others read its memory
}

#endif

}  // namespace fb::wgmma_tiles
