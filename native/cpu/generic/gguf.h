/* Encodes 16 blocks at a time. They are transposed, so that each lane of a vector has a block and
 * no sum crosses lanes: the compiler vectorises every loop, and all instruction sets agree.
 *
 * The search rounds each block with a few dozen trial scales and mins, and refits each trial by
 * least squares. Where scales are nested, it then alternates between the best integers for each
 * block, by their true error, and the run's best factors for those integers. */
#include "common/encode.h"
#include "cpu/gguf.h"

#define EACH_LANE(b) FB_KEEP_LOOP for (int b = 0; b < FB_GGUF_LANES; b++)

#define LARGEST_HALF 65504.0f
#define LEAST_IMPORTANCE 0x1p-24f /* so that no block is a matter of indifference */

enum { NESTED_ROUNDS = 3 };

typedef float lanes[FB_GGUF_LANES];

typedef struct blocks {
  lanes x[FB_GGUF_BLOCK], w[FB_GGUF_BLOCK]; /* values, and their weights in the error */
  lanes least, most, weight;                /* of each block */
  int size;
} blocks;

/* An element is level * scale + min. */
typedef struct grid {
  lanes scale, min;
} grid;

/* Weighted sums over a block, of products of its levels q and its errors e. */
typedef struct sums {
  lanes ee, qq, qe, q, e;
} sums;

FB_SPECIALISED float nearest_integer(float u, float low, float high) {
  return fb_smaller(fb_larger(u, low), high) + 0x1.8p23f - 0x1.8p23f;
}

FB_SPECIALISED float inverse(float scale) {
  return fb_abs(scale) < FB_SMALLEST_SCALE ? 0 : 1 / scale;
}

FB_SPECIALISED void round_to_levels(const fb_gguf_job* job, const lanes x, const grid* g,
                                    const lanes inverses, lanes q) {
  const float low = job->low, high = job->high, *levels = job->weight.format.levels;
  lanes u;
  EACH_LANE(b) u[b] = (x[b] - g->min[b]) * inverses[b];
  if (!job->is_uneven) {
    EACH_LANE(b) q[b] = nearest_integer(u[b], low, high);
    return;
  }
  EACH_LANE(b) {
    float level = low;
    FB_UNROLL
    for (int n = 1; n < 16; n++) level = 2 * u[b] > levels[n - 1] + levels[n] ? levels[n] : level;
    q[b] = level;
  }
}

static sums measured(const fb_gguf_job* job, const blocks* in, const grid* g) {
  sums s = {0};
  lanes inverses, q;
  EACH_LANE(b) inverses[b] = inverse(g->scale[b]);
  for (int i = 0; i < in->size; i++) {
    round_to_levels(job, in->x[i], g, inverses, q);
    EACH_LANE(b) {
      const float e = in->x[i][b] - (q[b] * g->scale[b] + g->min[b]);
      const float we = in->w[i][b] * e, wq = in->w[i][b] * q[b];
      s.ee[b] += we * e, s.qq[b] += wq * q[b], s.qe[b] += wq * e, s.q[b] += wq, s.e[b] += we;
    }
  }
  return s;
}

/* The a and b that best fit a * u + b * v to e, from the sums of their products. If the two are
 * nearly dependent, or `with_b` is false, b is zero. */
typedef struct step {
  float a, b;
} step;

FB_SPECIALISED step least_squares(float uu, float uv, float vv, float ue, float ve, bool with_b) {
  const float determinant = uu * vv - uv * uv;
  const bool both = with_b & (determinant > 0x1p-10f * uu * vv);
  const float unit = inverse(both ? determinant : uu);
  return (step){(both ? ue * vv - ve * uv : ue) * unit, both ? (ve * uu - ue * uv) * unit : 0};
}

/* The extremes of each block lie `below` and `above` steps outside the levels. Without mins, the
 * larger extreme alone counts: it goes to the lowest level, or to the highest if `flipped`. */
