/* Picking each row's most likely token. */
#include "cpu/floats.h"
#include "cpu/layers.h"
#include "cpu/pool.h"

static void pick_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_greedy* g = j->request;
  const int64_t* banned = (const int64_t*)g->banned;
  float* values = scratch;
  for (int64_t row = begin; row < end; row++) {
    fb_floats_of(j->target)->widen(fb_at((void*)g->logits, row * g->row_stride, g->dtype), values,
                                   g->cols, g->dtype);
    for (int i = 0; i < g->banned_count; i++)
      if (banned[i] >= 0 && banned[i] < g->cols) values[banned[i]] = -INFINITY;
    int best = 0;
    float largest = -INFINITY;
    for (int col = 0; col < g->cols; col++) {
      if (values[col] <= largest) continue;
      largest = values[best = col];
      if (isnan(largest)) break;
    }
    ((int64_t*)g->tokens)[row] = best;
    if (g->report) ((int64_t*)g->report)[row] = best;
  }
}

fb_status fb_cpu_pick(const fb_context* context, const fb_greedy* g) {
  fb_layer_job j = {context->target, g};
  return fb_parallel(g->rows, g->cols, (size_t)g->cols * sizeof(float), pick_rows, &j);
}
