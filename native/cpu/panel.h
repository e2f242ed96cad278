/* Tile kernels for products on decoded panels.
 *
 * Depth is counted in 32-bit words, each a float32 or a pair of bfloat16. A panel has one row of
 * words per output. x is transposed, in tiles of [word][tile_rows]. So the weight needs no
 * rearranging for linear, and a tile of sums, [tile_outputs][tile_rows], is y transposed. */
#ifndef FEWBITS_CPU_PANEL_H
#define FEWBITS_CPU_PANEL_H

#include "cpu/elements.h"

enum {
  FB_PANEL_DEPTH = 256,
  FB_PANEL_STRIDE = FB_PANEL_DEPTH + 16 /* so that rows do not share cache sets */
};

typedef struct fb_panel_kernels {
  fb_dtype element;
  int step; /* words; the depth is padded with zeros to a multiple */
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
} fb_panel_kernels;

extern const fb_panel_kernels fb_panel_scalar, fb_panel_neon, fb_panel_avx2, fb_panel_avx512,
    fb_panel_amx, fb_panel_amx_split;

#endif
