// Mamba-1's recurrence. A head is one channel, and a team of lanes has four keys of its state each.
#include "gpu/layers/recurrent.cuh"

namespace fb::layers {
namespace {

constexpr int kKeys = 4, kThreads = 128;
constexpr int kAhead = 4;  // tokens in flight

template <class T>
struct alignas(kKeys * sizeof(T)) Four {
  T values[kKeys];
};

template <class T>
__global__ __launch_bounds__(kThreads) void scan_channels(const FB_IN_PLACE fb_recurrence r,
                                                          int team_shift) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, team = 1 << team_shift;
  const int head = min(thread >> team_shift, r.heads - 1), own = (thread & (team - 1)) * kKeys;
  const bool has_keys = own < r.key_size && thread >> team_shift < r.heads;
  const int key = has_keys ? own : 0, sequence = blockIdx.z;
  let_next_kernel_start();
  AnyFloat bias(r.step_bias, fb_offset_of(&r.step_bias, 0, 0, 0, head));
  AnyFloat skip(r.skip, fb_offset_of(&r.skip, 0, 0, 0, head));
  AnyFloat rate(r.rate, fb_offset_of(&r.rate, 0, 0, head, key));
  AnyFloat first(r.first_state, fb_offset_of(&r.first_state, sequence, head, key, 0));
  AnyFloat step(r.step, fb_offset_of(&r.step, 0, sequence, 0, head));
  await_inputs();

  struct Token {
    Four<T> k, q;
    T v;
    uint2 step;
  } tokens[kAhead];
  auto fetch = [&](int t, Token& to) {
    if (t >= r.tokens) return;
    to.k = *at<Four<T>>(at<T>(r.k.address, fb_offset_of(&r.k, sequence, t, 0, key)));
    to.q = *at<Four<T>>(at<T>(r.q.address, fb_offset_of(&r.q, sequence, t, 0, key)));
    to.v = *at<T>(r.v.address, fb_offset_of(&r.v, sequence, t, head, 0));
    to.step = step.fetch(int64_t(t) * r.step.strides[2]);
  };
  uint2 bits[2 * kKeys + 2];
#pragma unroll
  for (int i = 0; i < kKeys; i++)
    bits[i] = rate.fetch(i * r.rate.strides[3]),
    bits[kKeys + i] = first.fetch(i * r.first_state.strides[2]);
  bits[2 * kKeys] = bias.fetch(0), bits[2 * kKeys + 1] = skip.fetch(0);
#pragma unroll
  for (int i = 0; i < kAhead; i++) fetch(i, tokens[i]);
  const float step_bias = bias.value(bits[2 * kKeys]), skipped = skip.value(bits[2 * kKeys + 1]);
  float rates[kKeys], state[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; i++) {
    const float given = rate.value(bits[i]);
    rates[i] = (r.rate_is_log ? -quick_exp2(given * kLog2e) : given) * kLog2e;
    state[i] = first.value(bits[kKeys + i]);
  }

#pragma unroll 1
  for (int start = 0; start < r.tokens; start += kAhead)
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ahead++) {
      const int t = start + ahead;
      if (t >= r.tokens) break;
      const Token now = tokens[ahead];
      fetch(t + kAhead, tokens[ahead]);
      const float dt = fb_step_of(&r, step.value(now.step) + step_bias), v = to_float(now.v);
      float answer = 0;
#pragma unroll
      for (int i = 0; i < kKeys; i++) {
        state[i] = fmaf(state[i], quick_exp2(dt * rates[i]), dt * v * to_float(now.k.values[i]));
        answer = fmaf(state[i], to_float(now.q.values[i]), answer);
      }
      answer = lanes_sum(has_keys ? answer : 0, team);
      if (has_keys && !key)
        *at<T>(r.out.address, fb_offset_of(&r.out, sequence, t, head, 0)) =
            from_float<T>(r.q_scale * answer + skipped * v);
      if (!has_keys || !(r.consecutive || t + 1 == r.tokens)) continue;
      const int64_t to = fb_offset_of(&r.last_state, r.consecutive ? t : sequence, head, key, 0);
#pragma unroll
      for (int i = 0; i < kKeys; i++)
        store_any(at<char>(r.last_state.address), fb_dtype(r.last_state.element),
                  to + i * r.last_state.strides[2], state[i]);
    }
}

}  // namespace

fb_status start_selective(const fb_context* context, const fb_recurrence& r) {
  static_assert(FB_MOST_SELECTIVE_KEYS == kKeys * kLanes);
  int team_shift = 0;
  while (kKeys << team_shift < r.key_size) team_shift++;
  const dim3 grid(unsigned(fb_ceil_div(int64_t(r.heads) << team_shift, kThreads)), 1, r.batch);
  return with_dtype(fb_dtype(r.v.element), [&](auto element) {
    return start_early<scan_channels<decltype(element)>>(context, grid, kThreads, 0, r, team_shift);
  });
}

}  // namespace fb::layers
