#ifndef FEWBITS_CPU_NESTING_H
#define FEWBITS_CPU_NESTING_H

#include "common/backend.h"

/* Fills a nested weight's scale codes, nested scales and offset from its exact scales. Its nested
 * table has been written. `dtype` is that of the values. */
fb_status fb_nest_scales(const fb_weight* weight, const float* scales, fb_dtype dtype);

#endif
