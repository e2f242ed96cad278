/* GEMM: many rows of x, for any format and shape. A thread decodes a panel of the weight
 * into its second-level cache and runs every tile of x past it, so each weight is decoded once.
 *
 * A chunk of a row has too few scales to pay for a call of their loader, so linear loads them for a
 * window of several chunks. */
#include "cpu/panel.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
  PREFETCH_ROWS = 12,
  WINDOW_CHUNKS = 8,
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
  int shift;           /* of the grains in a window of scales */
  int64_t window_room; /* floats for one row's scales, or its offsets; 0 if there is no window */
  float* x;            /* [chunk][tile][word][tile_rows] */
  atomic_bool unsuitable;
} panel_job;

/* A stretch of the summed dimension. */
typedef struct chunk {
  int64_t first, count; /* elements */
  int64_t into_window;  /* elements of its window that come before it */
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
  return (chunk){first, count, index % WINDOW_CHUNKS * chunk_elements(k), words_of(k, count),
                 job->x + words_of(k, first) * job->x_tiles * k->tile_rows};
}

/* The elements of the window that starts at this column. */
static int64_t window_from(const panel_job* job, int64_t col) {
  return fb_min(WINDOW_CHUNKS * chunk_elements(job->kernels), job->problem->inputs - col);
}

