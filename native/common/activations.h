/* How x is rounded to 8 bits for a product: what every backend's prologue does.
 * docs/activations.md has the reasons. */
#ifndef FEWBITS_COMMON_ACTIVATIONS_H
#define FEWBITS_COMMON_ACTIVATIONS_H

#include "common/encode.h"
#include "common/int8.h"

enum {
  FB_FEW_ROTATED_ROWS = 63, /* too few to repay rotating the weight */
  FB_SURE_ROWS = 512,       /* about where a GPU repays a rounded copy of the weight */
  FB_HADAMARD_BLOCK = 64,   /* summed elements that are rotated together */
  FB_ROTATED_SPAN = 1024    /* and that then share a scale on the CPU */
};

typedef struct fb_rounding {
  int64_t few_rows;   /* up to so many, of x or of one expert, stay as they are */
  int64_t sure_rows;  /* with fewer for each expert, x is rounded only where that is faster */
  int64_t span;       /* adjacent elements of a row of x that share a scale */
  bool is_own;        /* the weight's codes are of the same type, so a plan's input_scale counts */
  bool keeps_codes;   /* and a GPU multiplies them as they are. Else it rounds the weight too */
  bool rotated;       /* the weight is rotated and rounded as x is */
  bool powers_of_two; /* the scales are */
} fb_rounding;

/* Tensor cores meet scales only between steps of 128 codes, and at a cost. So a GPU has one for
 * each row, unless the weight was made for blocks of whole steps. */
FB_INLINE void fb_fit_to_tensor_cores(fb_rounding* rounding, const fb_weight* w, int64_t inputs) {
  const fb_format* f = &w->format;
  const int64_t span = rounding->span;
  rounding->keeps_codes = rounding->is_own && inputs && f->scales <= FB_BF16 &&
                          f->nested == FB_ABSENT && !f->zero_points && !f->mins &&
                          (span == inputs || (span >= 128 && span <= 1024 && !(span & (span - 1))));
  if (!rounding->keeps_codes) rounding->span = inputs;
  /* No count of rows repays a rounded copy of trellis codes. */
  rounding->sure_rows = fb_is_trellis(w) ? INT32_MAX : FB_SURE_ROWS;
  if (rounding->keeps_codes) rounding->sure_rows = rounding->few_rows + 1;
}

/* A weight whose codes are of the same type was made for such a product, and its blocks are x's. */
FB_INLINE fb_rounding fb_rounding_of(const fb_weight* w, fb_product product, fb_activations type) {
  const fb_format* f = &w->format;
  const bool is_linear = product == FB_LINEAR;
  const int64_t inputs = is_linear ? w->cols : w->matrix_rows;
  fb_rounding rounding = {FB_INT8_FEW_ROWS, 0, inputs, false, false, false, false};
  if (type == FB_INT8_ACTIVATIONS) {
    rounding.rotated = !is_linear || f->codes != FB_I8 || f->flat || f->zero_points || f->mins ||
                       w->blocksize < w->cols || w->cols > FB_INT8_LONGEST_SUM;
    rounding.is_own = !rounding.rotated;
    if (rounding.rotated) {
      rounding.few_rows = FB_FEW_ROTATED_ROWS;
      rounding.span = fb_min(inputs, FB_ROTATED_SPAN);
    }
  } else if (is_linear && f->codes == FB_E4M3 && !f->flat) {
    rounding.span = fb_min(inputs, w->blocksize);
    rounding.is_own = true;
    rounding.powers_of_two = f->scales == FB_E8M0;
  }
#ifndef FB_CPU_LIBRARY
  fb_fit_to_tensor_cores(&rounding, w, inputs);
#endif
  return rounding;
}

/* The least scale under which E4M3 clips nothing. */
FB_INLINE float fb_e4m3_scale(float largest, bool powers_of_two) {
  const float scale = fb_larger(FB_DIV(largest, fb_e4m3_grid().high), FLT_MIN);
  const uint32_t raised = (fb_float_bits(scale) + (1u << 23) - 1) & FB_INFINITY_BITS;
  return powers_of_two ? fb_bits_float(raised) : scale;
}

/* The level of a value under a scale. Any beyond the type's range is clipped. */
FB_INLINE float fb_activation_level(fb_activations type, float value, float scale) {
  const fb_grid integers = {-128, 127, 1, 0, 0};
  return fb_round_to(type == FB_INT8_ACTIVATIONS ? integers : fb_e4m3_grid(), FB_DIV(value, scale))
      .level;
}

#endif
