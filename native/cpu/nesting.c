#include "cpu/nesting.h"

#include "cpu/elements.h"
#include "cpu/pool.h"

enum { NANOSECONDS_PER_SCALE = 20 };

/* The fixed-order sum of numerics.h, over `count` scales in groups of subtrees of `span` each. */
static double sum_tree(const float* scales, int64_t count, int64_t span) {
  double sums[FB_SUM_GROUP] = {0};
  for (int64_t first = 0, i = 0; first < count; first += span, i++)
    sums[i] = span == 1
                  ? scales[first]
                  : sum_tree(scales + first, fb_min(span, count - first), span / FB_SUM_GROUP);
  for (int half = FB_SUM_GROUP / 2; half; half /= 2)
    for (int i = 0; i < half; i++) sums[i] += sums[i + half];
  return sums[0];
}

static float mean(const float* scales, int64_t count) {
  int64_t span = 1;
  while (fb_ceil_div(count, span) > FB_SUM_GROUP) span *= FB_SUM_GROUP;
  return count ? (float)(sum_tree(scales, count, span) / (double)count) : 0;
}

typedef struct nesting {
  const fb_weight* weight;
  const float* scales;
  fb_dtype dtype;
} nesting;

static void encode_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_weight* weight = ((const nesting*)argument)->weight;
  const float* scales = ((const nesting*)argument)->scales;
  const fb_dtype dtype = ((const nesting*)argument)->dtype;
  const float* levels = (const float*)weight->parts[FB_NESTED_TABLE];
  const float offset = *(const float*)weight->parts[FB_NESTED_OFFSET];
  for (int64_t run = begin; run < end; run++) {
    const int64_t first = run * weight->nested_blocksize;
    const int64_t last = fb_min(fb_block_count(weight), first + weight->nested_blocksize);
    float largest = 0;
    for (int64_t i = first; i < last; i++) largest = fb_max_magnitude(largest, scales[i] - offset);
    ((float*)weight->parts[FB_NESTED_SCALES])[run] = largest;
    for (int64_t i = first; i < last; i++)
      ((uint8_t*)weight->parts[FB_SCALES])[i] =
          (uint8_t)fb_nest(levels, scales[i], largest, offset, dtype);
  }
}

fb_status fb_nest_scales(const fb_weight* weight, const float* scales, fb_dtype dtype) {
  const int64_t count = fb_block_count(weight), run = weight->nested_blocksize;
  *(float*)weight->parts[FB_NESTED_OFFSET] = mean(scales, count);
  return fb_parallel(fb_ceil_div(count, run), (double)run * NANOSECONDS_PER_SCALE, 0, encode_runs,
                     &(nesting){weight, scales, dtype});
}
