/* Panel kernels in 16-bit fixed point, for linear on 4-bit weights. They follow generic/fixed.h,
 * and both operands' rows have its layout for x: four registers of words and one of scales.
 *
 * A pair of levels is broadcast against a register of rows of x, so a lane sums a whole unit before
 * it is scaled, where the few-row kernels sum a quarter. That needs no more than a multiply and an
 * add for each sixteen or thirty-two products. The including file supplies:
 *   PANELS, TILE_SIZE (registers of sums), WORD_NANOSECONDS, products(a, b), add_products(sum, a,
 * b) */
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
  UNIT_LANES = 4
};

static bool load_x(const fb_weight* weight, const void* x, int64_t count, float* row,
                   fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, pack_as, fb_code_book_of(weight), x, count / FB_UNIT, 1, (char*)row,
                       true);
}

FB_SPECIALISED void load_steps(const fb_fixed_rows w, weights* row, int shift) {
  const tables lookup = make_tables(w.book, shift);
  int64_t unit = 0;
  for (; unit + STEP_UNITS <= w.units; unit += STEP_UNITS)
    *row++ = decode_step(&lookup, w.codes + unit * FB_UNIT_BYTES, w.scales + (unit >> shift),
                         STEP_UNITS);
  if (unit < w.units)
    *row = decode_step(&lookup, w.codes + unit * FB_UNIT_BYTES, w.scales + (unit >> shift),
                       (int)(w.units - unit));
}

static void load_w(const fb_weight* weight, int64_t first, int64_t count, float* row) {
  float buffer[FB_PANEL_DEPTH / STEP_WORDS * STEP_UNITS];
  const fb_fixed_rows w = fb_fixed_rows_at(&KERNELS, weight, first, 1, count / FB_UNIT, buffer);
  if (w.scale_shift)
    load_steps(w, (weights*)row, 1);
  else
    load_steps(w, (weights*)row, 0);
}

FB_SPECIALISED void add_unit(const float* w, const float* x, float* sums, int vectors) {
  const int rows = vectors * FB_LANES;
  fb_words partial[TILE_SIZE];
  FB_UNROLL
  for (int pair = 0; pair < FB_UNIT / 2; pair++) {
    const int word = pair / UNIT_LANES * FB_LANES + pair % UNIT_LANES;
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
    const fb_vector sum = fb_vfma(fb_vmul(fb_vfrom_integers(partial[at]), x_scales),
                                  fb_vset(w[at / vectors * FB_PANEL_STRIDE + word]),
                                  fb_vload(sums, at * FB_LANES, FB_FLOAT32));
    fb_vstore(sums, at * FB_LANES, sum, FB_FLOAT32);
  }
}

FB_SPECIALISED void tile_of(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                            uintptr_t ahead, int vectors) {
  if (vectors > 1) fb_prefetch_share(ahead, TILE_SIZE * FB_LANES, PANEL_OUTPUTS);
  FB_UNROLL
  for (int at = 0; fresh && at < TILE_SIZE; at++)
    fb_vstore(sums, at * FB_LANES, fb_vset(0), FB_FLOAT32);
  for (uint32_t unit = 0; unit < depth / STEP_WORDS * STEP_UNITS; unit++) {
    const int64_t word = unit / STEP_UNITS * STEP_WORDS + unit % STEP_UNITS * UNIT_LANES;
    add_unit(w + word, x + word * vectors * FB_LANES, sums, vectors);
    __asm__("" ::: "memory"); /* the sums stay in memory, as there are no registers for them */
  }
}

static void narrow_tile(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                        uintptr_t ahead) {
  tile_of(w, x, depth, sums, fresh, ahead, 1);
}

static void wide_tile(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                      uintptr_t ahead) {
  tile_of(w, x, depth, sums, fresh, ahead, 2);
}

#define PANEL(vectors, function, outputs)            \
  {.group = STEP_UNITS * FB_UNIT,                    \
   .group_words = STEP_WORDS,                        \
   .tile_outputs = TILE_SIZE / (vectors),            \
   .tile_rows = (vectors) * FB_LANES,                \
   .panel_outputs = outputs,                         \
   .word_nanoseconds = TILE_SIZE * WORD_NANOSECONDS, \
   .tile = function,                                 \
   .load_x = load_x,                                 \
   .load_w = load_w}

const fb_panel_kernels PANELS[2] = {PANEL(1, narrow_tile, NARROW_OUTPUTS),
                                    PANEL(2, wide_tile, PANEL_OUTPUTS)};
