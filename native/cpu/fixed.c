/* linear on 4-bit weights in 16-bit fixed point. Weights are decoded in registers, and each decode
 * serves a tile of up to eight rows of x.
 *
 * With the fewest rows, memory is the limit, and a core draws more of it from several places at
 * once than from one: equal parts of the weight are read side by side. With more rows, x is cut to
 * fit the first-level cache and a band of the weight passes over each cut. */
#include "cpu/fixed.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/products.h"

enum {
  BAND = 32,                /* rows of the weight, in all streams, between two reductions */
  LEAST_BAND = 8,           /* rows in an item, which pay for fetching x */
  X_CACHE_BYTES = 20 << 10, /* of x in use at a time */
  STREAM_AHEAD = 2048,      /* bytes of prefetch in each stream */
  MAX_LANES = 16
};
#define PACK_NANOSECONDS 6.0   /* per unit of x */
#define OUTPUT_NANOSECONDS 1.5 /* per element of y */
#define MEMORY_NANOSECONDS 1.4 /* per unit of the weight */

typedef struct fixed_job {
  const fb_problem* problem;
  const fb_fixed_kernels* kernels;
  const fb_code_book* book;
  int64_t units, step_units, step_bytes, row_bytes; /* the last two of one packed row of x */
  int streams;
  char* x;
  atomic_bool unsuitable;
} fixed_job;

typedef struct buffers {
  float partial[FB_FIXED_ROWS * BAND * MAX_LANES];
  float sums[FB_FIXED_ROWS * BAND];
  float scales[];
} buffers;

const fb_fixed_kernels* fb_fixed_of(int32_t t) {
  const fb_fixed_kernels* arm = FB_I8MM_OR(
      t, &fb_fixed_i8mm, FB_DOTPROD_OR(t, &fb_fixed_dotprod, FB_NEON_OR(t, &fb_fixed_neon, NULL)));
  return FB_VNNI_OR(t, &fb_fixed_vnni,
                    FB_AVX512_OR(t, &fb_fixed_avx512, FB_AVX2_OR(t, &fb_fixed_avx2, arm)));
}

static int tile_height(const fb_problem* p, int64_t first) {
  return (int)fb_min(FB_FIXED_ROWS, p->m - first);
}

static void pack_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  fixed_job* job = argument;
  const fb_problem* p = job->problem;
  for (int64_t i = begin; i < end; i++) {
    const int64_t first = i & -FB_FIXED_ROWS;
    if (!job->kernels->pack(
            job->book, fb_at(p->x, i * p->inputs, p->dtype), job->units, tile_height(p, first),
            job->x + first * job->row_bytes + (i - first) * job->step_bytes, p->dtype))
      job->unsuitable = true;
  }
}

static fb_fixed_rows rows_at(const fb_fixed_kernels* kernels, const fb_weight* w, int64_t element,
                             int64_t rows, int64_t units, float* buffer, bool prefetch) {
  const int shift = w->blocksize > FB_UNIT && w->cols % (2 * FB_UNIT) == 0;
  fb_fixed_rows found = {fb_code_book_of(w),
                         (const uint8_t*)w->parts[FB_CODES] + element / 2,
                         buffer,
                         shift,
                         rows,
                         units};
  const int64_t first = element / FB_UNIT >> shift, count = rows * units >> shift;
  const int spread = fb_block_shift(w) - __builtin_ctz(FB_UNIT) - shift;
  const int64_t size = w->nested_blocksize ? 1 : sizeof(float);
  for (int64_t at = 0; prefetch && at < (count >> spread) * size; at += FB_CACHE_LINE)
    fb_prefetch((const void*)w->parts[FB_SCALES],
                ((first + count) >> spread) * size + at + FB_CACHE_LINE);
  if (!spread && !w->nested_blocksize)
    found.scales = (const fb_stored_float*)w->parts[FB_SCALES] + first;
  else if (!spread)
    kernels->unnest(w, first, count, buffer);
  else
    for (int64_t i = 0; i < count; i++) buffer[i] = fb_stored_scale(w, (first + i) >> spread);
  return found;
}

fb_fixed_rows fb_fixed_rows_at(const fb_fixed_kernels* kernels, const fb_weight* w, int64_t element,
                               int64_t rows, int64_t units, float* buffer) {
  return rows_at(kernels, w, element, rows, units, buffer, true);
}

/* `rows` rows from `row` on for the first stream. Each next stream's are `spacing` further. */
typedef struct band {
  int64_t row, rows, spacing;
} band;

static fb_fixed_tile tile_at(const fixed_job* job, band at, buffers* b) {
  const fb_problem* p = job->problem;
  fb_fixed_rows w[FB_FIXED_STREAMS];
  /* On a Xeon, a burst of prefetches for plain scales holds up the streams of codes. */
  const bool prefetch = p->m > FB_FIXED_FEWEST || p->weight->nested_blocksize || !fb_cpu_is_intel();
  int s = 0;
  do {
    w[s] = rows_at(job->kernels, p->weight, p->first + (at.row + s * at.spacing) * p->inputs,
                   at.rows, job->units, b->scales + s * at.rows * job->units, prefetch);
  } while (++s < job->streams);
  return (fb_fixed_tile){.w = w[0],
                         .units = job->units,
                         .streams = job->streams,
                         .code_spacing = at.spacing * job->units * FB_UNIT_BYTES,
                         .scale_spacing = job->streams > 1 ? w[1].scales - w[0].scales : 0,
                         .x = job->x,
                         .m = tile_height(p, 0),
                         .ahead = (uintptr_t)w[0].codes + STREAM_AHEAD,
                         .partial = b->partial,
                         .fresh = true};
}

