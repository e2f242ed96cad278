/* Attention for new tokens: one in each sequence, or several in one. An item is a run of one KV
 * head's positions, which is read once for all its queries: those of each new token, for each head
 * of the group. The runs depend only on the length, so the result does not depend on the threads.
 */
#include "cpu/floats.h"
#include "cpu/kv_cache.h"
#include "cpu/pool.h"

enum {
  STEP = 64, /* positions whose scores are held at a time: whole tiles of `weigh` */
  LEAST_SPLIT = 2 * STEP,
  WANTED_ITEMS = 64,
  /* From this many queries on, transposing the keys costs less than a horizontal sum for each. */
  MANY_QUERIES = 4
};
#define LOWEST -1e30f /* finite, so that the difference of two is not NaN */

typedef struct attention_job {
  int32_t target;
  const fb_attention* a;
  int64_t splits, tokens, group;
  int64_t width;     /* queries to a line: tokens x group */
  float* queries[2]; /* rotated and scaled: what meets the keys, and a latent cache's values */
  float* parts;      /* for each item: its queries' sums, their largest scores, and their totals */
} attention_job;

static int64_t lines_of(const fb_attention* a) {
  return (int64_t)(a->consecutive ? 1 : a->batch) * a->kv_heads;
}

static int64_t most_splits(const fb_attention* a) { return fb_ceil_div(WANTED_ITEMS, lines_of(a)); }

fb_status fb_cpu_attend_workspace(const fb_context* context, const fb_attention* a,
                                  int64_t* bytes) {
  (void)context;
  const int64_t floats = fb_query_size(a) + most_splits(a) * (fb_output_size(a) + 2);
  *bytes = (int64_t)a->batch * a->heads * floats * (int64_t)sizeof(float);
  return FB_OK;
}

FB_SPECIALISED void prepare_as(const fb_attention* a, const fb_heads* from, int64_t row,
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
    const int64_t low = row * a->angle_stride + d, high = low + a->upper_angles;
    const float x = values[d], y = values[d + half];
    values[d] =
        fb_rounded(x * fb_load(cosines, low, dtype) - y * fb_load(sines, low, dtype), dtype);
    values[d + half] =
        fb_rounded(y * fb_load(cosines, high, dtype) + x * fb_load(sines, high, dtype), dtype);
  }
}

/* One head of q, k or v, normalised and rotated. */
static void prepare(const attention_job* job, const fb_heads* from, int64_t row, int64_t head,
                    int size, float* values) {
  const fb_attention* a = job->a;
  const int64_t first = row * from->batch_stride + head * from->head_stride;
  fb_floats_of(job->target)
      ->widen(fb_at((const void*)from->address, first, a->dtype), values, size, a->dtype);
  FB_WITH_DTYPE(a->dtype, prepare_as, a, from, row, values);
}

/* An item is a line and one of its tokens. */
static void append(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = a->head_size, rest = fb_query_size(a) - size;
  for (int64_t item = begin; item < end; item++) {
    const int64_t line = item / job->tokens, token = item % job->tokens;
    const int64_t sequence = line / a->kv_heads, kv_head = line % a->kv_heads;
    const int64_t row = sequence + token, position = fb_kv_length(a, sequence) + token;
    float head[2 * FB_MOST_HEAD_SIZE];
    for (int is_keys = 0; is_keys < 2; is_keys++) {
      prepare(job, is_keys ? &a->k : &a->v, row, kv_head, is_keys ? size : a->value_size, head);
      fb_kv_write(a, job->target, is_keys, line, position, head);
    }
    for (int64_t h = 0, query = item * job->group; h < job->group; h++, query++) {
      prepare(job, &a->q, row, kv_head * job->group + h, size + rest, head);
      for (int d = 0; d < size; d++) job->queries[0][query * size + d] = head[d] * a->scale;
      for (int d = 0; d < rest; d++) job->queries[1][query * rest + d] = head[size + d] * a->scale;
    }
  }
}

/* The online softmax of `count` of a line's queries, the first of which is `query` among all. */
typedef struct softmax {
  int64_t line, query, count;
  float *sums, *largest, *total;
} softmax;

