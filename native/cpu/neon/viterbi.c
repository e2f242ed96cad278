/* scalar/viterbi.c describes the names. */
#include "cpu/viterbi.h"

#include <arm_neon.h>

#define KERNEL fb_viterbi_neon

enum { LANES = 8 };
typedef uint16x8_t shorts;

FB_SPECIALISED shorts splat(uint16_t value) { return vdupq_n_u16(value); }
FB_SPECIALISED shorts lesser(shorts a, shorts b) { return vminq_u16(a, b); }
FB_SPECIALISED shorts add(shorts a, shorts b) { return vqaddq_u16(a, b); }

#define PICK_INDEX(i) (uint16_t)(0x0100 + 0x0202 * (i))
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) {
  return (shorts)vqtbl1q_u8((uint8x16_t)vld1q_u16(from), (uint8x16_t)index);
}

FB_SPECIALISED shorts branch_costs(shorts levels, shorts values, int doublings) {
  int16x8_t errors = vqsubq_s16((int16x8_t)values, (int16x8_t)levels);
  if (doublings) errors = vqshlq_s16(errors, vdupq_n_s16((int16_t)doublings));
  return (shorts)vqrdmulhq_s16(errors, errors);
}

#include "cpu/generic/viterbi.h"
