// The engines of layers/attention.cuh on tensor cores. The warps take turns at tiles of positions.
#include "gpu/nvidia/attention_tile.cuh"

namespace fb::layers::attention {
namespace {

constexpr int kStride = kWarps * kPositions;

template <class T>
FB_DEVICE int start_of(const Span<T>& span) {
  return span.begin + threadIdx.x / kLanes * kPositions;
}

template <class T>
FB_DEVICE uint4 query_of(const Span<T>& span, const Fresh<T>& fresh, int head, int piece) {
  const uint4 mine = fresh[head][piece].words[0];
  return piece < span.pieces[kKeys] ? mine : uint4{};
}

// Floats go straight to registers. kSize is the largest head size.
template <class T, int kSize, bool kUsual>
class Floats {
 public:
  static constexpr bool kIsUsual = kUsual;
  static constexpr int kSharedBytes = 0;

  FB_DEVICE Floats(const Span<T>& span, int) {
#pragma unroll
    for (int i = 0; i < kTiles; i++) fetch(span, start_of(span) + i * kStride, i);
  }

  static FB_DEVICE Stored<T> query(const Stored<T>& q, float, int) { return q; }

  FB_DEVICE void run(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int heads,
                     float* parts) {
#if __CUDA_ARCH__ >= 800
    const int head = min(lane_g(), heads - 1);
#pragma unroll 1
    for (int first = start_of(span); first < span.end; first += kTiles * kStride)
#pragma unroll
      for (int i = 0; i < kTiles; i++) {
        const int position = first + i * kStride;
        if (position >= span.end) break;
        float dots[2][4] = {};
        keys_[i].multiply([&](int j) { return query_of(span, fresh, head, keys_[i].piece_of(j)); },
                          dots);
        softmax_.add(a, span, span.first_head + head, position,
                     {dots[0][0], dots[0][1], dots[1][0], dots[1][1]}, values_[i]);
        fetch(span, position + kTiles * kStride, i);
      }
#endif
    softmax_.store(parts, heads, a.head_size, 0);
  }

 private:
  static constexpr int kTiles = 256 / kSize;  // in flight

  FB_DEVICE void fetch(const Span<T>& span, int first, int tile) {
    if (first >= span.end) return;
    int rows[kRows];
    find_rows(span, first, rows);
    const int last = span.pieces[kKeys] - 1;
    keys_[tile].load([&](int n) { return span.row(kKeys, rows[n]); }, 0, last);
    values_[tile].load([&](int n) { return span.row(kValues, rows[n]); }, 0, last);
    values_[tile].load_mask(span, first);
  }

  Keys<T, kSize, uint4> keys_[kTiles];
  Values<kSize, uint4> values_[kTiles];
  Softmax<T, kSize, uint4> softmax_;
};

// A row of codes is aligned only to 4 bytes, and loads of so few are slow. But a tile's rows are
// adjacent, so the warp copies them to shared memory, 16 bytes at a time. What lies past their end
// there meets zeros, and any code is finite.
template <class T, int kSize>
class StagedCodes {
  static constexpr int kTiles = 256 / kSize;  // in flight, beside the one in registers
  static constexpr int kSideBytes = kPositions * (kSize + sizeof(float)) + 16;

 public:
  static constexpr bool kIsUsual = false;
  static constexpr int kSharedBytes = kWarps * kTiles * 2 * kSideBytes;

  FB_DEVICE StagedCodes(const Span<T>& span, int) {
#pragma unroll
    for (int i = 0; i < kTiles; i++) fetch(span, start_of(span) + i * kStride, i);
  }

  // In 16-bit fixed point, as mma's first operand, whose upper rows get the high bytes.
  static FB_DEVICE Stored<T> query(const Stored<T>& q, float scale, int head) {
    float values[kVector];
    uint32_t words[4] = {};
    q.widen(values, scale >= 0x1p-118f ? __fdividef(256, scale) : 0);
#pragma unroll
    for (int i = 0; i < kVector; i++) {
      const int n = __float2int_rn(values[i]);
      words[i / 4 * 2] |= ((n + 128) >> 8 & 255u) << i % 4 * 8;
      words[i / 4 * 2 + 1] |= (n & 255u) << i % 4 * 8;
    }
    step_of(head) = scale / 256;
    return {{{words[0], words[1], words[2], words[3]}}};
  }

