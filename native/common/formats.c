#include "common/formats.h"

#include <string.h>

#include "common/levels.h"

fb_encoder fb_encoder_of(const fb_weight* weight) {
  static const float nf4[] = {FB_NF4_LEVELS}, fp4[] = {FB_FP4_LEVELS};
  if (fb_is_llm_int8(weight)) return FB_INT8;
  if (fb_is_dynamic8(weight)) return FB_DYNAMIC8;
  if (!fb_is_flat_4bit(weight)) return FB_NO_ENCODER;
  if (!memcmp(weight->format.levels, nf4, sizeof nf4)) return FB_NF4;
  return memcmp(weight->format.levels, fp4, sizeof fp4) ? FB_NO_ENCODER : FB_FP4;
}