static grid trial(const fb_gguf_job* job, const blocks* in, float below, float above,
                  bool flipped) {
  grid g = {0};
  if (job->weight.format.mins) {
    const float steps = job->high + below + above, top = job->scale_high > 0 ? 0 : INFINITY;
    EACH_LANE(b) { /* a nested min is never positive */
      const float least = fb_smaller(in->least[b], top);
      g.scale[b] = (in->most[b] - least) / steps;
      g.min[b] = fb_smaller(least + below * g.scale[b], top);
    }
    return g;
  }
  const float unit = job->is_uneven ? (job->high - job->low) / 15 : 1;
  const float level = flipped ? job->high + below * unit : job->low - below * unit;
  EACH_LANE(b) g.scale[b] = (-in->least[b] > in->most[b] ? in->least[b] : in->most[b]) / level;
  return g;
}

static void consider(const fb_gguf_job* job, const blocks* in, grid g, grid* best, lanes errors) {
  const sums s = measured(job, in, &g);
  const bool mins = job->weight.format.mins, is_bounded = mins && job->scale_high > 0;
  EACH_LANE(b) {
    const step fit = least_squares(s.qq[b], s.q[b], in->weight[b], s.qe[b], s.e[b], mins);
    const bool fits = (!is_bounded) | ((g.min[b] + fit.b <= 0) & (g.scale[b] + fit.a >= 0));
    const float a = fits ? fit.a : 0, c = fits ? fit.b : 0;
    const float error = s.ee[b] - (a * s.qe[b] + c * s.e[b]);
    const bool wins = error < errors[b];
    best->scale[b] = wins ? g.scale[b] + a : best->scale[b];
    best->min[b] = wins ? g.min[b] + c : best->min[b];
    errors[b] = wins ? error : errors[b];
  }
}

static grid searched(const fb_gguf_job* job, const blocks* in) {
  grid best = trial(job, in, 0, 0, false);
  if (!job->searches) return best;
  lanes errors;
  EACH_LANE(b) errors[b] = INFINITY;
  consider(job, in, best, &best, errors);
  if (job->weight.format.mins) {
    for (int below = -2; below <= 2; below++)
      for (int above = -2; above <= 2; above++)
        consider(job, in,
                 trial(job, in, 0.3f * (float)below + 0.1f, 0.3f * (float)above + 0.1f, false),
                 &best, errors);
    return best;
  }
  const float pace = job->high > 8 && !job->is_uneven ? 0.2f : 0.125f; /* more levels waste less */
  for (int n = 0; n < 16; n++) {
    const float beyond = 0.9f - pace * (float)n;
    consider(job, in, trial(job, in, beyond, 0, false), &best, errors);
    if (n % 2 || job->is_uneven) consider(job, in, trial(job, in, beyond, 0, true), &best, errors);
  }
  return best;
}

static float to_half(float value) {
  return fb_from_float16(fb_to_float16(fb_smaller(fb_larger(value, -LARGEST_HALF), LARGEST_HALF)));
}

/* Subnormals are coarse. Rounded towards zero, one would clip its block by much. */
static float to_half_scale(float scale) {
  const float half = to_half(scale);
  const bool is_short = fb_abs(half) < fb_smaller(fb_abs(scale), 0x1p-14f);
  return is_short ? half + copysignf(0x1p-24f, scale) : half;
}

/* A block's scale is integers.scale * factors.scale, and its min likewise. */
typedef struct nesting {
  grid integers, factors; /* all lanes of a run have the same factors */
} nesting;

FB_SPECIALISED grid product(const nesting* n) {
  grid g;
  EACH_LANE(b) {
    g.scale[b] = n->integers.scale[b] * n->factors.scale[b];
    g.min[b] = n->integers.min[b] * n->factors.min[b];
  }
  return g;
}

/* Each run's largest goes to the integer that is farthest from zero. */
static void first_factors(const fb_gguf_job* job, const lanes ideal, lanes factors) {
  const int run = (int)job->weight.nested_blocksize;
  for (int first = 0; first < FB_GGUF_LANES; first += run) {
    float largest = 0;
    for (int b = first; b < first + run; b++)
      largest = fb_abs(ideal[b]) > fb_abs(largest) ? ideal[b] : largest;
    const float factor = largest / (job->scale_low < 0 ? job->scale_low : job->scale_high);
    for (int b = first; b < first + run; b++) factors[b] = factor;
  }
}

