// The Hadamard transforms around the narrow kernel. A warp takes 128 columns, four to a lane, and
// transforms them in registers. All the members of a launch share one launch of each.
#include "gpu/nvidia/launch.cuh"
#include "gpu/nvidia/narrow.cuh"
#include "gpu/nvidia/ptx.cuh"
#include "gpu/trellis.cuh"

namespace fb::narrow {
namespace {

constexpr int kEach = 4, kChunk = kEach * kLanes;
constexpr int kMostThreads = 1024, kTogether = 4;
constexpr int kOutputThreads = 128;

// Four numbers of an array, as far as they exist. Loading them does not wait.
class Four {
 public:
  FB_DEVICE void load(const void* array, fb_dtype dtype, int64_t first, int count) {
    const int shift = dtype == FB_FLOAT32 ? 2 : 1;
    const char* at = static_cast<const char*>(array) + (first << shift);
    bits_ = {};
    if (count <= 0) return;
    if (count >= kEach && shift == 1 && reinterpret_cast<uintptr_t>(at) % sizeof(uint2) == 0) {
      const uint2 two = *reinterpret_cast<const uint2*>(at);
      bits_.x = two.x, bits_.y = two.y;
    } else {
      bits_ = gathered(at, shift, count);
    }
  }

  FB_DEVICE float at(fb_dtype dtype, int i) const {
    const uint32_t words[] = {bits_.x, bits_.y, bits_.z, bits_.w};
    const uint16_t half = words[i / 2] >> i % 2 * 16;
    return dtype == FB_FLOAT32   ? __uint_as_float(words[i])
           : dtype == FB_FLOAT16 ? to_float(Half{half})
                                 : to_float(BFloat{half});
  }

 private:
  static __device__ __noinline__ uint4 gathered(const char* at, int shift, int count) {
    auto half = [&](int i) -> uint32_t {
      return 2 * i >> shift < count && i < 2 << shift ? reinterpret_cast<const uint16_t*>(at)[i]
                                                      : 0;
    };
    auto word = [&](int i) { return half(2 * i) | half(2 * i + 1) << 16; };
    return {word(0), word(1), word(2), word(3)};
  }

