// Blockwise 8-bit codes over any table.
//
// The encoder keeps the buckets of common/nearest.h in shared memory, so an element costs one
// lookup. With the usual block sizes a tile stays in registers between finding its scales and
// encoding it, and memory is read once. Other sizes find their scales in a pass of their own.
#include "common/nearest.h"
#include "gpu/dynamic8/quads.cuh"
#include "gpu/formats.cuh"
#include "gpu/scales.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
constexpr int kQuads = 4;             // per thread
constexpr int kRow = kLanes * kQuad;  // what a warp moves in one access
constexpr int kSpan = kRow * kQuads;  // a warp's part of a tile
constexpr int kTile = kSpan * kWarps;
constexpr int kResident = 4;

struct alignas(uint2) Lookup {
  fb_ranking ranking;
  uint32_t buckets[FB_BUCKETS];
};

__global__ __launch_bounds__(kThreads) void build_lookup(const fb_ranking given, Lookup* lookup) {
  __shared__ fb_ranking ranking;
  ranking.bounds[threadIdx.x] = given.bounds[threadIdx.x];
  ranking.codes[threadIdx.x] = given.codes[threadIdx.x];
  __syncthreads();
  if (!blockIdx.x) {
    lookup->ranking.bounds[threadIdx.x] = ranking.bounds[threadIdx.x];
    lookup->ranking.codes[threadIdx.x] = ranking.codes[threadIdx.x];
  }
  const int bucket = blockIdx.x * kThreads + threadIdx.x;
  if (bucket < FB_BUCKETS)
    lookup->buckets[bucket] =
        fb_bucket_entry(&ranking, bucket, fb_rank_of(&ranking, fb_bucket_inner(bucket)),
                        fb_rank_of(&ranking, fb_bucket_outer(bucket)));
}
static_assert(kThreads == FB_TABLE_LEVELS);

struct Encoding {
  const void* values;
  fb_dtype dtype;
  int64_t count;
  int64_t blocksize;
  int shift;  // log2(blocksize), where blocks fit tiles
  uint8_t* codes;
  float* scales;
  int32_t* not_finite;
  const Lookup* lookup;
};

FB_DEVICE void copy_lookup(Lookup& to, const Lookup* from) {
  static_assert(sizeof(Lookup) == sizeof(fb_ranking) + sizeof to.buckets);
#pragma unroll 4
  for (int i = threadIdx.x; i < int(sizeof(Lookup) / sizeof(uint2)); i += kThreads)
    reinterpret_cast<uint2*>(&to)[i] = reinterpret_cast<const uint2*>(from)[i];
  __syncthreads();
}

__device__ __noinline__ uint32_t search_quad(const Lookup& lookup, float4 u) {
  const float values[kQuad] = {u.x, u.y, u.z, u.w};
  uint32_t codes = 0;
  for (int i = 0; i < kQuad; i++)
    codes |= uint32_t(lookup.ranking.codes[fb_rank_of(&lookup.ranking, values[i])]) << 8 * i;
  return codes;
}

// fb_nearest_code, arranged to spare the integer units, which set this kernel's pace.
FB_DEVICE void encode_quads(const Lookup& lookup, const float (&u)[kQuads][kQuad],
                            uint32_t (&packed)[kQuads]) {
  uint32_t least = ~0u;
#pragma unroll
  for (int q = 0; q < kQuads; q++) {
    uint32_t codes[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; i++) {
      const uint32_t bits = __float_as_uint(u[q][i]);
      const float size = fmaxf(__saturatef(fabsf(u[q][i])), fb_float_of(FB_LOWEST_BUCKET << 16));
      const uint32_t bucket = __funnelshift_l(bits, __float_as_uint(size) >> 16, 1);
      const uint32_t entry = lookup.buckets[bucket - 2 * FB_LOWEST_BUCKET];
      least = min(least, entry);
      codes[i] = bits << 16 > entry ? entry >> 8 : entry;
    }
    packed[q] = pack_bytes(codes);
  }
  if (least != FB_CROWDED) return;
#pragma unroll
  for (int q = 0; q < kQuads; q++)
    packed[q] = search_quad(lookup, {u[q][0], u[q][1], u[q][2], u[q][3]});
}

