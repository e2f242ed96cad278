/* The kernels of planes.h. The including file supplies, after its words.h:
 *   KERNELS, STREAMS, DECODE_NANOSECONDS, ROW_NANOSECONDS
 *   load_apart(bytes, &even, &odd): two registers of bytes, by their places
 *   load_halved(bytes): half a register, each nibble at the bottom of a byte
 *   look_up(table, nibbles): of 16 bytes
 *   doubled_bytes(bytes): a byte for each two lanes
 *   pick_floats(values, index): of a register's worth
 *   add_dots(sums, codes, x, count): adds each lane's products over `count` registers
 *   PAIRS_ARE_NARROW: whether that sums pairs of products in 16 bits first. Else `count` is 1
 *   REGISTER: the constraint of a vector that `asm` changes
 */
#include "cpu/planes.h"

enum {
  LANE = 16, /* columns */
  STEP = LANE * FB_LANES,
  RUN = 256, /* columns of a k-quant's factor */
  X_ONE = 127 * 256,
  AHEAD = 4096 /* columns of prefetch */
};

typedef struct x_step {
  fb_words bytes[8]; /* high, then low */
  fb_vector scales, lowest, sums;
} x_step;

FB_SPECIALISED bool pack_step(const fb_planes_format* f, const void* x, x_step* out,
                              fb_dtype dtype) {
  fb_vector values[LANE], top = fb_vset(0);
  FB_UNROLL
  for (int first = 0; first < LANE; first += FB_LANES) {
    FB_UNROLL
    for (int i = 0; i < FB_LANES; i++) values[first + i] = fb_vload(x, i * LANE + first, dtype);
    fb_vtranspose(values + first);
  }
  FB_UNROLL
  for (int i = 0; i < LANE; i++) top = fb_vmax_magnitude(top, values[i]);
  const fb_mask is_used = fb_vless(fb_vset(0), top);
  const fb_vector safe = fb_vselect(is_used, top, fb_vset(1));
  if (!(fb_vlargest(top) <= FB_LARGEST_LANE && fb_vlargest(FB_SMALLEST_LANE / safe) <= 1))
    return false;

  const fb_vector large = fb_vset(0x1.8p23f), inverse = (float)X_ONE / safe;
  fb_words total = {0};
  FB_UNROLL
  for (int j = 0; j < 4; j++) {
    fb_words high = {0}, low = {0};
    FB_UNROLL
    for (int i = 0; i < 4; i++) {
      const fb_words n = fb_vbits(values[4 * i + j] * inverse + large) - fb_vbits(large);
      high |= ((n + 128) >> 8 & 255) << 8 * i;
      low |= (n & 255) << 8 * i;
      total += n;
    }
    out->bytes[j] = high, out->bytes[4 + j] = low;
  }
  const fb_vector scales = top / (float)X_ONE, sums = fb_vfrom_integers(total) * scales;
  out->scales = scales * f->step, out->lowest = sums * f->lowest, out->sums = sums;
  return true;
}

FB_SPECIALISED bool pack_as(const fb_planes_format* f, const void* x, int64_t cols, int m,
                            x_step* out, fb_dtype dtype) {
  for (int64_t col = 0; col < cols; col += STEP, out += m) {
    float padded[STEP];
    const void* from = fb_at(x, col, dtype);
    if (col + STEP > cols) {
      memset(padded, 0, sizeof padded);
      from = memcpy(padded, from, (size_t)((cols - col) * fb_dtype_bytes(dtype)));
    }
    if (!pack_step(f, from, out, dtype)) return false;
  }
  return true;
}

static bool pack(const fb_planes_format* format, const void* x, int64_t cols, int m, char* packed,
                 fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, pack_as, format, x, cols, m, (x_step*)packed);
}

