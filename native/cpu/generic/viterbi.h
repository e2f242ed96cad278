/* The kernel of viterbi.h. The including file supplies KERNEL, and LANES of 16 bits as `shorts`,
 * with the operations that scalar/viterbi.c describes. */

enum { REGISTERS = FB_SURVIVOR_RUN / LANES };

FB_SPECIALISED shorts load(const void* from) {
  shorts lanes;
  memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

FB_SPECIALISED uint16_t advance(const fb_viterbi_step step, int16_t value, uint16_t least,
                                const uint16_t* before, uint16_t* after, int doublings) {
  const int survivors = FB_STATES >> step.lost;
  uint16_t lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = PICK_INDEX(i >> step.bits);
  const shorts parents = load(lanes), values = splat((uint16_t)value);
  const int16_t* levels = step.levels;
  int offsets[REGISTERS];
  for (int i = 0; i < REGISTERS; i++) offsets[i] = i * LANES >> step.bits;
  shorts lowest = splat(UINT16_MAX);
  for (int first = 0; first < survivors; first += FB_SURVIVOR_RUN) {
    shorts best[REGISTERS];
    FB_UNROLL
    for (int i = 0; i < REGISTERS; i++) best[i] = splat(UINT16_MAX);
    const uint16_t* costs = before + (first >> step.bits);
    for (int lost = 0; lost < 1 << step.lost; lost++) {
      FB_UNROLL
      for (int i = 0; i < REGISTERS; i++) {
        const shorts cost = branch_costs(load(levels + i * LANES), values, doublings);
        best[i] = lesser(best[i], add(cost, pick(costs + offsets[i], parents)));
      }
      costs += survivors >> step.bits, levels += FB_SURVIVOR_RUN;
    }
    FB_UNROLL
    for (int i = 0; i < REGISTERS; i++) {
      best[i] -= splat(least);
      lowest = lesser(lowest, best[i]);
      memcpy(after + first + i * LANES, &best[i], sizeof(shorts));
    }
  }
  memcpy(lanes, &lowest, sizeof lanes);
  for (int i = 1; i < LANES; i++) lanes[0] = (uint16_t)fb_min(lanes[0], lanes[i]);
  return lanes[0];
}

uint16_t KERNEL(const fb_viterbi_step* step, int16_t value, uint16_t least, const uint16_t* before,
                uint16_t* after) {
  switch (step->doublings) {
    case 0:
      return advance(*step, value, least, before, after, 0);
    case 1:
      return advance(*step, value, least, before, after, 1);
    case 2:
      return advance(*step, value, least, before, after, 2);
    default:
      return advance(*step, value, least, before, after, FB_MOST_DOUBLINGS);
  }
}
