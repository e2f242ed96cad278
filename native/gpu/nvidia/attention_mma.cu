// The engine of layers/attention.cuh on tensor cores, straight from the cache's own layout.
//
// A warp takes 16 positions at a time. In scores = q k^T the heads are mma's rows and the positions
// its columns. In out^T = v^T weights^T the elements are its rows and the heads its columns, so
// lane 4g + t needs just the weights that it already holds: head g's, for positions 2t, 2t + 1,
// 2t + 8 and 2t + 9. A sum may run in any order, so every load is 16 adjacent bytes, and nothing
// passes through shared memory. Codes enter as the integers that they are: the keys' scales
// multiply the scores, and the values' the weights.
#include "gpu/layers/attention.cuh"

namespace fb::layers::attention {
namespace {

// Two codes, from bytes 0 and 2. Each is its low seven bits less its sign bit, and either fits in
// the mantissa of a number whose last place is 1.
template <class T>
FB_DEVICE uint32_t pair_of_codes(uint32_t bytes) {
  constexpr bool kIsHalf = std::is_same_v<T, Half>;
  constexpr uint32_t kBase = kIsHalf ? 0x64006400 : 0x43004300;
  constexpr uint32_t kMinusOne = kIsHalf ? 0xbc00bc00 : 0xbf80bf80;
  return fma_pairs<T>((bytes & 0x00800080) | kBase, kMinusOne, (bytes & 0x007f007f) | kBase);
}

enum Cache { kUsual, kOfCodes, kAnyOther };

template <class T, int kSize, Cache kCache>  // kSize is the largest head size
class TensorCores {
 public:
  static constexpr bool kIsUsual = kCache == kUsual, kCodes = kCache == kOfCodes;

  FB_DEVICE TensorCores(const Span<T>& span, int) {
#pragma unroll
    for (int i = 0; i < kTiles; i++) fetch(span, start_of(span) + i * kStride, tiles_[i]);
  }

  FB_DEVICE void run(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int heads,
                     float* parts) {
#if __CUDA_ARCH__ >= 800
    constexpr int kAhead = 3;  // tiles of codes on their way to L2
#pragma unroll 1
    for (int first = start_of(span); first < span.end; first += kTiles * kStride)
#pragma unroll
      for (int i = 0; i < kTiles; i++) {
        const int position = first + i * kStride;
        if (position < span.end) add(a, span, fresh, min(g(), heads - 1), position, tiles_[i]);
        if (position + kTiles * kStride < span.end)
          fetch(span, position + kTiles * kStride, tiles_[i]);
        if (const int later = position + kAhead * kStride; kCodes && later < span.end)
          span.prefetch(later, min(kPositions, span.end - later), threadIdx.x % kLanes, kLanes);
      }
#endif
    const int size = a.head_size, floats = part_floats(size);
    total_ = lanes_sum(total_, 4);
    if (g() < heads && !t()) *at<float2>(parts + g() * floats + size) = {largest_, total_};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const int head = 2 * t() + i % 2, piece = i / 2 * 8 + g();
      float sums[kVector];
#pragma unroll
      for (int d = 0; d < kVector; d++)
        sums[d] = sums_[i / 2][d / 2][d % 2 * 2 + i % 2] * (kCodes ? 1.0f / INT8_MAX : 1);
      if (head < heads && piece < span.pieces[kValues])
        store_vector(parts + head * floats + piece * kVector, sums);
    }
  }

 private:
  static constexpr int kPositions = 16, kStride = kWarps * kPositions;
  static constexpr int kTiles = 256 / kSize;  // in flight
  static constexpr int kChunks = kSize / 64;  // of a row of v, one load each

  using Piece = std::conditional_t<kCodes, Codes, uint4>;

  struct Tile {
    Piece keys[2][2 * kChunks];  // positions g and g + 8; pieces t, t + 4 and so on
    Piece values[4][kChunks];    // the lane's four positions; pieces g, g + 8 and so on
    float scales[4][2];          // of those four
    uint8_t seen[4];
  };

  static FB_DEVICE int g() { return threadIdx.x % kLanes / 4; }
  static FB_DEVICE int t() { return threadIdx.x % 4; }
  static FB_DEVICE int start_of(const Span<T>& span) {
    return span.begin + threadIdx.x / kLanes * kPositions;
  }

  static FB_DEVICE int own_position(int n) { return n / 2 * 8 + 2 * t() + n % 2; }

  // Rather than test for what lies past an end, it reads the last position or piece again. Those
  // meet weights of zero, or zeros in q, or are never stored.
  static FB_DEVICE void fetch(const Span<T>& span, int first, Tile& tile) {
    if (first >= span.end) return;
    int rows[6];  // the lane's four, and then its keys' two
#pragma unroll
    for (int n = 0; n < 6; n++)
      rows[n] = min(first + (n < 4 ? own_position(n) : 8 * (n - 4) + g()), span.end - 1);
    if (span.pages) {
#pragma unroll
      for (int& row : rows) row = int(span.pages[row]);
#pragma unroll
      for (int& row : rows) row = opaque(row);  // so that only pages wait for these
    }
    const int last = span.pieces[kKeys] - 1;
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int i = 0; i < 2 * kChunks; i++)
        tile.keys[n][i] = *at<Piece>(span.row(kKeys, rows[4 + n]), min(4 * i + t(), last));
#pragma unroll
    for (int n = 0; n < 4; n++) {
#pragma unroll
      for (int i = 0; i < kChunks; i++)
        tile.values[n][i] = *at<Piece>(span.row(kValues, rows[n]), min(8 * i + g(), last));
#pragma unroll
      for (int side = 0; kCodes && side < 2; side++)
        tile.scales[n][side] = span.scale_of(side, span.row(side, rows[n]));
      tile.seen[n] = span.sees(first + own_position(n));
    }
  }

