// The gradients of q, k and the gates, once the scans are done, so a block takes any chunk. In the
// terms of delta_rule.cuh, and less the norms' factors:
//
//   X = Z S^T     Y = dO S^T     W = U dS'^T
//   G = -beta * strictly_lower(Z U^T * D)      H = dO U^T * D      (of K K^T and of Q K^T)
//   dQ = since * Y + H K      dK = until * W - beta * since * X + H^T Q + (G + G^T) K
//
// A warp has 16 tokens, and one half of the columns of each of these.
#include "gpu/nvidia/delta_rule.cuh"

namespace fb::layers::delta {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kLanes;
constexpr int kSlice = 32;  // columns of V in a stage

struct Stage {
  Tile<kSlice, sizeof(Column) / sizeof(BFloat)> columns;
  Tile<kChunk, kSlice> grad_out, v;
};

struct Shared {
  Keys keys;
  // Shares of each token's sums. The logarithm of its decay is in three kinds of term: those that
  // depend on the decay up to it, up to an earlier token, and on the chunk's total.
  float of_beta[2][kChunk], up_to[2 + 4][kChunk], after[2][kChunk];
  float along_q[2][kChunk], along_k[2][kChunk], of_total[kWarps];
};

#if __CUDA_ARCH__ >= 800

struct Pairs {  // in place of the first stage
  Tile<kChunk, kChunk> g, h;
};
static_assert(sizeof(Pairs) <= sizeof(Stage) && sizeof(Shared) % 16 == 0);

constexpr int kGradState = kKeys, kU = 2 * kKeys, kZ = kU + kChunk;  // within a Column

using Side = float[kKeys / 16][4];

FB_DEVICE void put_rows(float (&to)[kChunk], const float (&shares)[2], int top) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float sum = lanes_sum(shares[i], 4);
    if (!lane_t()) to[top + row_in(2 * i)] = sum;
  }
}

// Calls `use(n, e, element)` for the lane's elements of Q or K that lie as a Side does.
template <class Use>
FB_DEVICE void with_elements(const Tile<kChunk, kKeys>& tile, int top, int left, Use use) {
#pragma unroll
  for (int n = 0; n < kKeys / 16; n += 2) {
    uint32_t a[4];
    tile.load_a<false>(a, top, left + 8 * n);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 pair = unpack_pair<BFloat>(a[i]);
      use(n + i / 2, i % 2 * 2, pair.x), use(n + i / 2, i % 2 * 2 + 1, pair.y);
    }
  }
}

FB_DEVICE void dot_rows(float (&shares)[2], const Side& sums, const Tile<kChunk, kKeys>& tile,
                        int top, int left) {
  with_elements(tile, top, left, [&](int n, int e, float x) { shares[e / 2] += x * sums[n][e]; });
}

// Takes out the part along the row itself, which a norm removes.
FB_DEVICE void store_side(const Job& job, const fb_strided& array, Side& sums,
                          const Tile<kChunk, kKeys>& tile, const float (&along)[2][kChunk],
                          const float (&factors)[kChunk], float scale, int top, int left) {
  const fb_recurrence& r = job.rule.recurrence;
  float removed[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int i = top + row_in(2 * half);
    const float factor = r.normalizes ? factors[i] / scale : 0;
    removed[half] = (along[0][i] + along[1][i]) * factor * factor;
  }
  with_elements(tile, top, left, [&](int n, int e, float x) {
    sums[n][e] -= x * removed[e / 2];
    const int token = blockIdx.x * kChunk + top + row_in(e), col = left + col_in(n, 0);
    if (e % 2 && token < r.tokens && col < r.key_size)
      *at<uint32_t>(row_of(array, token, blockIdx.y, col)) =
          pack_pair<BFloat>(sums[n][e - 1], sums[n][e]);
  });
}

