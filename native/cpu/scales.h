/* The one loader through which fast kernels get a weight's scales, however those are stored.
 *
 * A kernel asks for one float32 scale for every 16, 32 or more elements: a grain, whose size is
 * given as a shift. A grain lies within one block, so a larger block's scale is repeated. */
#ifndef FEWBITS_CPU_SCALES_H
#define FEWBITS_CPU_SCALES_H

#include "common/decode.h"
#include "cpu/elements.h"
#include "cpu/pool.h"
#include "cpu/targets.h"

enum {
  FB_SHIFT_16 = 4,
  FB_SHIFT_32 = 5,
  FB_SHIFT_64 = 6,
  FB_SCALE_SLACK = 16 /* floats past the end of a buffer that the loader may overwrite */
};

typedef struct fb_scale_request {
  int64_t first, count; /* grains of the flat weight */
  int shift;
  /* An offset is what an element has beyond level * scale. Unless `folded`, the zero
   * points or mins come as they are, for a decoder that must round as the format does. */
  bool folded;
  float *scales, *offsets; /* `offsets` is written only if the weight has some */
} fb_scale_request;

typedef void fb_scale_loader(const fb_weight* weight, const fb_scale_request* request);
fb_scale_loader fb_load_scales_scalar, fb_load_scales_neon, fb_load_scales_avx2,
    fb_load_scales_avx512;
fb_scale_loader fb_load_grid_scales_scalar, fb_load_grid_scales_neon, fb_load_grid_scales_avx2,
    fb_load_grid_scales_avx512;

FB_INLINE void fb_load_scales(int32_t target, const fb_weight* w, const fb_scale_request* request) {
  (fb_is_grid(w) ? FB_BEST(target, fb_load_grid_scales) : FB_BEST(target, fb_load_scales))(w,
                                                                                           request);
}

FB_INLINE bool fb_has_offsets(const fb_weight* w) {
  return w->format.zero_points || w->format.mins;
}

/* Of the largest grain that the blocks allow. Below FB_SHIFT_16, the loader cannot serve them. */
FB_INLINE int fb_grain_shift(const fb_weight* w) {
  if (fb_is_grid(w)) return fb_grid_type_of(w->format.codes).scale_shift;
  const int64_t edges = w->format.flat ? w->blocksize : fb_min(w->blocksize, w->cols) | w->cols;
  return __builtin_ctzll((unsigned long long)edges | 1 << FB_SHIFT_64);
}

/* The same, for stretches that start and end at multiples of `step`'s lowest bit. */
FB_INLINE int fb_grain_shift_at(const fb_weight* w, int64_t step) {
  return (int)fb_min(fb_grain_shift(w), __builtin_ctzll((unsigned long long)step));
}

FB_INLINE int fb_block_shift(const fb_weight* w) {
  return __builtin_ctzll((unsigned long long)w->blocksize);
}

/* Whether the stored scales are already what the loader would give, so that a kernel skips it. */
FB_INLINE bool fb_scales_are_ready(const fb_weight* w, int shift) {
  return w->format.scales == FB_F32 && fb_has_simple_scales(w) && w->blocksize == 1 << shift;
}

/* One scale of a weight that has simple ones, without a division for the usual nesting. */
FB_INLINE float fb_stored_scale(const fb_weight* w, int64_t block) {
  const int64_t run = w->nested_blocksize;
  if (!run) return ((const fb_stored_float*)w->parts[FB_SCALES])[block];
  const int64_t outer = run == FB_NESTED_BLOCKSIZE ? block / FB_NESTED_BLOCKSIZE : block / run;
  return fb_unnest(((const fb_stored_float*)
                        w->parts[FB_NESTED_TABLE])[((const uint8_t*)w->parts[FB_SCALES])[block]],
                   ((const fb_stored_float*)w->parts[FB_NESTED_SCALES])[outer],
                   *(const fb_stored_float*)w->parts[FB_NESTED_OFFSET]);
}

/* Asks for the scales of `count` elements, which may lie past the weight's end. Only small blocks
 * have enough of them to matter. */
FB_SPECIALISED void fb_prefetch_scales(const fb_weight* w, int64_t first, int64_t count) {
  if (w->blocksize & (w->blocksize - 1)) return;
  const int shift = fb_block_shift(w) + (w->format.scales == FB_U4);
  const int size = fb_number_bytes(w->format.scales);
  for (int64_t at = 0; at <= (count >> shift) * size; at += FB_CACHE_LINE) {
    fb_prefetch((const void*)w->parts[FB_SCALES], (first >> shift) * size + at);
    if (w->format.mins) fb_prefetch((const void*)w->parts[FB_MINS], (first >> shift) * size + at);
    if (w->format.zero_points)
      fb_prefetch((const void*)w->parts[FB_ZERO_POINTS], (first >> shift) + at);
  }
}

#endif
