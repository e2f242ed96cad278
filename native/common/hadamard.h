/* The Hadamard transforms around trellis codes. A product with such a weight is one with its bare
 * levels, in float32, between a rotation of x and one of y. So no product kernel knows of them. */
#ifndef FEWBITS_COMMON_ROTATION_H
#define FEWBITS_COMMON_ROTATION_H

#include "common/backend.h"
#include "common/decode.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The elements that a team of threads transforms at once, unless it has room for more. */
enum { FB_ROTATED_AT_ONCE = 4096 };

typedef struct fb_rows {
  const void* address;
  int64_t stride;
  fb_dtype dtype;
} fb_rows;

/* Inwards, `from` is scaled, padded with zeros to whole blocks, and rotated into `to`. Outwards it
 * is rotated, cut to `count` columns, scaled, and added to any `addend`, which may be `to`. */
typedef struct fb_hadamard_job {
  fb_rows from, to, addend;
  int64_t m, count;
  int32_t size; /* of a block */
  bool inwards;
  float gain;
  uintptr_t scales;
  fb_number scale_type;
  int64_t expert_stride; /* of the scales */
  const int32_t* offsets;
  int64_t groups;
} fb_hadamard_job;

/* Decodes the rows that `indices` name, or all if that is null. */
typedef struct fb_rotated_rows {
  fb_weight weight;
  const void* indices;
  int32_t index_bytes;
  int64_t count;
  void* out;
  fb_dtype dtype;
} fb_rotated_rows;

/* Each runs the tasks of hadamard_tasks.h. */
fb_status fb_backend_hadamard(const fb_context* context, const fb_hadamard_job* job);
fb_status fb_backend_decode_rotated(const fb_context* context, const fb_rotated_rows* job);

/* A task takes a stretch of one row. */
enum { FB_ROTATION_STRETCH = 512 };

FB_INLINE int64_t fb_rotation_tasks(const fb_hadamard_job* job) {
  return job->m * fb_ceil_div(job->count, FB_ROTATION_STRETCH);
}

/* A task takes so many rows of one block, given room for `room` elements. */
FB_INLINE int fb_strip_height(const fb_rotated_rows* job, int room) {
  const fb_weight* w = &job->weight;
  return job->indices ? 1 : (int)fb_min(w->format.block_rows, room / w->blocksize);
}

/* And so many columns. A CPU gathers a lone row from longer runs. */
FB_INLINE int fb_strip_width(const fb_rotated_rows* job) {
#ifdef FB_CPU_LIBRARY
  if (job->indices) return 16 * FB_LARGEST_ROTATION;
#endif
  return (int)job->weight.blocksize;
}

FB_INLINE int64_t fb_strip_tasks(const fb_rotated_rows* job, int room) {
  const fb_weight* w = &job->weight;
  const int64_t across = fb_ceil_div(w->cols, fb_strip_width(job));
  if (job->indices) return job->count * across;
  const int64_t rows = fb_section_rows(w);
  return w->rows / rows * fb_ceil_div(rows, fb_strip_height(job, room)) * across;
}

/* Every level is a multiple of the inverse of this, so 128 of them add up exactly in 32 bits. */
#define FB_LEVEL_UNITS 0x1p17f

/* Makes both transforms orthonormal. */
FB_INLINE float fb_rotation_gain(const fb_weight* w) {
  float gain = 1;
  int64_t area = w->format.block_rows * w->blocksize;
  for (; area > 2; area /= 4) gain /= 2;
  return area == 2 ? gain * 0.70710678f : gain;
}

/* For the entry points of the products. `levels` gets the weight of the plan that is returned. */
fb_plan fb_plan_of_levels(const fb_plan* plan, int64_t section, fb_weight* levels);
int64_t fb_rotated_bytes(const fb_plan* plan);
fb_status fb_launch_rotated(const fb_context* context, const fb_kernel* row, const fb_plan* plan,
                            const fb_operands* operands);

#ifdef __cplusplus
}
#endif

#endif
