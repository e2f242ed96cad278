/* The kernel of viterbi.h. The including file supplies its words.h. */
#include "cpu/viterbi.h"

enum { REGISTERS = FB_SURVIVOR_RUN / FB_LANES };

/* If `are_alike`, the states of a register all follow one survivor. */
FB_SPECIALISED void advance(const fb_viterbi_step step, float value, const float* before,
                            float* after, bool are_alike) {
  const int survivors = FB_STATES >> step.lost;
  const fb_words parents = fb_vcount_from(0) >> step.bits;
  const float* levels = step.levels;
  int offsets[REGISTERS];
  for (int i = 0; i < REGISTERS; i++) offsets[i] = i * FB_LANES >> step.bits;
  for (int first = 0; first < survivors; first += FB_SURVIVOR_RUN) {
    fb_vector least[REGISTERS];
    FB_UNROLL
    for (int i = 0; i < REGISTERS; i++) least[i] = fb_vset(INFINITY);
    for (int state = first; state < FB_STATES; state += survivors, levels += FB_SURVIVOR_RUN) {
      const float* costs = before + (state >> step.bits);
      FB_UNROLL
      for (int i = 0; i < REGISTERS; i++) {
        const fb_vector cost = are_alike ? fb_vset(costs[offsets[i]])
                                         : fb_vpick(fb_voctet(costs + offsets[i]), parents);
        const fb_vector error = fb_vload(levels, i * FB_LANES, FB_FLOAT32) - value;
        least[i] = fb_vmin(least[i], fb_vfma(error, error, cost));
      }
    }
    FB_UNROLL
    for (int i = 0; i < REGISTERS; i++)
      fb_vstore(after, first + i * FB_LANES, least[i], FB_FLOAT32);
  }
}

void FB_NAMED(fb_viterbi)(const fb_viterbi_step* step, float value, const float* before,
                          float* after) {
  if (1 << step->bits >= FB_LANES)
    advance(*step, value, before, after, true);
  else
    advance(*step, value, before, after, false);
}
