/* The loops of the kernels in fixed.h. The including file supplies, after its vector.h:
 *   KERNELS, DECODE_NANOSECONDS, ROW_NANOSECONDS
 *   store_unit(values, scale, out): rounds a unit into its 128 bits of each of the five registers
 *   tables, make_tables(book, scale_shift)
 *   weights, decode_step(&tables, codes, scales, units): with a member `scales`
 *   dot_step(&weights, x): the lanes' integer sums, as float32 */
#include "cpu/fixed.h"

enum {
  STEP_UNITS = FB_LANES / 4,
  STEP_BYTES = STEP_UNITS * FB_UNIT_BYTES,
  X_BYTES = FB_FIXED_REGISTERS * STEP_BYTES
};

/* Outside this range a unit's scale would underflow, or its sum overflow. */
#define SMALLEST_UNIT 0x1p-96f
#define LARGEST_UNIT 0x1p120f

FB_SPECIALISED bool pack_as(const fb_code_book* book, const void* x, int64_t units, int m,
                            char* packed, fb_dtype dtype) {
  const float step = 1 / (book->fixed_one * FB_FIXED_ONE);
  if (units % STEP_UNITS) memset(packed + units / STEP_UNITS * m * X_BYTES, 0, X_BYTES);
  for (int64_t unit = 0; unit < units; unit++) {
    fb_vector values[FB_UNIT / FB_LANES], top = fb_vset(0);
    FB_UNROLL
    for (int i = 0; i < FB_UNIT / FB_LANES; i++) {
      values[i] = fb_vload(x, unit * FB_UNIT + i * FB_LANES, dtype);
      top = fb_vmax_magnitude(top, values[i]);
    }
    const float largest = fb_vlargest(top);
    if (largest != 0 && !(largest >= SMALLEST_UNIT && largest <= LARGEST_UNIT)) return false;
    const fb_vector inverse = fb_vset(largest != 0 ? FB_FIXED_ONE / largest : 0);
    FB_UNROLL
    for (int i = 0; i < FB_UNIT / FB_LANES; i++) values[i] = fb_vmul(values[i], inverse);
    store_unit(values, largest * step,
               packed + unit / STEP_UNITS * m * X_BYTES + unit % STEP_UNITS * FB_UNIT_BYTES);
  }
  return true;
}

static bool pack(const fb_code_book* book, const void* x, int64_t units, int m, char* packed,
                 fb_dtype dtype) {
  return FB_WITH_DTYPE(dtype, pack_as, book, x, units, m, packed);
}

/* x's scale goes first, so that no intermediate is much smaller than both x and the result. */
FB_SPECIALISED void add_step(const weights* w, const char* x, fb_vector* sums, int m) {
  FB_UNROLL
  for (int i = 0; i < m; i++, x += X_BYTES) {
    const fb_vector x_scales = fb_vload(x + X_BYTES - STEP_BYTES, 0, FB_FLOAT32);
    sums[i] = fb_vfma(fb_vmul(dot_step(w, x), x_scales), w->scales, sums[i]);
  }
}

FB_SPECIALISED void multiply_of(const fb_fixed_tile t, int m) {
  const tables lookup = make_tables(t.book, t.scale_shift);
  const int64_t whole = t.units & -STEP_UNITS;
  for (int64_t row = 0; row < t.rows; row++) {
    const uint8_t* codes = t.codes + row * t.row_units * FB_UNIT_BYTES;
    const fb_stored_float* scales = t.scales + (row * t.row_units >> t.scale_shift);
    const int64_t ahead = (int64_t)(t.ahead - (uintptr_t)codes) + row * t.units * FB_UNIT_BYTES;
    const char* x = t.x;
    fb_vector sums[FB_FIXED_ROWS];
    FB_UNROLL
    for (int i = 0; i < m; i++)
      sums[i] = t.fresh ? fb_vset(0)
                        : fb_vload(t.partial, (i * t.partial_rows + row) * FB_LANES, FB_FLOAT32);
    for (int64_t unit = 0; unit < whole; unit += STEP_UNITS) {
      fb_prefetch(codes, ahead);
      const weights w = decode_step(&lookup, codes, scales + (unit >> t.scale_shift), STEP_UNITS);
      add_step(&w, x, sums, m);
      codes += STEP_BYTES;
      x += m * X_BYTES;
    }
    if (whole < t.units) {
      fb_prefetch(codes, ahead);
      const weights w =
          decode_step(&lookup, codes, scales + (whole >> t.scale_shift), (int)(t.units - whole));
      add_step(&w, x, sums, m);
    }
    FB_UNROLL
    for (int i = 0; i < m; i++)
      fb_vstore(t.partial, (i * t.partial_rows + row) * FB_LANES, sums[i], FB_FLOAT32);
  }
}

static void multiply(const fb_fixed_tile* tile) {
  FB_UNROLL
  for (int m = 1; m <= FB_FIXED_ROWS; m++)
    if (tile->m == m) multiply_of(*tile, m);
}

static void reduce(const float* partial, int64_t count, float* sums) {
  int64_t i = 0;
  for (; i + FB_LANES <= count; i += FB_LANES) {
    fb_vector square[FB_LANES];
    FB_UNROLL
    for (int r = 0; r < FB_LANES; r++)
      square[r] = fb_vload(partial, (i + r) * FB_LANES, FB_FLOAT32);
    fb_vtranspose(square);
    FB_UNROLL
    for (int r = 1; r < FB_LANES; r++) square[0] = fb_vadd(square[0], square[r]);
    fb_vstore(sums, i, square[0], FB_FLOAT32);
  }
  for (; i < count; i++) sums[i] = fb_vsum(fb_vload(partial, i * FB_LANES, FB_FLOAT32));
}

const fb_fixed_kernels KERNELS = {FB_LANES, DECODE_NANOSECONDS, ROW_NANOSECONDS,
                                  pack,     multiply,           reduce};
