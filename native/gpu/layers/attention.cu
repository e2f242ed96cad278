// Attention for one new token in each sequence, with its rotation and its append to the KV cache.
//
// The cache is (batch, KV heads, capacity, head size). A block takes one KV head with up to kHeads
// of the query heads that share it, so the cache is read once for them all. A team of lanes holds a
// position, eight elements to a lane, and keeps an online softmax of its own; the next positions
// are on their way from memory meanwhile. Long contexts are split over blocks, as in
// FlashDecoding, and the last block to finish merges the parts. Only the device knows the length,
// so the grid has room for the most splits, and the blocks that are not needed leave at once.
#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kMostSplits = 32;
constexpr int kUnsplitPositions = 256;  // up to here, a merge costs more than it saves
constexpr int kSplitPositions = 64;     // the fewest in a split
constexpr float kLog2e = 1.44269504f;
constexpr float kLowest = -1e30f;  // finite, so that the difference of two is not NaN

// Softmax over some of the positions, for one head: the sums of weighted values, and after them the
// largest score and the sum of the weights.
FB_INLINE int part_floats(int head_size) { return head_size + 4; }

struct Geometry {
  int heads;       // query heads to a block
  int chunks;      // blocks to a KV head
  int splits;      // the most
  int team_shift;  // log2 of the lanes to a position
  int64_t units;   // blocks to a split

  Geometry(const fb_attention& a, int processors) {
    const int group = a.heads / a.kv_heads;
    heads = group > 4 && a.head_size <= 128 ? 8 : 4;
    chunks = int(fb_ceil_div(group, heads));
    units = int64_t(a.batch) * a.kv_heads * chunks;
    splits = int(fb_max(1, fb_min(kMostSplits, processors / units)));
    for (team_shift = 0; kVector << team_shift < a.head_size;) team_shift++;
  }

  // The workspace has a counter for each unit, and then the splits' parts.
  __host__ __device__ int64_t counter_bytes() const { return fb_round_up(units * 4, 16); }
};

// Eight elements as they are stored.
template <class T>
struct Stored {
  uint4 words[sizeof(T) / 2];

  FB_DEVICE void widen(float (&values)[kVector]) const {
    load_vector(reinterpret_cast<const T*>(words), values);
  }
};

// One warp normalises and rotates one head's vector.
template <class T>
FB_DEVICE void prepare(const fb_attention& a, const T* from, const T* weight, bool rotate, T* to) {
  constexpr int kPerLane = FB_MOST_HEAD_SIZE / 2 / kLanes;
  const int half = a.head_size / 2, lane = threadIdx.x % kLanes;
  const int64_t angles = int64_t(blockIdx.z) * a.head_size;
  float values[kPerLane][2] = {}, weights[kPerLane][2], cos[kPerLane][2], sin[kPerLane][2];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; i++)
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (i * kLanes + lane >= half) continue;
      const int d = i * kLanes + lane + side * half;
      values[i][side] = to_float(from[d]);
      if (weight) weights[i][side] = to_float(weight[d]);
      if (rotate) cos[i][side] = to_float(*at<T>(a.cos, angles + d));
      if (rotate) sin[i][side] = to_float(*at<T>(a.sin, angles + d));
    }
  if (weight) {
#pragma unroll
    for (int i = 0; i < 2 * kPerLane; i++) squares += values[i / 2][i % 2] * values[i / 2][i % 2];
    squares = lanes_sum(squares);
  }
  const float factor = rsqrtf(squares / a.head_size + a.eps);
#pragma unroll
  for (int i = 0; i < kPerLane; i++) {
    if (i * kLanes + lane >= half) continue;
    float low = values[i][0], high = values[i][1];
    if (weight) {
      low = rounded<T>(rounded<T>(low * factor) * weights[i][0]);
      high = rounded<T>(rounded<T>(high * factor) * weights[i][1]);
    }
    T* out = to + i * kLanes + lane;
    out[0] =
        from_float<T>(rotate ? rounded<T>(low * cos[i][0]) - rounded<T>(high * sin[i][0]) : low);
    out[half] =
        from_float<T>(rotate ? rounded<T>(high * cos[i][1]) + rounded<T>(low * sin[i][1]) : high);
  }
}

struct Merged {
  float largest, total, sums[2];
};

