// Products of which one side is a rank of at most 64, as LoRA's are. The time of each is that of
// streaming its wide matrix once. `pack` first casts the factors, scales them, and pads their rank
// to whole chunks of 16.
//
// A sum may run in any order, and mma's columns may stand for any columns. So lane 4g + t moves 16
// adjacent bytes of the wide matrix at a time, straight between memory and mma's registers.
#pragma once

#include <climits>

#include "gpu/layers/training.cuh"
#include "gpu/scales.cuh"

namespace fb::layers {
namespace {

constexpr int kChunk = 16, kChunks = FB_MOST_RANK / kChunk;
constexpr int kTileRows = 16, kTileCols = 64;
constexpr int kPackThreads = 256, kNarrowWarps = 16, kCorrelateWarps = 16;
constexpr int kWidenRows = 32, kWidenWarps = 4;  // which lie side by side

template <class Job, int kMost = FB_MOST_THIN>
struct Jobs {
  Job each[kMost];
  int count = 0;
  int64_t most_cols = 0;

  void add(const Job& job) { each[count++] = job, most_cols = fb_max(most_cols, job.wide.cols); }
};

struct Wide {
  uintptr_t values, mask;
  int cols;
};

// Some of the columns of a thin matrix.
struct Thin {
  uintptr_t values;
  int rank, stride;
};

struct Packing {
  Wide wide;  // only its columns count
  fb_strided from;
  uintptr_t to;
  int rank, padded;
  float scale;
  bool is_rank_last;
};
using Packings = Jobs<Packing, 4 * FB_MOST_THIN>;

struct Narrowing {
  Wide wide;
  int chunks;
  uintptr_t packed[kChunks];  // in (groups, padded, cols)
  int padded[kChunks];
  Thin out[kChunks];
};

struct Widening {
  Wide wide;
  Thin thin;
  uintptr_t packed;  // (groups, cols, padded)
  int padded;
  bool adds;
};

struct Correlation {
  Wide wide;
  Thin thin;
  float scale;
  fb_strided out;
};

struct Span {
  int top, end, group;
  bool counts;  // those past the last offset belong to no group
};

// The rows, in tiles of which none is in two groups.
struct Rows {
  const int32_t* offsets;
  int m, groups;

  unsigned slots(int height) const {
    return unsigned(fb_ceil_div(m, height) + (offsets ? groups + 1 : 0));
  }

  // Group g has the slots from offsets[g] / height + g on, which are always enough.
  FB_DEVICE Span tile(int slot, int height) const {
    if (!offsets) return {slot * height, m, 0, true};
    int low = 0, high = groups;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      offsets[middle] / height + middle <= slot ? low = middle : high = middle - 1;
    }
    const int top = offsets[low] + (slot - offsets[low] / height - low) * height;
    return {top, low < groups ? offsets[low + 1] : m, min(low, groups - 1), low < groups};
  }
};

// Past an edge, loads are clamped and not skipped, so that they are all in flight together. What
// they bring is never stored, or else is zeroed.
template <class Vector>
FB_DEVICE Vector load(uintptr_t array, int64_t index) {
  return *reinterpret_cast<const Vector*>(at<uint16_t>(array, index));
}

template <class Vector>
FB_DEVICE Vector load(const Thin& thin, int end, int row, int j) {
  const Vector found =
      load<Vector>(thin.values, int64_t(min(row, end - 1)) * thin.stride + (j < thin.rank ? j : 0));
  return row < end && j < thin.rank ? found : Vector{};
}

FB_DEVICE int64_t place_in(const Wide& wide, int end, int row, int col) {
  return int64_t(min(row, end - 1)) * wide.cols + min(col, wide.cols - kVector);
}

// Eight elements at each of `place(i)`, or zeros where they are dropped.
template <int kCount, class Place>
FB_DEVICE void load_kept(const Wide& wide, uint4 (&v)[kCount], Place place) {
#pragma unroll
  for (int i = 0; i < kCount; i++) v[i] = __ldcg(at<uint4>(at<uint16_t>(wide.values, place(i))));
  if (!wide.mask) return;
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(wide.mask + place(i));
    const uint32_t low = bytes.x * 0xff, high = bytes.y * 0xff;
    v[i].x &= __byte_perm(low, 0, 0x1100), v[i].y &= __byte_perm(low, 0, 0x3322);
    v[i].z &= __byte_perm(high, 0, 0x1100), v[i].w &= __byte_perm(high, 0, 0x3322);
  }
}

