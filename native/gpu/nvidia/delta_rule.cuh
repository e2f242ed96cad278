// The gated delta rule by chunks of 64 tokens, in bfloat16 on tensor cores. With the state S before
// a chunk, and with rows that are tokens:
//
//   D[i][j] = the decay from token j to i, or 0 if j is later or of another sequence
//   T = inverse(I + beta * strictly_lower(K K^T * D))      P = Q K^T * D
//   U = T (beta * (V - since * K S))                       what the tokens write
//   O = since * Q S + P U                                  S' = total * S + K^T (until * U)
//
// T and P need no state, so all chunks make them at once. Only the rest is a scan. Q and K stay as
// they were given, and their norms join the factors of the rows.
#pragma once

#include "gpu/layers/training.cuh"

namespace fb::layers::delta {

constexpr int kChunk = 64, kKeys = 128;
constexpr int kScanColumns = 64;  // of the state, to a block of a scan

struct Gates {
  float logs[kChunk];    // of the decay since the chunk began, to base 2
  float number[kChunk];  // of sequences that have started in the chunk
  float since[kChunk], until[kChunk], beta[kChunk];
  float of_k[kChunk], of_q[kChunk];  // the norms' factors, and q's scale

  FB_DEVICE float decay(int i, int j) const {
    return j <= i && number[i] == number[j] ? quick_exp2(logs[i] - logs[j]) : 0;
  }
};

struct Prepared {
  BFloat t[kChunk][kChunk], p[kChunk][kChunk];
  Gates gates;
};

// What the backward pass keeps of one column of V in one chunk. Z is T^T dU.
struct Column {
  BFloat state[kKeys], grad_next_state[kKeys], u[kChunk], z[kChunk];
};

// The workspace has a Prepared for each chunk of each head, and for the backward pass its Columns.
struct Job {
  fb_delta_rule rule;
  int chunks, columns;
  uintptr_t kept, end;

  Job(const fb_delta_rule& given, bool backward)
      : rule(given),
        chunks(int(fb_ceil_div(given.recurrence.tokens, kChunk))),
        columns(int(fb_round_up(given.recurrence.value_size, kScanColumns))) {
    const int64_t count = int64_t(chunks) * given.recurrence.heads * given.recurrence.batch;
    kept = given.workspace + count * sizeof(Prepared);
    end = kept + (backward ? count * columns * sizeof(Column) : 0);
  }

  // Every grid has heads along y, and the batch along z.
  FB_DEVICE int64_t number(int chunk) const {
    return (int64_t(blockIdx.z) * gridDim.y + blockIdx.y) * chunks + chunk;
  }
  FB_DEVICE Prepared& prepared(int chunk) const {
    return *at<Prepared>(rule.workspace, number(chunk));
  }
  FB_DEVICE Column* column(int chunk, int index) const {
    return at<Column>(kept, number(chunk) * columns + index);
  }
  FB_DEVICE int tokens_in(int chunk) const { return rule.recurrence.tokens - chunk * kChunk; }
  FB_DEVICE int key_head() const {
    return blockIdx.y / (rule.recurrence.heads / rule.recurrence.key_heads);
  }
};

FB_DEVICE BFloat* row_of(const fb_strided& array, int token, int head, int col = 0) {
  return at<BFloat>(array.address, fb_offset_of(&array, blockIdx.z, token, head, col));
}

// In shared memory. The padding spreads ldmatrix's eight rows over all banks.
template <int kRows, int kCols>
struct alignas(16) Tile {
  BFloat rows[kRows][kCols + kVector];

  // By the whole block, with zeros past the edges.
  template <int kThreads>
  FB_DEVICE void fetch(const BFloat* from, int64_t stride, int height = kRows, int width = kCols) {
    constexpr int kAcross = kCols / kVector;
#pragma unroll 4
    for (int i = threadIdx.x; i < kRows * kAcross; i += kThreads) {
      const int row = i / kAcross, col = i % kAcross * kVector;
      const bool exists = row < height && col < width;
      copy_async<16>(shared_address(&rows[row][col]), from + (exists ? row * stride + col : 0),
                     exists ? 16 : 0);
    }
  }

