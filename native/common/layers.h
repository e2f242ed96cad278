/* What a library supplies for a transformer's layers. As in backend.h, the entry points have
 * checked the arguments and entered the target. */
#ifndef FEWBITS_COMMON_LAYERS_H
#define FEWBITS_COMMON_LAYERS_H

#include "common/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fb_layer_kernels {
  fb_status (*add_norm)(const fb_context* context, const fb_norm* norm);
  fb_status (*norm_backward)(const fb_context* context, const fb_norm_gradient* norm);
  fb_status (*swiglu)(const fb_context* context, const fb_gate* gate);
  fb_status (*swiglu_backward)(const fb_context* context, const fb_gate* gate);
  fb_status (*rotate)(const fb_context* context, const fb_rotation* rotation);
  fb_status (*attend_workspace)(const fb_context* context, const fb_attention* a, int64_t* bytes);
  fb_status (*attend)(const fb_context* context, const fb_attention* a);
  fb_status (*multiply_dense)(const fb_context* context, const fb_dense* dense);
  fb_status (*route)(const fb_context* context, const fb_routing* routing);
  fb_status (*combine)(const fb_context* context, const fb_routing* routing);
  /* These may be null. */
  fb_status (*adapt_workspace)(const fb_context* context, const fb_adapters* a, int64_t* bytes);
  fb_status (*adapt)(const fb_context* context, const fb_adapters* a);
  fb_status (*adapt_backward)(const fb_context* context, const fb_adapters* a);
} fb_layer_kernels;

/* Null if the library has none. */
const fb_layer_kernels* fb_backend_layers(void);

/* The first position that a new token at `length` attends to. */
FB_INLINE int64_t fb_window_start(const fb_attention* a, int64_t length) {
  return a->window ? fb_max(0, length + 1 - a->window) : 0;
}

#ifdef __cplusplus
}
#endif

#endif
