/* The gated delta rule of one head, by chunks of tokens, so that nearly all its work is GEMM.
 *
 * A chunk begins with the state S. With G[i][j] the decay from token j to token i, `since` the
 * decay from the chunk's start and `until` the decay to its end:
 *   R = V - since K S                 A = beta G K K^T, below the diagonal
 *   (I + A) U = beta R                P = G Q K^T, up to the diagonal
 *   out = since Q S + P U             S' = since[last] S + (until K)^T U
 * Decays are multiplied, not subtracted as logarithms, so a packed sequence starts with one of 0.
 *
 * All matrices are float32 in scratch, padded with zeros to whole tiles. The backward pass takes
 * the intervals from the last: it computes an interval's chunks again, and then walks them back. */

enum {
  CHUNK = FB_RULE_CHUNK,
  SQUARE = CHUNK * CHUNK,
  GEMM_ROWS = FB_LANES == 8 ? 4 : 8, /* AVX2 has half the registers */
  GEMM_COLS = 2 * FB_LANES
};

/* The left operand of a GEMM. Its elements are broadcast, so it may lie either way. */
typedef struct left_matrix {
  const float* first;
  int64_t row_stride, col_stride;
} left_matrix;

static left_matrix as_is(const float* a, int64_t cols) { return (left_matrix){a, cols, 1}; }
static left_matrix turned(const float* a, int64_t cols) { return (left_matrix){a, 1, cols}; }

/* c (m, n) = keep * c + a (m, k) @ b (k, n). If `keep` is 0, c is not read. */
static void gemm(left_matrix a, const float* b, float keep, float* c, int64_t m, int64_t n,
                 int64_t k) {
  for (int64_t col = 0; col < n; col += GEMM_COLS)
    for (int64_t row = 0; row < m; row += GEMM_ROWS) {
      float* to = c + row * n + col;
      const float *left = a.first + row * a.row_stride, *right = b + col;
      fb_vector sums[2 * GEMM_ROWS];
      FB_UNROLL
      for (int at = 0; at < 2 * GEMM_ROWS; at++)
        sums[at] = keep == 0 ? fb_vset(0)
                             : fb_vmul(fb_vset(keep), LOAD(to, at / 2 * n + at % 2 * FB_LANES));
      for (int64_t i = 0; i < k; i++, left += a.col_stride, right += n) {
        const fb_vector pair[2] = {LOAD(right, 0), LOAD(right, FB_LANES)};
        FB_UNROLL
        for (int at = 0; at < 2 * GEMM_ROWS; at++)
          sums[at] = fb_vfma(fb_vset(left[at / 2 * a.row_stride]), pair[at % 2], sums[at]);
      }
      FB_UNROLL
      for (int at = 0; at < 2 * GEMM_ROWS; at++)
        STORE(to, at / 2 * n + at % 2 * FB_LANES, sums[at]);
    }
}

static const float* transposed(const float* from, int64_t rows, int64_t cols, float* to) {
  FB_NAMED(fb_floats).transpose(from, cols, to, rows, rows, cols, FB_FLOAT32);
  return to;
}

static float* scale_rows(const float* from, const float* factors, int64_t cols, float* to) {
  for (int i = 0; i < CHUNK; i++) {
    const fb_vector factor = fb_vset(factors[i]);
    for (int64_t at = i * cols; at < (i + 1) * cols; at += FB_LANES)
      STORE(to, at, fb_vmul(LOAD(from, at), factor));
  }
  return to;
}

static float dot(const float* a, const float* b, int64_t count) {
  return mean_product(a, b, count) * (float)count;
}

/* A decay that no longer shows in any sum, before it leads to subnormals, which are slow. */
static float flushed(float decay) { return decay < 0x1p-48f ? 0 : decay; }

typedef struct rule_head {
  const fb_delta_rule* rule;
  const fb_recurrence* r;
  int64_t sequence, head, keys, values; /* the last two are padded sizes */
  float* spare;                         /* the scratch that is still free */
} rule_head;