  uint4 bits_;
};

FB_DEVICE void prefetch_number(uintptr_t part, fb_number type, int index) {
  prefetch_l2(reinterpret_cast<const char*>(part) + index * fb_number_bytes(type));
}

// A block takes a row, since its divisor follows from all of it.
__global__ __launch_bounds__(kMostThreads) void inwards(const __grid_constant__ Rotations all,
                                                        bool for_mma) {
  __shared__ uint32_t largest_of_warp[kLanes];
  const Rotation& r = all.each[blockIdx.y];
  const int cols = int(r.p.inputs), padded = int(fb_round_up(cols, kStep));
  const int lane = threadIdx.x % kLanes, span = blockDim.x * kEach;
  const int64_t row = blockIdx.x;
  let_next_kernel_start();
  if (int(threadIdx.x) * 16 < cols) prefetch_number(r.input_scales, r.scale_type, threadIdx.x * 16);
  wait_for_previous_kernel();
  const int64_t scales = fb_expert_of_row(r.p.offsets, r.p.groups, row) * r.sections * cols;
  float values[kTogether][kEach];
  uint32_t largest = 0;
  float factor = 0;
  const int batches = (padded + kTogether * span - 1) / (kTogether * span);
  // First for the largest, and then back. The last batch is read only once.
#pragma unroll 1
  for (int turn = 0; turn < 2 * batches - 1; turn++) {
    const int first = min(turn, 2 * batches - 2 - turn) * kTogether * span + threadIdx.x * kEach;
    Four x[kTogether], by[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; i++) {
      const int col = first + i * span;
      x[i].load(r.p.x, r.p.dtype, row * cols + col, cols - col);
      by[i].load(reinterpret_cast<const void*>(r.input_scales), dtype_of(r.scale_type),
                 scales + col, cols - col);
    }
#pragma unroll
    for (int i = 0; i < kTogether; i++) {
      if (first + i * span >= padded) break;
#pragma unroll
      for (int j = 0; j < kEach; j++) {
        values[i][j] = x[i].at(r.p.dtype, j) * by[i].at(dtype_of(r.scale_type), j);
        largest = max(largest, magnitude_bits(values[i][j]));
      }
    }
    if (turn < batches - 1) continue;
    if (turn == batches - 1) {
      largest = lanes_max(largest);
      if (!lane) largest_of_warp[threadIdx.x / kLanes] = largest;
      __syncthreads();
      largest = lanes_max(lane < int(blockDim.x) / kLanes ? largest_of_warp[lane] : 0);
      // Values are then below 2^8, and sums of 128 below 2^15.
      const uint32_t exponent = min(max(largest >> 23, 8u), 254u) - 7;
      factor = __uint_as_float((254 - exponent) << 23);
      if (!threadIdx.x) r.divisors[row] = __uint_as_float(exponent << 23);
    }
#pragma unroll
    for (int i = 0; i < kTogether; i++) {
      const int col = first + i * span;
      if (col >= padded) break;
#pragma unroll
      for (float& value : values[i]) value *= factor;
      hadamard(values[i], r.width);
      uint32_t* step = r.x + (row * padded + col / kStep * kStep) / 2;
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const int pair = col % kStep / 2 + j;
        step[for_mma ? pair % 4 * kLanes + pair / 4 : pair] =
            pack_pair<Half>(values[i][2 * j], values[i][2 * j + 1]);
      }
    }
  }
}

__global__ __launch_bounds__(kOutputThreads) void outwards(const __grid_constant__ Rotations all,
                                                           int splits) {
  const Rotation& r = all.each[blockIdx.z];
  const int col = (blockIdx.y * kOutputThreads + threadIdx.x) * kEach;
  const int64_t row = blockIdx.x;
  let_next_kernel_start();
  if (col < r.count) prefetch_number(r.scales, r.scale_type, col);
  wait_for_previous_kernel();
  if (col / kChunk * kChunk >= r.count) return;
  Four scales;
  scales.load(reinterpret_cast<const void*>(r.scales), dtype_of(r.scale_type),
              fb_expert_of_row(r.p.offsets, r.p.groups, row) * r.sections * r.count + col,
              r.count - col);
  const float gain = r.divisors ? r.gain * r.divisors[row] : r.gain;
  float values[kEach] = {};
#pragma unroll 4
  for (int split = 0; split < (col < r.padded ? splits : 0); split++) {
    const float4 part =
        *reinterpret_cast<const float4*>(r.sums + (split * r.p.m + row) * r.padded + col);
    values[0] += part.x, values[1] += part.y, values[2] += part.z, values[3] += part.w;
  }
  hadamard(values, r.height);
#pragma unroll
  for (int i = 0; i < kEach; i++) values[i] *= gain * scales.at(dtype_of(r.scale_type), i);
  if (col >= r.count) return;
  if (r.count % kEach == 0)
    return r.p.finish(row, r.first_output + col, {values[0], values[1], values[2], values[3]});
#pragma unroll
  for (int i = 0; i < kEach; i++)
    if (col + i < r.count) r.p.finish(row, r.first_output + col + i, values[i]);
}

}  // namespace

fb_status rotate_inputs(const fb_context* context, const Rotations& all, int count, bool for_mma) {
  const Product& p = all.each[0].p;
  // A few rows wait for their longest thread, and many for the GPU.
  const int64_t each = p.m * count > device_of(context->target).processors ? kTogether : 1;
  const int64_t warps = fb_ceil_div(fb_round_up(p.inputs, kStep), each * kChunk);
  return launch_overlapped<inwards>(context, dim3(unsigned(p.m), count),
                                    unsigned(fb_min(warps * kLanes, kMostThreads)), 0, 1, all,
                                    for_mma);
}

fb_status rotate_outputs(const fb_context* context, const Rotations& all, int count, int splits) {
  int64_t most = 0;
  for (int i = 0; i < count; i++) most = fb_max(most, all.each[i].count);
  const dim3 grid(unsigned(all.each[0].p.m), unsigned(fb_ceil_div(most, kOutputThreads * kEach)),
                  count);
  return launch_overlapped<outwards>(context, grid, kOutputThreads, 0, 1, all, splits);
}

}  // namespace fb::narrow
