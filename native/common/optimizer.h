/* What the optimizer kernels of every library share, short of the arithmetic on elements. */
#ifndef FEWBITS_COMMON_OPTIMIZER_H
#define FEWBITS_COMMON_OPTIMIZER_H

#include <math.h>

#include "common/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { FB_FIRST = 1, FB_SECOND = 2, FB_EXTRA = 4 }; /* the bits of fb_optimizer.slots */
enum { FB_SIGNED_ZERO_CODE = 127 };

/* Sums of squares over a tensor. */
typedef struct fb_norms {
  double values;
  double direction;
} fb_norms;

typedef struct fb_optimizer_job {
  const fb_optimizer* optimizer;
  const fb_parameter* parameters;
  int32_t count;
  fb_norms* norms; /* one per parameter; null without a trust ratio */
  void* scratch;
} fb_optimizer_job;

int64_t fb_backend_optimizer_scratch(const fb_parameter* parameters, int32_t count);
fb_status fb_backend_optimizer_measure(const fb_context* context, const fb_optimizer_job* job);
fb_status fb_backend_optimizer_step(const fb_context* context, const fb_optimizer_job* job);

FB_INLINE bool fb_slot_is_signed(fb_rule rule, int slot) {
  return slot == 0 || (slot == 2 && rule != FB_ADAM);
}

FB_INLINE bool fb_has_8bit_state(const fb_parameter* parameter, int slots) {
  return slots && parameter->scales[slots & FB_FIRST ? 0 : 1];
}

/* Every option and schedule, folded into the few numbers that one step of one tensor needs.
 * With G = gradient_scale * g + coupled_decay * p, a state s becomes decay * s + weight * (G or its
 * square), and p becomes keep * p - rate * (the rule's direction). */
typedef struct fb_coefficients {
  float gradient_scale, coupled_decay;
  float decay[FB_SLOTS], weight[FB_SLOTS];
  float mix[2]; /* of the two terms of the direction, where it has two */
  float eps, initial_accumulator;
  float keep, rate;
  float skipped_gradient; /* an element is updated only if |g| is above this */
  uint32_t step;
  uint32_t rounding_key; /* 0 to round parameters to nearest */
} fb_coefficients;

FB_INLINE double fb_warm_alpha(const fb_optimizer* o, double step) {
  return step < o->alpha_warmup ? o->alpha * step / o->alpha_warmup : o->alpha;
}

/* The half-life grows linearly from that of beta1. */
FB_INLINE double fb_warm_beta3(const fb_optimizer* o, double step) {
  if (step >= o->beta3_warmup) return o->beta3;
  const double done = step / o->beta3_warmup;
  return fmin(o->beta3, exp(1 / ((1 - done) / log(o->beta1) + done / log(o->beta3))));
}

FB_INLINE uint32_t fb_rounding_key(uint64_t seed, int64_t step) {
  uint64_t key = (seed * 0xd1342543de82ef95u + (uint64_t)step) * 0x9e3779b97f4a7c15u;
  key = (key ^ key >> 32) * 0xd6e8feb86659fd93u;
  return (uint32_t)(key >> 32) | 1;
}

FB_INLINE void fb_set_average(fb_coefficients* c, int slot, double decay, double weight) {
  c->decay[slot] = (float)decay;
  c->weight[slot] = (float)weight;
}

FB_INLINE void fb_set_mix(fb_coefficients* c, double first, double second) {
  c->mix[0] = (float)first;
  c->mix[1] = (float)second;
}