static softmax softmax_of(const attention_job* job, int64_t item, int64_t first, int64_t count) {
  const int64_t size = fb_output_size(job->a), line = item / job->splits;
  float* sums = job->parts + item * job->width * (size + 2);
  float* largest = sums + job->width * size + first;
  return (softmax){line,    line * job->width + first, count, sums + first * size,
                   largest, largest + job->width};
}

static size_t scratch_floats(const attention_job* job) {
  return STEP * (size_t)(2 * job->width + 3 * fb_max(job->a->head_size, job->a->value_size));
}

/* scores[i][j] += x[i] . row j */
static void add_scores(int32_t target, const fb_rows* rows, fb_dtype dtype, const float* x,
                       int64_t m, float* scores, float* scratch) {
  const fb_layer_vectors* vectors = fb_layers_of(target);
  if (m >= MANY_QUERIES && rows->count == STEP) {
    fb_floats_of(target)->transpose(rows->first, rows->stride, scratch, STEP, STEP, rows->size,
                                    dtype);
    vectors->weigh(&(fb_rows){scratch, rows->size, STEP, STEP}, x, m, scores, FB_FLOAT32);
    return;
  }
  vectors->dots(rows, x, m, scratch, dtype);
  for (int64_t at = 0; at < m * rows->count; at++) scores[at] += scratch[at];
}

/* Adds `count` positions, none of them hidden. */
static void add_run(const attention_job* job, const softmax* s, int64_t first, int64_t count,
                    float* scratch) {
  const fb_attention* a = job->a;
  const fb_layer_vectors* vectors = fb_layers_of(job->target);
  const int size = fb_output_size(a);
  float *decoded = scratch + STEP * a->head_size, *scores = decoded + STEP * a->value_size;
  float* spare = scores + STEP * job->width;
  fb_dtype dtype;
  fb_kv_prefetch_values(a, s->line, first, count);
  memset(scores, 0, (size_t)(s->count * count) * sizeof(float));
  const fb_rows keys = fb_kv_read(a, job->target, true, s->line, first, count, scratch, &dtype);
  add_scores(job->target, &keys, dtype, job->queries[0] + s->query * keys.size, s->count, scores,
             spare);
  const fb_rows values = fb_kv_read(a, job->target, false, s->line, first, count, decoded, &dtype);
  if (a->latent)
    add_scores(job->target, &values, dtype, job->queries[1] + s->query * values.size, s->count,
               scores, spare);
  for (int64_t at = 0; a->softcap && at < s->count * count; at++)
    scores[at] = a->softcap * tanhf(scores[at] / a->softcap);
  for (int64_t i = 0, head = s->query; a->bias.address && i < s->count; i++, head++)
    for (int64_t j = 0; j < count; j++) {
      const int64_t at = fb_offset_of(&a->bias, 0, head / a->heads, head % a->heads, first + j);
      scores[i * count + j] += fb_load((const void*)a->bias.address, at, (fb_dtype)a->bias.element);
    }
  for (int64_t i = 0; i < s->count; i++) {
    const float top = vectors->maximum(scores + i * count, count, s->largest[i]);
    if (top != s->largest[i] && s->total[i]) {
      const float kept = expf(s->largest[i] - top);
      for (int d = 0; d < size; d++) s->sums[i * size + d] *= kept;
      s->total[i] *= kept;
    }
    s->largest[i] = top;
    s->total[i] += vectors->exponentials(scores + i * count, count, top);
  }
  vectors->weigh(a->latent ? &keys : &values, scores, s->count, s->sums, dtype);
}

static void add_positions(const attention_job* job, const softmax* s, int64_t at, int64_t end,
                          float* scratch) {
  while (at < end) {
    const int64_t count = fb_kv_run(job->a, s->line / job->a->kv_heads, at, fb_min(STEP, end - at));
    if (count) add_run(job, s, at, count, scratch);
    at += fb_max(count, 1);
  }
}

