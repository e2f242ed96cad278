// Numbers the devices, and keeps each one's queues.
#include "xpu/device.hpp"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

namespace fb {
namespace {

struct Device {
  Device(const sycl::device& handle, int position) : handle(handle), position(position) {}

  const sycl::device handle;
  const int position;
  std::once_flag opened;
  std::optional<sycl::queue> queue;
  std::mutex lock;
  std::vector<sycl::queue> busy;  // given work since the last wait for all of it
};

bool can_run_kernels(const sycl::device& device) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  return device.has(sycl::aspect::usm_device_allocations) && device.has(sycl::aspect::fp16) &&
         std::count(sizes.begin(), sizes.end(), size_t(kLanes)) &&
         device.get_info<sycl::info::device::max_work_group_size>() >= kThreads;
}

enum Kind { kDiscrete, kIntegrated, kOtherGpu, kOther, kKinds };

Kind kind_of(const sycl::device& device) {
  if (!device.is_gpu()) return kOther;
  if (device.get_backend() != sycl::backend::ext_oneapi_level_zero) return kOtherGpu;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"  // its successor needs oneAPI 2025.3
  return device.get_info<sycl::info::device::host_unified_memory>() ? kIntegrated : kDiscrete;
#pragma GCC diagnostic pop
}

// Level Zero's GPUs come first, the discrete ones leading, so that PyTorch's numbers hold here.
// OpenCL shows the same GPUs again, so its own count only where Level Zero has none.
std::deque<Device> find_devices() {
  const std::vector<sycl::device> all = sycl::device::get_devices();
  std::deque<Device> found;
  for (int kind = 0; kind < kKinds; kind++) {
    if (kind == kOtherGpu && !found.empty()) continue;
    for (size_t position = 0; position < all.size(); position++)
      if (kind_of(all[position]) == kind && can_run_kernels(all[position]))
        found.emplace_back(all[position], int(position));
  }
  return found;
}

// Never destroyed: at exit the runtime may have gone first.
std::deque<Device>& devices() {
  static auto* const found = new std::deque<Device>(find_devices());
  return *found;
}

void rethrow_first(const sycl::exception_list& errors) {
  if (errors.size()) std::rethrow_exception(*errors.begin());
}

void drain(Device& device) {
  for (sycl::queue& queue : device.busy) queue.wait();
  device.busy.clear();
}

bool is_default(uintptr_t stream) { return stream <= 2; }

}  // namespace

sycl::queue& queue_of(int32_t target, uintptr_t stream) {
  if (!is_default(stream)) return *reinterpret_cast<sycl::queue*>(stream);
  Device& device = devices()[target];
  // A queue made from a device alone has its platform's default context, as PyTorch's and dpctl's
  // have, so their memory and ours serve each other.
  std::call_once(device.opened, [&] {
    device.queue.emplace(device.handle, rethrow_first, sycl::property::queue::in_order());
  });
  return *device.queue;
}

void note_work(int32_t target, const sycl::queue& queue) {
  constexpr size_t kMostQueues = 256;  // more than PyTorch's pool of streams
  Device& device = devices()[target];
  const std::lock_guard<std::mutex> lock(device.lock);
  if (std::count(device.busy.begin(), device.busy.end(), queue)) return;
  if (device.busy.size() == kMostQueues) drain(device);
  device.busy.push_back(queue);
}

// SYCL cannot wait for a device, only for the queues that it is told of.
void wait_for_all_work(int32_t target) {
  Device& device = devices()[target];
  const std::lock_guard<std::mutex> lock(device.lock);
  drain(device);
}

fb_status require_float64(const fb_context* context, const char* what) {
  if (devices()[context->target].handle.has(sycl::aspect::fp64)) return FB_OK;
  return fb_fail(FB_UNSUPPORTED, "%s needs float64, which xpu:%d lacks; use the CPU for it", what,
                 context->target);
}

}  // namespace fb

fb_status fb_xpu_device_count(int32_t* count) {
  return fb::guarded("listing the devices", [&] { *count = int32_t(fb::devices().size()); });
}

fb_status fb_xpu_describe_device(int32_t target, fb_xpu_device* description) {
  fb_context context = {target, 0, 0};
  FB_TRY(fb_enter(&context));
  return fb::guarded("reading the device's properties", [&] {
    const fb::Device& device = fb::devices()[target];
    std::snprintf(description->name, sizeof description->name, "%s",
                  device.handle.get_info<sycl::info::device::name>().c_str());
    description->memory = device.handle.get_info<sycl::info::device::global_mem_size>();
    description->position = device.position;
    description->is_gpu = device.handle.is_gpu();
  });
}

fb_status fb_enter(fb_context* context) {
  const int32_t target = context->target;
  int32_t count = 0;
  FB_TRY(fb_xpu_device_count(&count));
  FB_REQUIRE(target >= 0 && target < count, "there is no xpu:%d: SYCL shows %d", target, count);
  FB_REQUIRE(fb::is_default(context->stream) ||
                 fb::queue_of(target, context->stream).get_device() == fb::devices()[target].handle,
             "the stream is a queue of another device than xpu:%d", target);
  return FB_OK;
}

void fb_leave(const fb_context*) {}

const char* fb_describe(void) {
  return "{\"family\": \"xpu\", \"toolkit\": \"" FB_SYCL_RUNTIME
         "\", \"machine_code\": [], \"ptx\": []}";
}

fb_status fb_set_num_threads(int32_t) { return FB_OK; }
int32_t fb_get_num_threads(void) { return 1; }
void fb_release_team(void) {}
