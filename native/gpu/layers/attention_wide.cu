// Attention for the heads that attention.cuh cannot take: up to 512 elements, values of another
// size than the keys, and latent attention, in which the values are the rotated part of the keys.
//
// A warp holds a position, two vectors of each row to a lane, and has several in flight. A block
// takes two query heads and a split of the positions, so even one KV head fills the GPU; the blocks
// of one KV head meet its rows in L2. Parts are merged as in attention.cuh.
#include "gpu/layers/attention.cuh"

namespace fb::layers::attention {
namespace {

constexpr int kEach = FB_MOST_HEAD_SIZE / kVector / kLanes;  // vectors of a row to a lane
constexpr int kFewestPositions = 32;                         // in a split

template <class T, bool kLatent>
__global__ __launch_bounds__(kThreads, 1) void attend_wide(const FB_IN_PLACE fb_attention a,
                                                           const Geometry geometry) {
  constexpr int kCount = 8 / sizeof(T);  // positions that a warp has in flight
  __shared__ __align__(16) float parts[kWarps * kWideHeads * (FB_MOST_HEAD_SIZE + 4)];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int kv_head = blockIdx.y / geometry.chunks, group = a.heads / a.kv_heads;
  const int skipped = blockIdx.y % geometry.chunks * kWideHeads;
  const int heads = min(kWideHeads, group - skipped), first_head = kv_head * group + skipped;
  const int pieces[] = {a.head_size / kVector, a.value_size / kVector};
  const int64_t line = int64_t(blockIdx.z) * a.kv_heads + kv_head;
  const Stored<T>* fresh[] = {head_of<T>(a.k, kv_head), head_of<T>(a.v, kv_head)};
  let_next_kernel_start();
  const fb_kv_cache cache = *at<fb_kv_cache>(a.cache);
  Stored<T>* stored[] = {at<Stored<T>>(cache.keys, line * cache.capacity * pieces[0]),
                         at<Stored<T>>(cache.values, line * cache.capacity * pieces[1])};
  const uint8_t* mask = at<uint8_t>(cache.mask, blockIdx.z * cache.mask_stride);
  const int length = int(cache.length), start = int(fb_window_start(&a, length));
  const int splits = max(1, min(int(gridDim.x), (length + 1 - start) / kFewestPositions));
  const int share = (length - start + splits) / splits;
  const int begin = start + blockIdx.x * share, end = min(begin + share, length + 1);
  if (int(blockIdx.x) >= splits) return;
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int count = min(end - begin, 2 * kFewestPositions) * pieces[side];
    for (int i = threadIdx.x * 4; i < count; i += kThreads * 4)
      prefetch_l2(stored[side] + int64_t(begin) * pieces[side] + i);
  }
  await_inputs();

  float q[kWideHeads][2][kEach][kVector];  // for the keys, and for the values
#pragma unroll
  for (int i = 0; i < kWideHeads * 2 * kEach; i++) {
    const int h = i / (2 * kEach), side = i / kEach % 2, piece = i % kEach * kLanes + lane;
    const bool exists = h < heads && (kLatent || !side) && piece < pieces[side];
    (exists ? head_of<T>(a.q, first_head + h)[side * pieces[0] + piece] : Stored<T>{})
        .widen(q[h][side][i % kEach]);
  }
  Part sums[kWideHeads][kEach];
#pragma unroll 1
  for (int first = begin + warp * kCount; first < end; first += kWarps * kCount) {
    Stored<T> rows[kCount][2][kEach];
    bool seen[kCount];
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      const int position = min(first + u, end - 1);
#pragma unroll
      for (int i = 0; i < 2 * kEach; i++) {
        const int side = i / kEach, piece = i % kEach * kLanes + lane;
        const Stored<T>* row =
            position == length ? fresh[side] : stored[side] + int64_t(position) * pieces[side];
        rows[u][side][i % kEach] = piece < pieces[side] ? row[piece] : Stored<T>{};
      }
      seen[u] = first + u < end && (!cache.mask || position == length || mask[position]);
    }
    float scores[kCount][kWideHeads] = {}, wide[kVector];
#pragma unroll
    for (int u = 0; u < kCount; u++)
#pragma unroll
      for (int i = 0; i < (1 + kLatent) * kEach; i++) {
        rows[u][i / kEach][i % kEach].widen(wide);
#pragma unroll
        for (int e = 0; e < kWideHeads * kVector; e++)
          scores[u][e / kVector] +=
              q[e / kVector][i / kEach][i % kEach][e % kVector] * wide[e % kVector];
      }
#pragma unroll
    for (int h = 0; h < kWideHeads; h++) {
      float top = sums[h][0].largest, total = 0;
#pragma unroll
      for (int u = 0; u < kCount; u++) {
        const float dot = lanes_sum(scores[u][h]);
        top = fmaxf(top, scores[u][h] = seen[u] ? score_of(a, dot) : -INFINITY);
      }
      const float kept = quick_exp2(sums[h][0].largest - top);
#pragma unroll
      for (int u = 0; u < kCount; u++) total += scores[u][h] = quick_exp2(scores[u][h] - top);
#pragma unroll
      for (Part& part : sums[h]) {
        part.largest = top, part.total = part.total * kept + total;
#pragma unroll
        for (float& sum : part.sums) sum *= kept;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount * kEach; i++) {
      if (!seen[i / kEach]) continue;  // a hidden position may hold anything
      rows[i / kEach][!kLatent][i % kEach].widen(wide);
#pragma unroll
      for (int e = 0; e < kWideHeads * kVector; e++)
        sums[e / kVector][i % kEach].sums[e % kVector] +=
            scores[i / kEach][e / kVector] * wide[e % kVector];
    }
  }

  const int size = fb_output_size(&a), floats = part_floats(size);
#pragma unroll
  for (int i = 0; i < kWideHeads * kEach; i++)
    if (const int piece = i % kEach * kLanes + lane; piece * kVector < size)
      sums[i / kEach][i % kEach].store(parts + (warp * kWideHeads + i / kEach) * floats, size,
                                       piece);
  const int slot = threadIdx.x / (kEach * kLanes), piece = threadIdx.x % (kEach * kLanes);
#pragma unroll
  for (int side = 0; side < 2; side++)
    if (!blockIdx.x && !skipped && slot == 2 + side && piece < pieces[side])
      stored[side][int64_t(length) * pieces[side] + piece] = fresh[side][piece];
  __syncthreads();
  finish<T>(a, geometry, {}, parts, splits, slot < heads && piece * kVector < size, slot,
            first_head + slot, piece);
}

}  // namespace

fb_status start_wide(const fb_context* context, const fb_attention& a, const Geometry& g) {
  const dim3 grid(g.splits, a.kv_heads * g.chunks, a.batch);
  return with_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    return a.latent ? start_early<attend_wide<T, true>>(context, grid, kThreads, 0, a, g)
                    : start_early<attend_wide<T, false>>(context, grid, kThreads, 0, a, g);
  });
}

}  // namespace fb::layers::attention
