/* A step of the short convolution, with channels along the vectors, and the recurrence of one head,
 * whose state stays in the cache from token to token. */

enum { TAPS = FB_MOST_TAPS };

static bool is_in_fours(const fb_strided* array) {
  return array->strides[2] == TAPS && array->strides[3] == 1;
}

/* The sequence whose state this one starts from. */
static int64_t source_of(int64_t sequence, bool consecutive) {
  return consecutive && sequence ? sequence - 1 : sequence;
}

/* The usual decode step, in which the weights and the state are each one run. */
static void convolve_fours(const fb_convolution* c, int64_t sequence, int64_t first, int64_t count,
                           float* scratch) {
  float* restrict weights = scratch, * restrict window = weights + TAPS * count;
  float* restrict x = window + TAPS * count, * restrict out = x + count;
  const int64_t state = fb_offset_of(&c->state, 0, sequence, first, 0);
  read_strided(&c->weight, first * TAPS, 1, TAPS * count, weights);
  const int64_t before = fb_offset_of(&c->state, 0, source_of(sequence, c->consecutive), first, 0);
  read_strided(&c->state, before + 1, 1, TAPS * count - 1, window);
  read_strided(&c->x, fb_offset_of(&c->x, 0, sequence, first, 0), c->x.strides[2], count, x);
  memset(out, 0, (size_t)count * sizeof(float));
  if (c->bias.address)
    read_strided(&c->bias, first * c->bias.strides[3], c->bias.strides[3], count, out);
  for (int64_t i = 0; i < count; i++) window[TAPS * i + TAPS - 1] = x[i];
  for (int64_t i = 0; i < count; i++) {
    const float *w = weights + TAPS * i, *input = window + TAPS * i;
    out[i] = out[i] + w[0] * input[0] + w[1] * input[1] + w[2] * input[2] + w[3] * input[3];
  }
  apply_function(c->function, out, count);
  write_strided(&c->out, fb_offset_of(&c->out, 0, sequence, first, 0), c->out.strides[2], count,
                out);
  write_strided(&c->state, state, 1, TAPS * count, window);
}

static void convolve(const fb_convolution* c, int64_t sequence, int64_t first, int64_t count,
                     float* scratch) {
  if (c->taps == TAPS && c->kept == TAPS && is_in_fours(&c->weight) && is_in_fours(&c->state)) {
    convolve_fours(c, sequence, first, count, scratch);
    return;
  }
  float *weights = scratch, *out = weights + 2 * TAPS * count;
  float* inputs[TAPS]; /* oldest first; the last is the token's own */
  memset(scratch, 0, (2 * TAPS + 1) * (size_t)count * sizeof(float));
  for (int tap = 0; tap < TAPS; tap++) {
    const int given = tap - (TAPS - c->taps), kept = tap + 1 - (TAPS - c->kept);
    inputs[tap] = weights + (TAPS + tap) * count;
    if (given >= 0)
      read_strided(&c->weight, fb_offset_of(&c->weight, 0, 0, first, given), c->weight.strides[2],
                   count, weights + tap * count);
    if (kept >= 0 && kept < c->kept)
      read_strided(&c->state,
                   fb_offset_of(&c->state, 0, source_of(sequence, c->consecutive), first, kept),
                   c->state.strides[2], count, inputs[tap]);
  }
  if (c->bias.address)
    read_strided(&c->bias, first * c->bias.strides[3], c->bias.strides[3], count, out);
  read_strided(&c->x, fb_offset_of(&c->x, 0, sequence, first, 0), c->x.strides[2], count,
               inputs[TAPS - 1]);
  for (int tap = TAPS - c->taps; tap < TAPS; tap++)
    for (int64_t i = 0; i < count; i++) out[i] += weights[tap * count + i] * inputs[tap][i];
  apply_function(c->function, out, count);
  write_strided(&c->out, fb_offset_of(&c->out, 0, sequence, first, 0), c->out.strides[2], count,
                out);
  for (int kept = 0; kept < c->kept; kept++)
    write_strided(&c->state, fb_offset_of(&c->state, 0, sequence, first, kept), c->state.strides[2],
                  count, inputs[TAPS - c->kept + kept]);
}

static float element_or(const fb_strided* array, int64_t sequence, int64_t token, int64_t head,
                        float otherwise) {
  return array->address ? element_of(array, fb_offset_of(array, 0, sequence, token, head))
                        : otherwise;
}

static bool is_float_matrix(const fb_recurrence* r, const fb_strided* state) {
  return state->address && state->element == FB_FLOAT32 && state->strides[3] == 1 &&
         state->strides[2] == r->value_size;
}