/* Gives each block the best of the integers around its own, and their sums. */
static sums improve_integers(const fb_gguf_job* job, const blocks* in, nesting* n) {
  const int reach = job->weight.format.mins;
  const grid centre = n->integers;
  sums best = {0};
  EACH_LANE(b) best.ee[b] = INFINITY;
  for (int i = -1; i <= 1; i++)
    for (int j = -reach; j <= reach; j++) {
      nesting other = *n;
      EACH_LANE(b) {
        const float low = job->scale_low, high = job->scale_high;
        other.integers.scale[b] = nearest_integer(centre.scale[b] + (float)i, low, high);
        other.integers.min[b] = nearest_integer(centre.min[b] + (float)j, low, high);
      }
      const grid g = product(&other);
      const sums s = measured(job, in, &g);
      EACH_LANE(b) {
        const bool wins = s.ee[b] < best.ee[b];
#define TAKE(to, from) (to)[b] = wins ? (from)[b] : (to)[b]
        TAKE(n->integers.scale, other.integers.scale), TAKE(n->integers.min, other.integers.min);
        TAKE(best.qq, s.qq), TAKE(best.qe, s.qe), TAKE(best.q, s.q), TAKE(best.e, s.e);
        TAKE(best.ee, s.ee);
#undef TAKE
      }
    }
  return best;
}

static nesting nested(const fb_gguf_job* job, const blocks* in, const grid* ideal,
                      const grid* factors) {
  const int run = (int)job->weight.nested_blocksize;
  nesting now;
  for (int b = 0; b < FB_GGUF_LANES; b++) {
    now.factors.scale[b] = b % run ? now.factors.scale[b - 1] : to_half_scale(factors->scale[b]);
    now.factors.min[b] = b % run ? now.factors.min[b - 1] : to_half_scale(factors->min[b]);
  }
  EACH_LANE(b) {
    const float low = job->scale_low, high = job->scale_high;
    now.integers.scale[b] =
        nearest_integer(ideal->scale[b] * inverse(now.factors.scale[b]), low, high);
    now.integers.min[b] = nearest_integer(ideal->min[b] * inverse(now.factors.min[b]), low, high);
  }
  nesting best = now;
  lanes errors;
  EACH_LANE(b) errors[b] = INFINITY;
  for (int round = 0; job->searches && round < NESTED_ROUNDS; round++) {
    const sums s = improve_integers(job, in, &now);
    for (int first = 0; first < FB_GGUF_LANES; first += run) {
      float ee = 0, uu = 0, uv = 0, vv = 0, ue = 0, ve = 0;
      for (int b = first; b < first + run; b++) {
        const float u = now.integers.scale[b], v = now.integers.min[b];
        ee += s.ee[b], ue += u * s.qe[b], ve += v * s.e[b];
        uu += u * u * s.qq[b], uv += u * v * s.q[b], vv += v * v * in->weight[b];
      }
      const step fit = least_squares(uu, uv, vv, ue, ve, job->weight.format.mins);
      const float scale = to_half(now.factors.scale[first] + fit.a);
      const float min = to_half(now.factors.min[first] + fit.b);
      for (int b = first; b < first + run; b++) {
        if (ee < errors[first]) {
          best.integers.scale[b] = now.integers.scale[b],
          best.integers.min[b] = now.integers.min[b];
          best.factors.scale[b] = now.factors.scale[b], best.factors.min[b] = now.factors.min[b];
        }
        now.factors.scale[b] = scale, now.factors.min[b] = min;
      }
      errors[first] = fb_smaller(ee, errors[first]);
    }
  }
  return best;
}

/* Lanes past `count` are zeros, and so are values that are not finite. Returns a bit for each block
 * that had one. */
static uint32_t load(const fb_gguf_job* job, int64_t first, int count, blocks* in) {
  const int size = in->size = (int)job->weight.blocksize;
  uint32_t spoiled = 0;
  for (int b = 0; b < FB_GGUF_LANES; b++) {
    const int64_t start = (first + b) * size, col = start % job->weight.cols;
    for (int i = 0; i < size; i++) {
      const float x = b < count ? fb_load(job->values, start + i, job->dtype) : 0;
      const bool is_finite = fb_magnitude_bits(x) < FB_INFINITY_BITS;
      spoiled |= (uint32_t)!is_finite << b;
      in->x[i][b] = is_finite ? x : 0;
      in->w[i][b] = job->importance
                        ? job->importance[col + i] / job->largest_importance + LEAST_IMPORTANCE
                        : 1;
    }
  }
  EACH_LANE(b) in->least[b] = in->most[b] = in->x[0][b], in->weight[b] = 0;
  for (int i = 0; i < size; i++) EACH_LANE(b) {
      in->least[b] = fb_smaller(in->x[i][b], in->least[b]);
      in->most[b] = fb_larger(in->x[i][b], in->most[b]);
      in->weight[b] += in->w[i][b];
    }
  return spoiled;
}

