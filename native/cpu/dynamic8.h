/* The kernels of blockwise 8-bit codes. */
#ifndef FEWBITS_CPU_DYNAMIC8_H
#define FEWBITS_CPU_DYNAMIC8_H

#include "common/nearest.h"
#include "cpu/formats.h"

typedef struct fb_encoding8 {
  const fb_quantize_job* job;
  fb_ranking ranking;
  uint32_t buckets[FB_BUCKETS];
} fb_encoding8;

typedef struct fb_dynamic8_kernels {
  void (*encode)(const fb_encoding8* encoding, int64_t first_block, int64_t end_block);
  void (*decode)(const fb_weight* weight, int64_t first, int64_t count, void* out, fb_dtype dtype);
} fb_dynamic8_kernels;

extern const fb_dynamic8_kernels fb_dynamic8_scalar, fb_dynamic8_neon, fb_dynamic8_avx2,
    fb_dynamic8_avx512;

#endif
