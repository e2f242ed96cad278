/* Attention for one new token in each sequence. An item is a run of one KV head's positions, which
 * is read once for all the query heads of its group. The runs depend only on the length, so the
 * result does not depend on the threads. */
#include "cpu/floats.h"
#include "cpu/layers.h"
#include "cpu/pool.h"

enum {
  STEP = 128, /* positions whose scores are held at a time */
  LEAST_SPLIT = 48,
  WANTED_ITEMS = 64
};
#define LOWEST -1e30f /* finite, so that the difference of two is not NaN */

typedef struct attention_job {
  int32_t target;
  const fb_attention* a;
  const fb_kv_cache* cache;
  int64_t first, count, splits, group;
  float* queries; /* (batch, heads, head_size), rotated and scaled */
  float* parts;   /* for each item: its heads' sums, then their largest scores, then their totals */
} attention_job;

static int64_t most_splits(const fb_attention* a) {
  return fb_ceil_div(WANTED_ITEMS, (int64_t)a->batch * a->kv_heads);
}

fb_status fb_cpu_attend_workspace(const fb_context* context, const fb_attention* a,
                                  int64_t* bytes) {
  (void)context;
  const int64_t floats = a->head_size + most_splits(a) * (a->head_size + 2);
  *bytes = (int64_t)a->batch * a->heads * floats * (int64_t)sizeof(float);
  return FB_OK;
}

FB_SPECIALISED void prepare_as(const attention_job* job, int64_t sequence, const void* weight,
                               float* values, fb_dtype dtype) {
  const fb_attention* a = job->a;
  const int size = a->head_size, half = size / 2;
  if (weight) {
    float squares = 0;
    for (int d = 0; d < size; d++) squares += values[d] * values[d];
    const float factor = 1 / sqrtf(squares / (float)size + a->eps);
    for (int d = 0; d < size; d++)
      values[d] =
          fb_rounded(fb_rounded(values[d] * factor, dtype) * fb_load(weight, d, dtype), dtype);
  }
  if (!a->cos) return;
  const void* cosines = fb_at((const void*)a->cos, sequence * size, dtype);
  const void* sines = fb_at((const void*)a->sin, sequence * size, dtype);
  float turned[FB_MOST_HEAD_SIZE];
  for (int d = 0; d < half; d++) turned[d] = -values[d + half], turned[d + half] = values[d];
  for (int d = 0; d < size; d++)
    values[d] = fb_rounded(fb_rounded(values[d] * fb_load(cosines, d, dtype), dtype) +
                               fb_rounded(turned[d] * fb_load(sines, d, dtype), dtype),
                           dtype);
}

/* One head of q or k, normalised and rotated. */
static void prepare(const attention_job* job, int64_t sequence, uintptr_t array, int64_t head,
                    uintptr_t weight, float* values) {
  const fb_attention* a = job->a;
  fb_floats_of(job->target)
      ->widen(fb_at((const void*)array, head * a->head_size, a->dtype), values, a->head_size,
              a->dtype);
  FB_WITH_DTYPE(a->dtype, prepare_as, job, sequence, (const void*)weight, values);
}

/* A line is one KV head of one sequence. */
static void* cached(const attention_job* job, int64_t array, int64_t line, int64_t position) {
  return fb_at((void*)(uintptr_t)array,
               (line * job->cache->capacity + position) * job->a->head_size, job->a->dtype);
}

static void append_lines(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = a->head_size;
  for (int64_t line = begin; line < end; line++) {
    float key[FB_MOST_HEAD_SIZE];
    prepare(job, line / a->kv_heads, a->k, line, a->k_norm, key);
    fb_floats_of(job->target)
        ->narrow(key, NULL, cached(job, job->cache->keys, line, job->cache->length), size,
                 a->dtype);
    memcpy(cached(job, job->cache->values, line, job->cache->length),
           fb_at((const void*)a->v, line * size, a->dtype),
           (size_t)size * fb_dtype_bytes(a->dtype));
    for (int64_t head = line * job->group; head < (line + 1) * job->group; head++) {
      float* query = job->queries + head * size;
      prepare(job, line / a->kv_heads, a->q, head, a->q_norm, query);
      for (int d = 0; d < size; d++) query[d] *= a->scale;
    }
  }
}

static float* part_of(const attention_job* job, int64_t item) {
  return job->parts + item * job->group * (job->a->head_size + 2);
}

