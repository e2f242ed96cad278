/* Tile kernels for products on decoded panels.
 *
 * Depth is counted in 32-bit words, each a float32 or a pair of 16-bit values. A panel has one row
 * of words per output. x is transposed, in tiles of [word][tile_rows]. So the weight needs no
 * rearranging for linear, and a tile of sums, [tile_outputs][tile_rows], is y transposed. */
#ifndef FEWBITS_CPU_PANEL_H
#define FEWBITS_CPU_PANEL_H

#include "cpu/fixed.h"
#include "cpu/products.h"

enum {
  FB_PANEL_DEPTH = 256,
  FB_PANEL_STRIDE = FB_PANEL_DEPTH + 16 /* so that rows do not share cache sets */
};

/* bfloat16 instructions flush subnormals. So that no product that matters is one, each run of
 * values must be all zero or reach this size. */
enum { FB_RUN = 32 };
#define FB_SMALLEST_RUN 0x1p-48f

typedef struct fb_panel_kernels {
  fb_dtype element;
  int group, group_words; /* the depth is padded to groups of so many elements, and words */
  int tile_outputs, tile_rows;
  int panel_outputs;       /* a multiple of 4 * tile_outputs, at most FB_PANEL_DEPTH */
  double word_nanoseconds; /* of a tile */
  /* sums += w . x, from zero if `fresh`. `ahead` is this call's share of the next tile of x. */
  void (*tile)(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
               uintptr_t ahead);

  /* The rest may be null. `prepare` puts a row of either operand into the kernel's form, in place,
   * and is false if that cannot serve its values. A thread's tiles run between the other two. */
  bool (*prepare)(float* row, int64_t depth);
  void (*enter)(void);
  void (*leave)(void);
  /* For linear, these may fill a row in place of `element`, the decoder and `prepare`. */
  bool (*load_x)(const fb_fixed_format* format, const void* x, int64_t count, float* row,
                 fb_dtype dtype);
  void (*load_w)(const fb_fixed_rows* w, float* row);
} fb_panel_kernels;

/* An fb_multiplier's `cost` and `run`, with these tiles. */
double fb_panel_cost(const fb_problem* problem, const fb_panel_kernels* kernels);
fb_status fb_run_panels(const fb_problem* problem, const fb_panel_kernels* kernels);

extern const fb_panel_kernels fb_panel_scalar, fb_panel_neon, fb_panel_avx2, fb_panel_avx512,
    fb_panel_bfdot, fb_panel_avx512bf16, fb_panel_amx, fb_panel_amx_split;

extern const fb_panel_kernels fb_fixed_panels_avx2[], fb_fixed_panels_avx512[],
    fb_fixed_panels_vnni[];

/* Where those lists have a weight's tile of one register of rows. Its tile of two comes next. */
FB_INLINE int fb_fixed_panel_index(const fb_weight* w) {
  return 4 * (fb_grain_shift(w) == FB_SHIFT_16) + 2 * fb_has_offsets(w);
}

FB_SPECIALISED void fb_prefetch_share(uintptr_t ahead, int tile_size, int panel_outputs) {
  const int bytes = FB_PANEL_DEPTH * tile_size / panel_outputs * (int)sizeof(float);
  for (int at = 0; at < bytes; at += FB_CACHE_LINE) fb_prefetch_far((const void*)ahead, at);
}

#endif
