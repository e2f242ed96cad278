/* Trellis codes on the CPU: a decoder of their bare levels, products with those, and the tasks of
 * common/hadamard.h. */
#ifndef FEWBITS_CPU_TRELLIS_H
#define FEWBITS_CPU_TRELLIS_H

#include "common/hadamard.h"
#include "cpu/products.h"

enum {
  FB_ROTATION_ROOM = FB_LARGEST_ROTATION * FB_LARGEST_ROTATION,
  FB_TRELLIS_ROWS = 4,                /* the most rows of x that share a decode */
  FB_TRELLIS_BAND = 8,                /* rows of tiles that pass over a cut of x, in linear */
  FB_TRELLIS_CUT = 64,                /* tiles in a cut, times the rows of x */
  FB_TRELLIS_STRIP = 16,              /* tiles across an item of matmul */
  FB_MOST_SPREAD = FB_TILE_LEVELS / 2 /* floats that a tile's 16 rows or columns are spread over */
};

/* One, two or four rows of x, of which those past the problem's are zero. */
typedef struct fb_trellis_product {
  const fb_problem* problem;
  int m;
  float* x;                       /* [tile][m][spread] */
  float offsets[FB_TRELLIS_ROWS]; /* of all a row's outputs */
} fb_trellis_product;

typedef struct fb_trellis_products {
  void (*spread)(fb_trellis_product* job);
  /* An item is a row of tiles in linear, and a strip in matmul. Their scratch has FB_MOST_SPREAD
   * floats for each row of x and tile of a strip. */
  fb_task* multiply;
} fb_trellis_products;

typedef struct fb_trellis_kernels {
  /* `count` levels of one row, as float32. It and `col` are multiples of FB_TILE. */
  void (*levels)(const fb_weight* levels, int64_t row, int64_t col, int64_t count, float* out);
  /* Of an fb_hadamard_job and an fb_rotated_rows. Their scratch is twice the room, in floats. */
  fb_task *rotate, *decode_strips;
} fb_trellis_kernels;

extern const fb_trellis_kernels fb_trellis_scalar, fb_trellis_neon, fb_trellis_avx2,
    fb_trellis_avx512;
extern const fb_trellis_products fb_trellis_products_scalar, fb_trellis_products_neon,
    fb_trellis_products_avx2, fb_trellis_products_avx512, fb_trellis_products_vbmi;

fb_decoder fb_decode_range_trellis;

#endif
