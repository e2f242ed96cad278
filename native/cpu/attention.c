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
  const fb_kv_cache* cache; /* or else */
  const fb_kv_pages* pages;
  int64_t splits, group;
  float* queries; /* rotated and scaled */
  float* parts;   /* for each item: its heads' sums, then their largest scores, then their totals */
} attention_job;

static int64_t most_splits(const fb_attention* a) {
  return fb_ceil_div(WANTED_ITEMS, (int64_t)a->batch * a->kv_heads);
}

fb_status fb_cpu_attend_workspace(const fb_context* context, const fb_attention* a,
                                  int64_t* bytes) {
  (void)context;
  const int64_t floats = fb_query_size(a) + most_splits(a) * (fb_output_size(a) + 2);
  *bytes = (int64_t)a->batch * a->heads * floats * (int64_t)sizeof(float);
  return FB_OK;
}

FB_SPECIALISED void prepare_as(const fb_attention* a, const fb_heads* from, int64_t sequence,
                               float* values, fb_dtype dtype) {
  const int size = a->head_size, half = from == &a->v ? 0 : a->rotary / 2;
  if (from->normalizes) {
    float squares = 0;
    for (int d = 0; d < size; d++) squares += values[d] * values[d];
    const float factor = 1 / sqrtf(squares / (float)size + from->eps);
    for (int d = 0; d < size; d++) {
      const float weight = from->weight ? fb_load((const void*)from->weight, d, dtype) : 0;
      values[d] = fb_rounded(values[d] * factor * (weight + from->weight_offset), dtype);
    }
  }
  for (int d = 0; d < half; d++) {
    const void *cosines = (const void*)a->cos, *sines = (const void*)a->sin;
    const int64_t low = sequence * a->angle_stride + d, high = low + a->upper_angles;
    const float x = values[d], y = values[d + half];
    values[d] =
        fb_rounded(x * fb_load(cosines, low, dtype) - y * fb_load(sines, low, dtype), dtype);
    values[d + half] =
        fb_rounded(y * fb_load(cosines, high, dtype) + x * fb_load(sines, high, dtype), dtype);
  }
}

/* One head of q, k or v, normalised and rotated. */
static void prepare(const attention_job* job, const fb_heads* from, int64_t sequence, int64_t head,
                    int size, float* values) {
  const fb_attention* a = job->a;
  const int64_t first = sequence * from->batch_stride + head * from->head_stride;
  fb_floats_of(job->target)
      ->widen(fb_at((const void*)from->address, first, a->dtype), values, size, a->dtype);
  FB_WITH_DTYPE(a->dtype, prepare_as, a, from, sequence, values);
}

/* The new token's position. */
static int64_t length_of(const attention_job* job, int64_t sequence) {
  if (!job->pages) return job->cache->length;
  const int32_t* starts = (const int32_t*)(uintptr_t)job->pages->starts;
  return starts[sequence + 1] - starts[sequence] - 1;
}

static int64_t page_row(const attention_job* job, int64_t sequence, int64_t position) {
  const fb_kv_pages* pages = job->pages;
  if (position == length_of(job, sequence))
    return ((const int64_t*)(uintptr_t)pages->new_rows)[sequence];
  const int64_t start = ((const int32_t*)(uintptr_t)pages->starts)[sequence];
  return ((const int64_t*)(uintptr_t)pages->rows)[start + position];
}

/* How many positions from `first` on can be read together: 0 if that one is hidden. */
static int64_t run_from(const attention_job* job, int64_t sequence, int64_t first, int64_t most) {
  int64_t count = 0;
  if (job->pages) {
    const int64_t row = page_row(job, sequence, first);
    while (count < most && page_row(job, sequence, first + count) == row + count) count++;
    return count;
  }
  const fb_kv_cache* cache = job->cache;
  if (!cache->mask) return most;
  const uint8_t* mask = (const uint8_t*)(uintptr_t)(cache->mask + sequence * cache->mask_stride);
  while (count < most && (first + count == cache->length || mask[first + count])) count++;
  return count;
}

/* A run of `count` keys or values. A line is one KV head of one sequence. */
static fb_rows cached(const attention_job* job, bool is_keys, int64_t line, int64_t position,
                      int64_t count) {
  const int size = is_keys ? job->a->head_size : job->a->value_size;
  if (job->pages) {
    const void* array = (void*)(uintptr_t)(is_keys ? job->pages->keys : job->pages->values);
    const int64_t heads = job->a->kv_heads, row = page_row(job, line / heads, position);
    const int64_t first = (row * heads + line % heads) * size;
    return (fb_rows){fb_at(array, first, job->a->dtype), count, size, heads * size};
  }
  const void* array = (void*)(uintptr_t)(is_keys ? job->cache->keys : job->cache->values);
  const int64_t first = (line * job->cache->capacity + position) * size;
  return (fb_rows){fb_at(array, first, job->a->dtype), count, size, size};
}

/* What a line's queries have for the keys, and after that, in latent attention, for the values. */
static float* queries_of(const attention_job* job, int64_t line) {
  return job->queries + line * job->group * fb_query_size(job->a);
}

static void append_lines(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = a->head_size, rest = fb_query_size(a) - size;
  for (int64_t line = begin; line < end; line++) {
    const int64_t sequence = line / a->kv_heads, kv_head = line % a->kv_heads;
    float head[2 * FB_MOST_HEAD_SIZE], *queries = queries_of(job, line);
    for (int is_keys = 0; is_keys < 2; is_keys++) {
      const fb_rows row = cached(job, is_keys, line, length_of(job, sequence), 1);
      prepare(job, is_keys ? &a->k : &a->v, sequence, kv_head, (int)row.size, head);
      fb_floats_of(job->target)->narrow(head, NULL, (void*)row.first, row.size, a->dtype);
    }
    for (int64_t h = 0; h < job->group; h++) {
      prepare(job, &a->q, sequence, kv_head * job->group + h, size + rest, head);
      for (int d = 0; d < size; d++) queries[h * size + d] = head[d] * a->scale;
      for (int d = 0; d < rest; d++)
        queries[job->group * size + h * rest + d] = head[size + d] * a->scale;
    }
  }
}

