/* The descriptions for which there is code of their own: encoders, and faster decoders. A weight
 * that meets none of these tests is read by the scalar decoder of decode.h. */
#ifndef FEWBITS_COMMON_FORMATS_H
#define FEWBITS_COMMON_FORMATS_H

#include "common/numerics.h"

#ifdef __cplusplus
extern "C" {
#endif

FB_INLINE bool fb_is_4bit(const fb_weight* w) {
  return w->format.codes == FB_LOW_NIBBLE_FIRST || w->format.codes == FB_HIGH_NIBBLE_FIRST;
}

FB_INLINE bool fb_is_trellis(const fb_weight* w) { return w->format.codes >= FB_TRELLIS_3INST; }

/* Whether fb_block_scale reads its scales, and a block has nothing else. */
FB_INLINE bool fb_has_simple_scales(const fb_weight* w) {
  const fb_format* f = &w->format;
  return f->scales == (f->nested == FB_ABSENT ? FB_F32 : FB_LOOKUP) && !f->zero_points &&
         !f->mins && !f->permuted && f->block_rows == 1;
}

/* The layout of NF4 and FP4, with any levels. */
FB_INLINE bool fb_is_flat_4bit(const fb_weight* w) {
  const int64_t size = w->blocksize;
  return w->format.codes == FB_HIGH_NIBBLE_FIRST && w->format.flat && fb_has_simple_scales(w) &&
         w->format.gain == 1 && size >= FB_MIN_BLOCKSIZE_4BIT && size <= FB_MAX_BLOCKSIZE_4BIT &&
         !(size & (size - 1)) &&
         (!w->nested_blocksize || w->nested_blocksize == FB_NESTED_BLOCKSIZE);
}

FB_INLINE bool fb_is_dynamic8(const fb_weight* w) {
  return w->format.codes == FB_LOOKUP && w->format.flat && fb_has_simple_scales(w) &&
         w->format.gain == 1;
}

FB_INLINE bool fb_is_llm_int8(const fb_weight* w) {
  return w->format.codes == FB_I8 && !w->format.flat && w->blocksize == w->cols &&
         fb_has_simple_scales(w) && !w->nested_blocksize && w->format.gain == FB_INT8_STEP;
}

/* Each backend has its own code for the first four. encode.h has the rest. */
typedef enum fb_encoder {
  FB_NF4,
  FB_FP4,
  FB_DYNAMIC8,
  FB_INT8,
  FB_INT4,
  FB_BLOCK_INT8,
  FB_MXFP4,
  FB_NVFP4,
  FB_FP8,
  FB_NO_ENCODER
} fb_encoder;

/* The encoder that writes exactly this description. On the host only. */
fb_encoder fb_encoder_of(const fb_weight* weight);

#ifdef __cplusplus
}
#endif

#endif
