// Attention for the heads that attention.cuh cannot take: up to 512 elements, values of another
// size than the keys, and latent attention, in which the values are the rotated part of the keys.
//
// A block takes a few query heads and a split of the positions, so even one KV head fills the GPU;
// the blocks of one KV head meet its rows in L2. Parts are merged as in attention.cuh. The engines
// are in attention_wide.cu and nvidia/attention_wide_mma.cu.
#pragma once

#include "gpu/layers/attention.cuh"

namespace fb::layers::attention {

constexpr int kWidePieces = FB_MOST_HEAD_SIZE / kVector;
constexpr int kFewestPositions = 32;  // in a split

// Otherwise attend_wide reads the new position where it is given, and stores it last.
FB_INLINE bool appends_first(const fb_attention& a) {
  return a.consecutive || a.quantized || a.paged;
}

// A block's query heads and its run of the positions, the new one among them.
template <class T>
struct WideSpan : Line<T> {
  int begin, end, splits, heads, first_head;
  char* fresh[2];

  FB_DEVICE WideSpan(const fb_attention& a, const Geometry& geometry, int kv_head)
      : Line<T>(a, kv_head),
        fresh{at<char>(head_of<T>(a.k, kv_head)), at<char>(head_of<T>(a.v, kv_head))} {
    const int group = a.heads / a.kv_heads, skipped = blockIdx.y % geometry.chunks * geometry.heads;
    heads = min(geometry.heads, group - skipped), first_head = kv_head * group + skipped;
    const int start = int(fb_window_start(&a, this->length)), count = this->length + 1 - start;
    // One block merges the splits, so past the root more of them cost more than they save.
    const unsigned most = max(1, min(int(gridDim.x), int(count * rsqrtf(count) / 2)));
    const unsigned share = max(kFewestPositions, ((count - 1) / most / 16 + 1) * 16);
    splits = (count - 1) / share + 1;
    begin = start + blockIdx.x * share, end = min(begin + int(share), this->length + 1);
  }

  // Past the end it gives the last position again.
  FB_DEVICE int index_of(int position) const {
    position = min(position, end - 1);
    if (!this->pages) return position;
    return position < this->length ? int(this->pages[position]) : this->new_row;
  }

  FB_DEVICE char* address_of(int side, int index) const {
    const bool is_given = index == this->length && this->is_plain();
    return global_at<char>(is_given ? fresh[side] : this->row(side, index));
  }

  FB_DEVICE uint8_t sees(int position) const {
    return position < min(end, this->length) ? this->load_mask(position) : position < end;
  }
};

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

// An Engine's `run` leaves kParts parts for each head, by [part][head].
template <class T, class Engine>
__global__ __launch_bounds__(kThreads, 1) void attend_wide(const FB_IN_PLACE fb_attention a,
                                                           const Geometry geometry) {
  __shared__ __align__(16) float parts[Engine::kParts * Engine::kHeads * (FB_MOST_HEAD_SIZE + 4)];
  const int kv_head = blockIdx.y / geometry.chunks;
  let_next_kernel_start();
  const WideSpan<T> span(a, geometry, kv_head);
  if (int(blockIdx.x) >= span.splits) return;
  span.prefetch(span.begin, min(span.end - span.begin, 2 * kFewestPositions), threadIdx.x,
                kThreads);
  await_inputs();
  Engine::run(a, span, geometry.heads, parts);
  const bool is_first = !blockIdx.x && blockIdx.y % geometry.chunks == 0;
  if (!appends_first(a) && is_first && threadIdx.x >= kThreads - 2 * kLanes)
    append(a, span, kv_head);
  __syncthreads();
  const int slot = threadIdx.x / kWidePieces, piece = threadIdx.x % kWidePieces;
  finish<T, Engine::kParts>(a, geometry, {}, parts, span.splits,
                            slot < span.heads && piece * kVector < fb_output_size(&a), slot,
                            span.first_head + slot, piece);
}

fb_status start_appending(const fb_context* context, const fb_attention& a);

template <class T, class Engine>
fb_status start_wide_with(const fb_context* context, const fb_attention& a, const Geometry& g) {
  if (appends_first(a)) FB_TRY(start_appending(context, a));
  const dim3 grid(g.splits, a.kv_heads * g.chunks, a.batch);
  return start_early<attend_wide<T, Engine>>(context, grid, kThreads, 0, a, g);
}

}  // namespace fb::layers::attention
