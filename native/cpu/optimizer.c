/* Runs the optimizers: a whole list of tensors is cut into tiles, for one pass of the pool. */
#include "cpu/optimizer.h"

#include "cpu/elements.h"
#include "cpu/pool.h"
#include "cpu/targets.h"

enum { BLOCK = FB_STATE_BLOCKSIZE, TILE = 32 * BLOCK };
#define BLOCK_NANOSECONDS 400.0

typedef struct tensor {
  int64_t first_tile;
  fb_coefficients coefficients;
} tensor;

typedef struct pass {
  const fb_optimizer_job* job;
  fb_updater* update;
  tensor* tensors;
  fb_norms* sums; /* by tile; null unless measuring */
} pass;

static int state_bytes(const fb_update_run* run) {
  return fb_has_8bit_state(&run->parameter, run->optimizer->slots) ? 1 : sizeof(float);
}

static void advance(fb_update_run* run, int64_t elements) {
  fb_parameter* p = &run->parameter;
  const int bytes = state_bytes(run);
  p->values += elements * fb_dtype_bytes(p->dtype);
  p->gradient += elements * fb_dtype_bytes(p->gradient_dtype);
  for (int s = 0; s < FB_SLOTS; s++) {
    p->states[s] += elements * bytes;
    if (p->scales[s]) p->scales[s] += elements / BLOCK * sizeof(float);
  }
  run->first += (uint32_t)elements;
}

/* A short last block runs on a padded copy. All ones is NaN, a gradient that the rule skips. */
static void update_short_block(fb_updater* update, const fb_update_run* run) {
  const fb_parameter* p = &run->parameter;
  const int bytes = state_bytes(run), slots = run->optimizer->slots;
  float values[BLOCK] = {0}, gradient[BLOCK], states[FB_SLOTS][BLOCK];
  fb_update_run padded = *run;
  padded.parameter.count = BLOCK;
  padded.parameter.values = (uintptr_t)values;
  padded.parameter.gradient = (uintptr_t)gradient;
  memset(gradient, 0xff, sizeof gradient);
  memcpy(values, (void*)p->values, p->count * fb_dtype_bytes(p->dtype));
  memcpy(gradient, (void*)p->gradient, p->count * fb_dtype_bytes(p->gradient_dtype));
  for (int s = 0; s < FB_SLOTS; s++) {
    if (!(slots >> s & 1)) continue;
    const bool coded = bytes == 1 && fb_slot_is_signed(run->optimizer->rule, s);
    memset(states[s], coded ? FB_SIGNED_ZERO_CODE : 0, BLOCK * bytes);
    memcpy(states[s], (void*)p->states[s], p->count * bytes);
    padded.parameter.states[s] = (uintptr_t)states[s];
  }
  update(&padded);
  if (run->sums) return;
  memcpy((void*)p->values, values, p->count * fb_dtype_bytes(p->dtype));
  for (int s = 0; s < FB_SLOTS; s++)
    if (slots >> s & 1) memcpy((void*)p->states[s], states[s], p->count * bytes);
}

/* The last tensor that starts at or before the tile, which skips empty ones. */
static int32_t find_tensor(const pass* pass, int64_t tile) {
  int32_t low = 0;
  for (int32_t span = pass->job->count; span > 1; span -= span / 2)
    if (pass->tensors[low + span / 2].first_tile <= tile) low += span / 2;
  return low;
}

static void update_tiles(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const pass* pass = argument;
  for (int64_t tile = begin; tile < end; tile++) {
    const int32_t index = find_tensor(pass, tile);
    const tensor* tensor = pass->tensors + index;
    fb_update_run run = {pass->job->optimizer, &tensor->coefficients, pass->job->parameters[index],
                         0, pass->sums ? pass->sums + tile : 0};
    if (run.sums) *run.sums = (fb_norms){0, 0};
    const int64_t first = (tile - tensor->first_tile) * TILE;
    const int64_t count = fb_min(TILE, run.parameter.count - first);
    advance(&run, first);
    run.parameter.count = count - count % BLOCK;
    pass->update(&run);
    advance(&run, run.parameter.count);
    run.parameter.count = count % BLOCK;
    if (run.parameter.count) update_short_block(pass->update, &run);
  }
}

static fb_status run_pass(const fb_context* context, const fb_optimizer_job* job, fb_norms* sums) {
  pass pass = {job, FB_BEST(context->target, fb_update), job->scratch, sums};
  int64_t tiles = 0, blocks = 0;
  for (int32_t i = 0; i < job->count; i++) {
    const fb_parameter* parameter = job->parameters + i;
    pass.tensors[i].first_tile = tiles;
    pass.tensors[i].coefficients = fb_make_coefficients(
        job->optimizer, fb_take_step(parameter, sums), sums, job->norms ? job->norms + i : 0);
    tiles += fb_ceil_div(parameter->count, TILE);
    blocks += fb_ceil_div(parameter->count, BLOCK);
  }
  if (!tiles) return FB_OK;
  return fb_parallel(tiles, BLOCK_NANOSECONDS * (double)blocks / (double)tiles, 0, update_tiles,
                     &pass);
}

int64_t fb_backend_optimizer_scratch(const fb_parameter* parameters, int32_t count) {
  int64_t tiles = 0;
  for (int32_t i = 0; i < count; i++) tiles += fb_ceil_div(parameters[i].count, TILE);
  return count * sizeof(tensor) + tiles * sizeof(fb_norms);
}

fb_status fb_backend_optimizer_measure(const fb_context* context, const fb_optimizer_job* job) {
  fb_norms* sums = (fb_norms*)((tensor*)job->scratch + job->count);
  FB_TRY(run_pass(context, job, sums));
  for (int32_t i = 0; i < job->count; i++) {
    fb_norms total = {0, 0};
    for (int64_t left = job->parameters[i].count; left > 0; left -= TILE, sums++)
      total.values += sums->values, total.direction += sums->direction;
    job->norms[i] = total;
  }
  return FB_OK;
}

fb_status fb_backend_optimizer_step(const fb_context* context, const fb_optimizer_job* job) {
  return run_pass(context, job, 0);
}
