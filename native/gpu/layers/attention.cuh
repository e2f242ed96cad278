// Attention for one new token in each sequence, with its rotation and its append to the KV cache.
//
// The cache is (batch, KV heads, capacity, head size). A block takes one KV head with several of
// the query heads that share it, so the cache is read once for them all. Its warps share out the
// old positions, each with an online softmax of its own, and the new position joins as they are
// merged. Long contexts are split over blocks, as in FlashDecoding, and the last block to finish
// merges their parts. Only the device knows the length, so the grid has room for the most splits,
// and the blocks that are not needed leave at once. Consecutive tokens take two launches, of which
// the first only appends them.
//
// How a warp goes through its positions is up to an engine: multiply-adds in attention.cu, or
// tensor cores in nvidia/attention_mma.cu. All else is done by teams of lanes, a team to a head and
// eight elements to a lane. That keeps the code short, which counts: it is fetched anew for every
// layer.
#pragma once

#include "gpu/layers/kv_cache.cuh"

namespace fb::layers::attention {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kMostHeads = 8;                    // query heads to a block
constexpr int kWideHeads = 2, kSlicedHeads = 4;  // likewise, for the engines of attention_wide.cuh
constexpr int kMostSplits = 32, kMostWideSplits = 64;
constexpr int kUnsplitPositions = 384;  // up to here, a merge costs more than it saves
constexpr int kSplitPositions = 128;    // the fewest in a split
constexpr float kLowest = -1e30f;       // finite, so that the difference of two is not NaN

// A part is the softmax of one head over some positions: the sums of weighted values, and after
// them the largest score and the sum of the weights.
FB_INLINE int part_floats(int head_size) { return head_size + 4; }

struct Geometry {
  int heads;       // query heads to a block
  int chunks;      // blocks to a KV head
  int splits;      // the most
  int team_shift;  // log2 of a team's lanes
  int64_t units;   // blocks to a split
  bool only_appends = false;

  Geometry(const fb_attention& a, int most_heads, int processors) {
    const int group = a.heads / a.kv_heads;
    for (team_shift = 0; kVector << team_shift < a.head_size;) team_shift++;
    const bool is_wide = !fb_can_prepare(&a);
    if (!is_wide) most_heads = int(fb_min(most_heads, (kThreads >> team_shift) - 2));
    chunks = int(fb_ceil_div(group, most_heads));
    heads = int(fb_ceil_div(group, chunks));
    units = int64_t(a.batch) * a.kv_heads * chunks;
    splits = int(fb_max(1, fb_min(is_wide ? kMostWideSplits : kMostSplits, processors / units)));
  }

  // The workspace has a counter for each unit, and then the splits' parts.
  __host__ __device__ int64_t counter_bytes() const { return fb_round_up(units * 4, 16); }
};

// Each query head of a block, and after them its k and v.
template <class T>
using Fresh = Stored<T>[kMostHeads + 2][FB_MOST_PREPARED_SIZE / kVector];

// A block's run of the old positions.
template <class T>
struct Span : Line<T> {
  int begin, end, splits;
  int first_head;  // of the block's queries

  FB_DEVICE Span(const fb_attention& a, const Geometry& geometry, int kv_head, int first_head,
                 bool is_usual)
      : Line<T>(a, kv_head, is_usual), first_head(first_head) {
    const int first = int(fb_window_start(&a, this->length));
    const unsigned count = geometry.only_appends ? 0 : this->length - first;
    splits = count <= kUnsplitPositions ? 1 : min(unsigned(gridDim.x), count / kSplitPositions);
    const int share = (count + splits - 1) / splits;
    begin = first + blockIdx.x * share, end = min(begin + share, this->length);
  }

  FB_DEVICE int index_of(int position) const {
    return this->pages ? int(this->pages[position]) : position;
  }

  FB_DEVICE uint8_t sees(int position) const {
    return position < end ? this->load_mask(position) : 0;
  }
};

// In units of log 2.
template <int kCount>
FB_DEVICE void turn_into_scores(const fb_attention& a, float (&dots)[kCount]) {
#pragma unroll
  for (int e = 0; e < kCount; e++) dots[e] *= a.scale * kLog2e;
  if (!a.softcap) return;
  const float factor = __fdividef(2, a.softcap);
#pragma unroll
  for (int e = 0; e < kCount; e++)
    dots[e] = a.softcap * kLog2e * (1 - __fdividef(2, 1 + quick_exp2(dots[e] * factor)));
}

FB_DEVICE float score_of(const fb_attention& a, float dot) {
  float one[] = {dot};
  turn_into_scores(a, one);
  return one[0];
}

template <class T>
FB_DEVICE Stored<T>* head_of(const fb_heads& heads, int head) {
  const int64_t first = int64_t(blockIdx.z) * heads.batch_stride + head * heads.head_stride;
  return at<Stored<T>>(at<T>(heads.address, first));
}

// A lane's share of one head of q, k or v, between its loads and their use.
template <class T>
struct Incoming {
  Stored<T> values[2] = {}, weights[2] = {}, cos = {}, sin = {};  // its own, then its partner's

