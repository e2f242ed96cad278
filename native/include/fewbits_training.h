/* The ABI for training recurrent layers. The rules of fewbits_layers.h hold, and cffi parses this
 * file after that one. Only the CPU has these calls: the others answer FB_UNSUPPORTED.
 *
 * A row of the batch may hold several sequences, packed. `starts` has a byte for each of its
 * tokens, as (batch, tokens), which is 1 where all that came before is forgotten. It may be null.
 * No array need be (16). */
#ifndef FEWBITS_TRAINING_H
#define FEWBITS_TRAINING_H

#include "fewbits_layers.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

typedef struct fb_short_convolution {
  fb_convolution convolution; /* with no state */
  uintptr_t starts;
  fb_strided grad_x; /* as x. This and the next are for the backward call */
  /* float32 (batch, taps + 1, channels): each row's share, with the bias's last; may be null */
  uintptr_t grad_weight;
} fb_short_convolution;

fb_status fb_short_convolve(const fb_short_convolution* c, int32_t target, uintptr_t stream);

/* Reads the result's gradient in `out`. */
fb_status fb_short_convolve_backward(const fb_short_convolution* c, int32_t target,
                                     uintptr_t stream);

#define FB_STATE_INTERVAL 256 /* tokens */

/* The recurrence has a beta, and its step is the logarithm of the decay: it has no functions, bias,
 * rate or skip, and its limits are infinite. */
typedef struct fb_delta_rule {
  fb_recurrence recurrence;
  uintptr_t starts;
  /* float32 (batch, heads, intervals, key_size, value_size): the state before each interval. The
   * forward call fills it unless it is null, and the backward call reads it. */
  uintptr_t states;
  /* These are for the backward call, and of any fb_dtype. */
  fb_strided grad_q, grad_k; /* (batch, tokens, heads, key_size): each head's share */
  fb_strided grad_v, grad_step, grad_beta;
  fb_strided grad_first_state; /* may be null */
} fb_delta_rule;

fb_status fb_apply_delta_rule(const fb_delta_rule* rule, int32_t target, uintptr_t stream);

/* Reads the results' gradients in `out` and `last_state`. */
fb_status fb_apply_delta_rule_backward(const fb_delta_rule* rule, int32_t target, uintptr_t stream);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
