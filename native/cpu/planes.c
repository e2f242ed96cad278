/* GEMV and small GEMM for narrow codes: linear on bytes, with x in 16-bit fixed point. Planes are
 * expanded in registers. A grid has a kernel for one row on x86, and is otherwise first widened to
 * nibbles in cache.
 *
 * As in fixed.c, equal parts of the weight are read side by side. A tile has rows of each. */
#include "cpu/planes.h"

#include <stdatomic.h>

#include "cpu/fixed.h"
#include "cpu/products.h"

enum {
  BAND = 16,           /* rows of each stream that are finished at a time */
  ITEM = 2,            /* and that a thread takes, at least */
  LOADED_SCALES = 512, /* for each stream at a time */
  MOST_STEP = 256,
  RUN = 256 /* columns of a k-quant's factor */
};
#define PACK_NANOSECONDS 0.1   /* per element of x */
#define OUTPUT_NANOSECONDS 1.5 /* per element of y */

typedef struct planes_job {
  const fb_problem* problem;
  const fb_planes_kernels* kernels;
  fb_planes_format format;
  int shift;
  int64_t row_bytes;             /* of one packed row of x */
  int64_t loaded_rows;           /* of each stream, whose scales are held at a time */
  int64_t scale_room, code_room; /* for each stream: floats, and bytes */
  char* x;
  atomic_bool unsuitable;
} planes_job;

typedef struct buffers {
  float sums[FB_PLANES_ROWS * FB_PLANES_STREAMS * BAND];
  float scales[]; /* and offsets, of each stream in turn. Then the room for each one's codes */
} buffers;

static bool is_nested(const fb_weight* w, int bits) {
  const fb_format* f = &w->format;
  const fb_nesting usual = fb_planes_nesting(bits);
  return bits > 1 && bits < 7 && f->scales == usual.type && w->blocksize == usual.blocksize &&
         f->nested == FB_F16 && w->blocksize * w->nested_blocksize == RUN && w->cols % RUN == 0 &&
         !f->nested_divides && !f->zero_points && !f->mins == (usual.type == FB_I8);
}

/* Whether a flag negates each level of a grid, or in IQ1 shifts them all alike. */
static bool has_plain_flags(const fb_weight* w) {
  const fb_grid_type type = fb_grid_type_of(w->format.codes);
  const float *plain = w->format.levels, *flagged = plain + FB_LEVELS_4BIT / 2;
  for (int rank = 0; rank < (type.rows_in_word == 2 ? 8 : 3); rank++)
    if (flagged[rank] !=
        (type.signs.bits == 1 ? plain[rank] + flagged[0] - plain[0] : -plain[rank]))
      return false;
  return true;
}

/* Null unless these codes have a kernel of their own. */
static const fb_planes_kernels* own_kernels(int32_t t, const fb_weight* w, int64_t m) {
  if (fb_is_grid(w)) {
    /* AVX-512 permutes all but the largest grid's rows in registers, which is slower on the Xeons
     * that have AMX. */
    const bool permutes =
        t == FB_AVX512 && w->format.codes != FB_IQ1_S && w->format.codes != FB_IQ1_M;
    return m > 1 || permutes || !has_plain_flags(w) ? NULL
                                                    : FB_AVX2_OR(t, &fb_planes_grids_avx2, NULL);
  }
  const int bits = fb_is_4bit(w) ? 4 : w->format.bits;
  const bool counts = w->format.levels[0] == 0 && w->format.levels[1] == 1;
  const bool is_k_quant = m == 1 && counts && is_nested(w, bits);
  const bool is_ternary = w->blocksize == RUN && w->format.scales == FB_F16 && !w->format.nested &&
                          w->cols % RUN == 0 && !fb_has_offsets(w);
  if (t != FB_AVX2) return NULL;
  if (bits == 2 && (is_k_quant || is_ternary)) return FB_AVX2_OR(t, &fb_planes_two_bits_avx2, NULL);
  return is_k_quant && (bits == 4 || bits == 5) ? FB_AVX2_OR(t, &fb_planes_k_quants_avx2, NULL)
                                                : NULL;
}

static const fb_planes_kernels* kernels_of(const fb_problem* p) {
  const int32_t t = p->target;
  const fb_planes_kernels* own = own_kernels(t, p->weight, p->m);
  if (own) return own;
  const fb_planes_kernels* arm =
      FB_DOTPROD_OR(t, &fb_planes_dotprod, FB_NEON_OR(t, &fb_planes_neon, NULL));
  const fb_planes_kernels* narrower =
      FB_AVXVNNI_OR(t, &fb_planes_avxvnni, FB_AVX2_OR(t, &fb_planes_avx2, arm));
  return FB_VNNI_OR(t, &fb_planes_vnni, FB_AVX512_OR(t, &fb_planes_avx512, narrower));
}

