// Gathers a stack's active experts from pinned host memory and from a cache on the GPU.
//
// One block lists the copies and decides which experts the cache takes in. Then every SM copies
// chunks of 16 kB, all of whose loads are in flight at once, which is what fills the bus. An expert
// that enters the cache is stored twice from the same registers, so it crosses the bus once.
// A lent copy is read as under a seqlock: if it was taken back meanwhile, the host's is read after
// all. Nothing returns to the host, so both kernels can be part of a CUDA graph.
#include "fewbits_fetch.h"
#include "gpu/overlap.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;
constexpr int kChunk = kThreads * kLoads * sizeof(uint4);
constexpr int kBackgroundBlocks = 16;  // the fewest that fill PCIe 5.0
constexpr float kDecay = 63.f / 64;

struct Copy {
  int32_t expert;
  int32_t from;  // a slot, or -1 for the stack
  int32_t to;    // a slot that gets it too, or -1
};

// The workspace. The copies follow.
struct List {
  int32_t count;
  int32_t has_cache;
  uint32_t finished;  // blocks of the second kernel
  int32_t unused;
  uint64_t loan;  // as the first kernel found it
};

enum Kind { kAbsent, kIdle, kMiss, kHit };  // from kMiss on, it is active

struct alignas(8) Entry {
  int32_t kind;
  float key;  // the lowest is the first of its kind to be paired
};

FB_DEVICE uint64_t loan_of(const fb_fetching& f) {
  return f.loan && f.offsets ? *reinterpret_cast<const volatile uint64_t*>(f.loan) : 0;
}

__global__ __launch_bounds__(FB_MOST_FETCHED) void list_copies(const FB_IN_PLACE fb_fetching f) {
  __shared__ Entry entries[FB_MOST_FETCHED];
  __shared__ int32_t victims[FB_MOST_FETCHED];
  __shared__ bool has_cache;
  uint64_t loan = 0;
  int32_t* lock = reinterpret_cast<int32_t*>(f.state);
  int32_t* slots = lock + 1;
  float* scores = reinterpret_cast<float*>(slots + f.experts);
  const int32_t* offsets = reinterpret_cast<const int32_t*>(f.offsets);
  int32_t* out_offsets = reinterpret_cast<int32_t*>(f.out_offsets);
  List* list = reinterpret_cast<List*>(f.workspace);
  const int own = threadIdx.x;
  const bool exists = own < f.experts;

  let_next_kernel_start();
  await_inputs();
  if (own == 0) {
    has_cache = f.slots && atomicCAS(lock, 0, 1) == 0;
    loan = loan_of(f);
    __threadfence();
  }
  int32_t first = 0, end = 0;
  float rows = 0, all_rows = 0;
  if (offsets && exists) {
    first = offsets[own], end = offsets[f.experts];
    rows = fb_max(int64_t(offsets[own + 1]) - first, 0), all_rows = int64_t(end) - offsets[0];
  }
  __syncthreads();

  const bool is_active = exists && (!offsets || rows > 0), learns = has_cache && offsets && exists;
  const int32_t slot = has_cache && exists ? slots[own] : -1;
  float score = 0;
  if (learns)
    scores[own] = score = scores[own] * kDecay + rows * (f.experts / fmaxf(all_rows, f.experts));
  const int kind = (is_active ? kMiss : kAbsent) + (slot >= 0);
  const float key = kind == kMiss ? -score : score;
  entries[own] = {kind, key}, victims[own] = -1;
  __syncthreads();

  int place = 0, count = 0, rank = 0;
#pragma unroll 8
  for (int other = 0; other < int(blockDim.x); other++) {
    const Entry entry = entries[other];
    count += entry.kind >= kMiss;
    place += entry.kind >= kMiss && other < own;
    rank += entry.kind == kind && (entry.key < key || (entry.key == key && other < own));
  }
  if (kind == kIdle) victims[rank] = own;
  __syncthreads();

  count = min(count, f.room);
  if (is_active && place < count) {
    const int victim = kind == kMiss ? victims[rank] : -1;
    int32_t to = -1;
    if (victim >= 0 && score > entries[victim].key) {
      slots[own] = to = slots[victim];
      slots[victim] = -1;
    }
    reinterpret_cast<Copy*>(list + 1)[place] = {own, slot, to};
    if (offsets) out_offsets[place] = first;
  }
  if (offsets && exists)
    for (int i = count + own; i <= f.room; i += f.experts) out_offsets[i] = end;
  if (own == 0) *list = {count, has_cache, 0, 0, loan};
}

