// The wgmma kernel's epilogue: from accumulators, across teams and the cluster, to y.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

FB_DEVICE void add(float& total, float part) { total += part; }

FB_DEVICE void add(float2& total, float2 part) { total = {total.x + part.x, total.y + part.y}; }

FB_DEVICE void add(float4& total, float4 part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

// Lane 4g + t has rows 2t and 2t + 1 of each eight. The teams' sums are added on the way.
template <Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void share_sums(const float (&sums)[sheets(kBox)][kRows / 2],
                          Shared<kGeometry, kRows, kBox>& shared) {
  using Memory = Shared<kGeometry, kRows, kBox>;
  // Adjacent outputs of a row.
  using Piece =
      std::conditional_t<kBox == kWide, float4, std::conditional_t<kBox == kTall, float2, float>>;
  constexpr int kPieces = is_transposed(kBox) ? kRows / 4 : kRows / 2;
  const int g = threadIdx.x % kLanes / 4, t = threadIdx.x % 4;
  auto piece = [&](int i) -> Piece {
    [[maybe_unused]] const int at = i / 2 * 4 + i % 2;
    if constexpr (is_transposed(
                      kBox)) {  // not a chain of them, which CUDA 12.0 fails to parse here
      if constexpr (kBox == kWide) {
        return {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]};
      } else {
        return {sums[0][at], sums[0][at + 2]};
      }
    } else {
      return sums[0][i];
    }
  };
  auto place = [&](int i, int first_row) -> Piece& {
    auto* lines = shared.sums + first_row + t * 2 + i % 2;
    if constexpr (is_transposed(kBox)) {
      // Against bank conflicts, rows 4 to 7 of a tall box have their pairs of outputs swapped.
      const uint32_t output =
          ColumnCodes<kGeometry, kBox>::first_output() ^ (kBox == kTall ? t & 2 : 0);
      return reinterpret_cast<Piece&>(lines[output / kSheet * kRows + i / 2 * 8][output % kSheet]);
    } else {
      const uint32_t output = warp_in_team<kBox>() * 16 + g;
      return lines[output / kSheet * kRows + i / 4 * 8][output % kSheet + i % 4 / 2 * 8];
    }
  };
  sync_threads(kConsumersBarrier, Memory::kConsumers);
  if constexpr (Memory::kTeams == 1) {
#pragma unroll
    for (int i = 0; i < kPieces; i++) place(i, 0) = piece(i);
  } else {
    // Each team stores one half, then adds to the other.
    constexpr int kHalf = kPieces / 2;
    const bool team = threadIdx.x / kLanes / kTeamWarps<kBox>;
#pragma unroll
    for (int i = 0; i < kHalf; i++) place(i, team * kRows / 2) = team ? piece(kHalf + i) : piece(i);
    sync_threads(kConsumersBarrier, Memory::kConsumers);
#pragma unroll
    for (int i = 0; i < kHalf; i++)
      add(place(i, !team * kRows / 2), team ? piece(i) : piece(kHalf + i));
  }
}

// Of kCount lines from `mine`, over the blocks of the cluster in order.
template <int kCount>
FB_DEVICE void add_lines(float4 (&totals)[kCount], const float* mine, int cluster) {
  constexpr int kRanksTogether = 4, kPitch = kSheet + 4;
  if (cluster == 1) {
#pragma unroll
    for (int i = 0; i < kCount; i++)
      add(totals[i], *reinterpret_cast<const float4*>(mine + i * kPitch));
    return;
  }
#pragma unroll 1
  for (int rank = 0; rank < cluster; rank += kRanksTogether) {
    float4 parts[kRanksTogether][kCount] = {};
#pragma unroll
    for (int j = 0; j < kRanksTogether; j++)
#pragma unroll
      for (int i = 0; i < kCount; i++)
        if (rank + j < cluster)
          parts[j][i] = load_from_cluster(in_block(shared_address(mine), rank + j) +
                                          i * kPitch * sizeof(float));
#pragma unroll
    for (int j = 0; j < kRanksTogether; j++)
#pragma unroll
      for (int i = 0; i < kCount; i++) add(totals[i], parts[j][i]);
  }
}

// Transposes the sums through shared memory, where each block of the cluster finishes some lines.
template <class T, Geometry kGeometry, int kRows, Box kBox>
FB_DEVICE void epilogue(const float (&sums)[sheets(kBox)][kRows / 2],
                        Shared<kGeometry, kRows, kBox>& shared, const Arguments& a,
                        const Work& work, uint32_t split) {
  using Memory = Shared<kGeometry, kRows, kBox>;
  const Product& p = a.p;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes, outputs = int(p.outputs);
  const bool is_partial = a.tiling.splits > a.cluster;
  const uint32_t part = is_partial ? split / a.cluster : 0, rank = split - part * a.cluster;
  constexpr bool kHasSecond = Memory::kLines > kRows;
  auto bias_from = [&](int first) -> float4 {
    if (is_transposed(kBox) || !p.bias || is_partial) return {};
    auto at = [&](int i) { return p.bias_at(min(first + lane * 4 + i, outputs - 1)); };
    return {at(0), at(1), at(2), at(3)};
  };
  const float4 bias = bias_from(work.output),
               second_bias = kHasSecond ? bias_from(work.output + kSheet) : float4{};
  share_sums(sums, shared);
  if (a.cluster > 1)
    sync_cluster();
  else
    sync_threads(kConsumersBarrier, Memory::kConsumers);

  constexpr int kTogether = Memory::kTogether;
  const int stride = a.cluster * (Memory::kConsumers / kLanes) * kTogether;
  const int lines = Memory::kLines - kRows + work.slot.count;
#pragma unroll 1
  for (int line = (warp * a.cluster + rank) * kTogether; line < lines; line += stride) {
    const bool is_second = kHasSecond && line >= kRows;
    const int first = line - is_second * kRows, col = work.output + is_second * kSheet + lane * 4;
    if (kHasSecond && (first >= work.slot.count || col - work.output >= box_outputs(kBox)))
      continue;
    float4 totals[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++) totals[i] = is_second ? second_bias : bias;
    add_lines(totals, &shared.sums[line][lane * 4], a.cluster);
    if (kBox == kTall && line & 4)
#pragma unroll
      for (float4& total : totals) total = {total.z, total.w, total.x, total.y};
    const int64_t at = (work.slot.first + first) * outputs + col;
    const int rows = col < outputs ? work.slot.count - first : 0;
    if (is_partial) {
      float* partials = p.partials + part * p.m * outputs + at;
#pragma unroll
      for (int i = 0; i < kTogether; i++, partials += outputs)
        if (i < rows) *reinterpret_cast<float4*>(partials) = totals[i];
      continue;
    }
    T* y = static_cast<T*>(p.y) + at;
    uint2 packed[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++)
      packed[i] = {pack_pair<T>(totals[i].x, totals[i].y), pack_pair<T>(totals[i].z, totals[i].w)};
    if (is_transposed(kBox) || outputs % 4 == 0) {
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
  if (a.cluster > 1) meet_cluster();  // a block may not leave while others read its memory
}

#endif

}  // namespace fb::wgmma_tiles
