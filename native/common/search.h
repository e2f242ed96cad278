/* What every backend's FB_SEARCH shares. It improves a finished absmax encoding in place.
 *
 * Each block is rounded with a few trial scales. Least squares then refits each trial's scale to
 * its codes, and the best replaces absmax if it is surely better. Nested, a run of blocks gets a
 * new nested scale and each block the better of the two codes around its ideal scale; the run
 * changes only if its whole error falls. The codes are chosen last, against the stored scales.
 *
 * Values and scales are divided by their block's absmax, so that no square overflows. */
#ifndef FEWBITS_COMMON_SEARCH_H
#define FEWBITS_COMMON_SEARCH_H

#include "common/numerics.h"

enum { FB_TRIALS = 7 };

/* Multiples of absmax, the first being absmax itself. NF4 is lopsided, so a negative scale gives
 * it other levels. FP4 is symmetric. Sixty trials would lower the error by only 2 to 4% more. */
#define FB_NF4_TRIALS 1.0f, 0.84f, 0.92f, 1.06f, -0.88f, -0.96f, -1.04f
#define FB_FP4_TRIALS 1.0f, 0.7f, 0.76f, 0.82f, 0.88f, 0.94f, 1.06f

/* Below this absmax, a decoded value could lose bits to underflow. */
#define FB_SMALLEST_SEARCHED 0x1p-100f

/* Rounding must not pass for a gain. So a trial's error is taken to be larger by FB_DOUBT per
 * element times itself, and by FB_NOISE times the weighted square of its levels. */
#define FB_DOUBT 0x1p-22f
#define FB_NOISE 0x1p-34f

/* The lower of the two nested codes around `scale`. */
FB_INLINE int fb_code_below(const float* levels, float scale, float nested_scale, float offset) {
  const float u = (scale - offset) * fb_inverse_scale(nested_scale);
  int below = 0;
  for (int step = FB_TABLE_LEVELS / 2; step; step /= 2)
    below += levels[below + step] < u ? step : 0;
  return below < FB_TABLE_LEVELS - 1 ? below : below - 1;
}

/* How much a block gains, given its errors relative to absmax. It may be negative. */
FB_INLINE double fb_gain(float before, float after, float absmax) {
  const double unit = absmax < FB_SMALLEST_SCALE ? FB_SMALLEST_SCALE : absmax;
  return ((double)before - after) * unit * unit;
}

#endif
