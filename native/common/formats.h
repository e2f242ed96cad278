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

FB_INLINE bool fb_is_grid(const fb_weight* w) {
  return w->format.codes >= FB_IQ2_XXS && w->format.codes <= FB_IQ1_M;
}

FB_INLINE bool fb_is_narrow(const fb_weight* w) {
  return w->format.codes == FB_PLANES || fb_is_grid(w);
}

/* What fb_widen makes of the codes. Any but narrow ones stay as they are. */
FB_INLINE fb_number fb_wide_codes(const fb_weight* w) {
  if (!fb_is_narrow(w)) return w->format.codes;
  if (fb_is_grid(w) || w->format.bits < 4) return FB_LOW_NIBBLE_FIRST;
  return w->format.levels[0] < 0 ? FB_I8 : FB_U8;
}

FB_INLINE bool fb_widens_to_nibbles(const fb_weight* w) {
  return fb_is_4bit(w) || fb_wide_codes(w) == FB_LOW_NIBBLE_FIRST;
}

/* A code of `bits` has a plane of `width` if that is one of the number's own bits. Wider planes
 * come first, and hold lower bits. */
FB_INLINE int fb_plane_shift(int bits, int width) { return bits & -2 * width; }

FB_INLINE fb_part fb_plane_part(int bits, int width) {
  const int before = fb_plane_shift(bits, width);
  return !before ? FB_CODES : before == 6 ? FB_TOP_CODES : FB_HIGH_CODES;
}

FB_INLINE bool fb_is_trellis(const fb_weight* w) { return w->format.codes >= FB_TRELLIS_3INST; }

/* As opposed to its bare levels, which fb_levels_of gives. */
FB_INLINE bool fb_is_rotated(const fb_weight* w) {
  return fb_is_trellis(w) && w->format.block_rows > 1;
}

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
  FB_INT4, /* and integers of fewer bits, in nibbles */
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
