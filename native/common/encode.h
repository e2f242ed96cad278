/* The encoder of blocks along rows: integers of 4 or 8 bits, MXFP4, NVFP4 and FP8.
 *
 * It is a few steps, each a number of independent tasks that a backend spreads over its threads.
 * Every operation rounds once and in a fixed order, so all backends write the same bytes. */
#ifndef FEWBITS_COMMON_ENCODE_H
#define FEWBITS_COMMON_ENCODE_H

#include "common/backend.h"
#include "common/decode.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fb_encoding_step {
  FB_CLEAR_FLAG,
  FB_MEASURE_ROWS,   /* NVFP4: a row's nested scale becomes its largest magnitude */
  FB_SCALE_MATRICES, /* NVFP4: and then the factor of its whole matrix */
  FB_ENCODE_BLOCKS
} fb_encoding_step;

typedef struct fb_block_encoding {
  fb_weight weight;
  fb_encoder encoder;
  const void* values;
  fb_dtype dtype;
  int trials;              /* of a block's scale: 1, or FB_BLOCK_TRIALS to search */
  const float* importance; /* may be null */
  int32_t* not_finite;     /* may be null */
  fb_encoding_step step;
  int64_t tasks; /* at least 1 */
} fb_block_encoding;

/* Calls fb_encode_task for each of the job's tasks. */
fb_status fb_backend_encode(const fb_context* context, const fb_block_encoding* job);

enum {
  FB_BLOCK_TRIALS = 9,
  FB_ENCODED_PIECE = 16 /* elements in a loop that compilers vectorise */
};

/* GCC vectorises a reduction only if it has not unrolled it first. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define FB_KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define FB_KEEP_LOOP
#endif

/* A set of levels. Neighbours are `finest` apart, or `relative` times their power of two. */
typedef struct fb_grid {
  float low, high, finest, relative;
  int mantissa_bits;
} fb_grid;

FB_INLINE fb_grid fb_float_grid(float largest, float finest, int mantissa_bits) {
  const fb_grid grid = {-largest, largest, finest, 1.0f / (float)(1 << mantissa_bits),
                        mantissa_bits};
  return grid;
}

FB_INLINE fb_grid fb_e4m3_grid(void) { return fb_float_grid(448, 0x1p-9f, 3); }

FB_INLINE float fb_smaller(float a, float b) { return a < b ? a : b; }
FB_INLINE float fb_larger(float a, float b) { return a > b ? a : b; }
FB_INLINE float fb_abs(float a) { return fb_bits_float(fb_float_bits(a) & FB_MAGNITUDE_MASK); }

typedef struct fb_rounded {
  float level;
  int32_t code; /* an integer's value, or the bits of a float that is not negative */
} fb_rounded;

/* Ties go to even. The sum with `large`, whose last place is the grid's step, does the rounding. */
FB_INLINE fb_rounded fb_round_to(fb_grid grid, float u) {
  u = fb_smaller(fb_larger(u, grid.low), grid.high);
  const float power = fb_bits_float(fb_float_bits(u) & FB_INFINITY_BITS);
  const float step = fb_larger(FB_MUL(power, grid.relative), grid.finest);
  const float large = FB_MUL(step, 0x1.8p23f), sum = FB_ADD(u, large);
  const uint32_t exponent = (fb_float_bits(step) - fb_float_bits(grid.finest)) >> 23;
  const fb_rounded rounded = {
      FB_ADD(sum, -large),
      (int32_t)(fb_float_bits(sum) - fb_float_bits(large) + (exponent << grid.mantissa_bits))};
  return rounded;
}

/* Elements from `first` on. Those from `end` on are zero, which every block holds exactly. */
FB_INLINE void fb_load_piece(const fb_block_encoding* job, int64_t first, int64_t end,
                             float* piece) {
  const float* wide = (const float*)job->values + first;
  const uint16_t* narrow = (const uint16_t*)job->values + first;
  if (first + FB_ENCODED_PIECE <= end && job->dtype == FB_FLOAT32) {
    for (int i = 0; i < FB_ENCODED_PIECE; i++) piece[i] = wide[i];
  } else if (first + FB_ENCODED_PIECE <= end && job->dtype == FB_BFLOAT16) {
    for (int i = 0; i < FB_ENCODED_PIECE; i++) piece[i] = fb_from_bfloat16(narrow[i]);
  } else {
    for (int i = 0; i < FB_ENCODED_PIECE; i++)
      piece[i] = first + i >= end           ? 0
                 : job->dtype == FB_FLOAT32 ? wide[i]
                 : job->dtype == FB_FLOAT16 ? fb_from_float16(narrow[i])
                                            : fb_from_bfloat16(narrow[i]);
  }
}

