// A warp's attention to 16 positions on tensor cores, from the cache's own layout.
//
// In scores = q k^T the heads are mma's rows and the positions its columns. In
// out^T = v^T weights^T the elements are its rows and the heads its columns, so lane 4g + t needs
// just the weights that it already holds: head g's, for positions 2t, 2t + 1, 2t + 8 and 2t + 9. A
// sum may run in any order, so every load is eight adjacent elements. Codes enter as the integers
// that they are: the keys' scales multiply the scores, and the values' the weights.
#pragma once

#include "gpu/layers/attention.cuh"

namespace fb::layers::attention {

constexpr int kPositions = 16;

template <class Piece>
constexpr bool kAreCodes = std::is_same_v<Piece, Codes>;

FB_DEVICE int lane_g() { return threadIdx.x % kLanes / 4; }
FB_DEVICE int lane_t() { return threadIdx.x % 4; }

// A lane reads six rows of a tile: its own four positions, and then the two whose keys it holds.
constexpr int kOwnRows = 4, kRows = 6;
FB_DEVICE int position_of(int n) {
  return n < kOwnRows ? n / 2 * 8 + 2 * lane_t() + n % 2 : 8 * (n - kOwnRows) + lane_g();
}

// Where those lie in the cache. Past the end it gives the last position, which meets weights of
// zero.
template <class Span>
FB_DEVICE void find_rows(const Span& span, int first, int (&rows)[kRows]) {
#pragma unroll
  for (int n = 0; n < kRows; n++) rows[n] = min(first + position_of(n), span.end - 1);
  if (!span.pages) return;
#pragma unroll
  for (int n = 0; n < kRows; n++) rows[n] = span.index_of(rows[n]);
#pragma unroll
  for (int n = 0; n < kRows; n++) rows[n] = opaque(rows[n]);  // so that only pages wait for these
}

// Two codes, from bytes 0 and 2. Each is its low seven bits less its sign bit, and either fits in
// the mantissa of a number whose last place is 1.
template <class T>
FB_DEVICE uint32_t pair_of_codes(uint32_t bytes) {
  constexpr bool kIsHalf = std::is_same_v<T, Half>;
  constexpr uint32_t kBase = kIsHalf ? 0x64006400 : 0x43004300;
  constexpr uint32_t kMinusOne = kIsHalf ? 0xbc00bc00 : 0xbf80bf80;
  return fma_pairs<T>((bytes & 0x00800080) | kBase, kMinusOne, (bytes & 0x007f007f) | kBase);
}

// Elements 2i and 2i + 1.
template <class T>
FB_DEVICE uint32_t pair(const uint4& piece, int i) {
  return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
}
template <class T>
FB_DEVICE uint32_t pair(const Codes& piece, int i) {
  return pair_of_codes<T>(__byte_perm(piece.words[i / 2], 0, i % 2 ? 0x0302 : 0x0100));
}

// Element i of each.
template <class T>
FB_DEVICE uint32_t pair(const uint4& low, const uint4& high, int i) {
  return __byte_perm(pair<T>(low, i / 2), pair<T>(high, i / 2), i % 2 ? kHighHalves : kLowHalves);
}
template <class T>
FB_DEVICE uint32_t pair(const Codes& low, const Codes& high, int i) {
  return pair_of_codes<T>(
      __byte_perm(low.words[i / 4], high.words[i / 4], 0x0400 + i % 4 * 0x0101));
}

// In loads, `row(n)` is the address of the lane's row n. Rather than test for what lies past a
// row's end, they read its `last` piece again. That meets zeros in q, or is never stored.
template <class T, int kSize, class Piece>
struct Keys {
  static constexpr int kCount = kSize / 32;
  Piece pieces[2][kCount];

  // Codes in shared memory lie so in different banks.
  static FB_DEVICE int piece_of(int i) {
    if (kAreCodes<Piece> && kCount >= 4) return i / 4 * 16 + 4 * lane_t() + i % 4;
    return 4 * i + lane_t();
  }

  template <class Row>
  FB_DEVICE void load(Row row, int first, int last) {
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int i = 0; i < kCount; i++)
        pieces[n][i] = *at<const Piece>(row(kOwnRows + n), min(first + piece_of(i), last));
  }

  // `query(i)` is head g's `piece_of(i)`. The lane's four scores are dots[n / 2][n % 2].
  template <class Query>
  FB_DEVICE void multiply(Query query, float (&dots)[2][4]) const {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const uint4 mine = query(i);
      const uint32_t low[] = {mine.x, 0, mine.y, 0}, high[] = {mine.z, 0, mine.w, 0};
#pragma unroll
      for (int n = 0; n < 2; n++) {
        mma<T>(dots[n], low, pair<T>(pieces[n][i], 0), pair<T>(pieces[n][i], 1));
        mma<T>(dots[n], high, pair<T>(pieces[n][i], 2), pair<T>(pieces[n][i], 3));
      }
    }
  }
};

