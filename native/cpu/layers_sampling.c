/* Sampling without a sort. The draw is a race, which the largest weight / noise wins. If top-p cuts
 * the winner, it also cuts all that rank below it, so the race is run again among those above. */
#include <float.h>

#include "cpu/floats.h"
#include "cpu/layers.h"
#include "cpu/pool.h"

enum { PIECE = 64 }; /* of a row, passed over at once if it has nothing large enough */

/* The k-th largest score, by a min-heap of the largest so far. */
static float kth_largest(const fb_layer_vectors* vectors, const float* scores, int64_t count,
                         int64_t k, float* heap) {
  for (int64_t i = 0; i < k; i++) heap[i] = -INFINITY;
  for (int64_t first = 0; first < count; first += PIECE) {
    const int64_t end = fb_min(count, first + PIECE);
    if (vectors->maximum(scores + first, end - first, heap[0]) == heap[0]) continue;
    for (int64_t i = first; i < end; i++) {
      if (scores[i] <= heap[0]) continue;
      int64_t at = 0;
      for (int64_t child = 1; child < k; at = child, child = 2 * at + 1) {
        child += child + 1 < k && heap[child + 1] < heap[child];
        if (heap[child] >= scores[i]) break;
        heap[at] = heap[child];
      }
      heap[at] = scores[i];
    }
  }
  return heap[0];
}

/* The tokens that are still in the race, in order. */
typedef struct runners {
  int64_t count;
  int32_t* tokens;
  float* weights;
} runners;

/* -1 if the scores are no distribution. */
static int64_t draw(const fb_sampling* s, int32_t target, const float* scores, const float* noise,
                    runners r) {
  const fb_layer_vectors* vectors = fb_layers_of(target);
  const float top = vectors->maximum(scores, s->cols, -INFINITY);
  if (!isfinite(top) || isnan(fb_floats_of(target)->largest(scores, s->cols))) return -1;
  float least = -FLT_MAX;
  if (s->top_k && s->top_k < s->cols)
    least = fmaxf(least, kth_largest(vectors, scores, s->cols, s->top_k, r.weights));
  for (int32_t token = 0; token < s->cols; token++)
    if (scores[token] >= least) r.tokens[r.count] = token, r.weights[r.count++] = scores[token];
  const double allowed = (double)s->top_p * vectors->exponentials(r.weights, r.count, top);
  for (;;) {
    int32_t winner = -1;
    float lead = -1;
    for (int64_t i = 0; i < r.count; i++) {
      const float pace = r.weights[i] / noise[r.tokens[i]];
      if (pace > lead && (r.weights[i] >= s->min_p || scores[r.tokens[i]] == top))
        lead = pace, winner = r.tokens[i];
    }
    if (s->top_p >= 1 || winner < 0) return winner;
    int64_t ahead = 0;
    double mass = 0;
    for (int64_t i = 0; i < r.count; i++) {
      const int32_t token = r.tokens[i];
      if (scores[token] < scores[winner] || (scores[token] == scores[winner] && token <= winner))
        continue;
      mass += r.weights[i];
      r.tokens[ahead] = token, r.weights[ahead++] = r.weights[i];
    }
    if (!ahead || mass < allowed) return winner;
    r.count = ahead;
  }
}

static void sample_rows(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_sampling* s = j->request;
  const runners none = {0, scratch, (float*)scratch + s->cols};
  for (int64_t row = begin; row < end; row++)
    ((int64_t*)s->tokens)[row] = draw(s, j->target, (const float*)s->scores + row * s->cols,
                                      (const float*)s->noise + row * s->cols, none);
}

fb_status fb_cpu_sample(const fb_context* context, const fb_sampling* s) {
  fb_layer_job j = {context->target, s};
  return fb_parallel(s->rows, s->cols, 2 * (size_t)s->cols * sizeof(float), sample_rows, &j);
}
