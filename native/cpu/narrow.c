/* Widens a whole weight. */
#include "cpu/narrow.h"

enum { RUN = 4096 }; /* elements */

typedef struct widening {
  int32_t target;
  const fb_weight* weight;
  uint8_t* codes;
  int8_t* scales;
} widening;

static void widen_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const widening* job = argument;
  const fb_weight w = *job->weight; /* a copy, which no store aliases */
  const int64_t first = begin * RUN, last = fb_min(end * RUN, fb_element_count(&w));
  fb_widener* widen = FB_BEST(job->target, fb_widen_codes);
  widen(&w, first, last - first, job->codes + (first >> fb_widens_to_nibbles(&w)));
  if (!fb_is_grid(&w)) return;
  const fb_grid_type type = fb_grid_type_of(w.format.codes);
  for (int64_t i = first >> type.scale_shift; i < last >> type.scale_shift; i++)
    job->scales[i] = (int8_t)fb_grid_scale(&w, type, i << type.scale_shift);
}

fb_status fb_widen_weight(const fb_context* context, const fb_weight* weight, uint8_t* codes,
                          int8_t* scales) {
  return fb_parallel(fb_ceil_div(fb_element_count(weight), RUN),
                     RUN * fb_widening_nanoseconds(weight), 0, widen_runs,
                     &(widening){context->target, weight, codes, scales});
}
