// The short convolution and the recurrence of linear attention, for any number of tokens.
//
// The columns of a head's state never meet, so a block takes 32 of them and keeps them in registers
// from token to token: a lane has two columns and an eighth of the rows. One round of shuffles
// gives the old state's answers to both k and q, from which the output follows without the new
// state. Tokens are staged in shared memory 16 at a time, normalised and with their gates.
#include "gpu/layers/recurrent.cuh"

namespace fb::layers {
namespace {

constexpr int kConvolutionThreads = 256;

// A thread takes kRun tokens of a channel. No load has a condition, so all are in flight together.
template <class T, int kRun>
__global__ __launch_bounds__(kConvolutionThreads) void convolve_runs(const fb_convolution c) {
  constexpr int kTaps = FB_MOST_TAPS;
  const int channel = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * kRun;
  auto line = [&](const fb_strided& array) {
    return at<T>(array.address, fb_offset_of(&array, 0, blockIdx.z, channel, 0));
  };
  let_next_kernel_start();
  if (channel >= c.channels) return;
  const T *x = line(c.x), *taps = at<T>(c.weight.address, int64_t(channel) * c.weight.strides[2]);
  const T* bias = c.bias.address ? at<T>(c.bias.address, channel * c.bias.strides[3]) : taps;
  T *state = line(c.state), *out = line(c.out);
  prefetch_l2(taps), prefetch_l2(bias);
  if (c.kept) prefetch_l2(state);
  await_inputs();

  T stored[kTaps - 1 + kRun], weights[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps - 1 + kRun; i++) {
    const int token = first + i - (kTaps - 1);
    stored[i] = *(token < 0 && token >= -c.kept
                      ? state + (c.kept + token) * c.state.strides[3]
                      : x + int64_t(max(0, min(token, c.tokens - 1))) * c.x.strides[3]);
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; tap++)
    weights[tap] = taps[max(0, tap - kTaps + c.taps) * c.weight.strides[3]];
  const float added = to_float(*bias);
#pragma unroll 1
  for (int rows = kRun == 1 && c.consecutive ? c.batch : 1;;) {
    if (--rows) x += c.x.strides[1];
    const T next = rows ? *x : T{};
#pragma unroll
    for (int i = 0; i < kRun; i++) {
      float sum = c.bias.address ? added : 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; tap++) {
        const float term = to_float(weights[tap]) * to_float(stored[i + tap]);
        sum += tap >= kTaps - c.taps && first + i + tap - (kTaps - 1) >= -c.kept ? term : 0;
      }
      if (c.function == FB_SILU) sum = __fdividef(sum, 1 + __expf(-sum));
      if (first + i < c.tokens) out[int64_t(first + i) * c.out.strides[3]] = from_float<T>(sum);
    }
#pragma unroll
    for (int i = 0; kRun == 1 && i < kTaps; i++) {
      if (i >= kTaps - c.kept) state[(i - kTaps + c.kept) * c.state.strides[3]] = stored[i];
      stored[i] = i + 1 < kTaps ? stored[i + 1] : next;
    }
    if (!rows) return;
    out += c.out.strides[1], state += c.state.strides[1];
  }
}

constexpr int kThreads = 128;
constexpr int kColumns = 32;  // of the state, to a block
constexpr int kSlices = 8;    // of its rows
constexpr int kChunk = kThreads / kSlices;

// A lane's rows of its two columns, in the ways that the two usual layouts are fastest.
template <bool kStore, int kRows>
FB_DEVICE void move_state(const fb_recurrence& r, const fb_strided& array, int sequence, int row,
                          int column, float (&state)[kRows][2]) {
  const int64_t first = fb_offset_of(&array, sequence, blockIdx.y, row, column);
  const fb_dtype dtype = fb_dtype(array.element);
  const int down = array.strides[2], across = array.strides[3];
  const int rows = column < r.value_size ? r.key_size - row : 0;
  const int others = array.strides[0] | array.strides[1] | int(array.address % 16);
  if (dtype == FB_FLOAT32 && across == 1 && (down | others | r.value_size) % 2 == 0 &&
      array.address % 8 == 0) {
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      float2* pair = at<float2>(at<float>(array.address, first + i * down));
      if (kStore && i < rows) store_whole(pair, float2{state[i][0], state[i][1]});
      const float2 two = !kStore && i < rows ? *pair : float2{};
      if (!kStore) state[i][0] = two.x, state[i][1] = two.y;
    }
    return;
  }
  const bool in_vectors = down == 1 && (across | others) % kVector == 0 && array.address % 16 == 0;
#pragma unroll
  for (int v = 0; v < 2 * kRows; v += kVector) {
    const int side = v / kRows, top = v % kRows;
    const int64_t offset = first + top * down + side * across;
    const bool exists = top < rows && column + side < r.value_size;
    float eight[kVector];
#pragma unroll
    for (int i = 0; i < kVector; i++) eight[i] = kStore ? state[top + i][side] : 0;
    if (exists && in_vectors) {
#pragma unroll
      for (int i = 0; kStore && dtype == FB_FLOAT32 && i < kVector; i += 4)
        store_whole(at<float4>(at<float>(array.address, offset + i)),
                    float4{eight[i], eight[i + 1], eight[i + 2], eight[i + 3]});
      if (kStore && dtype != FB_FLOAT32) store_any_vector(array.address, dtype, offset, eight);
      if (!kStore) load_any_vector(array.address, dtype, offset, eight);
    } else if (exists) {
#pragma unroll
      for (int i = 0; i < kVector; i++) {
        if (kStore) store_any(at<char>(array.address), dtype, offset + i * down, eight[i]);
        if (!kStore) eight[i] = load_any(at<char>(array.address), dtype, offset + i * down);
      }
    }
#pragma unroll
    for (int i = 0; !kStore && i < kVector; i++) state[top + i][side] = eight[i];
  }
}

