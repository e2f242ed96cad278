// The search of common/search.h. A few adjacent lanes share a block and run every trial in one pass
// over it, so sums cross lanes only once. Later passes read the block again, from cache. Nested, a
// thread block takes a whole run, whose decisions then need only shared memory.
#include "common/search.h"
#include "gpu/encoder_4bit.cuh"
#include "gpu/formats.cuh"
#include "gpu/reader.cuh"

namespace fb {
namespace {

constexpr int kThreads = FB_NESTED_BLOCKSIZE;
constexpr int kLeastPerLane = 32;  // elements of a block

struct Search {
  fb_weight weight;
  fb_encoder encoder;
  Levels levels;
  const void* values;
  fb_dtype dtype;
  const float* importance;
  bool aligned_importance;  // every piece's lies in one row, at a multiple of 16 bytes
  float* absmax;
  int64_t count, blocks;
  int width;  // lanes to a block
  float trials[FB_TRIALS];
};

// Weighted sums of residual^2, residual * level and level^2.
struct Fit {
  float error, slope, levels;
};

FB_DEVICE float inverse_of(float scale) { return copysignf(fb_inverse_scale(fabsf(scale)), scale); }
FB_DEVICE float clamped(float u) { return fminf(fmaxf(u, -1.0f), 1.0f); }

// One lane's share of a block. The whole warp calls each method together, so blocks past the end
// take part too: they read as zeros, which have no error and whose code fills an odd byte.
class Block {
 public:
  FB_DEVICE Block(const Search& s, const Encoder4& encoder, float level, int64_t index)
      : s_(s),
        encoder_(encoder),
        level_(level),
        begin_(index * s.weight.blocksize + (threadIdx.x & (s.width - 1)) * kPiece),
        absmax(index < s.blocks ? s.absmax[index] : 0),
        leads(index < s.blocks && !(threadIdx.x & (s.width - 1))) {}

  FB_DEVICE float choose() const {
    Fit fits[FB_TRIALS];
    measure(s_.trials, fits);
    float best = absmax, least = fits[0].error;
#pragma unroll
    for (int i = 0; i < FB_TRIALS; i++) {
      const float step = fits[i].slope / fits[i].levels, scale = (s_.trials[i] + step) * absmax;
      const float error = doubted_error(fits[i], scale) - step * fits[i].slope;
      if (error < least && absmax > FB_SMALLEST_SEARCHED) best = scale, least = error;
    }
    return best;
  }

  FB_DEVICE float doubted_error(const Fit& fit, float scale) const {
    if (!(fabsf(scale) < fb_largest_scale(s_.dtype))) return __uint_as_float(kInfinityBits);
    return fit.error * (1 + FB_DOUBT * int(s_.weight.blocksize)) + fit.levels * FB_NOISE;
  }

  FB_DEVICE float relative(float scale) const { return scale * fb_inverse_scale(absmax); }

  template <int kCount>
  FB_DEVICE void measure(const float (&scales)[kCount], Fit (&fits)[kCount]) const {
    float inverses[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i++) inverses[i] = inverse_of(scales[i]), fits[i] = {};
    int64_t col = s_.importance ? begin_ % s_.weight.cols : 0;
#pragma unroll 1
    for (int at = 0; at < int(s_.weight.blocksize); at += s_.width * kPiece) {
      float x[kPiece], weights[kPiece];
      load(begin_ + at, x);
      load_importance(col, weights);
#pragma unroll
      for (int j = 0; j < kPiece; j++)
#pragma unroll
        for (int i = 0; i < kCount; i++) {
          const uint32_t code = encoder_.code_on_top(clamped(x[j] * inverses[i])) >> 28;
          const float level = shuffle(level_, code), residual = fmaf(-scales[i], level, x[j]);
          const float weighted = weights[j] * level;
          fits[i].error = fmaf(weights[j] * residual, residual, fits[i].error);
          fits[i].slope = fmaf(weighted, residual, fits[i].slope);
          fits[i].levels = fmaf(weighted, level, fits[i].levels);
        }
    }
#pragma unroll 1
    for (int mask = s_.width / 2; mask; mask /= 2)
#pragma unroll
      for (Fit& fit : fits) {
        fit.error += shuffle_xor(fit.error, mask);
        fit.slope += shuffle_xor(fit.slope, mask);
        fit.levels += shuffle_xor(fit.levels, mask);
      }
  }

