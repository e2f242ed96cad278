/* Sends each format to its own encoder and decoder, and does the steps they share. */
#include "common/decode.h"
#include "common/levels.h"
#include "cpu/codec4.h"
#include "cpu/encode.h"
#include "cpu/floats.h"
#include "cpu/formats.h"
#include "cpu/nesting.h"
#include "cpu/pool.h"
#include "cpu/trellis.h"

enum { DECODE_RUN = 4096 }; /* elements; whole blocks and whole cache lines */

#define ENCODE_NANOSECONDS 1.0 /* per element and trial */

static const float signed_map[FB_TABLE_LEVELS] = {FB_SIGNED_MAP_LEVELS};

static fb_status encode(const fb_quantize_job* job) {
  const fb_weight* weight = job->weight;
  if (!fb_element_count(weight)) { /* int8 rows of no columns still have scales */
    for (int64_t i = 0; i < fb_block_count(weight); i++) job->scales[i] = 0;
    return FB_OK;
  }
  if (fb_is_llm_int8(weight)) return fb_encode_int8(job);
  if (fb_is_dynamic8(weight)) return fb_encode_dynamic8(job);
  return fb_encode_4bit(job);
}

static bool all_finite(const float* scales, int64_t count) {
  int spoiled = 0;
  for (int64_t i = 0; i < count; i++) spoiled |= fb_magnitude_bits(scales[i]) >= FB_INFINITY_BITS;
  return !spoiled;
}

int64_t fb_backend_quantize_workspace(const fb_weight* weight, const fb_quantize_options* options) {
  (void)options;
  return weight->nested_blocksize ? fb_block_count(weight) * (int64_t)sizeof(float) : 0;
}

fb_status fb_backend_quantize(const fb_context* context, const fb_weight* weight,
                              const fb_quantize_options* options, const void* values,
                              fb_dtype dtype, void* workspace) {
  if (fb_is_dynamic8(weight))
    memmove((void*)weight->parts[FB_TABLE], options->levels ? options->levels : signed_map,
            sizeof signed_map);
  float* scales = weight->nested_blocksize ? workspace : (float*)weight->parts[FB_SCALES];
  const fb_quantize_job job = {context->target, weight, options, values, dtype, scales};
  FB_TRY(encode(&job));
  if (options->not_finite)
    *(int32_t*)options->not_finite = !all_finite(scales, fb_block_count(weight));
  if (weight->nested_blocksize) {
    memcpy((void*)weight->parts[FB_NESTED_TABLE], signed_map, sizeof signed_map);
    FB_TRY(fb_nest_scales(weight, scales, dtype));
  }
  return options->method == FB_SEARCH ? fb_search_4bit(&job) : FB_OK;
}

fb_status fb_backend_encode(const fb_context* context, const fb_block_encoding* job) {
  const int64_t elements = job->step == FB_ENCODE_BLOCKS  ? job->weight.blocksize * job->trials
                           : job->step == FB_MEASURE_ROWS ? job->weight.cols
                                                          : 1;
  return fb_parallel(job->tasks, (double)elements * ENCODE_NANOSECONDS, 0,
                     FB_BEST(context->target, fb_encode), (void*)job);
}

static void decode_range_scalar(int32_t target, const fb_weight* weight, int64_t first,
                                int64_t count, void* out, fb_dtype dtype) {
  enum { PIECE = 256 };
  const fb_weight w = *weight; /* a copy, which no store aliases */
  float values[PIECE];
  for (int64_t done = 0; done < count;) {
    const int64_t row = (first + done) / w.cols, col = (first + done) % w.cols;
    const int piece = (int)fb_min(PIECE, fb_min(count - done, w.cols - col));
    fb_decode_row(&w, row, col, piece, values);
    fb_floats_of(target)->narrow(values, NULL, fb_at(out, done, dtype), piece, dtype);
    done += piece;
  }
}

