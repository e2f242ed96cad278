// The chunks' matrices, and the scans over them. See delta_rule.cuh.
//
// The columns of a state never meet, so a warp takes 16 of them, and works on transposes: the state
// is then always mma's A or its result, and never leaves the registers.
#include "gpu/nvidia/delta_rule.cuh"

namespace fb::layers {
namespace delta {
namespace {

constexpr int kThreads = 128;

struct Preparation {
  Keys keys;
  alignas(16) float lower[kChunk][kChunk + 4];  // transposed
};

#if __CUDA_ARCH__ >= 800

FB_DEVICE float read_gate(const fb_strided& array, int token, float otherwise) {
  if (!array.address) return otherwise;
  return load_any(at<char>(array.address), fb_dtype(array.element),
                  fb_offset_of(&array, 0, blockIdx.z, token, blockIdx.y));
}

// By one warp, with two tokens to a lane. Those past the end neither decay the state nor write.
FB_DEVICE void fill_decays(const fb_delta_rule& rule, Gates& gates) {
  const fb_recurrence& r = rule.recurrence;
  const int lane = threadIdx.x;
  float logs_before = 0, number_before = 0;
#pragma unroll 1
  for (int i = lane; i < kChunk; i += kLanes) {
    const int token = blockIdx.x * kChunk + i;
    float logs = 0, number = 0, beta = 0;
    if (token < r.tokens) {
      const float step = read_gate(r.step, token, 0) + read_gate(r.step_bias, token, 0);
      const fb_gates own =
          fb_gates_of(&r, step, read_gate(r.rate, token, 1), read_gate(r.beta, token, 0));
      logs = own.log_decay * kLog2e, beta = own.gain;
      if (rule.starts) number = *at<uint8_t>(rule.starts, int64_t(blockIdx.z) * r.tokens + token);
    }
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float earlier = shuffle(logs, lane - distance), more = shuffle(number, lane - distance);
      if (lane >= distance) logs += earlier, number += more;
    }
    gates.logs[i] = logs += logs_before, gates.number[i] = number += number_before;
    gates.since[i] = number ? 0 : quick_exp2(logs), gates.beta[i] = beta;
    logs_before = shuffle(logs, kLanes - 1), number_before = shuffle(number, kLanes - 1);
  }
  __syncwarp();
  for (int i = lane; i < kChunk; i += kLanes) gates.until[i] = gates.decay(kChunk - 1, i);
}

// A thread to a row of K or of Q.
FB_DEVICE void fill_norms(const fb_recurrence& r, Keys& keys) {
  const int i = threadIdx.x % kChunk;
  const bool is_key = threadIdx.x < kChunk;
  float squares = 0;
#pragma unroll 4
  for (int col = 0; col < kKeys; col += kVector) {
    float values[kVector];
    load_vector(&(is_key ? keys.k : keys.q).rows[i][col], values);
#pragma unroll
    for (float value : values) squares = fmaf(value, value, squares);
  }
  const float factor = r.normalizes ? rsqrtf(squares + FB_UNIT_NORM_EPS) : 1;
  (is_key ? keys.gates.of_k : keys.gates.of_q)[i] = is_key ? factor : factor * r.q_scale;
}

// A thread to a column of T, by substitution. Its rows pass through 16 registers at a time.
FB_DEVICE void invert(const float (&lower)[kChunk][kChunk + 4], float (*solved)[kChunk],
                      Prepared& out) {
  constexpr int kBand = 16;
  const int col = threadIdx.x;
#pragma unroll 1
  for (int top = 0; top < kChunk; top += kBand) {
    float band[kBand], factors[kBand];
#pragma unroll
    for (int i = 0; i < kBand; i++) band[i] = top + i == col;
#pragma unroll 4
    for (int j = col / kLanes * kLanes; j < top; j++) {
      load_vector(&lower[j][top], factors);
#pragma unroll
      for (int i = 0; i < kBand; i++) band[i] = fmaf(-factors[i], solved[j][col], band[i]);
    }
#pragma unroll
    for (int j = 0; j < kBand; j++) {
      load_vector(&lower[top + j][top], factors);
#pragma unroll
      for (int i = j + 1; i < kBand; i++) band[i] = fmaf(-factors[i], band[j], band[i]);
      solved[top + j][col] = band[j], out.t[top + j][col] = from_float<BFloat>(band[j]);
    }
  }
}

#endif

__global__ __launch_bounds__(kThreads) void prepare(const FB_IN_PLACE Job job) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  Preparation& own = *at<Preparation>(shared);
  const Gates& gates = own.keys.gates;
  Prepared& out = job.prepared(blockIdx.x);
  own.keys.fetch<kThreads>(job, blockIdx.x, false);
  commit_copies();
  if (threadIdx.x < kLanes) fill_decays(job.rule, own.keys.gates);
  wait_copies<0>();
  __syncthreads();
  fill_norms(job.rule.recurrence, own.keys);
  const int top = threadIdx.x / kLanes * 16;
  float kk[8][4] = {}, qk[8][4] = {};
  own.keys.overlap(kk, qk, top, 0);
  __syncthreads();
#pragma unroll
  for (int n = 0; n < 8; n++)
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int i = top + row_in(e), j = col_in(n, e);
      const float factor = gates.decay(i, j) * gates.of_k[j];
      own.lower[j][i] = kk[n][e] * factor * gates.of_k[i] * gates.beta[i];
      qk[n][e] *= factor * gates.of_q[i];
      if (e % 2) *at<uint32_t>(&out.p[i][j - 1]) = pack_pair<BFloat>(qk[n][e - 1], qk[n][e]);
    }
  if (threadIdx.x < sizeof(Gates) / 16)
    *at<uint4>(&out.gates, threadIdx.x) = *at<const uint4>(&gates, threadIdx.x);
  __syncthreads();
  if (threadIdx.x < kChunk) invert(own.lower, at<float[kChunk]>(&own.keys.k), out);
#endif
}