// Elements d and d + 1 of one head, over parts that are `stride` floats apart.
template <class Pointer>
FB_DEVICE Merged merge(Pointer part, int count, int stride, int head_size, int d) {
  constexpr int kAtOnce = 8;
  Merged m = {kLowest, 0, {}};
  for (int first = 0; first < count; first += kAtOnce) {
    Merged each[kAtOnce];
    float largest = m.largest;
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      const Pointer from = part + (first + i) * stride;
      each[i] = {kLowest, 0, {}};
      if (first + i < count)
        each[i] = {from[head_size], from[head_size + 1], {from[d], from[d + 1]}};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) largest = fmaxf(largest, each[i].largest);
    const float kept = quick_exp2(m.largest - largest);
    m = {largest, m.total * kept, {m.sums[0] * kept, m.sums[1] * kept}};
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      const float weight = quick_exp2(each[i].largest - largest);
      m.total += weight * each[i].total;
      m.sums[0] += weight * each[i].sums[0], m.sums[1] += weight * each[i].sums[1];
    }
  }
  return m;
}

template <class T>
FB_DEVICE void finish(const fb_attention& a, int head, int d, Merged m) {
  if (a.sinks) m.total += quick_exp2(at<float>(a.sinks)[head] * kLog2e - m.largest);
  T* out = at<T>(a.out, (int64_t(blockIdx.z) * a.heads + head) * a.head_size + d);
  out[0] = from_float<T>(m.sums[0] / m.total), out[1] = from_float<T>(m.sums[1] / m.total);
}

// This block's run of positions. The new one is `length`.
struct Span {
  int begin, end, splits;

  FB_DEVICE Span(const fb_attention& a, int length) {
    const int first = int(fb_window_start(&a, length)), count = length + 1 - first;
    splits = count <= kUnsplitPositions ? 1 : min(int(gridDim.x), count / kSplitPositions);
    const int share = (count + splits - 1) / splits;
    begin = first + blockIdx.x * share;
    end = min(begin + share, length + 1);
  }
};

// One team's online softmax. Scores are in units of log 2.
template <int kHeads>
struct Softmax {
  float q[kHeads][kVector], sums[kHeads][kVector] = {}, largest[kHeads], total[kHeads] = {};

  template <class T, int kCount>
  FB_DEVICE void add(const fb_attention& a, int team, const Stored<T> (&keys)[kCount],
                     const Stored<T> (&values)[kCount], const bool (&seen)[kCount]) {
    float scores[kHeads][kCount] = {}, wide[kVector];
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      keys[u].widen(wide);
#pragma unroll
      for (int at = 0; at < kHeads * kVector; at++)
        scores[at % kHeads][u] += q[at % kHeads][at / kHeads] * wide[at / kHeads];
    }
    for (int mask = team / 2; mask; mask /= 2)
#pragma unroll
      for (int at = 0; at < kHeads * kCount; at++)
        scores[at / kCount][at % kCount] += shuffle_xor(scores[at / kCount][at % kCount], mask);
    if (a.softcap)
#pragma unroll
      for (int at = 0; at < kHeads * kCount; at++) {
        float& score = scores[at / kCount][at % kCount];
        score = a.softcap * kLog2e * (1 - __fdividef(2, 1 + quick_exp2(2 * score / a.softcap)));
      }
#pragma unroll
    for (int h = 0; h < kHeads; h++) {
      float top = largest[h];
#pragma unroll
      for (int u = 0; u < kCount; u++) top = seen[u] ? fmaxf(top, scores[h][u]) : top;
      const float kept = quick_exp2(largest[h] - top);
      largest[h] = top, total[h] *= kept;
#pragma unroll
      for (int i = 0; i < kVector; i++) sums[h][i] *= kept;
#pragma unroll
      for (int u = 0; u < kCount; u++)
        total[h] += scores[h][u] = seen[u] ? quick_exp2(scores[h][u] - top) : 0;
    }
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      if (!seen[u]) continue;  // a hidden position may hold anything
      values[u].widen(wide);
#pragma unroll
      for (int at = 0; at < kHeads * kVector; at++)
        sums[at / kVector][at % kVector] += scores[at / kVector][u] * wide[at % kVector];
    }
  }

  // Afterwards every team has the whole warp's.
  FB_DEVICE void merge_teams(int team) {
    for (int mask = team; mask < kLanes; mask *= 2)
#pragma unroll
      for (int h = 0; h < kHeads; h++) {
        const float top = fmaxf(largest[h], shuffle_xor(largest[h], mask));
        const float kept = quick_exp2(largest[h] - top);
        largest[h] = top, total[h] = total[h] * kept + shuffle_xor(total[h] * kept, mask);
#pragma unroll
        for (int i = 0; i < kVector; i++)
          sums[h][i] = sums[h][i] * kept + shuffle_xor(sums[h][i] * kept, mask);
      }
  }
};

