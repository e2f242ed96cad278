#include "cpu/trellis.h"

#define ROTATE_NANOSECONDS 0.3 /* per element */
/* Per register of levels: decoding it, with and without its rounding, and each row of x, which in
 * matmul takes a store too. */
#define EXACT_NANOSECONDS 1.0
#define DECODE_NANOSECONDS 0.6
#define ROW_NANOSECONDS 0.2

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

static bool supports(const fb_problem* p) { return fb_is_trellis(p->weight); }

static int height_of(int64_t m) { return m > 2 ? FB_TRELLIS_ROWS : (int)m; }

static double cost(const fb_problem* p) {
  const bool is_plain = !p->exact && p->weight->format.codes == FB_TRELLIS_MUL1;
  const int64_t rest = p->m % FB_TRELLIS_ROWS;
  const double each =
      (double)fb_ceil_div(p->m, FB_TRELLIS_ROWS) *
          (is_plain ? DECODE_NANOSECONDS : EXACT_NANOSECONDS) +
      (double)(p->m - rest + height_of(rest)) * ROW_NANOSECONDS * (p->product == FB_LINEAR ? 1 : 2);
  return each * (double)p->inputs * (double)p->outputs / fb_floats_of(p->target)->lanes;
}

/* The entry points give it float32, and no bias. */
static fb_status run(const fb_problem* p) {
  const fb_trellis_products* kernels =
      FB_VBMI_OR(p->target, &fb_trellis_products_vbmi, FB_BEST(p->target, fb_trellis_products));
  const size_t tile_bytes = (size_t)height_of(p->m) * FB_MOST_SPREAD * sizeof(float);
  const int64_t items =
      fb_ceil_div(p->outputs / FB_TILE, p->product == FB_LINEAR ? 1 : FB_TRELLIS_STRIP);
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(p->inputs / FB_TILE) * tile_bytes));
  fb_status status = FB_OK;
  for (int64_t row = 0; row < p->m && status == FB_OK; row += FB_TRELLIS_ROWS) {
    const fb_problem some = fb_rows_of(p, row, fb_min(FB_TRELLIS_ROWS, p->m - row));
    fb_trellis_product job = {.problem = &some, .m = height_of(some.m), .x = x};
    kernels->spread(&job);
    status = fb_parallel(items, cost(&some) / (double)items, FB_TRELLIS_STRIP * tile_bytes,
                         kernels->multiply, &job);
  }
  fb_free_aligned(x);
  return status;
}

const fb_multiplier fb_trellis = {supports, cost, run};

fb_status fb_backend_hadamard(const fb_context* context, const fb_hadamard_job* job) {
  return fb_parallel(fb_rotation_tasks(job), FB_ROTATION_STRETCH * ROTATE_NANOSECONDS,
                     2 * FB_ROTATION_STRETCH * sizeof(float),
                     FB_BEST(context->target, fb_trellis)->rotate, (void*)job);
}

fb_status fb_backend_decode_rotated(const fb_context* context, const fb_rotated_rows* job) {
  const double block =
      (double)(fb_min(fb_strip_width(job), job->weight.cols) * job->weight.format.block_rows);
  return fb_parallel(fb_strip_tasks(job, FB_ROTATION_ROOM),
                     block * (job->indices ? FB_DECODE_NANOSECONDS : ROTATE_NANOSECONDS),
                     2 * FB_ROTATION_ROOM * sizeof(float),
                     FB_BEST(context->target, fb_trellis)->decode_strips, (void*)job);
}
