#include "common/permute.h"

#include "cpu/pool.h"

static void permute_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_permutation job = *(const fb_permutation*)argument; /* a copy, which no store aliases */
  for (int64_t row = begin; row < end; row++) {
    const int64_t expert = fb_expert_of_row(job.offsets, job.groups, row);
    for (int64_t col = 0; col < job.weight.cols; col++) fb_permute_element(&job, expert, row, col);
  }
}

fb_status fb_backend_permute(const fb_context* context, const fb_permutation* job) {
  (void)context;
  return fb_parallel(job->m, (double)job->weight.cols, 0, permute_rows, (void*)job);
}