static void store_codes(const fb_gguf_job* job, const blocks* in, const grid* g, int64_t first,
                        int count) {
  const bool nibbles = fb_is_4bit(&job->weight);
  const float* levels = job->weight.format.levels;
  int32_t codes[FB_GGUF_BLOCK][FB_GGUF_LANES];
  lanes inverses, q;
  EACH_LANE(b) inverses[b] = inverse(g->scale[b]);
  for (int i = 0; i < in->size; i++) {
    round_to_levels(job, in->x[i], g, inverses, q);
    EACH_LANE(b) codes[i][b] = job->is_uneven ? 0 : (int32_t)(q[b] - (nibbles ? job->low : 0));
    for (int n = 1; job->is_uneven && n < 16; n++) EACH_LANE(b) codes[i][b] += q[b] >= levels[n];
  }
  uint8_t* out = (uint8_t*)job->weight.parts[FB_CODES] + (first * in->size >> nibbles);
  for (int b = 0; b < count; b++)
    for (int i = 0; i < in->size; i += 1 + nibbles)
      *out++ = (uint8_t)(nibbles ? codes[i][b] | codes[i + 1][b] << 4 : codes[i][b]);
}

/* A run that has a bit in `spoiled` gets a factor of NaN. */
static void store_scales(const fb_weight* w, fb_part part, fb_part nested_part,
                         const lanes integers, const lanes factors, int64_t first, int count,
                         uint32_t spoiled) {
  const int run = w->nested_blocksize ? (int)w->nested_blocksize : 1;
  uint16_t* halves = (uint16_t*)w->parts[w->nested_blocksize ? nested_part : part] + first / run;
  for (int b = 0; b < count; b += run)
    *halves++ = fb_to_float16(spoiled >> b & ((1u << run) - 1) ? NAN : factors[b]);
  for (int b = 0; w->nested_blocksize && b < count; b++)
    ((uint8_t*)w->parts[part])[first + b] = (uint8_t)(int32_t)integers[b];
}

static void encode_blocks(const fb_gguf_job* job, int64_t first, int count) {
  const fb_weight* w = &job->weight;
  blocks in;
  const uint32_t spoiled = load(job, first, count, &in);
  const grid ideal = searched(job, &in);
  grid factors = ideal;
  nesting n;
  if (w->nested_blocksize) {
    first_factors(job, ideal.scale, factors.scale);
    first_factors(job, ideal.min, factors.min);
    n = nested(job, &in, &ideal, &factors);
  } else {
    for (int b = 0; b < FB_GGUF_LANES; b++) {
      n.integers.scale[b] = n.integers.min[b] = 1;
      n.factors.scale[b] = to_half_scale(ideal.scale[b]), n.factors.min[b] = to_half(ideal.min[b]);
    }
  }
  uint32_t beyond = 0;
  for (int b = 0; b < FB_GGUF_LANES; b++)
    beyond |= (uint32_t)!(fb_max_magnitude(factors.scale[b], factors.min[b]) <= LARGEST_HALF) << b;
  if (spoiled | beyond)
    __atomic_fetch_or(job->flag, spoiled ? FB_NOT_FINITE : FB_BEYOND_SCALES, __ATOMIC_RELAXED);
  const grid stored = product(&n);
  store_codes(job, &in, &stored, first, count);
  store_scales(w, FB_SCALES, FB_NESTED_SCALES, n.integers.scale, n.factors.scale, first, count,
               spoiled | beyond);
  if (w->format.mins)
    store_scales(w, FB_MINS, FB_NESTED_MINS, n.integers.min, n.factors.min, first, count, 0);
}

void FB_NAMED(fb_encode_gguf)(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_gguf_job job = *(const fb_gguf_job*)argument; /* a copy, which no store aliases */
  const int64_t total = fb_block_count(&job.weight);
  for (int64_t first = begin * FB_GGUF_LANES; first < end * FB_GGUF_LANES; first += FB_GGUF_LANES)
    encode_blocks(&job, first, (int)fb_min(FB_GGUF_LANES, total - first));
}
