/* Picking each row's most likely token. */
#include "cpu/floats.h"
#include "cpu/layers.h"
#include "cpu/pool.h"

enum { PIECE = 2048 }; /* of a row, which stays in L1 */

static void pick_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_greedy* g = j->request;
  const fb_float_kernels* floats = fb_floats_of(j->target);
  const int64_t* banned = (const int64_t*)g->banned;
  float* values = scratch;
  for (int64_t row = begin; row < end; row++) {
    int64_t best = 0;
    float largest = -INFINITY;
    for (int64_t first = 0; first < g->cols && !isnan(largest); first += PIECE) {
      const int64_t count = fb_min(PIECE, g->cols - first);
      floats->widen(fb_at((void*)g->logits, row * g->row_stride + first, g->dtype), values, count,
                    g->dtype);
      for (int i = 0; i < g->banned_count; i++)
        if (banned[i] >= first && banned[i] < first + count) values[banned[i] - first] = -INFINITY;
      if (fb_layers_of(j->target)->maximum(values, count, largest) == largest &&
          !isnan(floats->largest(values, count)))
        continue;
      for (int64_t col = 0; col < count && !isnan(largest); col++)
        if (!(values[col] <= largest)) largest = values[col], best = first + col;
    }
    ((int64_t*)g->tokens)[row] = best;
    if (g->report) ((int64_t*)g->report)[row] = best;
  }
}

fb_status fb_cpu_pick(const fb_context* context, const fb_greedy* g) {
  fb_layer_job j = {context->target, g};
  return fb_parallel(g->rows, 0.2 * g->cols, PIECE * sizeof(float), pick_rows, &j);
}