struct Stage {
  Keys keys;
  Tile<kChunk, kChunk> t, p;
  Tile<kChunk, kScanColumns> v;  // or the gradient of the output
};

#if __CUDA_ARCH__ >= 800

using State = float[kKeys / 8][4];
using Tokens = float[kChunk / 8][4];

// 16 of the columns of a result, each times `factor(column)`, as mma's A.
template <int kCount, class Factor>
FB_DEVICE void as_operand(uint32_t (&a)[4], const float (&sums)[kCount][4], int left,
                          Factor factor) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int n = left / 8 + i / 2, e = i % 2 * 2;
    a[i] =
        pack_pair<BFloat>(sums[n][e] * factor(col_in(n, 0)), sums[n][e + 1] * factor(col_in(n, 1)));
  }
}

template <int kCount>
FB_DEVICE void as_operand(uint32_t (&a)[4], const float (&sums)[kCount][4], int left) {
  as_operand(a, sums, left, [](int) { return 1.0f; });
}

// Into one field of the warp's 16 Columns.
FB_DEVICE void keep(BFloat* field, const uint32_t (&a)[4], int left) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    *at<uint32_t>(at<Column>(field + left + col_in(i / 2, 0), row_in(i % 2 * 2))) = a[i];
}

// A warp's columns, for 16 tokens, into an array as V.
FB_DEVICE void store_tokens(const Job& job, const fb_strided& array, const uint32_t (&a)[4],
                            int token, int column) {
  const fb_recurrence& r = job.rule.recurrence;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t pair = transpose_matrix(a[i]);
    const int row = token + i / 2 * 8 + lane_g(), col = column + col_in(i % 2, 0);
    if (row < r.tokens && col < r.value_size)
      *at<uint32_t>(row_of(array, row, blockIdx.y, col)) = pair;
  }
}

template <bool kStore>
FB_DEVICE void move_state(const fb_recurrence& r, const fb_strided& array, int column,
                          State& state) {
  if (!array.address) return;
  float* first = at<float>(array.address, fb_offset_of(&array, blockIdx.z, blockIdx.y, 0, column));
#pragma unroll
  for (int n = 0; n < kKeys / 8; n++)
#pragma unroll
    for (int e = 0; e < 4; e++) {
      if (8 * n >= r.key_size || column + e / 2 * 8 >= r.value_size) continue;
      float& element = first[col_in(n, e) * array.strides[2] + row_in(e) * array.strides[3]];
      kStore ? element = state[n][e] : state[n][e] = element;
    }
}

template <class Change>
FB_DEVICE void for_each(Tokens& sums, Change change) {
#pragma unroll
  for (int n = 0; n < kChunk / 8; n++)
#pragma unroll
    for (int e = 0; e < 4; e++) sums[n][e] = change(sums[n][e], col_in(n, e));
}

