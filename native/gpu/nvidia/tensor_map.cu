// Tensor maps are encoded by the driver, which is reached through the runtime and never linked.
#include "gpu/nvidia/hopper.cuh"

namespace fb {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

Encoder find_encoder() {
  constexpr const char* kName = "cuTensorMapEncodeTiled";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  // The unversioned call asks for the toolkit's own version, which an older driver may refuse.
  constexpr unsigned kIntroducedIn = 12000;
  (void)cudaGetDriverEntryPointByVersion(kName, &function, kIntroducedIn, cudaEnableDefault);
#else
  (void)cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Encoder>(function);
}

}  // namespace

fb_status make_tensor_map(CUtensorMap* map, const void* address, int64_t rows, int64_t row_bytes,
                          int box_rows, int box_bytes) {
  static const Encoder encode = find_encoder();
  if (!encode) return fb_fail(FB_DEVICE_ERROR, "the driver cannot encode tensor maps");
  const cuuint64_t shape[2] = {cuuint64_t(row_bytes), cuuint64_t(rows)};
  const cuuint32_t box[2] = {cuuint32_t(box_bytes), cuuint32_t(box_rows)}, steps[2] = {1, 1};
  auto attempt = [&] {
    return encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(address), shape, shape,
                  box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has launched nothing yet has no context. Selecting its device binds one.
    int current;
    FB_TRY(check(cudaGetDevice(&current), "finding the current GPU"));
    FB_TRY(check(cudaSetDevice(current), "selecting the GPU"));
    result = attempt();
  }
  if (result == CUDA_SUCCESS) return FB_OK;
  return fb_fail(FB_DEVICE_ERROR, "encoding a tensor map of %lld rows of %lld bytes: error %d",
                 (long long)rows, (long long)row_bytes, int(result));
}

}  // namespace fb
