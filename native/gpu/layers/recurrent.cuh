// What the two kernels of a recurrence share. Their grids are (runs of columns, heads, batch).
#pragma once

#include "gpu/layers/layers.cuh"

namespace fb::layers {

// One of the numbers of a token's gates, between its load and its use. Each lane of eight takes
// another, and reads it in halves whatever its type, so that no load waits for another.
class GateInput {
 public:
  FB_DEVICE explicit GateInput(const fb_recurrence& r) {
    const int which = threadIdx.x % kTeam;
    otherwise_ = which == kRate;
    const fb_strided& array = which == kStep       ? r.step
                              : which == kStepBias ? r.step_bias
                              : which == kRate     ? r.rate
                              : which == kBeta     ? r.beta
                                                   : r.skip;
    const int halves = array.element == FB_FLOAT32 ? 2 : 1;
    first_ =
        at<uint16_t>(array.address, halves * fb_offset_of(&array, 0, blockIdx.z, 0, blockIdx.y));
    step_ = halves * array.strides[2], element_ = array.address ? array.element : -1;
    if (element_ >= 0) prefetch_l2(first_);
  }

  FB_DEVICE void fetch(int token) {
    const uint16_t* from = first_ + int64_t(token) * step_;
    if (element_ >= 0) low_ = from[0], high_ = from[element_ == FB_FLOAT32];
  }

  // The whole warp calls this together.
  FB_DEVICE fb_gates share(const fb_recurrence& r, float& skip) const {
    const float mine = element_ < 0 ? otherwise_
                       : element_ == FB_FLOAT16
                           ? half_to_float(low_)
                           : __uint_as_float(high_ << 16 | (element_ == FB_FLOAT32 ? low_ : 0));
    auto of = [&](int which) {
      return shuffle(mine, threadIdx.x % kLanes / kTeam * kTeam + which);
    };
    skip = of(kSkip);
    return fb_gates_of(&r, of(kStep) + of(kStepBias), of(kRate), of(kBeta));
  }

 private:
  enum { kStep, kStepBias, kRate, kBeta, kSkip };
  static constexpr int kTeam = 8;

  const uint16_t* first_;
  int step_, element_;
  float otherwise_;
  uint32_t low_ = 0, high_ = 0;
};

// The block's share of its head's first state, if that is contiguous.
FB_DEVICE void prefetch_state(const fb_recurrence& r) {
  const fb_strided& state = r.first_state;
  const int size = r.key_size * r.value_size, bytes = fb_element_bytes(state.element);
  const bool is_contiguous = (state.strides[2] == 1 && state.strides[3] == r.key_size) ||
                             (state.strides[3] == 1 && state.strides[2] == r.value_size);
  if (threadIdx.x || !state.address || !is_contiguous) return;
  const int share = size / gridDim.x;
  const int64_t first = fb_offset_of(&state, blockIdx.z, blockIdx.y, 0, 0) + blockIdx.x * share;
  prefetch_run(at<char>(state.address, first * bytes), share * bytes);
}

// Launches it if it has a state in float32 that lies in whole vectors, and 16-bit inputs. The state
// is stored after each token.
bool start_steps(const fb_context* context, const fb_recurrence& r, fb_status* status);

}  // namespace fb::layers
