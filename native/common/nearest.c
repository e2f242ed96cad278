#include "common/nearest.h"

#include <math.h>

#include "common/levels.h"

/* The largest float that is at least as near to `low` as to `high`. */
static float last_nearer(float low, float high) {
  /* The sum of floats far apart in size is inexact even in float64, so keep what it loses. */
  const double sum = (double)low + high;
  const double lost = fabsf(low) > fabsf(high) ? high - (sum - low) : low - (sum - high);
  const float middle = (float)(sum / 2);
  const bool beyond = 2.0 * middle > sum || (2.0 * middle == sum && lost < 0);
  return beyond ? nextafterf(middle, -INFINITY) : middle;
}

void fb_rank_levels(const float* levels, fb_ranking* ranking) {
  static const float signed_map[FB_TABLE_LEVELS] = {FB_SIGNED_MAP_LEVELS};
  if (!levels) levels = signed_map;
  uint8_t* codes = ranking->codes;
  /* An insertion sort: stable, and linear on the usual sorted table. */
  for (int code = 0; code < FB_TABLE_LEVELS; code++) {
    int rank = code;
    for (; rank && levels[codes[rank - 1]] > levels[code]; rank--) codes[rank] = codes[rank - 1];
    codes[rank] = (uint8_t)code;
  }
  for (int rank = 1; rank < FB_TABLE_LEVELS; rank++)
    if (levels[codes[rank]] == levels[codes[rank - 1]]) codes[rank] = codes[rank - 1];
  ranking->bounds[FB_TABLE_LEVELS - 1] = INFINITY;
  for (int rank = FB_TABLE_LEVELS - 2; rank >= 0; rank--)
    ranking->bounds[rank] = codes[rank] == codes[rank + 1]
                                ? ranking->bounds[rank + 1]
                                : last_nearer(levels[codes[rank]], levels[codes[rank + 1]]);
}
