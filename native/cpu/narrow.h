/* The seam between narrow codes and the kernels that read nibbles or bytes. Those widen a stretch
 * of the codes into cache, and get its scales from the loader of scales.h. */
#ifndef FEWBITS_CPU_NARROW_H
#define FEWBITS_CPU_NARROW_H

#include "cpu/scales.h"

/* Writes elements [first, first + count) of the flat weight as fb_widen does. Both numbers are
 * multiples of 8. */
typedef void fb_widener(const fb_weight* weight, int64_t first, int64_t count, uint8_t* out);
fb_widener fb_widen_codes_scalar, fb_widen_codes_neon, fb_widen_codes_avx2, fb_widen_codes_avx512;

/* For each element, roughly. */
FB_INLINE double fb_widening_nanoseconds(const fb_weight* w) {
  return fb_is_grid(w) ? 0.04 : fb_is_narrow(w) ? 0.02 : 0;
}

#endif