template <class T>
__global__ void pack(const FB_IN_PLACE Packings jobs) {
  let_next_kernel_start();
  const Packing& job = jobs.each[blockIdx.y % jobs.count];
  const int64_t col = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
  const int first = blockIdx.y / jobs.count * kVector;
  await_inputs();
  if (col >= job.wide.cols || first >= job.padded) return;
  float values[kVector] = {};
#pragma unroll
  for (int j = 0; j < kVector; j++)
    if (first + j < job.rank)
      values[j] = job.scale * load_any(at<char>(job.from.address), fb_dtype(job.from.element),
                                       fb_offset_of(&job.from, 0, blockIdx.z, first + j, col));
  T* to = at<T>(job.to, int64_t(blockIdx.z) * job.padded * job.wide.cols);
  if (job.is_rank_last) return store_vector(to + col * job.padded + first, values);
#pragma unroll
  for (int j = 0; j < kVector; j++)
    to[int64_t(first + j) * job.wide.cols + col] = from_float<T>(values[j]);
}

// A block takes 2^shift (one or two) tiles of 16 rows, which share the factor in L1. The warps of a
// tile take turns along it.
template <class T>
__global__ void __launch_bounds__(kNarrowWarps* kLanes)
    narrow(const FB_IN_PLACE Jobs<Narrowing> jobs, const Rows rows, int shift) {
  constexpr int kPieces = 4, kDepth = kPieces * 4 * kVector;
  __shared__ float parts[kNarrowWarps][kTileRows][kChunk];
  let_next_kernel_start();
  const Narrowing& job = jobs.each[blockIdx.x % jobs.count];
  const int warp = threadIdx.x / kLanes, g = lane_g(), t = lane_t(), cols = job.wide.cols;
  await_inputs();
  const Span span = rows.tile(blockIdx.x / jobs.count, kTileRows << shift);
  if (span.top >= span.end) return;
  const int splits = kNarrowWarps >> shift, top = span.top + warp / splits * kTileRows;
  float sums[kChunks][2][4] = {};
  for (int first = warp % splits * kDepth; span.counts && first < cols; first += splits * kDepth) {
    const auto col = [&](int i) { return first + (i / 2 * 4 + t) * kVector; };
    uint4 x[2 * kPieces], w[2 * kPieces];  // by piece, then by row g or g + 8
    const auto load_factor = [&](int chunk) {
      const int j = span.group * job.padded[chunk] + g;
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i++)
        w[i] = load<uint4>(job.packed[chunk], place_in(job.wide, INT_MAX, j + i % 2 * 8, col(i)));
    };
    load_factor(0);
    load_kept(job.wide, x,
              [&](int i) { return place_in(job.wide, span.end, top + i % 2 * 8 + g, col(i)); });
    if (first + kDepth > cols)
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i++)
        if (col(i) >= cols) x[i] = {};
#pragma unroll
    for (int c = 0; c < kChunks; c++) {
      if (c >= job.chunks) break;
      if (c) load_factor(c);
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i++) {
        const uint4 &upper = x[i & ~1], &lower = x[i | 1];
        mma<T>(sums[c][i % 2], {upper.x, lower.x, upper.y, lower.y}, w[i].x, w[i].y);
        mma<T>(sums[c][i % 2], {upper.z, lower.z, upper.w, lower.w}, w[i].z, w[i].w);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kChunks; c++) {
    if (c >= job.chunks) break;
#pragma unroll
    for (int i = 0; i < 8; i++)
      parts[warp][g + i % 4 / 2 * 8][i / 4 * 8 + 2 * t + i % 2] = sums[c][i / 4][i % 4];
    __syncthreads();
    const int row = threadIdx.x / kChunk, j = threadIdx.x % kChunk;
    const Thin& out = job.out[c];
    if (row < kTileRows << shift && span.top + row < span.end && j < out.rank) {
      float sum = 0;
      for (int s = 0; s < splits; s++)
        sum += parts[row / kTileRows * splits + s][row % kTileRows][j];
      *at<T>(out.values, int64_t(span.top + row) * out.stride + j) = from_float<T>(sum);
    }
    __syncthreads();
  }
}