FB_DEVICE void decay(State& state, const Gates& gates) {
  const float total = gates.since[kChunk - 1];
#pragma unroll
  for (int n = 0; n < kKeys / 8; n++)
#pragma unroll
    for (int e = 0; e < 4; e++) state[n][e] *= total;
}

// With `kept`, it fills that in place of the output.
FB_DEVICE void advance(const Job& job, const Stage& s, int chunk, int own, Column* kept,
                       State& state) {
  const Gates& gates = s.keys.gates;
  Tokens of_keys = {}, out = {}, u = {};
  uint32_t a[4];
#pragma unroll
  for (int depth = 0; depth < kKeys; depth += 16) {
    as_operand(a, state, depth);
    s.keys.k.multiply<false>(of_keys, a, 0, depth);
    kept ? keep(kept->state, a, depth) : s.keys.q.multiply<false>(out, a, 0, depth);
  }
  for_each(out, [&](float x, int i) { return x * gates.since[i] * gates.of_q[i]; });
  for_each(of_keys, [&](float x, int i) { return x * gates.since[i] * gates.of_k[i]; });
#pragma unroll
  for (int left = 0; left < kChunk; left += 16) {
    s.v.load_a<true>(a, own, left);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 v = unpack_pair<BFloat>(a[i]);
      float* pair = &of_keys[left / 8 + i / 2][i % 2 * 2];
      pair[0] = v.x - pair[0], pair[1] = v.y - pair[1];
    }
    as_operand(a, of_keys, left, [&](int i) { return gates.beta[i]; });
    s.t.multiply<false>(u, a, 0, left);
  }
  decay(state, gates);
#pragma unroll
  for (int left = 0; left < kChunk; left += 16) {
    as_operand(a, u, left);
    if (kept) {
      keep(kept->u, a, left);
    } else {  // P is lower triangular, so these tokens are now complete
      s.p.multiply<false>(out, a, 0, left);
      as_operand(a, out, left);
      store_tokens(job, job.rule.recurrence.out, a, chunk * kChunk + left,
                   blockIdx.x * kScanColumns + own);
    }
    as_operand(a, u, left, [&](int i) { return gates.until[i] * gates.of_k[i]; });
    s.keys.k.multiply<true>(state, a, 0, left);
  }
}

//   dU = P^T dO + until * K dS'      Z = T^T dU      dV = beta * Z
//   dS = total * dS' + Q^T (since * dO) - K^T (since * dV)
FB_DEVICE void retreat(const Job& job, const Stage& s, int chunk, int own, Column* kept,
                       State& state) {
  const Gates& gates = s.keys.gates;
  Tokens grad_u = {}, z = {};
  uint32_t a[4];
#pragma unroll
  for (int depth = 0; depth < kKeys; depth += 16) {
    as_operand(a, state, depth);
    keep(kept->grad_next_state, a, depth);
    s.keys.k.multiply<false>(grad_u, a, 0, depth);
  }
  for_each(grad_u, [&](float x, int i) { return x * gates.until[i] * gates.of_k[i]; });
  decay(state, gates);
#pragma unroll 1
  for (int left = 0; left < kChunk; left += 16) {
    s.v.load_a<true>(a, own, left);
    s.p.multiply<true>(grad_u, a, 0, left);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 pair = unpack_pair<BFloat>(a[i]);
      const int j = left + col_in(i / 2, 0);
      a[i] = pack_pair<BFloat>(pair.x * gates.since[j] * gates.of_q[j],
                               pair.y * gates.since[j + 1] * gates.of_q[j + 1]);
    }
    s.keys.q.multiply<true>(state, a, 0, left);
  }
#pragma unroll
  for (int left = 0; left < kChunk; left += 16)
    as_operand(a, grad_u, left), s.t.multiply<true>(z, a, 0, left);
#pragma unroll
  for (int left = 0; left < kChunk; left += 16) {
    as_operand(a, z, left), keep(kept->z, a, left);
    as_operand(a, z, left, [&](int i) { return gates.beta[i]; });
    store_tokens(job, job.rule.grad_v, a, chunk * kChunk + left, blockIdx.x * kScanColumns + own);
    as_operand(a, z, left, [&](int i) { return -gates.beta[i] * gates.since[i] * gates.of_k[i]; });
    s.keys.k.multiply<true>(state, a, 0, left);
  }
}

