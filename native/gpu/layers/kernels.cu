// The table that the entry points of common/layers.c call through.
#include "gpu/layers/layers.cuh"

#ifndef __HIP_DEVICE_COMPILE__

const fb_layer_kernels* fb_backend_layers(void) {
  using namespace fb::layers;
#ifdef FB_HIP
  constexpr std::nullptr_t adapt_workspace = nullptr, adapt = nullptr, adapt_backward = nullptr;
#endif
  static const fb_layer_kernels kernels = {add_norm,
                                           norm_backward,
                                           swiglu,
                                           swiglu_backward,
                                           rotate,
                                           attend_workspace,
                                           attend,
                                           multiply_dense,
                                           interpret,
                                           convolve,
                                           recur,
                                           route,
                                           dispatch,
                                           combine,
                                           pick,
                                           adapt_workspace,
                                           adapt,
                                           adapt_backward,
                                           /*short_convolve=*/nullptr,
                                           /*delta_rule=*/nullptr,
                                           sample};
  return &kernels;
}

#endif