FB_DEVICE void store_gates(const Job& job, Shared& own) {
  const int i = threadIdx.x, token = blockIdx.x * kChunk + i;
  if (i >= kChunk || token >= job.rule.recurrence.tokens) return;
  float of_step = 0;
  for (float share : own.of_total) of_step += share * own.keys.gates.since[kChunk - 1];
#pragma unroll 8
  for (int j = 0; j < kChunk; j++) of_step += j < i ? own.after[0][j] : own.up_to[0][j];
  auto store = [&](const fb_strided& array, float value) {
    store_any(at<char>(array.address), fb_dtype(array.element),
              fb_offset_of(&array, 0, blockIdx.z, token, blockIdx.y), value);
  };
  store(job.rule.grad_step, of_step);
  store(job.rule.grad_beta, own.of_beta[0][i] + own.of_beta[1][i]);
}

#endif

__global__ __launch_bounds__(kThreads) void differentiate(const FB_IN_PLACE Job job, int stages) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  Shared& own = *at<Shared>(shared);
  Stage* all = at<Stage>(&own + 1);
  const fb_recurrence& r = job.rule.recurrence;
  const Keys& keys = own.keys;
  const Gates& gates = keys.gates;
  const int chunk = blockIdx.x, warp = threadIdx.x / kLanes, top = warp % 4 * 16, side = warp / 4;
  const int left = side * kKeys / 2, first = side * kChunk / 2;
  Side x = {}, y = {}, w = {};
  float g[4][4] = {}, h[4][4] = {}, zv[2][4] = {}, states = 0;
  uint32_t a[4];
  own.keys.fetch<kThreads>(job, chunk);
  pipeline((r.value_size + kSlice - 1) / kSlice, stages,
           [&](int step, int stage) {
             Stage& s = all[stage];
             s.columns.fetch<kThreads>(job.column(chunk, step * kSlice)->state, kZ + kChunk);
             s.grad_out.fetch<kThreads>(job, r.out, chunk, blockIdx.y, step * kSlice, r.value_size);
             s.v.fetch<kThreads>(job, r.v, chunk, blockIdx.y, step * kSlice, r.value_size);
           },
           [&](int, int stage) {
             const auto& columns = all[stage].columns;
#pragma unroll
             for (int depth = 0; depth < kSlice; depth += 16) {
               columns.load_a<true>(a, kZ + top, depth);
               columns.multiply<true>(x, a, left, depth),
                   columns.multiply<true>(g, a, kU + first, depth);
               all[stage].v.multiply<false>(zv, a, top, depth);
               all[stage].grad_out.load_a<false>(a, top, depth);
               columns.multiply<true>(y, a, left, depth),
                   columns.multiply<true>(h, a, kU + first, depth);
               columns.load_a<true>(a, kU + top, depth);
               columns.multiply<true>(w, a, kGradState + left, depth);
             }
             for (int i = threadIdx.x * kVector; i < kSlice * kKeys; i += kThreads * kVector) {
               float state[kVector], gradient[kVector];
               load_vector(&columns.rows[i / kKeys][i % kKeys], state);
               load_vector(&columns.rows[i / kKeys][kGradState + i % kKeys], gradient);
#pragma unroll
               for (int e = 0; e < kVector; e++) states += state[e] * gradient[e];
             }
           });
  states = lanes_sum(states);
  if (threadIdx.x % kLanes == 0) own.of_total[warp] = states;

  float of_beta[2] = {}, up_to[2] = {}, after[2] = {};
  dot_rows(of_beta, x, keys.k, top, left), dot_rows(up_to, y, keys.q, top, left);
  dot_rows(after, w, keys.k, top, left);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int i = top + row_in(2 * half);
    const float of_x = -gates.since[i] * gates.of_k[i], of_y = gates.since[i] * gates.of_q[i];
    const float of_w = gates.until[i] * gates.of_k[i], beta = gates.beta[i];
    of_beta[half] *= of_x, after[half] *= of_w;
    up_to[half] = up_to[half] * of_y + of_beta[half] * beta;
    if (!side && lane_t() == lane_g() / 2)  // the diagonal of Z V^T
      of_beta[half] += lane_g() % 2 ? zv[half][2 * half + 1] : zv[half][2 * half];
