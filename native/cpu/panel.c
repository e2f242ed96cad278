/* Products with many rows of x, for any format and shape. A thread decodes a panel of the weight
 * into its second-level cache and runs every tile of x past it, so each weight is decoded once. */
#include "cpu/panel.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/formats.h"
#include "cpu/products.h"

enum {
  PREFETCH_ROWS = 12,
  SPARE_ROWS = 32,      /* at least any kernel's tile_rows */
  TRANSPOSED_WORDS = 16 /* of matmul's depth at a time */
};
#define MOVE_NANOSECONDS 3.0 /* per register that is transposed or prepared */
#define RUN_NANOSECONDS 25.0 /* to start the decoder on memory that is out of order */

typedef struct panel_job {
  const fb_problem* problem;
  const fb_panel_kernels* kernels;
  fb_fixed_format format; /* for load_x and load_w */
  int64_t per_word;       /* elements */
  int64_t words, chunks, x_tiles, item_outputs;
  float* x; /* [chunk][tile][word][tile_rows] */
  atomic_bool unsuitable;
} panel_job;

/* A stretch of the summed dimension. */
typedef struct chunk {
  int64_t first, count; /* elements */
  int64_t depth;        /* words, with padding */
  float* x;
} chunk;

static int64_t words_of(const fb_panel_kernels* k, int64_t elements) {
  return fb_ceil_div(elements, k->group) * k->group_words;
}

static int64_t chunk_elements(const fb_panel_kernels* k) {
  return FB_PANEL_DEPTH / k->group_words * k->group;
}

static chunk chunk_at(const panel_job* job, int64_t index) {
  const fb_panel_kernels* k = job->kernels;
  const int64_t first = index * chunk_elements(k),
                count = fb_min(chunk_elements(k), job->problem->inputs - first);
  return (chunk){first, count, words_of(k, count),
                 job->x + words_of(k, first) * job->x_tiles * k->tile_rows};
}

/* Pads rows of elements to the chunk's depth, and prepares them. */
static void complete_rows(panel_job* job, const chunk* c, float* row, int64_t rows) {
  const fb_panel_kernels* k = job->kernels;
  const int64_t used = c->count * fb_dtype_bytes(k->element);
  const int64_t spare = c->depth * (int64_t)sizeof(float) - used;
  for (int64_t i = 0; i < rows; i++, row += FB_PANEL_STRIDE) {
    if (spare) memset((char*)row + used, 0, (size_t)spare);
    if (k->prepare && !k->prepare(row, c->depth)) job->unsuitable = true;
  }
}

static void clear_rows(float* rows, int64_t begin, int64_t end) {
  memset(rows + begin * FB_PANEL_STRIDE, 0, (size_t)(end - begin) * FB_PANEL_STRIDE * sizeof *rows);
}

static void pack_tiles(void* argument, int64_t begin, int64_t end, void* scratch) {
  panel_job* job = argument;
  const fb_problem* p = job->problem;
  const fb_float_kernels* floats = fb_floats_of(p->target);
  const fb_panel_kernels* k = job->kernels;
  const int64_t height = k->tile_rows;
  for (int64_t item = begin; item < end; item++) {
    const int64_t tile = item / job->chunks, rows = fb_min(height, p->m - tile * height);
    const chunk c = chunk_at(job, item % job->chunks);
    for (int64_t i = 0; i < rows; i++) {
      const void* from = fb_at(p->x, (tile * height + i) * p->inputs + c.first, p->dtype);
      float* to = (float*)scratch + i * FB_PANEL_STRIDE;
      if (k->load_x) {
        if (!k->load_x(&job->format, from, c.count, to, p->dtype)) job->unsuitable = true;
        continue;
      }
      if (k->element == FB_FLOAT32)
        floats->widen(from, to, c.count, p->dtype);
      else
        memcpy(to, from, (size_t)c.count * sizeof(uint16_t));
      complete_rows(job, &c, to, 1);
    }
    clear_rows(scratch, rows, height);
    floats->transpose(scratch, FB_PANEL_STRIDE, c.x + tile * c.depth * height, height, height,
                      c.depth, FB_FLOAT32);
  }
}

/* Decodes part of a row, and asks for the same part of a later one. */
static void decode_run(const panel_job* job, int64_t row, int64_t col, int64_t count, void* out) {
  const fb_problem* p = job->problem;
  const int64_t cols = p->weight->cols, first = p->first + row * cols + col;
  fb_prefetch_weight(p->weight, first + PREFETCH_ROWS * cols, count);
  if (job->kernels->load_w)
    job->kernels->load_w(&job->format, first, count, out);
  else
    p->decode(p->target, p->weight, first, count, out, job->kernels->element);
}

