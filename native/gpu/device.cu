// Entering a GPU, and the facts about it that are read once.
#include <mutex>

#include "build_info.h"
#include "gpu/device.cuh"

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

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
  FB_TRY(read(device.processors, kAttributeSmCount));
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

constexpr int64_t kNothingToRestore = -1;

#ifdef FB_HIP
fb_status switch_to(int32_t target, int current, int64_t* restore) {
  if (current == target) return FB_OK;
  *restore = current;
  return check(gpu(SetDevice)(target), "selecting the GPU");
}

void switch_back(int64_t device) {
  if (gpu(SetDevice)(int(device)) != gpu(Success)) (void)gpu(GetLastError)();
}
#else
// On a thread with no context cudaGetDevice says 0, and going back with cudaSetDevice(0) would
// create a context there, of hundreds of megabytes. So the driver's own context is saved and put
// back, even if that is none.
struct Driver {
  int (*get_context)(void**);
  int (*set_context)(void*);
};

// The runtime has loaded the driver by now.
template <class Function>
void find_in_driver(Function& function, const char* name) {
#if defined(_WIN32)
  function = reinterpret_cast<Function>(GetProcAddress(GetModuleHandleA("nvcuda.dll"), name));
#else
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
#endif
}

const Driver& driver() {
  static const Driver found = [] {
    Driver each;
    find_in_driver(each.get_context, "cuCtxGetCurrent");
    find_in_driver(each.set_context, "cuCtxSetCurrent");
    return each;
  }();
  return found;
}

fb_status switch_to(int32_t target, int current, int64_t* restore) {
  void* context = nullptr;
  if (!driver().get_context || !driver().set_context || driver().get_context(&context))
    return fb_fail(FB_DEVICE_ERROR, "the driver cannot tell which context is current");
  if (context && current == target) return FB_OK;
  *restore = reinterpret_cast<int64_t>(context);
  return check(cudaSetDevice(target), "selecting the GPU");
}

void switch_back(int64_t context) { driver().set_context(reinterpret_cast<void*>(context)); }
#endif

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
  context->restore = fb::kNothingToRestore;
  FB_TRY(fb::switch_to(target, current, &context->restore));
  if (fb::known[target].load(std::memory_order_acquire)) return FB_OK;
  const fb_status status = fb::learn(target);
  if (status != FB_OK) fb_leave(context);
  return status;
}

void fb_leave(const fb_context* context) {
  if (context->restore != fb::kNothingToRestore) fb::switch_back(context->restore);
}

const char* fb_describe(void) { return FB_GPU_DESCRIPTION; }
fb_status fb_set_num_threads(int32_t) { return FB_OK; }
int32_t fb_get_num_threads(void) { return 1; }
void fb_release_team(void) {}
