/* Blockwise 8-bit codes over any table. */
#include "cpu/dynamic8.h"

#include "cpu/pool.h"
#include "cpu/targets.h"

#define ENCODE_NANOSECONDS 0.6 /* per element */

/* Buckets are visited outwards from zero, so each rank follows from the last. */
static void fill_buckets(fb_encoding8* encoding) {
  const fb_ranking* ranking = &encoding->ranking;
  int inner = 0, outer = 0;
  for (int bucket = 0; bucket < FB_BUCKETS; bucket++) {
    const float near = fb_bucket_inner(bucket), far = fb_bucket_outer(bucket);
    const bool same = bucket % FB_BUCKETS_PER_SIGN && inner == outer &&
                      far <= ranking->bounds[outer] && (!outer || far > ranking->bounds[outer - 1]);
    if (!same) inner = fb_rank_of(ranking, near), outer = fb_rank_of(ranking, far);
    encoding->buckets[bucket] =
        same ? encoding->buckets[bucket - 1] : fb_bucket_entry(ranking, bucket, inner, outer);
  }
}

static void encode_blocks(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_encoding8* encoding = argument;
  FB_BEST(encoding->job->target, fb_dynamic8)->encode(encoding, begin, end);
}

fb_status fb_encode_dynamic8(const fb_quantize_job* job) {
  fb_encoding8 encoding;
  encoding.job = job;
  fb_rank_levels(job->options->levels, &encoding.ranking);
  fill_buckets(&encoding);
  const int64_t size = fb_min(job->weight->blocksize, fb_element_count(job->weight));
  return fb_parallel(fb_block_count(job->weight), ENCODE_NANOSECONDS * (double)size, 0,
                     encode_blocks, &encoding);
}

void fb_decode_range_dynamic8(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                              void* out, fb_dtype dtype) {
  FB_BEST(target, fb_dynamic8)->decode(weight, first, count, out, dtype);
}
