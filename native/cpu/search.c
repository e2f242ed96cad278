/* Feeds tiles to the search's kernels, and makes the decisions that span a nested run. */
#include "cpu/search.h"

#include "cpu/floats.h"
#include "cpu/formats.h"
#include "cpu/pool.h"

#define SEARCH_NANOSECONDS 3.0 /* per element */

static const float trials[][FB_TRIALS] = {[FB_NF4] = {FB_NF4_TRIALS}, [FB_FP4] = {FB_FP4_TRIALS}};

static fb_pair_book make_pair_book(const fb_weight* weight, fb_dtype dtype) {
  const fb_code_book* levels = fb_code_book_of(weight);
  fb_pair_book book = {.largest_scale = fb_largest_scale(dtype)};
  memcpy(book.trials, trials[fb_encoder_of(weight)], sizeof book.trials);
  for (uint32_t pair = 0; pair < FB_PAIRS; pair++) {
    const uint32_t lower = levels->code_of_rank[2 * pair];
    const uint32_t upper = levels->code_of_rank[2 * pair + 1];
    const uint32_t bound = fb_float_bits(levels->thresholds[2 * pair + 1]);
    book.bounds[pair] = fb_bits_float(pair % 2 ? bound : (bound & -FB_PAIRS) | pair);
    book.middles[pair] = levels->thresholds[2 * pair];
    book.halves[pair] = (levels->levels[upper] - levels->levels[lower]) / 2;
    book.codes[pair] = fb_bits_float(upper << 4 | lower);
  }
  return book;
}

/* One thread's state. Each of its three buffers holds a tile's worth of floats. */
typedef struct searcher {
  const fb_quantize_job* job;
  const fb_search_kernels* kernels;
  fb_pair_book book;
  fb_tile tile;
  float* staging;
} searcher;

enum { BUFFERS = 3 };

static searcher make_searcher(const fb_quantize_job* job, float* scratch) {
  const fb_search_kernels* kernels = FB_BEST(job->target, fb_search);
  const int64_t size = job->weight->blocksize, area = size * kernels->lanes;
  return (searcher){job,
                    kernels,
                    make_pair_book(job->weight, job->dtype),
                    {NULL, size, scratch, job->options->importance ? scratch + area : NULL, {0}},
                    scratch + 2 * area};
}

/* Past the weight's end are zeros, which have no error and whose code fills an odd byte. */
static void load_tile(searcher* s, int64_t block) {
  const fb_quantize_job* job = s->job;
  const fb_float_kernels* floats = fb_floats_of(job->target);
  const int64_t lanes = s->kernels->lanes, size = s->tile.blocksize, area = size * lanes;
  const int64_t first = block * size, cols = job->weight->cols;
  const int64_t count = fb_min(area, fb_element_count(job->weight) - first);
  const void* values = fb_at(job->values, first, job->dtype);
  if (count == area) {
    floats->transpose(values, size, s->tile.values, lanes, lanes, size, job->dtype);
  } else {
    memset(s->staging, 0, (size_t)area * sizeof(float));
    floats->widen(values, s->staging, count, job->dtype);
    floats->transpose(s->staging, size, s->tile.values, lanes, lanes, size, FB_FLOAT32);
  }
  for (int64_t i = 0; i < lanes; i++)
    s->tile.absmax[i] = i * size < count ? job->scales[block + i] : 0;
  s->tile.book = &s->book;
  s->kernels->normalise(&s->tile);
  if (!s->tile.importance) return;

  const float* importance = (const float*)job->options->importance + first % cols;
  if (first % cols + area > cols) {
    for (int64_t done = 0, col = first % cols; done < area; done += cols - col, col = 0)
      memcpy(s->staging + done, (const float*)job->options->importance + col,
             (size_t)fb_min(cols - col, area - done) * sizeof(float));
    importance = s->staging;
  }
  floats->transpose(importance, size, s->tile.importance, lanes, lanes, size, FB_FLOAT32);
}

static void store_codes(const searcher* s, int64_t block, const float* scales) {
  const fb_weight* weight = s->job->weight;
  const int64_t lanes = s->kernels->lanes, per_block = weight->blocksize / FB_CODES_PER_WORD;
  uint32_t *words = (uint32_t*)s->staging, *ordered = words + lanes * per_block;
  s->kernels->encode(&s->tile, scales, words);
  for (int64_t lane = 0; lane < lanes; lane++)
    for (int64_t i = 0; i < per_block; i++) {
      const uint32_t word = words[i * lanes + lane];
      ordered[lane * per_block + i] =
          __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? __builtin_bswap32(word) : word;
    }
  const int64_t first = block * weight->blocksize;
  const int64_t count = fb_min(lanes * weight->blocksize, fb_element_count(weight) - first);
  memcpy((uint8_t*)weight->parts[FB_CODES] + first / 2, ordered, (size_t)(count + 1) / 2);
}