  // `half` is in pieces, and 0 for a lane that does not rotate.
  FB_DEVICE void fetch(const fb_attention& a, const fb_heads& from, int head, int half, int piece) {
    const int partner = piece < half ? piece + half : piece - half;
    values[0] = head_of<T>(from, head)[piece], values[1] = head_of<T>(from, head)[partner];
    const Stored<T>* weight = at<Stored<T>>(from.weight);
    if (weight) weights[0] = weight[piece], weights[1] = weight[partner];
    if (!half) return;
    const int64_t angle = int64_t(blockIdx.z) * a.angle_stride +
                          (piece < half ? piece * kVector : partner * kVector + a.upper_angles);
    cos = *at<Stored<T>>(at<T>(a.cos, angle)), sin = *at<Stored<T>>(at<T>(a.sin, angle));
  }

  // The whole warp calls this together.
  FB_DEVICE Stored<T> prepare(const fb_attention& a, const fb_heads& from, int half, int piece,
                              int team) const {
    float own[kVector], other[kVector], first[kVector], second[kVector];
    values[0].widen(own), values[1].widen(other);
    if (a.q.normalizes | a.k.normalizes | a.v.normalizes) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kVector; i++) squares += own[i] * own[i];
      const float factor = rsqrtf(__fdividef(lanes_sum(squares, team), a.head_size) + from.eps);
      weights[0].widen(first), weights[1].widen(second);
#pragma unroll
      for (int i = 0; from.normalizes && i < kVector; i++) {
        own[i] = rounded<T>(own[i] * factor * (first[i] + from.weight_offset));
        other[i] = rounded<T>(other[i] * factor * (second[i] + from.weight_offset));
      }
    }
    if (half) {
      const float sign = piece < half ? -1 : 1;
      cos.widen(first), sin.widen(second);
#pragma unroll
      for (int i = 0; i < kVector; i++) own[i] = own[i] * first[i] + sign * other[i] * second[i];
    }
    return Stored<T>::of(own);
  }
};

// A lane's eight elements of a part.
struct Part {
  float largest = kLowest, total = 0, sums[kVector] = {};

  FB_DEVICE void store(float* part, int size, int piece) const {
    store_vector(part + piece * kVector, sums);
    if (!piece) *at<float2>(part + size) = {largest, total};
  }

  FB_DEVICE void merge(const float* parts, int count, int stride, int size, int piece) {
#pragma unroll 1
    for (int first = 0; first < count; first += kWarps) {
      float2 tails[kWarps];
      float each[kWarps][kVector], top = largest;
#pragma unroll
      for (int i = 0; i < kWarps; i++) {
        const float* part = parts + min(first + i, count - 1) * stride;
        tails[i] = *at<const float2>(part + size);
        load_vector(part + piece * kVector, each[i]);
      }
#pragma unroll
      for (int i = 0; i < kWarps; i++) top = fmaxf(top, tails[i].x);
      const float kept = quick_exp2(largest - top);
      largest = top, total *= kept;
#pragma unroll
      for (int d = 0; d < kVector; d++) sums[d] *= kept;
#pragma unroll
      for (int i = 0; i < kWarps; i++) {
        const float weight = first + i < count ? quick_exp2(tails[i].x - top) : 0;
        total += weight * tails[i].y;
#pragma unroll
        for (int d = 0; d < kVector; d++) sums[d] += weight * each[i][d];
      }
    }
  }
};