/* Adds a plane's fields, from bit `from` of each byte, to the codes. */
FB_SPECIALISED fb_words with_field(fb_words codes, fb_words bytes, int from, int width, int bits) {
  const int to = fb_plane_shift(bits, width);
  const fb_words moved = from > to ? bytes >> (from - to) : bytes << (to - from);
  return codes | (moved & 0x01010101u * ((1u << width) - 1) << to);
}

FB_SPECIALISED void expand(const fb_planes_rows* w, int64_t col, fb_words codes[4], int bits) {
  fb_words ones = {0}, twos = {0}, fours[2] = {{0}, {0}};
  if (bits & 1) ones = load_halved(w->planes[0] + (col >> 3));
  if (bits & 2) memcpy(&twos, w->planes[1] + (col >> 2), sizeof twos);
  if (bits & 4) load_apart(w->planes[2] + (col >> 1), &fours[0], &fours[1]);
  FB_UNROLL
  for (int width = 1; width <= 4; width *= 2) {
    const uint8_t* plane = w->planes[width / 2] + (col * width >> 3);
    if (bits & width) fb_prefetch(plane, AHEAD * width / 8);
    if ((bits & width) * STEP / 8 > FB_CACHE_LINE) fb_prefetch(plane, AHEAD / 2 + FB_CACHE_LINE);
  }
  FB_UNROLL
  for (int j = 0; j < 4; j++) {
    codes[j] = (fb_words){0};
    if (bits & 4) codes[j] = with_field(codes[j], fours[j / 2], j % 2 * 4, 4, bits);
    if (bits & 2) codes[j] = with_field(codes[j], twos, 2 * j, 2, bits);
    if (bits & 1) codes[j] = with_field(codes[j], ones, j, 1, bits);
  }
}

/* What a variant of the kernel has as constants. */
typedef struct shape {
  int bits;
  bool is_nested;  /* as fb_planes_nesting says */
  bool is_one_row; /* of x */
  int64_t end;     /* of the row, if the step passes it; else 0 */
} shape;

/* Each lane's scale or offset, but for its factor if it is nested. Those past the row's end may be
 * NaN, and become zero. */
FB_SPECIALISED fb_vector by_lane(const fb_planes_tile* t, fb_planes_numbers numbers, int64_t col,
                                 shape s) {
  const fb_words columns = fb_vcount_from(0) * LANE;
  if (!s.is_nested) {
    const fb_vector found =
        pick_floats((const float*)numbers.values + (col >> t->shift), columns >> t->shift);
    const fb_words end = (fb_words){0} + (uint32_t)(s.end - col);
    return s.end ? fb_vselect(fb_vbelow(columns, end), found, fb_vset(0)) : found;
  }
  const fb_nesting nesting = fb_planes_nesting(s.bits);
  const uint8_t* bytes = (const uint8_t*)numbers.values + (col >> nesting.byte_shift);
  if (nesting.type == FB_I8) return fb_vfrom_integers(fb_vload_signed(bytes));
  if (nesting.type == FB_U8) return fb_vfrom_integers(doubled_bytes(bytes));
  if (FB_LANES > 8)
    return fb_vfrom_integers(doubled_bytes(bytes) >> fb_vcount_from(0) % 2 * 4 & 15);
  uint32_t nibbles = 0;
  memcpy(&nibbles, bytes, FB_LANES / 2);
  return fb_vfrom_integers(((fb_words){0} + nibbles) >> fb_vcount_from(0) * 4 & 15);
}

FB_SPECIALISED fb_vector whole_by_lane(const fb_planes_tile* t, fb_planes_numbers numbers,
                                       int64_t col, shape s) {
  if (!s.is_nested) return by_lane(t, numbers, col, s);
  fb_prefetch(numbers.values, (col + AHEAD) >> fb_planes_nesting(s.bits).byte_shift);
  return by_lane(t, numbers, col, s) * fb_vset(numbers.factors[col >> 8]);
}

