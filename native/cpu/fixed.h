/* Tile kernels that multiply 4-bit weights by x in 16-bit fixed point.
 *
 * A step is one register of codes, and each 128 bits of it are one unit. x is rounded per unit and
 * stored, for each step and then each row of a tile, as four registers of integers in the order in
 * which the kernel decodes weights, and one register of float32 scales. */
#ifndef FEWBITS_CPU_FIXED_H
#define FEWBITS_CPU_FIXED_H

#include "cpu/codec4.h"

enum {
  FB_FIXED_ROWS = 8,      /* the most rows of x in a tile */
  FB_FIXED_FEWEST = 2,    /* rows of x with which memory is the limit */
  FB_FIXED_STREAMS = 4,   /* the most parts of the weight that are read side by side */
  FB_BLEND_ROWS = 8,      /* the most rows of the weight that `blend` takes */
  FB_FIXED_REGISTERS = 5, /* per step and row of x */
  FB_FIXED_ONE = 16383    /* eight products of this size, a lane's share of a unit, fit in int32 */
};

/* Consecutive rows of a weight. */
typedef struct fb_fixed_rows {
  const fb_code_book* book;
  const uint8_t* codes;
  const fb_stored_float* scales; /* one for 1 << scale_shift units; the shift is 0 or 1 */
  int scale_shift;
  int64_t count, units; /* `units` is a row's length */
} fb_fixed_rows;

/* Those rows, over some of their length, against one tile of x. */
typedef struct fb_fixed_tile {
  fb_fixed_rows w;
  int64_t units;
  int streams; /* there are this many such sets of rows, this far apart: */
  int64_t code_spacing, scale_spacing;
  const char* x;
  int m;
  uintptr_t ahead; /* as many bytes as are read are prefetched from here on */
  float* partial;  /* [streams][m][w.count] registers, added to unless `fresh` */
  bool fresh;
} fb_fixed_tile;

typedef struct fb_fixed_kernels {
  int lanes;
  int fewest_streams, streams;                /* up to FB_FIXED_FEWEST rows of x, and beyond */
  double decode_nanoseconds, row_nanoseconds; /* of a unit: once, and for each row of x */
  /* Rounds one row of a tile of `m`. False if it holds values that fixed point cannot serve. */
  bool (*pack)(const fb_code_book* book, const void* x, int64_t units, int m, char* packed,
               fb_dtype dtype);
  /* The scales of `count` blocks of a nested weight. */
  void (*unnest)(const fb_weight* weight, int64_t block, int64_t count, float* scales);
  void (*multiply)(const fb_fixed_tile* tile);
  /* sums[i] is the sum of register i. It writes up to a multiple of `lanes`. */
  void (*reduce)(const float* partial, int64_t count, float* sums);

  /* For matmul, or null. `blend` adds factors[j] * row j to `sums`, which are whole steps in an
   * order and a scale of its own. `sort` turns `units` units of them into plain sums. */
  void (*blend)(const fb_fixed_rows* w, const float* factors, float* sums);
  void (*sort)(const fb_code_book* book, const float* sums, int64_t units, float* sorted);
} fb_fixed_kernels;

extern const fb_fixed_kernels fb_fixed_avx2, fb_fixed_avx512, fb_fixed_vnni, fb_fixed_neon,
    fb_fixed_dotprod, fb_fixed_i8mm;

/* Null if the target has none. */
const fb_fixed_kernels* fb_fixed_of(int32_t target);

/* `count` whole rows, or `units` units of one, from element `first` on. Scales that cannot be used
 * as stored are written to `buffer`, which has room for one per unit. */
fb_fixed_rows fb_fixed_rows_at(const fb_fixed_kernels* kernels, const fb_weight* weight,
                               int64_t first, int64_t count, int64_t units, float* buffer);

#endif
