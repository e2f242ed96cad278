/* The short convolution over whole sequences, with channels along the vectors. The last few
 * tokens' inputs, and in the backward pass their gradients, lie in rings of rows. */

typedef struct window {
  const fb_convolution* c;
  const uint8_t* starts;
  int64_t sequence, first, count;
  int reach; /* the tokens that the latest one sees, itself among them */
  float *weights, *bias, *inputs, *sums; /* the first and the third by age and by token */
} window;

static float* ring_row(const window* w, float* ring, int64_t token) {
  return ring + token % TAPS * w->count;
}

static void read_token(const window* w, const fb_strided* array, int64_t token, float* to) {
  read_strided(array, fb_offset_of(array, 0, w->sequence, w->first, token), array->strides[2],
               w->count, to);
}

static void write_token(const window* w, const fb_strided* array, int64_t token, const float* x) {
  write_strided(array, fb_offset_of(array, 0, w->sequence, w->first, token), array->strides[2],
                w->count, x);
}

static void add_product(const float* a, const float* b, int64_t count, float* restrict to) {
  for (int64_t i = 0; i < count; i++) to[i] += a[i] * b[i];
}

static window window_of(const fb_short_convolution* s, int64_t sequence, int64_t first,
                        int64_t count, float* scratch) {
  const fb_convolution* c = &s->convolution;
  float *bias = scratch + TAPS * count, *inputs = bias + count;
  memset(scratch, 0, FB_WINDOW_ROWS * (size_t)count * sizeof(float));
  for (int age = 0; age < c->taps; age++)
    read_strided(&c->weight, fb_offset_of(&c->weight, 0, 0, first, c->taps - 1 - age),
                 c->weight.strides[2], count, scratch + age * count);
  if (c->bias.address)
    read_strided(&c->bias, first * c->bias.strides[3], c->bias.strides[3], count, bias);
  const uint8_t* starts = s->starts ? (const uint8_t*)s->starts + sequence * c->tokens : NULL;
  return (window){c, starts,  sequence, first,  count,
                  0, scratch, bias,     inputs, inputs + TAPS * count};
}

/* Takes in the next token, and leaves its sums. */
static void slide(window* w, int64_t token) {
  w->reach = w->starts && w->starts[token] ? 1 : (int)fb_min(w->reach + 1, w->c->taps);
  read_token(w, &w->c->x, token, ring_row(w, w->inputs, token));
  memcpy(w->sums, w->bias, (size_t)w->count * sizeof(float));
  for (int age = w->reach - 1; age >= 0; age--)
    add_product(w->weights + age * w->count, ring_row(w, w->inputs, token - age), w->count,
                w->sums);
}

static void short_convolve(const fb_short_convolution* s, int64_t sequence, int64_t first,
                           int64_t count, float* scratch) {
  window w = window_of(s, sequence, first, count, scratch);
  for (int64_t token = 0; token < w.c->tokens; token++) {
    slide(&w, token);
    apply_function(w.c->function, w.sums, count);
    write_token(&w, &w.c->out, token, w.sums);
  }
}

static void short_convolve_backward(const fb_short_convolution* s, int64_t sequence, int64_t first,
                                    int64_t count, float* scratch) {
  window w = window_of(s, sequence, first, count, scratch);
  const int64_t taps = w.c->taps, tokens = w.c->tokens;
  float* restrict gradient = w.sums + count;
  float *grad_x = w.sums + 2 * count, *grad_weights = grad_x + TAPS * count;
  float* grad_bias = grad_weights + taps * count;
  for (int64_t token = 0; token < tokens; token++) {
    slide(&w, token);
    read_token(&w, &w.c->out, token, gradient);
    if (w.c->function)
      for (int64_t i = 0; i < count; i++) {
        const float sigmoid = 1 / (1 + whole_exp(-w.sums[i]));
        gradient[i] *= sigmoid * (1 + w.sums[i] * (1 - sigmoid));
      }
    float* own = ring_row(&w, grad_x, token);
    if (token >= TAPS) write_token(&w, &s->grad_x, token - TAPS, own);
    memset(own, 0, (size_t)count * sizeof(float));
    for (int age = 0; age < w.reach; age++)
      add_product(w.weights + age * count, gradient, count, ring_row(&w, grad_x, token - age));
    if (!s->grad_weight) continue;
    for (int age = 0; age < w.reach; age++)
      add_product(ring_row(&w, w.inputs, token - age), gradient, count,
                  grad_weights + (taps - 1 - age) * count);
    for (int64_t i = 0; i < count; i++) grad_bias[i] += gradient[i];
  }
  for (int64_t token = fb_max(0, tokens - TAPS); token < tokens; token++)
    write_token(&w, &s->grad_x, token, ring_row(&w, grad_x, token));
  for (int64_t row = 0; s->grad_weight && row <= taps; row++)
    write_row(s->grad_weight, (sequence * (taps + 1) + row) * w.c->channels + first, count,
              FB_FLOAT32, grad_weights + row * count);
}
