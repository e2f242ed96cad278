/* The nearest of any 256 levels, in one lookup.
 *
 * The top 16 bits of a float choose a bucket, 128 to an octave. Nearly every bucket of nearly every
 * table holds at most one boundary between levels, so its entry lists the codes on either side and
 * the low 16 bits of the boundary. A bucket that holds more is marked crowded, and searched. */
#ifndef FEWBITS_COMMON_NEAREST_H
#define FEWBITS_COMMON_NEAREST_H

#include <string.h>

#include "common/numerics.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The table in ascending order. Equal levels all have the lowest of their codes. */
typedef struct fb_ranking {
  float bounds[FB_TABLE_LEVELS]; /* the largest value of each rank; infinity for the last */
  uint8_t codes[FB_TABLE_LEVELS];
} fb_ranking;

/* `levels` is null for the signed dynamic map. */
void fb_rank_levels(const float* levels, fb_ranking* ranking);

enum {
  /* The top bits of the magnitudes that have a bucket of their own. Smaller ones share the first,
   * and the last starts at 1, which a normalised value passes only by a rounding. */
  FB_LOWEST_BUCKET = (127 - 24) << 7,
  FB_HIGHEST_BUCKET = 127 << 7,
  FB_BUCKETS = 2 * (FB_HIGHEST_BUCKET - FB_LOWEST_BUCKET + 1), /* positive and negative by turns */
  /* An entry is (limit << 16 | outer code << 8 | inner code). The outer code is for a value whose
   * low 16 bits are above the limit. Two equal codes come with a limit of 0xffff, unless crowded.
   */
  FB_CROWDED = 0
};

FB_INLINE uint32_t fb_bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FB_INLINE float fb_float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FB_INLINE int fb_rank_of(const fb_ranking* ranking, float u) {
  int rank = 0;
  for (int step = FB_TABLE_LEVELS / 2; step; step /= 2)
    if (u > ranking->bounds[rank + step - 1]) rank += step;
  return rank;
}

/* The two ends of a bucket: the nearer to zero, and the farther. */
FB_INLINE float fb_bucket_inner(int bucket) {
  const uint32_t top = bucket < 2 ? 0 : FB_LOWEST_BUCKET + bucket / 2;
  return fb_float_of((uint32_t)bucket << 31 | top << 16);
}

FB_INLINE float fb_bucket_outer(int bucket) {
  return fb_float_of((uint32_t)bucket << 31 | (FB_LOWEST_BUCKET + bucket / 2) << 16 | 0xffff);
}

/* `inner` and `outer` are the ranks of the bucket's two ends. */
FB_INLINE uint32_t fb_bucket_entry(const fb_ranking* ranking, int bucket, int inner, int outer) {
  const uint32_t codes = (uint32_t)ranking->codes[outer] << 8 | ranking->codes[inner];
  if (ranking->codes[outer] == ranking->codes[inner]) return 0xffff0000u | codes;
  const int lower = inner < outer ? inner : outer, upper = inner + outer - lower;
  if (bucket < 2 || ranking->bounds[lower] != ranking->bounds[upper - 1]) return FB_CROWDED;
  /* A bound belongs to the lower rank, which among negative values is the outer one. */
  return (fb_bits_of(ranking->bounds[lower]) - (outer < inner)) << 16 | codes;
}

/* `u` is a normalised value. NaN gets some valid code. */
FB_INLINE uint32_t fb_bucket_of(float u) {
  const uint32_t bits = fb_bits_of(u);
  int top = bits >> 16 & 0x7fff;
  if (top < FB_LOWEST_BUCKET) top = FB_LOWEST_BUCKET;
  if (top > FB_HIGHEST_BUCKET) top = FB_HIGHEST_BUCKET;
  return 2 * (top - FB_LOWEST_BUCKET) + (bits >> 31);
}

FB_INLINE uint8_t fb_code_in_bucket(uint32_t entry, float u) {
  return (uint8_t)(fb_bits_of(u) << 16 > entry ? entry >> 8 : entry);
}

FB_INLINE uint8_t fb_nearest_code(const fb_ranking* ranking, const uint32_t* buckets, float u) {
  const uint32_t entry = buckets[fb_bucket_of(u)];
  return entry == FB_CROWDED ? ranking->codes[fb_rank_of(ranking, u)] : fb_code_in_bucket(entry, u);
}

#ifdef __cplusplus
}
#endif

#endif
