/* GEMV: linear in 16-bit fixed point. Weights are decoded in registers, and each decode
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
  LEAST_BAND = 8,           /* rows in an item, which pay for fetching x */
  X_CACHE_BYTES = 20 << 10, /* of x in use at a time */
  LOADED_SCALES = 512,      /* for each stream at a time, with the fewest rows */
  STREAM_AHEAD = 2048,      /* bytes of prefetch in each stream */
  MAX_LANES = 16
};
#define PACK_NANOSECONDS 6.0   /* per unit of x */
#define OUTPUT_NANOSECONDS 1.5 /* per element of y */
#define MEMORY_NANOSECONDS 1.4 /* per unit of nibbles */

typedef struct fixed_job {
  const fb_problem* problem;
  const fb_fixed_kernels* kernels;
  fb_fixed_format format;
  int64_t units, step_units, step_bytes, row_bytes; /* the last two of one packed row of x */
  int64_t scales, sum_stride;                       /* of one row */
  int64_t loaded_rows; /* of each stream, whose scales are held at a time */
  int64_t items;
  int streams;
  char* x;
  float* x_sums;
  atomic_bool unsuitable;
} fixed_job;

typedef struct buffers {
  float partial[FB_FIXED_ROWS * FB_FIXED_BAND * MAX_LANES];
  float sums[FB_FIXED_ROWS * FB_FIXED_BAND];
  float scales[]; /* and then the offsets, and any widened codes */
} buffers;

static int tile_height(const fb_problem* p, int64_t first) {
  return (int)fb_min(FB_FIXED_ROWS, p->m - first);
}

static void pack_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  fixed_job* job = argument;
  const fb_problem* p = job->problem;
  for (int64_t i = begin; i < end; i++) {
    const int64_t first = i & -FB_FIXED_ROWS;
    float* sums = job->x_sums + i * job->sum_stride;
    memset(sums, 0, (size_t)job->sum_stride * sizeof *sums);
    if (!job->kernels->pack(
            &job->format, fb_at(p->x, i * p->inputs, p->dtype), job->units, tile_height(p, first),
            job->x + first * job->row_bytes + (i - first) * job->step_bytes, sums, p->dtype))
      job->unsuitable = true;
  }
}

/* `rows` rows from `row` on for the first stream. Each next stream's are `spacing` further. */
typedef struct band {
  int64_t row, rows, spacing;
} band;

FB_SPECIALISED fb_fixed_tile tile_at(const fixed_job* job, band at, buffers* b) {
  const fb_problem* p = job->problem;
  fb_fixed_rows w[FB_FIXED_STREAMS];
  /* On a Xeon or a Zen 3, a burst of prefetches for plain scales holds up the streams of codes. */
  const bool prefetch =
      job->format.scales_are_ready && (p->m > FB_FIXED_FEWEST || fb_cpu_core() == FB_OTHER_CORE);
  const int64_t size = at.rows * p->inputs,
                room = job->streams * at.rows * job->scales + FB_SCALE_SLACK;
  /* With fewer byte codes in flight, Zen 4 is a tenth faster, and Zen 5 a quarter slower. */
  const bool is_near = fb_has_bytes(job->format.geometry) && fb_cpu_core() == FB_BEFORE_ZEN_5;
  const bool widens = fb_is_narrow(p->weight);
  const int64_t row_bytes = fb_code_bytes(job->format.geometry, job->units);
  uint8_t* widened = (uint8_t*)(b->scales + 2 * room);
  int s = 0;
  do {
    const int64_t first = p->first + (at.row + s * at.spacing) * p->inputs;
    float* scales = b->scales + s * at.rows * job->scales;
    if (prefetch) fb_prefetch_scales(p->weight, first + size, size);
    w[s] = fb_fixed_rows_at(&job->format, first, at.rows, job->units, scales, scales + room,
                            widened + s * at.rows * row_bytes);
  } while (++s < job->streams);
  return (fb_fixed_tile){
      .w = w[0],
      .units = job->units,
      .streams = job->streams,
      .code_spacing = (widens ? at.rows : at.spacing) * row_bytes,
      .scale_spacing = job->streams > 1 ? w[1].scales - w[0].scales : 0,
      .x = job->x,
      .m = tile_height(p, 0),
      .x_sums = job->format.has_offsets ? job->x_sums : NULL,
      .sum_stride = job->sum_stride,
      .ahead = (uintptr_t)w[0].codes + (uintptr_t)(STREAM_AHEAD / (is_near ? job->streams : 1)),
      .partial = b->partial,
      .fresh = true};
}

