// Devices and queues. A stream is the address of a sycl::queue, or 0 for the library's own.
#pragma once

#include <exception>
#include <sycl/sycl.hpp>

#include "common/backend.h"

// What the loader asks in place of a driver. _loader/xpu.py repeats these declarations.
extern "C" {

struct fb_xpu_device {
  char name[256];
  int64_t memory;
  int32_t position;  // among all SYCL devices, which is how DLPack and dpctl number them
  int32_t is_gpu;
};

#pragma GCC visibility push(default)
fb_status fb_xpu_device_count(int32_t* count);
fb_status fb_xpu_describe_device(int32_t target, fb_xpu_device* description);
#pragma GCC visibility pop
}

namespace fb {

constexpr int kLanes = 16;     // of a sub-group: the one size that every Intel GPU has
constexpr int kThreads = 256;  // of a work-group

// These may throw, so they belong inside `guarded`.
sycl::queue& queue_of(int32_t target, uintptr_t stream);
void note_work(int32_t target, const sycl::queue& queue);
void wait_for_all_work(int32_t target);

// Refuses `what` on a device without float64.
fb_status require_float64(const fb_context* context, const char* what);

// No exception may cross the C ABI.
template <class Work>
fb_status guarded(const char* what, Work work) {
  try {
    work();
    return FB_OK;
  } catch (const sycl::exception& error) {
    const bool is_full = error.code() == sycl::errc::memory_allocation;
    return fb_fail(is_full ? FB_OUT_OF_MEMORY : FB_DEVICE_ERROR, "%s: %s", what, error.what());
  } catch (const std::exception& error) {
    return fb_fail(FB_DEVICE_ERROR, "%s: %s", what, error.what());
  }
}

// Queues one command. Barriers keep its place on a queue that is out of order, as dpctl's are.
template <class Command>
fb_status submit(const fb_context* context, const char* what, Command command) {
  return guarded(what, [&] {
    sycl::queue& queue = queue_of(context->target, context->stream);
    if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
    queue.submit(command);
    if (!queue.is_in_order()) queue.ext_oneapi_submit_barrier();
    note_work(context->target, queue);
  });
}

inline fb_status clear(const fb_context* context, const void* address, int64_t bytes) {
  return fb_zero(reinterpret_cast<uintptr_t>(address), bytes, context->target, context->stream);
}

}  // namespace fb
