// The engine of layers/attention.cuh on tensor cores, straight from the cache's own layout.
//
// A warp takes 16 positions at a time. In scores = q k^T the heads are mma's rows and the positions
// its columns. In out^T = v^T weights^T the elements are its rows and the heads its columns, so
// lane 4g + t needs just the weights that it already holds: head g's, for positions 2t, 2t + 1,
// 2t + 8 and 2t + 9. A sum may run in any order, so every load is 16 adjacent bytes, and nothing
// passes through shared memory.
#include "gpu/layers/attention.cuh"

namespace fb::layers::attention {
namespace {

template <class T, int kSize>  // the largest head size
class TensorCores {
 public:
  FB_DEVICE TensorCores(const Span<T>& span, int) {
#pragma unroll
    for (int i = 0; i < kTiles; i++) fetch(span, start_of(span) + i * kStride, tiles_[i]);
  }

  FB_DEVICE void run(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int heads,
                     float* parts) {
#pragma unroll 1
    for (int first = start_of(span); first < span.end; first += kTiles * kStride)
#pragma unroll
      for (int i = 0; i < kTiles; i++) {
        const int position = first + i * kStride;
        if (position < span.end) add(a, span, fresh[min(g(), heads - 1)], tiles_[i]);
        if (position + kTiles * kStride < span.end)
          fetch(span, position + kTiles * kStride, tiles_[i]);
      }
    const int size = a.head_size, floats = part_floats(size);
    total_ = lanes_sum(total_, 4);
    if (g() < heads && !t()) *at<float2>(parts + g() * floats + size) = {largest_, total_};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const int head = 2 * t() + i % 2, piece = i / 2 * 8 + g();
      float sums[kVector];
#pragma unroll
      for (int d = 0; d < kVector; d++) sums[d] = sums_[i / 2][d / 2][d % 2 * 2 + i % 2];
      if (head < heads && piece < span.pieces)
        store_vector(parts + head * floats + piece * kVector, sums);
    }
  }

 private:
  static constexpr int kPositions = 16, kStride = kWarps * kPositions;
  static constexpr int kTiles = 256 / kSize;  // in flight
  static constexpr int kChunks = kSize / 64;  // of a row of v, one load each

  struct Tile {
    uint4 keys[2][2 * kChunks];  // positions g and g + 8; pieces t, t + 4 and so on
    uint4 values[4][kChunks];    // the lane's four positions; pieces g, g + 8 and so on
    uint8_t seen[4];
  };

  static FB_DEVICE int g() { return threadIdx.x % kLanes / 4; }
  static FB_DEVICE int t() { return threadIdx.x % 4; }
  static FB_DEVICE int start_of(const Span<T>& span) {
    return span.begin + threadIdx.x / kLanes * kPositions;
  }

  // Rather than test for what lies past an end, it reads the last position or piece again. Those
  // meet weights of zero, or zeros in q, or are never stored.
  static FB_DEVICE void fetch(const Span<T>& span, int first, Tile& tile) {
    if (first >= span.end) return;
    auto row = [&](const Stored<T>* array, int position) {
      return array + int64_t(min(position, span.end - 1)) * span.pieces;
    };
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int i = 0; i < 2 * kChunks; i++)
        tile.keys[n][i] =
            row(span.keys, first + 8 * n + g())[min(4 * i + t(), span.pieces - 1)].words[0];
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const int position = first + n / 2 * 8 + 2 * t() + n % 2;
#pragma unroll
      for (int i = 0; i < kChunks; i++)
        tile.values[n][i] = row(span.values, position)[min(8 * i + g(), span.pieces - 1)].words[0];
      tile.seen[n] = span.load_mask(position);
    }
  }

  FB_DEVICE void add(const fb_attention& a, const Span<T>& span, const Stored<T>* q, Tile& tile) {
    float dots[2][4] = {}, weights[4], top = largest_;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const uint4 mine = 4 * i + t() < span.pieces ? q[4 * i + t()].words[0] : uint4{};
      const uint32_t low[] = {mine.x, 0, mine.y, 0}, high[] = {mine.z, 0, mine.w, 0};
#pragma unroll
      for (int n = 0; n < 2; n++) {
        mma<T>(dots[n], low, tile.keys[n][i].x, tile.keys[n][i].y);
        mma<T>(dots[n], high, tile.keys[n][i].z, tile.keys[n][i].w);
      }
    }
#pragma unroll
    for (int n = 0; n < 4; n++) {
      weights[n] = tile.seen[n] ? score_of(a, dots[n / 2][n % 2]) : -INFINITY;
      top = fmaxf(top, weights[n]);
    }
    top = fmaxf(top, shuffle_xor(top, 1));
    top = fmaxf(top, shuffle_xor(top, 2));
    const float kept = quick_exp2(largest_ - top);
    const float kept_by_column[] = {shuffle(kept, 8 * t()), shuffle(kept, 8 * t() + 4)};
    largest_ = top, total_ *= kept;
#pragma unroll
    for (float& weight : weights) total_ += weight = quick_exp2(weight - top);
    if (span.mask)  // a hidden position may hold anything
#pragma unroll
      for (int i = 0; i < 4 * kChunks; i++)
        if (!tile.seen[i % 4]) tile.values[i % 4][i / 4] = {};

    const uint32_t first = pack_pair<T>(weights[0], weights[1]);
    const uint32_t second = pack_pair<T>(weights[2], weights[3]);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; i++) {
      uint32_t words[4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const uint4& piece = tile.values[n][i / 4];
        words[n] = i % 4 == 0 ? piece.x : i % 4 == 1 ? piece.y : i % 4 == 2 ? piece.z : piece.w;
        sums_[i / 4][i % 4][n] *= kept_by_column[n % 2];
      }
      const uint32_t v[] = {__byte_perm(words[0], words[1], kLowHalves),
                            __byte_perm(words[0], words[1], kHighHalves),
                            __byte_perm(words[2], words[3], kLowHalves),
                            __byte_perm(words[2], words[3], kHighHalves)};
      mma<T>(sums_[i / 4][i % 4], v, first, second);
    }
  }

  Tile tiles_[kTiles];
  float largest_ = kLowest, total_ = 0;  // of head g; the total is this lane's share
  float sums_[kChunks][4][4] = {};       // [chunk][pair of elements][element, head 2t or 2t + 1]
};

}  // namespace

fb_status start_on_tensor_cores(const fb_context* context, const fb_attention& a,
                                const Geometry& geometry) {
  return with_16bit_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    return a.head_size <= 128 ? start_with<T, TensorCores<T, 128>>(context, a, geometry)
                              : start_with<T, TensorCores<T, 256>>(context, a, geometry);
  });
}

}  // namespace fb::layers::attention