static float* take(rule_head* h, int64_t count) { return (h->spare += count) - count; }

static rule_head head_of(const fb_delta_rule* rule, int64_t sequence, int64_t head, float* spare) {
  const fb_recurrence* r = &rule->recurrence;
  return (rule_head){
      rule, r, sequence, head, fb_rule_padded(r->key_size), fb_rule_padded(r->value_size), spare};
}

typedef struct chunk {
  int64_t first, count; /* of its tokens */
  float beta[CHUNK], since[CHUNK], until[CHUNK];
  float q_factors[CHUNK], k_factors[CHUNK];       /* by which q and k were normalised */
  float *q, *k, *residual, *u, *decays, *kk, *qk; /* the last two are times the decays */
} chunk;

static void place_chunk(rule_head* h, chunk* c) {
  c->q = take(h, CHUNK * h->keys), c->k = take(h, CHUNK * h->keys);
  c->residual = take(h, CHUNK * h->values), c->u = take(h, CHUNK * h->values);
  c->decays = take(h, SQUARE), c->kk = take(h, SQUARE), c->qk = take(h, SQUARE);
}

static void read_tokens(const rule_head* h, const chunk* c, const fb_strided* array, int64_t head,
                        int64_t size, float* to) {
  const int64_t cols = fb_rule_padded(size);
  if (cols != size || c->count < CHUNK) memset(to, 0, (size_t)(CHUNK * cols) * sizeof(float));
  for (int64_t i = 0; i < c->count; i++)
    read_strided(array, fb_offset_of(array, h->sequence, c->first + i, head, 0), array->strides[3],
                 size, to + i * cols);
}

static void write_tokens(const rule_head* h, const chunk* c, const fb_strided* array, int64_t size,
                         const float* from) {
  for (int64_t i = 0; i < c->count; i++)
    write_strided(array, fb_offset_of(array, h->sequence, c->first + i, h->head, 0),
                  array->strides[3], size, from + i * fb_rule_padded(size));
}

/* From zeros, if the array is null. */
static void read_state(const rule_head* h, const fb_strided* array, float* to) {
  memset(to, 0, (size_t)(h->keys * h->values) * sizeof(float));
  for (int64_t row = 0; array->address && row < h->r->key_size; row++)
    read_strided(array, fb_offset_of(array, h->sequence, h->head, row, 0), array->strides[3],
                 h->r->value_size, to + row * h->values);
}

static void write_state(const rule_head* h, const fb_strided* array, const float* from) {
  for (int64_t row = 0; array->address && row < h->r->key_size; row++)
    write_strided(array, fb_offset_of(array, h->sequence, h->head, row, 0), array->strides[3],
                  h->r->value_size, from + row * h->values);
}

/* This head's state before the interval that begins at a token. */
static fb_strided kept_state(const rule_head* h, int64_t token) {
  const fb_recurrence* r = h->r;
  const int64_t intervals = fb_ceil_div(r->tokens, FB_STATE_INTERVAL);
  const int64_t index = (h->sequence * r->heads + h->head) * intervals + token / FB_STATE_INTERVAL;
  const uintptr_t offset = (uintptr_t)(index * r->key_size * r->value_size) * sizeof(float);
  const uintptr_t states = h->rule->states;
  return (fb_strided){states ? states + offset : 0, FB_FLOAT32, {0, 0, r->value_size, 1}};
}

static void read_keys(const rule_head* h, const chunk* c, const fb_strided* array, float scale,
                      float* factors, float* to) {
  read_tokens(h, c, array, h->head / (h->r->heads / h->r->key_heads), h->r->key_size, to);
  float scaled[CHUNK];
  for (int i = 0; i < CHUNK; i++) {
    const float* x = to + i * h->keys;
    factors[i] = h->r->normalizes ? 1 / sqrtf(dot(x, x, h->keys) + FB_UNIT_NORM_EPS) : 1;
    scaled[i] = factors[i] * scale;
  }
  scale_rows(to, scaled, h->keys, to);
}