static void search_tiles(void* argument, int64_t begin, int64_t end, void* scratch) {
  searcher s = make_searcher(argument, scratch);
  const int64_t lanes = s.kernels->lanes, blocks = fb_block_count(s.job->weight);
  for (int64_t block = begin * lanes; block < end * lanes; block += lanes) {
    float scales[FB_MOST_LANES];
    load_tile(&s, block);
    s.kernels->choose(&s.tile, scales);
    store_codes(&s, block, scales);
    for (int64_t i = 0; i < fb_min(lanes, blocks - block); i++)
      s.job->scales[block + i] = scales[i];
  }
}

/* Replaces a tile's ideal scales by ones that can be stored, and returns the gain over absmax. */
static double nest_tile(searcher* s, int64_t block, int64_t count, float nested_scale,
                        float* scales, uint8_t* codes) {
  const fb_weight* weight = s->job->weight;
  const float *levels = (const float*)weight->parts[FB_NESTED_TABLE],
              offset = *(const float*)weight->parts[FB_NESTED_OFFSET];
  enum { BELOW, ABOVE, BEFORE, CHOICES };
  float choices[CHOICES][FB_MOST_LANES] = {{0}}, errors[CHOICES][FB_MOST_LANES];
  for (int64_t i = 0; i < count; i++) {
    codes[i] = (uint8_t)fb_code_below(levels, scales[i], nested_scale, offset);
    choices[BELOW][i] = fb_unnest(levels[codes[i]], nested_scale, offset);
    choices[ABOVE][i] = fb_unnest(levels[codes[i] + 1], nested_scale, offset);
    choices[BEFORE][i] = fb_stored_scale(weight, block + i);
  }
  load_tile(s, block);
  for (int i = 0; i < CHOICES; i++)
    s->kernels->measure(&s->tile, choices[i], i != BEFORE, errors[i]);
  double gain = 0;
  for (int64_t i = 0; i < count; i++) {
    const int choice = errors[ABOVE][i] < errors[BELOW][i] ? ABOVE : BELOW;
    codes[i] += choice;
    gain += fb_gain(errors[BEFORE][i], errors[choice][i], s->tile.absmax[i]);
  }
  return gain;
}

static void search_run(searcher* s, int64_t run) {
  const fb_weight* weight = s->job->weight;
  const int64_t lanes = s->kernels->lanes, first = run * FB_NESTED_BLOCKSIZE;
  const int64_t count = fb_min(FB_NESTED_BLOCKSIZE, fb_block_count(weight) - first);
  float scales[FB_NESTED_BLOCKSIZE], nested_scale = 0;
  uint8_t codes[FB_NESTED_BLOCKSIZE];
  for (int64_t i = 0; i < count; i += lanes) {
    load_tile(s, first + i);
    s->kernels->choose(&s->tile, scales + i);
  }
  for (int64_t i = 0; i < count; i++)
    nested_scale =
        fb_max_magnitude(nested_scale, scales[i] - *(const float*)weight->parts[FB_NESTED_OFFSET]);
  double gain = 0;
  for (int64_t i = 0; i < count; i += lanes)
    gain += nest_tile(s, first + i, fb_min(lanes, count - i), nested_scale, scales + i, codes + i);
  if (gain > 0) {
    ((float*)weight->parts[FB_NESTED_SCALES])[run] = nested_scale;
    memcpy((uint8_t*)weight->parts[FB_SCALES] + first, codes, (size_t)count);
  }
  for (int64_t i = 0; i < count; i++) scales[i] = fb_stored_scale(weight, first + i);
  for (int64_t i = 0; i < count; i += lanes) {
    load_tile(s, first + i);
    store_codes(s, first + i, scales + i);
  }
}

static void search_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  searcher s = make_searcher(argument, scratch);
  for (int64_t run = begin; run < end; run++) search_run(&s, run);
}

fb_status fb_search_4bit(const fb_quantize_job* job) {
  const fb_weight* weight = job->weight;
  const int64_t lanes = FB_BEST(job->target, fb_search)->lanes;
  const int64_t together = weight->nested_blocksize ? FB_NESTED_BLOCKSIZE : lanes;
  return fb_parallel(fb_ceil_div(fb_block_count(weight), together),
                     (double)(together * weight->blocksize) * SEARCH_NANOSECONDS,
                     (size_t)(BUFFERS * lanes * weight->blocksize) * sizeof(float),
                     weight->nested_blocksize ? search_runs : search_tiles, (void*)job);
}