FB_DEVICE void store_scales(const Encoding& job, int64_t tile, int mine, int left,
                            const uint32_t (&largest)[kQuads]) {
  const int within = int(job.blocksize) - 1;
  if (mine & within & (kRow - 1)) return;
  float* scales = job.scales + (tile >> job.shift);
  uint32_t overall = 0;
#pragma unroll
  for (int q = 0; q < kQuads; q++) {
    const int at = mine + q * kRow;
    if (!(at & within) && q * kRow < left) scales[at >> job.shift] = __uint_as_float(largest[q]);
    overall = max(overall, largest[q]);
  }
  if (overall >= kInfinityBits && job.not_finite) *job.not_finite = 1;
}

// Widens each quad's largest magnitude to that of its block.
FB_DEVICE void reduce_blocks(uint32_t (&largest)[kQuads], int size, uint32_t (&of_warp)[kWarps]) {
  if (size <= kRow) {
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2)
      if (mask * kQuad < size)
#pragma unroll
        for (int q = 0; q < kQuads; q++)
          largest[q] = max(largest[q], shuffle_xor(largest[q], mask));
    return;
  }
  static_assert(kQuads == 4);
  uint32_t low = max(largest[0], largest[1]), high = max(largest[2], largest[3]);
  if (size < kSpan) {
    low = warp_max(low), high = warp_max(high);
  } else {
    low = warp_max(max(low, high));
    if (size > kSpan) {
      const int warp = threadIdx.x / kLanes;
      if (threadIdx.x % kLanes == 0) of_warp[warp] = low;
      __syncthreads();
      for (int other = 1; other < size / kSpan; other++) low = max(low, of_warp[warp ^ other]);
    }
    high = low;
  }
  largest[0] = largest[1] = low, largest[2] = largest[3] = high;
}

template <class T>
__global__ __launch_bounds__(kThreads, kResident) void encode_tiles(const Encoding job) {
  __shared__ Lookup lookup;
  __shared__ uint32_t of_warp[2][kWarps];  // by turns, which spares a barrier
  copy_lookup(lookup, job.lookup);
  const int size = int(job.blocksize);
  const int mine = threadIdx.x / kLanes * kSpan + threadIdx.x % kLanes * kQuad;
  int turn = 0;
  for (int64_t tile = int64_t(blockIdx.x) * kTile; tile < job.count;
       tile += int64_t(gridDim.x) * kTile, turn ^= 1) {
    const int left = int(fb_min(job.count - tile, kTile)) - mine;
    const T* values = static_cast<const T*>(job.values) + tile + mine;
    const bool whole = job.count - tile >= kTile;
    float x[kQuads][kQuad];
    if (whole) {
#pragma unroll
      for (int q = 0; q < kQuads; q++) load_quad(values + q * kRow, x[q]);
    } else {
#pragma unroll
      for (int q = 0; q < kQuads; q++)
#pragma unroll
        for (int i = 0; i < kQuad; i++)
          x[q][i] = q * kRow + i < left ? to_float(values[q * kRow + i]) : 0;
    }
    uint32_t largest[kQuads] = {};
#pragma unroll
    for (int q = 0; q < kQuads; q++)
#pragma unroll
      for (int i = 0; i < kQuad; i++) largest[q] = max(largest[q], magnitude_bits(x[q][i]));
    reduce_blocks(largest, size, of_warp[turn]);
    store_scales(job, tile, mine, left, largest);
    float inverse = 0;
#pragma unroll
    for (int q = 0; q < kQuads; q++) {
      if (!(q * kRow & (size - 1))) inverse = fb_inverse_scale(__uint_as_float(largest[q]));
#pragma unroll
      for (int i = 0; i < kQuad; i++) x[q][i] = FB_MUL(x[q][i], inverse);
    }
    uint32_t packed[kQuads];
    encode_quads(lookup, x, packed);
    uint8_t* codes = job.codes + tile + mine;
    if (whole) {
#pragma unroll
      for (int q = 0; q < kQuads; q++) *reinterpret_cast<uint32_t*>(codes + q * kRow) = packed[q];
    } else {
#pragma unroll
      for (int q = 0; q < kQuads; q++) store_bytes(codes + q * kRow, packed[q], left - q * kRow);
    }
  }
}

