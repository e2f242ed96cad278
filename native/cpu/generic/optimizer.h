/* The kernel of optimizer.h. A block goes through a few short loops, over buffers that stay in the
 * first-level cache: decode, update, encode. Each loop then keeps its constants in registers, and
 * only the middle one depends on the rule. */
#include "common/optimizer_rule.h"
#include "cpu/floats.h"
#include "cpu/optimizer.h"

enum { BLOCK = FB_STATE_BLOCKSIZE, LINE = 64, BLOCKS_AHEAD = 2 };

#define LOAD(array, index) fb_vload(array, index, FB_FLOAT32)
#define STORE(array, index, value) fb_vstore(array, index, value, FB_FLOAT32)

/* Within a decade of n levels, level = slope * k + offset, where k runs from n to 2n - 1. The
 * exponent of k picks the decade, so decoding needs no gather. The results are within 1e-6 of the
 * maps. The eighth entries serve the levels outside the decades: 1, and the unsigned map's 0. */
#define SLOPE(top, n) (float)(0.9 * top / n)
#define OFFSET(top, n) (float)(top * (0.45 / n - 0.8))
#define SIGNED_DECADES(f, other) \
  {f(1e-5, 2), f(1e-4, 4), f(1e-3, 8), f(1e-2, 16), f(0.1, 32), f(1.0, 64), other, f(1e-6, 1)}
#define UNSIGNED_DECADES(f, other) \
  {f(1e-6, 2), f(1e-5, 4), f(1e-4, 8), f(1e-3, 16), f(1e-2, 32), f(0.1, 64), f(1.0, 128), other}

static const float slopes[2][8] = {UNSIGNED_DECADES(SLOPE, 1 / 255.0f), SIGNED_DECADES(SLOPE, 0)};
static const float offsets[2][8] = {UNSIGNED_DECADES(OFFSET, -1 / 255.0f),
                                    SIGNED_DECADES(OFFSET, 1)};
static const float decades[8] = {FB_DECADE_TABLE};

FB_SPECIALISED void decode_as(const uint8_t* codes, float scale, float* state, bool is_signed) {
  const fb_octet slope = fb_voctet(slopes[is_signed]), offset = fb_voctet(offsets[is_signed]);
  for (int i = 0; i < BLOCK; i += FB_LANES) {
    const fb_vector signed_k =
        fb_vfrom_integers(fb_vload_codes(codes + i) - (is_signed ? FB_SIGNED_ZERO_CODE : -1u));
    const fb_vector k = is_signed ? fb_vabs(signed_k) : signed_k;
    const fb_words decade = fb_vbits(k) >> 23;
    fb_vector level = fb_vfma(fb_vpick(slope, decade), k, fb_vpick(offset, decade));
    if (is_signed) level = level * fb_vmin(fb_vmax(signed_k, fb_vset(-1)), fb_vset(1));
    STORE(state, i, level * scale);
  }
}

FB_SPECIALISED float encode_as(const float* state, fb_vector largest, uint8_t* codes, int slot,
                               uint32_t first, uint32_t step, bool is_signed) {
  const float scale = fb_state_scale(fb_vlargest(largest), is_signed);
  const fb_vector factor = fb_state_factor(scale);
  const fb_octet table = fb_voctet(decades);
  const fb_words lanes = fb_vcount_from(first);
  fb_words noise = fb_state_noise(slot, lanes, step);
  const fb_words stride = fb_state_noise(slot, lanes + (uint32_t)FB_LANES, step) - noise;
  for (int i = 0; i < BLOCK; i += FB_LANES, noise += stride)
    fb_vstore_codes(codes + i, fb_encode_state(LOAD(state, i), factor, is_signed, noise, table));
  return scale;
}

/* One block in float32: the caller's own arrays where they are that already, else buffers. */
typedef struct block {
  float* p;
  const float* g;
  float* states[FB_SLOTS];
  fb_vector largest[FB_SLOTS];
  const char* next_p; /* what to fetch meanwhile */
  const char* next_g;
} block;

FB_SPECIALISED void update_as(block* b, const fb_coefficients* coefficients, fb_norms* sums,
                              fb_rule rule, int slots) {
  const fb_coefficients c = *coefficients;
  const block at = *b;
  const fb_vector zero = fb_vset(0);
  fb_vector largest[FB_SLOTS] = {zero, zero, zero}, values = zero, direction = zero;
  for (int i = 0; i < BLOCK; i += FB_LANES) {
    fb_vector state[FB_SLOTS];
    FB_UNROLL
    for (int s = 0; s < FB_SLOTS; s++) state[s] = slots >> s & 1 ? LOAD(at.states[s], i) : zero;
    fb_prefetch(at.next_p, i * sizeof(float));
    fb_prefetch(at.next_g, i * sizeof(float));
    const fb_vector p = LOAD(at.p, i);
    const fb_vector next = fb_update(rule, slots, &c, p, LOAD(at.g, i), state, sums ? zero : p);
    if (sums) {
      values = fb_vfma(p, p, values), direction = fb_vfma(next, next, direction);
      continue;
    }
    STORE(at.p, i, next);
    FB_UNROLL
    for (int s = 0; s < FB_SLOTS; s++) {
      if (!(slots >> s & 1)) continue;
      STORE(at.states[s], i, state[s]);
      largest[s] = fb_vmax_magnitude(largest[s], state[s]);
    }
  }
  if (sums) sums->values += fb_vsum(values), sums->direction += fb_vsum(direction);
  for (int s = 0; s < FB_SLOTS; s++) b->largest[s] = largest[s];
}