template <int kRows>
struct alignas(16) Token {
  float k[kSlices * kRows], q[kSlices * kRows], v[kColumns];
  fb_gates gates;
  float overlap;  // of k and q
  float skip;
};

// By a team of kSlices lanes. Past the last token it stages that one again.
template <class T, int kRows>
FB_DEVICE void stage(const fb_recurrence& r, int token, GateInput& input, Token<kRows>& to) {
  const int slice = threadIdx.x % kSlices, key_head = blockIdx.y / (r.heads / r.key_heads);
  float k[kRows / kVector][kVector] = {}, q[kRows / kVector][kVector] = {};
  T v[kColumns / kSlices];
#pragma unroll
  for (int i = 0; i < kRows / kVector; i++) {
    const int row = min((i * kSlices + slice) * kVector, r.key_size - kVector);
    load_vector(at<T>(r.k.address, fb_offset_of(&r.k, blockIdx.z, token, key_head, row)), k[i]);
    load_vector(at<T>(r.q.address, fb_offset_of(&r.q, blockIdx.z, token, key_head, row)), q[i]);
  }
#pragma unroll
  for (int i = 0; i < kColumns / kSlices; i++) {
    const int column = min(int(blockIdx.x) * kColumns + i * kSlices + slice, r.value_size - 1);
    v[i] = *at<T>(r.v.address, fb_offset_of(&r.v, blockIdx.z, token, blockIdx.y, column));
  }
  input.fetch(token);
  float skip;
  const fb_gates gates = input.share(r, skip);
  float kk = 0, qq = 0, kq = 0;
#pragma unroll
  for (int i = 0; i < kRows; i++) {
    float &key = k[i / kVector][i % kVector], &query = q[i / kVector][i % kVector];
    if ((i / kVector * kSlices + slice) * kVector >= r.key_size) key = query = 0;
    kk += key * key, qq += query * query, kq += key * query;
  }
  kk = lanes_sum(kk, kSlices), qq = lanes_sum(qq, kSlices), kq = lanes_sum(kq, kSlices);
  const float k_factor = r.normalizes ? rsqrtf(kk + FB_UNIT_NORM_EPS) : 1;
  const float q_factor = r.q_scale * (r.normalizes ? rsqrtf(qq + FB_UNIT_NORM_EPS) : 1);
#pragma unroll
  for (int i = 0; i < kRows / kVector; i++) {
#pragma unroll
    for (int e = 0; e < kVector; e++) k[i][e] *= k_factor, q[i][e] *= q_factor;
    store_vector(to.k + (i * kSlices + slice) * kVector, k[i]);
    store_vector(to.q + (i * kSlices + slice) * kVector, q[i]);
  }
#pragma unroll
  for (int i = 0; i < kColumns / kSlices; i++) to.v[i * kSlices + slice] = to_float(v[i]);
  if (!slice) to.gates = gates, to.overlap = kq * k_factor * q_factor, to.skip = skip;
}

