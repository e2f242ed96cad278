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
  } else if (array->element == FB_BYTE && stride == 1) {
    for (int64_t i = 0; i < count; i++) to[i] = ((const uint8_t*)array->address)[first + i];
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

/* The normal distribution's tail beyond |x|, by a Chebyshev fit of erfc that is within 2e-7 of it.
 */
FB_SPECIALISED float normal_tail(float x) {
  const float z = fabsf(x) * 0.70710678f, t = 1 / (1 + 0.5f * z);
  const float high =
      0.27886807f + t * (-1.13520398f + t * (1.48851587f + t * (-0.82215223f + t * 0.17087277f)));
  const float low = 0.37409196f + t * (0.09678418f + t * (-0.18628806f + t * high));
  return 0.5f * t * whole_exp(t * (1.00002368f + t * low) - 1.26551223f - z * z);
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
  else if (function == FB_GELU)
    for (int64_t i = 0; i < count; i++) {
      const float tail = normal_tail(x[i]);
      x[i] *= x[i] > 0 ? 1 - tail : tail;
    }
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
    case FB_OP_TURN:
      for (int64_t i = 0; i < count; i += 2) found = a[i], a[i] = -a[i + 1], a[i + 1] = found;
      break;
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

/* Between an array's rows and a run of float32. Rows may be short, so nothing is called for one. */
FB_SPECIALISED void move_rows_as(const fb_strided* array, int64_t at, int64_t rows, int64_t cols,
                                 float* run, bool stores, fb_dtype dtype) {
  const int64_t stride = array->strides[3], whole = stride == 1 ? cols & -FB_LANES : 0;
  for (int64_t row = 0; row < rows; row++, run += cols) {
    void* first = fb_at((void*)array->address, at + row * array->strides[2], dtype);
    if (stores) {
      for (int64_t i = 0; i < whole; i += FB_LANES) fb_vstore(first, i, LOAD(run, i), dtype);
      for (int64_t i = whole; i < cols; i++) fb_store(first, i * stride, run[i], dtype);
    } else {
      for (int64_t i = 0; i < whole; i += FB_LANES) STORE(run, i, fb_vload(first, i, dtype));
      for (int64_t i = whole; i < cols; i++) run[i] = fb_load(first, i * stride, dtype);
    }
  }
}

static void move_rows(const fb_strided* array, int64_t at, int64_t rows, int64_t cols, float* run,
                      bool stores) {
  const int64_t stride = array->strides[3];
  if (array->element <= FB_BFLOAT16 && stride)
    FB_WITH_DTYPE((fb_dtype)array->element, move_rows_as, array, at, rows, cols, run, stores);
  else
    for (int64_t row = 0; row < rows; row++, at += array->strides[2], run += cols)
      stores ? write_strided(array, at, stride, cols, run)
             : read_strided(array, at, stride, cols, run);
}

static void interpret(const fb_program* program, const fb_instruction* code, int64_t row,
                      int64_t rows, int64_t first, int64_t cols, float* scratch) {
  const int64_t k = row % program->shape[2], j = row / program->shape[2] % program->shape[1],
                i = row / program->shape[2] / program->shape[1], count = rows * cols;
  const size_t bytes = (size_t)count * sizeof(float);
  float *a = scratch, *b = a + count;
  for (const fb_instruction* now = code; now < code + program->count; now++) {
    const int64_t at = fb_offset_of(&now->array, i, j, k, first);
    float* held = now->place == FB_SLOT ? b + (1 + now->index) * count : a;
    if (now->opcode >= FB_OP_SUM) {
      for (int64_t r = 0; r < rows; r++) reduce_row(now, a + r * cols, cols);
    } else if (now->opcode == FB_OP_GATHER) {
      for (int64_t r = 0; r < rows; r++)
        gather(now, at + r * now->array.strides[2], a + r * cols, cols);
    } else if (now->opcode == FB_OP_STORE) {
      if (now->place == FB_SLOT)
        memcpy(held, a, bytes);
      else
        move_rows(&now->array, at, rows, cols, a, true);
    } else {
      float* operand = now->opcode == FB_OP_LOAD ? a : b;
      if (now->place == FB_ARRAY)
        move_rows(&now->array, at, rows, cols, operand, false);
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
