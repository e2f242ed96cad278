// What a plan for a narrow kernel needs of the GPU.
#include <algorithm>

#include "gpu/nvidia/narrow_members.cuh"

namespace fb::narrow {

bool joins(const fb_plan* plan) {
  int count = 0;
  bool are_alike = true;
  for_members(plan, {}, [&](const fb_plan* member, const fb_operands&, int) {
    count++, are_alike &= family_of(member->weight) == family_of(plan->weight);
  });
  return are_alike && count <= kMostMembers;
}

Needs::Needs(const fb_plan* plan, int rows) : plan_(plan), tile_rows_(rows) {
  for_members(plan, {}, [&](const fb_plan* member, const fb_operands&, int) {
    code_bytes_ = std::max(code_bytes_, code_bytes(member));
    table_bytes_ = std::max(table_bytes_, table_bytes(member, rows));
    if (count_ < kMostMembers) outputs_[count_++] = outputs_of(member);
  });
}

int64_t Needs::tiles(int bands) const {
  int64_t total = 0;
  for (int i = 0; i < count_; i++) total += fb_ceil_div(outputs_[i], bands * kBand);
  return total;
}

Shape Needs::shape(int bands, int teams, int splits, int panel) const {
  const bool is_wgmma = tile_rows_ > kMmaRows;
  const int most = is_wgmma ? tile_rows_ : int(fb_min(plan_->m, tile_rows_));
  const int rows = most > 8 ? (most + 15) / 16 * 16 : most;  // mma's later tiles are read whole
  const int pairs = (most + 1) / 2;
  const int fixed_bytes = fb_is_trellis(plan_->weight) ? sizeof(FixedTiles) : sizeof(FixedUnits);
  const int step_bytes =
      tile_rows_ == 1 ? fixed_bytes : rows * kStepUnits * (is_wgmma ? 2 * kUnit : kUnitPitch);
  const int table_at = panel * step_bytes, codes_at = table_at + table_bytes_;
  const int sums_at = codes_at + 2 * teams * splits * code_bytes_;
  const int sums =
      splits * (tile_rows_ == 1 ? 1 : 2 * pairs) * (bands * kBand + 4 * is_wgmma) * sizeof(float);
  return {bands,
          teams,
          splits,
          panel,
          step_bytes,
          pairs,
          table_at,
          codes_at,
          code_bytes_,
          sums_at,
          is_wgmma ? std::max(sums_at, sums) + kBarrierBytes : sums_at + sums};
}

int64_t Needs::workspace_bytes(int splits) const {
  if (!fb_is_trellis(plan_->weight))
    return (tile_rows_ <= kMmaRows ? 0 : x_bytes(plan_)) +
           (splits > 1 ? sums_bytes(plan_, splits) : 0);
  int64_t bytes = 0;
  for_members(plan_, {}, [&](const fb_plan* member, const fb_operands&, int) {
    bytes += x_bytes(plan_) + sums_bytes(member, splits) + divisors_bytes(plan_);
  });
  return bytes;
}

}  // namespace fb::narrow
