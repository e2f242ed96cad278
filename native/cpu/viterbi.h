/* The encoder of trellis codes: for each tile, the ring of bits whose levels are nearest.
 *
 * Levels and costs are 16-bit integers that saturate. A step reads every state's level from the
 * second-level cache, so it is their width that sets the speed. */
#ifndef FEWBITS_CPU_VITERBI_H
#define FEWBITS_CPU_VITERBI_H

#include "common/trellis.h"
#include "cpu/elements.h"
#include "cpu/pool.h"

enum {
  FB_SURVIVOR_RUN = 128, /* survivors that are worked out together: whole registers of any set */
  FB_SURVIVOR_SLACK = 32,
  FB_MOST_DOUBLINGS = 3
};

/* A position adds `bits` to the state before it, and the next one pushes `lost` bits out. Of the
 * states that differ only in those, the cheapest survives. */
typedef struct fb_viterbi_step {
  int bits, lost;
  int doublings; /* of an error before it is squared, so that a fine code's is not rounded away */
  const int16_t* levels; /* for each run of survivors, and each value of the lost bits: the run's */
} fb_viterbi_step;

FB_SPECIALISED int fb_saturated(int value) {
  return (int)fb_max(INT16_MIN, fb_min(value, INT16_MAX));
}

FB_SPECIALISED int fb_branch_cost(int level, int value, int doublings) {
  const int error = fb_saturated((value - level) * (1 << doublings));
  return (error * error + (1 << 14)) >> 15;
}

/* From the costs of one position's survivors to the next one's, of which it returns the least.
 * It takes `least`, that of `before`, off them all. It reads into the slack. */
typedef uint16_t fb_viterbi_kernel(const fb_viterbi_step* step, int16_t value, uint16_t least,
                                   const uint16_t* before, uint16_t* after);
fb_viterbi_kernel fb_viterbi_scalar, fb_viterbi_neon, fb_viterbi_avx2, fb_viterbi_avx512;

#endif