/* Adds `count` positions, none of them hidden, to an online softmax. */
static void add_positions(const attention_job* job, int64_t line, int64_t first, int64_t count,
                          float* part, float* scores) {
  const fb_attention* a = job->a;
  const fb_layer_vectors* vectors = fb_layers_of(job->target);
  const int size = a->head_size;
  float *largest = part + job->group * size, *total = largest + job->group;
  fb_rows rows = {cached(job, job->cache->keys, line, first), count, size, size};
  const char* values = cached(job, job->cache->values, line, first);
  for (int64_t at = 0; at < count * size * fb_dtype_bytes(a->dtype); at += FB_CACHE_LINE)
    fb_prefetch_far(values, at);
  vectors->dots(&rows, job->queries + line * job->group * size, job->group, scores, a->dtype);
  for (int64_t at = 0; a->softcap && at < job->group * count; at++)
    scores[at] = a->softcap * tanhf(scores[at] / a->softcap);
  for (int64_t h = 0; h < job->group; h++) {
    float top = largest[h], *mine = scores + h * count;
    for (int64_t j = 0; j < count; j++) top = mine[j] > top ? mine[j] : top;
    const float kept = total[h] ? expf(largest[h] - top) : 0;
    for (int d = 0; d < size; d++) part[h * size + d] *= kept;
    largest[h] = top;
    total[h] = total[h] * kept + vectors->exponentials(mine, count, top);
  }
  rows.first = values;
  vectors->weigh(&rows, scores, job->group, part, a->dtype);
}

static void attend_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  const attention_job* job = argument;
  const fb_kv_cache* cache = job->cache;
  for (int64_t item = begin; item < end; item++) {
    const int64_t line = item / job->splits, split = item % job->splits;
    const int64_t last = job->first + job->count * (split + 1) / job->splits;
    const uint8_t* mask =
        (const uint8_t*)(uintptr_t)(cache->mask + line / job->a->kv_heads * cache->mask_stride);
    float* part = part_of(job, item);
    memset(part, 0, (size_t)(part_of(job, item + 1) - part) * sizeof(float));
    for (int64_t h = 0; h < job->group; h++) part[job->group * job->a->head_size + h] = LOWEST;
    for (int64_t at = job->first + job->count * split / job->splits; at < last;) {
      int64_t count = 0;
      while (count < fb_min(STEP, last - at) &&
             (!cache->mask || at + count == cache->length || mask[at + count]))
        count++;
      if (count) add_positions(job, line, at, count, part, scratch);
      at += fb_max(count, 1);
    }
  }
}

static void merge_heads(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = a->head_size;
  for (int64_t head = begin; head < end; head++) {
    const int64_t h = head % job->group, first = head / job->group * job->splits;
    const int64_t largest = job->group * size + h;
    float top = LOWEST, sums[FB_MOST_HEAD_SIZE] = {0};
    for (int64_t s = 0; s < job->splits; s++) top = fmaxf(top, part_of(job, first + s)[largest]);
    float total = a->sinks ? expf(((const float*)a->sinks)[head % a->heads] - top) : 0;
    for (int64_t s = 0; s < job->splits; s++) {
      const float *part = part_of(job, first + s), weight = expf(part[largest] - top);
      total += weight * part[largest + job->group];
      for (int d = 0; d < size; d++) sums[d] += weight * part[h * size + d];
    }
    for (int d = 0; d < size; d++) sums[d] /= total;
    fb_floats_of(job->target)
        ->narrow(sums, NULL, fb_at((void*)a->out, head * size, a->dtype), size, a->dtype);
  }
}

fb_status fb_cpu_attend(const fb_context* context, const fb_attention* a) {
  const fb_kv_cache* cache = (const fb_kv_cache*)a->cache;
  FB_REQUIRE(cache->length >= 0 && cache->length < cache->capacity, "attend: the cache is full");
  const int64_t lines = (int64_t)a->batch * a->kv_heads, heads = (int64_t)a->batch * a->heads;
  attention_job job = {.target = context->target,
                       .a = a,
                       .cache = cache,
                       .first = fb_window_start(a, cache->length),
                       .group = a->heads / a->kv_heads,
                       .queries = (float*)a->workspace};
  job.parts = job.queries + heads * a->head_size;
  job.count = cache->length + 1 - job.first;
  job.splits = fb_max(1, fb_min(most_splits(a), job.count / LEAST_SPLIT));
  const double size = a->head_size, group = (double)job.group;
  FB_TRY(fb_parallel(lines, (group + 2) * size, 0, append_lines, &job));
  FB_TRY(fb_parallel(lines * job.splits,
                     (double)(job.count / job.splits) * size * (0.3 + 0.1 * group),
                     (size_t)job.group * STEP * sizeof(float), attend_items, &job));
  return fb_parallel(heads, 0.3 * size * (double)job.splits, 0, merge_heads, &job);
}
