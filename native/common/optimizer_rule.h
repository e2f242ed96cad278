/* The optimizers' arithmetic on elements, written once for every backend. The includer first
 * defines the names of cpu/scalar/vector.h and cpu/scalar/words.h that are used here: a vector is
 * one float on a GPU or in portable C, and a register of them elsewhere. Callers pass `rule`,
 * `is_signed` and, where they can, `slots` as constants. */
#ifndef FEWBITS_COMMON_OPTIMIZER_RULE_H
#define FEWBITS_COMMON_OPTIMIZER_RULE_H

#include "common/optimizer.h"

/* Leaves room for a block's scale, which is a little above its largest state. */
#define FB_LARGEST_STATE 8e37f

FB_SPECIALISED fb_vector fb_blend(float a, fb_vector x, float b, fb_vector y) {
  return fb_vfma(fb_vset(a), x, b * y);
}

/* Advances `state`, of which slots not in use are zero, and returns the direction of the step. */
FB_SPECIALISED fb_vector fb_direction(fb_rule rule, int slots, const fb_coefficients* c,
                                      fb_vector g, fb_vector state[FB_SLOTS]) {
  if (rule == FB_LION) {
    const fb_vector vote = fb_blend(c->mix[0], g, c->mix[1], state[0]), zero = fb_vset(0);
    state[0] = fb_blend(c->decay[0], state[0], c->weight[0], g);
    return fb_vselect(fb_vless(zero, fb_vabs(vote)), fb_vcopysign(fb_vset(1), vote), zero);
  }
  if (rule == FB_SGD) {
    state[0] = fb_blend(c->decay[0], state[0], c->weight[0], g);
    return fb_blend(c->mix[0], g, c->mix[1], state[0]);
  }
  if (rule == FB_RMSPROP || rule == FB_ADAGRAD) {
    fb_vector square = g * g;
    if (slots & FB_EXTRA) {
      /* The variance has its own recurrence. As a difference of 8-bit averages it is all noise. */
      square = c->decay[1] * (g - state[2]) * (g - state[2]);
      state[2] = fb_blend(c->decay[2], state[2], c->weight[2], g);
    }
    state[1] = fb_blend(c->decay[1], state[1], c->weight[1], square);
    const fb_vector scaled = fb_vdiv(g, fb_vsqrt(state[1]) + c->eps);
    if (!(slots & FB_FIRST)) return scaled;
    return state[0] = fb_vfma(fb_vset(c->decay[0]), state[0], scaled);
  }
  fb_vector average = state[0] = fb_blend(c->decay[0], state[0], c->weight[0], g);
  fb_vector square = state[1] = fb_vfma(c->weight[1] * g, g, c->decay[1] * state[1]);
  if (rule == FB_ADEMAMIX) {
    state[2] = fb_blend(c->decay[2], state[2], c->weight[2], g);
    average = fb_blend(c->mix[0], average, c->mix[1], state[2]);
  } else if (slots & FB_EXTRA) {
    square = state[2] = fb_vmax(state[2], square);
  }
  return fb_vdiv(average, fb_vsqrt(square) + c->eps);
}

/* Returns the new parameter. Where the gradient is skipped or would leave a state not finite, it
 * returns `otherwise` and keeps the state. */
FB_SPECIALISED fb_vector fb_update(fb_rule rule, int slots, const fb_coefficients* c, fb_vector p,
                                   fb_vector gradient, fb_vector state[FB_SLOTS],
                                   fb_vector otherwise) {
  if (rule == FB_RMSPROP || rule == FB_ADAGRAD) state[1] = state[1] + c->initial_accumulator;
  fb_vector next[FB_SLOTS] = {state[0], state[1], state[2]};
  const fb_vector g = fb_blend(c->coupled_decay, p, c->gradient_scale, gradient);
  const fb_vector direction = fb_direction(rule, slots, c, g, next);
  fb_vector size = fb_vabs(next[rule == FB_RMSPROP || rule == FB_ADAGRAD ? 1 : 0]);
  if (rule == FB_ADAM || rule == FB_ADEMAMIX) size = size + next[1];
  if (rule == FB_RMSPROP && slots & FB_FIRST) size = size + fb_vabs(next[0]);
  const fb_mask sound = fb_vboth(fb_vless(size, fb_vset(FB_LARGEST_STATE)),
                                 fb_vless(fb_vset(c->skipped_gradient), fb_vabs(gradient)));
  if (slots & FB_FIRST) state[0] = fb_vselect(sound, next[0], state[0]);
  if (slots & FB_SECOND) state[1] = fb_vselect(sound, next[1], state[1]);
  if (slots & FB_EXTRA) state[2] = fb_vselect(sound, next[2], state[2]);
  return fb_vselect(sound, fb_blend(-c->rate, direction, c->keep, p), otherwise);
}