/* A token past the end neither decays the state nor writes to it. */
static void read_gates(const rule_head* h, chunk* c) {
  const fb_recurrence* r = h->r;
  const uint8_t* starts = (const uint8_t*)h->rule->starts;
  const float bias = element_or(&r->step_bias, 0, 0, h->head, 0);
  const float rate = element_or(&r->rate, 0, 0, h->head, 1);
  for (int i = 0; i < CHUNK; i++) {
    const int64_t t = c->first + i;
    fb_gates gates = {.decay = 1};
    if (i < c->count) {
      gates = fb_gates_of(r, element_or(&r->step, h->sequence, t, h->head, 0) + bias, rate,
                          element_or(&r->beta, h->sequence, t, h->head, 0));
      if (starts && starts[h->sequence * r->tokens + t]) gates.decay = 0;
    }
    const float decay = flushed(gates.decay);
    float* row = c->decays + i * CHUNK;
    for (int j = 0; j < CHUNK; j++) row[j] = i ? flushed(row[j - CHUNK] * decay) : 0;
    row[i] = 1;
    c->beta[i] = gates.gain, c->since[i] = flushed(decay * (i ? c->since[i - 1] : 1));
  }
  memcpy(c->until, c->decays + SQUARE - CHUNK, sizeof c->until);
}

/* Fills a chunk, from the state that it begins with. */
static void solve_chunk(rule_head h, chunk* c, int64_t first, const float* state) {
  const int64_t keys = h.keys, values = h.values;
  c->first = first, c->count = fb_min(CHUNK, h.r->tokens - first);
  read_keys(&h, c, &h.r->q, h.r->q_scale, c->q_factors, c->q);
  read_keys(&h, c, &h.r->k, 1, c->k_factors, c->k);
  read_tokens(&h, c, &h.r->v, h.head, h.r->value_size, c->residual);
  read_gates(&h, c);
  const float* columns = transposed(c->k, CHUNK, keys, take(&h, CHUNK * keys));
  gemm(as_is(c->k, keys), columns, 0, c->kk, CHUNK, CHUNK, keys);
  gemm(as_is(c->q, keys), columns, 0, c->qk, CHUNK, CHUNK, keys);
  for (int at = 0; at < SQUARE; at++) c->kk[at] *= c->decays[at], c->qk[at] *= c->decays[at];
  gemm(as_is(c->k, keys), state, 0, c->u, CHUNK, values, keys);
  for (int i = 0; i < CHUNK; i++) {
    float* restrict u = c->u + i * values, * restrict residual = c->residual + i * values;
    const float beta = c->beta[i], since = c->since[i];
    for (int64_t d = 0; d < values; d++) u[d] = beta * (residual[d] -= since * u[d]);
    float weights[CHUNK];
    for (int j = 0; j < CHUNK; j++) weights[j] = -beta * c->kk[i * CHUNK + j];
    weigh(&(fb_rows){c->u, i, values, values}, weights, 1, u, FB_FLOAT32);
  }
}

static void advance_state(rule_head h, const chunk* c, float* state) {
  const float* k = scale_rows(c->k, c->until, h.keys, take(&h, CHUNK * h.keys));
  gemm(turned(k, h.keys), c->u, c->since[CHUNK - 1], state, h.keys, h.values, CHUNK);
}

static void delta_rule(const fb_delta_rule* rule, int64_t sequence, int64_t head, float* scratch) {
  rule_head h = head_of(rule, sequence, head, scratch);
  float *state = take(&h, h.keys * h.values), *out = take(&h, CHUNK * h.values);
  chunk c;
  place_chunk(&h, &c);
  read_state(&h, &h.r->first_state, state);
  for (int64_t first = 0; first < h.r->tokens; first += CHUNK) {
    const fb_strided kept = kept_state(&h, first);
    if (first % FB_STATE_INTERVAL == 0) write_state(&h, &kept, state);
    solve_chunk(h, &c, first, state);
    gemm(as_is(scale_rows(c.q, c.since, h.keys, c.q), h.keys), state, 0, out, CHUNK, h.values,
         h.keys);
    gemm(as_is(c.qk, CHUNK), c.u, 1, out, CHUNK, h.values, CHUNK);
    write_tokens(&h, &c, &h.r->out, h.r->value_size, out);
    advance_state(h, &c, state);
  }
  write_state(&h, &h.r->last_state, state);
}