/* Fills in what belongs to the rule, and returns the factor that it puts on the learning rate. */
FB_INLINE double fb_set_rule(fb_coefficients* c, const fb_optimizer* o, double step) {
  fb_set_average(c, 0, o->beta1, 1 - o->beta1);
  fb_set_average(c, 1, o->beta2, 1 - o->beta2);
  fb_set_average(c, 2, o->beta2, 1 - o->beta2);
  fb_set_mix(c, 0, 1);
  c->eps = (float)o->eps;
  c->initial_accumulator = 0;
  switch (o->rule) {
    case FB_ADAM:
    case FB_ADEMAMIX: {
      const double first = o->bias_correction ? 1 - pow(o->beta1, step) : 1;
      const double second = o->bias_correction ? sqrt(1 - pow(o->beta2, step)) : 1;
      c->eps = (float)(o->eps * second);
      if (o->rule == FB_ADAM) return second / first;
      const double beta3 = fb_warm_beta3(o, step);
      fb_set_average(c, 2, beta3, 1 - beta3);
      fb_set_mix(c, 1 / first, fb_warm_alpha(o, step));
      return second;
    }
    case FB_LION:
      fb_set_average(c, 0, o->beta2, 1 - o->beta2);
      fb_set_mix(c, 1 - o->beta1, o->beta1);
      return 1;
    case FB_SGD:
      fb_set_average(c, 0, o->beta1, step > 1 && o->slots ? 1 - o->dampening : 1);
      if (o->nesterov) fb_set_mix(c, 1, o->beta1);
      return 1;
    case FB_RMSPROP:
      return 1;
    case FB_ADAGRAD:
      fb_set_average(c, 1, 1, 1);
      if (step == 1) c->initial_accumulator = (float)o->initial_accumulator;
      return 1 / (1 + (step - 1) * o->lr_decay);
  }
  return 1;
}

/* A tensor of zeros, or one with nowhere to go, takes a plain step. */
FB_INLINE double fb_trust_ratio(const fb_optimizer* o, const fb_norms* norms) {
  const double values = sqrt(norms->values), direction = sqrt(norms->direction);
  if (!(values > 0 && direction > 0)) return 1;
  if (o->trust == FB_TRUST_CLIP) return fmin(1.0, o->trust_coefficient * values / direction);
  return o->trust_coefficient * values /
         (o->rule == FB_SGD ? direction + o->weight_decay * values : direction);
}

/* With `measuring`, the coefficients instead make the "new parameter" the direction whose norm the
 * trust ratio needs, so that one kernel serves both passes. `norms` is then unused. */
FB_INLINE fb_coefficients fb_make_coefficients(const fb_optimizer* o, int64_t step, bool measuring,
                                               const fb_norms* norms) {
  fb_coefficients c;
  const double gain = fb_set_rule(&c, o, (double)step);
  const double lr = o->lr_address ? *(const float*)o->lr_address : o->lr;
  const double trust = o->trust && !measuring ? fb_trust_ratio(o, norms) : 1;
  const double decoupled = o->decoupled_decay ? o->weight_decay : 0;
  double coupled = o->weight_decay - decoupled, scale = o->gradient_scale;
  double keep = 1 - lr * decoupled, rate = lr * gain * trust;
  if (o->trust == FB_TRUST_CLIP && measuring) {
    keep = 0, rate = 1;
  } else if (o->trust == FB_TRUST_RATIO && o->rule == FB_ADAM) {
    /* LAMB counts the decay as part of its direction. */
    keep = measuring ? -decoupled : 1 - lr * trust * decoupled;
    if (measuring) rate = gain;
  } else if (o->trust == FB_TRUST_RATIO) {
    /* LARS measures the bare gradient, and applies its rate before the momentum. */
    if (measuring) {
      keep = coupled = 0;
      fb_set_mix(&c, 1, 0);
    } else {
      scale *= rate, coupled *= rate;
    }
    rate = 1;
  }
  c.gradient_scale = (float)scale;
  c.coupled_decay = (float)coupled;
  c.keep = (float)keep;
  c.rate = (float)rate;
  /* In floats: oneAPI 2025.3 turns an integer -1 that is chosen this way into +1. */
  c.skipped_gradient = o->skip_zeros ? 0.0f : -1.0f;
  c.step = (uint32_t)step;
  c.rounding_key = o->stochastic_rounding ? fb_rounding_key(o->seed, step) : 0;
  return c;
}

/* The number of the coming step. Unless `measuring`, a counter is advanced to it. */
FB_INLINE int64_t fb_take_step(const fb_parameter* parameter, bool measuring) {
  int64_t* counter = (int64_t*)parameter->counter;
  if (!counter) return parameter->step;
  return measuring ? *counter + 1 : ++*counter;
}

#ifdef __cplusplus
}
#endif

#endif
