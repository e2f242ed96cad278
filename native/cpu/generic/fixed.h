/* The loops of the kernels in fixed.h. The including file supplies, after its words.h:
 *   KERNELS, FEWEST_STREAMS, STREAMS, DECODE_NANOSECONDS, ROW_NANOSECONDS
 *   store_unit(values, scale, out): rounds a unit into its 128 bits of each of the five registers
 *   tables, make_tables(book, scale_shift)
 *   weights, decode_step(&tables, codes, scales, units): with a member `scales`
 *   dot_step(&weights, x): the lanes' integer sums, as float32
 *   ELEMENT(r, j), if the member `levels` holds words: which of its unit is in word j of register r
 */
#include "cpu/fixed.h"

enum {
  STEP_UNITS = FB_LANES / 4,
  STEP_BYTES = STEP_UNITS * FB_UNIT_BYTES,
  X_BYTES = FB_FIXED_REGISTERS * STEP_BYTES
};

/* Outside this range a unit's scale would underflow, or its sum overflow. */
#define SMALLEST_UNIT 0x1p-96f
#define LARGEST_UNIT 0x1p120f

/* With `whole_units`, the sum of all of a unit's products fits in int32, and not only a lane's. */
FB_SPECIALISED bool pack_as(const fb_code_book* book, const void* x, int64_t units, int m,
                            char* packed, bool whole_units, fb_dtype dtype) {
  const float level_step = 1 / book->fixed_one;
  /* What a unit's sum of |x| may reach before it is rounded. */
  const float room = 0x1p31f * level_step - FB_UNIT;
  if (units % STEP_UNITS) memset(packed + units / STEP_UNITS * m * X_BYTES, 0, X_BYTES);
  for (int64_t unit = 0; unit < units; unit++) {
    fb_vector values[FB_UNIT / FB_LANES], top = fb_vset(0), total = fb_vset(0);
    FB_UNROLL
    for (int i = 0; i < FB_UNIT / FB_LANES; i++) {
      values[i] = fb_vload(x, unit * FB_UNIT + i * FB_LANES, dtype);
      top = fb_vmax_magnitude(top, values[i]);
      total = fb_vadd(total, fb_vabs(values[i]));
    }
    const float largest = fb_vlargest(top);
    if (largest != 0 && !(largest >= SMALLEST_UNIT && largest <= LARGEST_UNIT)) return false;
    const float step = whole_units ? fb_max_magnitude(largest / INT16_MAX, fb_vsum(total) / room)
                                   : largest / FB_FIXED_ONE;
    const fb_vector inverse = fb_vset(largest != 0 ? 1 / step : 0);
    FB_UNROLL
    for (int i = 0; i < FB_UNIT / FB_LANES; i++) values[i] = fb_vmul(values[i], inverse);
    store_unit(values, step * level_step,
               packed + unit / STEP_UNITS * m * X_BYTES + unit % STEP_UNITS * FB_UNIT_BYTES);
  }
  return true;
}

static bool pack(const fb_code_book* book, const void* x, int64_t units, int m, char* packed,
                 fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, pack_as, book, x, units, m, packed, false);
}

static void unnest(const fb_weight* w, int64_t block, int64_t count, float* restrict out) {
  const fb_stored_float* levels = (const fb_stored_float*)w->parts[FB_NESTED_TABLE];
  const float offset = *(const fb_stored_float*)w->parts[FB_NESTED_OFFSET];
  for (const int64_t end = block + count; block < end;) {
    const int64_t run = block / FB_NESTED_BLOCKSIZE;
    const int64_t length = fb_min(end, (run + 1) * FB_NESTED_BLOCKSIZE) - block;
    const float scale = ((const fb_stored_float*)w->parts[FB_NESTED_SCALES])[run];
    const uint8_t* codes = (const uint8_t*)w->parts[FB_SCALES] + block;
    int64_t i = 0;
    /* Narrower gathers are slower than plain loads. */
    for (; FB_LANES == 16 && i + FB_LANES <= length; i += FB_LANES) {
      const fb_vector found = fb_vgather((const void*)levels, fb_vload_codes(codes + i));
      fb_vstore(out, i, fb_vadd(fb_vmul(found, fb_vset(scale)), fb_vset(offset)), FB_FLOAT32);
    }
    for (; i < length; i++) out[i] = fb_unnest(levels[codes[i]], scale, offset);
    out += length;
    block += length;
  }
}

