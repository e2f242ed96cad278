// Cuts calls of thin products into launches of thin_kernels.cuh, and lays out their workspace.
#include <utility>

#include "gpu/nvidia/thin_kernels.cuh"

namespace fb::layers {
namespace {

int padded_rank(int rank) { return int(fb_round_up(rank, kChunk)); }
unsigned blocks(int64_t count, int each) { return unsigned(fb_ceil_div(count, each)); }

template <class T>
fb_status start_packing(const fb_context* context, const Packings& jobs, int groups) {
  int most = 0;
  for (int i = 0; i < jobs.count; i++) most = int(fb_max(most, jobs.each[i].padded));
  const dim3 grid(blocks(jobs.most_cols, kPackThreads), jobs.count * most / kVector, groups);
  return start_early<pack<T>>(context, grid, kPackThreads, 0, jobs);
}

// The launches of a call, and its workspace cut into their matrices.
struct Work {
  Packings packings;
  Jobs<Narrowing> narrowings;
  Jobs<Widening> widenings;
  Jobs<Correlation> correlations;
  Rows rows;
  uintptr_t end;
  int chunks = 0;

  explicit Work(const fb_thin_products& all)
      : rows{reinterpret_cast<const int32_t*>(all.offsets), all.m, all.groups}, end(all.workspace) {
    for (int i = 0; i < all.count; i++) add(all.kind, all.products[i]);
  }

  explicit Work(const fb_merger& m) : rows{nullptr, int(m.weight->rows), 0}, end(m.workspace) {
    const int cols = int(m.weight->cols), padded = padded_rank(m.rank);
    const Thin thin = {pack(m.of_rows, m.rank, rows.m, m.scale, true), padded, padded};
    widenings.add({{m.out, 0, cols}, thin, pack(m.of_cols, m.rank, cols, 1, true), padded, true});
  }

  int groups() const { return int(fb_max(rows.groups, 1)); }

  uintptr_t pack(const fb_strided& factor, int rank, int cols, float scale, bool is_rank_last) {
    packings.add({{0, 0, cols}, factor, end, rank, padded_rank(rank), scale, is_rank_last});
    return std::exchange(end, end + 2 * int64_t(cols) * padded_rank(rank) * groups());
  }

  // Siblings that see the same x share one pass over it.
  void add_narrowing(const fb_thin_product& p, const Wide& wide) {
    Narrowing* job = narrowings.each;
    while (job < narrowings.each + narrowings.count &&
           (job->wide.values != p.wide || job->wide.mask != p.mask || job->wide.cols != p.cols ||
            job->chunks * kChunk + p.rank > FB_MOST_RANK))
      job++;
    if (job == narrowings.each + narrowings.count) narrowings.add({wide, 0, {}, {}, {}});
    const uintptr_t packed = pack(p.factor, p.rank, p.cols, p.scale, false);
    for (int j = 0; j < p.rank; j += kChunk, job->chunks++) {
      job->packed[job->chunks] = packed + 2 * int64_t(j) * p.cols;
      job->padded[job->chunks] = padded_rank(p.rank);
      job->out[job->chunks] = {p.thin + 2 * j, p.rank - j, p.rank};
    }
  }

  void add(fb_thin_kind kind, const fb_thin_product& p) {
    const Wide wide = {p.wide, p.mask, p.cols};
    const Thin thin = {p.thin, p.rank, p.rank};
    chunks = int(fb_max(chunks, blocks(p.rank, kChunk)));
    if (kind == FB_NARROW) return add_narrowing(p, wide);
    if (kind == FB_CORRELATE) return correlations.add({wide, thin, p.scale, p.factor});
    const uintptr_t packed = pack(p.factor, p.rank, p.cols, p.scale, true);
    widenings.add({wide, thin, packed, padded_rank(p.rank), p.adds != 0});
  }

