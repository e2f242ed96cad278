/* How x is rounded to 8 bits for a product: what every backend's prologue does.
 * docs/activations.md has the reasons. */
#ifndef FEWBITS_COMMON_ACTIVATIONS_H
#define FEWBITS_COMMON_ACTIVATIONS_H

#include "common/encode.h"
#include "common/int8.h"

enum {
  FB_FEW_ROTATED_ROWS = 63, /* too few to repay rotating the weight */
  FB_HADAMARD_BLOCK = 64,   /* summed elements that are rotated together */
  FB_ROTATED_SPAN = 1024    /* and that then share a scale */
};

typedef struct fb_rounding {
  int64_t few_rows;   /* up to so many, of x or of one expert, stay as they are */
  int64_t span;       /* adjacent elements of a row of x that share a scale */
  bool is_own;        /* the weight's codes are of the same type, so a plan's input_scale counts */
  bool rotated;       /* the weight is then rotated and rounded as x is */
  bool powers_of_two; /* the scales are */
} fb_rounding;

/* A weight whose codes are of the same type was made for such a product, and its blocks are x's. */
FB_INLINE fb_rounding fb_rounding_of(const fb_weight* w, fb_product product, fb_activations type) {
  const fb_format* f = &w->format;
  const bool is_linear = product == FB_LINEAR;
  fb_rounding rounding = {FB_INT8_FEW_ROWS, is_linear ? w->cols : w->matrix_rows, false, false,
                          false};
  if (type == FB_INT8_ACTIVATIONS) {
    rounding.rotated = !is_linear || f->codes != FB_I8 || f->flat || f->zero_points || f->mins ||
                       w->blocksize < w->cols || w->cols > FB_INT8_LONGEST_SUM;
    rounding.is_own = !rounding.rotated;
    if (rounding.is_own) return rounding;
    rounding.few_rows = FB_FEW_ROTATED_ROWS;
    rounding.span = fb_min(rounding.span, FB_ROTATED_SPAN);
  } else if (is_linear && f->codes == FB_E4M3 && !f->flat) {
    rounding.span = fb_min(rounding.span, w->blocksize);
    rounding.is_own = true;
    rounding.powers_of_two = f->scales == FB_E8M0;
  }
  return rounding;
}

/* The level of a value under a scale. Any beyond the type's range is clipped. */
FB_INLINE float fb_activation_level(fb_activations type, float value, float scale) {
  const fb_grid integers = {-128, 127, 1, 0, 0};
  return fb_round_to(type == FB_INT8_ACTIVATIONS ? integers : fb_e4m3_grid(), FB_DIV(value, scale))
      .level;
}

#endif