  // Elements 2i and 2i + 1.
  static FB_DEVICE uint32_t pair(const uint4& piece, int i) {
    return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
  }
  static FB_DEVICE uint32_t pair(const Codes& piece, int i) {
    return pair_of_codes<T>(__byte_perm(piece.words[i / 2], 0, i % 2 ? 0x0302 : 0x0100));
  }

  // Element i of each.
  static FB_DEVICE uint32_t pair(const uint4& low, const uint4& high, int i) {
    return __byte_perm(pair(low, i / 2), pair(high, i / 2), i % 2 ? kHighHalves : kLowHalves);
  }
  static FB_DEVICE uint32_t pair(const Codes& low, const Codes& high, int i) {
    return pair_of_codes<T>(
        __byte_perm(low.words[i / 4], high.words[i / 4], 0x0400 + i % 4 * 0x0101));
  }

  FB_DEVICE void add(const fb_attention& a, const Span<T>& span, const Fresh<T>& fresh, int head,
                     int position, Tile& tile) {
    float dots[2][4] = {}, weights[4], top = largest_;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const int piece = 4 * i + t();
      const uint4 mine = piece < span.pieces[kKeys] ? fresh[head][piece].words[0] : uint4{};
      const uint32_t low[] = {mine.x, 0, mine.y, 0}, high[] = {mine.z, 0, mine.w, 0};
#pragma unroll
      for (int n = 0; n < 2; n++) {
        mma<T>(dots[n], low, pair(tile.keys[n][i], 0), pair(tile.keys[n][i], 1));
        mma<T>(dots[n], high, pair(tile.keys[n][i], 2), pair(tile.keys[n][i], 3));
      }
    }
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const float dot = dots[n / 2][n % 2] * (kCodes ? tile.scales[n][kKeys] : 1);
      weights[n] = tile.seen[n] ? score_of(a, dot) : -INFINITY;
    }
    if (span.has_bias)
#pragma unroll
      for (int n = 0; n < 4; n++)
        if (tile.seen[n])
          weights[n] += bias_of(a, span.first_head + head, position + own_position(n));
#pragma unroll
    for (float weight : weights) top = fmaxf(top, weight);
    top = fmaxf(top, shuffle_xor(top, 1));
    top = fmaxf(top, shuffle_xor(top, 2));
    const float kept = quick_exp2(largest_ - top);
    const float kept_by_column[] = {shuffle(kept, 8 * t()), shuffle(kept, 8 * t() + 4)};
    largest_ = top, total_ *= kept;
#pragma unroll
    for (float& weight : weights) total_ += weight = quick_exp2(weight - top);
    // A hidden position may hold anything. A scale alone could be too small for float16.
    if constexpr (kCodes) {
#pragma unroll
      for (int n = 0; n < 4; n++)
        weights[n] *= tile.seen[n] ? tile.scales[n][kValues] * INT8_MAX : 0;
    } else if (span.mask) {
#pragma unroll
      for (int i = 0; i < 4 * kChunks; i++)
        if (!tile.seen[i % 4]) tile.values[i % 4][i / 4] = {};
    }

    const uint32_t first = pack_pair<T>(weights[0], weights[1]);
    const uint32_t second = pack_pair<T>(weights[2], weights[3]);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; i++) {
      uint32_t v[4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        v[n] = pair(tile.values[n / 2 * 2][i / 4], tile.values[n / 2 * 2 + 1][i / 4],
                    i % 4 * 2 + n % 2);
        sums_[i / 4][i % 4][n] *= kept_by_column[n % 2];
      }
      mma<T>(sums_[i / 4][i % 4], v, first, second);
    }
  }

  Tile tiles_[kTiles];
  float largest_ = kLowest, total_ = 0;  // of head g; the total is this lane's share
  float sums_[kChunks][4][4] = {};       // [chunk][pair of elements][element, head 2t or 2t + 1]
};

template <class T, Cache kCache>
fb_status start(const fb_context* context, const fb_attention& a, const Geometry& geometry) {
  return a.head_size <= 128 ? start_with<T, TensorCores<T, 128, kCache>>(context, a, geometry)
                            : start_with<T, TensorCores<T, 256, kCache>>(context, a, geometry);
}

}  // namespace

fb_status start_on_tensor_cores(const fb_context* context, const fb_attention& a,
                                const Geometry& geometry) {
  return with_16bit_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    if (a.quantized) return start<T, kOfCodes>(context, a, geometry);
    const bool is_usual = !a.paged && !a.bias.address && !a.consecutive;
    return (is_usual ? start<T, kUsual> : start<T, kAnyOther>)(context, a, geometry);
  });
}

}  // namespace fb::layers::attention