// A warp's 32 rows of 64 columns of a widened product. A lane has eight vectors of it.
struct Patch {
  static constexpr int kVectors = 8;
  Span span;
  int left;
  float sums[2][2][4][4] = {};

  FB_DEVICE Patch(const Rows& rows, int across)
      : span(rows.tile(blockIdx.x / across, kWidenRows)),
        left((blockIdx.x % across * kWidenWarps + threadIdx.x / kLanes) * kTileCols) {}

  FB_DEVICE int row(int v) const { return span.top + v / 2 * 8 + lane_g(); }
  FB_DEVICE int col(int v) const { return left + (v % 2 * 4 + lane_t()) * kVector; }
  FB_DEVICE int64_t place(const Wide& wide, int v) const {
    return place_in(wide, span.end, row(v), col(v));
  }
  FB_DEVICE float sum(int v, int e) const {
    return sums[v / 4][v % 2][e / 2][v / 2 % 2 * 2 + e % 2];
  }

  // Of four mmas, number i has elements 2i and 2i + 1 of each lane's eight as its columns.
  template <class T>
  FB_DEVICE void multiply(const Widening& job) {
    const int g = lane_g();
    for (int j = 4 * lane_t(); span.counts && j < job.padded; j += kChunk) {
      uint2 thin[4];
#pragma unroll
      for (int i = 0; i < 4; i++) thin[i] = load<uint2>(job.thin, span.end, row(2 * i), j);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int own = left + (i / 4 * 4 + g / 2) * kVector + i % 4 * 2 + g % 2;
        const int64_t line = int64_t(span.group) * job.wide.cols + min(own, job.wide.cols - 1);
        const uint2 w = load<uint2>(job.packed, line * job.padded + j);
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
          const uint2 &upper = thin[2 * tile], &lower = thin[2 * tile + 1];
          mma<T>(sums[tile][i / 4][i % 4], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
        }
      }
    }
  }

  template <class T>
  FB_DEVICE void store(const Wide& wide, int v, const float (&values)[kVector]) const {
    if (row(v) < span.end && col(v) < wide.cols)
      store_vector(at<T>(wide.values, place(wide, v)), values);
  }
};

template <class T>
__global__ void __launch_bounds__(kWidenWarps* kLanes)
    widen(const FB_IN_PLACE Jobs<Widening> jobs, const Rows rows, int across) {
  let_next_kernel_start();
  const Widening& job = jobs.each[blockIdx.y];
  await_inputs();
  Patch patch(rows, across);
  if (patch.span.top >= patch.span.end || patch.left >= job.wide.cols) return;
  uint4 before[Patch::kVectors] = {};
  if (job.adds)
    load_kept({job.wide.values, 0, 0}, before, [&](int v) { return patch.place(job.wide, v); });
  patch.multiply<T>(job);
#pragma unroll
  for (int v = 0; v < Patch::kVectors; v++) {
    const uint64_t kept =
        job.wide.mask ? *at<uint64_t>(job.wide.mask + patch.place(job.wide, v)) : ~0ull;
    float values[kVector];
    load_vector(at<const T>(&before[v]), values);
#pragma unroll
    for (int e = 0; e < kVector; e++)
      if (kept >> 8 * e & 1) values[e] += patch.sum(v, e);
    patch.store<T>(job.wide, v, values);
  }
}

// As `widen`, on a flat 4-bit weight that it decodes as it goes, so there is one rounding.
template <class T>
__global__ void __launch_bounds__(kWidenWarps* kLanes)
    decode_widened(const Widening job, const Rows rows, int across, const uint32_t* codes,
                   const Scales scales, const Levels levels, int block_shift) {
  let_next_kernel_start();
  const float level = levels.at(threadIdx.x % 16);
  Patch patch({nullptr, rows.m, 0}, across);
  await_inputs();
  if (patch.left >= job.wide.cols) return;
  uint32_t words[Patch::kVectors];
  float factors[Patch::kVectors];
#pragma unroll
  for (int v = 0; v < Patch::kVectors; v++)
    words[v] = codes[uint64_t(patch.place(job.wide, v)) / kVector];
#pragma unroll
  for (int v = 0; v < Patch::kVectors; v++) {
    const uint64_t block = uint64_t(patch.place(job.wide, v)) >> block_shift;
    factors[v] = scales.at(block, block / FB_NESTED_BLOCKSIZE);
  }
  patch.multiply<T>(job);
#pragma unroll
  for (int v = 0; v < Patch::kVectors; v++) {
    float values[kVector];
#pragma unroll
    for (int e = 0; e < kVector; e++)  // lanes 16 apart hold the same level, so no mask is needed
      values[e] = fmaf(shuffle(level, words[v] >> 4 * (e ^ 1)), factors[v], patch.sum(v, e));
    patch.store<T>(job.wide, v, values);
  }
}