/* False unless the codes are narrow and their levels fit in 7 bits, or they are Q4_K's. */
static bool describe(const fb_weight* w, fb_planes_format* f) {
  const float* levels = w->format.levels;
  if (!fb_is_grid(w)) {
    const int bits = fb_is_4bit(w) ? 4 : w->format.bits;
    *f = (fb_planes_format){bits, is_nested(w, bits), levels[0], levels[1] - levels[0],
                            {0},  FB_ABSENT,          NULL};
    return w->format.codes == FB_PLANES || (w->format.codes == FB_LOW_NIBBLE_FIRST &&
                                            !w->format.flat && f->is_nested && fb_counts(w));
  }
  const float one = fb_whole_one(w, 63);
  if (one == 0) return false;
  *f = (fb_planes_format){4, false, levels[0], 1 / one, {0}, w->format.codes, NULL};
  for (int code = 0; code < FB_LEVELS_4BIT; code++) f->lowest = fminf(f->lowest, levels[code]);
  for (int code = 0; code < FB_LEVELS_4BIT; code++)
    f->bytes[code] = (uint8_t)((levels[code] - f->lowest) * one);
  return true;
}

/* The largest grain that the blocks and a step allow. */
static int grain_shift(const fb_weight* w, int64_t step) {
  if (fb_is_grid(w)) return fb_grain_shift(w);
  return __builtin_ctzll((unsigned long long)(fb_min(w->blocksize, w->cols) | w->cols | step));
}

static int tile_height(const fb_problem* p, int64_t first) {
  return (int)fb_min(FB_PLANES_ROWS, p->m - first);
}

static void pack_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  planes_job* job = argument;
  const fb_problem* p = job->problem;
  for (int64_t i = begin; i < end; i++) {
    const int64_t first = i & -FB_PLANES_ROWS;
    if (!job->kernels->pack(
            &job->format, fb_at(p->x, i * p->inputs, p->dtype), p->inputs, tile_height(p, first),
            job->x + first * job->row_bytes + (i - first) * job->kernels->step_bytes, p->dtype))
      job->unsuitable = true;
  }
}

/* Widens the float16 numbers that each serve a run, and fetches the next ones. */
static void load_factors(const fb_problem* p, fb_part part, int64_t first, int64_t size,
                         float* out) {
  const char* halves = (const char*)p->weight->parts[part] + first / RUN * 2;
  for (int64_t at = 0; at <= size / RUN * 2; at += FB_CACHE_LINE)
    fb_prefetch(halves, size / RUN * 2 + at);
  fb_floats_of(p->target)->widen(halves, out, size / RUN, FB_FLOAT16);
}

/* Readies `count` rows from element `first` on. A step that would read past the weight's end gets
 * a copy of their codes. */
static fb_planes_rows rows_at(const planes_job* job, int64_t first, int64_t count, float* scales,
                              uint8_t* room) {
  const fb_problem* p = job->problem;
  const fb_weight* w = p->weight;
  const int64_t size = count * p->inputs;
  float* offsets = scales + job->scale_room;
  fb_planes_rows row = {{room, room, room}, {scales, scales}, {offsets, offsets}};
  if (job->kernels->tabulate) {
    row.planes[0] = fb_grid_block(w, fb_grid_type_of(w->format.codes), first);
    load_factors(p, FB_SCALES, first, size, scales);
    return row;
  }
  if (fb_is_grid(w)) FB_BEST(p->target, fb_widen_codes)(w, first, size, room);
  if (job->format.is_nested) {
    const int64_t byte = first >> fb_planes_nesting(job->format.bits).byte_shift;
    row.scales.values = (const char*)w->parts[FB_SCALES] + byte;
    load_factors(p, FB_NESTED_SCALES, first, size, scales);
    if (w->format.mins) {
      row.offsets.values = (const char*)w->parts[FB_MINS] + byte;
      load_factors(p, FB_NESTED_MINS, first, size, offsets);
    }
  } else {
    fb_load_scales(p->target, w,
                   &(fb_scale_request){first >> job->shift, size >> job->shift, job->shift, true,
                                       scales, offsets});
  }
  if (fb_is_grid(w)) return row;
  const bool is_copied = p->inputs % MOST_STEP && first + size + MOST_STEP > fb_element_count(w);
  for (int width = 1, bits = job->format.bits; width <= 4; width *= 2) {
    if (!(bits & width)) continue;
    const uint8_t* plane = (const uint8_t*)w->parts[fb_plane_part(bits, width)] + first * width / 8;
    row.planes[width / 2] =
        is_copied ? memcpy(room + size * (width - 1) / 8, plane, (size_t)(size * width / 8))
                  : plane;
  }
  return row;
}

