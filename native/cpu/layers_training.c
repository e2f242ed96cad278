/* How recurrent layers over whole sequences are shared among threads. */
#include "cpu/layers.h"
#include "cpu/pool.h"

enum { CHANNELS = 512 }; /* of one item, whose rows then stay in L1 */

typedef struct convolution_job {
  fb_convolution_kernel* kernel;
  const fb_short_convolution* request;
} convolution_job;

static void convolve_channels(void* argument, int64_t begin, int64_t end, void* scratch) {
  const convolution_job* j = argument;
  const int64_t channels = j->request->convolution.channels;
  for (int64_t item = begin, pieces = fb_ceil_div(channels, CHANNELS); item < end; item++) {
    const int64_t first = item % pieces * CHANNELS;
    j->kernel(j->request, item / pieces, first, fb_min(CHANNELS, channels - first), scratch);
  }
}

fb_status fb_cpu_short_convolve(const fb_context* context, const fb_short_convolution* s,
                                bool backward) {
  const fb_layer_vectors* vectors = fb_layers_of(context->target);
  const fb_convolution* c = &s->convolution;
  convolution_job j = {backward ? vectors->short_convolve_backward : vectors->short_convolve, s};
  return fb_parallel(c->batch * fb_ceil_div(c->channels, CHANNELS), CHANNELS * (6.0 + c->tokens),
                     FB_WINDOW_ROWS * CHANNELS * sizeof(float), convolve_channels, &j);
}

typedef struct rule_job {
  fb_rule_kernel* kernel;
  const fb_delta_rule* request;
} rule_job;

static void run_heads(void* argument, int64_t begin, int64_t end, void* scratch) {
  const rule_job* j = argument;
  const int64_t heads = j->request->recurrence.heads;
  for (int64_t item = begin; item < end; item++)
    j->kernel(j->request, item / heads, item % heads, scratch);
}

fb_status fb_cpu_delta_rule_workspace(const fb_context* context, const fb_delta_rule* rule,
                                      int64_t* bytes) {
  (void)context, (void)rule;
  *bytes = 0;
  return FB_OK;
}

fb_status fb_cpu_delta_rule(const fb_context* context, const fb_delta_rule* rule, bool backward) {
  FB_REQUIRE(!backward || rule->states, "delta_rule: the states are missing");
  const fb_layer_vectors* vectors = fb_layers_of(context->target);
  const fb_recurrence* r = &rule->recurrence;
  const int64_t keys = fb_rule_padded(r->key_size), values = fb_rule_padded(r->value_size);
  /* A chunk with its state. What else either pass holds is less than two more. */
  const int64_t chunk = keys * values + FB_RULE_CHUNK * (2 * keys + 2 * values + 3 * FB_RULE_CHUNK);
  const int64_t floats = chunk * (2 + (backward ? FB_RULE_CHUNKS : 0));
  rule_job j = {backward ? vectors->delta_rule_backward : vectors->delta_rule, rule};
  return fb_parallel((int64_t)r->batch * r->heads,
                     (backward ? 0.3 : 0.1) * (double)(keys * values) * fb_rule_padded(r->tokens),
                     (size_t)floats * sizeof(float), run_heads, &j);
}