template <class T, int kHeads>
__global__ __launch_bounds__(kThreads, 1) void attend_kernel(const FB_IN_PLACE fb_attention a,
                                                             const Geometry geometry) {
  constexpr int kCount = sizeof(T) == 2 && kHeads == 4 ? 4 : 2;  // positions in a team's step
  __shared__ Stored<T> fresh[kHeads + 2][FB_MOST_HEAD_SIZE / kVector];  // each q, then k and v
  __shared__ bool is_last;
  extern __shared__ __align__(16) float parts[];  // [warp][head]
  const int size = a.head_size, pieces = size / kVector, warp = threadIdx.x / kLanes;
  const int team = 1 << geometry.team_shift, teams = kThreads >> geometry.team_shift;
  const int piece = threadIdx.x & (team - 1), slot = threadIdx.x >> geometry.team_shift;
  const int kv_head = blockIdx.y / geometry.chunks, chunk = blockIdx.y % geometry.chunks;
  const int group = a.heads / a.kv_heads, heads = min(kHeads, group - chunk * kHeads);
  const int first_head = kv_head * group + chunk * kHeads;
  const int64_t line = int64_t(blockIdx.z) * a.kv_heads + kv_head;
  let_next_kernel_start();
  {
    // What is read this early may be stale, but a prefetch of any address is harmless.
    const volatile fb_kv_cache* early = at<fb_kv_cache>(a.cache);
    const int64_t keys = early->keys, values = early->values, first = line * early->capacity;
    const Span span(a, int(early->length));
    const int bytes = min(span.end - span.begin, kUnsplitPositions) * size * int(sizeof(T));
    for (int byte = threadIdx.x * 64; byte < bytes; byte += kThreads * 64) {
      const int64_t offset = (first + span.begin) * size * int(sizeof(T)) + byte;
      prefetch_l2(at<char>(keys, offset)), prefetch_l2(at<char>(values, offset));
    }
  }
  await_inputs();

  const fb_kv_cache cache = *at<fb_kv_cache>(a.cache);
  const int length = int(cache.length);
  const Span span(a, length);
  if (int(blockIdx.x) >= span.splits) return;
  Stored<T>* keys = at<Stored<T>>(cache.keys, line * cache.capacity * pieces + piece);
  Stored<T>* values = at<Stored<T>>(cache.values, line * cache.capacity * pieces + piece);
  const uint8_t* mask = at<uint8_t>(cache.mask, blockIdx.z * cache.mask_stride);

  Stored<T> next_keys[kCount], next_values[kCount];
  uint8_t next_mask[kCount];
  auto fetch = [&](int first) {
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      const int position = first + u * teams + slot;
      const bool is_old = position < min(span.end, length), has_piece = is_old && piece < pieces;
      next_keys[u] = has_piece ? keys[int64_t(position) * pieces] : Stored<T>{};
      next_values[u] = has_piece ? values[int64_t(position) * pieces] : Stored<T>{};
      next_mask[u] = is_old && cache.mask ? mask[position] : position < span.end;
    }
  };
  fetch(span.begin);

  for (int i = warp; i < heads + 2; i += kWarps) {
    const bool is_q = i<heads, is_v = i> heads;
    const T* from = is_q ? at<T>(a.q, (int64_t(blockIdx.z) * a.heads + first_head + i) * size)
                         : at<T>(is_v ? a.v : a.k, line * size);
    prepare(a, from,
            at<T>(is_q   ? a.q_norm
                  : is_v ? 0
                         : a.k_norm),
            a.cos && !is_v, at<T>(fresh[is_q ? i : kHeads + is_v]));
  }
  __syncthreads();
  if (!blockIdx.x && !chunk && !slot && piece < pieces) {
    keys[int64_t(length) * pieces] = fresh[kHeads][piece];
    values[int64_t(length) * pieces] = fresh[kHeads + 1][piece];
  }

  Softmax<kHeads> softmax;