#pragma unroll
    for (int n = 0; n < kKeys / 16; n++)
#pragma unroll
      for (int e = 2 * half; e < 2 * half + 2; e++)
        y[n][e] *= of_y, w[n][e] = w[n][e] * of_w + x[n][e] * of_x * beta;
  }

  Pairs& pairs = *at<Pairs>(all);
  float kk[4][4] = {}, qk[4][4] = {};
  keys.overlap(kk, qk, top, first);
#pragma unroll
  for (int n = 0; n < 4; n++) {
    float by_column[2] = {};
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int i = top + row_in(e), j = first + col_in(n, e);
      const float factor = gates.decay(i, j) * gates.of_k[j];
      g[n][e] = j < i ? -g[n][e] * factor * gates.of_k[i] : 0;
      of_beta[e / 2] += g[n][e] * kk[n][e];
      g[n][e] *= gates.beta[i], h[n][e] *= factor * gates.of_q[i];
      const float of_decay = j < i ? g[n][e] * kk[n][e] + h[n][e] * qk[n][e] : 0;
      up_to[e / 2] += of_decay, by_column[e % 2] -= of_decay;
      if (e % 2 == 0) continue;
      *at<uint32_t>(&pairs.g.rows[i][j - 1]) = pack_pair<BFloat>(g[n][e - 1], g[n][e]);
      *at<uint32_t>(&pairs.h.rows[i][j - 1]) = pack_pair<BFloat>(h[n][e - 1], h[n][e]);
    }
#pragma unroll
    for (int e = 0; e < 2; e++) {
      for (int mask = 4; mask < kLanes; mask *= 2) by_column[e] += shuffle_xor(by_column[e], mask);
      if (!lane_g()) own.up_to[2 + warp % 4][first + col_in(n, e)] = by_column[e];
    }
  }
  put_rows(own.of_beta[side], of_beta, top), put_rows(own.up_to[side], up_to, top);
  put_rows(own.after[side], after, top);
  __syncthreads();

  if (threadIdx.x < kChunk) {
    for (int share = 1; share < 2 + 4; share++)
      own.up_to[0][threadIdx.x] += own.up_to[share][threadIdx.x];
    own.after[0][threadIdx.x] += own.after[1][threadIdx.x];
  }
#pragma unroll 1
  for (int depth = 0; depth < kChunk; depth += 16) {
    if (depth <= top) {
      pairs.h.load_a<false>(a, top, depth), keys.k.multiply<true>(y, a, left, depth);
      pairs.g.load_a<false>(a, top, depth), keys.k.multiply<true>(w, a, left, depth);
    }
    if (depth >= top) {
      pairs.h.load_a<true>(a, top, depth), keys.q.multiply<true>(w, a, left, depth);
      pairs.g.load_a<true>(a, top, depth), keys.k.multiply<true>(w, a, left, depth);
    }
  }
  float along_q[2] = {}, along_k[2] = {};
  dot_rows(along_q, y, keys.q, top, left), dot_rows(along_k, w, keys.k, top, left);
  put_rows(own.along_q[side], along_q, top), put_rows(own.along_k[side], along_k, top);
  __syncthreads();
  store_side(job, job.rule.grad_q, y, keys.q, own.along_q, gates.of_q, r.q_scale, top, left);
  store_side(job, job.rule.grad_k, w, keys.k, own.along_k, gates.of_k, 1, top, left);
  store_gates(job, own);
#endif
}

}  // namespace

fb_status start_gradients(const fb_context* context, const Job& job) {
  const fb_recurrence& r = job.rule.recurrence;
  const int stages = stages_for(context, sizeof(Shared), sizeof(Stage));
  return launch<differentiate>(context, dim3(job.chunks, r.heads, r.batch), kThreads,
                               sizeof(Shared) + stages * sizeof(Stage), job, stages);
}

}  // namespace fb::layers::delta
