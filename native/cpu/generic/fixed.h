/* The loops of the kernels in fixed.h. The including file supplies, after its words.h:
 *   KERNELS, FEWEST_STREAMS, STREAMS
 *   DECODE_NANOSECONDS, ROW_NANOSECONDS: of a unit, once and for each row of x
 *   store_unit(values, scale, out): rounds a unit into its 128 bits of each of the five registers
 *   tables, make_tables(format, geometry)
 *   weights, decode_step(&tables, codes, scales, units): with a member `scales`
 *   source_of(geometry, i): the element of a unit that it decodes where FB_NIBBLES_32 has element i
 *   GEOMETRIES, if it serves another number of the first than all but the last
 *   dot_step(&weights, x): the lanes' integer sums, as float32
 *   ELEMENT(r, j), if the member `levels` holds words: which of its unit is in word j of register r
 *   QUADS, if it has a way to take four steps at once: the header with that
 */
#include "cpu/fixed.h"

enum {
  STEP_UNITS = FB_LANES / 4,
  STEP_BYTES = STEP_UNITS * FB_UNIT_BYTES,
  X_BYTES = FB_FIXED_REGISTERS * STEP_BYTES,
  QUAD_UNITS = FB_QUAD * STEP_UNITS
};

/* Outside this range a unit's scale would underflow, or its sum overflow. */
#define SMALLEST_UNIT 0x1p-96f
#define LARGEST_UNIT 0x1p120f

#ifndef GEOMETRIES
#define GEOMETRIES FB_COUNTING_32
#endif

static void fill_order(fb_fixed_format* f) {
  for (int i = 0; i < FB_UNIT; i++) {
    f->order[i] = (uint8_t)source_of(f->geometry, i);
    f->is_reordered |= f->order[i] != i;
  }
}

/* Adds a unit's values, as they will be rounded, to the sums that meet its offsets. */
FB_SPECIALISED void sum_unit(const fb_vector* values, float step, fb_geometry g, int64_t unit,
                             float* sums) {
  const fb_vector large = fb_vset(0x1.8p23f);
  fb_vector halves[2] = {fb_vset(0), fb_vset(0)};
  FB_UNROLL
  for (int i = 0; i < FB_UNIT / FB_LANES; i++)
    halves[2 * i * FB_LANES / FB_UNIT] += values[i] + large - large;
  sums += fb_scale_count(g, unit);
  if (fb_has_halves(g))
    sums[1] += fb_vsum(halves[1]) * step;
  else
    halves[0] += halves[1];
  sums[0] += fb_vsum(halves[0]) * step;
}

FB_SPECIALISED void reorder_unit(const fb_fixed_format* f, fb_vector* values) {
  typedef uint64_t pairs __attribute__((vector_size(sizeof(fb_vector))));
  FB_UNROLL
  for (int i = 0; i < FB_UNIT / FB_LANES; i++)
    if (f->swaps_pairs) values[i] = (fb_vector)((pairs)values[i] << 32 | (pairs)values[i] >> 32);
  if (!f->is_reordered) return;
  uint64_t from[FB_UNIT / 2], to[FB_UNIT / 2]; /* no order parts a pair */
  memcpy(from, values, sizeof from);
  for (int i = 0; i < FB_UNIT / 2; i++) to[i] = from[f->order[2 * i] / 2];
  memcpy(values, to, sizeof to);
}

/* With `whole_units`, the sum of all of a unit's products fits in int32, and not only a lane's. */
FB_SPECIALISED bool pack_as(const fb_fixed_format* format, const void* x, int64_t units, int m,
                            char* packed, float* sums, bool whole_units, fb_dtype dtype) {
  const fb_fixed_format f = *format; /* a copy, which the stores cannot alias */
  /* What a unit's sum of |x| may reach before it is rounded. */
  const float room = 0x1p31f * (1 / f.largest_level) - FB_UNIT;
  const float limit = LARGEST_UNIT / fb_max_magnitude(1, f.largest_level * f.level_step);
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
    if (largest != 0 && !(largest >= SMALLEST_UNIT && largest <= limit)) return false;
    const float step = whole_units ? fb_max_magnitude(largest / INT16_MAX, fb_vsum(total) / room)
                                   : largest / FB_FIXED_ONE;
    const fb_vector inverse = fb_vset(largest != 0 ? 1 / step : 0);
    FB_UNROLL
    for (int i = 0; i < FB_UNIT / FB_LANES; i++) values[i] = fb_vmul(values[i], inverse);
    if (f.has_offsets) sum_unit(values, step, f.geometry, unit, sums);
    reorder_unit(&f, values);
    store_unit(values, step * f.level_step,
               packed + unit / STEP_UNITS * m * X_BYTES + unit % STEP_UNITS * FB_UNIT_BYTES);
  }
  return true;
}