template <class Word>
FB_DEVICE void copy_words(uintptr_t from, uintptr_t to, uintptr_t also, int count) {
  for (int first = threadIdx.x; first < count; first += kThreads * kLoads) {
    Word words[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; i++)
      if (const int at = first + i * kThreads; at < count)
        words[i] = reinterpret_cast<const Word*>(from)[at];
#pragma unroll
    for (int i = 0; i < kLoads; i++) {
      const int at = first + i * kThreads;
      if (at < count) reinterpret_cast<Word*>(to)[at] = words[i];
      if (at < count && also) reinterpret_cast<Word*>(also)[at] = words[i];
    }
  }
}

__host__ __device__ inline uint32_t chunks_of(const fb_fetched_part& part) {
  return uint32_t((part.bytes + kChunk - 1) / kChunk);
}

FB_DEVICE void copy_chunks(const fb_fetching& f, const List* list, uint32_t chunks, uint64_t loan) {
  const uint32_t total = list->count * chunks;
  for (uint32_t index = blockIdx.x; index < total; index += gridDim.x) {
    const uint32_t place = index / chunks;
    uint32_t chunk = index - place * chunks;
    const fb_fetched_part* part = f.parts;
    uintptr_t lent = loan - loan % FB_LOAN_TAGS;
    for (; chunk >= chunks_of(*part); chunk -= chunks_of(*part++))
      lent += fb_ceil_div(f.experts * part->bytes, FB_LOAN_TAGS) * FB_LOAN_TAGS;
    const uintptr_t stack = loan ? lent : part->stack;
    const Copy copy = reinterpret_cast<const Copy*>(list + 1)[place];
    const int64_t bytes = part->bytes, start = int64_t(chunk) * kChunk;
    const uintptr_t from =
        start + (copy.from < 0 ? stack + copy.expert * bytes : part->cache + copy.from * bytes);
    const uintptr_t to = start + part->out + place * bytes;
    const uintptr_t also = copy.to < 0 ? 0 : start + part->cache + copy.to * bytes;
    const int size = int(fb_min(bytes - start, kChunk));
    if (bytes % sizeof(uint4) == 0)
      copy_words<uint4>(from, to, also, size / sizeof(uint4));
    else
      copy_words<uint8_t>(from, to, also, size);
  }
}

// It never lets the next kernel start early, as a product may read its weight before it waits.
__global__ __launch_bounds__(kThreads) void copy_experts(const FB_IN_PLACE fb_fetching f,
                                                         uint32_t chunks) {
  List* list = reinterpret_cast<List*>(f.workspace);
  await_inputs();
  for (uint64_t loan = list->loan;; loan = 0) {
    copy_chunks(f, list, chunks, loan);
    if (!loan) break;
    __threadfence();
    if (loan_of(f) == loan) break;
  }
  if (!list->has_cache) return;
  __syncthreads();
  if (threadIdx.x) return;
  __threadfence();
  if (atomicAdd(&list->finished, 1u) == gridDim.x - 1)
    atomicExch(reinterpret_cast<int32_t*>(f.state), 0);
}

fb_status fetch(const fb_context* context, const fb_fetching& f, uint32_t chunks) {
  if (!f.offsets && !f.slots) {  // the copy engine is faster, and takes no SM
    for (const fb_fetched_part* part = f.parts; part < f.parts + f.part_count; part++)
      FB_TRY(
          fb_copy(part->out, part->stack, f.room * part->bytes, context->target, context->stream));
    return FB_OK;
  }
  const unsigned threads = unsigned(fb_ceil_div(f.experts, kLanes)) * kLanes;
  FB_TRY(start_early<list_copies>(context, 1, threads, 0, f));
  const unsigned grid =
      f.offsets ? striding_grid(context, int64_t(f.room) * chunks, 4) : kBackgroundBlocks;
  return start_early<copy_experts>(context, grid, kThreads, 0, f, chunks);
}

}  // namespace
}  // namespace fb

fb_status fb_fetch(const fb_fetching* f, int32_t target, uintptr_t stream) {
  FB_REQUIRE(f && f->experts > 0 && f->experts <= FB_MOST_FETCHED && f->slots >= 0 &&
                 f->slots <= f->experts && f->room > 0 && f->room <= f->experts &&
                 f->part_count > 0 && f->part_count <= FB_PARTS,
             "fetch: a count is out of range");
  FB_REQUIRE(f->workspace && (f->state || !f->slots) && (f->out_offsets || !f->offsets),
             "fetch: a null address");
  int64_t chunks = 0;
  for (const fb_fetched_part* part = f->parts; part < f->parts + f->part_count; part++) {
    FB_REQUIRE(part->stack && part->out && (part->cache || !f->slots) &&
                   (part->stack | part->cache | part->out) % 16 == 0,
               "fetch: a part is null, or not aligned to 16 bytes");
    FB_REQUIRE(part->bytes > 0 && part->bytes < (int64_t(1) << 40) / f->room,
               "fetch: a part is empty, or too large");
    chunks += fb::chunks_of(*part);
  }
  FB_RETURN_ON_TARGET(target, stream, fb::fetch(context, *f, uint32_t(chunks)));
}
