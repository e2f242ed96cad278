/* linear on 4-bit weights in 16-bit fixed point. Weights are decoded in registers, and each decode
 * serves a tile of up to eight rows of x. With one row the weight is read once, in order, at memory
 * speed. With more, x is cut to fit the first-level cache and a band of the weight passes over it.
 */
#include "cpu/fixed.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/products.h"

enum {
  BAND = 16,                /* rows of the weight in an item */
  WIDE_BAND = 32,           /* the same, when there are several tiles of x to fetch for each */
  X_CACHE_BYTES = 20 << 10, /* of x in use at a time */
  STREAM_AHEAD = 2048,      /* bytes of prefetch when the weight is read in order */
  STREAM_UNITS = 256,       /* between two rounds of scales, which then overlap the prefetch */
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
  int64_t band;
  int scale_shift;
  char* x;
  atomic_bool unsuitable;
} fixed_job;

typedef struct buffers {
  float partial[FB_FIXED_ROWS * WIDE_BAND * MAX_LANES];
  float sums[WIDE_BAND];
  float scales[];
} buffers;

static const fb_fixed_kernels* kernels_of(int32_t t) {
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

static void unnest(const fb_weight* w, int64_t block, int64_t count, float* restrict out) {
  const fb_stored_float* levels = (const fb_stored_float*)w->nested_table;
  const float offset = *(const fb_stored_float*)w->nested_offset;
  for (const int64_t end = block + count; block < end;) {
    const int64_t run = block / FB_NESTED_BLOCKSIZE;
    const int64_t length = fb_min(end, (run + 1) * FB_NESTED_BLOCKSIZE) - block;
    const float scale = ((const fb_stored_float*)w->nested_scales)[run];
    const uint8_t* codes = (const uint8_t*)w->scales + block;
    for (int64_t i = 0; i < length; i++) out[i] = fb_unnest(levels[codes[i]], scale, offset);
    out += length;
    block += length;
  }
}

/* The scales of some rows as the kernels want them: the stored ones if they will do. */
static const fb_stored_float* find_scales(const fixed_job* job, int64_t row, int64_t rows,
                                          float* buffer) {
  const fb_weight* w = job->problem->weight;
  const int64_t span = FB_UNIT << job->scale_shift, count = rows * job->units >> job->scale_shift;
  const int64_t first = (job->problem->first / FB_UNIT + row * job->units) >> job->scale_shift;
  const int spread = fb_block_shift(w) - __builtin_ctzll((unsigned long long)span);
  const int64_t size = w->nested_blocksize ? 1 : sizeof(float);
  for (int64_t at = 0; at < (count >> spread) * size; at += FB_CACHE_LINE)
    fb_prefetch((const void*)w->scales, ((first + count) >> spread) * size + at);
  if (!spread && !w->nested_blocksize) return (const fb_stored_float*)w->scales + first;
  if (!spread)
    unnest(w, first, count, buffer);
  else
    for (int64_t i = 0; i < count; i++) buffer[i] = fb_stored_scale(w, (first + i) >> spread);
  return buffer;
}

static fb_fixed_tile tile_at(const fixed_job* job, int64_t row, int64_t rows, buffers* b) {
  const fb_problem* p = job->problem;
  const uint8_t* codes = (const uint8_t*)p->weight->codes + (p->first + row * p->inputs) / 2;
  return (fb_fixed_tile){.book = job->book,
                         .codes = codes,
                         .scales = find_scales(job, row, rows, b->scales),
                         .scale_shift = job->scale_shift,
                         .rows = rows,
                         .units = job->units,
                         .row_units = job->units,
                         .x = job->x,
                         .m = tile_height(p, 0),
                         .ahead = (uintptr_t)codes + STREAM_AHEAD,
                         .partial = b->partial,
                         .partial_rows = job->band,
                         .fresh = true};
}

static void finish_tile(const fixed_job* job, int64_t first, int64_t row, int64_t rows,
                        buffers* b) {
  for (int i = 0; i < tile_height(job->problem, first); i++) {
    job->kernels->reduce(b->partial + i * job->band * job->kernels->lanes, rows, b->sums);
    fb_finish(job->problem, b->sums, first + i, row, rows);
  }
}

static void stream_band(const fixed_job* job, int64_t row, int64_t rows, buffers* b) {
  const int64_t group = fb_ceil_div(STREAM_UNITS, job->units);
  for (int64_t done = 0; done < rows; done += group) {
    fb_fixed_tile tile = tile_at(job, row + done, fb_min(group, rows - done), b);
    tile.partial += done * job->kernels->lanes;
    job->kernels->multiply(&tile);
  }
  finish_tile(job, 0, row, rows, b);
}

static void block_band(const fixed_job* job, int64_t row, int64_t rows, buffers* b) {
  const fb_fixed_tile whole = tile_at(job, row, rows, b);
  for (int64_t first = 0; first < job->problem->m; first += FB_FIXED_ROWS) {
    fb_fixed_tile tile = whole;
    tile.m = tile_height(job->problem, first);
    /* An even count, so that no cut falls inside a scale's span. */
    const int64_t chunk = (X_CACHE_BYTES / (tile.m * job->step_bytes) & -2) * job->step_units;
    for (int64_t unit = 0; unit < job->units; unit += chunk) {
      tile.codes = whole.codes + unit * FB_UNIT_BYTES;
      tile.scales = whole.scales + (unit >> job->scale_shift);
      tile.units = fb_min(chunk, job->units - unit);
      tile.x = job->x + first * job->row_bytes + unit / job->step_units * tile.m * job->step_bytes;
      tile.fresh = !unit;
      /* The last tile fetches the next band; the others have nothing to fetch. */
      tile.ahead =
          first + tile.m == job->problem->m
              ? (uintptr_t)whole.codes + (uintptr_t)((job->units + unit) * rows * FB_UNIT_BYTES)
              : (uintptr_t)tile.codes;
      job->kernels->multiply(&tile);
    }
    finish_tile(job, first, row, rows, b);
  }
}

static void multiply_bands(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fixed_job* job = argument;
  const fb_problem* p = job->problem;
  const bool streams =
      p->m == 1 || (p->m <= FB_FIXED_ROWS && p->m * job->row_bytes <= X_CACHE_BYTES);
  for (int64_t row = begin * job->band; row < end * job->band; row += job->band)
    (streams ? stream_band : block_band)(job, row, fb_min(job->band, p->outputs - row), scratch);
}

static bool supports(const fb_problem* p) {
  return kernels_of(p->target) && fb_is_4bit(p->weight->format) && p->product == FB_LINEAR &&
         p->inputs % FB_UNIT == 0 && !p->exact;
}

static double cost(const fb_problem* p) {
  const fb_fixed_kernels* kernels = kernels_of(p->target);
  const double m = (double)p->m, units = (double)p->inputs / FB_UNIT;
  const double per_unit = kernels->decode_nanoseconds * (double)fb_ceil_div(p->m, FB_FIXED_ROWS) +
                          kernels->row_nanoseconds * m;
  return (double)p->outputs * (units * fmax(per_unit, MEMORY_NANOSECONDS) + m * OUTPUT_NANOSECONDS);
}

static fb_status run(const fb_problem* p) {
  fixed_job job = {.problem = p,
                   .kernels = kernels_of(p->target),
                   .book = fb_code_book_of(p->weight->format),
                   .units = p->inputs / FB_UNIT,
                   .band = p->m > FB_FIXED_ROWS ? WIDE_BAND : BAND};
  job.scale_shift = p->weight->blocksize > FB_UNIT && job.units % 2 == 0;
  job.step_units = job.kernels->lanes / 4;
  job.step_bytes = FB_FIXED_REGISTERS * job.step_units * FB_UNIT_BYTES;
  job.row_bytes = fb_ceil_div(job.units, job.step_units) * job.step_bytes;
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(p->m * job.row_bytes)));
  job.x = x;
  fb_status status = fb_parallel(p->m, (double)job.units * PACK_NANOSECONDS, 0, pack_rows, &job);
  const int64_t bands = fb_ceil_div(p->outputs, job.band);
  const size_t scales = (size_t)(fb_min(job.band, p->outputs) * job.units) * sizeof(float);
  if (status == FB_OK && !job.unsuitable)
    status =
        fb_parallel(bands, cost(p) / (double)bands, sizeof(buffers) + scales, multiply_bands, &job);
  free(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}

const fb_multiplier fb_fixed = {supports, cost, run};