  FB_DEVICE void encode(float scale) const {
    const float inverse = inverse_of(relative(scale));
    uint8_t* codes = reinterpret_cast<uint8_t*>(s_.weight.parts[FB_CODES]);
#pragma unroll 1
    for (int at = 0; at < int(s_.weight.blocksize); at += s_.width * kPiece) {
      const int64_t first = begin_ + at;
      float u[kPiece];
      load(first, u);
#pragma unroll
      for (float& value : u) value = clamped(value * inverse);
      const uint32_t word = encoder_.pack(u);
      if (first + kPiece <= s_.count)
        reinterpret_cast<uint32_t*>(codes)[first / kPiece] = word;
      else
        for (int i = 0; first + i < s_.count; i += 2) codes[(first + i) / 2] = word >> 4 * i;
    }
  }

 private:
  FB_DEVICE void load(int64_t first, float (&x)[kPiece]) const {
    if (first + kPiece > s_.count) {
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        x[i] = first + i < s_.count ? load_any(s_.values, s_.dtype, first + i) : 0;
    } else if (s_.dtype == FB_FLOAT32) {
      load_vector(static_cast<const float*>(s_.values) + first, x);
    } else if (s_.dtype == FB_FLOAT16) {
      load_vector(static_cast<const Half*>(s_.values) + first, x);
    } else {
      load_vector(static_cast<const BFloat*>(s_.values) + first, x);
    }
    const float inverse = fb_inverse_scale(absmax);
#pragma unroll
    for (float& value : x) value *= inverse;
  }

  // Also moves `col` on to this lane's next piece.
  FB_DEVICE void load_importance(int64_t& col, float (&weights)[kPiece]) const {
#pragma unroll
    for (float& weight : weights) weight = 1;
    if (!s_.importance) return;
    const int64_t cols = s_.weight.cols;
    if (s_.aligned_importance) {
      load_vector(s_.importance + col, weights);
    } else {
      int64_t at = col;
#pragma unroll
      for (float& weight : weights) weight = s_.importance[at], at = at + 1 < cols ? at + 1 : 0;
    }
    col += s_.width * kPiece;
    if (col >= cols)
      col = uint32_t(col - cols) < cols ? col - cols : uint32_t(col) % uint32_t(cols);
  }

  const Search& s_;
  const Encoder4& encoder_;
  const float level_;  // of the code that is this lane's number
  const int64_t begin_;

