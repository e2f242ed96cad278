// The short convolution over whole sequences, and its gradients. A thread slides along a run of
// tokens with four adjacent channels, so each element is read little more than once.
#include "gpu/layers/training.cuh"

namespace fb::layers {
namespace {

constexpr int kTaps = FB_MOST_TAPS, kChannels = 4;
constexpr int kRun = 32, kRuns = 8;  // tokens to a thread, and threads along them in a block

template <class T>
struct alignas(kChannels * sizeof(T)) Quad {
  T values[kChannels];
};

using Floats = float[kChannels];

template <class T>
FB_DEVICE Quad<T>& quad_at(const fb_strided& array, int channel, int token) {
  return *at<Quad<T>>(at<T>(array.address, fb_offset_of(&array, 0, blockIdx.z, channel, token)));
}

template <class T>
FB_DEVICE Quad<T> narrowed(const Floats& values) {
  Quad<T> quad;
#pragma unroll
  for (int i = 0; i < kChannels; i++) quad.values[i] = from_float<T>(values[i]);
  return quad;
}

// Each row's share of the gradients of the weight and the bias, in a fixed order.
FB_DEVICE void store_shares(const fb_short_convolution& s, const Floats (&by_age)[kTaps + 1],
                            int channel) {
  __shared__ float shares[kRuns][kLanes][kChannels];
  const fb_convolution& c = s.convolution;
#pragma unroll
  for (int age = 0; age <= kTaps; age++) {
    for (int i = 0; i < kChannels; i++) shares[threadIdx.y][threadIdx.x][i] = by_age[age][i];
    __syncthreads();
    if (threadIdx.y < kChannels && channel < c.channels && (age < c.taps || age == kTaps)) {
      float sum = 0;
      for (int run = 0; run < kRuns; run++) sum += shares[run][threadIdx.x][threadIdx.y];
      const int64_t row = blockIdx.z * (c.taps + 1) + (age == kTaps ? c.taps : c.taps - 1 - age);
      *at<float>(s.grad_weight, row * c.channels + channel + threadIdx.y) = sum;
    }
    __syncthreads();
  }
}

// Windows are rings, in which token t has place t % kTaps.
template <class T, bool kBackward>
__global__ __launch_bounds__(kLanes* kRuns) void slide(const FB_IN_PLACE fb_short_convolution s) {
  const fb_convolution& c = s.convolution;
  const int own = (blockIdx.x * kLanes + threadIdx.x) * kChannels;
  const int channel = min(own, c.channels - kChannels);
  Floats weights[kTaps], bias, grad_weights[kTaps + 1] = {};  // by age
#pragma unroll
  for (int i = 0; i < kChannels; i++) {
    const T* taps = at<T>(c.weight.address, int64_t(channel + i) * c.weight.strides[2]);
#pragma unroll
    for (int age = 0; age < kTaps; age++)
      weights[age][i] = age < c.taps ? to_float(taps[(c.taps - 1 - age) * c.weight.strides[3]]) : 0;
    bias[i] =
        c.bias.address ? to_float(*at<T>(c.bias.address, (channel + i) * c.bias.strides[3])) : 0;
  }
  for (int first = (blockIdx.y * kRuns + threadIdx.y) * kRun; first < c.tokens && own == channel;
       first += gridDim.y * kRuns * kRun) {
    const int end = min(first + kRun, c.tokens);
    Floats x[kTaps] = {}, grad_x[kTaps] = {};
    int reach = 0;  // the tokens of this sequence that the window has, up to the taps
#pragma unroll 1
    for (int group = max(first - kTaps, 0); group < end + (kBackward ? kTaps - 1 : 0);
         group += kTaps) {
      Quad<T> inputs[kTaps], gradients[kTaps];
      bool starts[kTaps];
#pragma unroll
      for (int place = 0; place < kTaps; place++) {
        const int token = min(group + place, c.tokens - 1);
        inputs[place] = quad_at<T>(c.x, channel, token);
        if (kBackward) gradients[place] = quad_at<T>(c.out, channel, token);
        starts[place] = s.starts && *at<uint8_t>(s.starts, int64_t(blockIdx.z) * c.tokens + token);
      }
#pragma unroll
      for (int place = 0; place < kTaps; place++) {
        const int token = group + place, oldest = token - (kTaps - 1);
        auto before = [&](int age) { return (place + kTaps - age) % kTaps; };
        reach = starts[place] ? 1 : min(reach + 1, c.taps);
        Floats out;
#pragma unroll
        for (int i = 0; i < kChannels; i++) {
          float sum = bias[i];
          x[place][i] = to_float(inputs[place].values[i]), grad_x[place][i] = 0;
#pragma unroll
          for (int age = 0; age < kTaps; age++)
            if (age < reach) sum = fmaf(weights[age][i], x[before(age)][i], sum);
          const float sigmoid = c.function ? __fdividef(1, 1 + __expf(-sum)) : 1;
          out[i] = sum * sigmoid;
          if (!kBackward || token < first || token >= c.tokens) continue;
          const float gradient =
              to_float(gradients[place].values[i]) * fmaf(out[i], 1 - sigmoid, sigmoid);
          const float counted = token < end ? gradient : 0;
          grad_weights[kTaps][i] += counted;
#pragma unroll
          for (int age = 0; age < kTaps; age++) {
            if (age < reach) grad_x[before(age)][i] += weights[age][i] * gradient;
            if (age < reach) grad_weights[age][i] += x[before(age)][i] * counted;
          }
        }
        if (!kBackward && token >= first && token < end)
          quad_at<T>(c.out, channel, token) = narrowed<T>(out);
        if (kBackward && oldest >= first && oldest < end)
          quad_at<T>(s.grad_x, channel, oldest) = narrowed<T>(grad_x[before(kTaps - 1)]);
      }
    }
  }
  if (kBackward && s.grad_weight) store_shares(s, grad_weights, own);
}

}  // namespace

fb_status short_convolve(const fb_context* context, const fb_short_convolution* s, bool backward) {
  const fb_convolution& c = s->convolution;
  int64_t lengths = c.channels;
  uintptr_t addresses = 0;
  for (const fb_strided* array : {&c.x, &c.out, backward ? &s->grad_x : &c.x}) {
    lengths |= array->strides[1] | array->strides[3] | (array->strides[2] != 1);
    lengths |= array->element != c.x.element, addresses |= array->address;
  }
  FB_TRY(require_vectors("short_convolve", lengths, addresses));
  const dim3 block(kLanes, kRuns);
  const dim3 grid(unsigned(fb_ceil_div(c.channels, kLanes * kChannels)),
                  backward && s->grad_weight ? 1 : unsigned(fb_ceil_div(c.tokens, kRun * kRuns)),
                  c.batch);
  return with_dtype(fb_dtype(c.x.element), [&](auto element) {
    using T = decltype(element);
    return backward ? launch<slide<T, true>>(context, grid, block, 0, *s)
                    : launch<slide<T, false>>(context, grid, block, 0, *s);
  });
}

}  // namespace fb::layers