/* What a variant of the kernel has as constants. */
typedef struct shape {
  int m, streams;
  fb_geometry geometry;
} shape;

/* Where the partial sums of one stream and row of x start. */
FB_SPECIALISED int partial_at(shape s, int i) { return i * (FB_FIXED_BAND / s.streams) * FB_LANES; }

FB_SPECIALISED void prefetch_step(const fb_fixed_tile* t, const uint8_t* codes, int64_t ahead,
                                  bool to_first_level, shape s) {
  FB_UNROLL
  for (int i = 0; i < s.streams; i++) {
    FB_UNROLL
    for (int at = 0; at < fb_code_bytes(s.geometry, STEP_UNITS); at += FB_CACHE_LINE)
      if (to_first_level)
        fb_prefetch(codes + i * t->code_spacing, ahead + at);
      else
        fb_prefetch_far(codes + i * t->code_spacing, ahead + at);
  }
}

#ifdef QUADS
#include QUADS
#else
#define QUAD_SAVING 0
#define takes_quads(g, m) false
#define pack_quads(...) (void)0
#define add_quad(...) (void)0
#endif

static bool pack(const fb_fixed_format* format, const void* x, int64_t units, int m, char* packed,
                 float* sums, fb_dtype dtype) {
  const bool quads = takes_quads(format->geometry, m) && units >= QUAD_UNITS;
  if (!FB_WITH_DTYPE(dtype, pack_as, format, x, units, m, packed, sums, quads)) return false;
  if (quads) pack_quads(units, m, packed);
  return true;
}

