// The table that the entry points of common/layers.c call through.
#include "gpu/layers/training.cuh"

#ifndef __HIP_DEVICE_COMPILE__

const fb_layer_kernels* fb_backend_layers(void) {
  using namespace fb::layers;
#ifdef FB_HIP
  constexpr std::nullptr_t delta_rule = nullptr, delta_rule_workspace = nullptr,
                           multiply_thin = nullptr, merge = nullptr, pack_factors = nullptr;
#endif
  static const fb_layer_kernels kernels = {attend_workspace,
                                           attend,
                                           multiply_dense,
                                           interpret,
                                           convolve,
                                           recur,
                                           route,
                                           dispatch,
                                           combine,
                                           pick,
                                           short_convolve,
                                           delta_rule,
                                           delta_rule_workspace,
                                           multiply_thin,
                                           merge,
                                           pack_factors,
                                           combine_backward,
                                           cross_entropy,
                                           sample};
  return &kernels;
}

#endif