static void decode_units(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                         void* out, fb_dtype dtype) {
  enum { PIECE = FB_DECODED_PIECE };
  float scales[(PIECE >> FB_SHIFT_16) + FB_SCALE_SLACK], offsets[sizeof scales / sizeof *scales];
  const int shift = fb_grain_shift_at(weight, first | count);
  for (int64_t done = 0; done < count; done += PIECE) {
    const fb_scale_request request = {(first + done) >> shift,
                                      fb_min(PIECE, count - done) >> shift,
                                      shift,
                                      false,
                                      scales,
                                      offsets};
    fb_load_scales(target, weight, &request);
    fb_codec4_of(target)->decode_grains(weight, &request, fb_at(out, done, dtype), dtype);
  }
}

void fb_decode_range_blocks(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                            void* out, fb_dtype dtype) {
  const int64_t head = fb_min(count, -first & (FB_UNIT - 1));
  const int64_t body = (count - head) & -FB_UNIT, done = head + body;
  if (head) decode_range_scalar(target, weight, first, head, out, dtype);
  if (body) decode_units(target, weight, first + head, body, fb_at(out, head, dtype), dtype);
  if (done < count)
    decode_range_scalar(target, weight, first + done, count - done, fb_at(out, done, dtype), dtype);
}

fb_decoder* fb_decoder_of(const fb_weight* weight) {
  if (fb_is_flat_4bit(weight)) return fb_decode_range_4bit;
  if (fb_is_llm_int8(weight)) return fb_decode_range_int8;
  if (fb_is_dynamic8(weight)) return fb_decode_range_dynamic8;
  if (fb_is_trellis(weight)) return fb_decode_range_trellis;
  const bool in_grains = fb_grain_shift(weight) >= FB_SHIFT_16 && !weight->format.permuted;
  return in_grains && weight->format.codes != FB_LOOKUP ? fb_decode_range_blocks
                                                        : decode_range_scalar;
}

typedef struct decoding {
  fb_decoder* decode;
  int32_t target;
  const fb_weight* weight;
  void* out;
  fb_dtype dtype;
  const void* indices;
  int index_bytes;
} decoding;

static void decode_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const decoding* job = argument;
  const int64_t first = begin * DECODE_RUN;
  const int64_t count = fb_min(end * DECODE_RUN, fb_element_count(job->weight)) - first;
  job->decode(job->target, job->weight, first, count, fb_at(job->out, first, job->dtype),
              job->dtype);
}

fb_status fb_backend_dequantize(const fb_context* context, const fb_weight* weight, void* out,
                                fb_dtype dtype) {
  return fb_parallel(
      fb_ceil_div(fb_element_count(weight), DECODE_RUN), DECODE_RUN * FB_DECODE_NANOSECONDS, 0,
      decode_runs,
      &(decoding){fb_decoder_of(weight), context->target, weight, out, dtype, NULL, 0});
}

static void decode_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const decoding* job = argument;
  const int64_t cols = job->weight->cols;
  for (int64_t i = begin; i < end; i++) {
    const int64_t row = job->index_bytes == 4 ? ((const int32_t*)job->indices)[i]
                                              : ((const int64_t*)job->indices)[i];
    void* out = fb_at(job->out, i * cols, job->dtype);
    if (row >= 0 && row < job->weight->rows)
      job->decode(job->target, job->weight, row * cols, cols, out, job->dtype);
    else
      for (int64_t col = 0; col < cols; col++) fb_store(out, col, NAN, job->dtype);
  }
}

fb_status fb_backend_embedding(const fb_context* context, const fb_weight* weight,
                               const void* indices, int index_bytes, int64_t count, void* out,
                               fb_dtype dtype) {
  return fb_parallel(count, (double)weight->cols * FB_DECODE_NANOSECONDS, 0, decode_rows,
                     &(decoding){fb_decoder_of(weight), context->target, weight, out, dtype,
                                 indices, index_bytes});
}
