// Entering a GPU, and the facts about it that are read once.
#include <mutex>

#include "build_info.h"
#include "gpu/device.cuh"

namespace fb {
namespace {

Device devices[kMaxDevices];
std::atomic<bool> known[kMaxDevices];
std::mutex learning;

// Its attributes tell which of the library's architectures the driver picked.
__global__ void probe() {}

fb_status learn(int32_t target) {
  const std::lock_guard<std::mutex> lock(learning);
  if (known[target].load()) return FB_OK;
  Device& device = devices[target];
  auto read = [target](int& value, auto attribute) {
    return check(gpu(DeviceGetAttribute)(&value, attribute, target),
                 "reading the GPU's properties");
  };
  int major, minor, kilohertz, bus_bits;
  FB_TRY(read(major, kAttributeMajor));
  FB_TRY(read(minor, kAttributeMinor));
  FB_TRY(read(device.processors, kAttributeProcessors));
  FB_TRY(read(device.shared_bytes, kAttributeSharedPerBlock));
  FB_TRY(read(kilohertz, kAttributeMemoryKilohertz));
  FB_TRY(read(bus_bits, kAttributeMemoryBusBits));
  gpu(FuncAttributes) attributes;
  FB_TRY(check(gpu(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(probe)),
               "loading the kernels"));
  device.capability = major * 10 + minor;
  device.code = attributes.ptxVersion;
#if FB_WITH_WGMMA
  device.has_wgmma = device.capability == 90 && device.code == 90;
#endif
  // Two transfers a clock. Some integrated GPUs report no memory clock.
  constexpr double kLeastBytesPerMicrosecond = 5e4;
  const double rate = 2e-3 * kilohertz * bus_bits / 8;
  device.bytes_per_microsecond =
      rate > kLeastBytesPerMicrosecond ? rate : kLeastBytesPerMicrosecond;
  known[target].store(true, std::memory_order_release);
  return FB_OK;
}

}  // namespace

const Device& device_of(int32_t target) { return devices[target]; }

fb_status check(gpu(Error_t) error, const char* what) {
  if (error == gpu(Success)) return FB_OK;
  (void)gpu(GetLastError)();  // or the next launch would report this error again
  return fb_fail(error == gpu(ErrorMemoryAllocation) ? FB_OUT_OF_MEMORY : FB_DEVICE_ERROR,
                 "%s: %s (%s)", what, gpu(GetErrorString)(error), gpu(GetErrorName)(error));
}

}  // namespace fb

fb_status fb_enter(fb_context* context) {
  const int32_t target = context->target;
  FB_REQUIRE(target >= 0 && target < fb::kMaxDevices, "GPU %d is outside 0 to %d", target,
             fb::kMaxDevices - 1);
  int current;
  FB_TRY(fb::check(gpu(GetDevice)(&current), "finding the current GPU"));
  context->restore = current;
  if (current != target) FB_TRY(fb::check(gpu(SetDevice)(target), "selecting the GPU"));
  if (fb::known[target].load(std::memory_order_acquire)) return FB_OK;
  const fb_status status = fb::learn(target);
  if (status != FB_OK) fb_leave(context);
  return status;
}

void fb_leave(const fb_context* context) {
  if (context->restore != context->target) (void)gpu(SetDevice)(int(context->restore));
}

const char* fb_describe(void) { return FB_GPU_DESCRIPTION; }
fb_status fb_set_num_threads(int32_t) { return FB_OK; }
int32_t fb_get_num_threads(void) { return 1; }
