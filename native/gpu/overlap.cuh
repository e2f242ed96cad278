// Programmatic dependent launch for portable kernels, where there is any. The next kernel may start
// at once, since it waits in its turn for this one. Until await_inputs, a kernel may only prefetch,
// or read what the ABI says is settled.
#pragma once

#include "gpu/device.cuh"

#ifndef FB_HIP
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/ptx.cuh"
#endif

namespace fb {

#ifdef FB_HIP
FB_DEVICE void let_next_kernel_start() {}
FB_DEVICE void await_inputs() {}
FB_DEVICE void prefetch_l2(const void*) {}
FB_DEVICE void prefetch_l1(const void*) {}
#else
FB_DEVICE void await_inputs() { wait_for_previous_kernel(); }
#endif

// Asks L2 for adjacent bytes in one request, on the GPUs whose kernels start early.
FB_DEVICE void prefetch_run([[maybe_unused]] const void* first, [[maybe_unused]] int bytes) {
#if !defined(FB_HIP) && __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 12
  if (bytes >= 16)
    prefetch_l2(reinterpret_cast<const void*>(uintptr_t(first) & ~uintptr_t(15)), bytes & ~15);
#endif
}

template <auto kKernel, class... Arguments>
fb_status start_early(const fb_context* context, dim3 grid, dim3 block, int shared_bytes,
                      const Arguments&... arguments) {
#ifdef FB_HIP
  return launch<kKernel>(context, grid, block, shared_bytes, arguments...);
#else
  return launch_overlapped<kKernel>(context, grid, block, shared_bytes, 1, arguments...);
#endif
}

}  // namespace fb