/* From the gradient of x, which is `scale` times a normalised row, to that of the row as given. */
static void write_key_gradients(const rule_head* h, const chunk* c, const fb_strided* array,
                                const float* x, const float* factors, float scale, float* grad) {
  for (int64_t i = 0, keys = h->keys; i < c->count; i++) {
    float* restrict row = grad + i * keys;
    const float along = h->r->normalizes ? dot(row, x + i * keys, keys) / (scale * scale) : 0;
    const float factor = factors[i] * scale;
    for (int64_t d = 0; d < keys; d++) row[d] = factor * (row[d] - along * x[i * keys + d]);
  }
  write_tokens(h, c, array, h->r->key_size, grad);
}

static void write_gates(const rule_head* h, const chunk* c, const fb_strided* array,
                        const float* from) {
  for (int64_t i = 0; i < c->count; i++)
    write_strided(array, fb_offset_of(array, 0, h->sequence, c->first + i, h->head), 0, 1,
                  from + i);
}

/* `grad_state` goes from the chunk's end to its start. */
static void chunk_backward(rule_head h, const chunk* c, const float* state, float* grad_state) {
  const int64_t keys = h.keys, values = h.values;
  float *grad_out = take(&h, CHUNK * values), *w = take(&h, CHUNK * values);
  float *grad_q = take(&h, CHUNK * keys), *grad_k = take(&h, CHUNK * keys);
  float *rows = take(&h, CHUNK * keys), *columns = take(&h, keys * values);
  float *grad_qk = take(&h, SQUARE), *grad_kk = take(&h, SQUARE);
  float grad_beta[CHUNK], grad_step[CHUNK] = {0}, negated[CHUNK];

  /* w is the gradient of beta R, and then of R and V. */
  read_tokens(&h, c, &h.r->out, h.head, h.r->value_size, grad_out);
  gemm(as_is(scale_rows(c->k, c->until, keys, rows), keys), grad_state, 0, w, CHUNK, values, keys);
  gemm(turned(c->qk, CHUNK), grad_out, 1, w, CHUNK, values, CHUNK);
  for (int j = CHUNK - 1; j >= 0; j--) {
    float weights[CHUNK];
    for (int i = j + 1; i < CHUNK; i++) weights[i - j - 1] = -c->beta[i] * c->kk[i * CHUNK + j];
    const fb_rows later = {w + (j + 1) * values, CHUNK - 1 - j, values, values};
    weigh(&later, weights, 1, w + j * values, FB_FLOAT32);
    grad_beta[j] = dot(w + j * values, c->residual + j * values, values);
  }
  transposed(c->u, CHUNK, values, columns);
  gemm(as_is(grad_out, values), columns, 0, grad_qk, CHUNK, CHUNK, values);
  gemm(as_is(w, values), columns, 0, grad_kk, CHUNK, CHUNK, values);
  write_tokens(&h, c, &h.rule->grad_v, h.r->value_size, scale_rows(w, c->beta, values, w));

  /* A token's step is in every decay that spans it. Summing just those cancels nothing. */
  for (int i = 0; i < CHUNK; i++) {
    float spanning = 0;
    for (int j = 0, at = i * CHUNK; j < i; j++, at++) {
      const float through_a = -grad_kk[at] * c->kk[at];
      grad_beta[i] += through_a;
      grad_step[j + 1] += spanning += grad_qk[at] * c->qk[at] + c->beta[i] * through_a;
      grad_kk[j * CHUNK + i] = grad_kk[at] *= -c->beta[i] * c->decays[at];
    }
    grad_kk[i * CHUNK + i] = 0, negated[i] = -c->since[i];
  }
  for (int at = 0; at < SQUARE; at++) grad_qk[at] *= c->decays[at];

  transposed(state, keys, values, columns);
  gemm(as_is(grad_out, values), columns, 0, grad_q, CHUNK, keys, values);
  gemm(as_is(w, values), columns, 0, grad_k, CHUNK, keys, values);
  scale_rows(grad_q, c->since, keys, grad_q), scale_rows(grad_k, negated, keys, grad_k);
  gemm(as_is(c->u, values), transposed(grad_state, keys, values, columns), 0, rows, CHUNK, keys,
       values);
  scale_rows(rows, c->until, keys, rows);
  float of_since = c->since[CHUNK - 1] * dot(state, grad_state, keys * values), of_until = 0;
  for (int64_t i = 0; i < CHUNK; i++) {
    const int64_t back = CHUNK - 1 - i, at = back * keys;
    of_since += dot(c->q + at, grad_q + at, keys) + dot(c->k + at, grad_k + at, keys);
    grad_step[back] += of_since, grad_step[i] += of_until;
    of_until += dot(c->k + i * keys, rows + i * keys, keys);
  }
  write_gates(&h, c, &h.rule->grad_step, grad_step);
  write_gates(&h, c, &h.rule->grad_beta, grad_beta);

  for (int64_t at = 0; at < CHUNK * keys; at++) grad_k[at] += rows[at];
  gemm(as_is(grad_qk, CHUNK), c->k, 1, grad_q, CHUNK, keys, CHUNK);
  gemm(turned(grad_qk, CHUNK), c->q, 1, grad_k, CHUNK, keys, CHUNK);
  gemm(as_is(grad_kk, CHUNK), c->k, 1, grad_k, CHUNK, keys, CHUNK);
  write_key_gradients(&h, c, &h.rule->grad_q, c->q, c->q_factors, h.r->q_scale, grad_q);
  write_key_gradients(&h, c, &h.rule->grad_k, c->k, c->k_factors, 1, grad_k);

  gemm(turned(scale_rows(c->q, c->since, keys, rows), keys), grad_out, c->since[CHUNK - 1],
       grad_state, keys, values, CHUNK);
  gemm(turned(scale_rows(c->k, negated, keys, rows), keys), w, 1, grad_state, keys, values, CHUNK);
}