/* So many registers' pairs of products fit in 16 bits. */
FB_SPECIALISED int together(int bits) {
  return !PAIRS_ARE_NARROW || bits == 7 ? 1 : bits == 6 ? 2 : 4;
}

/* The streams' chains of sums are interleaved. */
FB_SPECIALISED void dots(fb_words codes[][4], const x_step* x, fb_vector* out, int bits) {
  const int count = together(bits);
  fb_words sums[STREAMS] = {0};
  FB_UNROLL
  for (int j = 0; j < 8; j += count) {
    FB_UNROLL
    for (int i = 0; i < STREAMS; i++) {
      if (j == 4) sums[i] <<= 8;
      sums[i] = add_dots(sums[i], codes[i] + j % 4, x->bytes + j, count);
      __asm__ volatile("" : REGISTER(sums[i]));
    }
  }
  FB_UNROLL
  for (int i = 0; i < STREAMS; i++)
    out[i] = fb_vfma(fb_vfrom_integers(sums[i]), x->scales, x->lowest);
}

FB_SPECIALISED void add_step(const fb_planes_tile* t, int64_t col, const x_step* x, int m,
                             fb_vector* sums, shape s) {
  const bool looks_up = s.bits == 4 && !s.is_nested;
  const bool has_mins = s.is_nested && fb_planes_nesting(s.bits).type != FB_I8;
  fb_words codes[STREAMS][4];
  fb_vector scales[STREAMS] = {0}, offsets[STREAMS] = {0};
  FB_UNROLL
  for (int i = 0; i < STREAMS; i++) {
    expand(&t->w[i], col, codes[i], s.bits);
    FB_UNROLL
    for (int j = 0; j < 4; j++)
      if (looks_up) codes[i][j] = look_up(t->format->bytes, codes[i][j]);
    if (!s.is_one_row) scales[i] = whole_by_lane(t, t->w[i].scales, col, s);
    if (!s.is_one_row && has_mins) offsets[i] = whole_by_lane(t, t->w[i].offsets, col, s);
  }
  for (int row = 0; row < m; row++) {
    fb_vector found[STREAMS];
    dots(codes, x + row, found, looks_up ? 7 : s.bits);
    FB_UNROLL
    for (int i = 0; i < STREAMS; i++) {
      fb_vector* sum = &sums[row * STREAMS + i];
      if (s.is_one_row)
        scales[i] = whole_by_lane(t, t->w[i].scales, col, s); /* late, to save registers */
      if (s.is_one_row && has_mins) offsets[i] = whole_by_lane(t, t->w[i].offsets, col, s);
      *sum = fb_vfma(found[i], scales[i], has_mins ? fb_vfma(x[row].sums, offsets[i], *sum) : *sum);
    }
  }
  if (s.is_nested || !t->has_offsets) return;
  FB_UNROLL
  for (int i = 0; i < STREAMS; i++) offsets[i] = whole_by_lane(t, t->w[i].offsets, col, s);
  for (int row = 0; row < m; row++) {
    FB_UNROLL
    for (int i = 0; i < STREAMS; i++)
      sums[row * STREAMS + i] = fb_vfma(x[row].sums, offsets[i], sums[row * STREAMS + i]);
  }
}

/* One row of x where a run is several steps, which then share the work on its factors. Streams take
 * turns, for want of registers. */
