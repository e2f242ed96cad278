/* Blockwise 8-bit codes over any table. */
#include "cpu/dynamic8.h"

#include "cpu/pool.h"
#include "cpu/targets.h"

#define ENCODE_NANOSECONDS 0.6 /* per element */

/* Buckets are visited outwards from zero, and most lie within the same rank as the last. */
static void fill_buckets(fb_encoding8* encoding, bool negative) {
  const fb_ranking* ranking = &encoding->ranking;
  int inner = 0, outer = -1;
  for (int bucket = negative; bucket < FB_BUCKETS; bucket += 2) {
    const float end = fb_bucket_outer(bucket);
    if (inner == outer && end <= ranking->bounds[outer] &&
        (!outer || end > ranking->bounds[outer - 1])) {
      encoding->buckets[bucket] = encoding->buckets[bucket - 2];
      continue;
    }
    inner = fb_rank_of(ranking, fb_bucket_inner(bucket)), outer = fb_rank_of(ranking, end);
    encoding->buckets[bucket] = fb_bucket_entry(ranking, bucket, inner, outer);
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
  fill_buckets(&encoding, false);
  fill_buckets(&encoding, true);
  const int64_t size = fb_min(job->weight->blocksize, fb_element_count(job->weight));
  return fb_parallel(fb_block_count(job->weight), ENCODE_NANOSECONDS * (double)size, 0,
                     encode_blocks, &encoding);
}

void fb_decode_range_dynamic8(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                              void* out, fb_dtype dtype) {
  FB_BEST(target, fb_dynamic8)->decode(weight, first, count, out, dtype);
}