/* How far the finite values reach on each side of zero. */
typedef struct fb_extent {
  float below, above, largest;
  bool spoiled; /* by NaN or infinity */
} fb_extent;

FB_INLINE fb_extent fb_extent_of(const fb_block_encoding* job, int64_t first, int64_t end) {
  int32_t below = 0, above = 0, spoiled = 0;
  for (; first < end; first += FB_ENCODED_PIECE) {
    float piece[FB_ENCODED_PIECE];
    fb_load_piece(job, first, end, piece);
    FB_KEEP_LOOP
    for (int i = 0; i < FB_ENCODED_PIECE; i++) {
      const int32_t bits = (int32_t)fb_float_bits(piece[i]), size = bits & FB_MAGNITUDE_MASK;
      const int32_t finite = -(size < FB_INFINITY_BITS), negative = -(bits < 0);
      const int32_t down = size & finite & negative, up = size & finite & ~negative;
      spoiled |= ~finite;
      below = down > below ? down : below;
      above = up > above ? up : above;
    }
  }
  const float limit = fb_largest_scale(job->dtype);
  fb_extent extent = {fb_smaller(fb_bits_float((uint32_t)below), limit),
                      fb_smaller(fb_bits_float((uint32_t)above), limit), 0, spoiled != 0};
  extent.largest = fb_larger(extent.below, extent.above);
  return extent;
}

/* One way to encode a block. The grid is of the levels less the zero point. */
typedef struct fb_block_fit {
  uint32_t stored; /* the scale's bits */
  float scale;
  int32_t zero_point;
  fb_grid grid;
} fb_block_fit;

FB_INLINE float fb_from_16_bits(fb_number type, uint32_t bits) {
  return type == FB_F16 ? fb_from_float16((uint16_t)bits) : fb_from_bfloat16((uint16_t)bits);
}

/* How far below zero the levels of FB_INT4 reach. */
FB_INLINE float fb_lowest_integer(const fb_block_encoding* job) {
  return -job->weight.format.levels[0];
}

/* The extreme of a 4-bit block becomes -8, so its scale may be negative. With a zero point, the two
 * extremes are 15 levels apart. Trials stretch the levels, or narrow them and clip: fewer
 * levels gain from clipping more. */
FB_INLINE fb_block_fit fb_fit_integers(const fb_block_encoding* job, fb_extent extent, int trial) {
  const fb_format* f = &job->weight.format;
  const float bottom = job->encoder == FB_INT4 ? fb_lowest_integer(job) : 127;
  const float top = job->encoder == FB_INT4 ? bottom - 1 : 127;
  const float stride = bottom == 2 ? 0.08f : bottom == 4 ? 0.055f : 0.04f;
  const float half = FB_ADD(FB_MUL(extent.below, 0.5f), FB_MUL(extent.above, 0.5f));
  const float plain =
      f->zero_points ? FB_DIV(half, FB_MUL(top + bottom, 0.5f)) : FB_DIV(extent.largest, bottom);
  const float stretch = FB_MUL((float)(trial <= 1 ? trial : 1 - trial), stride);
  const float wanted = FB_MUL(plain, FB_ADD(1.0f, stretch));
  fb_block_fit fit = {0, 0, 0, {-bottom, top, 1, 0, 0}};
  /* Rounded up, so that it neither clips nor vanishes. */
  fit.stored = f->scales == FB_F16
                   ? (uint32_t)fb_round_to(fb_float_grid(65504, 0x1p-24f, 10), wanted).code
                   : fb_float_bits(wanted) >> 16;
  fit.stored += fb_from_16_bits(f->scales, fit.stored) < wanted;
  fit.scale = fb_from_16_bits(f->scales, fit.stored);
  if (fit.scale == 0) return fit;
  if (f->zero_points)
    fit.zero_point = fb_round_to(fit.grid, FB_ADD(FB_DIV(extent.below, plain), -bottom)).code;
  /* No level may decode to infinity. */
  const float reach = (float)(int)fb_smaller(FB_DIV(fb_largest_scale(job->dtype), fit.scale), 255);
  fit.grid.low = fb_larger(-bottom - (float)fit.zero_point, -reach);
  fit.grid.high = fb_smaller(top - (float)fit.zero_point, reach);
  if (!f->zero_points && bottom > top && extent.above > extent.below) {
    fit.stored |= 0x8000;
    fit.scale = -fit.scale;
  }
  return fit;
}

