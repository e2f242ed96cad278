/* The search's kernels, over words.h. Three comparisons find a value's pair of levels, and the sign
 * of its distance from their middle picks one. */
#include "cpu/search.h"

typedef struct rounder {
  fb_vector bounds[FB_PAIRS - 1];
  fb_octet middles, halves;
} rounder;

FB_SPECIALISED rounder make_rounder(const fb_pair_book* book) {
  rounder r = {.middles = fb_voctet(book->middles), .halves = fb_voctet(book->halves)};
  FB_UNROLL
  for (int i = 0; i < FB_PAIRS - 1; i++) r.bounds[i] = fb_vset(book->bounds[i]);
  return r;
}

/* In the low three bits. */
FB_SPECIALISED fb_words pair_of(const rounder* r, fb_vector u) {
  const fb_vector* bounds = r->bounds;
  const fb_mask upper = fb_vless(bounds[3], u);
  const fb_mask odd = fb_vless(fb_vselect(upper, bounds[5], bounds[1]), u);
  const fb_vector last = fb_vselect(odd, fb_vselect(upper, bounds[6], bounds[2]),
                                    fb_vselect(upper, bounds[4], bounds[0]));
  return fb_vbits(last) + (fb_vbits(last - u) >> 31);
}

FB_SPECIALISED fb_vector level_of(const rounder* r, fb_vector u) {
  const fb_words pair = pair_of(r, u);
  const fb_vector middle = fb_vpick(r->middles, pair);
  return middle + fb_vcopysign(fb_vpick(r->halves, pair), u - middle);
}

FB_SPECIALISED fb_vector row(const float* tile, int64_t index) {
  return fb_vload(tile, index * FB_LANES, FB_FLOAT32);
}

/* fb_inverse_scale, for either sign. */
FB_SPECIALISED fb_vector inverse_of(fb_vector scale) {
  return fb_vset(1) / fb_vcopysign(fb_vmax(fb_vabs(scale), fb_vset(FB_SMALLEST_SCALE)), scale);
}

FB_SPECIALISED fb_vector relative(const fb_tile* tile, const float* scales) {
  return row(scales, 0) * inverse_of(row(tile->absmax, 0));
}

static void normalise(const fb_tile* tile) {
  const fb_vector inverse = inverse_of(row(tile->absmax, 0));
  float* values = tile->values;
  for (int64_t i = 0, end = tile->blocksize; i < end; i++)
    fb_vstore(values, i * FB_LANES, row(values, i) * inverse, FB_FLOAT32);
}

/* Weighted sums of residual^2, residual * level and level^2. Residuals, rather than the values
 * themselves, keep the error exact when one column matters far more than the rest. */
typedef struct fit {
  fb_vector error, slope, levels;
} fit;

FB_SPECIALISED fit sum_up(const fb_tile* tile, fb_vector scale, bool weighted) {
  const rounder r = make_rounder(tile->book);
  const fb_vector inverse = inverse_of(scale), minus_scale = -scale;
  fit sums = {fb_vset(0), fb_vset(0), fb_vset(0)};
  for (int64_t i = 0; i < tile->blocksize; i++) {
    const fb_vector x = row(tile->values, i), level = level_of(&r, x * inverse);
    const fb_vector residual = fb_vfma(minus_scale, level, x);
    const fb_vector weight = weighted ? row(tile->importance, i) : fb_vset(1);
    sums.error = fb_vfma(weight * residual, residual, sums.error);
    sums.slope = fb_vfma(weight * level, residual, sums.slope);
    sums.levels = fb_vfma(weight * level, level, sums.levels);
  }
  return sums;
}

static fit try_scale(const fb_tile* tile, fb_vector scale) {
  return tile->importance ? sum_up(tile, scale, true) : sum_up(tile, scale, false);
}

FB_SPECIALISED fb_vector doubted_error(const fb_tile* tile, fit sums) {
  return sums.error * fb_vset(1 + FB_DOUBT * (float)tile->blocksize) +
         sums.levels * fb_vset(FB_NOISE);
}

static void choose(const fb_tile* tile, float* scales) {
  const fb_vector absmax = row(tile->absmax, 0);
  const fb_mask searched = fb_vless(fb_vset(FB_SMALLEST_SEARCHED), absmax);
  fb_vector best = absmax, least = fb_vset(0);
  for (int i = 0; i < FB_TRIALS; i++) {
    const fb_vector trial = fb_vset(tile->book->trials[i]);
    const fit sums = try_scale(tile, trial);
    if (!i) least = sums.error;
    const fb_vector step = sums.slope / sums.levels, scale = (trial + step) * absmax;
    const fb_vector error = doubted_error(tile, sums) - step * sums.slope;
    const fb_mask fits = fb_vless(fb_vabs(scale), fb_vset(tile->book->largest_scale));
    const fb_mask better = fb_vboth(fb_vboth(searched, fits), fb_vless(error, least));
    best = fb_vselect(better, scale, best);
    least = fb_vselect(better, error, least);
  }
  fb_vstore(scales, 0, best, FB_FLOAT32);
}

static void measure(const fb_tile* tile, const float* scales, bool doubted, float* errors) {
  const fit sums = try_scale(tile, relative(tile, scales));
  const fb_mask fits = fb_vless(fb_vabs(row(scales, 0)), fb_vset(tile->book->largest_scale));
  fb_vstore(errors, 0,
            doubted ? fb_vselect(fits, doubted_error(tile, sums), fb_vset(INFINITY)) : sums.error,
            FB_FLOAT32);
}

static void encode(const fb_tile* tile, const float* scales, uint32_t* restrict words) {
  const rounder r = make_rounder(tile->book);
  const fb_octet codes = fb_voctet(tile->book->codes);
  const fb_vector inverse = inverse_of(relative(tile, scales));
  for (int64_t first = 0; first < tile->blocksize; first += FB_CODES_PER_WORD) {
    fb_words word = {0};
    for (int i = 0; i < FB_CODES_PER_WORD; i++) {
      const fb_vector u = row(tile->values, first + i) * inverse;
      const fb_words pair = pair_of(&r, u), both = fb_vbits(fb_vpick(codes, pair));
      const fb_mask upper = fb_vless(fb_vpick(r.middles, pair), u);
      word = word << 4 |
             fb_vbits(fb_vselect(upper, fb_vfrom_bits(both >> 4), fb_vfrom_bits(both & 15)));
    }
    memcpy(words + first / FB_CODES_PER_WORD * FB_LANES, &word, sizeof word);
  }
}

const fb_search_kernels FB_NAMED(fb_search) = {FB_LANES, normalise, choose, measure, encode};
