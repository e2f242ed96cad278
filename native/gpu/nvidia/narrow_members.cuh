// The weights that share a launch of a narrow kernel, and the workspace of each.
#pragma once

#include "common/hadamard.h"
#include "gpu/nvidia/narrow.cuh"

namespace fb::narrow {

constexpr int kAlignment = 256;  // in workspace

// Calls `visit` with the plan and the operands that each sibling would have alone, and each of its
// sections.
template <class Visit>
void for_members(const fb_plan* plan, const fb_operands& operands, Visit visit) {
  for (int i = -1; i < plan->sibling_count; i++) {
    const fb_plan alone = i < 0 ? *plan : fb_sibling_plan(plan, i);
    fb_operands own = operands;
    if (i >= 0) {
      own.bias = reinterpret_cast<const void*>(plan->siblings[i].bias);
      own.y = reinterpret_cast<void*>(plan->siblings[i].y);
    }
    const int sections = fb_is_trellis(alone.weight) ? alone.weight->format.sections : 1;
    for (int section = 0; section < sections; section++) visit(&alone, own, section);
  }
}

inline int64_t outputs_of(const fb_plan* member) {
  return fb_is_trellis(member->weight) ? fb_levels_of(member->weight, 0).matrix_rows
                                       : fb_plan_n(member);
}

inline int64_t padded_inputs(const fb_plan* plan) { return fb_round_up(plan->weight->cols, kStep); }
inline int64_t x_bytes(const fb_plan* plan) { return plan->m * padded_inputs(plan) * 2; }

inline int64_t sums_bytes(const fb_plan* member, int splits) {
  return fb_round_up(splits * member->m * outputs_of(member) * sizeof(float), kAlignment);
}

inline int64_t divisors_bytes(const fb_plan* plan) {
  return fb_round_up(plan->m * sizeof(float), kAlignment);
}

}  // namespace fb::narrow
