/* Entry points of the LLM.int8 primitives. */
#include "common/int8.h"

#include <stddef.h>

#include "common/checks.h"

static fb_status quantize(const fb_context* context, const fb_int8_encoding* job, bool by_column) {
  if (job->outliers && job->cols) FB_TRY(fb_backend_int8_clear(context, job->outliers, job->cols));
  if (job->rows && job->cols) return fb_backend_int8_quantize(context, job, by_column);
  const int64_t scales = by_column ? job->cols : job->rows;
  return scales ? fb_backend_int8_clear(context, job->scales, scales * sizeof(float)) : FB_OK;
}

fb_status fb_int8_quantize(uintptr_t values, fb_dtype dtype, int64_t rows, int64_t cols,
                           int32_t by_column, float threshold, uintptr_t codes, uintptr_t scales,
                           uintptr_t outliers, int32_t target, uintptr_t stream) {
  FB_TRY(fb_check_dtype(dtype));
  FB_TRY(fb_check_shape(rows, cols));
  FB_REQUIRE(threshold >= 0, "int8 quantize: a threshold of %g", (double)threshold);
  FB_REQUIRE((values && codes) || !rows || !cols, "int8 quantize: no values or no codes");
  FB_REQUIRE(scales || !(by_column ? cols : rows), "int8 quantize: no scales");
  FB_REQUIRE(outliers || !threshold || !cols, "int8 quantize: nowhere to mark outliers");
  const fb_int8_encoding job = {.values = (const void*)values,
                                .dtype = dtype,
                                .rows = rows,
                                .cols = cols,
                                .limit = fb_int8_limit(threshold),
                                .codes = (int8_t*)codes,
                                .scales = (float*)scales,
                                .outliers = (uint8_t*)outliers};
  FB_RETURN_ON_TARGET(target, stream, quantize(context, &job, by_column));
}

fb_status fb_int8_matmul(uintptr_t a, uintptr_t b, uintptr_t sums, int64_t m, int64_t n, int64_t k,
                         int32_t target, uintptr_t stream) {
  FB_TRY(fb_check_shape(m, k));
  FB_TRY(fb_check_shape(n, k));
  FB_TRY(fb_check_shape(m, n));
  if (!m || !n) return FB_OK;
  FB_REQUIRE(sums && ((a && b) || !k), "int8 matmul: no input or no output");
  FB_RETURN_ON_TARGET(target, stream,
                      k ? fb_backend_int8_matmul(context, (const int8_t*)a, (const int8_t*)b,
                                                 (int32_t*)sums, m, n, k)
                        : fb_backend_int8_clear(context, (void*)sums, m * n * sizeof(int32_t)));
}

fb_status fb_int8_rescale(uintptr_t sums, uintptr_t row_scales, uintptr_t col_scales,
                          uintptr_t bias, fb_dtype bias_dtype, uintptr_t out, fb_dtype dtype,
                          int64_t m, int64_t n, int32_t target, uintptr_t stream) {
  FB_TRY(fb_check_dtype(dtype));
  FB_TRY(fb_check_dtype(bias_dtype));
  FB_TRY(fb_check_shape(m, n));
  if (!m || !n) return FB_OK;
  FB_REQUIRE(sums && row_scales && col_scales && out, "int8 rescale: no input or no output");
  const fb_int8_rescaling job = {.sums = (const int32_t*)sums,
                                 .row_scales = (const float*)row_scales,
                                 .col_scales = (const float*)col_scales,
                                 .bias = (const void*)bias,
                                 .bias_dtype = bias_dtype,
                                 .out = (void*)out,
                                 .dtype = dtype,
                                 .m = m,
                                 .n = n};
  FB_RETURN_ON_TARGET(target, stream, fb_backend_int8_rescale(context, &job));
}