static float* part_of(const attention_job* job, int64_t item) {
  return job->parts + item * job->group * (fb_output_size(job->a) + 2);
}

/* Adds `count` positions, none of them hidden, to an online softmax. */
static void add_positions(const attention_job* job, int64_t line, int64_t first, int64_t count,
                          float* part, float* scores) {
  const fb_attention* a = job->a;
  const fb_layer_vectors* vectors = fb_layers_of(job->target);
  const int size = fb_output_size(a);
  float *largest = part + job->group * size, *total = largest + job->group;
  const fb_rows keys = cached(job, true, line, first, count);
  const fb_rows values = cached(job, false, line, first, count);
  for (int64_t j = 0, bytes = fb_dtype_bytes(a->dtype); j < count; j++)
    for (int64_t at = 0; at < values.size * bytes; at += FB_CACHE_LINE)
      fb_prefetch_far(values.first, j * values.stride * bytes + at);
  const float* queries = queries_of(job, line);
  vectors->dots(&keys, queries, job->group, scores, a->dtype);
  if (a->latent) {
    float* more = scores + job->group * STEP;
    vectors->dots(&values, queries + job->group * keys.size, job->group, more, a->dtype);
    for (int64_t at = 0; at < job->group * count; at++) scores[at] += more[at];
  }
  for (int64_t at = 0; a->softcap && at < job->group * count; at++)
    scores[at] = a->softcap * tanhf(scores[at] / a->softcap);
  for (int64_t h = 0; h < job->group; h++) {
    float top = largest[h], *mine = scores + h * count;
    for (int64_t j = 0, head = line * job->group + h; a->bias.address && j < count; j++) {
      const int64_t at = fb_offset_of(&a->bias, 0, head / a->heads, head % a->heads, first + j);
      mine[j] += fb_load((const void*)a->bias.address, at, (fb_dtype)a->bias.element);
    }
    for (int64_t j = 0; j < count; j++) top = mine[j] > top ? mine[j] : top;
    const float kept = total[h] ? expf(largest[h] - top) : 0;
    for (int d = 0; d < size; d++) part[h * size + d] *= kept;
    largest[h] = top;
    total[h] = total[h] * kept + vectors->exponentials(mine, count, top);
  }
  vectors->weigh(a->latent ? &keys : &values, scores, job->group, part, a->dtype);
}

static void attend_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  const attention_job* job = argument;
  for (int64_t item = begin; item < end; item++) {
    const int64_t line = item / job->splits, split = item % job->splits;
    const int64_t sequence = line / job->a->kv_heads, length = length_of(job, sequence);
    const int64_t first = fb_window_start(job->a, length), seen = length + 1 - first;
    const int64_t last = first + seen * (split + 1) / job->splits;
    float* part = part_of(job, item);
    memset(part, 0, (size_t)(part_of(job, item + 1) - part) * sizeof(float));
    for (int64_t h = 0; h < job->group; h++) part[job->group * fb_output_size(job->a) + h] = LOWEST;
    for (int64_t at = first + seen * split / job->splits; at < last;) {
      const int64_t count = run_from(job, sequence, at, fb_min(STEP, last - at));
      if (count) add_positions(job, line, at, count, part, scratch);
      at += fb_max(count, 1);
    }
  }
}

static void merge_heads(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = fb_output_size(a);
  for (int64_t head = begin; head < end; head++) {
    const int64_t h = head % job->group, first = head / job->group * job->splits;
    const int64_t largest = job->group * size + h;
    float top = LOWEST, sums[FB_MOST_HEAD_SIZE] = {0};
    for (int64_t s = 0; s < job->splits; s++) top = fmaxf(top, part_of(job, first + s)[largest]);
    float total =
        a->sinks ? expf(fb_load((const void*)a->sinks, head % a->heads, a->sink_dtype) - top) : 0;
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
  const int64_t lines = (int64_t)a->batch * a->kv_heads, heads = (int64_t)a->batch * a->heads;
  attention_job job = {.target = context->target,
                       .a = a,
                       .cache = a->paged ? NULL : (const fb_kv_cache*)a->cache,
                       .pages = a->paged ? (const fb_kv_pages*)a->cache : NULL,
                       .group = a->heads / a->kv_heads,
                       .queries = (float*)a->workspace};
  job.parts = job.queries + heads * fb_query_size(a);
  int64_t most_seen = 0;
  for (int64_t sequence = 0; sequence < a->batch; sequence++) {
    const int64_t length = length_of(&job, sequence);
    FB_REQUIRE(length >= 0 && (a->paged || length < job.cache->capacity),
               "attend: the cache is full, or has no place for the new token");
    most_seen = fb_max(most_seen, length + 1 - fb_window_start(a, length));
  }
  job.splits = fb_max(1, fb_min(most_splits(a), most_seen / LEAST_SPLIT));
  const double size = a->head_size, group = (double)job.group;
  FB_TRY(fb_parallel(lines, (group + 2) * size, 0, append_lines, &job));
  FB_TRY(fb_parallel(lines * job.splits,
                     (double)(most_seen / job.splits) * size * (0.3 + 0.1 * group),
                     2 * (size_t)job.group * STEP * sizeof(float), attend_items, &job));
  return fb_parallel(heads, 0.3 * size * (double)job.splits, 0, merge_heads, &job);
}
