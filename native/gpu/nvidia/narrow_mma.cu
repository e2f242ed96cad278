// The narrow kernel on mma, for tiles of up to 32 rows.
#include "gpu/nvidia/narrow_kernel.cuh"

namespace fb::narrow {

template <class Codes>
fb_status start_mma(const fb_context* context, dim3 grid, fb_dtype dtype,
                    const Arguments<Codes>& a) {
  return start<kMmaRows>(context, grid, dtype, a);
}

template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<PlaneCodes>&);
template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<GridCodes>&);
template fb_status start_mma(const fb_context*, dim3, fb_dtype, const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
