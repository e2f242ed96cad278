/* The int8 kernels of each instruction set, and the drivers that the int8 files share. */
#ifndef FEWBITS_CPU_INT8_H
#define FEWBITS_CPU_INT8_H

#include "common/int8.h"
#include "cpu/floats.h"
#include "cpu/pool.h"

enum {
  FB_INT8_DOT_OUTPUTS = 4, /* rows of the weight that `dots` and `rescale` take at a time */
  FB_INT8_ROW_STEP = 16    /* divides the rows of every tile */
};

/* Beside this the last place is 1: adding it rounds, and leaves the code in the low byte. */
#define FB_INT8_ROUNDER 0x1.8p23f

/* What turns the integer sums of some rows of x and some outputs into results. */
typedef struct fb_int8_terms {
  const float* row_factors;
  const float* col_factors;
  const float* bias;
  const float* earlier; /* results to add to, laid out as the sums; if null, the bias is added */
  int64_t outliers;
  const float* x_outliers; /* [outlier][row] */
  const float* w_outliers; /* [output][outlier] */
} fb_int8_terms;

/* Everything that meets floating point. `limit` comes from fb_int8_limit. */
typedef struct fb_int8_floats {
  /* The largest |value| that is no outlier, or NaN. Outliers get a 1 in `marks`. */
  float (*scale)(const void* values, int64_t count, float limit, uint8_t* marks, fb_dtype dtype);
  /* Outliers become zero. */
  void (*encode)(const void* values, int64_t count, float limit, float scale, int8_t* codes,
                 fb_dtype dtype);
  void (*decode)(const int8_t* codes, int64_t count, float scale, void* out, fb_dtype dtype);
  /* sums[i][j] = x[i][:count] . w[j][:count] for i < m, in an order that depends on `count` alone.
   * The codes `ahead` bytes further on will be wanted next. */
  void (*dots)(const int8_t* const w[FB_INT8_DOT_OUTPUTS], int64_t ahead, const float* x,
               int64_t x_stride, int64_t m, int64_t count, float (*sums)[FB_INT8_DOT_OUTPUTS]);
  /* Makes results of sums[output][row], which they may replace. Both counts are whole steps. */
  void (*rescale)(const int32_t* sums, float* results, int64_t outputs, int64_t rows,
                  const fb_int8_terms* terms);
  /* The Hadamard transform of each of some whole blocks, in place and not normalized. It has the
   * same bits on every instruction set. Returns the largest |result|, or NaN. */
  float (*rotate)(float* values, int64_t count);
} fb_int8_floats;

extern const fb_int8_floats fb_int8_floats_scalar, fb_int8_floats_neon, fb_int8_floats_avx2,
    fb_int8_floats_avx512;

FB_INLINE const fb_int8_floats* fb_int8_floats_of(int32_t target) {
  return FB_BEST(target, fb_int8_floats);
}

/* How codes are stored in a tile kernel's 32-bit words. */
typedef enum fb_int8_words {
  FB_FOUR_BYTES,
  FB_FOUR_BYTES_BIASED, /* the weight's have 128 added, and word row -1 of x undoes that */
  FB_TWO_SHORTS
} fb_int8_words;

/* Exact integer products: sums[j][i] = w[j][:depth] . x[:depth][i], in words, for i < rows and
 * j < count, a multiple of `outputs`. `depth` is a multiple of 16. All are aligned to a line. */
typedef struct fb_int8_tiles {
  int rows, outputs;
  fb_int8_words words;
  double products_per_nanosecond;
  void (*multiply)(const int32_t* w, int64_t w_stride, int64_t count, const int32_t* x,
                   int64_t depth, int32_t* sums);
} fb_int8_tiles;

extern const fb_int8_tiles fb_int8_tiles_scalar, fb_int8_tiles_neon, fb_int8_tiles_dotprod,
    fb_int8_tiles_avx2, fb_int8_tiles_avxvnni, fb_int8_tiles_vnni, fb_int8_tiles_amx;

FB_INLINE const fb_int8_tiles* fb_int8_tiles_of(int32_t target) {
  const fb_int8_tiles* best = FB_NEON_OR(target, &fb_int8_tiles_neon, &fb_int8_tiles_scalar);
  best = FB_DOTPROD_OR(target, &fb_int8_tiles_dotprod, best);
  best = FB_AVX2_OR(target, &fb_int8_tiles_avx2, best);
  best = FB_AVXVNNI_OR(target, &fb_int8_tiles_avxvnni, best);
  best = FB_VNNI_OR(target, &fb_int8_tiles_vnni, best);
  return FB_AMX_OR(target, &fb_int8_tiles_amx, best);
}

/* Fills the scales and the marks, and the codes unless they are null. Only the outliers themselves
 * become zero. */
fb_status fb_int8_encode_rows(int32_t target, const fb_int8_encoding* job);

/* A section of the kernel table: LLM.int8's weights times x as it is. */
extern const fb_kernel fb_int8_few_kernels[];

#endif
