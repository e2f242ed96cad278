// The CUDA kernel table with no GPU behind it: `show` says which card it is to plan for.
#include "common/hadamard.h"
#include "common/permute.h"
#include "gpu/kernel_table.cu"
#include "gpu/nvidia/factors.cu"
#include "gpu/nvidia/narrow_codes.cu"
#include "gpu/nvidia/narrow_needs.cu"

namespace fb {

static Device shown;
const Device& device_of(int32_t) { return shown; }

#define NEVER_RUN(name) \
  fb_status name(const fb_context*, const fb_plan*, const fb_operands*) { return FB_UNSUPPORTED; }
NEVER_RUN(fma_rows::run)
NEVER_RUN(fma_tiles::run)
NEVER_RUN(mma_rows::run)
NEVER_RUN(mma_columns::run)
NEVER_RUN(fma_columns::run)
NEVER_RUN(mma_ring::run)
NEVER_RUN(narrow::run)
NEVER_RUN(widened::run)
NEVER_RUN(mma_tiles::run)
NEVER_RUN(wgmma_tiles::run)

bool mma_rows::joins(const fb_plan*) { return false; }
bool share_rounding(const fb_plan*) { return false; }
int wgmma_tiles::resident_blocks(int32_t, int cluster) {
  constexpr int kOnAnH100[] = {132, 132, 117, 120, 110, 102, 105, 120};
  return kOnAnH100[cluster - 1];
}

}  // namespace fb

const fb_kernel fb_int8_kernels[] = {{}};
const fb_kernel fb_rounding_kernels[] = {{}};
fb_status fb_enter(fb_context*) { return FB_OK; }
void fb_leave(const fb_context*) {}
fb_status fb_backend_permute(const fb_context*, const fb_permutation*) { return FB_UNSUPPORTED; }
fb_status fb_backend_hadamard(const fb_context*, const fb_hadamard_job*) { return FB_UNSUPPORTED; }

extern "C" void show(int capability, int code, int processors, int shared_kb, int gb_per_second) {
  fb::shown = {capability, code, code == 90, processors, shared_kb * 1024, gb_per_second * 1e3};
}

extern "C" const int index_of_paired = fb::kPaired;
