// Memory and queue calls for callers that have no framework, and the benchmarks' floor.
#include "fewbits_fetch.h"
#include "xpu/launch.hpp"

namespace fb {
namespace {

fb_status allocate(const fb_context* context, uintptr_t* address, int64_t bytes, fb_memory kind) {
  constexpr size_t kAlignment = 256;
  const bool pinned = kind == FB_PINNED_MEMORY;
  void* pointer = nullptr;
  FB_TRY(guarded("allocating memory", [&] {
    // An empty array still gets an address of its own.
    pointer = sycl::aligned_alloc(kAlignment, fb_max(bytes, 1), queue_of(context->target, 0),
                                  pinned ? sycl::usm::alloc::host : sycl::usm::alloc::device);
  }));
  if (!pointer)
    return fb_fail(FB_OUT_OF_MEMORY, "allocating %lld bytes of %s memory: out of memory",
                   static_cast<long long>(bytes), pinned ? "pinned host" : "device");
  *address = reinterpret_cast<uintptr_t>(pointer);
  return FB_OK;
}

fb_status release(const fb_context* context, uintptr_t address) {
  return guarded("freeing memory", [&] {
    wait_for_all_work(context->target);
    sycl::free(reinterpret_cast<void*>(address), queue_of(context->target, 0));
  });
}

fb_status wait_for_queue(const fb_context* context, uintptr_t earlier) {
  return guarded("ordering two queues", [&] {
    const sycl::event done = queue_of(context->target, earlier).ext_oneapi_submit_barrier();
    queue_of(context->target, context->stream).ext_oneapi_submit_barrier({done});
  });
}

}  // namespace
}  // namespace fb

fb_status fb_allocate(uintptr_t* address, int64_t bytes, fb_memory kind, int32_t target) {
  FB_REQUIRE(address && bytes >= 0, "allocate: no result, or a negative size");
  FB_RETURN_ON_TARGET(target, 0, fb::allocate(context, address, bytes, kind));
}

fb_status fb_free(uintptr_t address, fb_memory, int32_t target) {
  FB_RETURN_ON_TARGET(target, 0, fb::release(context, address));
}

fb_status fb_copy(uintptr_t to, uintptr_t from, int64_t bytes, int32_t target, uintptr_t stream) {
  if (!bytes) return FB_OK;
  FB_REQUIRE(to && from && bytes > 0, "copy: a null address or a negative size");
  auto copy = [&](sycl::handler& handler) {
    handler.memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  };
  FB_RETURN_ON_TARGET(target, stream, fb::submit(context, "copying", copy));
}

fb_status fb_zero(uintptr_t address, int64_t bytes, int32_t target, uintptr_t stream) {
  if (!bytes) return FB_OK;
  FB_REQUIRE(address && bytes > 0, "zero: a null address or a negative size");
  auto zero = [&](sycl::handler& handler) {
    handler.memset(reinterpret_cast<void*>(address), 0, bytes);
  };
  FB_RETURN_ON_TARGET(target, stream, fb::submit(context, "clearing memory", zero));
}

fb_status fb_synchronize(int32_t target, uintptr_t stream) {
  auto wait = [&] { fb::queue_of(target, stream).wait_and_throw(); };
  FB_RETURN_ON_TARGET(target, stream, fb::guarded("waiting for the queue", wait));
}

fb_status fb_record_event(uintptr_t*, int32_t, uintptr_t) {
  return fb_fail(FB_UNSUPPORTED, "the SYCL library has no events");
}

fb_status fb_retire_event(uintptr_t* event, int32_t target, uintptr_t stream) {
  return fb_record_event(event, target, stream);
}

fb_status fb_fetch(const fb_fetching*, int32_t, uintptr_t) {
  return fb_fail(FB_UNSUPPORTED, "the SYCL library fetches no experts");
}

fb_status fb_stream_wait(uintptr_t earlier, int32_t target, uintptr_t stream) {
  if (earlier == stream) return FB_OK;
  FB_RETURN_ON_TARGET(target, stream, fb::wait_for_queue(context, earlier));
}

fb_status fb_backend_read(const fb_context* context, const void* address, int64_t bytes,
                          void* sink) {
  constexpr uint32_t kUnlikely = 0x9e3779b9u;
  return fb::for_items(context, bytes / sizeof(sycl::uint4), [=](int64_t i) {
    const sycl::uint4 words = static_cast<const sycl::uint4*>(address)[i];
    const uint32_t mix = words[0] ^ words[1] ^ words[2] ^ words[3];
    if (mix == kUnlikely) *static_cast<uint32_t*>(sink) = mix;  // keeps the load alive
  });
}
