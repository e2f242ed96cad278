// The search of common/search.h. It is bound by arithmetic, so an item takes a whole block and no
// sum crosses lanes. Nested, a work-group takes a run.
#include "common/search.h"

#include "xpu/encode.hpp"

namespace fb {
namespace {

constexpr float kTrials[][FB_TRIALS] = {{FB_NF4_TRIALS}, {FB_FP4_TRIALS}};  // by encoder

// Weighted sums of residual^2, residual * level and level^2.
struct Fit {
  float error, slope, levels;
};

// A block past the weight's end is empty, and has no error.
class SearchedBlock {
 public:
  FB_DEVICE SearchedBlock(const QuantizeJob& job, int64_t index)
      : job_(job),
        begin_(index * job.weight.blocksize),
        end_(fb_min(begin_ + job.weight.blocksize, job.count)),
        absmax_(begin_ < end_ ? job.scales[index] : 0),
        unit_(fb_inverse_scale(absmax_)) {}

  FB_DEVICE float ideal_scale() const {
    float best = absmax_, least = 0;
    for (int i = 0; i < FB_TRIALS && absmax_ > FB_SMALLEST_SEARCHED; i++) {
      const float trial = kTrials[job_.encoder][i];
      const Fit fit = measure(trial);
      if (!i) least = fit.error;
      const float step = fit.slope / fit.levels, scale = (trial + step) * absmax_;
      const float error = doubted(fit, scale) - step * fit.slope;
      if (error < least) best = scale, least = error;
    }
    return best;
  }

  FB_DEVICE float error(float scale) const { return measure(scale * unit_).error; }
  FB_DEVICE float doubted_error(float scale) const {
    return doubted(measure(scale * unit_), scale);
  }
  FB_DEVICE double gain(float before, float after) const { return fb_gain(before, after, absmax_); }

  FB_DEVICE void encode(float scale) const {
    const float inverse = signed_inverse(scale * unit_);
    auto code = [&](int64_t i) {
      return encode_4bit(job_.encoder, i < end_ ? job_.value(i) * unit_ * inverse : 0);
    };
    for (int64_t i = begin_; i < end_; i += 2)
      reinterpret_cast<uint8_t*>(job_.weight.parts[FB_CODES])[i >> 1] = code(i) << 4 | code(i + 1);
  }

 private:
  static FB_DEVICE float signed_inverse(float scale) {
    return sycl::copysign(fb_inverse_scale(sycl::fabs(scale)), scale);
  }

  // `scale` is relative to absmax.
  FB_DEVICE Fit measure(float scale) const {
    const fb_encoder encoder = job_.encoder;
    const float inverse = signed_inverse(scale);
    Fit fit = {};
    int64_t col = job_.importance ? begin_ % job_.weight.cols : 0;
    for (int64_t i = begin_; i < end_; i++) {
      const float x = job_.value(i) * unit_, weight = job_.importance ? job_.importance[col] : 1;
      const float level = kLevelsByCode[encoder][encode_4bit(encoder, x * inverse)];
      const float residual = sycl::fma(-scale, level, x);
      fit.error = sycl::fma(weight * residual, residual, fit.error);
      fit.slope = sycl::fma(weight * level, residual, fit.slope);
      fit.levels = sycl::fma(weight * level, level, fit.levels);
      if (++col == job_.weight.cols) col = 0;
    }
    return fit;
  }

  FB_DEVICE float doubted(const Fit& fit, float scale) const {
    if (!(sycl::fabs(scale) < fb_largest_scale(job_.dtype)))
      return sycl::bit_cast<float>(kInfinityBits);
    return fit.error * (1 + FB_DOUBT * int(job_.weight.blocksize)) + fit.levels * FB_NOISE;
  }

  const QuantizeJob& job_;
  const int64_t begin_, end_;
  const float absmax_, unit_;
};

FB_DEVICE void search_run(const QuantizeJob& job, int64_t blocks, int64_t run, const Item& item) {
  static_assert(kThreads == FB_NESTED_BLOCKSIZE);
  const float* levels = reinterpret_cast<const float*>(job.weight.parts[FB_NESTED_TABLE]);
  const float offset = *reinterpret_cast<const float*>(job.weight.parts[FB_NESTED_OFFSET]);
  float& stored_scale = reinterpret_cast<float*>(job.weight.parts[FB_NESTED_SCALES])[run];
  uint8_t* stored_codes = reinterpret_cast<uint8_t*>(job.weight.parts[FB_SCALES]);
  const int64_t index = run * kThreads + item.get_local_id(0);
  const bool exists = index < blocks;
  const SearchedBlock block(job, index);

  const float old = fb_unnest(levels[exists ? stored_codes[index] : 0], stored_scale, offset);
  const float ideal = block.ideal_scale();
  const float scale = sycl::bit_cast<float>(sycl::reduce_over_group(
      item.get_group(), exists ? magnitude_bits(ideal - offset) : 0, sycl::maximum<uint32_t>()));
  const int below = fb_code_below(levels, ideal, scale, offset);
  const float lower = block.doubted_error(fb_unnest(levels[below], scale, offset));
  const float upper = block.doubted_error(fb_unnest(levels[below + 1], scale, offset));
  const int code = below + (upper < lower);
  const double gain = exists ? block.gain(block.error(old), upper < lower ? upper : lower) : 0;
  const bool better = sycl::reduce_over_group(item.get_group(), gain, sycl::plus<double>()) > 0;

  block.encode(better ? fb_unnest(levels[code], scale, offset) : old);
  sycl::group_barrier(item.get_group());  // all have read the stored scale
  if (better && exists) stored_codes[index] = code;
  if (better && item.get_group().leader()) stored_scale = scale;
}

}  // namespace

fb_status search_4bit(const fb_context* context, const QuantizeJob& job) {
  const int64_t blocks = fb_block_count(&job.weight);
  if (job.weight.nested_blocksize)
    return for_groups<NothingShared>(
        context, fb_ceil_div(blocks, kThreads),
        [=](int64_t run, Item item, NothingShared&) { search_run(job, blocks, run, item); });
  return for_items(context, blocks, [=](int64_t index) {
    const SearchedBlock block(job, index);
    const float scale = block.ideal_scale();
    block.encode(scale);
    job.scales[index] = scale;
  });
}

}  // namespace fb
