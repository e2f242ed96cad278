/* A product with a permuted weight is one with the weight as stored, and a permutation of x before
 * it or of y after it. So no product kernel knows of positions. */
#ifndef FEWBITS_COMMON_PERMUTE_H
#define FEWBITS_COMMON_PERMUTE_H

#include "common/backend.h"
#include "common/decode.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Moves `m` rows between the weight's own order of columns and the stored one. */
typedef struct fb_permutation {
  fb_weight weight;
  const void* from;
  void* to;
  const int32_t* offsets; /* with groups, each of which has its own positions */
  int64_t groups, m;
  fb_dtype dtype;
  bool to_stored;
} fb_permutation;

fb_status fb_backend_permute(const fb_context* context, const fb_permutation* job);

FB_INLINE void fb_permute_element(const fb_permutation* job, int64_t expert, int64_t row,
                                  int64_t col) {
  const int64_t own = row * job->weight.cols + col,
                stored = own - col + fb_position(&job->weight, expert, col);
  const int64_t from = job->to_stored ? own : stored, to = job->to_stored ? stored : own;
  if (job->dtype == FB_FLOAT32)
    ((uint32_t*)job->to)[to] = ((const uint32_t*)job->from)[from];
  else
    ((uint16_t*)job->to)[to] = ((const uint16_t*)job->from)[from];
}

#ifdef __cplusplus
}
#endif

#endif
