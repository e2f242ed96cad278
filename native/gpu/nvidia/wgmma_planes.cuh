// Codes in planes in the wgmma kernel. Its three loading warps make each stage into the bytes that
// TMA would have brought for kBlock8, so the warps that multiply are the same.
//
// A thread takes 32 columns of a row at a time. It copies their planes to where their bytes will
// lie, and later expands them in place, so it holds no load in registers and waits for no other.
#pragma once

#include "gpu/nvidia/wgmma_block.cuh"

namespace fb::wgmma_tiles {

#if FB_HOPPER

// A thread's lines of a stage, from `at` on. kBits is 0 if the width is an argument.
template <int kBits, uint32_t kPitch>
FB_DEVICE void expand_lines(int bits, uint32_t at, uint32_t end) {
  uint4 first = shared_vector(at), second = shared_vector(at ^ 16);
#pragma unroll 1
  do {
    const uint32_t fours[] = {first.x, first.y, first.z, first.w}, twos[] = {second.x, second.y};
    uint32_t bytes[1][8] = {};
    expand_planes(
        kBits ? kBits : bits, [&](int, int i) { return fours[i]; },
        [&](int, int i) { return twos[i]; }, [&](int) { return second.z; }, bytes);
    if (at + kPitch < end)
      first = shared_vector(at + kPitch), second = shared_vector((at ^ 16) + kPitch);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t* b = bytes[0] + 4 * half;
      shared_vector(at ^ 16 * half) = {
          __byte_perm(b[0], b[1], 0x5140), __byte_perm(b[0], b[1], 0x7362),
          __byte_perm(b[2], b[3], 0x5140), __byte_perm(b[2], b[3], 0x7362)};
    }
  } while ((at += kPitch) < end);
}

template <int kRows, Box kBox>
FB_DEVICE void load_planes(Shared<kBlock8, kRows, kBox>& shared, const Arguments& a,
                           const Work& work) {
  using Memory = Shared<kBlock8, kRows, kBox>;
  constexpr int kStages = Memory::kStages, kAhead = kStages - 2;
  constexpr uint32_t kWidth = kCopyBytes<kBlock8, kBox>, kColumns = 32, kInLine = kWidth / kColumns;
  constexpr uint32_t kBytes = kCodeBytes<kBlock8, kBox>, kLines = kBytes / kWidth,
                     kJump = kPlaneThreads / kInLine;
  const Planes& planes = a.planes;
  const uint32_t thread = threadIdx.x - Memory::kConsumers - kLanes, first_line = thread / kInLine;
  // The plane of 4 lies in the first 16 bytes, and the others in the second.
  const uint32_t first_place = shared_address(shared.rings.codes) + first_line * kWidth +
                               (thread % kInLine * 2 ^ first_line % 8) * 16;
  static_assert(kJump % 8 == 0, "a thread's lines are swizzled alike");

  // Past an edge are other codes, which meet zeros in x or are never stored.
  const uint32_t row_length = a.row_units * (kUnit / kColumns);
  const uint32_t first_row = work.slot.expert * uint32_t(a.p.n);
  const uint32_t last = (first_row + uint32_t(a.p.n)) * row_length - 1;
  auto copy = [&](int stage, auto fields, uintptr_t plane, uint32_t offset) {
    using Fields = decltype(fields);
    auto index_at = [&](int2 corner) {
      return (first_row + corner.x) * row_length + corner.y / kColumns;
    };
    const uint32_t first =
        index_at(work.corner<kBox>(stage)) + first_line * row_length + thread % kInLine;
    const uint32_t to = (first_place ^ offset) + stage % kStages * kBytes;
#pragma unroll
    for (uint32_t line = 0; line < kLines; line += kJump) {
      const uint32_t row = line % kBoxRows<kBox>;
      uint32_t index = first + row * row_length + line / kBoxRows<kBox> * kInLine;
      // After the last row, lines go on with the next columns of the first.
      if (row + kJump > kBoxRows<kBox> && first_line >= kBoxRows<kBox> - row)
        index += kInLine - kBoxRows<kBox> * row_length;
      if (line + kJump <= kLines || first_line < kLines - line)
        copy_async<sizeof(Fields)>(to + line * kWidth,
                                   reinterpret_cast<const Fields*>(plane) + min(index, last));
    }
    // A ring of two has no stage on its way meanwhile.
    if (!kAhead && stage + 1 < work.stages)
#pragma unroll
      for (uint32_t row = 0; row < kBoxRows<kBox>; row += kPlaneThreads)
        prefetch_l2(reinterpret_cast<const Fields*>(plane) +
                    min(index_at(work.corner<kBox>(stage + 1)) +
                            min(row + thread, kBoxRows<kBox> - 1) * row_length,
                        last));
  };

  auto expand = [&](int stage) {
    const uint32_t start = stage % kStages * kBytes,
                   end = shared_address(shared.rings.codes) + start + kBytes;
    constexpr uint32_t kPitch = kJump * kWidth;
    if (planes.bits == 6)
      expand_lines<6, kPitch>(6, first_place + start, end);
    else
      expand_lines<0, kPitch>(planes.bits, first_place + start, end);
    barrier_arrive(shared_address(&shared.weights_full[stage % kStages]));
  };

#pragma unroll 1
  for (int stage = 0; stage < work.stages + kAhead; stage++) {
    if (stage < work.stages) {
      __syncwarp();
      if (stage >= kStages)
        sync_threads(kFirstStageBarrier + stage % kStages, Memory::kConsumers + kPlaneThreads);
      if (planes.bits & 4) copy(stage, uint4(), planes.fours, 0);
      if (planes.bits & 2) copy(stage, uint2(), planes.twos, 16);
      if (planes.bits & 1) copy(stage, uint32_t(), planes.ones, 24);
    }
    commit_copies();
    wait_copies<kAhead>();
    if (stage >= kAhead) expand(stage - kAhead);
  }
}

#endif

}  // namespace fb::wgmma_tiles
