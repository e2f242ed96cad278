/* The int8 codec, and the primitives that are not products. */
#include "cpu/int8.h"

#include "cpu/formats.h"
#include "cpu/scales.h"

#define ENCODE_NANOSECONDS 0.25 /* per element */

typedef struct encoding {
  int32_t target;
  const fb_int8_encoding* job;
} encoding;

static void encode_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_int8_floats* kernels = fb_int8_floats_of(((const encoding*)argument)->target);
  const fb_int8_encoding* job = ((const encoding*)argument)->job;
  for (int64_t row = begin; row < end; row++) {
    const void* values = fb_at(job->values, row * job->cols, job->dtype);
    job->scales[row] = kernels->scale(values, job->cols, job->limit, job->outliers, job->dtype);
    if (job->codes)
      kernels->encode(values, job->cols, job->limit, job->scales[row], job->codes + row * job->cols,
                      job->dtype);
  }
}

fb_status fb_int8_encode_rows(int32_t target, const fb_int8_encoding* job) {
  return fb_parallel(job->rows, (double)job->cols * ENCODE_NANOSECONDS, 0, encode_rows,
                     &(encoding){target, job});
}

static void zero_outlier_columns(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_int8_encoding* job = ((const encoding*)argument)->job;
  const uint8_t* restrict marks = job->outliers;
  for (int64_t row = begin, cols = job->cols; row < end; row++) {
    int8_t* restrict codes = job->codes + row * cols;
    for (int64_t col = 0; col < cols; col++) codes[col] &= (int8_t)(marks[col] - 1);
  }
}

enum { STRIP = 256 }; /* columns that are taken down the rows together, as float32 */

/* These loops have no branches, so compilers vectorize them. */
static void encode_strips(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const int32_t target = ((const encoding*)argument)->target;
  const fb_int8_encoding job = *((const encoding*)argument)->job;
  for (int64_t left = begin * STRIP; left < fb_min(end * STRIP, job.cols); left += STRIP) {
    const int64_t width = fb_min(STRIP, job.cols - left);
    float values[STRIP], factors[STRIP];
    int32_t largest[STRIP] = {0}, marks[STRIP] = {0};
    for (int64_t at = left; at < job.rows * job.cols; at += job.cols) {
      fb_floats_of(target)->widen(fb_at(job.values, at, job.dtype), values, width, job.dtype);
      for (int64_t i = 0; i < width; i++) {
        const int32_t outlier = fb_int8_is_outlier(values[i], job.limit);
        const int32_t size = (int32_t)fb_magnitude_bits(values[i]) & (outlier - 1);
        largest[i] = size > largest[i] ? size : largest[i];
        marks[i] |= outlier;
      }
    }
    for (int64_t i = 0; i < width; i++) {
      job.scales[left + i] = fb_bits_float((uint32_t)largest[i]);
      factors[i] = fb_int8_factor(job.scales[left + i]);
      if (marks[i]) job.outliers[left + i] = 1;
    }
    for (int64_t at = left; at < job.rows * job.cols; at += job.cols) {
      fb_floats_of(target)->widen(fb_at(job.values, at, job.dtype), values, width, job.dtype);
      for (int64_t i = 0; i < width; i++) {
        const float scaled = values[i] * factors[i];
        const uint32_t kept = (scaled == scaled) & !fb_int8_is_outlier(values[i], job.limit);
        job.codes[at + i] = (int8_t)(fb_float_bits(scaled + FB_INT8_ROUNDER) & -kept);
      }
    }
  }
}

fb_status fb_backend_int8_quantize(const fb_context* context, const fb_int8_encoding* job,
                                   bool by_column) {
  encoding task = {context->target, job};
  if (by_column)
    return fb_parallel(fb_ceil_div(job->cols, STRIP), (double)job->rows * STRIP, 0, encode_strips,
                       &task);
  FB_TRY(fb_int8_encode_rows(context->target, job));
  if (!job->outliers || !memchr(job->outliers, 1, (size_t)job->cols)) return FB_OK;
  return fb_parallel(job->rows, (double)job->cols / 16, 0, zero_outlier_columns, &task);
}

typedef struct rescaling {
  int32_t target;
  const fb_int8_rescaling* job;
} rescaling;

static void rescale_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_float_kernels* floats = fb_floats_of(((const rescaling*)argument)->target);
  const fb_int8_rescaling job = *((const rescaling*)argument)->job;
  float *bias = scratch, values[STRIP];
  if (job.bias)
    floats->widen(job.bias, bias, job.n, job.bias_dtype);
  else
    memset(bias, 0, (size_t)job.n * sizeof *bias);
  for (int64_t row = begin; row < end; row++)
    for (int64_t left = 0; left < job.n; left += STRIP) {
      const int64_t width = fb_min(STRIP, job.n - left), at = row * job.n + left;
      for (int64_t i = 0; i < width; i++)
        values[i] =
            fb_int8_rescaled(job.sums[at + i], job.row_scales[row], job.col_scales[left + i]);
      floats->narrow(values, bias + left, fb_at(job.out, at, job.dtype), width, job.dtype);
    }
}

fb_status fb_backend_int8_rescale(const fb_context* context, const fb_int8_rescaling* job) {
  return fb_parallel(job->m, (double)job->n * ENCODE_NANOSECONDS, (size_t)job->n * sizeof(float),
                     rescale_rows, &(rescaling){context->target, job});
}

fb_status fb_backend_int8_clear(const fb_context* context, void* address, int64_t bytes) {
  (void)context;
  memset(address, 0, (size_t)bytes);
  return FB_OK;
}

fb_status fb_encode_int8(const fb_quantize_job* job) {
  return fb_int8_encode_rows(job->target,
                             &(fb_int8_encoding){.values = job->values,
                                                 .dtype = job->dtype,
                                                 .rows = job->weight->rows,
                                                 .cols = job->weight->cols,
                                                 .limit = fb_int8_limit(0),
                                                 .codes = (int8_t*)job->weight->parts[FB_CODES],
                                                 .scales = job->scales});
}

void fb_decode_range_int8(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                          void* out, fb_dtype dtype) {
  const fb_int8_floats* kernels = fb_int8_floats_of(target);
  for (int64_t row = first / weight->cols, done = 0; done < count; row++) {
    const int64_t length = fb_min(count, (row + 1) * weight->cols - first) - done;
    kernels->decode((const int8_t*)weight->parts[FB_CODES] + first + done, length,
                    fb_stored_scale(weight, row), fb_at(out, done, dtype), dtype);
    done += length;
  }
}