static void finish_tile(const fixed_job* job, int64_t first, band at, buffers* b) {
  const int m = tile_height(job->problem, first);
  job->kernels->reduce(b->partial, job->streams * m * at.rows, b->sums);
  for (int s = 0; s < job->streams; s++)
    for (int i = 0; i < m; i++)
      fb_finish(job->problem, b->sums + (s * m + i) * at.rows, first + i, at.row + s * at.spacing,
                at.rows);
}

static void multiply_band(const fixed_job* job, band at, buffers* b) {
  const fb_fixed_tile whole = tile_at(job, at, b);
  for (int64_t first = 0; first < job->problem->m; first += FB_FIXED_ROWS) {
    fb_fixed_tile tile = whole;
    tile.m = tile_height(job->problem, first);
    const bool cut = job->problem->m > FB_FIXED_FEWEST;
    /* An even count, so that no cut falls inside a scale's span. */
    const int64_t chunk =
        !cut ? job->units : (X_CACHE_BYTES / (tile.m * job->step_bytes) & -2) * job->step_units;
    for (int64_t unit = 0; unit < job->units; unit += chunk) {
      tile.w.codes = whole.w.codes + unit * FB_UNIT_BYTES;
      tile.w.scales = whole.w.scales + (unit >> whole.w.scale_shift);
      tile.units = fb_min(chunk, job->units - unit);
      tile.x = job->x + first * job->row_bytes + unit / job->step_units * tile.m * job->step_bytes;
      tile.fresh = !unit;
      /* The last tile fetches the next band; the others have nothing to fetch. */
      if (cut)
        tile.ahead = first + tile.m == job->problem->m
                         ? (uintptr_t)whole.w.codes +
                               (uintptr_t)((job->units + unit) * at.rows * FB_UNIT_BYTES)
                         : (uintptr_t)tile.w.codes;
      job->kernels->multiply(&tile);
    }
    finish_tile(job, first, at, b);
  }
}

static int64_t item_rows(const fixed_job* job) { return LEAST_BAND / job->streams; }

static void multiply_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fixed_job* job = argument;
  const fb_problem* p = job->problem;
  const int64_t spacing = p->outputs / job->streams, height = BAND / job->streams;
  const int64_t last = fb_min(spacing, end * item_rows(job));
  for (int64_t row = begin * item_rows(job); row < last; row += height)
    multiply_band(job, (band){row, fb_min(height, last - row), spacing}, scratch);
  /* The rows left over go to every stream at once. */
  if (!begin && p->outputs % job->streams)
    multiply_band(job, (band){job->streams * spacing, p->outputs % job->streams, 0}, scratch);
}

static bool supports(const fb_problem* p) {
  return fb_fixed_of(p->target) && fb_has_code_book(p->weight) && p->product == FB_LINEAR &&
         p->inputs % FB_UNIT == 0 && !p->exact;
}

static double cost(const fb_problem* p) {
  const fb_fixed_kernels* kernels = fb_fixed_of(p->target);
  const double m = (double)p->m, units = (double)p->inputs / FB_UNIT;
  const double per_unit = kernels->decode_nanoseconds * (double)fb_ceil_div(p->m, FB_FIXED_ROWS) +
                          kernels->row_nanoseconds * m;
  return (double)p->outputs * (units * fmax(per_unit, MEMORY_NANOSECONDS) + m * OUTPUT_NANOSECONDS);
}

static fb_status run(const fb_problem* p) {
  fixed_job job = {.problem = p,
                   .kernels = fb_fixed_of(p->target),
                   .book = fb_code_book_of(p->weight),
                   .units = p->inputs / FB_UNIT};
  job.streams = p->m <= FB_FIXED_FEWEST ? job.kernels->fewest_streams : job.kernels->streams;
  job.step_units = job.kernels->lanes / 4;
  job.step_bytes = FB_FIXED_REGISTERS * job.step_units * FB_UNIT_BYTES;
  job.row_bytes = fb_ceil_div(job.units, job.step_units) * job.step_bytes;
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(p->m * job.row_bytes)));
  job.x = x;
  fb_status status = fb_parallel(p->m, (double)job.units * PACK_NANOSECONDS, 0, pack_rows, &job);
  const int64_t items = fb_max(1, fb_ceil_div(p->outputs / job.streams, item_rows(&job)));
  const size_t scales =
      (size_t)(fb_min(BAND, job.streams * p->outputs) * job.units) * sizeof(float);
  if (status == FB_OK && !job.unsuitable)
    status =
        fb_parallel(items, cost(p) / (double)items, sizeof(buffers) + scales, multiply_items, &job);
  fb_free_aligned(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}

const fb_multiplier fb_fixed = {supports, cost, run};