static int64_t window_stride(const panel_job* job) {
  return job->window_room << fb_has_offsets(job->problem->weight);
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

/* The scales of a chunk that starts at element `first`. A window's first chunk loads them all. */
static fb_scale_request scales_in(const panel_job* job, const chunk* c, int64_t first,
                                  float* window) {
  const fb_problem* p = job->problem;
  const bool folded = job->kernels->load_w != NULL;
  float* offsets = window + job->window_room;
  if (!c->into_window) {
    const int64_t count = window_from(job, c->first);
    fb_prefetch_scales(p->weight, first + PREFETCH_ROWS * p->inputs, count);
    fb_load_scales(p->target, p->weight,
                   &(fb_scale_request){first >> job->shift, count >> job->shift, job->shift, folded,
                                       window, offsets});
  }
  const int64_t used = c->into_window >> job->shift;
  return (fb_scale_request){first >> job->shift, c->count >> job->shift, job->shift, folded,
                            window + used,       offsets + used};
}

/* Fills one output's row of the panel for linear, and asks for the same part of a later one. */
static void decode_output(panel_job* job, const chunk* c, int64_t output, float* window,
                          float* row) {
  const fb_problem* p = job->problem;
  const fb_panel_kernels* k = job->kernels;
  const int64_t first = p->first + output * p->inputs + c->first;
  const int64_t ahead = first + PREFETCH_ROWS * p->inputs;
  fb_scale_request loaded = {0};
  fb_prefetch_codes(p->weight, ahead, c->count);
  if (job->window_room)
    loaded = scales_in(job, c, first, window);
  else
    fb_prefetch_scales(p->weight, ahead, 0);
  if (k->load_w) {
    uint8_t room[2 * FB_PANEL_DEPTH];
    const fb_fixed_rows w = fb_fixed_rows_with(&job->format, first, 1, c->count / FB_UNIT,
                                               loaded.scales, loaded.offsets, room);
    k->load_w(&w, row);
    return;
  }
  if (job->window_room)
    fb_codec4_of(p->target)->decode_grains(p->weight, &loaded, row, k->element);
  else
    p->decode(p->target, p->weight, first, c->count, row, k->element);
  complete_rows(job, c, row, 1); /* while it is in the first-level cache */
}

/* Decodes part of a row for matmul, and asks for the same part of a later one. */
static void decode_run(const panel_job* job, int64_t row, int64_t col, int64_t count, void* out) {
  const fb_problem* p = job->problem;
  const int64_t cols = p->weight->cols, first = p->first + row * cols + col;
  fb_prefetch_weight(p->weight, first + PREFETCH_ROWS * cols, count);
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
                         float* panel, float* spare, float* windows) {
  const fb_problem* p = job->problem;
  if (p->product == FB_LINEAR) {
    for (int64_t j = 0; j < outputs; j++)
      decode_output(job, c, output + j, windows + j * window_stride(job),
                    panel + j * FB_PANEL_STRIDE);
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
  float* windows = sums + k->panel_outputs * job->x_tiles * height;
  for (int64_t index = 0; index < job->chunks && !job->unsuitable; index++) {
    const chunk c = chunk_at(job, index);
    const int64_t x_size = c.depth * height, x_share = x_size / k->panel_outputs;
    decode_panel(job, &c, output, outputs, panel, spare, windows);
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

double fb_panel_cost(const fb_problem* p, const fb_panel_kernels* k) {
  const double lanes = fb_floats_of(p->target)->lanes, outputs = (double)p->outputs;
  const double words = (double)words_of(k, p->inputs);
  const double tiles = (double)fb_ceil_div(p->m, k->tile_rows);
  const bool linear = p->product == FB_LINEAR;
  const double size = (double)p->inputs * outputs;
  const double runs = size / (double)(linear ? chunk_elements(k) : k->panel_outputs / 2);
  const double moved =
      tiles * k->tile_rows * (words + outputs) + (!linear + !!k->prepare) * words * outputs / 2;
  return tiles * (double)fb_ceil_div(p->outputs, k->tile_outputs) * words * k->word_nanoseconds +
         size * (FB_DECODE_NANOSECONDS / (k->load_w ? 3 : 1) +
                 2 * fb_widening_nanoseconds(p->weight)) +
         runs * RUN_NANOSECONDS + moved * MOVE_NANOSECONDS / lanes;
}

/* As wide as a panel if that leaves each thread two items, and the same number to all. An output's
 * sum does not depend on its item. matmul's items are runs of a row, so they are kept longer. */
static int64_t item_outputs(const fb_problem* p, const fb_panel_kernels* k) {
  const int64_t share = fb_ceil_div(p->outputs, fb_get_num_threads());
  const int64_t items = fb_max(2, fb_ceil_div(share, k->panel_outputs));
  return fb_round_up(fb_ceil_div(share, items),
                     p->product == FB_LINEAR ? k->tile_outputs : k->panel_outputs / 4);
}

/* Only linear comes back to a row, and only these kernels take scales that have been loaded. */
static void plan_windows(panel_job* job) {
  const fb_problem* p = job->problem;
  if (job->kernels->load_w) {
    if (job->format.scales_are_ready) return;
    job->shift = fb_scale_shift(job->format.geometry);
  } else {
    if (p->product != FB_LINEAR || p->decode != fb_decode_range_blocks || p->inputs % FB_UNIT)
      return;
    job->shift = fb_grain_shift_at(p->weight, p->inputs);
  }
  job->window_room = (window_from(job, 0) >> job->shift) + FB_SCALE_SLACK;
}

fb_status fb_run_panels(const fb_problem* p, const fb_panel_kernels* k) {
  panel_job job = {.problem = p, .kernels = k, .per_word = 4 / fb_dtype_bytes(k->element)};
  if (k->load_w)
    fb_describe_fixed(p->target, fb_fixed_of(p->target, p->weight, FB_LINEAR), p->weight,
                      &job.format);
  job.words = words_of(k, p->inputs);
  job.chunks = fb_ceil_div(p->inputs, chunk_elements(k));
  job.x_tiles = fb_ceil_div(p->m, k->tile_rows);
  job.item_outputs = item_outputs(p, k);
  plan_windows(&job);
  const int64_t rows = job.x_tiles * k->tile_rows,
                items = fb_ceil_div(p->outputs, job.item_outputs);
  const size_t scratch =
      (size_t)(SPARE_ROWS * FB_PANEL_STRIDE +
               k->panel_outputs * (FB_PANEL_STRIDE + rows + window_stride(&job))) *
      sizeof(float);
  const double packing = MOVE_NANOSECONDS * (double)(k->tile_rows * job.words / job.chunks) /
                         fb_floats_of(p->target)->lanes;
  void* x;
  FB_TRY(fb_allocate_aligned(&x, (size_t)(rows * job.words) * sizeof(float)));
  job.x = x;
  fb_status status = fb_parallel(job.x_tiles * job.chunks, packing, scratch, pack_tiles, &job);
  if (status == FB_OK)
    status = fb_parallel(items, fb_panel_cost(p, k) / (double)items, scratch, multiply_items, &job);
  fb_free_aligned(x);
  return job.unsuitable ? fb_multiply_in_float32(p) : status;
}
