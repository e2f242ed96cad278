// Permutes the columns of x or y: an item for each element.
#include "common/permute.h"

#include "xpu/launch.hpp"

fb_status fb_backend_permute(const fb_context* context, const fb_permutation* permutation) {
  const fb_permutation job = *permutation;
  return fb::for_items(context, job.m * job.weight.cols, [=](int64_t index) {
    const int64_t row = index / job.weight.cols;
    fb_permute_element(&job, fb_expert_of_row(job.offsets, job.groups, row), row,
                       index - row * job.weight.cols);
  });
}
