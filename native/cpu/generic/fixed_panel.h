/* Panel kernels in 16-bit fixed point, for linear. They follow generic/fixed.h,
 * and both operands' rows have its layout for x: four registers of words and one of scales. Of a
 * unit's four lanes there, the first is its scale, and the second its offset, or the sum of x that
 * meets it. With two scales to a unit, the other lanes are those of its second half.
 *
 * A pair of levels is broadcast against a register of rows of x, so a lane sums a whole unit before
 * it is scaled, where a single few-row step sums a quarter. That needs no more than a multiply and
 * an add for each sixteen or thirty-two products. The including file supplies: PANELS, TILE_SIZE
 * (registers of sums), WORD_NANOSECONDS, products(a, b), add_products(sum, a, b) */
#include "cpu/panel.h"

#ifdef __AVX512F__
#define REGISTER "+v"
#else
#define REGISTER "+x"
#endif

enum {
  PANEL_OUTPUTS = 192,
  NARROW_OUTPUTS = 4 * TILE_SIZE,
  STEP_WORDS = FB_FIXED_REGISTERS * FB_LANES,
  UNIT_LANES = 4,
  MOST_SCALES = FB_PANEL_DEPTH / STEP_WORDS * STEP_UNITS * 2 /* in a row */
};

/* `values` has one for each scale. Where a scale spans two units, the second gets `again` times it.
 */
FB_SPECIALISED void insert_offsets(fb_geometry g, const float* values, float again, int64_t units,
                                   float* row) {
  for (int64_t unit = 0; unit < units; unit++) {
    const float* from = values + fb_scale_count(g, unit);
    float* lanes =
        row + (unit / STEP_UNITS + 1) * STEP_WORDS - FB_LANES + unit % STEP_UNITS * UNIT_LANES;
    lanes[1] = g == FB_NIBBLES_64 && unit % 2 ? again * from[0] : from[0];
    if (fb_has_halves(g)) lanes[3] = from[1];
  }
}

static bool load_x(const fb_fixed_format* f, const void* x, int64_t count, float* row,
                   fb_dtype dtype) {
  float sums[MOST_SCALES];
  if (f->has_offsets) memset(sums, 0, sizeof sums);
  const bool suitable =
      FB_WITH_DTYPE(dtype, pack_as, f, x, count / FB_UNIT, 1, (char*)row, sums, true);
  if (f->has_offsets) insert_offsets(f->geometry, sums, 0, count / FB_UNIT, row);
  return suitable;
}

FB_SPECIALISED void load_steps(const fb_fixed_rows w, weights* row, fb_geometry g) {
  const tables lookup = make_tables(w.format, g);
  weights* step = row;
  int64_t unit = 0;
  for (; unit + STEP_UNITS <= w.units; unit += STEP_UNITS)
    *step++ = decode_step(&lookup, w.codes + fb_code_bytes(g, unit),
                          w.scales + fb_scale_count(g, unit), STEP_UNITS);
  if (unit < w.units)
    *step = decode_step(&lookup, w.codes + fb_code_bytes(g, unit),
                        w.scales + fb_scale_count(g, unit), (int)(w.units - unit));
  if (w.format->has_offsets) insert_offsets(g, w.offsets, 1, w.units, (float*)row);
}

static void load_w(const fb_fixed_rows* w, float* row) {
#define LOAD_IF(g) \
  if (g < GEOMETRIES && w->format->geometry == g) load_steps(*w, (weights*)row, g);
  FB_GEOMETRIES(LOAD_IF)
}

/* What a variant of the tile has as constants. */
typedef struct tile_shape {
  int vectors; /* of rows of x */
  int lanes;   /* of a unit that share a scale */
  bool offsets;
} tile_shape;