#pragma unroll
  for (int h = 0; h < kHeads; h++) {
    const Stored<T> stored = h < heads && piece < pieces ? fresh[h][piece] : Stored<T>{};
    stored.widen(softmax.q[h]);
#pragma unroll
    for (int i = 0; i < kVector; i++) softmax.q[h][i] *= a.scale * kLog2e;
    softmax.largest[h] = kLowest;
  }
  for (int first = span.begin; first < span.end; first += kCount * teams) {
    Stored<T> now_keys[kCount], now_values[kCount];
    bool seen[kCount];
#pragma unroll
    for (int u = 0; u < kCount; u++) {
      const bool is_new = first + u * teams + slot == length && piece < pieces;
      now_keys[u] = is_new ? fresh[kHeads][piece] : next_keys[u];
      now_values[u] = is_new ? fresh[kHeads + 1][piece] : next_values[u];
      seen[u] = next_mask[u];
    }
    fetch(first + kCount * teams);
    softmax.add(a, team, now_keys, now_values, seen);
  }

  softmax.merge_teams(team);
  const int floats = part_floats(size), stride = kHeads * floats;
#pragma unroll
  for (int h = 0; h < kHeads; h++) {
    float* part = parts + warp * stride + h * floats;
    if (int(threadIdx.x % kLanes) < pieces) store_vector(part + piece * kVector, softmax.sums[h]);
    if (threadIdx.x % kLanes == 0)
      part[size] = softmax.largest[h], part[size + 1] = softmax.total[h];
  }
  __syncthreads();

  const int64_t unit = int64_t(blockIdx.z) * gridDim.y + blockIdx.y;
  volatile float* splits =
      at<float>(a.workspace + geometry.counter_bytes(), unit * gridDim.x * stride);
  for (int pair = 2 * threadIdx.x; pair < heads * size; pair += 2 * kThreads) {
    const int h = pair / size, d = pair % size;
    const Merged m = merge(parts + h * floats, kWarps, stride, size, d);
    if (span.splits == 1) {
      finish<T>(a, first_head + h, d, m);
    } else {
      volatile float* part = splits + blockIdx.x * stride + h * floats;
      part[d] = m.sums[0], part[d + 1] = m.sums[1];
      if (!d) part[size] = m.largest, part[size + 1] = m.total;
    }
  }
  if (span.splits == 1) return;
  __threadfence();
  __syncthreads();
  // The counter wraps round to zero, ready for the next call.
  if (!threadIdx.x)
    is_last = int(atomicInc(at<unsigned>(a.workspace, unit), span.splits - 1)) == span.splits - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  for (int pair = 2 * threadIdx.x; pair < heads * size; pair += 2 * kThreads) {
    const int h = pair / size, d = pair % size;
    finish<T>(a, first_head + h, d, merge(splits + h * floats, span.splits, stride, size, d));
  }
}

}  // namespace

fb_status attend_workspace(const fb_context* context, const fb_attention* a, int64_t* bytes) {
  FB_TRY(require_vectors("attend", a->head_size, 0));
  const Geometry g(*a, device_of(context->target).processors);
  const int64_t parts = g.splits == 1 ? 0 : g.units * g.splits * g.heads;
  *bytes = g.counter_bytes() + parts * part_floats(a->head_size) * sizeof(float);
  return FB_OK;
}

fb_status attend(const fb_context* context, const fb_attention* a) {
  FB_TRY(require_vectors("attend", a->head_size, 0));
  const Geometry g(*a, device_of(context->target).processors);
  const dim3 grid(g.splits, a->kv_heads * g.chunks, a->batch);
  const int shared_bytes = kWarps * g.heads * part_floats(a->head_size) * sizeof(float);
  return with_dtype(a->dtype, [&](auto element) {
    using T = decltype(element);
    return g.heads == 4 ? start<attend_kernel<T, 4>>(context, grid, kThreads, shared_bytes, *a, g)
                        : start<attend_kernel<T, 8>>(context, grid, kThreads, shared_bytes, *a, g);
  });
}

}  // namespace fb::layers
