/* The kernels of dynamic8.h. A block is read twice, for its scale and then for its codes, and the
 * second pass fetches the next block. An element costs one lookup either way. */
#include "cpu/dynamic8.h"
#include "cpu/scales.h"

enum { MOST_AHEAD = 16384, LEAST_AHEAD = 2048 };

/* fb_nearest_code, a register at a time. False if a lane's bucket is crowded. */
FB_SPECIALISED bool look_up(const uint32_t* buckets, fb_vector u, uint8_t* codes) {
  const fb_vector lowest = fb_vset(fb_float_of(FB_LOWEST_BUCKET << 16));
  const fb_vector highest = fb_vset(fb_float_of(FB_HIGHEST_BUCKET << 16));
  const fb_words bits = fb_vbits(u);
  const fb_words top = fb_vbits(fb_vmin(fb_vmax(fb_vabs(u), lowest), highest)) >> 16;
  const fb_words bucket = 2 * (top - (uint32_t)FB_LOWEST_BUCKET) + (bits >> 31);
  const fb_words entry = fb_vbits(fb_vgather(buckets, bucket));
  const fb_mask outer = fb_vbelow(entry >> 16, bits & 0xffffu);
  fb_vstore_codes(codes,
                  fb_vbits(fb_vselect(outer, fb_vfrom_bits(entry >> 8), fb_vfrom_bits(entry))));
  return !fb_vany_zero(entry);
}

static __attribute__((noinline)) void encode_one_by_one(const fb_encoding8* encoding, int64_t first,
                                                        int64_t end, float inverse) {
  const fb_quantize_job* job = encoding->job;
  for (int64_t i = first; i < end; i++)
    ((uint8_t*)job->weight->parts[FB_CODES])[i] = fb_nearest_code(
        &encoding->ranking, encoding->buckets, fb_load(job->values, i, job->dtype) * inverse);
}

FB_SPECIALISED void encode_as(const fb_encoding8* encoding, int64_t first_block, int64_t end_block,
                              fb_dtype dtype) {
  const fb_quantize_job* job = encoding->job;
  const void* values = job->values;
  uint8_t* codes = (uint8_t*)job->weight->parts[FB_CODES];
  const int64_t size = job->weight->blocksize, count = fb_element_count(job->weight);
  const int64_t ahead = fb_max(LEAST_AHEAD, fb_min(MOST_AHEAD, size * fb_dtype_bytes(dtype)));
  for (int64_t block = first_block; block < end_block; block++) {
    const int64_t first = block * size, end = fb_min(first + size, count);
    const int64_t whole = first + ((end - first) & -FB_LANES);
    fb_vector top = fb_vset(0);
    for (int64_t i = first; i < whole; i += FB_LANES)
      top = fb_vmax_magnitude(top, fb_vload(values, i, dtype));
    float scale = fb_vlargest(top);
    for (int64_t i = whole; i < end; i++)
      scale = fb_max_magnitude(scale, fb_load(values, i, dtype));
    job->scales[block] = scale;
    const float inverse = fb_inverse_scale(scale);
    for (int64_t i = first; i < whole; i += FB_LANES) {
      fb_prefetch(fb_at(values, i, dtype), ahead);
      if (__builtin_expect(
              !look_up(encoding->buckets, fb_vload(values, i, dtype) * inverse, codes + i), 0))
        encode_one_by_one(encoding, i, i + FB_LANES, inverse);
    }
    if (whole < end) encode_one_by_one(encoding, whole, end, inverse);
  }
}

static void encode(const fb_encoding8* encoding, int64_t first_block, int64_t end_block) {
  FB_WITH_DTYPE(encoding->job->dtype, encode_as, encoding, first_block, end_block);
}

FB_SPECIALISED void decode_as(const fb_weight* weight, int64_t first, int64_t count, void* out,
                              fb_dtype dtype) {
  const uint8_t* codes = (const uint8_t*)weight->parts[FB_CODES] + first;
  const fb_stored_float* levels = (const fb_stored_float*)weight->parts[FB_TABLE];
  const int64_t size = weight->blocksize;
  for (int64_t i = 0, block = first / size; i < count; block++) {
    const int64_t end = fb_min((block + 1) * size - first, count);
    const float scale = fb_stored_scale(weight, block);
    for (; i + FB_LANES <= end; i += FB_LANES)
      fb_vstore(out, i, fb_vgather(levels, fb_vload_codes(codes + i)) * scale, dtype);
    for (; i < end; i++) fb_store(out, i, levels[codes[i]] * scale, dtype);
  }
}

static void decode(const fb_weight* weight, int64_t first, int64_t count, void* out,
                   fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, decode_as, weight, first, count, out);
}

const fb_dynamic8_kernels FB_NAMED(fb_dynamic8) = {encode, decode};
