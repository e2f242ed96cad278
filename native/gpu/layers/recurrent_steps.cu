// The recurrence for one token or a draft's few, whose time is that of a thread's instructions.
//
// So nothing is staged, and warps never meet. A warp has eight columns of a head's state, and a
// lane has tiles of four rows by four columns, which load as vectors whichever axis is contiguous.
#include "gpu/layers/recurrent.cuh"

namespace fb::layers {
namespace {

constexpr int kSide = 4, kWarps = 4;
constexpr int kWarpColumns = 2 * kSide, kWarpRows = kLanes / 2 * kSide;

template <class T>
FB_DEVICE void widen(uint2 bits, float (&values)[kSide]) {
  const float2 low = unpack_pair<T>(bits.x), high = unpack_pair<T>(bits.y);
  values[0] = low.x, values[1] = low.y, values[2] = high.x, values[3] = high.y;
}

// Over the lanes that have the same columns.
template <int kCount>
FB_DEVICE void sum_rows(float (&values)[kCount]) {
#pragma unroll
  for (int mask = 2; mask < kLanes; mask *= 2)
#pragma unroll
    for (float& value : values) value += shuffle_xor(value, mask);
}

// With kByKeys, a column of the state is contiguous, as Mamba-2 has it.
template <class T, int kTiles, bool kByKeys>
__global__ __launch_bounds__(kWarps* kLanes) void step_tiles(const FB_IN_PLACE fb_recurrence r) {
  const int lane = threadIdx.x % kLanes, row = lane / 2 * kSide, head = blockIdx.y;
  const int column = (blockIdx.x * kWarps + threadIdx.x / kLanes) * kWarpColumns + lane % 2 * kSide;
  let_next_kernel_start();
  prefetch_state(r);
  if (column >= r.value_size) return;
  auto for_vectors = [&](const fb_strided& array, int sequence, auto use) {
    float* first = at<float>(array.address, fb_offset_of(&array, sequence, head, row, column));
    const int apart = array.strides[kByKeys ? 3 : 2];
#pragma unroll
    for (int t = 0; t < kTiles; t++)
#pragma unroll
      for (int i = 0; i < kSide; i++)
        if (t * kWarpRows + row < r.key_size)
          use(first + (t * kWarpRows * (kByKeys ? 1 : apart) + i * apart), t, i);
  };
  const int key_head = head / (r.heads / r.key_heads);
  const T* keys = at<T>(r.k.address, fb_offset_of(&r.k, blockIdx.z, 0, key_head, row));
  const T* queries = at<T>(r.q.address, fb_offset_of(&r.q, blockIdx.z, 0, key_head, row));
  const T* values = at<T>(r.v.address, fb_offset_of(&r.v, blockIdx.z, 0, head, column));
  T* out = at<T>(r.out.address, fb_offset_of(&r.out, blockIdx.z, 0, head, column));
  GateInput input(r);
  await_inputs();

  uint2 k_bits[kTiles] = {}, q_bits[kTiles] = {};
  T v_bits[kSide];
  auto fetch = [&](int token) {
    input.fetch(token);
#pragma unroll
    for (int t = 0; t < kTiles; t++)
      if (t * kWarpRows + row < r.key_size)
        k_bits[t] = *at<const uint2>(keys + t * kWarpRows),
        q_bits[t] = *at<const uint2>(queries + t * kWarpRows);
#pragma unroll
    for (int j = 0; j < kSide; j++) v_bits[j] = values[j * r.v.strides[3]];
    keys += r.k.strides[1], queries += r.q.strides[1], values += r.v.strides[1];
  };
  fetch(0);
  float tiles[kTiles][kSide][kSide] = {};
  for_vectors(r.first_state, blockIdx.z,
              [&](float* from, int t, int i) { load_vector(from, tiles[t][i]); });
  auto for_state = [&](auto use) {
#pragma unroll
    for (int e = 0; e < kTiles * kSide * kSide; e++) {
      const int t = e / (kSide * kSide), i = e / kSide % kSide, j = e % kSide;
      use(kByKeys ? tiles[t][j][i] : tiles[t][i][j], t, i, j);
    }
  };

#pragma unroll 1
  for (int token = 0; token < r.tokens; token++, out += r.out.strides[1]) {
    float skip, k[kTiles][kSide], q[kTiles][kSide], v[kSide], sums[3] = {};  // kk, qq and kq
    const fb_gates gates = input.share(r, skip);
#pragma unroll
    for (int t = 0; t < kTiles; t++) {
      widen<T>(k_bits[t], k[t]), widen<T>(q_bits[t], q[t]);
#pragma unroll
      for (int i = 0; i < kSide; i++) {
        sums[0] = fmaf(k[t][i], k[t][i], sums[0]), sums[1] = fmaf(q[t][i], q[t][i], sums[1]);
        sums[2] = fmaf(k[t][i], q[t][i], sums[2]);
      }
    }
#pragma unroll
    for (int j = 0; j < kSide; j++) v[j] = to_float(v_bits[j]);
    if (token + 1 < r.tokens) fetch(token + 1);
    sum_rows(sums);
    const float k_factor = r.normalizes ? rsqrtf(sums[0] + FB_UNIT_NORM_EPS) : 1;
    const float q_factor = r.q_scale * (r.normalizes ? rsqrtf(sums[1] + FB_UNIT_NORM_EPS) : 1);
    float answers[2 * kSide] = {}, deltas[kSide];  // the old state's, to k and then to q
    for_state([&](float state, int t, int i, int j) {
      answers[j] = fmaf(state, k[t][i], answers[j]);
      answers[kSide + j] = fmaf(state, q[t][i], answers[kSide + j]);
    });
    sum_rows(answers);
#pragma unroll
    for (int j = 0; j < kSide; j++) {
      deltas[j] = k_factor * (gates.gain * v[j] - gates.feedback * k_factor * answers[j]);
      const float answer = gates.decay * answers[kSide + j] + sums[2] * deltas[j];
      if (!row) out[j * r.out.strides[3]] = from_float<T>(q_factor * answer + skip * v[j]);
    }
    for_state([&](float& state, int t, int i, int j) {
      state = fmaf(k[t][i], deltas[j], gates.decay * state);
    });
    for_vectors(r.last_state, blockIdx.z + token, [&](float* to, int t, int i) {
      const float (&four)[kSide] = tiles[t][i];
      store_whole(at<float4>(to), float4{four[0], four[1], four[2], four[3]});
    });
  }
}

bool lies_in_vectors(const fb_strided& state, bool by_keys) {
  const int outer = state.strides[0] | state.strides[1] | state.strides[by_keys ? 3 : 2];
  return state.address && state.address % 16 == 0 && state.element == FB_FLOAT32 &&
         state.strides[by_keys ? 2 : 3] == 1 && outer % kSide == 0;
}

template <class T, bool kByKeys>
fb_status start(const fb_context* context, const fb_recurrence& r) {
  const dim3 grid(unsigned(fb_ceil_div(r.value_size, kWarps * kWarpColumns)), r.heads, r.batch);
  constexpr int kMostTiles = FB_MOST_KEY_SIZE / kWarpRows;
  return r.key_size <= 2 * kWarpRows
             ? start_early<step_tiles<T, 2, kByKeys>>(context, grid, kWarps * kLanes, 0, r)
             : start_early<step_tiles<T, kMostTiles, kByKeys>>(context, grid, kWarps * kLanes, 0,
                                                               r);
}

}  // namespace

bool start_steps(const fb_context* context, const fb_recurrence& r, fb_status* status) {
  const bool by_keys = r.first_state.strides[2] == 1;
  if (r.v.element == FB_FLOAT32 || r.value_size % kWarpColumns ||
      !lies_in_vectors(r.first_state, by_keys) || !lies_in_vectors(r.last_state, by_keys))
    return false;
  *status = with_16bit_dtype(fb_dtype(r.v.element), [&](auto element) {
    using T = decltype(element);
    return by_keys ? start<T, true>(context, r) : start<T, false>(context, r);
  });
  return true;
}

}  // namespace fb::layers
