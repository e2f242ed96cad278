/* Sends each format to its own encoder and decoder, and does the steps they share. */
#include "common/levels.h"
#include "cpu/elements.h"
#include "cpu/formats.h"
#include "cpu/nesting.h"
#include "cpu/pool.h"

enum { DECODE_RUN = 4096 }; /* elements; whole blocks and whole cache lines */

static const float signed_map[FB_TABLE_LEVELS] = {FB_SIGNED_MAP_LEVELS};

static fb_status encode(const fb_quantize_job* job) {
  const fb_weight* weight = job->weight;
  if (!fb_element_count(weight)) { /* int8 rows of no columns still have scales */
    for (int64_t i = 0; i < fb_block_count(weight); i++) job->scales[i] = 0;
    return FB_OK;
  }
  if (weight->format == FB_INT8) return fb_encode_int8(job);
  if (weight->format == FB_DYNAMIC8) return fb_encode_dynamic8(job);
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
  if (weight->format == FB_DYNAMIC8)
    memmove((void*)weight->table, options->levels ? options->levels : signed_map,
            sizeof signed_map);
  float* scales = weight->nested_blocksize ? workspace : (float*)weight->scales;
  const fb_quantize_job job = {context->target, weight, options, values, dtype, scales};
  FB_TRY(encode(&job));
  if (options->not_finite)
    *(int32_t*)options->not_finite = !all_finite(scales, fb_block_count(weight));
  if (weight->nested_blocksize) {
    memcpy((void*)weight->nested_table, signed_map, sizeof signed_map);
    FB_TRY(fb_nest_scales(weight, scales));
  }
  return options->method == FB_SEARCH ? fb_search_4bit(&job) : FB_OK;
}

typedef struct decoding {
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
  fb_decoder_of(job->weight)(job->target, job->weight, first, count,
                             fb_at(job->out, first, job->dtype), job->dtype);
}

fb_status fb_backend_dequantize(const fb_context* context, const fb_weight* weight, void* out,
                                fb_dtype dtype) {
  return fb_parallel(fb_ceil_div(fb_element_count(weight), DECODE_RUN),
                     DECODE_RUN * FB_DECODE_NANOSECONDS, 0, decode_runs,
                     &(decoding){context->target, weight, out, dtype, NULL, 0});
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
      fb_decoder_of(job->weight)(job->target, job->weight, row * cols, cols, out, job->dtype);
    else
      for (int64_t col = 0; col < cols; col++) fb_store(out, col, NAN, job->dtype);
  }
}

fb_status fb_backend_embedding(const fb_context* context, const fb_weight* weight,
                               const void* indices, int index_bytes, int64_t count, void* out,
                               fb_dtype dtype) {
  return fb_parallel(count, (double)weight->cols * FB_DECODE_NANOSECONDS, 0, decode_rows,
                     &(decoding){context->target, weight, out, dtype, indices, index_bytes});
}
