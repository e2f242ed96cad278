#include "cpu/codec4.h"

#include "common/levels.h"
#include "cpu/formats.h"
#include "cpu/pool.h"

#define ENCODE_NANOSECONDS 0.4 /* per element */

/* Each fixed_one is the integer below 2^14 that rounds its levels best: NF4's to within 7.1e-5 of
 * their own size, and FP4's exactly. */
static const fb_code_book books[] = {
    [FB_NF4] = {.levels = {FB_NF4_LEVELS},
                .thresholds = {FB_NF4_THRESHOLDS},
                .code_of_rank = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
                .fixed_one = 14640},
    [FB_FP4] = {.levels = {FB_FP4_LEVELS},
                .thresholds = {FB_FP4_THRESHOLDS},
                .code_of_rank = {FB_FP4_CODE_OF_RANK},
                .fixed_one = 16320}};

const fb_code_book* fb_code_book_of(const fb_weight* weight) {
  for (const fb_code_book* book = books; book <= books + FB_FP4; book++)
    if (!memcmp(book->levels, weight->format.levels, sizeof book->levels)) return book;
  return NULL;
}

static void encode_blocks(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_quantize_job* job = argument;
  const int64_t size = job->weight->blocksize;
  fb_codec4_of(job->target)
      ->encode(fb_code_book_of(job->weight), fb_at(job->values, begin * size, job->dtype), size,
               end - begin, (uint8_t*)job->weight->parts[FB_CODES] + begin * size / 2,
               job->scales + begin, job->dtype);
}

/* The format treats a short last block differently: it divides, and stores the clamped scale. */
static void encode_short_block(const fb_quantize_job* job, int64_t block) {
  const fb_code_book* book = fb_code_book_of(job->weight);
  const int64_t first = block * job->weight->blocksize, end = fb_element_count(job->weight);
  float scale = FB_SMALLEST_SCALE;
  for (int64_t i = first; i < end; i++)
    scale = fb_max_magnitude(scale, fb_load(job->values, i, job->dtype));
  job->scales[block] = scale;
  for (int64_t i = first; i < end; i += 2) {
    const float high = fb_load(job->values, i, job->dtype) / scale;
    const float low = i + 1 < end ? fb_load(job->values, i + 1, job->dtype) / scale : 0;
    ((uint8_t*)job->weight->parts[FB_CODES])[i / 2] =
        (uint8_t)(fb_encode_value(book, high) << 4 | fb_encode_value(book, low));
  }
}

fb_status fb_encode_4bit(const fb_quantize_job* job) {
  const int64_t size = job->weight->blocksize, whole = fb_element_count(job->weight) / size;
  if (whole < fb_block_count(job->weight)) encode_short_block(job, whole);
  return fb_parallel(whole, (double)size * ENCODE_NANOSECONDS, 0, encode_blocks, (void*)job);
}

/* Part of one unit, which is quickest to cut from the whole if the weight has all of it. */
static void decode_part(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                        void* out, fb_dtype dtype) {
  const int64_t start = first & -FB_UNIT;
  if (start + FB_UNIT <= fb_element_count(weight)) {
    float unit[FB_UNIT];
    fb_codec4_of(target)->decode(weight, start, FB_UNIT, unit, dtype);
    memcpy(out, fb_at(unit, first - start, dtype), (size_t)(count * fb_dtype_bytes(dtype)));
    return;
  }
  const float* levels = weight->format.levels;
  const float scale = fb_stored_scale(weight, first >> fb_block_shift(weight));
  for (int64_t i = 0; i < count; i++)
    fb_store(out, i,
             levels[fb_code_4bit((const uint8_t*)weight->parts[FB_CODES], first + i)] * scale,
             dtype);
}

void fb_decode_range_4bit(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                          void* out, fb_dtype dtype) {
  const int64_t head = fb_min(count, -first & (FB_UNIT - 1));
  const int64_t body = (count - head) & -FB_UNIT, done = head + body;
  if (head) decode_part(target, weight, first, head, out, dtype);
  if (body)
    fb_codec4_of(target)->decode(weight, first + head, body, fb_at(out, head, dtype), dtype);
  if (done < count)
    decode_part(target, weight, first + done, count - done, fb_at(out, done, dtype), dtype);
}