static void delta_rule_backward(const fb_delta_rule* rule, int64_t sequence, int64_t head,
                                float* scratch) {
  rule_head h = head_of(rule, sequence, head, scratch);
  const int64_t size = h.keys * h.values, tokens = h.r->tokens;
  float *grad_state = take(&h, size), *states = take(&h, FB_RULE_CHUNKS * size);
  chunk chunks[FB_RULE_CHUNKS];
  for (int i = 0; i < FB_RULE_CHUNKS; i++) place_chunk(&h, chunks + i);
  read_state(&h, &h.r->last_state, grad_state);
  for (int64_t first = (tokens - 1) / FB_STATE_INTERVAL * FB_STATE_INTERVAL; first >= 0;
       first -= FB_STATE_INTERVAL) {
    const int64_t count = fb_min(FB_RULE_CHUNKS, fb_ceil_div(tokens - first, CHUNK));
    const fb_strided kept = kept_state(&h, first);
    read_state(&h, &kept, states);
    for (int64_t i = 0; i < count; i++) {
      float* state = states + i * size;
      if (i) advance_state(h, chunks + i - 1, memcpy(state, state - size, size * sizeof(float)));
      solve_chunk(h, chunks + i, first + i * CHUNK, state);
    }
    for (int64_t i = count - 1; i >= 0; i--)
      chunk_backward(h, chunks + i, states + i * size, grad_state);
  }
  write_state(&h, &rule->grad_first_state, grad_state);
}