// Of the lane's own positions: pieces g, g + 8 and so on.
template <int kSize, class Piece>
struct Values {
  Piece pieces[kOwnRows][kSize / 64];
  float scales[kOwnRows];
  uint8_t mask[kOwnRows];

  // Nothing waits for these loads here.
  template <class T>
  FB_DEVICE void load_mask(const Line<T>& line, int first) {
#pragma unroll
    for (int e = 0; e < kOwnRows; e++) mask[e] = 1;
    if (!line.mask) return;
#pragma unroll
    for (int n = 0; n < kOwnRows; n++)
      if (first + position_of(n) < line.masked)
        mask[n] = *global_at<const uint8_t>(line.mask, first + position_of(n));
  }

  template <class Row>
  FB_DEVICE void load(Row row, int first, int last) {
#pragma unroll
    for (int n = 0; n < kOwnRows; n++)
#pragma unroll
      for (int i = 0; i < kSize / 64; i++)
        pieces[n][i] = *at<const Piece>(row(n), min(first + 8 * i + lane_g(), last));
  }
};

// An online softmax for each of eight heads, over kSize elements of the values.
template <class T, int kSize, class Piece>
class Softmax {
 public:
  // `head` is the query's that the lane's dots are of, and `position` is the tile's first.
  template <class Span>
  FB_DEVICE void add(const fb_attention& a, const Span& span, int head, int position,
                     const float (&dots)[kOwnRows], Values<kSize, Piece>& values) {
    float weights[] = {dots[0], dots[1], dots[2], dots[3]}, top = largest_;
    bool seen[kOwnRows];
    turn_into_scores(a, weights);
#pragma unroll
    for (int n = 0; n < kOwnRows; n++) {
      seen[n] = values.mask[n] && position + position_of(n) < span.end;
      if (!seen[n]) weights[n] = -INFINITY;
    }
    if (span.has_bias)
#pragma unroll 1
      for (int i = 0; i < kOwnRows; i++) {
        const float bias = bias_of(a, head, min(position + position_of(i), span.end - 1));
#pragma unroll
        for (int n = 0; n < kOwnRows; n++) weights[n] += n == i && seen[n] ? bias : 0;
      }
#pragma unroll
    for (int e = 0; e < kOwnRows; e++) top = fmaxf(top, weights[e]);
    top = fmaxf(top, shuffle_xor(top, 1));
    top = fmaxf(top, shuffle_xor(top, 2));
    const float kept = quick_exp2(largest_ - top);
    const float kept_by_column[] = {shuffle(kept, 8 * lane_t()), shuffle(kept, 8 * lane_t() + 4)};
    largest_ = top, total_ *= kept;
#pragma unroll
    for (int e = 0; e < kOwnRows; e++) total_ += weights[e] = quick_exp2(weights[e] - top);
    // A hidden position may hold anything. A scale alone could be too small for float16.
    if constexpr (kAreCodes<Piece>) {
#pragma unroll
      for (int n = 0; n < kOwnRows; n++) weights[n] *= seen[n] ? values.scales[n] * INT8_MAX : 0;
    } else if (span.mask) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kChunks; i++)
        if (!seen[i % 4]) values.pieces[i % 4][i / 4] = {};
    }

    const uint32_t first = pack_pair<T>(weights[0], weights[1]);
    const uint32_t second = pack_pair<T>(weights[2], weights[3]);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; i++) {
      uint32_t v[4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        v[n] = pair<T>(values.pieces[n / 2 * 2][i / 4], values.pieces[n / 2 * 2 + 1][i / 4],
                       i % 4 * 2 + n % 2);
        sums_[i / 4][i % 4][n] *= kept_by_column[n % 2];
      }
      mma<T>(sums_[i / 4][i % 4], v, first, second);
    }
  }

  // Into a part for each of `heads`, whose rows have `size` elements, from the piece `first` on.
  FB_DEVICE void store(float* parts, int heads, int size, int first) {
    const int floats = part_floats(size);
    total_ = lanes_sum(total_, 4);
    if (lane_g() < heads && !lane_t() && !first)
      *at<float2>(parts + lane_g() * floats + size) = {largest_, total_};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; i++) {
      const int head = 2 * lane_t() + i % 2, piece = first + i / 2 * 8 + lane_g();
      float sums[kVector];
#pragma unroll
      for (int d = 0; d < kVector; d++)
        sums[d] = sums_[i / 2][d / 2][d % 2 * 2 + i % 2] * (kAreCodes<Piece> ? 1.0f / INT8_MAX : 1);
      if (head < heads && piece * kVector < size)
        store_vector(parts + head * floats + piece * kVector, sums);
    }
  }

 private:
  static constexpr int kChunks = kSize / 64;

  float largest_ = kLowest, total_ = 0;  // of head g; the total is this lane's share
  float sums_[kChunks][4][4] = {};       // [chunk][pair of elements][element, head 2t or 2t + 1]
};

}  // namespace fb::layers::attention
