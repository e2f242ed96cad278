// The wgmma kernel for kFlat4. Each geometry has a file, so that they compile side by side.
#include <cstring>

#include "gpu/nvidia/wgmma_kernel.cuh"

namespace fb::wgmma_tiles {

fb_status run(const fb_context* context, const fb_plan* plan, const fb_operands* operands) {
  const Geometry geometry = expanded_geometry_of(plan->weight);
  if (geometry == kFlat4) return start<kFlat4>(context, plan, operands);
  return (geometry == kBlock4 ? run_block4 : run_block8)(context, plan, operands);
}

bool takes_adapter(const fb_plan* plan, const fb_thin_product& adapter) {
  const char* name = fb_kernel_name(plan->kernel);
  return strstr(name, "wgmma_") == name && !strstr(name, "narrow") &&
         may_adapt(expanded_geometry_of(plan->weight), plan->tuning[kTileRows]) &&
         adapter.rank % 4 == 0 &&
         (adapter.factor.element == FB_FLOAT32 || adapter.factor.element == plan->dtype);
}

fb_status run_adapted(const fb_context* context, const fb_plan* plan, const fb_operands* operands,
                      const fb_thin_product& adapter) {
  FB_REQUIRE(adapter.thin % 8 == 0, "multiply_adapted: the thin operand is not aligned");
  return start<kFlat4>(context, plan, operands, adapter);
}

// A cluster lives in one group of SMs (a GPC), and the groups' sizes differ from chip to chip.
int resident_blocks(int32_t target, int cluster) {
  if (cluster == 1) return device_of(target).processors;
  static std::atomic<int> known[kMaxDevices][kLargestCluster + 1];
  if (const int blocks = known[target][cluster].load()) return blocks;
  using Memory = Shared<kFlat4, 64, kLinear>;  // every tile takes a whole SM
  constexpr auto kKernel = multiply<BFloat, kFlat4, 64, kLinear>;
  cudaLaunchAttribute size = {};
  size.id = cudaLaunchAttributeClusterDimension;
  size.val.clusterDim = {unsigned(cluster), 1, 1};
  const cudaLaunchConfig_t config = {
      unsigned(cluster), Memory::kThreads, sizeof(Memory), nullptr, &size, 1};
  int clusters = 0;
  if (allow_shared<kKernel>(target, sizeof(Memory)) != FB_OK ||
      check(cudaOccupancyMaxActiveClusters(&clusters, kKernel, &config), "sizing clusters") !=
          FB_OK)
    return 0;
  return known[target][cluster] = clusters * cluster;
}

}  // namespace fb::wgmma_tiles