// A block takes a chunk of the rank and 64 columns, and its warps take turns down them. mma's rows
// g and g + 8 are ranks 2g and 2g + 1, and of eight mmas number e has column 8g + e as column g.
template <class T>
__global__ void __launch_bounds__(kCorrelateWarps* kLanes)
    correlate(const FB_IN_PLACE Jobs<Correlation> jobs, const Rows rows, int chunks) {
  constexpr int kRows = 8;  // that a lane loads at a time
  constexpr int kShares = kCorrelateWarps / 2;
  __shared__ float parts[kShares][kChunk][kTileCols + 1];
  let_next_kernel_start();
  const Correlation& job = jobs.each[blockIdx.x % jobs.count];
  const int warp = threadIdx.x / kLanes, g = lane_g(), t = lane_t();
  const int first = blockIdx.x / jobs.count % chunks * kChunk;
  const int left = blockIdx.x / jobs.count / chunks * kTileCols;
  float sums[kVector][4] = {};
  await_inputs();
  if (first >= job.thin.rank || left >= job.wide.cols) return;
  const int end = rows.offsets ? rows.offsets[blockIdx.y + 1] : rows.m;
  for (int top = (rows.offsets ? rows.offsets[blockIdx.y] : 0) + warp * 4 * kRows; top < end;
       top += kCorrelateWarps * 4 * kRows) {
    const auto row = [&](int i) { return top + 4 * i + t; };
    uint32_t n[kRows], x[kRows][4];
    uint4 v[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) n[i] = load<uint32_t>(job.thin, end, row(i), first + 2 * g);
    load_kept(job.wide, v,
              [&](int i) { return place_in(job.wide, end, row(i), left + g * kVector); });
#pragma unroll
    for (int i = 0; i < kRows; i++)
      x[i][0] = v[i].x, x[i][1] = v[i].y, x[i][2] = v[i].z, x[i][3] = v[i].w;
#pragma unroll
    for (int i = 0; i < kRows; i += 4) {
      const uint32_t a[] = {__byte_perm(n[i], n[i + 1], kLowHalves),
                            __byte_perm(n[i], n[i + 1], kHighHalves),
                            __byte_perm(n[i + 2], n[i + 3], kLowHalves),
                            __byte_perm(n[i + 2], n[i + 3], kHighHalves)};
#pragma unroll
      for (int e = 0; e < kVector; e++) {
        const uint32_t halves = e % 2 ? kHighHalves : kLowHalves;
        mma<T>(sums[e], a, __byte_perm(x[i][e / 2], x[i + 1][e / 2], halves),
               __byte_perm(x[i + 2][e / 2], x[i + 3][e / 2], halves));
      }
    }
  }
#pragma unroll 1
  for (int turn = 0; turn < kCorrelateWarps / kShares; turn++) {
#pragma unroll
    for (int i = 0; i < 4 * kVector && warp / kShares == turn; i++) {
      float& part = parts[warp % kShares][2 * g + i % 4 / 2][(2 * t + i % 2) * kVector + i / 4];
      part = (turn ? part : 0) + sums[i / 4][i % 4];
    }
    __syncthreads();
  }
  const bool is_rank_last = job.out.strides[2] == 1;
  for (int i = threadIdx.x; i < kChunk * kTileCols; i += blockDim.x) {
    const int j = is_rank_last ? i % kChunk : i / kTileCols;
    const int col = is_rank_last ? i / kChunk : i % kTileCols;
    float sum = 0;
    for (int share = 0; share < kShares; share++) sum += parts[share][j][col];
    if (first + j < job.thin.rank && left + col < job.wide.cols)
      store_any(at<char>(job.out.address), fb_dtype(job.out.element),
                fb_offset_of(&job.out, 0, blockIdx.y, first + j, left + col), sum * job.scale);
  }
}

}  // namespace
}  // namespace fb::layers