FB_SPECIALISED void add_run(const fb_planes_tile* t, int64_t col, const x_step* x, fb_vector* sums,
                            shape s) {
  const fb_nesting nesting = fb_planes_nesting(s.bits);
  const bool has_mins = nesting.type != FB_I8;
  FB_UNROLL
  for (int i = 0; i < STREAMS; i++) {
    const fb_planes_rows* w = &t->w[i];
    fb_vector scaled = fb_vset(0), mins = scaled;
    FB_UNROLL
    for (int step = 0; step < RUN / STEP; step++) {
      fb_words codes[4], halves[2] = {{0}, {0}};
      const int count = together(s.bits);
      expand(w, col + step * STEP, codes, s.bits);
      FB_UNROLL
      for (int j = 0; j < 8; j += count)
        halves[j / 4] = add_dots(halves[j / 4], codes + j % 4, x[step].bytes + j, count);
      const fb_vector dot = fb_vfrom_integers((halves[0] << 8) + halves[1]);
      const fb_vector found = fb_vfma(dot, x[step].scales, x[step].lowest),
                      scale = by_lane(t, w->scales, col + step * STEP, s);
      scaled = step ? fb_vfma(found, scale, scaled) : fb_vmul(found, scale);
      if (!has_mins) continue;
      const fb_vector min = by_lane(t, w->offsets, col + step * STEP, s);
      mins = step ? fb_vfma(x[step].sums, min, mins) : fb_vmul(x[step].sums, min);
    }
    fb_prefetch(w->scales.values, (col + AHEAD) >> nesting.byte_shift);
    if (has_mins) fb_prefetch(w->offsets.values, (col + AHEAD) >> nesting.byte_shift);
    if (has_mins) sums[i] = fb_vfma(mins, fb_vset(w->offsets.factors[col >> 8]), sums[i]);
    sums[i] = fb_vfma(scaled, fb_vset(w->scales.factors[col >> 8]), sums[i]);
    __asm__ volatile("" : REGISTER(sums[i]));
  }
}

/* With one row of x the sums are registers. With more they stay in memory, so any number share a
 * decode. Columns count on from row to row. */
FB_SPECIALISED void multiply_as(const fb_planes_tile t, int m, fb_vector* sums, shape s) {
  for (int64_t row = 0; row < t.rows; row++) {
    const x_step* x = (const x_step*)t.x;
    int64_t col = row * t.cols;
    const int64_t end = col + t.cols;
    for (int i = 0; i < m * STREAMS; i++) sums[i] = fb_vset(0);
    if (STEP < RUN && s.is_nested && s.is_one_row)
      for (; col < end; col += RUN, x += RUN / STEP) add_run(&t, col, x, sums, s);
    else
      for (; col + STEP <= end; col += STEP, x += m) add_step(&t, col, x, m, sums, s);
    if (!s.is_nested && col < end)
      add_step(&t, col, x, m, sums, (shape){s.bits, false, s.is_one_row, end});
    for (int i = 0; i < m * STREAMS; i++) t.sums[i * t.sum_stride + row] = fb_vsum(sums[i]);
  }
}

#define VARIANTS(X) \
  X(1, 0) X(2, 0) X(3, 0) X(4, 0) X(5, 0) X(6, 0) X(7, 0) X(2, 1) X(3, 1) X(4, 1) X(5, 1) X(6, 1)
#define DEFINE_MULTIPLY(bits, is_nested)                                     \
  static void multiply_##bits##is_nested(const fb_planes_tile* tile) {       \
    fb_vector one[STREAMS], many[FB_PLANES_ROWS * STREAMS];                  \
    if (tile->m == 1)                                                        \
      multiply_as(*tile, 1, one, (shape){bits, is_nested, true, 0});         \
    else                                                                     \
      multiply_as(*tile, tile->m, many, (shape){bits, is_nested, false, 0}); \
  }
VARIANTS(DEFINE_MULTIPLY)

static void multiply(const fb_planes_tile* tile) {
#define LIST_MULTIPLY(bits, is_nested) [bits][is_nested] = multiply_##bits##is_nested,
  static void (*const variants[8][2])(const fb_planes_tile*) = {VARIANTS(LIST_MULTIPLY)};
  variants[tile->format->bits][tile->format->is_nested](tile);
}

const fb_planes_kernels KERNELS = {
    STEP, sizeof(x_step), STREAMS, DECODE_NANOSECONDS, ROW_NANOSECONDS, pack, multiply, NULL};
