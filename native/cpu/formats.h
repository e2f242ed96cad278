/* The encoders and decoders. With a decoder, dequantize, embedding and the float32 products
 * (linear, matmul, groups) all serve a format. */
#ifndef FEWBITS_CPU_FORMATS_H
#define FEWBITS_CPU_FORMATS_H

#include "common/backend.h"

typedef struct fb_quantize_job {
  int32_t target;
  const fb_weight* weight;
  const fb_quantize_options* options;
  const void* values;
  fb_dtype dtype;
  float* scales; /* for the exact scales: the weight's own, or scratch that is nested afterwards */
} fb_quantize_job;

/* An encoder fills the codes and job->scales of a non-empty weight, using the pool. Any table has
 * been written. A block that holds NaN or infinity must get a scale that is not finite, which is
 * how the caller finds them. */
fb_status fb_encode_4bit(const fb_quantize_job* job);
fb_status fb_encode_dynamic8(const fb_quantize_job* job);
fb_status fb_encode_int8(const fb_quantize_job* job);

/* Improves a weight that has been encoded by absmax, and nested if it is to be. */
fb_status fb_search_4bit(const fb_quantize_job* job);

/* A decoder writes elements [first, first + count) of the flat weight to out[0, count), on the
 * calling thread. The range is not empty and may start and end anywhere, across blocks and rows.
 * The products ask for a few hundred elements at a time, so a call should start quickly. */
typedef void fb_decoder(int32_t target, const fb_weight* weight, int64_t first, int64_t count,
                        void* out, fb_dtype dtype);
fb_decoder fb_decode_range_4bit, fb_decode_range_dynamic8, fb_decode_range_int8,
    fb_decode_range_blocks;

#define FB_DECODE_NANOSECONDS 0.1 /* per element, roughly */

/* The fastest that can read the weight. */
fb_decoder* fb_decoder_of(const fb_weight* weight);

#endif