// A warp takes up to kTile elements of one block. The scales start at zero.
__global__ __launch_bounds__(kThreads) void find_scales(const Encoding job, int64_t blocks,
                                                        int64_t pieces_per_block) {
  for (int64_t piece = int64_t(blockIdx.x) * kWarps + threadIdx.x / kLanes;
       piece < blocks * pieces_per_block; piece += int64_t(gridDim.x) * kWarps) {
    const int64_t block = piece / pieces_per_block;
    const int64_t first = block * job.blocksize + (piece - block * pieces_per_block) * kTile;
    const int64_t end = fb_min(fb_min(first + kTile, (block + 1) * job.blocksize), job.count);
    uint32_t largest = 0;
#pragma unroll 4
    for (int64_t i = first + threadIdx.x % kLanes; i < end; i += kLanes)
      largest = max(largest, magnitude_bits(load_any(job.values, job.dtype, i)));
    largest = warp_max(largest);
    if (threadIdx.x % kLanes) continue;
    atomicMax(reinterpret_cast<uint32_t*>(job.scales) + block, largest);
    if (largest >= kInfinityBits && job.not_finite) *job.not_finite = 1;
  }
}

__global__ __launch_bounds__(kThreads) void encode_elements(const Encoding job) {
  __shared__ Lookup lookup;
  copy_lookup(lookup, job.lookup);
  for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < job.count;
       i += int64_t(gridDim.x) * kThreads) {
    const float inverse = fb_inverse_scale(job.scales[i / job.blocksize]);
    job.codes[i] = fb_nearest_code(&lookup.ranking, lookup.buckets,
                                   FB_MUL(load_any(job.values, job.dtype, i), inverse));
  }
}

// Per thread. DRAM is the limit for float32, and is quicker if the blocks in flight are small.
template <class T>
constexpr int kDecodedQuads = sizeof(T) == 4 ? 1 : kQuads;

// Whole tiles, whose quads each lie in one block. `shift` is 0 unless the size is a power of two.
template <class T>
__global__ __launch_bounds__(kThreads) void decode_tiles(const fb_weight weight, int shift,
                                                         T* out) {
  __shared__ float levels[FB_TABLE_LEVELS];
  constexpr int kQuads = kDecodedQuads<T>;
  const int64_t first = (int64_t(blockIdx.x) * kQuads * kThreads + threadIdx.x) * kQuad;
  uint32_t codes[kQuads];
  float scales[kQuads];
#pragma unroll
  for (int q = 0; q < kQuads; q++)
    codes[q] =
        *reinterpret_cast<const uint32_t*>(weight.parts[FB_CODES] + first + q * kThreads * kQuad);
  const float level = reinterpret_cast<const float*>(weight.parts[FB_TABLE])[threadIdx.x];
#pragma unroll
  for (int q = 0; q < kQuads; q++) {
    const int64_t at = first + q * kThreads * kQuad;
    scales[q] = fb_block_scale(&weight, shift ? at >> shift : at / weight.blocksize);
  }
  levels[threadIdx.x] = level;
  __syncthreads();
#pragma unroll
  for (int q = 0; q < kQuads; q++) {
    float x[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; i++) x[i] = FB_MUL(levels[codes[q] >> 8 * i & 255], scales[q]);
    stream_quad(out + first + q * kThreads * kQuad, x);
  }
}