/* What a variant of the kernel has as constants. */
typedef struct shape {
  int m, streams, scale_shift;
} shape;

FB_SPECIALISED void add_step(const fb_fixed_tile* t, const tables* lookup, const uint8_t* codes,
                             int64_t ahead, const fb_stored_float* scales, int units, const char* x,
                             fb_vector* sums, shape s) {
  weights w[FB_FIXED_STREAMS];
  FB_UNROLL
  for (int i = 0; i < s.streams; i++) {
    const uint8_t* stream = codes + i * t->code_spacing;
    if (s.m <= FB_FIXED_FEWEST)
      fb_prefetch(stream, ahead);
    else
      fb_prefetch_far(stream, ahead);
    w[i] = decode_step(lookup, stream, scales + i * t->scale_spacing, units);
  }
  FB_UNROLL
  for (int row = 0; row < s.m; row++, x += X_BYTES) {
    /* x's scale goes first, so that no intermediate is much smaller than both x and the result. */
    const fb_vector x_scales = fb_vload(x + X_BYTES - STEP_BYTES, 0, FB_FLOAT32);
    FB_UNROLL
    for (int i = 0; i < s.streams; i++) {
      fb_vector* sum = &sums[i * s.m + row];
      *sum = fb_vfma(fb_vmul(dot_step(&w[i], x), x_scales), w[i].scales, *sum);
    }
  }
}

FB_SPECIALISED void multiply_as(const fb_fixed_tile t, shape s) {
  const tables lookup = make_tables(t.w.book, s.scale_shift);
  const int64_t whole = t.units & -STEP_UNITS;
  for (int64_t row = 0; row < t.w.count; row++) {
    const uint8_t* codes = t.w.codes + row * t.w.units * FB_UNIT_BYTES;
    const fb_stored_float* scales = t.w.scales + (row * t.w.units >> s.scale_shift);
    const int64_t ahead = (int64_t)(t.ahead - (uintptr_t)codes) + row * t.units * FB_UNIT_BYTES;
    const char* x = t.x;
    fb_vector sums[FB_FIXED_ROWS * FB_FIXED_STREAMS];
    FB_UNROLL
    for (int i = 0; i < s.m * s.streams; i++)
      sums[i] =
          t.fresh ? fb_vset(0) : fb_vload(t.partial, (i * t.w.count + row) * FB_LANES, FB_FLOAT32);
    for (int64_t unit = 0; unit < whole; unit += STEP_UNITS) {
      add_step(&t, &lookup, codes, ahead, scales, STEP_UNITS, x, sums, s);
      codes += STEP_BYTES;
      scales += STEP_UNITS == 1 && s.scale_shift ? unit & 1 : STEP_UNITS >> s.scale_shift;
      x += s.m * X_BYTES;
    }
    if (whole < t.units)
      add_step(&t, &lookup, codes, ahead, scales, (int)(t.units - whole), x, sums, s);
    FB_UNROLL
    for (int i = 0; i < s.m * s.streams; i++)
      fb_vstore(t.partial, (i * t.w.count + row) * FB_LANES, sums[i], FB_FLOAT32);
  }
}

FB_SPECIALISED void multiply_with(const fb_fixed_tile* tile, int m, int streams) {
  if (tile->w.scale_shift)
    multiply_as(*tile, (shape){m, streams, 1});
  else
    multiply_as(*tile, (shape){m, streams, 0});
}

FB_SPECIALISED void multiply_if(const fb_fixed_tile* tile, int m) {
  if (tile->m != m) return;
  if (m <= FB_FIXED_FEWEST && FEWEST_STREAMS != STREAMS && tile->streams == FEWEST_STREAMS)
    multiply_with(tile, m, FEWEST_STREAMS);
  else
    multiply_with(tile, m, STREAMS);
}

/* Spelled out, because some compilers unroll a loop too late for `m` to count as a constant. */
static void multiply(const fb_fixed_tile* tile) {
  _Static_assert(FB_FIXED_ROWS == 8, "one line for each height");
  multiply_if(tile, 1);
  multiply_if(tile, 2);
  multiply_if(tile, 3);
  multiply_if(tile, 4);
  multiply_if(tile, 5);
  multiply_if(tile, 6);
  multiply_if(tile, 7);
  multiply_if(tile, 8);
}