  FB_DEVICE void run(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int heads,
                     float* parts) {
#if __CUDA_ARCH__ >= 800
    const int head = min(lane_g(), heads - 1);
    const float step = step_of(head);
    uint4 q[kSize / 32];
#pragma unroll
    for (int i = 0; i < kSize / 32; i++)
      q[i] = query_of(span, fresh, head, Keys<T, kSize, Codes>::piece_of(i));
#pragma unroll 1
    for (int position = start_of(span), tile = 0; position < span.end; position += kStride) {
      auto rows = [&](int side) {
        char* first = stage(tile, side) + uintptr_t(span.row(side, span.begin)) % 16;
        return [=, &span](int n) { return first + position_of(n) * span.strides[kKeys]; };
      };
      Keys<T, kSize, Codes> keys;
      Values<kSize, Codes> values;
      float scores[kOwnRows];
      values.load_mask(span, position);
      wait_copies<kTiles - 1>();
      __syncwarp();
      keys.load(rows(kKeys), 0, INT32_MAX), values.load(rows(kValues), 0, INT32_MAX);
#pragma unroll
      for (int n = 0; n < kOwnRows; n++) {
        scores[n] = span.scale_of(kKeys, rows(kKeys)(n));
        values.scales[n] = span.scale_of(kValues, rows(kValues)(n));
      }
      __syncwarp();
      fetch(span, position + kTiles * kStride, tile);
      tile = (tile + 1) % kTiles;
#pragma unroll
      for (int n = 0; n < 2; n++) {
        uint32_t dots[4] = {};
#pragma unroll
        for (int i = 0; i < kSize / 32; i++)
          mma_bytes(dots, {q[i].x, q[i].y, q[i].z, q[i].w}, keys.pieces[n][i].words[0],
                    keys.pieces[n][i].words[1]);
#pragma unroll
        for (int i = 0; i < 2; i++) scores[2 * n + i] *= int(dots[i] * 256 + dots[i + 2]) * step;
      }
      softmax_.add(a, span, span.first_head + head, position, scores, values);
    }
#endif
    __syncthreads();  // the parts take the stages' place
    softmax_.store(parts, heads, a.head_size, 0);
  }

 private:
  static FB_DEVICE float& step_of(int head) {
    __shared__ float steps[kMostHeads];
    return steps[head];
  }

  static FB_DEVICE char* stage(int tile, int side) {
    extern __shared__ __align__(16) char stages[];
    return stages + ((threadIdx.x / kLanes * kTiles + tile) * 2 + side) * kSideBytes;
  }

  static FB_DEVICE void fetch(const Span<T>& span, int first, int tile) {
#if __CUDA_ARCH__ >= 800
    const int own = threadIdx.x % kLanes * 16, count = min(kPositions, span.end - first);
#pragma unroll
    for (int side = 0; count > 0 && side < 2; side++) {
      const int before = uintptr_t(span.row(side, span.begin)) % 16;
      const char* from = span.row(side, first) + (own - before);
      const int left = count * span.strides[kKeys] - (own - before);
      const uint32_t to = shared_address(stage(tile, side)) + own;
#pragma unroll
      for (int i = 0; i < kSideBytes; i += kLanes * 16)
        if (i < left) copy_async<16>(to + i, from + i);
    }
    commit_copies();
    if (span.mask && count > 0) prefetch_l1(span.mask + min(first, span.masked));
#endif
  }

  Softmax<T, kSize, Codes> softmax_;
};

template <class T, int kSize>
fb_status start(const fb_context* context, const fb_attention& a, const Geometry& geometry) {
  if (a.quantized) return start_with<T, StagedCodes<T, kSize>>(context, a, geometry);
  if (a.paged || a.bias.address || a.consecutive)
    return start_with<T, Floats<T, kSize, false>>(context, a, geometry);
  return start_with<T, Floats<T, kSize, true>>(context, a, geometry);
}

}  // namespace

fb_status start_on_tensor_cores(const fb_context* context, const fb_attention& a,
                                const Geometry& geometry) {
  return with_16bit_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    return (a.head_size <= 128 ? start<T, 128> : start<T, 256>)(context, a, geometry);
  });
}

}  // namespace fb::layers::attention
