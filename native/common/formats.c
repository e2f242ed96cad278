#include "common/formats.h"

#include <string.h>

#include "common/levels.h"

static bool has_integers(const fb_format* f, int count) {
  for (int code = 0; code < 16; code++)
    if (f->levels[code] != (float)(code % count - count / 2)) return false;
  return true;
}

static fb_encoder row_encoder_of(const fb_weight* w) {
  static const float e2m1[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.0, -.5, -1, -1.5, -2, -3, -4, -6};
  const fb_format* f = &w->format;
  if (f->permuted || f->mins || f->block_rows != 1 || f->gain != 1) return FB_NO_ENCODER;
  const bool nibbles = f->codes == FB_LOW_NIBBLE_FIRST && w->blocksize % 2 == 0;
  const bool nested = f->nested != FB_ABSENT;
  if (!nested && (f->scales == FB_F16 || f->scales == FB_BF16)) {
    if (f->codes == FB_I8) return FB_BLOCK_INT8;
    if (nibbles && (has_integers(f, 16) || has_integers(f, 8) || has_integers(f, 4)))
      return FB_INT4;
  }
  if (f->zero_points) return FB_NO_ENCODER;
  if (f->codes == FB_E4M3 && f->scales == FB_F32 && !nested) return FB_FP8;
  if (!nibbles || memcmp(f->levels, e2m1, sizeof e2m1)) return FB_NO_ENCODER;
  if (f->scales == FB_E8M0 && !nested) return FB_MXFP4;
  const bool row_factors =
      f->nested == FB_F32 && !f->nested_divides && w->nested_blocksize >= fb_row_blocks(w);
  return f->scales == FB_E4M3 && row_factors ? FB_NVFP4 : FB_NO_ENCODER;
}

fb_encoder fb_encoder_of(const fb_weight* weight) {
  static const float nf4[] = {FB_NF4_LEVELS}, fp4[] = {FB_FP4_LEVELS};
  if (fb_is_llm_int8(weight)) return FB_INT8;
  if (fb_is_dynamic8(weight)) return FB_DYNAMIC8;
  if (!weight->format.flat) return row_encoder_of(weight);
  if (!fb_is_flat_4bit(weight)) return FB_NO_ENCODER;
  if (!memcmp(weight->format.levels, nf4, sizeof nf4)) return FB_NF4;
  return memcmp(weight->format.levels, fp4, sizeof fp4) ? FB_NO_ENCODER : FB_FP4;
}
