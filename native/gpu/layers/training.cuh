// The calls of fewbits_training.h.
#pragma once

#include "gpu/layers/layers.cuh"

namespace fb::layers {

fb_status short_convolve(const fb_context* context, const fb_short_convolution* s, bool backward);
fb_status combine_backward(const fb_context* context, const fb_mixture_gradient* gradient);
fb_status cross_entropy(const fb_context* context, const fb_logits* logits);

#ifndef FB_HIP

fb_status delta_rule_workspace(const fb_context* context, const fb_delta_rule* rule,
                               int64_t* bytes);
fb_status delta_rule(const fb_context* context, const fb_delta_rule* rule, bool backward);
// With `bytes`, these only check their request and size its workspace.
fb_status multiply_thin(const fb_context* context, const fb_thin_products* all, int64_t* bytes);
fb_status merge(const fb_context* context, const fb_merger* merger, int64_t* bytes);
fb_status pack_factors(const fb_context* context, const fb_packing* packing);

// In mma's operands and results, lane 4g + t has rows g and g + 8, and columns 2t and 2t + 1.
FB_DEVICE int lane_g() { return threadIdx.x % kLanes / 4; }
FB_DEVICE int lane_t() { return threadIdx.x % 4; }

// Of 8 x 8 elements of 16 bits.
FB_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

#endif

}  // namespace fb::layers
