// The int8 encoders, by row and by column, and the rescaling of integer sums.
#include "xpu/encode.hpp"

namespace fb {
namespace {

// An outlier reads as zero, and marks its column.
FB_DEVICE float inlier(const fb_int8_encoding& job, int64_t row, int64_t col) {
  const float value = load(job.values, job.dtype, row * job.cols + col);
  if (!fb_int8_is_outlier(value, job.limit)) return value;
  if (!job.outliers[col]) job.outliers[col] = 1;
  return 0;
}

// Calls visit(col, first_row, end_row) for bands of rows, adjacent items taking adjacent columns.
template <class Visit>
fb_status for_bands(const fb_context* context, int64_t rows, int64_t cols, Visit visit) {
  constexpr int kBandRows = 32;
  return for_items(context, fb_ceil_div(rows, kBandRows) * cols, [=](int64_t i) {
    const int64_t band = i / cols;
    visit(i - band * cols, band * kBandRows, fb_min((band + 1) * kBandRows, rows));
  });
}

fb_status encode_int8_columns(const fb_context* context, const fb_int8_encoding& job) {
  using Largest =
      sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device>;
  FB_TRY(clear(context, job.scales, job.cols * sizeof(float)));
  FB_TRY(for_bands(context, job.rows, job.cols, [=](int64_t col, int64_t row, int64_t end) {
    uint32_t largest = 0;
    for (; row < end; row++) largest = sycl::max(largest, magnitude_bits(inlier(job, row, col)));
    Largest(reinterpret_cast<uint32_t*>(job.scales)[col]).fetch_max(largest);
  }));
  return for_bands(context, job.rows, job.cols, [=](int64_t col, int64_t row, int64_t end) {
    const float factor = fb_int8_factor(job.scales[col]);
    for (; row < end; row++)
      job.codes[row * job.cols + col] = fb_int8_encode(inlier(job, row, col), factor);
  });
}

fb_status zero_outlier_columns(const fb_context* context, const fb_int8_encoding& job) {
  return for_bands(context, job.rows, job.cols, [=](int64_t col, int64_t row, int64_t end) {
    if (!job.outliers[col]) return;
    for (; row < end; row++) job.codes[row * job.cols + col] = 0;
  });
}

fb_status rescale_sums(const fb_context* context, const fb_int8_rescaling& job) {
  return for_bands(context, job.m, job.n, [=](int64_t col, int64_t row, int64_t end) {
    const float bias = job.bias ? load(job.bias, job.bias_dtype, col) : 0;
    for (; row < end; row++) {
      const int64_t at = row * job.n + col;
      store(job.out, job.dtype, at,
            fb_int8_rescaled(job.sums[at], job.row_scales[row], job.col_scales[col]) + bias);
    }
  });
}

}  // namespace

fb_status encode_int8_rows(const fb_context* context, const fb_int8_encoding& job,
                           int32_t* not_finite) {
  return for_sub_groups(context, job.rows, [=](int64_t row, sycl::sub_group lanes) {
    auto value = [&](int64_t col) { return inlier(job, row, col); };
    const float scale = absmax_of(lanes, 0, job.cols, value), factor = fb_int8_factor(scale);
    store_scale(lanes, scale, job.scales + row, not_finite);
    for (int64_t col = lane_of(lanes); col < job.cols; col += kLanes)
      job.codes[row * job.cols + col] = fb_int8_encode(value(col), factor);
  });
}

}  // namespace fb

fb_status fb_backend_int8_quantize(const fb_context* context, const fb_int8_encoding* job,
                                   bool by_column) {
  if (by_column) return fb::encode_int8_columns(context, *job);
  FB_TRY(fb::encode_int8_rows(context, *job, nullptr));
  return job->outliers ? fb::zero_outlier_columns(context, *job) : FB_OK;
}

fb_status fb_backend_int8_rescale(const fb_context* context, const fb_int8_rescaling* job) {
  return fb::rescale_sums(context, *job);
}

fb_status fb_backend_int8_clear(const fb_context* context, void* address, int64_t bytes) {
  return fb::clear(context, address, bytes);
}
