#include "cpu/viterbi.h"

#define KERNEL fb_viterbi_scalar

enum { LANES = 1 };
typedef uint16_t shorts;

FB_SPECIALISED shorts splat(uint16_t value) { return value; }

/* Of unsigned lanes. A sum saturates. */
FB_SPECIALISED shorts lesser(shorts a, shorts b) { return a < b ? a : b; }
FB_SPECIALISED shorts add(shorts a, shorts b) { return (shorts)fb_min(a + b, UINT16_MAX); }

/* A lane whose index is PICK_INDEX(i) gets from[i], for i below half of LANES, or 0. */
#define PICK_INDEX(i) (uint16_t)(i)
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) { return from[index]; }

FB_SPECIALISED shorts branch_costs(shorts levels, shorts values, int doublings) {
  return (shorts)fb_branch_cost((int16_t)levels, (int16_t)values, doublings);
}

#include "cpu/generic/viterbi.h"
