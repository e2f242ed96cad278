/* The matmul kernels of fixed.h, for slabs.c. They follow generic/fixed.h. */

enum { HALVES = 8 }; /* registers of float32 that a step's levels fill */
#define HIGH_WORD 65536.0f

/* Each word is converted from the top of its lane. */
FB_SPECIALISED void accumulate_step(const fb_fixed_rows* w, const tables* lookup, fb_geometry g,
                                    int64_t unit, int units, const float* factors, float* sums) {
  fb_vector total[HALVES];
  FB_UNROLL
  for (int i = 0; i < HALVES; i++) total[i] = fb_vload(sums, i * FB_LANES, FB_FLOAT32);
  for (int64_t j = 0; j < w->count; j++) {
    const int64_t at = j * w->units + unit;
    /* These cover the next rows in order. */
    FB_UNROLL
    for (int line = 0; line < fb_code_bytes(g, STEP_UNITS); line += FB_CACHE_LINE)
      fb_prefetch(w->codes, fb_code_bytes(g, w->count * (w->units + unit) + j * STEP_UNITS) + line);
    const weights row = decode_step(lookup, w->codes + fb_code_bytes(g, at),
                                    w->scales + fb_scale_count(g, at), units);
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

FB_SPECIALISED void accumulate_as(const fb_fixed_rows w, const float* factors, float* sums,
                                  fb_geometry g) {
  const tables lookup = make_tables(w.format, g);
  const int64_t whole = w.units & -STEP_UNITS;
  for (int64_t unit = 0; unit < whole; unit += STEP_UNITS)
    accumulate_step(&w, &lookup, g, unit, STEP_UNITS, factors, sums + unit * FB_UNIT);
  if (whole < w.units)
    accumulate_step(&w, &lookup, g, whole, (int)(w.units - whole), factors, sums + whole * FB_UNIT);
}

/* Lanes past a row's end sum whatever follows it, and are never read. */
static void accumulate_offsets(const fb_fixed_rows w, const float* factors, float* sums) {
  const int64_t count = fb_scale_count(w.format->geometry, w.units);
  for (int64_t i = 0; i < count; i += FB_LANES) {
    fb_vector total = fb_vload(sums, i, FB_FLOAT32);
    for (int64_t j = 0; j < w.count; j++)
      total = fb_vfma(fb_vload(w.offsets, j * count + i, FB_FLOAT32), fb_vset(factors[j]), total);
    fb_vstore(sums, i, total, FB_FLOAT32);
  }
}

static void accumulate(const fb_fixed_rows* w, const float* factors, float* sums,
                       float* offset_sums) {
  if (w->format->has_offsets) accumulate_offsets(*w, factors, offset_sums);
#define ACCUMULATE_IF(g) \
  if (g < GEOMETRIES && w->format->geometry == g) accumulate_as(*w, factors, sums, g);
  FB_GEOMETRIES(ACCUMULATE_IF)
}

static void unshuffle(const fb_fixed_format* f, const float* sums, int64_t units, float* plain) {
  const float step = f->level_step / HIGH_WORD;
  for (int64_t unit = 0; unit < units; unit++, plain += FB_UNIT) {
    const float* from = sums + unit / STEP_UNITS * HALVES * FB_LANES + unit % STEP_UNITS * 4;
    FB_UNROLL
    for (int i = 0; i < FB_UNIT; i++) {
      const int half = i / 4, lane = i % 4;
      plain[f->order[ELEMENT(half / 2, 2 * lane + half % 2)] ^ f->swaps_pairs] =
          from[half * FB_LANES + lane] * step;
    }
  }
}
