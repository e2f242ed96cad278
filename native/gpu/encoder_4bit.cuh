// Finds 4-bit codes without a search. A monotone function sends a normalised value to one of 32
// buckets, no two thresholds share a bucket, and each lane of the warp keeps one bucket's threshold
// and the codes on either side of it. So a code costs two shuffles and one comparison.
#pragma once

#include "common/formats.h"
#include "common/levels.h"
#include "gpu/elements.cuh"

namespace fb {

class Encoder4 {
 public:
  FB_DEVICE explicit Encoder4(fb_encoder encoder) {
    constexpr float kNf4[] = {FB_NF4_THRESHOLDS}, kFp4[] = {FB_FP4_THRESHOLDS};
    constexpr uint32_t kFp4Code[] = {FB_FP4_CODE_OF_RANK};
    const bool nf4 = encoder == FB_NF4;
    const int lane = threadIdx.x % kLanes;
    threshold_ = __uint_as_float(kInfinityBits);
    uint32_t below = nf4 ? 0 : kFp4Code[0], above = 0;
#pragma unroll
    for (int rank = 0; rank < 15; rank++) {
      const float threshold = nf4 ? kNf4[rank] : kFp4[rank];
      const int home = nf4 ? bucket(kNf4[rank]) % kLanes : bucket(kFp4[rank]) % kLanes;
      const uint32_t next = nf4 ? rank + 1 : kFp4Code[rank + 1];
      if (home < lane) below = next;
      if (home == lane) threshold_ = threshold, above = next;
    }
    codes_ = below << 28 | above << 24;
  }

  // The code of u, which lies in [-1, 1], in the top four bits. The whole warp calls this together.
  FB_DEVICE uint32_t code_on_top(float u) const {
    const int home = bucket(u);  // a shuffle takes the lane modulo 32
    const uint32_t codes = shuffle(codes_, home);
    return u > shuffle(threshold_, home) ? codes << 4 : codes;
  }

  // Eight codes as they lie in memory.
  FB_DEVICE uint32_t pack(const float (&u)[8]) const {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) word = __funnelshift_l(code_on_top(u[i]), word, 4);
    return __byte_perm(word, 0, 0x0123);
  }

 private:
  // Buckets are 1/14 wide, with two more at zero, where FP4 has three thresholds close together.
  // Adding 2^23 leaves the bucket in the low bits.
  static FB_DEVICE int bucket(float u) {
    const float side = __saturatef(fmaf(u, 256.0f, 0.5f));
    return __float_as_int(fmaf(u, 14.0f, fmaf(side, 2.0f, 0x1p23f + 14.0f)));
  }

  float threshold_;
  uint32_t codes_;
};

}  // namespace fb
