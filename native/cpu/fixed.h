/* Tile kernels that multiply nibbles or integer bytes by x in 16-bit fixed point.
 *
 * A step is four registers of 16-bit levels, and each 128 bits of them are one unit. x is rounded
 * per unit and stored, for each step and then each row of a tile, as four registers of integers in
 * the order in which the kernel decodes weights, and one register of float32 scales. Kernels that
 * take four steps at once transpose those registers (avx512/fixed_quads.h).
 *
 * Zero points and mins stay out of that loop. They become an offset for each scale, which meets the
 * sum of those elements of x as they were rounded: so the two terms cancel where they should. */
#ifndef FEWBITS_CPU_FIXED_H
#define FEWBITS_CPU_FIXED_H

#include "cpu/codec4.h"
#include "cpu/narrow.h"

enum {
  FB_FIXED_ROWS = 8,       /* the most rows of x in a tile */
  FB_FIXED_FEWEST = 2,     /* rows of x with which memory is the limit */
  FB_FIXED_STREAMS = 4,    /* the most parts of the weight that are read side by side */
  FB_FIXED_BAND = 32,      /* rows of the weight, in all streams, between two reductions */
  FB_ACCUMULATED_ROWS = 8, /* the most rows of the weight that `accumulate` takes */
  FB_FIXED_REGISTERS = 5,  /* per step and row of x */
  FB_QUAD = 4,             /* steps, which some kernels take at once */
  FB_FIXED_ONE = 16383     /* eight products of this size, a lane's share of a unit, fit in int32 */
};

/* What kernels are compiled for: the codes, and how many of them share a scale. With 16, the first
 * two lanes of a unit hold its first half, and the other two its second. Counting nibbles
 * are their own levels, which saves a set with slow look-ups half of its decoding. The levels of
 * small ones fit in a byte, and need one look-up. */
#define FB_GEOMETRIES(X) \
  X(FB_NIBBLES_64)       \
  X(FB_NIBBLES_32)       \
  X(FB_NIBBLES_16)       \
  X(FB_SIGNED_32) X(FB_SIGNED_16) X(FB_UNSIGNED_32) X(FB_COUNTING_32) X(FB_SMALL_32)

#define FB_ENUMERATE(name) name,
typedef enum fb_geometry { FB_GEOMETRIES(FB_ENUMERATE) FB_NO_GEOMETRY } fb_geometry;

FB_SPECIALISED bool fb_has_bytes(fb_geometry g) { return g >= FB_SIGNED_32 && g <= FB_UNSIGNED_32; }
FB_SPECIALISED bool fb_has_halves(fb_geometry g) { return g == FB_NIBBLES_16 || g == FB_SIGNED_16; }
FB_SPECIALISED int fb_scale_shift(fb_geometry g) {
  return g == FB_NIBBLES_64 ? FB_SHIFT_64 : fb_has_halves(g) ? FB_SHIFT_16 : FB_SHIFT_32;
}

/* The bytes of codes in so many units, and the scales. */
FB_SPECIALISED int64_t fb_code_bytes(fb_geometry g, int64_t units) {
  return units * FB_UNIT_BYTES << fb_has_bytes(g);
}
FB_SPECIALISED int64_t fb_scale_count(fb_geometry g, int64_t units) {
  return units * FB_UNIT >> fb_scale_shift(g);
}

/* A weight as one set of kernels reads it. */
typedef struct fb_fixed_format {
  const fb_weight* weight;
  int32_t target;
  fb_geometry geometry;
  bool scales_are_ready, has_offsets;
  float level_step, largest_level; /* a level is an integer up to the second, times the first */
  int16_t levels[FB_LEVELS_4BIT];  /* of nibbles */
  uint8_t level_bytes[2][FB_LEVELS_4BIT]; /* the same, for byte shuffles */
  /* Where NF4 would give element i of a unit, this weight gives order[i] ^ swaps_pairs. */
  bool swaps_pairs, is_reordered;
  uint8_t order[FB_UNIT];
} fb_fixed_format;

/* Consecutive rows of a weight. */
typedef struct fb_fixed_rows {
  const fb_fixed_format* format;
  const uint8_t* codes;
  const fb_stored_float* scales;
  const float* offsets; /* as many as scales, if the format has them */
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
  /* If given, the offsets of whole rows are added too. Each row of sums ends in zeros. */
  const float* x_sums;
  int64_t sum_stride;
  uintptr_t ahead; /* as many bytes as are read are prefetched from here on */
  float* partial;  /* [streams][m][FB_FIXED_BAND / streams] registers, added to unless `fresh` */
  bool fresh;
} fb_fixed_tile;

