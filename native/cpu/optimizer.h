/* The kernel of the optimizers. */
#ifndef FEWBITS_CPU_OPTIMIZER_H
#define FEWBITS_CPU_OPTIMIZER_H

#include "common/optimizer.h"

/* Whole blocks of one tensor. */
typedef struct fb_update_run {
  const fb_optimizer* optimizer;
  const fb_coefficients* coefficients;
  fb_parameter parameter; /* its addresses and count are those of the run */
  uint32_t first;         /* the run's place in the tensor, which keys the rounding noise */
  fb_norms* sums;         /* if not null, the run is only measured, and added to these */
} fb_update_run;

typedef void fb_updater(const fb_update_run* run);
fb_updater fb_update_scalar, fb_update_neon, fb_update_avx2, fb_update_avx512;

#endif