FB_INLINE fb_block_fit fb_fit_block(const fb_block_encoding* job, fb_extent extent, int64_t row,
                                    int trial) {
  if (job->encoder == FB_INT4 || job->encoder == FB_BLOCK_INT8)
    return fb_fit_integers(job, extent, trial);
  fb_block_fit fit = {0, 0, 0, fb_float_grid(6, 0.5f, 1)};
  if (job->encoder == FB_FP8) {
    fit.grid = fb_e4m3_grid();
    fit.scale = FB_DIV(extent.largest, fit.grid.high);
    fit.stored = fb_float_bits(fit.scale);
  } else if (job->encoder == FB_MXFP4) {
    /* The OCP specification's scale, which may clip. Trials double and halve it. */
    const int64_t most = (fb_float_bits(fb_largest_scale(job->dtype)) >> 23) - 2;
    const int64_t exponent = (int64_t)(fb_float_bits(extent.largest) >> 23) - 2;
    fit.stored = (uint32_t)fb_max(0, fb_min(most, exponent + (trial == 2 ? -1 : trial)));
    fit.scale = fb_byte_value(FB_E8M0, fit.stored, 0);
  } else {
    /* Trials take the two stored scales below, and the six above: the extreme is then about 4. */
    const float outer = ((const float*)job->weight.parts[FB_NESTED_SCALES])[row];
    const int code = fb_round_to(fb_e4m3_grid(), FB_DIV(extent.largest, FB_MUL(outer, 6.0f))).code;
    fit.stored = (uint32_t)fb_max(1, fb_min(126, code + (trial <= 2 ? -trial : trial - 2)));
    fit.scale = FB_MUL(fb_byte_value(FB_E4M3, fit.stored, 0), outer);
  }
  return fit;
}

/* The weighted squared error, relative to the block's extreme so that no square overflows. */
FB_INLINE float fb_fit_error(const fb_block_encoding* job, fb_block_fit fit, float largest,
                             int64_t first, int64_t end, int64_t col) {
  const float inverse = fb_inverse_scale(largest);
  float sums[FB_ENCODED_PIECE] = {0}, total = 0;
  for (; first < end; first += FB_ENCODED_PIECE, col += FB_ENCODED_PIECE) {
    float piece[FB_ENCODED_PIECE];
    fb_load_piece(job, first, end, piece);
    for (int i = 0; i < FB_ENCODED_PIECE; i++) {
      const float level = fb_round_to(fit.grid, FB_DIV(piece[i], fit.scale)).level;
      const float error = FB_MUL(FB_ADD(FB_MUL(level, fit.scale), -piece[i]), inverse);
      piece[i] = FB_MUL(error, error);
    }
    for (int i = 0; job->importance && i < FB_ENCODED_PIECE; i++)
      if (first + i < end) piece[i] = FB_MUL(piece[i], job->importance[col + i]);
    for (int i = 0; i < FB_ENCODED_PIECE; i++) sums[i] = FB_ADD(sums[i], piece[i]);
  }
  for (int i = 0; i < FB_ENCODED_PIECE; i++) total = FB_ADD(total, sums[i]);
  return total;
}