template <bool kBackward>
FB_DEVICE void walk(const Job& job, int stages, bool keeps) {
  extern __shared__ uint4 shared[];
  const fb_recurrence& r = job.rule.recurrence;
  const int own = threadIdx.x / kLanes * 16, left = blockIdx.x * kScanColumns;
  auto chunk_at = [&](int step) { return kBackward ? job.chunks - 1 - step : step; };
  State state = {};
  move_state<false>(r, kBackward ? r.last_state : r.first_state, left + own, state);
  pipeline(
      job.chunks, stages,
      [&](int step, int stage) {
        Stage& s = *at<Stage>(shared, stage);
        const int chunk = chunk_at(step);
        s.keys.fetch<kThreads>(job, chunk);
        s.t.fetch<kThreads>(job.prepared(chunk).t[0], kChunk);
        s.p.fetch<kThreads>(job.prepared(chunk).p[0], kChunk);
        s.v.fetch<kThreads>(job, kBackward ? r.out : r.v, chunk, blockIdx.y, left, r.value_size);
      },
      [&](int step, int stage) {
        const int chunk = chunk_at(step);
        Column* kept = keeps ? job.column(chunk, left + own) : nullptr;
        if constexpr (kBackward)
          retreat(job, *at<Stage>(shared, stage), chunk, own, kept, state);
        else
          advance(job, *at<Stage>(shared, stage), chunk, own, kept, state);
      });
  if (kBackward || !keeps)
    move_state<true>(r, kBackward ? job.rule.grad_first_state : r.last_state, left + own, state);
}

#endif

template <bool kBackward>
__global__ __launch_bounds__(kThreads) void scan(const FB_IN_PLACE Job job, int stages,
                                                 bool keeps) {
#if __CUDA_ARCH__ >= 800
  walk<kBackward>(job, stages, keeps);
#endif
}

fb_status require_support(const fb_context* context, const fb_delta_rule& rule) {
  const fb_recurrence& r = rule.recurrence;
  int64_t lengths = r.key_size | r.value_size;
  uintptr_t addresses = rule.workspace;
  bool served = device_of(context->target).code >= 80 && r.key_size <= kKeys;
  for (const fb_strided* a : {&r.q, &r.k, &r.v, &r.out, &rule.grad_q, &rule.grad_k, &rule.grad_v}) {
    served &= !a->address || (a->element == FB_BFLOAT16 && a->strides[3] == 1);
    lengths |= a->strides[0] | a->strides[1] | a->strides[2], addresses |= a->address;
  }
  for (const fb_strided* a : {&r.first_state, &r.last_state, &rule.grad_first_state})
    served &= !a->address || a->element == FB_FLOAT32;
  if (!served)
    return fb_fail(FB_UNSUPPORTED,
                   "delta_rule: it needs sm_80, bfloat16, states in float32 and keys of at most %d",
                   kKeys);
  return require_vectors("delta_rule", lengths, addresses);
}

}  // namespace
}  // namespace delta

fb_status delta_rule_workspace(const fb_context* context, const fb_delta_rule* rule,
                               int64_t* bytes) {
  *bytes = int64_t(delta::Job(*rule, rule->grad_v.address).end - rule->workspace);
  return delta::require_support(context, *rule);
}

fb_status delta_rule(const fb_context* context, const fb_delta_rule* rule, bool backward) {
  using namespace delta;
  FB_TRY(require_support(context, *rule));
  FB_REQUIRE(rule->workspace, "delta_rule: the workspace is missing");
  const Job job(*rule, backward);
  const fb_recurrence& r = rule->recurrence;
  FB_TRY(launch<prepare>(context, dim3(job.chunks, r.heads, r.batch), kThreads, sizeof(Preparation),
                         job));
  const dim3 grid(job.columns / kScanColumns, r.heads, r.batch);
  const int stages = stages_for(context, 0, sizeof(Stage)), bytes = stages * sizeof(Stage);
  FB_TRY(launch<scan<false>>(context, grid, kThreads, bytes, job, stages, backward));
  if (!backward) return FB_OK;
  FB_TRY(launch<scan<true>>(context, grid, kThreads, bytes, job, stages, true));
  return start_gradients(context, job);
}

}  // namespace fb::layers
