/* Trellis codes on the CPU: a decoder of their bare levels, and the tasks of common/hadamard.h. */
#ifndef FEWBITS_CPU_TRELLIS_H
#define FEWBITS_CPU_TRELLIS_H

#include "common/hadamard.h"
#include "cpu/formats.h"
#include "cpu/pool.h"

enum { FB_ROTATION_ROOM = FB_LARGEST_ROTATION * FB_LARGEST_ROTATION };

typedef struct fb_trellis_kernels {
  /* `count` levels of one row, as float32. It and `col` are multiples of FB_TILE. */
  void (*levels)(const fb_weight* levels, int64_t row, int64_t col, int64_t count, float* out);
  /* Of an fb_hadamard_job and an fb_rotated_rows. Their scratch is twice the room, in floats. */
  fb_task *rotate, *decode_strips;
} fb_trellis_kernels;

extern const fb_trellis_kernels fb_trellis_scalar, fb_trellis_neon, fb_trellis_avx2,
    fb_trellis_avx512;

fb_decoder fb_decode_range_trellis;

#endif