/* Every sum is taken in the same order, wherever a thread's share of the rows ends. */
static void reduce(const float* partial, int64_t count, float* sums) {
  for (int64_t i = 0; i < count; i += FB_LANES) {
    fb_vector square[FB_LANES];
    FB_UNROLL
    for (int r = 0; r < FB_LANES; r++)
      square[r] = fb_vload(partial, fb_min(i + r, count - 1) * FB_LANES, FB_FLOAT32);
    fb_vtranspose(square);
    FB_UNROLL
    for (int r = 1; r < FB_LANES; r++) square[0] = fb_vadd(square[0], square[r]);
    fb_vstore(sums, i, square[0], FB_FLOAT32);
  }
}

#ifdef ELEMENT

enum { HALVES = 8 }; /* registers of float32 that a step's levels fill */
#define HIGH_WORD 65536.0f

/* Each word is converted from the top of its lane. */
FB_SPECIALISED void blend_step(const fb_fixed_rows* w, const tables* lookup, int shift,
                               int64_t unit, int units, const float* factors, float* sums) {
  fb_vector total[HALVES];
  FB_UNROLL
  for (int i = 0; i < HALVES; i++) total[i] = fb_vload(sums, i * FB_LANES, FB_FLOAT32);
  for (int64_t j = 0; j < w->count; j++) {
    const int64_t at = j * w->units + unit;
    /* These cover the next rows in order. */
    fb_prefetch(w->codes, (w->count * (w->units + unit) + j * STEP_UNITS) * FB_UNIT_BYTES);
    const weights row =
        decode_step(lookup, w->codes + at * FB_UNIT_BYTES, w->scales + (at >> shift), units);
    const fb_vector factor = fb_vmul(row.scales, fb_vset(factors[j]));
    FB_UNROLL
    for (int i = 0; i < HALVES; i++) {
      const fb_words pairs = (fb_words)row.levels[i / 2];
      const fb_words level = i % 2 ? pairs & 0xffff0000 : pairs << 16;
      total[i] = fb_vfma(fb_vfrom_integers(level), factor, total[i]);
    }
  }
  FB_UNROLL
  for (int i = 0; i < HALVES; i++) fb_vstore(sums, i * FB_LANES, total[i], FB_FLOAT32);
}

FB_SPECIALISED void blend_as(const fb_fixed_rows w, const float* factors, float* sums, int shift) {
  const tables lookup = make_tables(w.book, shift);
  const int64_t whole = w.units & -STEP_UNITS;
  for (int64_t unit = 0; unit < whole; unit += STEP_UNITS)
    blend_step(&w, &lookup, shift, unit, STEP_UNITS, factors, sums + unit * FB_UNIT);
  if (whole < w.units)
    blend_step(&w, &lookup, shift, whole, (int)(w.units - whole), factors, sums + whole * FB_UNIT);
}

static void blend(const fb_fixed_rows* w, const float* factors, float* sums) {
  if (w->scale_shift)
    blend_as(*w, factors, sums, 1);
  else
    blend_as(*w, factors, sums, 0);
}

static void sort(const fb_code_book* book, const float* sums, int64_t units, float* sorted) {
  const float step = 1 / (book->fixed_one * HIGH_WORD);
  for (int64_t unit = 0; unit < units; unit++, sorted += FB_UNIT) {
    const float* from = sums + unit / STEP_UNITS * HALVES * FB_LANES + unit % STEP_UNITS * 4;
    FB_UNROLL
    for (int i = 0; i < FB_UNIT; i++) {
      const int half = i / 4, lane = i % 4;
      sorted[ELEMENT(half / 2, 2 * lane + half % 2)] = from[half * FB_LANES + lane] * step;
    }
  }
}

#else
#define blend NULL
#define sort NULL
#endif

const fb_fixed_kernels KERNELS = {FB_LANES,        FEWEST_STREAMS, STREAMS, DECODE_NANOSECONDS,
                                  ROW_NANOSECONDS, pack,           unnest,  multiply,
                                  reduce,          blend,          sort};
