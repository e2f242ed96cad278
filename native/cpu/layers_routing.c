/* Routing tokens to experts and back. */
#include "cpu/floats.h"
#include "cpu/layers.h"
#include "cpu/pool.h"

/* The largest that is not yet taken, which it then is. */
static int take_best(const float* values, bool* taken, int count) {
  int best = -1;
  for (int i = 0; i < count; i++)
    if (!taken[i] && (best < 0 || values[i] > values[best])) best = i;
  taken[best] = true;
  return best;
}

static void score(int32_t target, fb_scoring scoring, float eps, float* values, int count) {
  float total = eps, largest = values[0];
  for (int i = 0; i < count; i++) total += values[i], largest = fmaxf(largest, values[i]);
  if (scoring == FB_BY_SOFTMAX) total = fb_layers_of(target)->exponentials(values, count, largest);
  for (int i = 0; scoring && i < count; i++)
    values[i] = scoring == FB_BY_SIGMOID ? fb_apply(FB_SIGMOID, values[i]) : values[i] / total;
}

static void hide_lesser_groups(const fb_router* r, float* ranks) {
  const int size = r->experts / r->groups;
  float sums[FB_MOST_EXPERTS];
  bool taken[FB_MOST_EXPERTS] = {0}, kept[FB_MOST_EXPERTS] = {0};
  for (int group = 0; group < r->groups; group++) {
    const float* own = ranks + group * size;
    sums[group] = own[take_best(own, taken + group * size, size)];
    sums[group] += own[take_best(own, taken + group * size, size)];
  }
  for (int i = 0; i < fb_min(r->top_groups, r->groups); i++) take_best(sums, kept, r->groups);
  for (int expert = 0; expert < r->experts; expert++)
    if (!kept[expert / size]) ranks[expert] = -INFINITY;
}

static void route_tokens(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_router* r = j->request;
  const fb_float_kernels* floats = fb_floats_of(j->target);
  float *scores = scratch, *ranks = scores + r->experts, *weights = ranks + r->experts;
  for (int64_t token = begin; token < end; token++) {
    int64_t* choices = (int64_t*)r->choices + token * r->top;
    bool taken[FB_MOST_EXPERTS] = {0};
    floats->widen(fb_at((void*)r->logits, token * r->experts, r->dtype), scores, r->experts,
                  r->dtype);
    score(j->target, r->scoring, 0, scores, r->experts);
    for (int e = 0; e < r->experts; e++)
      ranks[e] = scores[e] + (r->bias.address ? fb_load((void*)r->bias.address,
                                                        e * r->bias.strides[3], r->bias.element)
                                              : 0);
    if (r->groups) hide_lesser_groups(r, ranks);
    for (int i = 0; i < r->top; i++)
      weights[i] = scores[choices[i] = take_best(ranks, taken, r->experts)];
    score(j->target, r->weighting, r->eps, weights, r->top);
    for (int i = 0; i < r->top; i++)
      fb_store((void*)r->weights, token * r->top + i, weights[i] * r->scale, r->weight_dtype);
  }
}

fb_status fb_cpu_route(const fb_context* context, const fb_router* r) {
  fb_layer_job j = {context->target, r};
  return fb_parallel(r->tokens, r->experts * (5.0 + r->top), 3 * (size_t)r->experts * sizeof(float),
                     route_tokens, &j);
}

fb_status fb_cpu_dispatch(const fb_context* context, const fb_mixture* m) {
  (void)context;
  const int64_t *choices = (const int64_t*)m->choices, pairs = m->tokens * m->top;
  int32_t *offsets = (int32_t*)m->offsets, next[FB_MOST_EXPERTS + 1] = {0};
  for (int pair = 0; pair < pairs; pair++) next[fb_expert_of(m, choices[pair])]++;
  for (int expert = 0, total = 0; expert <= m->experts; expert++) {
    offsets[expert] = total;
    total += next[expert];
    next[expert] = offsets[expert];
  }
  for (int pair = 0; pair < pairs; pair++) {
    const int expert = fb_expert_of(m, choices[pair]);
    const int64_t place = ((int32_t*)m->places)[pair] = next[expert]++;
    ((int32_t*)m->sorted_experts)[place] = (int32_t)fb_min(expert, m->experts - 1);
    memcpy(fb_at((void*)m->sorted_rows, place * m->cols, m->dtype),
           fb_at((void*)m->tokens_rows, pair / m->top * m->cols, m->dtype),
           (size_t)(m->cols * fb_dtype_bytes(m->dtype)));
  }
  return FB_OK;
}

static void combine_tokens(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_layer_job* j = argument;
  const fb_mixture* m = j->request;
  for (int64_t token = begin; token < end; token++) {
    memset(scratch, 0, (size_t)m->cols * sizeof(float));
    for (int64_t pair = token * m->top; pair < (token + 1) * m->top; pair++) {
      if (fb_expert_of(m, ((const int64_t*)m->choices)[pair]) == m->experts) continue;
      const int64_t first = ((const int32_t*)m->places)[pair] * m->cols;
      const fb_rows row = {fb_at((void*)m->sorted_rows, first, m->dtype), 1, m->cols, m->cols};
      const float weight = fb_load((void*)m->weights, pair, m->weight_dtype);
      fb_layers_of(j->target)->weigh(&row, &weight, 1, scratch, m->dtype);
    }
    fb_floats_of(j->target)->narrow(
        scratch, NULL, fb_at((void*)m->tokens_rows, token * m->cols, m->dtype), m->cols, m->dtype);
  }
}

fb_status fb_cpu_combine(const fb_context* context, const fb_mixture* m) {
  fb_layer_job j = {context->target, m};
  return fb_parallel(m->tokens, 0.1 * (double)(m->cols * m->top), (size_t)m->cols * sizeof(float),
                     combine_tokens, &j);
}