/* One word of depth for each of matmul's outputs: a row of the weight, or two interleaved. */
static void decode_words(const panel_job* job, int64_t row, int64_t output, int64_t outputs,
                         float* words) {
  if (job->per_word == 1) {
    decode_run(job, row, output, outputs, words);
    return;
  }
  uint16_t even[FB_PANEL_DEPTH], odd[FB_PANEL_DEPTH];
  decode_run(job, row, output, outputs, even);
  if (row + 1 < job->problem->inputs)
    decode_run(job, row + 1, output, outputs, odd);
  else
    memset(odd, 0, sizeof odd);
  uint16_t* pairs = (uint16_t*)words;
  for (int64_t j = 0; j < outputs; j++) {
    pairs[2 * j] = even[j];
    pairs[2 * j + 1] = odd[j];
  }
}

static void decode_panel(panel_job* job, const chunk* c, int64_t output, int64_t outputs,
                         float* panel, float* spare) {
  const fb_problem* p = job->problem;
  if (p->product == FB_LINEAR) {
    for (int64_t j = 0; j < outputs; j++, panel += FB_PANEL_STRIDE) {
      decode_run(job, output + j, c->first, c->count, panel);
      if (!job->kernels->load_w)
        complete_rows(job, c, panel, 1); /* while it is in the first-level cache */
    }
    return;
  }
  const int64_t words = fb_ceil_div(c->count, job->per_word);
  for (int64_t word = 0; word < words; word += TRANSPOSED_WORDS) {
    const int64_t count = fb_min(TRANSPOSED_WORDS, words - word);
    for (int64_t i = 0; i < count; i++)
      decode_words(job, c->first + (word + i) * job->per_word, output, outputs,
                   spare + i * FB_PANEL_STRIDE);
    fb_floats_of(p->target)->transpose(spare, FB_PANEL_STRIDE, panel + word, FB_PANEL_STRIDE, count,
                                       outputs, FB_FLOAT32);
  }
  complete_rows(job, c, panel, outputs);
}

static void multiply_panel(panel_job* job, int64_t output, int64_t outputs, float* spare) {
  const fb_problem* p = job->problem;
  const fb_panel_kernels* k = job->kernels;
  const int64_t height = k->tile_rows, padded = fb_round_up(outputs, k->tile_outputs);
  float* panel = spare + SPARE_ROWS * FB_PANEL_STRIDE;
  float* sums = panel + k->panel_outputs * FB_PANEL_STRIDE; /* [tile][output][tile_rows] */
  for (int64_t index = 0; index < job->chunks && !job->unsuitable; index++) {
    const chunk c = chunk_at(job, index);
    const int64_t x_size = c.depth * height, x_share = x_size / k->panel_outputs;
    decode_panel(job, &c, output, outputs, panel, spare);
    clear_rows(panel, outputs, padded);
    for (int64_t tile = 0; tile < job->x_tiles; tile++)
      for (int64_t j = 0; j < padded; j += k->tile_outputs)
        k->tile(panel + j * FB_PANEL_STRIDE, c.x + tile * x_size, c.depth,
                sums + (tile * padded + j) * height, !index,
                (uintptr_t)c.x + (uintptr_t)((tile + 1) * x_size + j * x_share) * sizeof(float));
  }
  for (int64_t first = 0; first < p->m && !job->unsuitable; first += height) {
    fb_floats_of(p->target)->transpose(sums + first * padded, height, spare, FB_PANEL_STRIDE,
                                       outputs, height, FB_FLOAT32);
    for (int64_t i = 0; i < fb_min(height, p->m - first); i++)
      fb_finish(p, spare + i * FB_PANEL_STRIDE, first + i, output, outputs);
  }
}

static void multiply_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  panel_job* job = argument;
  const fb_panel_kernels* k = job->kernels;
  const int64_t last = fb_min(job->problem->outputs, end * job->item_outputs);
  if (k->enter) k->enter();
  for (int64_t output = begin * job->item_outputs; output < last; output += k->panel_outputs)
    multiply_panel(job, output, fb_min(k->panel_outputs, last - output), scratch);
  if (k->leave) k->leave();
}

static double cost_with(const fb_problem* p, const fb_panel_kernels* k) {
  const double lanes = fb_floats_of(p->target)->lanes, outputs = (double)p->outputs;
  const double words = (double)words_of(k, p->inputs);
  const double tiles = (double)fb_ceil_div(p->m, k->tile_rows);
  const bool linear = p->product == FB_LINEAR;
  const double size = (double)p->inputs * outputs;
  const double runs = size / (double)(linear ? chunk_elements(k) : k->panel_outputs / 2);
  const double moved =
      tiles * k->tile_rows * (words + outputs) + (!linear + !!k->prepare) * words * outputs / 2;
  return tiles * (double)fb_ceil_div(p->outputs, k->tile_outputs) * words * k->word_nanoseconds +
         size * FB_DECODE_NANOSECONDS / (k->load_w ? 3 : 1) + runs * RUN_NANOSECONDS +
         moved * MOVE_NANOSECONDS / lanes;
}

/* As wide as a panel if that leaves each thread two items, and the same number to all. An output's
 * sum does not depend on its item. matmul's items are runs of a row, so they are kept longer. */