  template <int kThreads>
  FB_DEVICE void fetch(const Job& job, const fb_strided& array, int chunk, int head, int left,
                       int size) {
    fetch<kThreads>(row_of(array, chunk * kChunk, head, left < size ? left : 0), array.strides[1],
                    job.tokens_in(chunk), size - left);
  }

  // 16 x 16 as mma's A, which is also how two of its results lie. If kTransposed, M runs across.
  template <bool kTransposed>
  FB_DEVICE void load_a(uint32_t (&a)[4], int m, int k) const {
    const int lane = threadIdx.x % kLanes, first = lane & 8, second = lane / 16 * 8;
    load_matrices<kTransposed>(
        a, shared_address(kTransposed ? &rows[k + second + lane % 8][m + first]
                                      : &rows[m + first + lane % 8][k + second]));
  }

  // sums += a @ 16 of K by 8 kCount of N. N runs down the tile, or across it if kTransposed.
  template <bool kTransposed, int kCount>
  FB_DEVICE void multiply(float (&sums)[kCount][4], const uint32_t (&a)[4], int n, int k) const {
    const int lane = threadIdx.x % kLanes, first = lane & 8, second = lane / 16 * 8;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      uint32_t b[4];
      load_matrices<kTransposed>(
          b, shared_address(kTransposed ? &rows[k + first + lane % 8][n + 8 * i + second]
                                        : &rows[n + 8 * i + second + lane % 8][k + first]));
      mma<BFloat>(sums[i], a, b[0], b[1]), mma<BFloat>(sums[i + 1], a, b[2], b[3]);
    }
  }
};

struct Keys {
  Tile<kChunk, kKeys> k, q;
  Gates gates;

  template <int kThreads>
  FB_DEVICE void fetch(const Job& job, int chunk, bool with_gates = true) {
    const fb_recurrence& r = job.rule.recurrence;
    k.fetch<kThreads>(job, r.k, chunk, job.key_head(), 0, r.key_size);
    q.fetch<kThreads>(job, r.q, chunk, job.key_head(), 0, r.key_size);
    if (with_gates && threadIdx.x < sizeof(Gates) / 16)
      copy_async<16>(shared_address(at<uint4>(&gates, threadIdx.x)),
                     at<uint4>(&job.prepared(chunk).gates, threadIdx.x));
  }

  // K K^T and Q K^T, for 16 rows.
  template <int kCount>
  FB_DEVICE void overlap(float (&kk)[kCount][4], float (&qk)[kCount][4], int top, int left) const {
#pragma unroll 2
    for (int depth = 0; depth < kKeys; depth += 16) {
      uint32_t a[4];
      k.load_a<false>(a, top, depth), k.multiply<false>(kk, a, left, depth);
      q.load_a<false>(a, top, depth), k.multiply<false>(qk, a, left, depth);
    }
  }
};

// Of element `e` of mma's result number `n`.
FB_DEVICE int row_in(int e) { return lane_g() + e / 2 * 8; }
FB_DEVICE int col_in(int n, int e) { return 8 * n + 2 * lane_t() + e % 2; }

// Calls `use(step, stage)` after `fetch(step, stage)`, which runs a step ahead with two stages.
template <class Fetch, class Use>
FB_DEVICE void pipeline(int steps, int stages, Fetch fetch, Use use) {
#pragma unroll 1
  for (int step = 1 - stages; step < steps; step++) {
    const int next = step + stages - 1;
    if (next < steps) fetch(next, next & (stages - 1));
    commit_copies();
    if (step < 0) continue;
    stages == 1 ? wait_copies<0>() : wait_copies<1>();
    __syncthreads();
    use(step, step & (stages - 1));
    __syncthreads();
  }
}

inline int stages_for(const fb_context* context, int fixed_bytes, int stage_bytes) {
  return fixed_bytes + 2 * stage_bytes <= device_of(context->target).shared_bytes ? 2 : 1;
}

// Fills the gradients of q, k and the gates, from the Columns.
fb_status start_gradients(const fb_context* context, const Job& job);

}  // namespace fb::layers::delta
