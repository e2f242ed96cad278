// The engine of layers/attention_wide.cuh on tensor cores. One warp cannot hold a tile of such
// rows, so all take the same tile, each a slice of its elements. They add up their shares of the
// scores in shared memory, and each then works out the same weights for its slice of the values.
#include "gpu/layers/attention_wide.cuh"
#include "gpu/nvidia/attention_tile.cuh"

namespace fb::layers::attention {
namespace {

template <class T, class Piece>
struct Slices {
  static constexpr int kHeads = kSlicedHeads, kParts = 1;
  static constexpr int kSize = FB_MOST_HEAD_SIZE / kWarps;
  using Side = Keys<T, kSize, Piece>;

  struct Tile {
    Side sides[2];  // the second is for latent attention
    Values<kSize, Piece> values;
    float scales[2][kOwnRows];
  };

  static FB_DEVICE int first_piece() { return threadIdx.x / kLanes * (kSize / kVector); }

  static FB_DEVICE bool has_second(const fb_attention& a, const WideSpan<T>& span) {
    return a.latent && first_piece() < span.pieces[kValues];
  }

  static FB_DEVICE void fetch(const fb_attention& a, const WideSpan<T>& span, int first,
                              Tile& tile) {
    if (first >= span.end) return;
    int indices[kRows];
    find_rows(span, first, indices);
    auto rows = [&](int side) {
      return [&, side](int n) { return span.address_of(side, indices[n]); };
    };
    tile.sides[kKeys].load(rows(kKeys), first_piece(), span.pieces[kKeys] - 1);
    if (has_second(a, span))
      tile.sides[kValues].load(rows(kValues), first_piece(), span.pieces[kValues] - 1);
    if (a.latent)
      tile.values.load(rows(kKeys), first_piece(), span.pieces[kKeys] - 1);
    else
      tile.values.load(rows(kValues), first_piece(), span.pieces[kValues] - 1);
#pragma unroll
    for (int n = 0; n < kOwnRows; n++) {
      if (kAreCodes<Piece>) tile.scales[kKeys][n] = span.scale_of(kKeys, rows(kKeys)(n));
      if (kAreCodes<Piece>) tile.scales[kValues][n] = span.scale_of(kValues, rows(kValues)(n));
    }
    tile.values.load_mask(span, first);
  }

  static FB_DEVICE void run(const fb_attention& a, const WideSpan<T>& span, int, float* parts) {
    Softmax<T, kSize, Piece> softmax;
#if __CUDA_ARCH__ >= 800
    constexpr int kTiles = 2;  // in flight
    __shared__ float4 shares[kTiles][kWarps][4 * kHeads];
    const int head = span.first_head + min(lane_g(), span.heads - 1);
    const int place = threadIdx.x % (4 * kHeads);
    Tile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; i++) fetch(a, span, span.begin + i * kPositions, tiles[i]);
    uint4 q[2][Side::kCount];
#pragma unroll
    for (int i = 0; i < 2 * Side::kCount; i++) {
      const int side = i / Side::kCount, piece = first_piece() + Side::piece_of(i % Side::kCount);
      const bool exists = (a.latent || !side) && piece < span.pieces[side];
      q[side][i % Side::kCount] =
          exists ? head_of<T>(a.q, head)[side * span.pieces[kKeys] + piece].words[0] : uint4{};
    }
#pragma unroll 1
    for (int first = span.begin; first < span.end; first += kTiles * kPositions)
#pragma unroll
      for (int i = 0; i < kTiles; i++) {
        const int position = first + i * kPositions;
        if (position >= span.end) break;
        Tile& tile = tiles[i];
        float scores[kOwnRows] = {};
#pragma unroll
        for (int side = 0; side < 2; side++) {
          if (side && !has_second(a, span)) break;
          float dots[2][4] = {};
          tile.sides[side].multiply([&](int piece) { return q[side][piece]; }, dots);
#pragma unroll
          for (int n = 0; n < kOwnRows; n++)
            scores[n] += dots[n / 2][n % 2] * (kAreCodes<Piece> ? tile.scales[side][n] : 1);
        }
        if (lane_g() < kHeads)
          shares[i][threadIdx.x / kLanes][place] = {scores[0], scores[1], scores[2], scores[3]};
        __syncthreads();
        float4 sum = {};
#pragma unroll
        for (const auto& warp : shares[i]) {
          const float4 share = warp[place];
          sum.x += share.x, sum.y += share.y, sum.z += share.z, sum.w += share.w;
        }
#pragma unroll
        for (int n = 0; kAreCodes<Piece> && n < kOwnRows; n++)
          tile.values.scales[n] = a.latent ? tile.scales[kKeys][n] : tile.scales[kValues][n];
        softmax.add(a, span, head, position, {sum.x, sum.y, sum.z, sum.w}, tile.values);
        fetch(a, span, position + kTiles * kPositions, tile);
      }
#endif
    softmax.store(parts, span.heads, fb_output_size(&a), first_piece());
  }
};

}  // namespace

fb_status start_sliced(const fb_context* context, const fb_attention& a, const Geometry& geometry) {
  return with_16bit_dtype(a.dtype, [&](auto element) {
    using T = decltype(element);
    return a.quantized ? start_wide_with<T, Slices<T, Codes>>(context, a, geometry)
                       : start_wide_with<T, Slices<T, uint4>>(context, a, geometry);
  });
}

}  // namespace fb::layers::attention
