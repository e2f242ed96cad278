/* The interpreter. An instruction is a plain loop over a row of float32, which the compiler
 * vectorises, so decoding one costs nothing beside running it. */

static float element_of(const fb_strided* array, int64_t index) {
  const void* data = (const void*)array->address;
  if (array->element == FB_INT32) return (float)((const int32_t*)data)[index];
  if (array->element == FB_INT64) return (float)((const int64_t*)data)[index];
  if (array->element == FB_BYTE) return ((const uint8_t*)data)[index];
  return fb_load(data, index, (fb_dtype)array->element);
}

FB_SPECIALISED void pick_as(const void* from, int64_t stride, int64_t count, float* to,
                            fb_dtype dtype) {
  for (int64_t i = 0; i < count; i++) to[i] = fb_load(from, i * stride, dtype);
}

FB_SPECIALISED void spread_as(void* to, int64_t stride, int64_t count, const float* from,
                              fb_dtype dtype) {
  for (int64_t i = 0; i < count; i++) fb_store(to, i * stride, from[i], dtype);
}

static void read_strided(const fb_strided* array, int64_t first, int64_t stride, int64_t count,
                         float* to) {
  const fb_dtype dtype = (fb_dtype)array->element;
  if (!stride) {
    const float value = element_of(array, first);
    for (int64_t i = 0; i < count; i++) to[i] = value;
  } else if (array->element > FB_BFLOAT16) {
    for (int64_t i = 0; i < count; i++) to[i] = element_of(array, first + i * stride);
  } else if (stride == 1) {
    read_row(array->address, first, count, dtype, to);
  } else {
    FB_WITH_DTYPE(dtype, pick_as, fb_at((void*)array->address, first, dtype), stride, count, to);
  }
}

static void write_strided(const fb_strided* array, int64_t first, int64_t stride, int64_t count,
                          const float* from) {
  const fb_dtype dtype = (fb_dtype)array->element;
  if (stride <= 1)
    write_row(array->address, first, stride ? count : 1, dtype, from);
  else
    FB_WITH_DTYPE(dtype, spread_as, fb_at((void*)array->address, first, dtype), stride, count,
                  from);
}

/* The square does not saturate: it reaches 0 and infinity where exp does. */
FB_SPECIALISED float whole_exp(float x) {
  const float root = quick_exp(0.5f * x);
  return root * root;
}

static void apply_function(int function, float* x, int64_t count) {
  const float linear = fb_linear_term(function), cubic = fb_cubic_term(function);
  if (function == FB_SIGMOID)
    for (int64_t i = 0; i < count; i++) x[i] = 1 / (1 + whole_exp(-x[i]));
  else if (function == FB_SILU)
    for (int64_t i = 0; i < count; i++) x[i] /= 1 + whole_exp(-x[i]);
  else if (function == FB_GELU_TANH)
    for (int64_t i = 0; i < count; i++)
      x[i] /= 1 + whole_exp(-x[i] * (linear + cubic * x[i] * x[i]));
  else if (function == FB_EXP)
    for (int64_t i = 0; i < count; i++) x[i] = whole_exp(x[i]);
  else if (function == FB_TANH)
    for (int64_t i = 0; i < count; i++) {
      const float s = x[i] * x[i]; /* the series, where the quotient would cancel */
      const float near = x[i] * (1 + s * (-1 / 3.0f + s * (2 / 15.0f - s * (17 / 315.0f))));
      const float far = 1 - 2 / (1 + whole_exp(2 * x[i]));
      x[i] = s < 0.04f ? near : far;
    }
  else if (function)
    for (int64_t i = 0; i < count; i++) x[i] = fb_apply(function, x[i]);
}

#define EACH(value)                                   \
  for (int64_t i = 0; i < count; i++) a[i] = (value); \
  break

static void reduce_row(const fb_instruction* now, float* a, int64_t count) {
  float found = a[0];
  switch (now->opcode) {
    case FB_OP_SUM:
      found = now->constant * row_sum(a, count);
      EACH(found);
    case FB_OP_CENTER:
      found = row_sum(a, count) / (float)count;
      EACH(a[i] - found);
    case FB_OP_NORM:
      found = 1 / sqrtf(mean_product(a, a, count) + now->constant);
      EACH(a[i] * found);
    default:
      for (int64_t i = 1; i < count; i++) found = a[i] > found || a[i] != a[i] ? a[i] : found;
      EACH(found);
  }
}

static void combine_rows(int opcode, float* restrict a, const float* restrict b, int64_t count) {
  switch (opcode) {
    case FB_OP_ADD:
      EACH(a[i] + b[i]);
    case FB_OP_SUB:
      EACH(a[i] - b[i]);
    case FB_OP_SUB_FROM:
      EACH(b[i] - a[i]);
    case FB_OP_MUL:
      EACH(a[i] * b[i]);
    case FB_OP_DIV:
      EACH(a[i] / b[i]);
    case FB_OP_DIV_INTO:
      EACH(b[i] / a[i]);
    case FB_OP_MAX:
      EACH((a[i] > b[i]) | (a[i] != a[i]) ? a[i] : b[i]);
    case FB_OP_MIN:
      EACH((a[i] < b[i]) | (a[i] != a[i]) ? a[i] : b[i]);
    default:
      EACH(b[i]);
  }
}

#undef EACH

/* Runs of one index, as an embedding has, are read together. */
static void gather(const fb_instruction* now, int64_t first, float* a, int64_t count) {
  const int64_t stride = now->array.strides[3];
  for (int64_t i = 0, end; i < count; i = end) {
    for (end = i + 1; end < count && a[end] == a[i];) end++;
    const float row = a[i] < 0 ? a[i] + (float)now->index : a[i];
    if (row >= 0 && row < (float)now->index)
      read_strided(&now->array, first + i * stride + (int64_t)row * now->table_stride, stride,
                   end - i, a + i);
    else
      while (i < end) a[i++] = NAN;
  }
}

static void interpret(const fb_program* program, const fb_instruction* code, int64_t row,
                      int64_t first, int64_t count, float* scratch) {
  const int64_t k = row % program->shape[2], j = row / program->shape[2] % program->shape[1],
                i = row / program->shape[2] / program->shape[1];
  const size_t bytes = (size_t)count * sizeof(float);
  float *a = scratch, *b = a + count;
  for (const fb_instruction* now = code; now < code + program->count; now++) {
    const int64_t at = fb_offset_of(&now->array, i, j, k, first), stride = now->array.strides[3];
    float* held = now->place == FB_SLOT ? b + (1 + now->index) * count : a;
    if (now->opcode >= FB_OP_SUM) {
      reduce_row(now, a, count);
    } else if (now->opcode == FB_OP_GATHER) {
      gather(now, at, a, count);
    } else if (now->opcode == FB_OP_STORE) {
      if (now->place == FB_SLOT)
        memcpy(held, a, bytes);
      else
        write_strided(&now->array, at, stride, count, a);
    } else {
      float* operand = now->opcode == FB_OP_LOAD ? a : b;
      if (now->place == FB_ARRAY)
        read_strided(&now->array, at, stride, count, operand);
      else if (now->place == FB_ZERO)
        memset(operand, 0, bytes);
      else if (held != operand)
        memcpy(operand, held, bytes);
      const float constant = now->constant;
      if (constant != 0)
        for (int64_t e = 0; e < count; e++) operand[e] += constant;
      apply_function(now->function, operand, count);
      if (operand != a) combine_rows(now->opcode, a, b, count);
    }
    round_row(a, count, (fb_dtype)now->rounding, b);
  }
}