static __attribute__((noinline)) void update_block(block* b, const fb_update_run* run) {
  enum { BOTH = FB_FIRST | FB_SECOND, ALL = BOTH | FB_EXTRA };
  const fb_coefficients* c = run->coefficients;
  const fb_rule rule = run->optimizer->rule;
  const int slots = run->optimizer->slots;
  if (run->sums && rule == FB_ADAM)
    update_as(b, c, run->sums, FB_ADAM, BOTH | (slots & FB_EXTRA));
  else if (run->sums)
    update_as(b, c, run->sums, FB_SGD, slots & FB_FIRST);
  else if (rule == FB_ADAM && slots == BOTH)
    update_as(b, c, 0, FB_ADAM, BOTH);
  else if (rule == FB_ADAM)
    update_as(b, c, 0, FB_ADAM, ALL);
  else if (rule == FB_ADEMAMIX)
    update_as(b, c, 0, FB_ADEMAMIX, ALL);
  else if (rule == FB_LION)
    update_as(b, c, 0, FB_LION, FB_FIRST);
  else if (rule == FB_SGD)
    update_as(b, c, 0, FB_SGD, slots & FB_FIRST);
  else /* Adagrad is RMSprop with other coefficients */
    update_as(b, c, 0, FB_RMSPROP, slots | FB_SECOND);
}

static float* as_floats(void* array, fb_dtype dtype, float* buffer) {
  if (dtype == FB_FLOAT32) return array;
  FB_NAMED(fb_floats).widen(array, buffer, BLOCK, dtype);
  return buffer;
}

static void store_values(const fb_update_run* run, int64_t first, float* p) {
  const fb_dtype dtype = run->parameter.dtype;
  const uint32_t key = run->coefficients->rounding_key;
  if (dtype == FB_FLOAT32) return;
  for (int i = 0; key && dtype == FB_BFLOAT16 && i < BLOCK; i += FB_LANES)
    STORE(p, i, fb_round_at_random(LOAD(p, i), fb_vcount_from(run->first + first + i), key));
  FB_NAMED(fb_floats).narrow(p, 0, fb_at((void*)run->parameter.values, first, dtype), BLOCK, dtype);
}

void FB_NAMED(fb_update)(const fb_update_run* run) {
  _Alignas(LINE) float p[BLOCK], g[BLOCK], states[FB_SLOTS][BLOCK];
  const fb_parameter* t = &run->parameter;
  const fb_rule rule = run->optimizer->rule;
  const int slots = run->optimizer->slots, coded = fb_has_8bit_state(t, slots) ? slots : 0;
  for (int64_t first = 0; first < t->count; first += BLOCK) {
    block b;
    b.p = as_floats(fb_at((void*)t->values, first, t->dtype), t->dtype, p);
    b.g = as_floats(fb_at((void*)t->gradient, first, t->gradient_dtype), t->gradient_dtype, g);
    const int64_t next = first + BLOCKS_AHEAD * BLOCK;
    b.next_p = (const char*)(t->values + next * fb_dtype_bytes(t->dtype));
    b.next_g = (const char*)(t->gradient + next * fb_dtype_bytes(t->gradient_dtype));
    for (int s = 0; s < FB_SLOTS; s++) {
      b.states[s] = coded ? states[s] : (float*)(t->states[s] + first * sizeof(float));
      if (!(coded >> s & 1)) continue;
      const uint8_t* codes = (const uint8_t*)t->states[s] + first;
      const float scale = ((const float*)t->scales[s])[first / BLOCK];
      for (int line = 0; line < BLOCK; line += LINE)
        fb_prefetch(codes, BLOCKS_AHEAD * BLOCK + line);
      fb_slot_is_signed(rule, s) ? decode_as(codes, scale, states[s], true)
                                 : decode_as(codes, scale, states[s], false);
    }
    update_block(&b, run);
    if (run->sums) continue;
    store_values(run, first, b.p);
    for (int s = 0; s < FB_SLOTS; s++) {
      if (!(coded >> s & 1)) continue;
      uint8_t* codes = (uint8_t*)t->states[s] + first;
      const uint32_t index = run->first + (uint32_t)first, step = run->coefficients->step;
      ((float*)t->scales[s])[first / BLOCK] =
          fb_slot_is_signed(rule, s)
              ? encode_as(states[s], b.largest[s], codes, s, index, step, true)
              : encode_as(states[s], b.largest[s], codes, s, index, step, false);
    }
  }
}
