/* LLM.int8: the arithmetic that every backend shares, and what each supplies to int8.c. */
#ifndef FEWBITS_COMMON_INT8_H
#define FEWBITS_COMMON_INT8_H

#include <float.h>
#include <math.h>

#include "common/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  /* Up to this many rows of x are never quantized, and no row's result depends on the others. */
  FB_INT8_FEW_ROWS = 16,
  /* The longest sum of products of two codes that is sure to fit in int32. */
  FB_INT8_LONGEST_SUM = 131071
};

/* What a row's values are multiplied by before rounding. A zero row's would overflow. */
FB_INLINE float fb_int8_factor(float scale) {
  const float factor = FB_MUL(fb_inverse_scale(scale), 127.0f);
  return factor > FLT_MAX ? FLT_MAX : factor;
}

/* No value is this large when there is no threshold: a comparison with NaN is false. */
FB_INLINE float fb_int8_limit(float threshold) { return threshold > 0 ? threshold : NAN; }

FB_INLINE bool fb_int8_is_outlier(float value, float limit) { return fabsf(value) >= limit; }

/* Under a scale that is not finite every code is zero, and decodes to NaN. */
FB_INLINE int fb_int8_encode(float value, float factor) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return __float2int_rn(FB_MUL(value, factor));
#else
  const float scaled = value * factor;
  return scaled == scaled ? (int)rintf(scaled) : 0;
#endif
}

FB_INLINE float fb_int8_rescaled(int32_t sum, float row_scale, float col_scale) {
  return FB_MUL(FB_MUL((float)sum, FB_MUL(row_scale, col_scale)), 1.0f / (127 * 127));
}

typedef struct fb_int8_encoding {
  const void* values;
  fb_dtype dtype;
  int64_t rows;
  int64_t cols;
  float limit; /* from fb_int8_limit */
  int8_t* codes;
  float* scales;
  uint8_t* outliers; /* all zero on entry; may be null without a threshold */
} fb_int8_encoding;

typedef struct fb_int8_rescaling {
  const int32_t* sums;
  const float* row_scales;
  const float* col_scales;
  const void* bias;
  fb_dtype bias_dtype;
  void* out;
  fb_dtype dtype;
  int64_t m;
  int64_t n;
} fb_int8_rescaling;

/* No dimension is zero in any of these. */
fb_status fb_backend_int8_quantize(const fb_context* context, const fb_int8_encoding* job,
                                   bool by_column);
fb_status fb_backend_int8_matmul(const fb_context* context, const int8_t* a, const int8_t* b,
                                 int32_t* sums, int64_t m, int64_t n, int64_t k);
fb_status fb_backend_int8_rescale(const fb_context* context, const fb_int8_rescaling* job);

/* Zeroes memory on the target, in stream order. */
fb_status fb_backend_int8_clear(const fb_context* context, void* address, int64_t bytes);

#ifdef __cplusplus
}
#endif

#endif
