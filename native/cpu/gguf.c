/* Checks a description against what generic/gguf.h can write, and spreads its blocks. */
#include "cpu/gguf.h"

#include "common/encode.h"
#include "cpu/targets.h"

enum { RUN = 256 };

#define ABSMAX_NANOSECONDS 2.0 /* per element */
#define SEARCH_NANOSECONDS 10.0

static bool is_gguf(const fb_weight* w, const fb_quantize_options* options) {
  const fb_format* f = &w->format;
  const fb_number bytes = f->mins ? FB_U8 : FB_I8;
  const bool has_codes = options->code_bits > 4
                             ? options->code_bits <= 8 && f->codes == bytes
                             : options->code_bits > 1 && f->codes == FB_LOW_NIBBLE_FIRST;
  const bool has_scales = f->nested == FB_ABSENT
                              ? f->scales == FB_F16 && w->cols % w->blocksize == 0
                              : f->nested == FB_F16 && f->scales == bytes && !f->nested_divides &&
                                    options->scale_bits > 1 && options->scale_bits <= 8 &&
                                    w->blocksize * w->nested_blocksize == RUN && w->cols % RUN == 0;
  return (w->blocksize == 16 || w->blocksize == FB_GGUF_BLOCK) && has_codes && has_scales &&
         !f->flat && !f->permuted && !f->zero_points && f->block_rows == 1 && f->gain == 1;
}

fb_status fb_encode_gguf(const fb_context* context, const fb_weight* weight,
                         const fb_quantize_options* options, const void* values, fb_dtype dtype) {
  if (!weight->blocksize || !is_gguf(weight, options))
    return fb_fail(FB_UNSUPPORTED, "this format is none of GGUF's that can be written");
  const fb_format* f = &weight->format;
  const int codes = 1 << options->code_bits,
            scales = weight->nested_blocksize ? 1 << options->scale_bits : 0;
  int32_t unread;
  fb_gguf_job job = {.weight = *weight,
                     .values = values,
                     .dtype = dtype,
                     .searches = options->method == FB_SEARCH,
                     .scale_low = f->mins ? 0 : (float)(-scales / 2),
                     .scale_high = (float)((f->mins ? scales : scales / 2) - 1),
                     .importance = (const float*)options->importance,
                     .flag = options->not_finite ? (int32_t*)options->not_finite : &unread};
  if (fb_is_4bit(weight)) {
    job.low = f->levels[0], job.high = f->levels[codes - 1];
    job.is_uneven = job.high - job.low != (float)(codes - 1);
  } else { /* llama.cpp's kernels negate a byte, which -128 would not survive */
    job.low = f->mins ? 0 : (float)fb_max(-codes / 2, -127);
    job.high = (float)((f->mins ? codes : codes / 2) - 1);
  }
  for (int64_t col = 0; job.importance && col < weight->cols; col++)
    job.largest_importance = fb_larger(job.importance[col], job.largest_importance);
  if (!(job.largest_importance > 0)) job.importance = NULL;
  *job.flag = 0;
  const double each = job.searches ? SEARCH_NANOSECONDS : ABSMAX_NANOSECONDS;
  return fb_parallel(fb_ceil_div(fb_element_count(weight) / weight->blocksize, FB_GGUF_LANES),
                     each * (double)(FB_GGUF_LANES * weight->blocksize), 0,
                     FB_BEST(context->target, fb_encode_gguf), &job);
}
