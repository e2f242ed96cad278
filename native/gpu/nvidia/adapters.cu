// LoRA adapters on many rows. Each product has one side of at most 64, the rank, and its time is
// that of streaming the other, wide operand once. Siblings share each launch.
//
//   pack       a and b, cast and padded to a rank of whole chunks of 16, in workspace
//   narrow     (m, rank) = wide (m, cols) @ (rank, cols).T
//   widen      wide (m, cols) += (m, rank) @ (cols, rank).T
//   correlate  (rank, cols) = (m, rank).T @ wide (m, cols), for the gradients of a and b
//
// A sum may run in any order, and mma's columns may stand for any columns. So lane 4g + t moves 16
// adjacent bytes of the wide matrix at a time, straight between memory and mma's registers.
#include <climits>
#include <utility>

#include "gpu/layers/layers.cuh"

namespace fb::layers {
namespace {

constexpr int kChunk = 16, kChunks = FB_MOST_RANK / kChunk, kSiblings = FB_MOST_ADAPTERS;
constexpr int kTileRows = 16, kTileCols = 64;
constexpr int kPackThreads = 256, kNarrowWarps = 16, kCorrelateWarps = 8;
constexpr int kWidenDown = 4, kWidenAcross = 2;  // warps of a block

template <class Job, int kMost>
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

// Element (j, col) of a, of b, or of a gradient of either.
struct Factor {
  uintptr_t values;
  int rank;
  int64_t rank_step, col_step;

