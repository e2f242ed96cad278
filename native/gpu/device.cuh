// What host code knows of a GPU, and how it launches kernels there.
#pragma once

#include <atomic>

#include "common/backend.h"
#include "gpu/portability.cuh"

namespace fb {

constexpr int kMaxDevices = 64;

struct Device {
  int capability;  // 90 for compute capability 9.0
  int code;        // the architecture that the code running on it was compiled for, likewise
  bool has_wgmma;  // that code is sm_90a
  int processors;
  int shared_bytes;  // the most one block may ask for
  double bytes_per_microsecond;
};

// Valid for any target that fb_enter has accepted.
const Device& device_of(int32_t target);

// Turns a runtime error into a status whose message names `what` was being done.
fb_status check(gpu(Error_t) error, const char* what);

inline gpu(Stream_t) stream_of(const fb_context* context) {
  return reinterpret_cast<gpu(Stream_t)>(context->stream);
}

// A kernel must ask once per device for more than 48 KB of shared memory, its static part included.
template <auto kKernel>
fb_status allow_shared(int32_t target, int bytes) {
  constexpr int kUnasked = 32 * 1024;  // no kernel that has both has 16 KB of static
  static std::atomic<bool> allowed[kMaxDevices];
  if (bytes <= kUnasked || allowed[target].load(std::memory_order_acquire)) return FB_OK;
  const void* kernel = reinterpret_cast<const void*>(kKernel);
  gpu(FuncAttributes) attributes;
  FB_TRY(check(gpu(FuncGetAttributes)(&attributes, kernel), "loading a kernel"));
  const int most = device_of(target).shared_bytes - int(attributes.sharedSizeBytes);
  FB_TRY(check(gpu(FuncSetAttribute)(kernel, gpu(FuncAttributeMaxDynamicSharedMemorySize), most),
               "reserving shared memory"));
  allowed[target].store(true, std::memory_order_release);
  return FB_OK;
}

template <auto kKernel, class... Arguments>
fb_status launch(const fb_context* context, dim3 grid, dim3 block, int shared_bytes,
                 Arguments... arguments) {
  FB_TRY(allow_shared<kKernel>(context->target, shared_bytes));
  kKernel<<<grid, block, shared_bytes, stream_of(context)>>>(arguments...);
  return check(gpu(GetLastError)(), "launching a kernel");
}

// Blocks for a kernel that strides over `pieces` of work: enough to fill the GPU, and no more.
inline unsigned striding_grid(const fb_context* context, int64_t pieces, int blocks_per_sm) {
  const int64_t resident = int64_t(device_of(context->target).processors) * blocks_per_sm;
  return unsigned(fb_max(1, fb_min(pieces, resident)));
}

}  // namespace fb
