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

// Otherwise attend_wide reads the new position where it is given, and stores it last.
__host__ __device__ bool appends_first(const fb_attention& a) {
  return a.consecutive || a.quantized || a.paged;
}

// Two warps call this, of which one takes the keys and one the values.
template <class T>
FB_DEVICE void append(const fb_attention& a, const Line<T>& line, int kv_head) {
  const int lane = threadIdx.x % kLanes, side = threadIdx.x / kLanes % 2;
  const Stored<T>* fresh = head_of<T>(side ? a.v : a.k, kv_head);
  const int pieces = side ? line.pieces[kValues] : line.pieces[kKeys];
  uint32_t largest = 0;
  for (int piece = lane; a.quantized && piece < pieces; piece += kLanes)
    largest = max(largest, Stored<T>(fresh[piece]).magnitude());
  const float scale = a.quantized ? scale_for(lanes_max(largest)) : 0;
  for (int piece = lane; piece < pieces; piece += kLanes)
    line.store(side, piece, Stored<T>(fresh[piece]), scale);
}

template <class T>
__global__ void append_wide(const FB_IN_PLACE fb_attention a) {
  let_next_kernel_start();
  const Line<T> line(a, blockIdx.y);
  await_inputs();
  append(a, line, blockIdx.y);
}

template <class T, bool kLatent>
__global__ __launch_bounds__(kThreads, 1) void attend_wide(const FB_IN_PLACE fb_attention a,
                                                           const Geometry geometry) {
  constexpr int kCount = 8 / sizeof(T);  // positions that a warp has in flight
  __shared__ __align__(16) float parts[kWarps * kWideHeads * (FB_MOST_HEAD_SIZE + 4)];
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int kv_head = blockIdx.y / geometry.chunks, group = a.heads / a.kv_heads;
  const int skipped = blockIdx.y % geometry.chunks * kWideHeads;
  const int heads = min(kWideHeads, group - skipped), first_head = kv_head * group + skipped;
  const Stored<T>* fresh[] = {head_of<T>(a.k, kv_head), head_of<T>(a.v, kv_head)};
  let_next_kernel_start();
  const Line<T> line(a, kv_head);
  const int (&pieces)[2] = line.pieces;
  const int length = line.length, start = int(fb_window_start(&a, length));
  const int splits = max(1, min(int(gridDim.x), (length + 1 - start) / kFewestPositions));
  const int share = (length - start + splits) / splits;
  const int begin = start + blockIdx.x * share, end = min(begin + share, length + 1);
  if (int(blockIdx.x) >= splits) return;
  line.prefetch(begin, min(end - begin, 2 * kFewestPositions), threadIdx.x, kThreads);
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
    float scales[kCount][2];
    bool seen[kCount];
    // No load is used before the last is on its way.
    auto fetch = [&](auto load) {
#pragma unroll
      for (int u = 0; u < kCount; u++) {
        const int position = min(first + u, end - 1);
        const int row = !line.pages         ? position
                        : position < length ? int(line.pages[position])
                                            : line.new_row;
#pragma unroll
        for (int i = 0; i < 2 * kEach; i++) {
          const int side = i / kEach, piece = i % kEach * kLanes + lane;
          Stored<T>& loaded = rows[u][side][i % kEach] = {};
          if (!(i % kEach)) scales[u][side] = 1;
          if (piece < pieces[side])
            load(loaded, scales[u][side], line.row(side, row), position, side, piece);
        }
        seen[u] = first + u < end && (position == length || line.load_mask(position));
      }
    };
    if (line.is_quantized) {
      fetch([&](Stored<T>& to, float& scale, char* row, int, int side, int piece) {
        const Codes codes = *at<Codes>(row, piece);
        to.words[0].x = codes.words[0], to.words[0].y = codes.words[1];
        scale = line.scale_of(side, row);
      });
#pragma unroll
      for (int i = 0; i < kCount * 2 * kEach; i++) {
        Stored<T>& each = rows[i / (2 * kEach)][i / kEach % 2][i % kEach];
        each = Codes{{each.words[0].x, each.words[0].y}}.times<T>(1);
      }
    } else {
      fetch([&](Stored<T>& to, float&, char* row, int position, int side, int piece) {
        to = (position == length && !line.pages ? fresh[side] : at<Stored<T>>(row))[piece];
      });
    }
    float scores[kCount][kWideHeads] = {}, wide[kVector];
#pragma unroll
    for (int u = 0; u < kCount; u++)
#pragma unroll
      for (int i = 0; i < (1 + kLatent) * kEach; i++) {
        rows[u][i / kEach][i % kEach].widen(wide, scales[u][i / kEach]);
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
        scores[u][h] = seen[u] ? score_of(a, dot) : -INFINITY;
        if (line.has_bias && seen[u] && h < heads)
          scores[u][h] += bias_of(a, first_head + h, first + u);
        top = fmaxf(top, scores[u][h]);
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
      rows[i / kEach][!kLatent][i % kEach].widen(wide, scales[i / kEach][!kLatent]);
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
  if (!appends_first(a) && !blockIdx.x && !skipped && slot == kWideHeads) append(a, line, kv_head);
  __syncthreads();
  finish<T>(a, geometry, {}, parts, splits, slot < heads && piece * kVector < size, slot,
            first_head + slot, piece);
}

}  // namespace

fb_status start_wide(const fb_context* context, const fb_attention& a, const Geometry& g) {
  const dim3 grid(g.splits, a.kv_heads * g.chunks, a.batch);
  return with_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    if (appends_first(a))
      FB_TRY(start_early<append_wide<T>>(context, dim3(1, a.kv_heads, a.batch), 2 * kLanes, 0, a));
    return a.latent ? start_early<attend_wide<T, true>>(context, grid, kThreads, 0, a, g)
                    : start_early<attend_wide<T, false>>(context, grid, kThreads, 0, a, g);
  });
}

}  // namespace fb::layers::attention
