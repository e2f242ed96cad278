/* Four steps at once, for generic/fixed.h. Their registers are transposed within each
 * 128 bits, so that a lane holds a whole unit and not a quarter of one. A row of x then converts
 * and scales once for sixteen products, where single steps do so for every four. */

#define QUAD_SAVING 0.12 /* of ROW_NANOSECONDS */

/* With one row of x, bytes would save less than their transposing costs. */
FB_SPECIALISED bool takes_quads(fb_geometry g, int64_t m) { return !fb_has_bytes(g) || m > 1; }

/* Lane j of each 128 bits of register i changes places with lane i of register j. */
FB_SPECIALISED void transpose_quad(__m512i quad[FB_QUAD]) {
  __m512i pairs[FB_QUAD];
  FB_UNROLL
  for (int i = 0; i < FB_QUAD; i += 2) {
    __asm__("" : "+v"(quad[i]), "+v"(quad[i + 1])); /* or each is loaded twice */
    pairs[i] = _mm512_unpacklo_epi32(quad[i], quad[i + 1]);
    pairs[i + 1] = _mm512_unpackhi_epi32(quad[i], quad[i + 1]);
  }
  FB_UNROLL
  for (int i = 0; i < 2; i++) {
    quad[2 * i] = _mm512_unpacklo_epi64(pairs[i], pairs[i + 2]);
    quad[2 * i + 1] = _mm512_unpackhi_epi64(pairs[i], pairs[i + 2]);
  }
}

/* All of a quad's nibbles, or the bytes of one half of each unit. */
FB_SPECIALISED void load_quad(fb_geometry g, const uint8_t* codes, int half,
                              __m512i quad[FB_QUAD]) {
  FB_UNROLL
  for (int i = 0; i < FB_QUAD; i++, codes += fb_code_bytes(g, STEP_UNITS)) {
    quad[i] = _mm512_loadu_si512(codes);
    if (!fb_has_bytes(g)) continue;
    const __m512i more = _mm512_loadu_si512(codes + STEP_BYTES);
    quad[i] = half ? _mm512_shuffle_i32x4(quad[i], more, 0xdd)
                   : _mm512_shuffle_i32x4(quad[i], more, 0x88);
  }
  transpose_quad(quad);
}

/* Transposes a packed row of x likewise. */
static void pack_quads(int64_t units, int m, char* packed) {
  const int64_t spacing = m * X_BYTES;
  for (int64_t quad = 0; quad < units / QUAD_UNITS; quad++, packed += FB_QUAD * spacing)
    for (char* at = packed; at < packed + X_BYTES; at += STEP_BYTES) {
      __m512i registers[FB_QUAD];
      FB_UNROLL
      for (int i = 0; i < FB_QUAD; i++) registers[i] = _mm512_load_si512(at + i * spacing);
      transpose_quad(registers);
      FB_UNROLL
      for (int i = 0; i < FB_QUAD; i++) _mm512_store_si512(at + i * spacing, registers[i]);
    }
}

/* Each lane's scale, or with two to a unit, that of one half. */
FB_SPECIALISED fb_vector quad_scales(fb_geometry g, const fb_stored_float* scales, uint32_t half) {
  const fb_words lane = fb_vcount_from(0), unit = lane % FB_QUAD * STEP_UNITS + lane / FB_QUAD;
  if (g == FB_NIBBLES_64) return fb_vpick(fb_voctet((const void*)scales), unit / 2);
  const fb_vector first = _mm512_loadu_ps(scales);
  if (!fb_has_halves(g)) return _mm512_permutexvar_ps((__m512i)unit, first);
  return _mm512_permutex2var_ps(first, (__m512i)(2 * unit + half),
                                _mm512_loadu_ps(scales + FB_LANES));
}

/* Adds the products of register r of one step. */
FB_SPECIALISED void add_register(const tables* lookup, __m512i words[][FB_QUAD], int step, int r,
                                 bool fresh, const char* x, fb_words* dots, shape s) {
  const int source = fb_has_bytes(s.geometry) ? step % 2 * 2 + r / 2 : step;
  fb_words levels[FB_FIXED_STREAMS];
  FB_UNROLL
  for (int i = 0; i < s.streams; i++) levels[i] = (fb_words)levels_of(lookup, words[i][source], r);
  FB_UNROLL
  for (int row = 0; row < s.m; row++) {
    fb_words values = ((const fb_words*)(x + row * X_BYTES))[r];
    __asm__ volatile("" : "+v"(values)); /* loaded once for all the streams */
    FB_UNROLL
    for (int i = 0; i < s.streams; i++) {
      fb_words* dot = &dots[i * s.m + row];
      *dot = fresh ? products(levels[i], values) : add_products(*dot, levels[i], values);
      __asm__ volatile("" : "+v"(*dot)); /* keeps the chains of sums interleaved */
    }
  }
}

FB_SPECIALISED void add_scaled(const fb_fixed_tile* t, const fb_words* dots,
                               const fb_stored_float* scales, uint32_t half, const char* x,
                               fb_vector* sums, shape s) {
  FB_UNROLL
  for (int i = 0; i < s.streams; i++) {
    const fb_vector w_scales = quad_scales(s.geometry, scales + i * t->scale_spacing, half);
    FB_UNROLL
    for (int row = 0; row < s.m; row++) {
      const fb_vector x_scales = fb_vload(x + (row + 1) * X_BYTES - STEP_BYTES, 0, FB_FLOAT32);
      const int at = i * s.m + row;
      sums[at] = fb_vfma(fb_vmul(fb_vfrom_integers(dots[at]), x_scales), w_scales, sums[at]);
    }
  }
}

FB_SPECIALISED void add_quad(const fb_fixed_tile* t, const tables* lookup, const uint8_t* codes,
                             int64_t ahead, const fb_stored_float* scales, const char* x,
                             fb_vector* sums, shape s) {
  const int steps_per_scale = FB_QUAD >> fb_has_halves(s.geometry);
  __m512i words[FB_FIXED_STREAMS][FB_QUAD];
  fb_words dots[FB_FIXED_STREAMS * FB_FIXED_ROWS];
  FB_UNROLL
  for (int step = 0; step < FB_QUAD; step++, x += s.m * X_BYTES) {
    FB_UNROLL
    for (int i = 0; i < s.streams; i++)
      if (step % (FB_QUAD >> fb_has_bytes(s.geometry)) == 0)
        load_quad(s.geometry, codes + i * t->code_spacing, step / 2, words[i]);
    const uint8_t* lines = codes + fb_code_bytes(s.geometry, step * STEP_UNITS);
    prefetch_step(t, lines, ahead, s.m <= FB_FIXED_FEWEST, s);
    /* Where rows are cut, the next one has come only as far as the second-level cache. */
    if (s.m > FB_FIXED_FEWEST)
      prefetch_step(t, lines, fb_code_bytes(s.geometry, t->w.units), true, s);
    FB_UNROLL
    for (int r = 0; r < 4; r++)
      add_register(lookup, words, step, r, !r && step % steps_per_scale == 0, x, dots, s);
    if ((step + 1) % steps_per_scale == 0)
      add_scaled(t, dots, scales, (uint32_t)(step / steps_per_scale), x, sums, s);
  }
}