/* `rows` rows from `row` on for the first stream. Each next stream's are `spacing` further. */
static void multiply_band(const planes_job* job, int64_t row, int64_t rows, int64_t spacing,
                          buffers* b) {
  const fb_problem* p = job->problem;
  const int streams = job->kernels->streams;
  uint8_t* room = (uint8_t*)(b->scales + 2 * streams * job->scale_room);
  fb_planes_tile tile = {.format = &job->format,
                         .cols = p->inputs,
                         .shift = job->shift,
                         .has_offsets = fb_has_offsets(p->weight),
                         .sum_stride = BAND};
  for (int64_t first = 0; first < p->m; first += FB_PLANES_ROWS) {
    tile.m = tile_height(p, first);
    tile.x = job->x + first * job->row_bytes;
    for (int64_t done = 0; done < rows; done += tile.rows) {
      tile.rows = fb_min(job->loaded_rows, rows - done);
      for (int s = 0; s < streams; s++)
        tile.w[s] = rows_at(job, p->first + (row + s * spacing + done) * p->inputs, tile.rows,
                            b->scales + 2 * s * job->scale_room, room + s * job->code_room);
      tile.sums = b->sums + done;
      job->kernels->multiply(&tile);
    }
    for (int i = 0; i < tile.m; i++)
      for (int s = 0; s < streams; s++)
        fb_finish(p, b->sums + (i * streams + s) * BAND, first + i, row + s * spacing, rows);
  }
}

static void multiply_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  const planes_job* job = argument;
  const int64_t streams = job->kernels->streams, spacing = job->problem->outputs / streams;
  const int64_t last = fb_min(spacing, end * ITEM), rest = job->problem->outputs % streams;
  for (int64_t row = begin * ITEM; row < last; row += BAND)
    multiply_band(job, row, fb_min(BAND, last - row), spacing, scratch);
  /* The rows left over go to every stream at once. */
  if (!begin && rest) multiply_band(job, streams * spacing, rest, 0, scratch);
}

static bool supports(const fb_problem* p) {
  const fb_weight* w = p->weight;
  fb_planes_format unused;
  /* On Q4_K's nibbles, fixed.c is faster with more rows, and on Arm. */
  const int most_nibble_rows = p->target >= FB_AVX512 ? FB_FIXED_FEWEST : p->target == FB_AVX2;
  if (!fb_is_narrow(w) && p->m > most_nibble_rows) return false;
  return p->product == FB_LINEAR && !p->exact && kernels_of(p) &&
         fb_grain_shift(w) >= FB_SHIFT_16 && w->format.gain == 1 && describe(w, &unused);
}

static double cost(const fb_problem* p) {
  const fb_planes_kernels* k = kernels_of(p);
  const double m = (double)p->m, decodes = (double)fb_ceil_div(p->m, FB_PLANES_ROWS);
  const double widening =
      fb_is_grid(p->weight) && !k->tabulate ? MOST_STEP * fb_widening_nanoseconds(p->weight) : 0;
  const double each = decodes * (k->decode_nanoseconds + widening) + m * k->row_nanoseconds;
  const double blocks = (double)fb_round_up(p->inputs, k->step) / MOST_STEP;
  return (double)p->outputs * (blocks * each + m * OUTPUT_NANOSECONDS);
}

static fb_status run(const fb_problem* p) {
  planes_job job = {.problem = p, .kernels = kernels_of(p)};
  const int64_t step = job.kernels->step, streams = job.kernels->streams;
  describe(p->weight, &job.format);
  job.shift = grain_shift(p->weight, step);
  job.row_bytes = fb_ceil_div(p->inputs, step) * job.kernels->step_bytes;
  const bool is_read_as_stored = job.format.is_nested || job.kernels->tabulate;
  const int64_t scales = is_read_as_stored ? p->inputs / RUN : p->inputs >> job.shift;
  job.loaded_rows = fb_max(1, fb_min(BAND, LOADED_SCALES / scales));
  job.scale_room = fb_round_up(job.loaded_rows * scales + FB_SCALE_SLACK, FB_SCALE_SLACK);
  job.code_room =
      is_read_as_stored ? 0 : fb_round_up(job.loaded_rows * p->inputs + MOST_STEP, FB_CACHE_LINE);
  const size_t scratch =
      sizeof(buffers) +
      (size_t)(streams * (2 * job.scale_room * (int64_t)sizeof(float) + job.code_room));
  const int64_t items = fb_max(1, fb_ceil_div(p->outputs / streams, ITEM));
  const int64_t table_bytes = job.kernels->tabulate ? FB_PLANES_TABLE_BYTES : 0;
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(table_bytes + p->m * job.row_bytes)));
  job.format.table = x, job.x = (char*)x + table_bytes;
  if (table_bytes) job.kernels->tabulate(&job.format, x);
  fb_status status = fb_parallel(p->m, (double)p->inputs * PACK_NANOSECONDS, 0, pack_rows, &job);
  if (status == FB_OK && !job.unsuitable)
    status = fb_parallel(items, cost(p) / (double)items, scratch, multiply_items, &job);
  fb_free_aligned(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}

const fb_multiplier fb_planes = {supports, cost, run};