FB_SPECIALISED void add_step(const fb_fixed_tile* t, const tables* lookup, const uint8_t* codes,
                             int64_t ahead, const fb_stored_float* scales, int units, const char* x,
                             fb_vector* sums, shape s) {
  weights w[FB_FIXED_STREAMS];
  prefetch_step(t, codes, ahead, s.m <= FB_FIXED_FEWEST, s);
  FB_UNROLL
  for (int i = 0; i < s.streams; i++)
    w[i] = decode_step(lookup, codes + i * t->code_spacing, scales + i * t->scale_spacing, units);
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

/* Of a whole row, in every stream. */
FB_SPECIALISED void add_offsets(const fb_fixed_tile* t, int64_t row, fb_vector* sums, shape s) {
  const int64_t count = fb_scale_count(s.geometry, t->w.units);
  const fb_vector lanes = fb_vfrom_integers(fb_vcount_from(0));
  for (int64_t at = 0; at < count; at += FB_LANES) {
    FB_UNROLL
    for (int i = 0; i < s.streams; i++) {
      fb_vector offsets =
          fb_vload(t->w.offsets, i * t->scale_spacing + row * count + at, FB_FLOAT32);
      if (at + FB_LANES > count) /* what follows the last may be NaN */
        offsets = fb_vselect(fb_vless(lanes, fb_vset((float)(count - at))), offsets, fb_vset(0));
      FB_UNROLL
      for (int j = 0; j < s.m; j++)
        sums[i * s.m + j] = fb_vfma(
            offsets, fb_vload(t->x_sums, j * t->sum_stride + at, FB_FLOAT32), sums[i * s.m + j]);
    }
  }
}

FB_SPECIALISED void multiply_as(const fb_fixed_tile t, shape s) {
  const fb_geometry g = s.geometry;
  const tables lookup = make_tables(t.w.format, g);
  const int64_t whole = t.units & -STEP_UNITS;
  for (int64_t row = 0; row < t.w.count; row++) {
    const uint8_t* codes = t.w.codes + row * fb_code_bytes(g, t.w.units);
    const fb_stored_float* scales = t.w.scales + row * fb_scale_count(g, t.w.units);
    const int64_t ahead = (int64_t)(t.ahead - (uintptr_t)codes) + row * fb_code_bytes(g, t.units);
    const char* x = t.x;
    fb_vector sums[FB_FIXED_ROWS * FB_FIXED_STREAMS];
    FB_UNROLL
    for (int i = 0; i < s.m * s.streams; i++)
      sums[i] =
          t.fresh ? fb_vset(0) : fb_vload(t.partial, partial_at(s, i) + row * FB_LANES, FB_FLOAT32);
    int64_t unit = 0;
    for (; takes_quads(g, s.m) && unit + QUAD_UNITS <= t.units; unit += QUAD_UNITS) {
      add_quad(&t, &lookup, codes, ahead, scales, x, sums, s);
      codes += fb_code_bytes(g, QUAD_UNITS);
      scales += fb_scale_count(g, QUAD_UNITS);
      x += FB_QUAD * s.m * X_BYTES;
    }
    for (; unit < whole; unit += STEP_UNITS) {
      add_step(&t, &lookup, codes, ahead, scales, STEP_UNITS, x, sums, s);
      codes += fb_code_bytes(g, STEP_UNITS);
      scales += fb_scale_count(g, STEP_UNITS) ? fb_scale_count(g, STEP_UNITS) : unit & 1;
      x += s.m * X_BYTES;
    }
    if (whole < t.units)
      add_step(&t, &lookup, codes, ahead, scales, (int)(t.units - whole), x, sums, s);
    if (t.x_sums) add_offsets(&t, row, sums, s);
    FB_UNROLL
    for (int i = 0; i < s.m * s.streams; i++)
      fb_vstore(t.partial, partial_at(s, i) + row * FB_LANES, sums[i], FB_FLOAT32);
  }
}

FB_SPECIALISED void multiply_if(const fb_fixed_tile* tile, int m, fb_geometry g) {
  if (tile->m != m) return;
  if (m <= FB_FIXED_FEWEST && FEWEST_STREAMS != STREAMS && tile->streams == FEWEST_STREAMS)
    multiply_as(*tile, (shape){m, FEWEST_STREAMS, g});
  else
    multiply_as(*tile, (shape){m, STREAMS, g});
}

/* Spelled out, because some compilers unroll a loop too late for `m` to count as a constant. */
FB_SPECIALISED void multiply(const fb_fixed_tile* tile, fb_geometry g) {
  _Static_assert(FB_FIXED_ROWS == 8, "one line for each height");
  multiply_if(tile, 1, g);
  multiply_if(tile, 2, g);
  multiply_if(tile, 3, g);
  multiply_if(tile, 4, g);
  multiply_if(tile, 5, g);
  multiply_if(tile, 6, g);
  multiply_if(tile, 7, g);
  multiply_if(tile, 8, g);
}

#define DEFINE_MULTIPLY(g) \
  static void multiply_##g(const fb_fixed_tile* tile) { multiply(tile, g); }
#define LIST_MULTIPLY(g) g < GEOMETRIES ? multiply_##g : NULL,
FB_GEOMETRIES(DEFINE_MULTIPLY)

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
#include "cpu/generic/slabs.h"
#else
#define accumulate NULL
#define unshuffle NULL
#endif

static double nanoseconds(fb_geometry g, int64_t units, int64_t m) {
  const int64_t in_quads = takes_quads(g, m) ? units & -QUAD_UNITS : 0;
  const double saved =
      (double)in_quads * QUAD_SAVING * (fb_has_halves(g) || fb_has_bytes(g) ? 0.75 : 1);
  return (double)(units * fb_ceil_div(m, FB_FIXED_ROWS)) * DECODE_NANOSECONDS +
         (double)m * ((double)units * ROW_NANOSECONDS - saved);
}

const fb_fixed_kernels KERNELS = {FB_LANES,
                                  FEWEST_STREAMS,
                                  STREAMS,
                                  nanoseconds,
                                  fill_order,
                                  pack,
                                  {FB_GEOMETRIES(LIST_MULTIPLY)},
                                  reduce,
                                  accumulate,
                                  unshuffle};
