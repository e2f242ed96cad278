// Memory and stream calls for callers that have no GPU framework.
#include "gpu/device.cuh"

namespace fb {
namespace {

fb_status allocate(const fb_context*, uintptr_t* address, int64_t bytes, fb_memory kind) {
  void* pointer = nullptr;
  const size_t size = fb_max(bytes, 1);  // an empty array still gets an address of its own
  FB_TRY(kind == FB_PINNED_MEMORY
             ? check(allocate_pinned(&pointer, size), "allocating pinned host memory")
             : check(gpu(Malloc)(&pointer, size), "allocating GPU memory"));
  *address = reinterpret_cast<uintptr_t>(pointer);
  return FB_OK;
}

fb_status release(const fb_context*, void* pointer, fb_memory kind) {
  FB_TRY(check(gpu(DeviceSynchronize)(), "waiting for the GPU"));
  return check(kind == FB_PINNED_MEMORY ? free_pinned(pointer) : gpu(Free)(pointer),
               "freeing memory");
}

bool is_captured(gpu(Stream_t) stream) {
  // The default stream (0 or 1) never is, and asking is an error while another one is.
  if (reinterpret_cast<uintptr_t>(stream) <= 1) return false;
  gpu(StreamCaptureStatus) status;
  if (gpu(StreamIsCapturing)(stream, &status) == gpu(Success))
    return status != gpu(StreamCaptureStatusNone);
  (void)gpu(GetLastError)();
  return false;
}

fb_status record(const fb_context* context, uintptr_t* result) {
  *result = 0;
  if (is_captured(stream_of(context))) return FB_OK;
  gpu(Event_t) event;
  FB_TRY(check(gpu(EventCreateWithFlags)(&event, gpu(EventDisableTiming)), "creating an event"));
  const gpu(Error_t) error = gpu(EventRecord)(event, stream_of(context));
  if (error == gpu(Success))
    *result = reinterpret_cast<uintptr_t>(event);
  else
    (void)gpu(EventDestroy)(event);
  return check(error, "recording an event");
}

fb_status retire(const fb_context* context, uintptr_t* handle) {
  if (is_captured(stream_of(context))) return FB_OK;  // a query would spoil the capture
  const auto event = reinterpret_cast<gpu(Event_t)>(*handle);
  const gpu(Error_t) error = gpu(EventQuery)(event);
  if (error == gpu(ErrorNotReady)) {
    (void)gpu(GetLastError)();
    return FB_OK;
  }
  FB_TRY(check(error, "asking after an event"));
  *handle = 0;
  return check(gpu(EventDestroy)(event), "freeing an event");
}

fb_status wait_for(const fb_context* context, gpu(Stream_t) earlier) {
  if (is_captured(earlier) != is_captured(stream_of(context))) return FB_OK;
  gpu(Event_t) event;
  FB_TRY(check(gpu(EventCreateWithFlags)(&event, gpu(EventDisableTiming)), "creating an event"));
  gpu(Error_t) error = gpu(EventRecord)(event, earlier);
  if (error == gpu(Success)) error = gpu(StreamWaitEvent)(stream_of(context), event, 0);
  (void)gpu(EventDestroy)(event);
  return check(error, "ordering two streams");
}

}  // namespace
}  // namespace fb

using namespace fb;

fb_status fb_allocate(uintptr_t* address, int64_t bytes, fb_memory kind, int32_t target) {
  FB_REQUIRE(address && bytes >= 0, "allocate: no result, or a negative size");
  FB_RETURN_ON_TARGET(target, 0, allocate(context, address, bytes, kind));
}

fb_status fb_free(uintptr_t address, fb_memory kind, int32_t target) {
  FB_RETURN_ON_TARGET(target, 0, release(context, reinterpret_cast<void*>(address), kind));
}

fb_status fb_copy(uintptr_t to, uintptr_t from, int64_t bytes, int32_t target, uintptr_t stream) {
  if (!bytes) return FB_OK;
  FB_REQUIRE(to && from && bytes > 0, "copy: a null address or a negative size");
  FB_RETURN_ON_TARGET(
      target, stream,
      check(gpu(MemcpyAsync)(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes,
                             gpu(MemcpyDefault), stream_of(context)),
            "copying"));
}

fb_status fb_zero(uintptr_t address, int64_t bytes, int32_t target, uintptr_t stream) {
  if (!bytes) return FB_OK;
  FB_REQUIRE(address && bytes > 0, "zero: a null address or a negative size");
  FB_RETURN_ON_TARGET(
      target, stream,
      check(gpu(MemsetAsync)(reinterpret_cast<void*>(address), 0, bytes, stream_of(context)),
            "clearing memory"));
}

fb_status fb_synchronize(int32_t target, uintptr_t stream) {
  FB_RETURN_ON_TARGET(target, stream,
                      check(gpu(StreamSynchronize)(stream_of(context)), "waiting for the stream"));
}

fb_status fb_record_event(uintptr_t* event, int32_t target, uintptr_t stream) {
  FB_REQUIRE(event, "record_event: no result");
  FB_RETURN_ON_TARGET(target, stream, record(context, event));
}

fb_status fb_retire_event(uintptr_t* event, int32_t target, uintptr_t stream) {
  FB_REQUIRE(event && *event, "retire_event: no event");
  FB_RETURN_ON_TARGET(target, stream, retire(context, event));
}

fb_status fb_stream_wait(uintptr_t earlier, int32_t target, uintptr_t stream) {
  if (earlier == stream) return FB_OK;
  FB_RETURN_ON_TARGET(target, stream, wait_for(context, reinterpret_cast<gpu(Stream_t)>(earlier)));
}