 public:
  const float absmax;
  const bool leads;  // this lane writes the block's results
};

__global__ __launch_bounds__(kThreads, 2) void search_blocks(FB_IN_PLACE const Search s) {
  const Encoder4 encoder(s.encoder);
  const float level = s.levels.at(threadIdx.x);
  const int together = kThreads / s.width;
  for (int64_t first = int64_t(blockIdx.x) * together; first < s.blocks;
       first += int64_t(gridDim.x) * together) {
    const int64_t index = first + threadIdx.x / s.width;
    const Block block(s, encoder, level, index);
    const float scale = block.choose();
    block.encode(scale);
    if (block.leads) s.absmax[index] = scale;
  }
}

__global__ __launch_bounds__(kThreads, 2) void search_runs(FB_IN_PLACE const Search s) {
  __shared__ float levels[FB_TABLE_LEVELS], ideals[kThreads];
  __shared__ double gains[kThreads];
  __shared__ uint8_t codes[kThreads];
  static_assert(kThreads == FB_TABLE_LEVELS);
  const Encoder4 encoder(s.encoder);
  const float level = s.levels.at(threadIdx.x);
  const float offset = *reinterpret_cast<const float*>(s.weight.parts[FB_NESTED_OFFSET]);
  float* nested_scales = reinterpret_cast<float*>(s.weight.parts[FB_NESTED_SCALES]);
  uint8_t* stored = reinterpret_cast<uint8_t*>(s.weight.parts[FB_SCALES]);
  const int together = kThreads / s.width, mine = threadIdx.x / s.width;
  const int lane = threadIdx.x % kLanes;
  levels[threadIdx.x] =
      reinterpret_cast<const float*>(s.weight.parts[FB_NESTED_TABLE])[threadIdx.x];

  for (int64_t run = blockIdx.x; run * kThreads < s.blocks; run += gridDim.x) {
    const int64_t first = run * kThreads;
    const int count = fb_min(kThreads, s.blocks - first), padded = fb_round_up(count, together);
    const float old_nested_scale = nested_scales[run];
    for (int i = mine; i < padded; i += together) {
      const Block block(s, encoder, level, first + i);
      const float ideal = block.choose();
      if (block.leads) ideals[i] = ideal;
    }
    __syncthreads();

    uint32_t largest = 0;
    for (int i = lane; i < count; i += kLanes)
      largest = max(largest, magnitude_bits(ideals[i] - offset));
    const float nested_scale = __uint_as_float(lanes_max(largest));
    for (int i = mine; i < padded; i += together) {
      const Block block(s, encoder, level, first + i);
      const int code = i < count ? fb_code_below(levels, ideals[i], nested_scale, offset) : 0;
      const float below = fb_unnest(levels[code], nested_scale, offset);
      const float above = fb_unnest(levels[code + 1], nested_scale, offset);
      const float old =
          fb_unnest(levels[i < count ? stored[first + i] : 0], old_nested_scale, offset);
      Fit fits[3];
      block.measure({block.relative(below), block.relative(above), block.relative(old)}, fits);
      const float lower = block.doubted_error(fits[0], below);
      const float upper = block.doubted_error(fits[1], above);
      if (block.leads) {
        codes[i] = code + (upper < lower);
        gains[i] = fb_gain(fits[2].error, upper < lower ? upper : lower, block.absmax);
      }
    }
    __syncthreads();

    // Every warp adds the same numbers in the same order, so all agree.
    double gain = 0;
    for (int i = lane; i < count; i += kLanes) gain += gains[i];
    const bool better = lanes_sum(gain) > 0;
    for (int i = mine; i < padded; i += together) {
      const int code = i >= count ? 0 : better ? codes[i] : stored[first + i];
      const Block block(s, encoder, level, first + i);
      block.encode(fb_unnest(levels[code], better ? nested_scale : old_nested_scale, offset));
      if (better && block.leads) stored[first + i] = code;
    }
    if (better && !threadIdx.x) nested_scales[run] = nested_scale;
  }
}

}  // namespace

fb_status search_4bit(const fb_context* context, const QuantizeJob& job) {
  constexpr float kTrials[][FB_TRIALS] = {{FB_NF4_TRIALS}, {FB_FP4_TRIALS}};
  const fb_weight* weight = job.weight;
  const uintptr_t importance = job.options->importance;
  Search s{*weight,
           fb_encoder_of(weight),
           Levels(*weight),
           job.values,
           job.dtype,
           reinterpret_cast<const float*>(importance),
           importance % 16 == 0 && weight->cols % kPiece == 0,
           job.scales,
           fb_element_count(weight),
           fb_block_count(weight),
           int(fb_min(kLanes, weight->blocksize / kLeastPerLane)),
           {}};
  if (!s.count) return FB_OK;
  for (int i = 0; i < FB_TRIALS; i++) s.trials[i] = kTrials[s.encoder][i];
  const int together = weight->nested_blocksize ? kThreads : kThreads / s.width;
  const unsigned grid = striding_grid(context, fb_ceil_div(s.blocks, together), 64);
  return weight->nested_blocksize ? launch<search_runs>(context, grid, kThreads, 0, s)
                                  : launch<search_blocks>(context, grid, kThreads, 0, s);
}

}  // namespace fb
