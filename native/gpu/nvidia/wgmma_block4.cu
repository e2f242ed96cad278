// The wgmma kernel for kBlock4.
#include "gpu/nvidia/wgmma_kernel.cuh"

namespace fb::wgmma_tiles {

fb_status run_block4(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  return start<kBlock4>(context, plan, operands);
}

}  // namespace fb::wgmma_tiles