static int64_t item_outputs(const fb_problem* p, const fb_panel_kernels* k) {
  const int64_t share = fb_ceil_div(p->outputs, fb_get_num_threads());
  const int64_t items = fb_max(2, fb_ceil_div(share, k->panel_outputs));
  return fb_round_up(fb_ceil_div(share, items),
                     p->product == FB_LINEAR ? k->tile_outputs : k->panel_outputs / 4);
}

static fb_status run_with(const fb_problem* p, const fb_panel_kernels* k) {
  panel_job job = {.problem = p, .kernels = k, .per_word = 4 / fb_dtype_bytes(k->element)};
  if (k->load_w)
    fb_describe_fixed(fb_fixed_of(p->target, p->weight, FB_LINEAR), p->weight, &job.format);
  job.words = words_of(k, p->inputs);
  job.chunks = fb_ceil_div(p->inputs, chunk_elements(k));
  job.x_tiles = fb_ceil_div(p->m, k->tile_rows);
  job.item_outputs = item_outputs(p, k);
  const int64_t rows = job.x_tiles * k->tile_rows,
                items = fb_ceil_div(p->outputs, job.item_outputs);
  const size_t scratch =
      (size_t)((SPARE_ROWS + k->panel_outputs) * FB_PANEL_STRIDE + rows * k->panel_outputs) *
      sizeof(float);
  const double packing = MOVE_NANOSECONDS * (double)(k->tile_rows * job.words / job.chunks) /
                         fb_floats_of(p->target)->lanes;
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(rows * job.words) * sizeof(float)));
  job.x = x;
  fb_status status = fb_parallel(job.x_tiles * job.chunks, packing, scratch, pack_tiles, &job);
  if (status == FB_OK)
    status = fb_parallel(items, cost_with(p, k) / (double)items, scratch, multiply_items, &job);
  fb_free_aligned(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}

static double panel_cost(const fb_problem* p) { return cost_with(p, FB_BEST(p->target, fb_panel)); }
static fb_status panel_run(const fb_problem* p) {
  return run_with(p, FB_BEST(p->target, fb_panel));
}

const fb_multiplier fb_panel = {NULL, panel_cost, panel_run};

static const fb_panel_kernels* fixed_kernels(const fb_problem* p) {
  const int32_t t = p->target;
  const fb_panel_kernels* all = FB_VNNI_OR(
      t, fb_fixed_panels_vnni,
      FB_AVX512_OR(t, fb_fixed_panels_avx512, FB_AVX2_OR(t, fb_fixed_panels_avx2, NULL)));
  if (!all) return NULL;
  const fb_panel_kernels* both = all + fb_fixed_panel_index(p->weight);
  return cost_with(p, both + 1) < cost_with(p, both) ? both + 1 : both;
}

static bool fixed_supports(const fb_problem* p) { return fb_fixed.supports(p) && fixed_kernels(p); }
static double fixed_cost(const fb_problem* p) { return cost_with(p, fixed_kernels(p)); }
static fb_status fixed_run(const fb_problem* p) { return run_with(p, fixed_kernels(p)); }

const fb_multiplier fb_fixed_panel = {fixed_supports, fixed_cost, fixed_run};

/* Weights rounded to bfloat16 are only within the error bound when a sum has many terms. */
static bool may_round_weights(const fb_problem* p) {
  enum { FEWEST_TERMS = 64 };
  return p->dtype == FB_BFLOAT16 && !p->exact && p->inputs >= FEWEST_TERMS;
}

static const fb_panel_kernels* pair_kernels(const fb_problem* p) {
  return FB_AVX512BF16_OR(p->target, &fb_panel_avx512bf16,
                          FB_BFDOT_OR(p->target, &fb_panel_bfdot, NULL));
}

static bool pair_supports(const fb_problem* p) { return pair_kernels(p) && may_round_weights(p); }
/* On a Xeon the instruction takes three times as long as a float32 FMA. */
static double pair_cost(const fb_problem* p) {
  return cost_with(p, pair_kernels(p)) * (fb_cpu_is_intel() ? 3 : 1);
}
static fb_status pair_run(const fb_problem* p) { return run_with(p, pair_kernels(p)); }

const fb_multiplier fb_pairs = {pair_supports, pair_cost, pair_run};

static const fb_panel_kernels* amx_kernels(const fb_problem* p) {
  return FB_AMX_OR(p->target, p->dtype == FB_BFLOAT16 ? &fb_panel_amx : &fb_panel_amx_split, NULL);
}

static bool amx_supports(const fb_problem* p) {
  return amx_kernels(p) && (p->dtype == FB_BFLOAT16 ? may_round_weights(p) : !p->exact);
}

static double amx_cost(const fb_problem* p) { return cost_with(p, amx_kernels(p)); }
static fb_status amx_run(const fb_problem* p) { return run_with(p, amx_kernels(p)); }

const fb_multiplier fb_amx = {amx_supports, amx_cost, amx_run};
