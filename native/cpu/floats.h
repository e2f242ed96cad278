/* Float32 tile kernels, which serve every format once it is decoded. Strides are in elements. */
#ifndef FEWBITS_CPU_FLOATS_H
#define FEWBITS_CPU_FLOATS_H

#include "cpu/elements.h"
#include "cpu/targets.h"

enum {
  FB_STREAM_STEP = 16,   /* a multiple of every set's lanes */
  FB_STREAM_ROWS = 4,    /* decoded rows that `dots` and `accumulate` take at a time */
  FB_STREAM_WIDTH = 1024 /* their stride */
};

typedef struct fb_float_kernels {
  int lanes;

  void (*widen)(const void* from, float* to, int64_t count, fb_dtype dtype);
  /* to = from + addend, rounded to the dtype. `addend` may be null. */
  void (*narrow)(const float* from, const float* addend, void* to, int64_t count, fb_dtype dtype);
  /* to[j][i] = from[i][j] for i < rows and j < cols. From float32, it only moves bits. */
  void (*transpose)(const void* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t cols, fb_dtype dtype);
  /* The largest |value|, or NaN. It is also the read floor. */
  float (*largest)(const float* values, int64_t count);

  /* For i < m and j < FB_STREAM_ROWS, with `count` a multiple of FB_STREAM_STEP:
   * dots:       sums[i][j] += x[i][:count] . w[j][:count]; the stride of sums is FB_STREAM_ROWS.
   * accumulate: sums[i][:count] += x[i][j] * w[j][:count]; the stride of sums is FB_STREAM_WIDTH.
   */
  void (*dots)(const float* w, const float* x, int64_t x_stride, int64_t m, int64_t count,
               float* sums);
  void (*accumulate)(const float* w, const float* x, int64_t x_stride, int64_t m, int64_t count,
                     float* sums);
} fb_float_kernels;

extern const fb_float_kernels fb_floats_scalar, fb_floats_neon, fb_floats_avx2, fb_floats_avx512;

FB_INLINE const fb_float_kernels* fb_floats_of(int32_t target) {
  return FB_BEST(target, fb_floats);
}

#endif
