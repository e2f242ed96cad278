// `linear` for one row of x, or one for each expert, with any narrow decoder's `dot`.
//
// Each block first puts the row in shared memory in fixed point, while its first codes are on their
// way. For trellis codes it rotates the row too. Its warps then share out the steps of its bands as
// narrow_mma.cu's do. No instance depends on the type of x.
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow_grids.cuh"
#include "gpu/nvidia/narrow_planes.cuh"
#include "gpu/nvidia/narrow_trellis.cuh"
#include "gpu/tiling.cuh"

namespace fb::narrow {
namespace {

#if __CUDA_ARCH__ >= 800

template <class Codes>
constexpr bool kRotates = std::is_same_v<Codes, TrellisCodes>;
template <class Codes>
using Fixed = std::conditional_t<kRotates<Codes>, FixedTiles, FixedUnits>;

// A lane's piece of a step of x, with its scales if it is to be rotated.
template <class Codes>
class RowPiece {
 public:
  static FB_DEVICE void prefetch(const Codes& codes, const Product& p, const Slot& slot) {
    if constexpr (kRotates<Codes>)
      if (int(threadIdx.x) * 32 < p.inputs)
        prefetch_l2(codes.input_scales + slot.expert * codes.expert_scales + threadIdx.x * 4);
  }

  FB_DEVICE void fetch(const Codes& codes, const Product& p, const Slot& slot, int step) {
    const int col = step * kStep + threadIdx.x % kLanes * kPiece;
    const bool exists = col < p.inputs;
    x_.low =
        exists ? static_cast<const uint4*>(p.x)[(slot.first * p.inputs + col) / kPiece] : uint4{};
    if constexpr (kRotates<Codes>)
      by_.low =
          exists ? codes.input_scales[slot.expert * codes.expert_scales + col / kPiece] : uint4{};
  }

  FB_DEVICE void store(const Codes& codes, fb_dtype dtype, Fixed<Codes>& step) const {
    float values[kPiece];
    x_.decode(dtype == FB_FLOAT16 ? FB_FLOAT16 : FB_BFLOAT16, values);
    if constexpr (kRotates<Codes>) {
      float scales[kPiece];
      by_.decode(codes.scale_type == FB_F16 ? FB_FLOAT16 : FB_BFLOAT16, scales);
#pragma unroll
      for (int i = 0; i < kPiece; i++) values[i] *= scales[i];
      hadamard(values, codes.width);
      store_tiles(values, threadIdx.x % kLanes, step);
    } else {
      store_units<std::is_same_v<Codes, PlaneCodes>>(values, threadIdx.x % kLanes, step);
    }
  }

 private:
  InputPiece<true> x_ = {}, by_ = {};
};

#endif

template <class Codes>
__global__ __launch_bounds__(most_warps(1) * kLanes,
                             1) void multiply(const __grid_constant__ Arguments<Codes> a,
                                              [[maybe_unused]] fb_dtype dtype) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) uint8_t memory[];
  const int member = member_of(a);
  const Codes& codes = a.each[member].codes;
  const Product& p = a.each[member].p;
  const Shape& shape = a.shape;
  const int lane = threadIdx.x % kLanes, warp = shuffle(threadIdx.x / kLanes, 0);
  const int team = warp * a.split_factor >> 8, split = warp - team * shape.splits;
  const int first_output = (blockIdx.y - a.first_tile[member]) * shape.bands * kBand;
  const int outputs = min(shape.bands * kBand, int(p.n) - first_output);
  if (p.groups) wait_for_previous_kernel();  // for the offsets
  const Slot slot = find_slot(p, blockIdx.x, 1);
  if (!slot.count) return;
  Fixed<Codes>* x = reinterpret_cast<Fixed<Codes>*>(memory);
  float* partials = reinterpret_cast<float*>(memory + shape.sums_at);  // as [split][output]

  if (slot.expert >= 0)
    with_dot_decoder(codes, seat_of(shape, slot.expert, p, memory, warp), [&](auto decoder) {
      int output = team * kBand, step = split;
      // Memory works on the first step while the kernel ahead finishes.
      decoder.prefetch(first_output + output, step);
      RowPiece<Codes>::prefetch(codes, p, slot);
      wait_for_previous_kernel();
      let_next_kernel_start();
      // Loads return in order, and x is nearer than the codes.
      const int warps = blockDim.x / kLanes;
      RowPiece<Codes> coming;
      coming.fetch(codes, p, slot, warp);
      decoder.fetch(first_output + output, step);
#pragma unroll 1
      for (int at = warp; at < a.steps; at += warps) {
        const RowPiece<Codes> piece = coming;
        coming.fetch(codes, p, slot, at + warps);
        piece.store(codes, dtype, x[at]);
      }
      __syncthreads();

      float* mine = partials + split * shape.bands * kBand + lane / 4 + lane % 2 * 8;
      float sums[2] = {};
#pragma unroll 1
      while (output < outputs) {
        const int now = output;
        const Fixed<Codes>& step_of_x = x[step];
        decoder.take();
        if ((step += shape.splits) >= a.steps) step -= a.steps, output += shape.teams * kBand;
        if (output < outputs) decoder.fetch(first_output + output, step);
        decoder.dot(step_of_x, sums);
        if (output == now) continue;
        // Even lanes end with the first row's sum, and odd ones with the second's.
        const float own = lane % 2 ? sums[1] : sums[0], other = lane % 2 ? sums[0] : sums[1];
        const float two = own + shuffle_xor(other, 1);
        mine[now] = two + shuffle_xor(two, 2);
        sums[0] = sums[1] = 0;
      }
    });
  __syncthreads();
#pragma unroll 1
  for (int at = threadIdx.x; at < outputs; at += blockDim.x) {
    float total = p.bias_at(first_output + at);
#pragma unroll
    for (int i = 0; i < most_warps(1); i++)
      if (i < shape.splits && slot.expert >= 0) total += partials[i * shape.bands * kBand + at];
    store_any(p.y, p.dtype, slot.first * p.outputs + first_output + at, total);
  }
#endif
}

}  // namespace

template <class Codes>
fb_status start_row(const fb_context* context, dim3 grid, fb_dtype dtype,
                    const Arguments<Codes>& a) {
  return launch_overlapped<multiply<Codes>>(context, grid, a.shape.teams * a.shape.splits * kLanes,
                                            a.shape.shared_bytes, 1, a, dtype);
}

template fb_status start_row(const fb_context*, dim3, fb_dtype, const Arguments<PlaneCodes>&);
template fb_status start_row(const fb_context*, dim3, fb_dtype, const Arguments<GridCodes>&);
template fb_status start_row(const fb_context*, dim3, fb_dtype, const Arguments<TrellisCodes>&);

}  // namespace fb::narrow