  FB_DEVICE int64_t index(int j, int64_t col) const { return j * rank_step + col * col_step; }
};

struct Packing {
  Wide wide;  // only its columns count
  Factor from;
  uintptr_t to;
  int padded;
  bool is_rank_last;
};

// Of `narrow` or `widen`. The packed weight and the narrow matrix have a rank of `padded`.
struct Product {
  Wide wide;
  uintptr_t packed, narrow;
  int padded, stride;  // the second is from one row of the narrow matrix to the next
  float scale;
};

struct Correlation {
  Wide wide;
  uintptr_t narrow;
  int padded, stride;
  float scale;
  Factor out;
};

FB_DEVICE int lane_g() { return threadIdx.x % kLanes / 4; }
FB_DEVICE int lane_t() { return threadIdx.x % 4; }

// Past an edge, loads are clamped and not skipped, so that they are all in flight together. What
// they bring is never stored, or else is zeroed.
template <class Vector>
FB_DEVICE Vector load(uintptr_t array, int64_t index) {
  return *reinterpret_cast<const Vector*>(at<uint16_t>(array, index));
}

FB_DEVICE int64_t place_in(const Wide& wide, int m, int row, int col) {
  return int64_t(min(row, m - 1)) * wide.cols + min(col, wide.cols - kVector);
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
__global__ void pack(const FB_IN_PLACE Jobs<Packing, 3 * kSiblings> jobs, fb_dtype dtype) {
  let_next_kernel_start();
  const Packing& job = jobs.each[blockIdx.y];
  const int64_t col = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
  const int first = blockIdx.z * kVector;
  await_inputs();
  if (col >= job.wide.cols || first >= job.padded) return;
  float values[kVector] = {};
#pragma unroll
  for (int j = 0; j < kVector; j++)
    if (first + j < job.from.rank)
      values[j] = load_any(at<char>(job.from.values), dtype, job.from.index(first + j, col));
  if (job.is_rank_last) return store_vector(at<T>(job.to, col * job.padded + first), values);
#pragma unroll
  for (int j = 0; j < kVector; j++)
    *at<T>(job.to, int64_t(first + j) * job.wide.cols + col) = from_float<T>(values[j]);
}

// A block takes 2^shift (one or two) tiles of 16 rows, which share the weight in L1. The warps of a
// tile take turns along it.
template <class T>
__global__ void __launch_bounds__(kNarrowWarps* kLanes)
    narrow(const FB_IN_PLACE Jobs<Product, 2 * kSiblings> jobs, int shift, int m) {
  constexpr int kPieces = 4, kDepth = kPieces * 4 * kVector;
  __shared__ float parts[kNarrowWarps][kTileRows][kChunk];
  let_next_kernel_start();
  const Product& job = jobs.each[blockIdx.x % jobs.count];
  const int warp = threadIdx.x / kLanes, g = lane_g(), t = lane_t(), cols = job.wide.cols;
  const int splits = kNarrowWarps >> shift,
            block_top = blockIdx.x / jobs.count * kTileRows << shift;
  const int top = block_top + warp / splits * kTileRows;
  float sums[kChunks][2][4] = {};
  await_inputs();
  for (int first = warp % splits * kDepth; first < cols; first += splits * kDepth) {
    const auto col = [&](int i) { return first + (i / 2 * 4 + t) * kVector; };
    uint4 x[2 * kPieces], w[2 * kPieces];  // by piece, then by row g or g + 8
    const auto load_weights = [&](int chunk) {
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i++)
        w[i] = load<uint4>(job.packed,
                           place_in(job.wide, INT_MAX, chunk * kChunk + i % 2 * 8 + g, col(i)));
    };
    load_weights(0);
    load_kept(job.wide, x,
              [&](int i) { return place_in(job.wide, m, top + i % 2 * 8 + g, col(i)); });
    if (first + kDepth > cols)
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i++)
        if (col(i) >= cols) x[i] = {};
#pragma unroll
    for (int c = 0; c < kChunks; c++) {
      if (c * kChunk >= job.padded) break;
      if (c) load_weights(c);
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
    if (c * kChunk >= job.padded) break;
#pragma unroll
    for (int i = 0; i < 8; i++)
      parts[warp][g + i % 4 / 2 * 8][i / 4 * 8 + 2 * t + i % 2] = sums[c][i / 4][i % 4];
    __syncthreads();
    const int row = threadIdx.x / kChunk, j = threadIdx.x % kChunk;
    if (row < kTileRows << shift && block_top + row < m) {
      float sum = 0;
      for (int s = 0; s < splits; s++)
        sum += parts[row / kTileRows * splits + s][row % kTileRows][j];
      *at<T>(job.narrow, (block_top + row) * job.stride + c * kChunk + j) =
          from_float<T>(sum * job.scale);
    }
    __syncthreads();
  }
}

// Adds a product to the lane's eight columns from `left + 8t` on, in rows g and g + 8. Of four
// mmas, number i has elements 2i and 2i + 1 of each lane's eight as its columns.
template <class T>
FB_DEVICE void add_widened(const Product& job, int m, int top, int left,
                           float (&totals)[2][kVector]) {
  const int g = lane_g(), t = lane_t();
  float sums[4][4] = {};
  for (int j = 4 * t; j < job.padded; j += kChunk) {
    const uint2 upper = load<uint2>(job.narrow, min(top + g, m - 1) * job.stride + j);
    const uint2 lower = load<uint2>(job.narrow, min(top + g + 8, m - 1) * job.stride + j);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int64_t col = min(left + g / 2 * kVector + 2 * i + g % 2, job.wide.cols - 1);
      const uint2 w = load<uint2>(job.packed, col * job.padded + j);
      mma<T>(sums[i], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int64_t place = place_in(job.wide, m, top + g + 8 * half, left + t * kVector);
    const uint64_t kept = job.wide.mask ? *at<uint64_t>(job.wide.mask + place) : ~0ull;
#pragma unroll
    for (int e = 0; e < kVector; e++)
      if (kept >> 8 * e & 1) totals[half][e] += job.scale * sums[e / 2][2 * half + e % 2];
  }
}

// A warp takes 16 rows of 64 columns. Block z sums `terms` jobs into the first one's wide matrix.
template <class T>
__global__ void __launch_bounds__(kWidenDown * kWidenAcross * kLanes)
    widen(const FB_IN_PLACE Jobs<Product, kSiblings> jobs, int terms, int m) {
  let_next_kernel_start();
  const int warp = threadIdx.x / kLanes;
  const Wide& out = jobs.each[blockIdx.z].wide;
  const int top = (blockIdx.y * kWidenDown + warp / kWidenAcross) * kTileRows;
  const int left = (blockIdx.x * kWidenAcross + warp % kWidenAcross) * kTileCols;
  const auto row = [&](int i) { return top + lane_g() + i % 2 * 8; };
  const auto col = [&](int i) { return left + (i / 2 * 4 + lane_t()) * kVector; };
  float totals[2][2][kVector] = {};
  await_inputs();
  if (top >= m || left >= out.cols) return;
  for (int term = 0; term < terms; term++) {
    const Product& job = jobs.each[blockIdx.z + term];
    uint4 before[4];
    load_kept({job.wide.values, 0, out.cols}, before,
              [&](int i) { return place_in(out, m, row(i), col(i)); });
#pragma unroll
    for (int i = 0; i < 2; i++) add_widened<T>(job, m, top, left + i * kTileCols / 2, totals[i]);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t words[] = {before[i].x, before[i].y, before[i].z, before[i].w};
#pragma unroll
      for (int w = 0; w < 4; w++) {
        const float2 pair = unpack_pair<T>(words[w]);
        totals[i / 2][i % 2][2 * w] += pair.x, totals[i / 2][i % 2][2 * w + 1] += pair.y;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (row(i) < m && col(i) < out.cols)
      store_vector(at<T>(out.values, place_in(out, m, row(i), col(i))), totals[i / 2][i % 2]);
}

// A block takes a chunk of the rank and 64 columns, and its warps take turns down them. mma's rows
// g and g + 8 are ranks 2g and 2g + 1, and of eight mmas number e has column 8g + e as column g.
template <class T>
__global__ void __launch_bounds__(kCorrelateWarps* kLanes)
    correlate(const FB_IN_PLACE Jobs<Correlation, 2 * kSiblings> jobs, int chunks, int m,
              fb_dtype dtype) {
  constexpr int kRows = 8;  // that a lane loads at a time
  __shared__ float parts[kCorrelateWarps][kChunk][kTileCols + 1];
  let_next_kernel_start();
  const Correlation& job = jobs.each[blockIdx.y];
  const int warp = threadIdx.x / kLanes, g = lane_g(), t = lane_t();
  const int first = blockIdx.x % chunks * kChunk;
  const int left = blockIdx.x / chunks * kTileCols;
  float sums[kVector][4] = {};
  await_inputs();
  if (first >= job.padded || left >= job.wide.cols) return;
  for (int top = warp * 4 * kRows; top < m; top += kCorrelateWarps * 4 * kRows) {
    const auto row = [&](int i) { return top + 4 * i + t; };
    uint32_t n[kRows], x[kRows][4];
    uint4 v[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++)
      n[i] = load<uint32_t>(job.narrow, min(row(i), m - 1) * job.stride + first + 2 * g);
    load_kept(job.wide, v,
              [&](int i) { return place_in(job.wide, m, row(i), left + g * kVector); });
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      x[i][0] = v[i].x, x[i][1] = v[i].y, x[i][2] = v[i].z, x[i][3] = v[i].w;
      if (row(i) >= m) n[i] = 0;
    }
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
#pragma unroll
  for (int e = 0; e < kVector; e++)
#pragma unroll
    for (int i = 0; i < 4; i++)
      parts[warp][2 * g + i / 2][(2 * t + i % 2) * kVector + e] = sums[e][i];
  __syncthreads();
  const bool is_rank_last = job.out.rank_step == 1;
  for (int i = threadIdx.x; i < kChunk * kTileCols; i += blockDim.x) {
    const int j = is_rank_last ? i % kChunk : i / kTileCols;
    const int col = is_rank_last ? i / kChunk : i % kTileCols;
    float sum = 0;
    for (int w = 0; w < kCorrelateWarps; w++) sum += parts[w][j][col];
    if (first + j < job.out.rank && left + col < job.wide.cols)
      store_any(at<char>(job.out.values), dtype, job.out.index(first + j, left + col),
                sum * job.scale);
  }
}

// The launches of a call, and its workspace cut into their matrices.
struct Work {
  Jobs<Packing, 3 * kSiblings> packings;
  Jobs<Product, 2 * kSiblings> narrowings;
  Jobs<Product, kSiblings> widenings;
  Jobs<Correlation, 2 * kSiblings> correlations;
  int chunks = 0;
  uintptr_t end, addresses;  // the second is the bitwise or of those that must be aligned

  // The packed a's lie one after another, and the narrow matrices side by side.
  Work(const fb_adapters& group, bool backward)
      : end(group.workspace), addresses(group.workspace | group.x) {
    for (int i = 0; i < group.count; i++) stride += padded_rank(group.adapters[i]);
    all_a = take(group.inputs * stride), inner = take(group.m * stride);
    grad_inner = take(group.m * stride);
    for (int i = 0; i < group.count; i++) add(group, group.adapters[i], backward);
  }

 private:
  int stride = 0;
  uintptr_t all_a, inner, grad_inner;  // the next adapter's

  static int padded_rank(const fb_adapter& each) { return int(fb_round_up(each.rank, kChunk)); }
  uintptr_t take(int64_t elements) { return std::exchange(end, end + 2 * elements); }

  void add(const fb_adapters& group, const fb_adapter& each, bool backward) {
    const int padded = padded_rank(each);
    const Wide x = {group.x, each.mask, int(group.inputs)}, y = {each.y, 0, int(each.outputs)};
    const Wide grad_x = {each.grad_x, each.mask, x.cols};
    const auto like_a = [&](uintptr_t values) { return Factor{values, each.rank, x.cols, 1}; };
    const auto like_b = [&](uintptr_t values) { return Factor{values, each.rank, 1, each.rank}; };
    const auto packed = [&](const Wide& wide, const Factor& from, bool is_rank_last) {
      const uintptr_t to = take(int64_t(wide.cols) * padded);
      packings.add({wide, from, to, padded, is_rank_last});
      return to;
    };
    addresses |= each.y | each.mask | (backward ? each.grad_x : 0);
    chunks = int(fb_max(chunks, padded / kChunk));
    if (!padded) {
      if (backward) widenings.add({grad_x, 0, 0, 0, 0, 0});
      return;
    }
    packings.add({x, like_a(each.a), all_a, padded, false});
    narrow_x({x, all_a, inner, padded, stride, each.gain});
    if (backward) {
      narrowings.add({y, packed(y, like_b(each.b), false), grad_inner, padded, stride, each.scale});
      widenings.add(
          {grad_x, packed(x, like_a(each.a), true), grad_inner, padded, stride, each.gain});
      correlations.add({x, grad_inner, padded, stride, each.gain, like_a(each.grad_a)});
      correlations.add({y, inner, padded, stride, each.scale, like_b(each.grad_b)});
    } else {
      widenings.add({y, packed(y, like_b(each.b), true), inner, padded, stride, each.scale});
    }
    all_a += 2 * group.inputs * padded, inner += 2 * padded, grad_inner += 2 * padded;
  }

  // Siblings that see the same x share one pass over it.
  void narrow_x(const Product& job) {
    const bool joins = last_x && last_x->wide.mask == job.wide.mask && last_x->scale == job.scale;
    if (joins && last_x->padded + job.padded <= FB_MOST_RANK)
      last_x->padded += job.padded;
    else
      last_x = &narrowings.each[narrowings.count], narrowings.add(job);
  }
  Product* last_x = nullptr;
};

fb_status require_support(const fb_context* context, const fb_adapters& group,
                          uintptr_t addresses) {
  int64_t lengths = group.inputs;
  int ranks = 0;
  for (int i = 0; i < group.count; i++)
    lengths |= group.adapters[i].outputs, ranks += group.adapters[i].rank;
  if (group.dtype == FB_FLOAT32 || device_of(context->target).code < 80 || !ranks)
    return fb_fail(FB_UNSUPPORTED, "adapt: it needs sm_80, a 16-bit dtype and an adapter");
  return require_vectors("adapt", lengths, addresses);
}

fb_status run(const fb_context* context, const fb_adapters& group, bool backward) {
  const Work work(group, backward);
  FB_TRY(require_support(context, group, work.addresses));
  const auto blocks = [](int64_t count, int each) { return unsigned(fb_ceil_div(count, each)); };
  return with_16bit_dtype(group.dtype, [&](auto element) {
    using T = decltype(element);
    const dim3 packing(blocks(work.packings.most_cols, kPackThreads), work.packings.count,
                       work.chunks * kChunk / kVector);
    FB_TRY(
        start_early<pack<T>>(context, packing, kPackThreads, 0, work.packings, group.weight_dtype));
    const int m = int(group.m), jobs = work.narrowings.count;
    const int shift = blocks(m, kTileRows) * jobs > unsigned(device_of(context->target).processors);
    FB_TRY(start_early<narrow<T>>(context, blocks(m, kTileRows << shift) * jobs,
                                  kNarrowWarps * kLanes, 0, work.narrowings, shift, m));
    if (backward) {
      const dim3 grid(blocks(work.correlations.most_cols, kTileCols) * work.chunks,
                      work.correlations.count);
      FB_TRY(start_early<correlate<T>>(context, grid, kCorrelateWarps * kLanes, 0,
                                       work.correlations, work.chunks, m, group.weight_dtype));
    }
    const int terms = backward ? work.widenings.count : 1;
    const dim3 grid(blocks(work.widenings.most_cols, kWidenAcross * kTileCols),
                    blocks(group.m, kWidenDown * kTileRows), work.widenings.count / terms);
    return start_early<widen<T>>(context, grid, kWidenDown * kWidenAcross * kLanes, 0,
                                 work.widenings, terms, m);
  });
}

}  // namespace

fb_status adapt_workspace(const fb_context* context, const fb_adapters* group, int64_t* bytes) {
  *bytes = int64_t(Work(*group, true).end - group->workspace);
  return require_support(context, *group, 0);
}

fb_status adapt(const fb_context* context, const fb_adapters* group) {
  return run(context, *group, false);
}

fb_status adapt_backward(const fb_context* context, const fb_adapters* group) {
  return run(context, *group, true);
}

}  // namespace fb::layers