static void recur(const fb_recurrence* r, int64_t sequence, int64_t head, float* scratch) {
  const int64_t rows = r->key_size, cols = r->value_size;
  const int64_t key_head = head / (r->heads / r->key_heads);
  const fb_strided *first = &r->first_state, *last = &r->last_state;
  const int64_t from = fb_offset_of(first, source_of(sequence, r->consecutive), head, 0, 0);
  const int64_t to = fb_offset_of(last, sequence, head, 0, 0);
  float *k = scratch, *q = k + rows, *delta = q + rows, *out = delta + cols, *v = out + cols;
  float* state = is_float_matrix(r, last) ? (float*)last->address + to : v + cols;
  if (!first->address)
    memset(state, 0, (size_t)(rows * cols) * sizeof(float));
  else if (first->strides[2] == 1 && !is_float_matrix(r, first))
    FB_NAMED(fb_floats).transpose(fb_at((void*)first->address, from, (fb_dtype)first->element),
                                  first->strides[3], state, cols, cols, rows,
                                  (fb_dtype)first->element);
  else if (!is_float_matrix(r, first) || (float*)first->address + from != state)
    for (int64_t row = 0; row < rows; row++)
      read_strided(first, from + row * first->strides[2], first->strides[3], cols,
                   state + row * cols);

  const float bias = element_or(&r->step_bias, 0, 0, head, 0);
  const float rate = element_or(&r->rate, 0, 0, head, 1),
              skip = element_or(&r->skip, 0, 0, head, 0);
  for (int64_t t = 0; t < r->tokens; t++) {
    read_strided(&r->k, fb_offset_of(&r->k, sequence, t, key_head, 0), r->k.strides[3], rows, k);
    read_strided(&r->q, fb_offset_of(&r->q, sequence, t, key_head, 0), r->q.strides[3], rows, q);
    read_strided(&r->v, fb_offset_of(&r->v, sequence, t, head, 0), r->v.strides[3], cols, v);
    for (float* x = k; x <= q; x += rows) {
      const float squares = r->normalizes ? mean_product(x, x, rows) * (float)rows : 0;
      const float factor =
          (x == q ? r->q_scale : 1) / (r->normalizes ? sqrtf(squares + FB_UNIT_NORM_EPS) : 1);
      for (int64_t i = 0; i < rows; i++) x[i] *= factor;
    }
    const fb_gates gates = fb_gates_of(r, element_or(&r->step, sequence, t, head, 0) + bias, rate,
                                       element_or(&r->beta, sequence, t, head, 0));
    /* One pass gives the old state's answers to both k and q. */
    const fb_rows matrix = {state, rows, cols, cols};
    const float overlap = mean_product(k, q, rows) * (float)rows;
    memset(delta, 0, 2 * (size_t)cols * sizeof(float));
    weigh(&matrix, k, 2, delta, FB_FLOAT32);
    for (int64_t i = 0; i < cols; i++) {
      delta[i] = gates.gain * v[i] - gates.feedback * delta[i];
      out[i] = gates.decay * out[i] + overlap * delta[i] + skip * v[i];
    }
    for (int64_t row = 0; row < rows; row++) {
      float* restrict line = state + row * cols, key = k[row];
      for (int64_t i = 0; i < cols; i++) line[i] = gates.decay * line[i] + key * delta[i];
    }
    write_strided(&r->out, fb_offset_of(&r->out, sequence, t, head, 0), r->out.strides[3], cols,
                  out);
  }

  if (is_float_matrix(r, last)) return;
  if (last->element == FB_FLOAT32 && last->strides[2] == 1)
    FB_NAMED(fb_floats).transpose(state, cols, (float*)last->address + to, last->strides[3], rows,
                                  cols, FB_FLOAT32);
  else
    for (int64_t row = 0; row < rows; row++)
      write_strided(last, to + row * last->strides[2], last->strides[3], cols, state + row * cols);
}

/* A token's decays are worked out for all the heads at once. */
static void scan(const fb_recurrence* r, int64_t sequence, int64_t head, int64_t heads,
                 float* scratch) {
  const int64_t keys = r->key_size, size = heads * keys;
  float* restrict state = scratch, * restrict rates = state + size, * restrict decays = rates + size;
  float *k = decays + size, *q = k + keys, *steps = q + keys, *biases = steps + heads;
  float *skips = biases + heads, *v = skips + heads;
  const fb_strided *first = &r->first_state, *last = &r->last_state;
  for (int64_t h = 0; h < heads; h++) {
    read_strided(&r->rate, fb_offset_of(&r->rate, 0, 0, head + h, 0), r->rate.strides[3], keys,
                 rates + h * keys);
    if (first->address)
      read_strided(first, fb_offset_of(first, source_of(sequence, r->consecutive), head + h, 0, 0),
                   first->strides[2], keys, state + h * keys);
    biases[h] = element_or(&r->step_bias, 0, 0, head + h, 0);
    skips[h] = element_or(&r->skip, 0, 0, head + h, 0);
  }
  if (!first->address) memset(state, 0, (size_t)size * sizeof(float));
  if (r->rate_is_log) apply_function(FB_EXP, rates, size);
  for (int64_t t = 0; t < r->tokens; t++) {
    read_strided(&r->k, fb_offset_of(&r->k, sequence, t, 0, 0), r->k.strides[3], keys, k);
    read_strided(&r->q, fb_offset_of(&r->q, sequence, t, 0, 0), r->q.strides[3], keys, q);
    read_strided(&r->v, fb_offset_of(&r->v, sequence, t, head, 0), r->v.strides[2], heads, v);
    read_strided(&r->step, fb_offset_of(&r->step, 0, sequence, t, head), r->step.strides[3], heads,
                 steps);
    for (int64_t h = 0; h < heads; h++) {
      steps[h] = fb_step_of(r, steps[h] + biases[h]);
      const float factor = r->rate_is_log ? -steps[h] : steps[h];
      for (int64_t i = h * keys; i < (h + 1) * keys; i++) decays[i] = factor * rates[i];
    }
    apply_function(FB_EXP, decays, size);
    for (int64_t h = 0; h < heads; h++) {
      const float input = steps[h] * v[h];
      for (int64_t i = 0, at = h * keys; i < keys; i++, at++)
        state[at] = state[at] * decays[at] + input * k[i];
      v[h] = r->q_scale * mean_product(state + h * keys, q, keys) * (float)keys + skips[h] * v[h];
    }
    write_strided(&r->out, fb_offset_of(&r->out, sequence, t, head, 0), r->out.strides[2], heads,
                  v);
  }
  for (int64_t h = 0; h < heads; h++)
    write_strided(last, fb_offset_of(last, sequence, head + h, 0, 0), last->strides[2], keys,
                  state + h * keys);
}
