/* What scalar/viterbi.c describes, but for `pick`. The including file supplies LANES, its `whole`
 * register, and INTRINSIC, which gives a name that width. */

typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

#define OF_BOTH(name, a, b) (shorts) INTRINSIC(name)((whole)(a), (whole)(b))

FB_SPECIALISED shorts splat(uint16_t value) { return (shorts)INTRINSIC(set1_epi16)((short)value); }
FB_SPECIALISED shorts lesser(shorts a, shorts b) { return OF_BOTH(min_epu16, a, b); }
FB_SPECIALISED shorts add(shorts a, shorts b) { return OF_BOTH(adds_epu16, a, b); }

FB_SPECIALISED shorts branch_costs(shorts levels, shorts values, int doublings) {
  shorts errors = OF_BOTH(subs_epi16, values, levels);
  for (int i = 0; i < doublings; i++) errors = OF_BOTH(adds_epi16, errors, errors);
  return OF_BOTH(mulhrs_epi16, errors, errors);
}