typedef struct fb_fixed_kernels {
  int lanes;
  int fewest_streams, streams; /* up to FB_FIXED_FEWEST rows of x, and beyond */
  double (*nanoseconds)(fb_geometry g, int64_t units, int64_t m); /* for one row of the weight */
  void (*fill_order)(fb_fixed_format* format);
  /* Rounds one row of a tile of `m`. With offsets, `sums` gets what each will meet. False if the
   * row holds values that fixed point cannot serve. */
  bool (*pack)(const fb_fixed_format* format, const void* x, int64_t units, int m, char* packed,
               float* sums, fb_dtype dtype);
  void (*multiply[FB_NO_GEOMETRY])(const fb_fixed_tile* tile); /* null for one that the set lacks */
  /* sums[i] is the sum of register i. It writes up to a multiple of `lanes`. */
  void (*reduce)(const float* partial, int64_t count, float* sums);

  /* For matmul, or null. `accumulate` adds factors[j] * row j, less its offsets, to `sums`: whole
   * steps in an order and a scale of its own. Any offsets go to `offset_sums`, in whole registers.
   * `unshuffle` turns `units` units of `sums` into plain ones. */
  void (*accumulate)(const fb_fixed_rows* w, const float* factors, float* sums, float* offset_sums);
  void (*unshuffle)(const fb_fixed_format* format, const float* sums, int64_t units, float* plain);
} fb_fixed_kernels;

extern const fb_fixed_kernels fb_fixed_avx2, fb_fixed_avx512, fb_fixed_vnni, fb_fixed_neon,
    fb_fixed_dotprod, fb_fixed_i8mm;

/* The least power of two, up to 8, that makes all of the 16 levels whole numbers of a size up to
 * `most`. Else 0. */
float fb_whole_one(const fb_weight* weight, float most);

/* Whether nibbles are their own levels. */
bool fb_counts(const fb_weight* weight);

/* Of the codes once widened, if they are narrow. FB_NO_GEOMETRY unless the rows are whole units,
 * and the levels fit in fixed point. */
fb_geometry fb_geometry_of(const fb_weight* weight);

/* The target's fastest kernels for this weight and product, or null. */
const fb_fixed_kernels* fb_fixed_of(int32_t target, const fb_weight* weight, fb_product product);

void fb_describe_fixed(int32_t target, const fb_fixed_kernels* kernels, const fb_weight* weight,
                       fb_fixed_format* format);

/* `count` whole rows, or `units` units of one, from element `first` on. Unless their scales are
 * ready, those and the offsets have been loaded into the buffers. Narrow codes are widened into
 * `room`. */
FB_SPECIALISED fb_fixed_rows fb_fixed_rows_with(const fb_fixed_format* f, int64_t first,
                                                int64_t count, int64_t units, const float* scales,
                                                const float* offsets, uint8_t* room) {
  const uintptr_t* parts = f->weight->parts;
  fb_fixed_rows rows = {f, room, scales, offsets, count, units};
  if (fb_is_narrow(f->weight))
    FB_BEST(f->target, fb_widen_codes)(f->weight, first, count * units * FB_UNIT, room);
  else
    rows.codes = (const uint8_t*)parts[FB_CODES] + (first >> !fb_has_bytes(f->geometry));
  if (f->scales_are_ready)
    rows.scales = (const fb_stored_float*)parts[FB_SCALES] + (first >> fb_scale_shift(f->geometry));
  return rows;
}

/* The same, after it has loaded them. The buffers have room for that, and FB_SCALE_SLACK. */
FB_SPECIALISED fb_fixed_rows fb_fixed_rows_at(const fb_fixed_format* f, int64_t first,
                                              int64_t count, int64_t units, float* scales,
                                              float* offsets, uint8_t* room) {
  const int shift = fb_scale_shift(f->geometry);
  if (!f->scales_are_ready)
    fb_load_scales(f->target, f->weight,
                   &(fb_scale_request){first >> shift, count * units * FB_UNIT >> shift, shift,
                                       true, scales, offsets});
  return fb_fixed_rows_with(f, first, count, units, scales, offsets, room);
}

#endif
