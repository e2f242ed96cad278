/* The CPU's part of common/viterbi.h. A step reads every state's level from the second-level cache,
 * so it is their width that sets the speed. */
#ifndef FEWBITS_CPU_VITERBI_H
#define FEWBITS_CPU_VITERBI_H

#include "common/viterbi.h"
#include "cpu/elements.h"
#include "cpu/pool.h"

enum {
  FB_SURVIVOR_RUN = 128, /* survivors that are worked out together: whole registers of any set */
  FB_SURVIVOR_SLACK = 32
};

/* A position adds `bits` to the state before it, and the next one pushes `lost` bits out. Of the
 * states that differ only in those, the cheapest survives. */
typedef struct fb_viterbi_step {
  int bits, lost, doublings;
  const int16_t* levels; /* for each run of survivors, and each value of the lost bits: the run's */
} fb_viterbi_step;

/* From the costs of one position's survivors to the next one's, of which it returns the least.
 * It takes `least`, that of `before`, off them all. It reads into the slack. */
typedef uint16_t fb_viterbi_kernel(const fb_viterbi_step* step, int16_t value, uint16_t least,
                                   const uint16_t* before, uint16_t* after);
fb_viterbi_kernel fb_viterbi_scalar, fb_viterbi_neon, fb_viterbi_avx2, fb_viterbi_avx512;

#endif
