#include "cpu/viterbi.h"

#include "cpu/targets.h"

#define TILE_NANOSECONDS 2e5

typedef struct search {
  fb_viterbi_kernel* advance;
  fb_viterbi_step steps[2]; /* of even and of odd positions */
  const fb_format* format;
  int words;
  int lowest, highest; /* that a value is cut to, in units */
  int64_t stride;      /* of a position's costs */
  float* tiles;
  uint32_t* codes;
} search;

static const fb_viterbi_step* step_at(const search* job, int position) {
  return &job->steps[position & 1];
}

static int level_of(const fb_viterbi_step* step, int lost, int survivor) {
  const int run = survivor / FB_SURVIVOR_RUN;
  return step->levels[((run << step->lost) + lost) * FB_SURVIVOR_RUN + survivor % FB_SURVIVOR_RUN];
}

/* The best states of `count` positions from `first` on, round the ring. The path starts and ends
 * at the survivor `seam`, or anywhere if that is negative. */
static void find_path(const search* job, const int16_t* values, int first, int count, int seam,
                      uint16_t* costs, int* states) {
  for (int i = 0; i < job->stride; i++) costs[i] = seam < 0 || i == seam ? 0 : UINT16_MAX;
  uint16_t lowest = 0;
  for (int i = 0; i < count; i++)
    lowest = job->advance(step_at(job, first + i), values[(first + i) % FB_TILE_LEVELS], lowest,
                          costs + i * job->stride, costs + (i + 1) * job->stride);
  int survivor = seam;
  if (seam < 0)
    for (survivor = 0; costs[count * job->stride + survivor] != lowest;) survivor++;
  for (int i = count - 1; i >= 0; i--) {
    const int position = (first + i) % FB_TILE_LEVELS;
    const fb_viterbi_step* step = step_at(job, position);
    int least = INT32_MAX;
    for (int lost = 0; lost < 1 << step->lost; lost++) {
      const int state = lost << (FB_STATE_BITS - step->lost) | survivor;
      const int cost =
          fb_branch_cost(level_of(step, lost, survivor), values[position], step->doublings) +
          costs[i * job->stride + (state >> step->bits)];
      if (cost < least) least = cost, states[position] = state;
    }
    survivor = states[position] >> step->bits;
  }
}

static void search_tile(const search* job, float* tile, uint32_t* words, uint16_t* costs) {
  int16_t values[FB_TILE_LEVELS];
  int states[FB_TILE_LEVELS];
  for (int i = 0; i < FB_TILE_LEVELS; i++)
    values[FB_RING_POSITION(i / FB_TILE, i)] = fb_integer_value(tile[i], job->lowest, job->highest);
  const int reach = fb_seam_reach(job->words);
  find_path(job, values, FB_TILE_LEVELS - reach, 2 * reach, -1, costs, states);
  find_path(job, values, 0, FB_TILE_LEVELS, states[0] >> job->steps[0].bits, costs, states);

  for (int i = 0; i < job->words; i++) words[i] = fb_ring_word(states, job->words, i);
  /* From the words, since a path whose costs saturate may not have closed. */
  for (int i = 0; i < FB_TILE_LEVELS; i++)
    tile[i] = fb_trellis_level_at(job->format, (uintptr_t)words, i / FB_TILE, i % FB_TILE);
}

static void search_tiles(void* argument, int64_t begin, int64_t end, void* scratch) {
  const search* job = argument;
  for (int64_t i = begin; i < end; i++)
    search_tile(job, job->tiles + i * FB_TILE_LEVELS, job->codes + i * job->words, scratch);
}

static void fill_levels(fb_number codebook, int lost, int16_t* levels) {
  const uint32_t survivors = FB_STATES >> lost;
  for (uint32_t first = 0; first < survivors; first += FB_SURVIVOR_RUN)
    for (uint32_t state = first; state < FB_STATES; state += survivors)
      for (uint32_t i = 0; i < FB_SURVIVOR_RUN; i++)
        *levels++ = fb_integer_level(codebook, state + i);
}

fb_status fb_backend_search_trellis(const fb_context* context, const fb_format* format,
                                    float* tiles, int64_t count, uint32_t* codes, void* workspace,
                                    int64_t workspace_bytes) {
  (void)workspace, (void)workspace_bytes;
  const int words = format->tile_words, even = fb_added_bits(words, 0),
            odd = fb_added_bits(words, 1);
  const int doublings = fb_doublings(words);
  void* memory;
  FB_TRY(fb_allocate_aligned(&memory, 2 * FB_STATES * sizeof(int16_t)));
  int16_t *levels = memory, *odd_levels = levels + (even == odd ? 0 : FB_STATES);
  fill_levels(format->codes, odd, levels);
  if (even != odd) fill_levels(format->codes, even, odd_levels);
  search job = {.advance = FB_BEST(context->target, fb_viterbi),
                .steps = {{even, odd, doublings, levels}, {odd, even, doublings, odd_levels}},
                .format = format,
                .words = words,
                .stride = (FB_STATES >> even) + FB_SURVIVOR_SLACK,
                .tiles = tiles,
                .codes = codes};
  int highest = fb_least_range(words), lowest = -highest;
  for (int i = 0; i < FB_STATES; i++)
    lowest = (int)fb_min(lowest, levels[i]), highest = (int)fb_max(highest, levels[i]);
  job.lowest = lowest, job.highest = highest;
  const size_t scratch = (size_t)((FB_TILE_LEVELS + 1) * job.stride) * sizeof(uint16_t);
  const fb_status status = fb_parallel(count, TILE_NANOSECONDS, scratch, search_tiles, &job);
  fb_free_aligned(memory);
  return status;
}
