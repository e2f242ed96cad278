/* GEMV with bare levels, decoded in registers. The including file supplies its words.h, and
 * what trellis_cutter.h has.
 *
 * Levels are taken in the order of the ring, and never put in rows. A lane cuts `share` adjacent
 * states, four or two, out of one window. They lie in one row of the tile, and their
 * columns repeat every 32 positions. So x and the sums are spread out to match:
 *   a tile's rows     one float for each window
 *   a tile's columns  for each state of a window, one float for each window of a period
 * One register of windows at a time runs along a cut of tiles, in the first-level cache. */

/* In place of a codebook: mul1 without its rounding to float16. Its step then goes into x, and its
 * lowest level meets only the sum of x. */
#define MUL1_STEPS FB_ABSENT

FB_SPECIALISED fb_vector factors_of(fb_number codebook, fb_words states) {
  if (codebook == MUL1_STEPS) return steps_of(states);
  return levels_of(codebook, states);
}

FB_SPECIALISED int period_of(int share) { return (int)fb_max(FB_LANES, 32 / share); }

FB_SPECIALISED int spread_of(bool of_rows, int share) {
  return of_rows ? FB_TILE_LEVELS / share : period_of(share) * share;
}

/* The row or the column that a float stands for. These take a vector too. */
#define ROW_AT(i, share) FB_RING_ROW((i) * (uint32_t)(share))
#define COLUMN_AT(i, share) \
  FB_RING_COLUMN((i) * (uint32_t)(share) + (i) / (uint32_t)period_of(share))

static int share_of(const fb_problem* p) {
  return p->weight->format.tile_words <= MOST_WORDS_FOR_FOUR ? 4 : 2;
}

static fb_number codebook_of(const fb_problem* p) {
  const fb_number codes = p->weight->format.codes;
  return codes == FB_TRELLIS_MUL1 && !p->exact ? MUL1_STEPS : codes;
}

FB_SPECIALISED void spread_as(fb_trellis_product* job, int share) {
  const fb_problem* p = job->problem;
  const bool of_rows = p->product == FB_MATMUL;
  const int size = spread_of(of_rows, share);
  const float unit = codebook_of(p) == MUL1_STEPS ? FB_MUL1_STEP : 1;
  for (int at = 0; at < size; at += FB_LANES) {
    const fb_words floats = fb_vcount_from((uint32_t)at);
    const fb_words index = of_rows ? ROW_AT(floats, share) : COLUMN_AT(floats, share);
    const fb_mask is_low = fb_vbelow(index, fb_vbits(fb_vset(0)) + OCTET);
    for (int i = 0; i < job->m; i++)
      for (int64_t tile = 0; tile < p->inputs / FB_TILE; tile++) {
        fb_vector value = fb_vset(0);
        if (i < p->m) {
          const float* x = (const float*)p->x + i * p->inputs + tile * FB_TILE;
          value = fb_vselect(is_low, fb_vpick(fb_voctet(x), index),
                             fb_vpick(fb_voctet(x + OCTET), index));
        }
        STORE(job->x, (tile * job->m + i) * size + at, value * unit);
      }
  }
}

static void spread(fb_trellis_product* job) {
  const fb_problem* p = job->problem;
  for (int64_t i = 0; i < p->m && codebook_of(p) == MUL1_STEPS; i++) {
    fb_vector sum = fb_vset(0);
    for (int64_t k = 0; k < p->inputs; k += FB_LANES) sum += LOAD(p->x, i * p->inputs + k);
    job->offsets[i] = fb_vsum(sum) * FB_MUL1_LOWEST;
  }
  share_of(job->problem) == 4 ? spread_as(job, 4) : spread_as(job, 2);
}

/* Adjacent tiles. linear adds to `rows`, and matmul to `columns`. */
typedef struct cut {
  const char *tiles, *next; /* the second is prefetched */
  int64_t count;
  uint32_t words;
  float *rows, *columns;
} cut;

FB_SPECIALISED void multiply_cut(const cut c, bool linear, int share, fb_number codebook, int m) {
  const int period = period_of(share), windows = FB_TILE_LEVELS / share;
  const int chains = linear && m < FB_TRELLIS_ROWS ? 2 : 1; /* of sums, to hide their latency */
  int64_t ahead = 0; /* in 64ths of a byte, as each register asks for its part of a tile */
  for (int first = 0; first < windows; first += FB_LANES) {
    const cutter states = cutter_of(c.words, (uint32_t)first, (uint32_t)share);
    fb_vector held[2 * FB_TRELLIS_ROWS];
    FB_UNROLL
    for (int i = 0; i < m * chains; i++)
      held[i] = i < m ? LOAD(c.rows, i * windows + first) : fb_vset(0);
    float* columns = c.columns + first % period;
    const char* tile = c.tiles;
    fb_words coming =
        windows_of(&states, tile); /* a tile ahead, which shortens the longest chain */
    for (int64_t done = 0; done < c.count; done++) {
      fb_prefetch(c.next, ahead >> 6);
      const fb_words window = coming;
      tile += done + 1 < c.count ? 4 * c.words : 0;
      coming = windows_of(&states, tile);
      FB_UNROLL
      for (int g = 0; g < share; g++) {
        const fb_vector level = factors_of(codebook, state_in(&states, window, g, share));
        FB_UNROLL
        for (int i = 0; i < m; i++) {
          const int at = (i * share + g) * period, chain = g % chains * m + i;
          if (linear)
            held[chain] = fb_vfma(level, LOAD(columns, at), held[chain]);
          else
            STORE(columns, at, fb_vfma(level, held[i], LOAD(columns, at)));
        }
      }
      columns += m * share * period;
      ahead += c.words * FB_LANES * (uint32_t)share;
    }
    FB_UNROLL
    for (int i = 0; i < m * linear; i++) {
      if (chains == 2) held[i] += held[m + i];
      STORE(c.rows, i * windows + first, held[i]);
    }
  }
}