/* Each takes a share of the positions that all tokens see, and the others for a few tokens. */
static void attend_items(void* argument, int64_t begin, int64_t end, void* scratch) {
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  for (int64_t item = begin; item < end; item++) {
    const softmax all = softmax_of(job, item, 0, job->width);
    memset(all.sums, 0, (size_t)(job->width * (fb_output_size(a) + 2)) * sizeof(float));
    for (int64_t i = 0; i < job->width; i++) all.largest[i] = LOWEST;
    const int64_t split = item % job->splits, length = fb_kv_length(a, all.line / a->kv_heads);
    const int64_t last = length + 1;
    const int64_t first = fb_min(fb_window_start(a, length + job->tokens - 1), last);
    const int64_t steps = fb_ceil_div(last - first, STEP);
    add_positions(job, &all, first + steps * split / job->splits * STEP,
                  fb_min(first + steps * (split + 1) / job->splits * STEP, last), scratch);
    for (int64_t token = split; token < job->tokens; token += job->splits) {
      const softmax own = softmax_of(job, item, token * job->group, job->group);
      const int64_t start = fb_window_start(a, length + token);
      add_positions(job, &own, start, first, scratch);
      add_positions(job, &own, fb_max(start, last), last + token, scratch);
    }
  }
}

static void merge_splits(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const attention_job* job = argument;
  const fb_attention* a = job->a;
  const int size = fb_output_size(a);
  for (int64_t query = begin; query < end; query++) {
    const int64_t line = query / job->width, own = query % job->width, first = line * job->splits;
    const int64_t row = line / a->kv_heads + own / job->group;
    const int64_t head = line % a->kv_heads * job->group + own % job->group;
    float top = LOWEST, sums[FB_MOST_HEAD_SIZE];
    memset(sums, 0, (size_t)size * sizeof(float));
    for (int64_t item = first; item < first + job->splits; item++)
      top = fmaxf(top, *softmax_of(job, item, own, 1).largest);
    float total = a->sinks ? expf(fb_load((const void*)a->sinks, head, a->sink_dtype) - top) : 0;
    for (int64_t item = first; item < first + job->splits; item++) {
      const softmax part = softmax_of(job, item, own, 1);
      const float weight = expf(*part.largest - top);
      total += weight * *part.total;
      for (int d = 0; d < size; d++) sums[d] += weight * part.sums[d];
    }
    for (int d = 0; d < size; d++) sums[d] /= total;
    void* out = fb_at((void*)a->out, (row * a->heads + head) * size, a->dtype);
    fb_floats_of(job->target)->narrow(sums, NULL, out, size, a->dtype);
  }
}

fb_status fb_cpu_attend(const fb_context* context, const fb_attention* a) {
  const int64_t lines = lines_of(a), queries = (int64_t)a->batch * a->heads;
  float* workspace = (float*)a->workspace;
  attention_job job = {.target = context->target,
                       .a = a,
                       .tokens = a->consecutive ? a->batch : 1,
                       .group = a->heads / a->kv_heads,
                       .width = queries / lines,
                       .queries = {workspace, workspace + queries * a->head_size},
                       .parts = workspace + queries * fb_query_size(a)};
  int64_t most_seen = 0;
  for (int64_t sequence = 0; sequence < lines / a->kv_heads; sequence++) {
    const int64_t length = fb_kv_length(a, sequence);
    const int64_t room = a->paged ? 1 : ((const fb_kv_cache*)a->cache)->capacity - length;
    FB_REQUIRE(length >= 0 && room >= job.tokens,
               "attend: the cache is full, or has no place for the new token");
    most_seen = fb_max(most_seen, length + 1 - fb_window_start(a, length));
  }
  job.splits = fb_max(1, fb_min(most_splits(a), most_seen / LEAST_SPLIT));
  const double size = a->head_size;
  FB_TRY(fb_parallel(lines * job.tokens, (double)(job.group + 2) * size, 0, append, &job));
  FB_TRY(fb_parallel(lines * job.splits,
                     (double)(most_seen / job.splits) * size * (0.3 + 0.05 * (double)job.width),
                     scratch_floats(&job) * sizeof(float), attend_items, &job));
  return fb_parallel(queries, 0.3 * size * (double)job.splits, 0, merge_splits, &job);
}
