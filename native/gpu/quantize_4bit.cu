// Absmax quantization to 4 bits. A lane takes eight adjacent values and writes one word of codes,
// so a warp's accesses are contiguous. Blocks of up to 256 values are read once, their maximum
// found by shuffles; a larger block is read twice, the second time from cache.
#include "gpu/encoder_4bit.cuh"
#include "gpu/formats.cuh"
#include "gpu/reader.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;

constexpr int kStep = kPiece * kLanes;
constexpr int kSteps = 4;  // loaded together
constexpr int kBatch = kStep * kSteps;

template <class T>
struct Source {
  const T* values;
  int64_t count;
  int blocksize;
  fb_encoder encoder;
  uint8_t* codes;
  float* scales;
  int32_t* not_finite;
};

// Values past the end read as zeros, whose code is also the right filler for an odd count.
template <bool kWhole, class T>
FB_DEVICE void load_piece(const Source<T>& s, int64_t first, float (&values)[kPiece]) {
  if constexpr (kWhole) {
    load_vector(s.values + first, values);
  } else {
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      values[i] = first + i < s.count ? to_float(s.values[first + i]) : 0;
  }
}

FB_DEVICE uint32_t largest_of(const float (&values)[kPiece]) {
  uint32_t largest = 0;
#pragma unroll
  for (float value : values) largest = max(largest, magnitude_bits(value));
  return largest;
}

template <bool kWhole, class T>
FB_DEVICE void encode_piece(const Source<T>& s, const Encoder4& encoder, int64_t first,
                            float (&values)[kPiece], uint32_t largest) {
  float scale = __uint_as_float(largest);
  const int64_t block_start = first & -int64_t(s.blocksize);
  if (!kWhole && block_start + s.blocksize > s.count) {
    // The format divides in a short last block, and stores the clamped scale.
    scale = scale < FB_SMALLEST_SCALE ? FB_SMALLEST_SCALE : scale;
#pragma unroll
    for (float& value : values) value = FB_DIV(value, scale);
  } else {
    const float inverse = fb_inverse_scale(scale);
#pragma unroll
    for (float& value : values) value = FB_MUL(value, inverse);
  }
  const uint32_t word = encoder.pack(values);
  if (kWhole)
    reinterpret_cast<uint32_t*>(s.codes)[first / kPiece] = word;
  else
    for (int i = 0; i < kPiece && first + i < s.count; i += 2)
      s.codes[(first + i) / 2] = word >> 4 * i;
  if (first != block_start || (!kWhole && first >= s.count)) return;
  s.scales[first >> (__ffs(s.blocksize) - 1)] = scale;
  if (largest >= kInfinityBits && s.not_finite) *s.not_finite = 1;
}

template <bool kWhole, class T>
FB_DEVICE void encode_run(const Source<T>& s, const Encoder4& encoder, int64_t first, int length) {
  constexpr int kTogether = kWhole ? kSteps : 1;
  float values[kTogether][kPiece];
  if (s.blocksize <= kStep) {
#pragma unroll 1
    for (int at = 0; at < length; at += kTogether * kStep) {
#pragma unroll
      for (int i = 0; i < kTogether; i++) load_piece<kWhole>(s, first + at + i * kStep, values[i]);
#pragma unroll
      for (int i = 0; i < kTogether; i++) {
        uint32_t largest = largest_of(values[i]);
#pragma unroll
        for (int mask = 1; mask < kLanes; mask *= 2)
          if (mask * kPiece < s.blocksize) largest = max(largest, shuffle_xor(largest, mask));
        encode_piece<kWhole>(s, encoder, first + at + i * kStep, values[i], largest);
      }
    }
    return;
  }
  for (int block = 0; block < length; block += s.blocksize) {
    uint32_t largest = 0;
#pragma unroll 2
    for (int at = block; at < block + s.blocksize; at += kStep) {
      load_piece<kWhole>(s, first + at, values[0]);
      largest = max(largest, largest_of(values[0]));
    }
    largest = lanes_max(largest);
#pragma unroll 1
    for (int at = block; at < block + s.blocksize; at += kStep) {
      load_piece<kWhole>(s, first + at, values[0]);
      encode_piece<kWhole>(s, encoder, first + at, values[0], largest);
    }
  }
}

template <class T>
__global__ __launch_bounds__(kThreads, 4) void quantize(const Source<T> s) {
  const Encoder4 encoder(s.encoder);
  const int length = max(kBatch, s.blocksize);
  const int64_t warp = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
  const int mine = threadIdx.x % kLanes * kPiece;
  for (int64_t run = warp * length; run < s.count;
       run += int64_t(gridDim.x) * (kThreads / kLanes) * length) {
    if (run + length <= s.count)
      encode_run<true>(s, encoder, run + mine, length);
    else
      encode_run<false>(s, encoder, run + mine, length);
  }
}

}  // namespace

fb_status quantize_4bit(const fb_context* context, const QuantizeJob& job) {
  const fb_weight* weight = job.weight;
  const int64_t count = fb_element_count(weight);
  const int64_t runs = fb_ceil_div(count, fb_max(kBatch, weight->blocksize));
  const unsigned grid = striding_grid(context, fb_ceil_div(runs, kThreads / kLanes), 16);
  return with_dtype(job.dtype, [&](auto element) {
    using T = decltype(element);
    return launch<quantize<T>>(
        context, grid, kThreads, 0,
        Source<T>{static_cast<const T*>(job.values), count, int(weight->blocksize),
                  fb_encoder_of(weight), reinterpret_cast<uint8_t*>(weight->parts[FB_CODES]),
                  job.scales, reinterpret_cast<int32_t*>(job.options->not_finite)});
  });
}

}  // namespace fb
