/* The encoder of GGUF's types: blocks of 16 or 32 under a float16 scale and perhaps a min, or under
 * small integers that a run of 256 elements multiplies by a float16. */
#ifndef FEWBITS_CPU_GGUF_H
#define FEWBITS_CPU_GGUF_H

#include "cpu/pool.h"

enum {
  FB_GGUF_LANES = 16, /* blocks in a task, which are whole runs */
  FB_GGUF_BLOCK = 32  /* elements in a block, at most */
};

typedef struct fb_gguf_job {
  fb_weight weight;
  const void* values;
  fb_dtype dtype;
  bool searches;
  bool is_uneven;              /* the levels are a table's, and else integers */
  float low, high;             /* levels */
  float scale_low, scale_high; /* of a nested scale's integer, and of a min's */
  const float* importance;     /* may be null */
  float largest_importance;
  int32_t* flag; /* gets FB_NOT_FINITE and FB_BEYOND_SCALES */
} fb_gguf_job;

/* Their argument is an fb_gguf_job. All write the same bytes. */
fb_task fb_encode_gguf_scalar, fb_encode_gguf_neon, fb_encode_gguf_avx2, fb_encode_gguf_avx512;

#endif