// Merges the block's kParts into `part`, and then the splits'. The whole block calls this, and the
// threads that `have_piece` of a head store it.
template <class T, int kParts = kWarps>
FB_DEVICE void finish(const fb_attention& a, const Geometry& geometry, Part part,
                      const float* parts, int splits, bool has_piece, int slot, int head,
                      int piece) {
  __shared__ bool is_last;
  const int size = fb_output_size(&a), floats = part_floats(size), stride = geometry.heads * floats;
  const int64_t unit = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
  float* others = at<float>(a.workspace + geometry.counter_bytes(), unit * gridDim.x * stride);
  const float sink = a.sinks && has_piece ? load_any(at<char>(a.sinks), a.sink_dtype, head) : 0;
  // A loop, so that the second merge finds its code fetched.
#pragma unroll 1
  for (int count = kParts, rest = splits > 1 ? splits : 0;; count = rest, rest = 0) {
    if (has_piece) part.merge(parts + slot * floats, count, stride, size, piece);
    if (!rest) break;
    if (has_piece) part.store(others + blockIdx.x * stride + slot * floats, size, piece);
    __syncthreads();
    if (!threadIdx.x) {
      __threadfence();
      // The counter wraps round to zero, ready for the next call.
      is_last = int(atomicInc(at<unsigned>(a.workspace, unit), splits - 1)) == splits - 1;
      if (is_last) __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    part = {}, parts = others;
  }
  if (!has_piece) return;
  if (a.sinks) part.total += quick_exp2(sink * kLog2e - part.largest);
  const float inverse = __fdividef(1, part.total);
#pragma unroll
  for (int i = 0; i < kVector; i++) part.sums[i] *= inverse;
  const int64_t first = (int64_t(blockIdx.z) * a.heads + head) * size;
  store_vector(at<T>(a.out, first + piece * kVector), part.sums);
}

// An Engine is made from a Span, and starts its first loads then. Its `query` is what it keeps of
// q, and its `run` leaves a part for each head at the address that it is given. Until then,
// kSharedBytes there are its own.
template <class T, class Engine>
__global__ __launch_bounds__(kThreads, 1) void attend_kernel(const FB_IN_PLACE fb_attention a,
                                                             const Geometry geometry) {
  __shared__ Fresh<T> fresh;
  extern __shared__ __align__(16) float parts[];  // [warp][head]
  const int size = a.head_size, pieces = size / kVector, team = 1 << geometry.team_shift;
  const int piece = threadIdx.x & (team - 1), slot = threadIdx.x >> geometry.team_shift;
  const int kv_head = blockIdx.y / geometry.chunks, group = a.heads / a.kv_heads;
  const int skipped = blockIdx.y % geometry.chunks * geometry.heads;
  const int heads = min(geometry.heads, group - skipped), head = kv_head * group + skipped + slot;
  const bool is_q = slot < heads, is_k = slot == heads, is_v = slot == heads + 1;
  const fb_heads from = is_q ? a.q : is_k ? a.k : a.v;
  const bool has_piece = piece < pieces && slot < heads + 2;
  const int half = !is_v && piece * kVector < a.rotary ? a.rotary / (2 * kVector) : 0;
  let_next_kernel_start();
  if (from.weight && has_piece) prefetch_l2(at<Stored<T>>(from.weight, piece));
  if (a.sinks && is_q) prefetch_l2(at<char>(a.sinks, head * fb_dtype_bytes(a.sink_dtype)));
  // The table and the old positions are settled, so their loads need not wait.
  const Span<T> span(a, geometry, kv_head, head - slot, Engine::kIsUsual);
  if (int(blockIdx.x) >= span.splits) return;
  if (span.is_consecutive) await_inputs();
  Engine engine(span, team);
  span.prefetch(span.begin, min(span.end - span.begin, kUnsplitPositions), threadIdx.x, kThreads);
  await_inputs();

  Incoming<T> incoming;
  if (has_piece) incoming.fetch(a, from, is_q ? head : kv_head, half, piece);
  Stored<T> mine = incoming.prepare(a, from, half, piece, team);
  const float scale = span.is_quantized ? scale_for(lanes_max(mine.magnitude(), team)) : 0;
  if (has_piece && !is_q && !blockIdx.x && (!skipped || span.is_quantized))
    mine = span.store(is_v, piece, mine, scale);
  if (span.is_consecutive && geometry.only_appends) return;
  if (has_piece) fresh[slot][piece] = is_q ? Engine::query(mine, scale, slot) : mine;
  __syncthreads();

  engine.run(a, span, fresh, heads,
             parts + threadIdx.x / kLanes * geometry.heads * part_floats(size));

  Part part;
  if (!blockIdx.x) {
    float q[kVector], k[kVector], dot = 0;
    mine.widen(q);
    fresh[heads][min(piece, pieces - 1)].widen(k);
    fresh[heads + 1][min(piece, pieces - 1)].widen(part.sums);
#pragma unroll
    for (int i = 0; i < kVector; i++) dot += q[i] * k[i];
    part.largest = score_of(a, lanes_sum(has_piece ? dot : 0, team)), part.total = 1;
    if (span.has_bias && is_q) part.largest += bias_of(a, head, span.length);
  }
  __syncthreads();

  finish<T>(a, geometry, part, parts, span.splits, is_q && has_piece, slot, head, piece);
}

template <class T, class Engine>
fb_status start_with(const fb_context* context, const fb_attention& a, const Geometry& g) {
  const dim3 grid(g.splits, a.kv_heads * g.chunks, a.batch);
  const int part_bytes = kWarps * g.heads * part_floats(a.head_size) * sizeof(float);
  const int shared_bytes = int(fb_max(part_bytes, Engine::kSharedBytes));
  if (a.consecutive) {
    Geometry first = g;
    first.only_appends = true;
    FB_TRY((start_early<attend_kernel<T, Engine>>(context, {1, grid.y, grid.z}, kThreads,
                                                  shared_bytes, a, first)));
  }
  return start_early<attend_kernel<T, Engine>>(context, grid, kThreads, shared_bytes, a, g);
}

fb_status start_wide(const fb_context* context, const fb_attention& a, const Geometry& geometry);

// sm_80, for 16-bit elements, and no pages of codes.
fb_status start_on_tensor_cores(const fb_context* context, const fb_attention& a,
                                const Geometry& geometry);
fb_status start_sliced(const fb_context* context, const fb_attention& a, const Geometry& geometry);

}  // namespace fb::layers::attention
