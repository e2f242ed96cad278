/* The encoder of trellis codes: for each tile, the ring of bits whose levels are nearest. */
#ifndef FEWBITS_CPU_VITERBI_H
#define FEWBITS_CPU_VITERBI_H

#include "common/trellis.h"
#include "cpu/pool.h"

enum {
  FB_SURVIVOR_RUN = 64, /* survivors that are worked out together: whole registers of any set */
  FB_SURVIVOR_SLACK = 16
};

/* A position adds `bits` to the state before it, and the next one pushes `lost` bits out. Of the
 * states that differ only in those, the cheapest survives. */
typedef struct fb_viterbi_step {
  int bits, lost;
  const float* levels; /* for each run of survivors, and each value of the lost bits: the run's */
} fb_viterbi_step;

/* From the costs of one position's survivors to the next one's. It reads into the slack. */
typedef void fb_viterbi_kernel(const fb_viterbi_step* step, float value, const float* before,
                               float* after);
fb_viterbi_kernel fb_viterbi_scalar, fb_viterbi_neon, fb_viterbi_avx2, fb_viterbi_avx512;

#endif