template <class T, int kRows>
__global__ __launch_bounds__(kThreads) void recur_columns(const FB_IN_PLACE fb_recurrence r) {
  __shared__ Token<kRows> tokens[kChunk];
  const int lane = threadIdx.x % kLanes, row = lane / 4 * kRows;
  const int own = threadIdx.x / kLanes * 8 + lane % 4 * 2, column = blockIdx.x * kColumns + own;
  let_next_kernel_start();
  const fb_strided& before = r.first_state;
  prefetch_state(r);
  GateInput input(r);
  await_inputs();

  float state[kRows][2] = {};
  if (before.address) move_state<false>(r, before, blockIdx.z, row, column, state);
  const int run = r.consecutive ? 1 : kChunk;  // tokens between two chances to store the state
#pragma unroll 1
  for (int first = 0; first < r.tokens; first += run) {
    if (first % kChunk == 0) {
      const int count = min(kChunk, r.tokens - first), slot = threadIdx.x / kSlices;
      if (first) __syncthreads();
      if (slot / 4 * 4 < count) stage<T>(r, first + min(slot, count - 1), input, tokens[slot]);
      __syncthreads();
    }
#pragma unroll 2
    for (int t = 0; t < min(run, r.tokens - first); t++) {
      const Token<kRows>& token = tokens[first % kChunk + t];
      float k[kRows], q[kRows], to_k[2] = {}, to_q[2] = {};
      load_vector(token.k + row, k), load_vector(token.q + row, q);
#pragma unroll
      for (int i = 0; i < 2 * kRows; i++) {
        to_k[i % 2] = fmaf(state[i / 2][i % 2], k[i / 2], to_k[i % 2]);
        to_q[i % 2] = fmaf(state[i / 2][i % 2], q[i / 2], to_q[i % 2]);
      }
#pragma unroll
      for (int mask = 4; mask < kLanes; mask *= 2)
#pragma unroll
        for (int side = 0; side < 2; side++)
          to_k[side] += shuffle_xor(to_k[side], mask), to_q[side] += shuffle_xor(to_q[side], mask);
      const fb_gates gates = token.gates;
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const float v = token.v[own + side], delta = gates.gain * v - gates.feedback * to_k[side];
#pragma unroll
        for (int i = 0; i < kRows; i++)
          state[i][side] = fmaf(k[i], delta, gates.decay * state[i][side]);
        const int64_t at_out =
            fb_offset_of(&r.out, blockIdx.z, first + t, blockIdx.y, column + side);
        if (lane / 4 == side && column + side < r.value_size)
          *at<T>(r.out.address, at_out) =
              from_float<T>(gates.decay * to_q[side] + token.overlap * delta + token.skip * v);
      }
    }
    if (r.consecutive || first + run >= r.tokens)
      move_state<true>(r, r.last_state, r.consecutive ? first : blockIdx.z, row, column, state);
  }
}

// Consecutive rows as the tokens of one sequence. Only the states keep their axis of rows.
fb_recurrence as_tokens(fb_recurrence r) {
  r.tokens = r.batch, r.batch = 1;
  for (fb_strided* array : {&r.q, &r.k, &r.v, &r.out}) array->strides[1] = array->strides[0];
  for (fb_strided* array : {&r.step, &r.beta}) array->strides[2] = array->strides[1];
  return r;
}

}  // namespace

fb_status convolve(const fb_context* context, const fb_convolution* c) {
  constexpr int kRun = 8;
  const dim3 grid(unsigned(fb_ceil_div(c->channels, kConvolutionThreads)),
                  unsigned(fb_ceil_div(c->tokens, kRun)), c->consecutive ? 1 : c->batch);
  return with_dtype(fb_dtype(c->x.element), [&](auto element) {
    using T = decltype(element);
    return c->tokens == 1
               ? start_early<convolve_runs<T, 1>>(context, grid, kConvolutionThreads, 0, *c)
               : start_early<convolve_runs<T, kRun>>(context, grid, kConvolutionThreads, 0, *c);
  });
}

fb_status recur(const fb_context* context, const fb_recurrence* given) {
  const fb_recurrence own = given->consecutive ? as_tokens(*given) : *given, *r = &own;
  int64_t lengths = r->key_size;
  for (const fb_strided* array : {&r->q, &r->k})
    lengths |= array->strides[0] | array->strides[1] | array->strides[2] | (array->strides[3] != 1);
  FB_TRY(require_vectors("recur", lengths, r->q.address | r->k.address));
  if (r->selective) return start_selective(context, *r);
  if (fb_status status; given->tokens == 1 && start_steps(context, *r, &status)) return status;
  const dim3 grid(unsigned(fb_ceil_div(r->value_size, kColumns)), r->heads, r->batch);
  return with_dtype(fb_dtype(r->v.element), [&](auto element) {
    using T = decltype(element);
    return r->key_size <= 16 * kSlices
               ? start_early<recur_columns<T, 16>>(context, grid, kThreads, 0, *r)
               : start_early<recur_columns<T, 32>>(context, grid, kThreads, 0, *r);
  });
}

}  // namespace fb::layers