FB_SPECIALISED void multiply_rows(const cut* c, bool linear, int share, fb_number codebook, int m) {
  if (m == 1)
    multiply_cut(*c, linear, share, codebook, 1);
  else if (m == 2)
    multiply_cut(*c, linear, share, codebook, 2);
  else
    multiply_cut(*c, linear, share, codebook, FB_TRELLIS_ROWS);
}

FB_SPECIALISED void multiply_levels(const fb_trellis_product* job, const cut* c, bool linear,
                                    int share) {
  switch (codebook_of(job->problem)) {
    case MUL1_STEPS:
      multiply_rows(c, linear, share, MUL1_STEPS, job->m);
      break;
    case FB_TRELLIS_MUL1:
      multiply_rows(c, linear, share, FB_TRELLIS_MUL1, job->m);
      break;
    case FB_TRELLIS_MCG:
      multiply_rows(c, linear, share, FB_TRELLIS_MCG, job->m);
      break;
    default:
      multiply_rows(c, linear, share, FB_TRELLIS_3INST, job->m);
  }
}

/* Adds up what is spread over `count` tiles' floats, into y from that tile on. */
FB_SPECIALISED void collect(const fb_trellis_product* job, const float* sums, int64_t first,
                            int64_t count, bool of_rows, int share) {
  const fb_problem* p = job->problem;
  const int size = spread_of(of_rows, share);
  for (int64_t tile = 0; tile < count; tile++)
    for (int64_t i = 0; i < p->m; i++) {
      const float* from = sums + (tile * job->m + i) * size;
      float y[FB_TILE];
      for (int j = 0; j < FB_TILE; j++) y[j] = job->offsets[i];
      FB_UNROLL
      for (uint32_t part = 0; part < (uint32_t)size / 32; part++) {
        FB_UNROLL
        for (uint32_t at = 32 * part; at < 32 * part + 32; at++)
          y[of_rows ? ROW_AT(at, share) : COLUMN_AT(at, share)] += from[at];
      }
      memcpy((float*)p->y + i * p->outputs + (first + tile) * FB_TILE, y, sizeof y);
    }
}

/* Rows of tiles from `top` on meet `count` columns of them from `left` on. */
FB_SPECIALISED void multiply_block(const fb_trellis_product* job, int64_t top, int64_t height,
                                   int64_t left, int64_t count, float* sums, bool linear,
                                   int share) {
  const fb_problem* p = job->problem;
  const fb_weight* w = p->weight;
  const uint32_t words = (uint32_t)w->format.tile_words;
  const int64_t stride = w->cols / FB_TILE * 4 * words, across = w->cols / FB_TILE;
  const int64_t of_row = job->m * spread_of(true, share),
                of_column = job->m * spread_of(false, share);
  const char* corner =
      (const char*)fb_tiles_of_row(w, p->first / w->cols) + top * stride + left * 4 * words;
  for (int64_t row = 0; row < height; row++) {
    /* After its last row, linear goes on to the right, or to the start of the next band. */
    int64_t next = (row + 1) * stride;
    if (linear && row + 1 == height)
      next = left + count < across ? count * 4 * words : next - left * 4 * words;
    const cut c = {.tiles = corner + row * stride,
                   .next = (const char*)((uintptr_t)corner + (uintptr_t)next),
                   .count = count,
                   .words = words,
                   .rows = (linear ? sums : job->x) + row * of_row,
                   .columns = linear ? job->x + left * of_column : sums};
    multiply_levels(job, &c, linear, share);
  }
}

FB_SPECIALISED void multiply_as(const fb_trellis_product* job, int64_t begin, int64_t end,
                                float* sums, bool linear, int share) {
  const fb_problem* p = job->problem;
  const int64_t inputs = p->inputs / FB_TILE, step = linear ? FB_TRELLIS_BAND : FB_TRELLIS_STRIP;
  const int64_t width = fb_ceil_div(inputs, fb_ceil_div(inputs, FB_TRELLIS_CUT / job->m));
  if (!linear) begin *= step, end = fb_min(end * step, p->outputs / FB_TILE);
  for (int64_t first = begin; first < end; first += step) {
    const int64_t count = fb_min(step, end - first);
    memset(sums, 0, (size_t)(count * job->m * spread_of(linear, share)) * sizeof *sums);
    if (linear)
      for (int64_t left = 0; left < inputs; left += width)
        multiply_block(job, first, count, left, fb_min(width, inputs - left), sums, true, share);
    else
      multiply_block(job, 0, inputs, first, count, sums, false, share);
    collect(job, sums, first, count, linear, share);
  }
}

static void multiply(void* argument, int64_t begin, int64_t end, void* scratch) {
  const fb_trellis_product* job = argument;
  const bool linear = job->problem->product == FB_LINEAR;
  if (share_of(job->problem) == 4)
    linear ? multiply_as(job, begin, end, scratch, true, 4)
           : multiply_as(job, begin, end, scratch, false, 4);
  else
    linear ? multiply_as(job, begin, end, scratch, true, 2)
           : multiply_as(job, begin, end, scratch, false, 2);
}

const fb_trellis_products FB_NAMED(fb_trellis_products) = {spread, multiply};
