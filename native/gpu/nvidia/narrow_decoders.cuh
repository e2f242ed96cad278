// The seam between the narrow kernels and a kind of codes. A warp takes a step at a time: 256
// columns of a band of 16 outputs. A decoder has:
//
//   prefetch  asks L2 for a step, before the kernel ahead has ended
//   fetch     asks for a step's codes and scales, and commits one group of copies
//   take      waits for the step that was fetched last, after which another may be fetched
//   decode    gives each half of the step that was taken, as the weights' operands of eight mma
//   dot       or else adds its products with one row in fixed point to a lane's two sums
//
// Lane 4g + t has outputs g and g + 8. In planes and grids it has all of a step's unit t, so it
// needs no other lane's scales, and x follows that order. Past an edge a decoder reads other codes,
// which meet zeros in x or are never stored. `with_decoder` picks one within a kernel, so all the
// types of a family share its instance, and siblings of different types a launch.
#pragma once

#include "gpu/nvidia/narrow_fixed.cuh"

namespace fb::narrow {

#if __CUDA_ARCH__ >= 800

using Operands = uint32_t[8][4];

// The place of a row's pair of columns among them.
FB_DEVICE uint32_t& operand(Operands& w, int row, int pair) {
  return w[pair / 2][pair % 2 * 2 + row];
}

// What a warp's decoder is told.
struct Seat {
  int expert, n, lane;
  uint8_t *table, *buffers;
  int buffer_bytes;
};

FB_DEVICE Seat seat_of(const Shape& shape, int expert, const Product& p, uint8_t* memory,
                       int warp) {
  return {max(expert, 0),
          int(p.n),
          int(threadIdx.x % kLanes),
          memory + shape.table_at,
          memory + shape.codes_at + 2 * warp * shape.code_bytes,
          shape.code_bytes};
}

// A warp's two buffers in shared memory, for codes that lanes read at any offset.
class Buffers {
 public:
  FB_DEVICE explicit Buffers(const Seat& seat) : first_(seat.buffers), size_(seat.buffer_bytes) {}

  FB_DEVICE auto mover() const {
    return [to = shared_address(first_) + (size_ - taken_)](uint32_t at, const uint4* from) {
      copy_async<16>(to + at, from);
    };
  }

  FB_DEVICE void take() {
    wait_copies<0>();
    __syncwarp();
    taken_ = size_ - taken_;
  }

  FB_DEVICE const uint8_t* codes() const { return first_ + taken_; }

 private:
  const uint8_t* first_;
  uint32_t size_, taken_ = 0;
};

FB_DEVICE void prefetch_piece(uint32_t, const uint4* from) { prefetch_l2(from); }

template <class T>
class ByteLevel {
 public:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  static constexpr float kByteUnit = byte_unit(kIsHalf);

  FB_DEVICE explicit ByteLevel(float center)
      : addend_(pack_pair<T>(-center / kByteUnit, -center / kByteUnit)) {}

  // Of two bytes, each in its own half of the word.
  FB_DEVICE uint32_t operator()(uint32_t bytes) const {
    return fma_pairs<T>(bytes, kIsHalf ? 0x78007800 : 0x7f007f00, addend_);
  }

 private:
  uint32_t addend_;
};

// Which of a launch's weights a block has.
template <class Codes>
FB_DEVICE int member_of(const Arguments<Codes>& a) {
  int member = 0;
#pragma unroll
  for (int i = 1; i < kMostMembers; i++) member += blockIdx.y >= a.first_tile[i];
  return member;
}

#endif

// Trellis codes meet x in float16 only.
template <class Codes, class Start>
fb_status with_element(fb_dtype dtype, Start start) {
  if constexpr (std::is_same_v<Codes, TrellisCodes>)
    return (void)dtype, start(Half{});
  else
    return with_16bit_dtype(dtype, start);
}

}  // namespace fb::narrow
