// Launching with the attributes that sm_90 added.
#pragma once

#include "gpu/device.cuh"

namespace fb {

// For kernels that call wait_for_previous_kernel. Blocks form clusters of `cluster` along x.
template <auto kKernel, class... Arguments>
fb_status launch_overlapped(const fb_context* context, dim3 grid, dim3 block, int shared_bytes,
                            unsigned cluster, const Arguments&... arguments) {
  // Code built for an older GPU holds no wait, so it must not start early. Its driver may also be
  // older than cudaLaunchKernelEx.
  if (device_of(context->target).code < 90)
    return launch<kKernel>(context, grid, block, shared_bytes, arguments...);
  FB_TRY(allow_shared<kKernel>(context->target, shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const unsigned count = cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config = {grid,       block, size_t(shared_bytes), stream_of(context),
                                     attributes, count};
  return check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace fb