/* A short band reduces the stale registers between its parts too, and leaves those sums unread. */
FB_SPECIALISED void finish_tile(const fixed_job* job, int64_t first, band at, buffers* b) {
  const int m = tile_height(job->problem, first);
  const int height = FB_FIXED_BAND / job->streams;
  job->kernels->reduce(b->partial, m * FB_FIXED_BAND, b->sums);
  for (int s = 0; s < job->streams; s++)
    for (int i = 0; i < m; i++)
      fb_finish(job->problem, b->sums + (s * m + i) * height, first + i, at.row + s * at.spacing,
                at.rows);
}

/* For the fewest rows of x. */
FB_SPECIALISED void stream_band(const fixed_job* job, band at, buffers* b) {
  for (int64_t done = 0; done < at.rows; done += job->loaded_rows) {
    const band part = {at.row + done, fb_min(job->loaded_rows, at.rows - done), at.spacing};
    fb_fixed_tile tile = tile_at(job, part, b);
    tile.partial += done * job->kernels->lanes;
    job->kernels->multiply[job->format.geometry](&tile);
  }
  finish_tile(job, 0, at, b);
}

/* For more. */
FB_SPECIALISED void cut_band(const fixed_job* job, band at, buffers* b) {
  const fb_fixed_tile whole = tile_at(job, at, b);
  const fb_geometry g = job->format.geometry;
  for (int64_t first = 0; first < job->problem->m; first += FB_FIXED_ROWS) {
    fb_fixed_tile tile = whole;
    tile.m = tile_height(job->problem, first);
    tile.x_sums = NULL; /* until the last cut */
    /* No cut falls inside a quad, nor therefore inside a scale's span. */
    const int64_t chunk = (X_CACHE_BYTES / (tile.m * job->step_bytes) & -FB_QUAD) * job->step_units;
    for (int64_t unit = 0; unit < job->units; unit += chunk) {
      tile.w.codes = whole.w.codes + fb_code_bytes(g, unit);
      tile.w.scales = whole.w.scales + fb_scale_count(g, unit);
      tile.units = fb_min(chunk, job->units - unit);
      tile.x = job->x + first * job->row_bytes + unit / job->step_units * tile.m * job->step_bytes;
      tile.fresh = !unit;
      if (whole.x_sums && unit + chunk >= job->units)
        tile.x_sums = whole.x_sums + first * job->sum_stride;
      /* The last tile fetches the next band; the others have nothing to fetch. */
      tile.ahead = first + tile.m == job->problem->m
                       ? (uintptr_t)whole.w.codes +
                             (uintptr_t)(fb_code_bytes(g, job->units + unit) * at.rows)
                       : (uintptr_t)tile.w.codes;
      job->kernels->multiply[g](&tile);
    }
    finish_tile(job, first, at, b);
  }
}

/* A struct that is passed in memory would wait for the stores that made it. */
static void multiply_band(const fixed_job* job, int64_t row, int64_t rows, int64_t spacing,
                          buffers* b) {
  const band at = {row, rows, spacing};
  if (job->problem->m <= FB_FIXED_FEWEST)
    stream_band(job, at, b);
  else
    cut_band(job, at, b);
}

static int64_t item_rows(const fixed_job* job) { return LEAST_BAND / job->streams; }

static void multiply_own(const fixed_job* job, int64_t begin, int64_t end, void* scratch) {
  const fb_problem* p = job->problem;
  const int64_t spacing = p->outputs / job->streams, height = FB_FIXED_BAND / job->streams;
  const int64_t last = fb_min(spacing, end * item_rows(job));
  for (int64_t row = begin * item_rows(job); row < last; row += height)
    multiply_band(job, row, fb_min(height, last - row), spacing, scratch);
  /* The rows left over go to every stream at once. */
  if (!begin && p->outputs % job->streams)
    multiply_band(job, job->streams * spacing, p->outputs % job->streams, 0, scratch);
}