FB_SPECIALISED void add_lanes(const float* w, const float* x, float* sums, tile_shape s) {
  const int vectors = s.vectors, rows = vectors * FB_LANES;
  fb_words partial[TILE_SIZE];
  FB_UNROLL
  for (int pair = 0; pair < 4 * s.lanes; pair++) {
    const int word = pair / s.lanes * FB_LANES + pair % s.lanes;
    FB_UNROLL
    for (int at = 0; at < TILE_SIZE; at++) {
      const fb_words levels = fb_vbits(fb_vset(w[at / vectors * FB_PANEL_STRIDE + word]));
      const fb_words values =
          fb_vbits(fb_vload(x, word * rows + at % vectors * FB_LANES, FB_FLOAT32));
      partial[at] = pair ? add_products(partial[at], levels, values) : products(levels, values);
      __asm__(""
              : REGISTER(
                  partial[at])); /* or the compiler regroups the sums and runs out of registers */
    }
  }
  FB_UNROLL
  for (int at = 0; at < TILE_SIZE; at++) {
    const int word = STEP_WORDS - FB_LANES;
    const fb_vector x_scales = fb_vload(x, word * rows + at % vectors * FB_LANES, FB_FLOAT32);
    fb_vector sum = fb_vfma(fb_vmul(fb_vfrom_integers(partial[at]), x_scales),
                            fb_vset(w[at / vectors * FB_PANEL_STRIDE + word]),
                            fb_vload(sums, at * FB_LANES, FB_FLOAT32));
    if (s.offsets)
      sum = fb_vfma(fb_vload(x, (word + 1) * rows + at % vectors * FB_LANES, FB_FLOAT32),
                    fb_vset(w[at / vectors * FB_PANEL_STRIDE + word + 1]), sum);
    fb_vstore(sums, at * FB_LANES, sum, FB_FLOAT32);
  }
}

FB_SPECIALISED void tile_of(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                            uintptr_t ahead, tile_shape s) {
  if (s.vectors > 1) fb_prefetch_share(ahead, TILE_SIZE * FB_LANES, PANEL_OUTPUTS);
  FB_UNROLL
  for (int at = 0; fresh && at < TILE_SIZE; at++)
    fb_vstore(sums, at * FB_LANES, fb_vset(0), FB_FLOAT32);
  for (uint32_t lane = 0; lane < depth / STEP_WORDS * FB_LANES; lane += (uint32_t)s.lanes) {
    const int64_t word = lane / FB_LANES * STEP_WORDS + lane % FB_LANES;
    add_lanes(w + word, x + word * s.vectors * FB_LANES, sums, s);
    __asm__("" ::: "memory"); /* the sums stay in memory, as there are no registers for them */
  }
}

/* In the order of fb_fixed_panel_index. */
#define TILES(X) \
  X(1, 4, 0) X(2, 4, 0) X(1, 4, 1) X(2, 4, 1) X(1, 2, 0) X(2, 2, 0) X(1, 2, 1) X(2, 2, 1)

#define DEFINE_TILE(vectors, lanes, offsets)                                                \
  static void tile_##vectors##lanes##offsets(const float* w, const float* x, int64_t depth, \
                                             float* sums, bool fresh, uintptr_t ahead) {    \
    tile_of(w, x, depth, sums, fresh, ahead, (tile_shape){vectors, lanes, offsets});        \
  }
TILES(DEFINE_TILE)

#define LIST_TILE(vectors, lanes, offsets)                          \
  {.group = STEP_UNITS * FB_UNIT,                                   \
   .group_words = STEP_WORDS,                                       \
   .tile_outputs = TILE_SIZE / (vectors),                           \
   .tile_rows = (vectors) * FB_LANES,                               \
   .panel_outputs = (vectors) > 1 ? PANEL_OUTPUTS : NARROW_OUTPUTS, \
   .word_nanoseconds = TILE_SIZE * WORD_NANOSECONDS,                \
   .tile = tile_##vectors##lanes##offsets,                          \
   .load_x = load_x,                                                \
   .load_w = load_w},

const fb_panel_kernels PANELS[] = {TILES(LIST_TILE)};