/* One of the two bfloat16 values around `value`, each with the chance that makes the mean exact. */
FB_SPECIALISED fb_vector fb_round_at_random(fb_vector value, fb_words index, uint32_t key) {
  fb_words noise = (index ^ key) * 0x9e3779b1u;
  noise = (noise ^ noise >> 15) * 0x85ebca6bu + key;
  noise = (noise ^ noise >> 13) * 0xc2b2ae35u;
  const fb_vector rounded = fb_vfrom_bits((fb_vbits(value) + (noise >> 16)) & 0xffff0000u);
  return fb_vselect(fb_vless(fb_vabs(value), fb_vset(FB_LARGEST_STATE)), rounded, value);
}

/* ---- 8-bit state ----
 *
 * A dynamic map has evenly spaced levels in each of seven decades, so a value's fractional position
 * among them takes a few multiply-adds and no search. Noise in [0, 1) is added before the fraction
 * is dropped: rounding to nearest would freeze any average that moves less than half a level a
 * step. The noise of an element runs through the multiples of an irrational number as the steps go
 * by, which covers [0, 1) more evenly than random draws do. */

/* A block's largest state goes to the last level below 1, as the signed map has no -1. */
FB_SPECIALISED float fb_state_scale(float largest, bool is_signed) {
  return largest * (is_signed ? 1 / 0.99296875f : 1 / 0.996484375f);
}

/* After this factor, a linear function of a float's top 16 bits changes its integer part only in
 * the gaps between decades, where either neighbour's formula is right. */
#define FB_DECADE_SKEW 1.125f
#define FB_DECADE_SLOPE 19646u
#define FB_DECADE_OFFSET (804305469u + (1u << 23))
#define FB_SMALLEST_STATE_SCALE 1e-37f

/* By decade, for fb_vpick: one over the decade's width. */
#define FB_PER_DECADE(top) (1 / (0.9f * FB_DECADE_SKEW * top))
#define FB_DECADE_TABLE                                                                   \
  FB_PER_DECADE(1e-6f), FB_PER_DECADE(1e-5f), FB_PER_DECADE(1e-4f), FB_PER_DECADE(1e-3f), \
      FB_PER_DECADE(1e-2f), FB_PER_DECADE(1e-1f), FB_PER_DECADE(1.0f), 0

/* What a block's states are multiplied by in fb_encode_state. */
FB_SPECIALISED fb_vector fb_state_factor(float scale) {
  return fb_vdiv(fb_vset(FB_DECADE_SKEW),
                 fb_vmax(fb_vset(scale), fb_vset(FB_SMALLEST_STATE_SCALE)));
}

FB_SPECIALISED fb_words fb_state_noise(int slot, fb_words index, uint32_t step) {
  const uint32_t golden = 0x9e3779b9u, root2 = 0x6a09e667u, root3 = 0xbb67ae85u;
  return index * (slot == 0   ? root2
                  : slot == 1 ? root3
                              : golden) +
         step * (slot == 0   ? root3
                 : slot == 1 ? golden
                             : root2);
}

/* The code is the low byte of the result. Zero stays zero, and a positive state on the unsigned map
 * never becomes it, since the step divides by its root. */
FB_SPECIALISED fb_words fb_encode_state(fb_vector state, fb_vector factor, bool is_signed,
                                        fb_words noise, fb_octet decades) {
  const fb_vector u = (is_signed ? fb_vabs(state) : state) * factor;
  /* A float whose exponent is 1 + the decade, counted from the smallest. */
  const fb_words marker = fb_vbits(
      fb_vmax(fb_vfrom_bits((fb_vbits(u) >> 16) * FB_DECADE_SLOPE + FB_DECADE_OFFSET), fb_vset(2)));
  const fb_vector levels = fb_vfrom_bits(marker & 0x7f800000u) * (is_signed ? 0.5f : 1.0f);
  const fb_vector fraction = fb_vfma(u, fb_vpick(decades, marker >> 23), fb_vset(-1 / 9.0f));
  const fb_vector within = fb_vfma(fraction, levels, fb_vset(-0.5f));
  /* The gap below a decade's first level is 3/5 of its spacing, and that above its last is 3. */
  const fb_vector below = within * (5 / 3.0f);
  const fb_vector above =
      fb_vfma(within, fb_vset(1 / 3.0f), fb_vfma(levels, fb_vset(2 / 3.0f), fb_vset(-2 / 3.0f)));
  fb_vector position = levels + fb_vmin(within, fb_vmin(below, above));
  /* From 256 to 512 a float is a fixed-point number with 15 bits of fraction. */
  if (is_signed) {
    position = fb_vmin(fb_vmax(position, fb_vset(0)), fb_vset(127));
    position = fb_vcopysign(position, state) + (256.0f + 127.0f);
  } else {
    position = fb_vmin(fb_vmax(position, fb_vset(2)), fb_vset(255)) + 255.0f;
    position = fb_vselect(fb_vless(fb_vset(0), state), position, fb_vset(256));
  }
  return (fb_vbits(position) + (noise >> 17)) >> 15;
}

#endif