__global__ __launch_bounds__(kThreads) void decode_elements(const fb_weight weight, int64_t first,
                                                            void* out, fb_dtype dtype) {
  for (int64_t i = first + int64_t(blockIdx.x) * kThreads + threadIdx.x;
       i < fb_element_count(&weight); i += int64_t(gridDim.x) * kThreads) {
    const uint8_t code = reinterpret_cast<const uint8_t*>(weight.parts[FB_CODES])[i];
    store_any(out, dtype, i,
              FB_MUL(reinterpret_cast<const float*>(weight.parts[FB_TABLE])[code],
                     fb_block_scale(&weight, i / weight.blocksize)));
  }
}

int log2_or_zero(int64_t size) { return int(fb_max(shift_of(size), 0)); }

unsigned grid_for(const fb_context* context, int64_t pieces, int per_block) {
  constexpr int kBlocksPerSm = 8;
  return striding_grid(context, fb_ceil_div(pieces, per_block), kBlocksPerSm);
}

}  // namespace

int64_t quantize_dynamic8_scratch(const fb_weight*, const fb_quantize_options*) {
  return sizeof(Lookup);
}

fb_status quantize_dynamic8(const fb_context* context, const QuantizeJob& job) {
  fb_ranking ranking;
  fb_rank_levels(job.options->levels, &ranking);
  Lookup* lookup = static_cast<Lookup*>(job.scratch);
  FB_TRY(launch<build_lookup>(context, fb_ceil_div(FB_BUCKETS, kThreads), kThreads, 0, ranking,
                              lookup));
  const int64_t count = fb_element_count(job.weight), size = job.weight->blocksize;
  const Encoding encoding = {job.values,
                             job.dtype,
                             count,
                             size,
                             log2_or_zero(size),
                             reinterpret_cast<uint8_t*>(job.weight->parts[FB_CODES]),
                             job.scales,
                             reinterpret_cast<int32_t*>(job.options->not_finite),
                             lookup};
  if (encoding.shift && size >= kQuad && size <= kTile)
    return with_dtype(job.dtype, [&](auto element) {
      return launch<encode_tiles<decltype(element)>>(
          context, striding_grid(context, fb_ceil_div(count, kTile), kResident), kThreads, 0,
          encoding);
    });
  const int64_t blocks = fb_block_count(job.weight);
  const int64_t pieces = fb_ceil_div(fb_min(size, count), kTile);
  FB_TRY(fb_zero(reinterpret_cast<uintptr_t>(job.scales), blocks * sizeof(float), context->target,
                 context->stream));
  FB_TRY(launch<find_scales>(context, grid_for(context, blocks * pieces, kWarps), kThreads, 0,
                             encoding, blocks, pieces));
  return launch<encode_elements>(context, grid_for(context, count, kTile), kThreads, 0, encoding);
}

fb_status dequantize_dynamic8(const fb_context* context, const fb_weight* weight, void* out,
                              fb_dtype dtype) {
  const int64_t count = fb_element_count(weight);
  const int64_t tiles =
      weight->blocksize % kQuad || weight->parts[FB_CODES] % kQuad ? 0 : count / kTile;
  if (tiles)
    FB_TRY(with_dtype(dtype, [&](auto element) {
      using T = decltype(element);
      return launch<decode_tiles<T>>(context, tiles * kQuads / kDecodedQuads<T>, kThreads, 0,
                                     *weight, log2_or_zero(weight->blocksize),
                                     static_cast<T*>(out));
    }));
  if (tiles * kTile == count) return FB_OK;
  return launch<decode_elements>(context, grid_for(context, count - tiles * kTile, kThreads),
                                 kThreads, 0, *weight, tiles * kTile, out, dtype);
}

}  // namespace fb
