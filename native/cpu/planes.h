/* Tile kernels that multiply codes of up to 7 bits by x in 16-bit fixed point, a byte at a time.
 *
 * A step is 16 columns for each lane. The planes expand in registers to four of unsigned bytes:
 * byte i of a lane of register j is its column 4i + j. So a lane has one scale, and no codes move
 * between lanes. x is rounded for each lane, and stored for each step and then each row as four
 * registers of signed high bytes in that order, four of low ones, and three of float32: its scales,
 * what the lowest level adds, and the sums that meet the weight's offsets. */
#ifndef FEWBITS_CPU_PLANES_H
#define FEWBITS_CPU_PLANES_H

#include "cpu/narrow.h"

enum {
  FB_PLANES_STREAMS = 4,                  /* the most parts of the weight in a tile */
  FB_PLANES_TABLE_BYTES = 1024 * 16 + 64, /* the most for a grid */
  FB_PLANES_ROWS = 16                     /* the most rows of x */
};

/* Outside this range the scale of some elements of x would underflow, or their sum overflow. */
#define FB_SMALLEST_LANE 0x1p-96f
#define FB_LARGEST_LANE 0x1p106f

FB_INLINE bool fb_lane_fits(float largest) {
  return largest == 0 || (largest >= FB_SMALLEST_LANE && largest <= FB_LARGEST_LANE);
}

/* A level is lowest + step * byte. */
typedef struct fb_planes_format {
  int bits;       /* with 4, a nibble's byte is in `bytes`, unless it is nested */
  bool is_nested; /* as fb_planes_nesting says, so that the kernel reads the stored scales */
  float lowest, step;
  uint8_t bytes[16];
  fb_number grid;    /* its type, or FB_ABSENT */
  const char* table; /* from `tabulate` */
} fb_planes_format;

/* The scales of GGUF's k-quant of each width. A float16 multiplies those of 256 columns, and
 * unsigned ones come with mins. */
typedef struct fb_nesting {
  fb_number type;
  int blocksize, byte_shift; /* the second: of the columns that a byte of them serves */
} fb_nesting;

FB_SPECIALISED fb_nesting fb_planes_nesting(int bits) {
  if (bits == 2) return (fb_nesting){FB_U4, 16, FB_SHIFT_32};
  return bits % 3 ? (fb_nesting){FB_U8, 32, FB_SHIFT_32} : (fb_nesting){FB_I8, 16, FB_SHIFT_16};
}

/* Floats from the loader of scales.h, or if nested the stored numbers and their factors. A grid
 * that is read as it is stored has only the factors. */
typedef struct fb_planes_numbers {
  const void* values;
  const float* factors;
} fb_planes_numbers;

/* Consecutive rows of the weight. Their codes and scales are read in whole steps. */
typedef struct fb_planes_rows {
  const uint8_t* planes[3]; /* of 1, 2 and 4 bits. The first may be a grid's blocks */
  fb_planes_numbers scales, offsets;
} fb_planes_rows;

typedef struct fb_planes_tile {
  const fb_planes_format* format;
  fb_planes_rows w[FB_PLANES_STREAMS];
  int64_t rows, cols;
  int shift; /* of a scale's grain */
  bool has_offsets;
  const char* x;
  int m;
  float* sums; /* row i of x and stream s start at sums[(i * streams + s) * sum_stride] */
  int64_t sum_stride;
} fb_planes_tile;

typedef struct fb_planes_kernels {
  int step, step_bytes; /* its columns, and its size in one packed row of x */
  int streams;
  double decode_nanoseconds, row_nanoseconds; /* of 256 weights: once, and for each row of x */
  /* Rounds one row of a tile of `m`. False if it holds values that fixed point cannot serve. */
  bool (*pack)(const fb_planes_format* format, const void* x, int64_t cols, int m, char* packed,
               fb_dtype dtype);
  void (*multiply)(const fb_planes_tile* tile);
  /* Null unless it reads a grid's blocks as they are stored. */
  void (*tabulate)(const fb_planes_format* format, char* table);
} fb_planes_kernels;

extern const fb_planes_kernels fb_planes_avx2, fb_planes_avxvnni, fb_planes_avx512, fb_planes_vnni,
    fb_planes_neon, fb_planes_dotprod, fb_planes_grids_avx2, fb_planes_k_quants_avx2,
    fb_planes_two_bits_avx2;

#endif