/* The items of siblings follow one another, as their jobs do. */
static void multiply_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  for (const fixed_job* job = argument; end > 0; begin -= job->items, end -= job->items, job++)
    if (begin < job->items) multiply_own(job, fb_max(begin, 0), fb_min(end, job->items), scratch);
}

static bool supports(const fb_problem* p) {
  return p->product == FB_LINEAR && !p->exact && fb_fixed_of(p->target, p->weight, FB_LINEAR);
}

static double cost_with(const fb_problem* p, const fb_fixed_kernels* kernels, fb_geometry g) {
  const double m = (double)p->m, units = (double)p->inputs / FB_UNIT;
  const double memory = MEMORY_NANOSECONDS * (fb_has_bytes(g) ? 2 : 1);
  const double work = kernels->nanoseconds(g, p->inputs / FB_UNIT, p->m);
  const double widening = fb_widening_nanoseconds(p->weight) * (double)p->inputs;
  return (double)p->outputs * (fmax(work, units * memory) + widening + m * OUTPUT_NANOSECONDS);
}

static double cost(const fb_problem* p) {
  return cost_with(p, fb_fixed_of(p->target, p->weight, FB_LINEAR), fb_geometry_of(p->weight));
}

/* With the fewest rows, loaded scales should stay in the first-level cache. Fewer at a time would
 * lose more to the loader's calls. */
static int64_t loaded_rows(const fixed_job* job) {
  const int64_t most = FB_FIXED_BAND / job->streams;
  if (job->format.scales_are_ready || job->problem->m > FB_FIXED_FEWEST) return most;
  return fb_max(1, fb_min(most, LOADED_SCALES / job->scales));
}

static fb_status run(const fb_problem* p) {
  fixed_job job = {.problem = p,
                   .kernels = fb_fixed_of(p->target, p->weight, FB_LINEAR),
                   .units = p->inputs / FB_UNIT};
  job.streams = p->m <= FB_FIXED_FEWEST ? job.kernels->fewest_streams : job.kernels->streams;
  job.step_units = job.kernels->lanes / 4;
  job.step_bytes = FB_FIXED_REGISTERS * job.step_units * FB_UNIT_BYTES;
  job.row_bytes = fb_ceil_div(job.units, job.step_units) * job.step_bytes;
  fb_describe_fixed(p->target, job.kernels, p->weight, &job.format);
  job.scales = fb_scale_count(job.format.geometry, job.units);
  job.sum_stride = job.format.has_offsets ? fb_round_up(job.scales, MAX_LANES) : 0;
  job.loaded_rows = loaded_rows(&job);
  void* x;
  FB_TRY(fb_allocate_aligned(
      &x, (size_t)(p->m * (job.row_bytes + job.sum_stride * (int64_t)sizeof(float)))));
  job.x = x;
  job.x_sums = (float*)(job.x + p->m * job.row_bytes);
  fb_status status = fb_parallel(p->m, (double)job.units * PACK_NANOSECONDS, 0, pack_rows, &job);
  fixed_job jobs[1 + FB_MOST_SIBLINGS], *next = jobs;
  int64_t items = 0;
  double nanoseconds = 0;
  for (const fb_problem* each = p; each; each = each->next, next++) {
    *next = job, next->problem = each, next->format.weight = each->weight;
    items += next->items = fb_max(1, fb_ceil_div(each->outputs / job.streams, item_rows(&job)));
    nanoseconds += cost_with(each, job.kernels, job.format.geometry);
  }
  const int64_t held_rows = p->next ? job.loaded_rows : fb_min(job.loaded_rows, p->outputs);
  const size_t scales =
      (size_t)(job.streams * held_rows * job.scales + FB_SCALE_SLACK) * 2 * sizeof(float);
  const size_t codes = fb_is_narrow(p->weight)
                           ? (size_t)(FB_FIXED_BAND * fb_code_bytes(job.format.geometry, job.units))
                           : 0;
  if (status == FB_OK && !job.unsuitable)
    status = fb_parallel(items, nanoseconds / (double)items, sizeof(buffers) + scales + codes,
                         multiply_items, jobs);
  fb_free_aligned(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}

const fb_multiplier fb_fixed = {supports, cost, run};
