#include "cpu/trellis.h"

#include "cpu/floats.h"

#define ROTATE_NANOSECONDS 2.0 /* per element */

void fb_decode_range_trellis(int32_t target, const fb_weight* levels, int64_t first, int64_t count,
                             void* out, fb_dtype dtype) {
  enum { PIECE = 1024 };
  const fb_trellis_kernels* kernels = FB_BEST(target, fb_trellis);
  for (int64_t done = 0; done < count;) {
    const int64_t row = (first + done) / levels->cols, col = (first + done) % levels->cols;
    const int64_t lead = col % FB_TILE;
    const int64_t piece = fb_min(PIECE - lead, fb_min(count - done, levels->cols - col));
    if (dtype == FB_FLOAT32 && !lead && piece % FB_TILE == 0) {
      kernels->levels(levels, row, col, piece, (float*)out + done);
    } else {
      float values[PIECE];
      kernels->levels(levels, row, col - lead, fb_round_up(lead + piece, FB_TILE), values);
      fb_floats_of(target)->narrow(values + lead, NULL, fb_at(out, done, dtype), piece, dtype);
    }
    done += piece;
  }
}

fb_status fb_backend_hadamard(const fb_context* context, const fb_hadamard_job* job) {
  return fb_parallel(fb_rotation_tasks(job), FB_ROTATION_STRETCH * ROTATE_NANOSECONDS,
                     2 * FB_ROTATION_STRETCH * sizeof(float),
                     FB_BEST(context->target, fb_trellis)->rotate, (void*)job);
}

fb_status fb_backend_decode_rotated(const fb_context* context, const fb_rotated_rows* job) {
  const double block = (double)(job->weight.blocksize * job->weight.format.block_rows);
  return fb_parallel(fb_strip_tasks(job, FB_ROTATION_ROOM),
                     block * (job->indices ? FB_DECODE_NANOSECONDS : ROTATE_NANOSECONDS),
                     2 * FB_ROTATION_ROOM * sizeof(float),
                     FB_BEST(context->target, fb_trellis)->decode_strips, (void*)job);
}