FB_INLINE void fb_store_codes(const fb_block_encoding* job, fb_block_fit fit, int64_t first,
                              int64_t end) {
  const bool nibbles = fb_is_4bit(&job->weight);
  const uint32_t sign = fit.grid.relative == 0 ? 0 : nibbles ? 8 : 128; /* a float's bit */
  const uint32_t kept = sign ? (uint32_t)FB_MAGNITUDE_MASK : ~0u;
  const uint32_t zero =
      (uint32_t)(fit.zero_point + (job->encoder == FB_INT4 ? (int)fb_lowest_integer(job) : 0));
  const float scale = fit.scale == 0 ? 1 : fit.scale;
  uint8_t* out = (uint8_t*)job->weight.parts[FB_CODES];
  for (; first < end; first += FB_ENCODED_PIECE) {
    float piece[FB_ENCODED_PIECE];
    uint8_t codes[FB_ENCODED_PIECE];
    fb_load_piece(job, first, end, piece);
    for (int i = 0; i < FB_ENCODED_PIECE; i++) {
      const uint32_t bits = fb_float_bits(piece[i]);
      const int32_t code = fb_round_to(fit.grid, FB_DIV(fb_bits_float(bits & kept), scale)).code;
      codes[i] = (uint8_t)((uint32_t)code + zero + (sign & (0 - (bits >> 31))));
    }
    const int count = (int)fb_min(FB_ENCODED_PIECE, end - first);
    if (nibbles) {
      for (int i = 0; i < FB_ENCODED_PIECE / 2; i++)
        if (2 * i < count) out[first / 2 + i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
    } else {
      for (int i = 0; i < FB_ENCODED_PIECE; i++)
        if (i < count) out[first + i] = codes[i];
    }
  }
}

FB_INLINE void fb_encode_block(const fb_block_encoding* job, int64_t block) {
  const fb_weight* w = &job->weight;
  const int64_t row = block / fb_row_blocks(w), col = block % fb_row_blocks(w) * w->blocksize;
  const int64_t first = row * w->cols + col, end = first + fb_min(w->blocksize, w->cols - col);
  const fb_extent extent = fb_extent_of(job, first, end);
  fb_block_fit best = fb_fit_block(job, extent, row, 0);
  const int trials = job->encoder == FB_MXFP4 ? (int)fb_min(job->trials, 3) : job->trials;
  float least = 0;
  for (int trial = 0; trials > 1 && best.scale != 0 && trial < trials; trial++) {
    const fb_block_fit fit = fb_fit_block(job, extent, row, trial);
    const float error = fb_fit_error(job, fit, extent.largest, first, end, col);
    if (trial && !(error < FB_MUL(least, 0.9999f)))
      continue; /* rounding must not pass for a gain */
    best = fit;
    least = error;
  }
  fb_store_codes(job, best, first, end);

  const int bytes = fb_number_bytes(w->format.scales);
  const uint32_t stored = extent.spoiled ? ~0u : best.stored; /* NaN in every type */
  for (int i = 0; i < bytes; i++)
    ((uint8_t*)w->parts[FB_SCALES])[block * bytes + i] = (uint8_t)(stored >> 8 * i);
  if (w->format.zero_points) ((int8_t*)w->parts[FB_ZERO_POINTS])[block] = (int8_t)best.zero_point;
  if (extent.spoiled && job->not_finite) *job->not_finite = 1;
}

FB_INLINE void fb_encode_task(const fb_block_encoding* job, int64_t task) {
  const fb_weight* w = &job->weight;
  float* outer = (float*)w->parts[FB_NESTED_SCALES];
  if (job->step == FB_ENCODE_BLOCKS) {
    fb_encode_block(job, task);
  } else if (job->step == FB_MEASURE_ROWS) {
    outer[task] = fb_extent_of(job, task * w->cols, (task + 1) * w->cols).largest;
  } else if (job->step == FB_SCALE_MATRICES) {
    outer += task * w->matrix_rows;
    float largest = 0;
    for (int64_t row = 0; row < w->matrix_rows; row++) largest = fb_larger(largest, outer[row]);
    const float factor = fb_larger(FB_DIV(largest, 6 * 448.0f), 0x1p-140f);
    for (int64_t row = 0; row < w->matrix_rows; row++) outer[row] = factor;
  } else {
    *job->not_finite = 0;
  }
}

#ifdef __cplusplus
}
#endif

#endif
