// What the kernels of a recurrence share. Their grids are (runs of columns, heads, batch), but for
// the selective one's.
#pragma once

#include "gpu/layers/layers.cuh"

namespace fb::layers {

// Reads floats in halves whatever their type, so that no load waits for another.
class AnyFloat {
 public:
  FB_DEVICE AnyFloat(const fb_strided& array, int64_t first)
      : element_(array.address ? array.element : -1),
        halves_(element_ == FB_FLOAT32 ? 2 : 1),
        first_(at<uint16_t>(array.address, halves_ * first)) {
    if (element_ >= 0) prefetch_l2(first_);
  }

  FB_DEVICE uint2 fetch(int64_t index) const {
    const uint16_t* from = first_ + index * halves_;
    return element_ < 0 ? uint2{} : uint2{from[0], from[halves_ - 1]};
  }

  // A null array gives `otherwise`.
  FB_DEVICE float value(uint2 bits, float otherwise = 0) const {
    if (element_ < 0) return otherwise;
    return element_ == FB_FLOAT16 ? half_to_float(bits.x)
                                  : __uint_as_float(bits.y << 16 | (halves_ > 1 ? bits.x : 0));
  }

 private:
  int element_, halves_;
  const uint16_t* first_;
};

// One of the numbers of a token's gates, between its load and its use. Each lane of eight takes
// another.
class GateInput {
 public:
  FB_DEVICE explicit GateInput(const fb_recurrence& r) : GateInput(own_array(r)) {}

  FB_DEVICE void fetch(int token) { bits_ = source_.fetch(int64_t(token) * step_); }

  // The whole warp calls this together.
  FB_DEVICE fb_gates share(const fb_recurrence& r, float& skip) const {
    const float mine = source_.value(bits_, threadIdx.x % kTeam == kRate);
    auto of = [&](int which) {
      return shuffle(mine, threadIdx.x % kLanes / kTeam * kTeam + which);
    };
    skip = of(kSkip);
    return fb_gates_of(&r, of(kStep) + of(kStepBias), of(kRate), of(kBeta));
  }

 private:
  enum { kStep, kStepBias, kRate, kBeta, kSkip };
  static constexpr int kTeam = 8;

  FB_DEVICE explicit GateInput(const fb_strided& array)
      : source_(array, fb_offset_of(&array, 0, blockIdx.z, 0, blockIdx.y)),
        step_(array.strides[2]) {}

  static FB_DEVICE const fb_strided& own_array(const fb_recurrence& r) {
    const int which = threadIdx.x % kTeam;
    return which == kStep       ? r.step
           : which == kStepBias ? r.step_bias
           : which == kRate     ? r.rate
           : which == kBeta     ? r.beta
                                : r.skip;
  }

  AnyFloat source_;
  int step_;
  uint2 bits_ = {};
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

fb_status start_selective(const fb_context* context, const fb_recurrence& r);

}  // namespace fb::layers