  template <class T>
  fb_status start(const fb_context* context, bool is_packed) const {
    if (correlations.count) {
      const dim3 grid(blocks(correlations.most_cols, kTileCols) * chunks * correlations.count,
                      groups());
      return start_early<correlate<T>>(context, grid, kCorrelateWarps * kLanes, 0, correlations,
                                       rows, chunks);
    }
    if (!is_packed) FB_TRY(start_packing<T>(context, packings, groups()));
    if (const int jobs = narrowings.count) {
      const int shift = int(rows.slots(kTileRows)) * jobs > device_of(context->target).processors;
      return start_early<narrow<T>>(context, rows.slots(kTileRows << shift) * jobs,
                                    kNarrowWarps * kLanes, 0, narrowings, rows, shift);
    }
    const int across = blocks(widenings.most_cols, kWidenWarps * kTileCols);
    return start_early<widen<T>>(context, dim3(rows.slots(kWidenRows) * across, widenings.count),
                                 kWidenWarps * kLanes, 0, widenings, rows, across);
  }
};

fb_status require_tensor_cores(const fb_context* context, fb_dtype dtype) {
  if (dtype != FB_FLOAT32 && device_of(context->target).code >= 80) return FB_OK;
  return fb_fail(FB_UNSUPPORTED, "thin products need sm_80 and a 16-bit dtype");
}

}  // namespace

fb_status multiply_thin(const fb_context* context, const fb_thin_products* all, int64_t* bytes) {
  FB_TRY(require_tensor_cores(context, all->dtype));
  const Work work(*all);
  if (bytes) *bytes = int64_t(work.end - all->workspace);
  for (const fb_thin_product* p = all->products; p < all->products + all->count; p++)
    FB_TRY(require_vectors("multiply_thin", p->cols | 2 * p->rank,
                           bytes ? 0 : p->wide | p->mask | p->thin));
  if (bytes) return FB_OK;
  return with_16bit_dtype(all->dtype, [&](auto element) {
    return work.start<decltype(element)>(context, all->is_packed);
  });
}

fb_status merge(const fb_context* context, const fb_merger* m, int64_t* bytes) {
  const fb_weight& w = *m->weight;
  FB_TRY(require_tensor_cores(context, m->dtype));
  if (!fb_is_flat_4bit(&w)) return fb_fail(FB_UNSUPPORTED, "merge: it takes only NF4 and FP4");
  FB_TRY(require_vectors("merge", w.cols | w.blocksize, bytes ? 0 : w.parts[FB_CODES] | m->out));
  const Work work(*m);
  if (bytes) return *bytes = int64_t(work.end - m->workspace), FB_OK;
  const int across = blocks(w.cols, kWidenWarps * kTileCols);
  return with_16bit_dtype(m->dtype, [&](auto element) {
    using T = decltype(element);
    if (!m->is_packed) FB_TRY(start_packing<T>(context, work.packings, 1));
    return start_early<decode_widened<T>>(context, work.rows.slots(kWidenRows) * across,
                                          kWidenWarps * kLanes, 0, work.widenings.each[0],
                                          work.rows, across,
                                          reinterpret_cast<const uint32_t*>(w.parts[FB_CODES]),
                                          Scales(w), Levels(w), shift_of(w.blocksize));
  });
}

fb_status pack_factors(const fb_context* context, const fb_packing* p) {
  Packings jobs;
  fb_dtype dtype = FB_BFLOAT16;
  auto flush = [&] {
    if (!jobs.count) return FB_OK;
    return with_16bit_dtype(dtype, [&](auto element) {
      return start_packing<decltype(element)>(context, std::exchange(jobs, {}), 1);
    });
  };
  auto add = [&](const auto& request) {
    const Work work(request);
    if (request.dtype != dtype || jobs.count + work.packings.count > 4 * FB_MOST_THIN)
      FB_TRY(flush());
    dtype = request.dtype;
    for (int i = 0; i < work.packings.count; i++) jobs.add(work.packings.each[i]);
    return FB_OK;
  };
  for (int i = 0; i < p->product_count; i++) FB_TRY(add(*p->products[i]));
  for (int i = 0; i < p->merger_count; i++) FB_TRY(add(*p->mergers[i]));
  return flush();
}

}  // namespace fb::layers
