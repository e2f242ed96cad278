/* Which weights the fixed-point kernels can read, and how. */
#include "cpu/fixed.h"

float fb_whole_one(const fb_weight* w, float most) {
  float one = 1;
  for (int code = 0; code < FB_LEVELS_4BIT; code++) {
    const float level = w->format.levels[code];
    if (!(fabsf(level) <= most)) return 0;
    while (one <= 8 && level * one != (float)(int)(level * one)) one *= 2;
  }
  for (int code = 0; code < FB_LEVELS_4BIT; code++)
    if (fabsf(w->format.levels[code]) * one > most) return 0;
  return one <= 8 ? one : 0;
}

/* What the levels of nibbles are multiplied by, or 0 if they do not fit. */
static float fixed_one(const fb_weight* w) {
  const fb_code_book* book = fb_code_book_of(w);
  if (book) return fb_has_offsets(w) ? 0 : book->fixed_one;
  return fb_whole_one(w, FB_FIXED_ONE / 2);
}

fb_geometry fb_geometry_of(const fb_weight* w) {
  const int shift = fb_grain_shift(w);
  const bool halves = shift == FB_SHIFT_16;
  if (w->cols % FB_UNIT || shift < FB_SHIFT_16 || w->format.gain != 1) return FB_NO_GEOMETRY;
  if (fb_wide_codes(w) == FB_I8) return halves ? FB_SIGNED_16 : FB_SIGNED_32;
  if (fb_wide_codes(w) == FB_U8) return halves ? FB_NO_GEOMETRY : FB_UNSIGNED_32;
  if (!fb_widens_to_nibbles(w) || fixed_one(w) == 0) return FB_NO_GEOMETRY;
  if (shift == FB_SHIFT_64 && w->cols % (2 * FB_UNIT) == 0) return FB_NIBBLES_64;
  return halves ? FB_NIBBLES_16 : FB_NIBBLES_32;
}

const fb_fixed_kernels* fb_fixed_of(int32_t t, const fb_weight* weight, fb_product product) {
  const fb_fixed_kernels* const fastest_first[] = {
      FB_VNNI_OR(t, &fb_fixed_vnni, NULL),       FB_AVX512_OR(t, &fb_fixed_avx512, NULL),
      FB_AVX2_OR(t, &fb_fixed_avx2, NULL),       FB_I8MM_OR(t, &fb_fixed_i8mm, NULL),
      FB_DOTPROD_OR(t, &fb_fixed_dotprod, NULL), FB_NEON_OR(t, &fb_fixed_neon, NULL)};
  const fb_geometry geometry = fb_geometry_of(weight);
  if (geometry == FB_NO_GEOMETRY) return NULL;
  for (size_t i = 0; i < sizeof fastest_first / sizeof *fastest_first; i++) {
    const fb_fixed_kernels* k = fastest_first[i];
    if (k && k->multiply[geometry] && (product == FB_LINEAR || k->accumulate)) return k;
  }
  return NULL;
}

bool fb_counts(const fb_weight* w) {
  for (int code = 0; code < FB_LEVELS_4BIT; code++)
    if (w->format.levels[code] != (float)code) return false;
  return true;
}

void fb_describe_fixed(int32_t target, const fb_fixed_kernels* kernels, const fb_weight* w,
                       fb_fixed_format* f) {
  fb_geometry geometry = fb_geometry_of(w);
  if (geometry == FB_NIBBLES_32 && kernels->multiply[FB_SMALL_32] && !fb_code_book_of(w) &&
      fb_whole_one(w, INT8_MAX) != 0)
    geometry = fb_counts(w) ? FB_COUNTING_32 : FB_SMALL_32;
  const bool nibbles = !fb_has_bytes(geometry);
  const float one = nibbles && geometry != FB_COUNTING_32 ? fixed_one(w) : 1;
  *f = (fb_fixed_format){.weight = w,
                         .target = target,
                         .geometry = geometry,
                         .scales_are_ready = fb_scales_are_ready(w, fb_scale_shift(geometry)),
                         .has_offsets = fb_has_offsets(w),
                         .level_step = 1 / one,
                         .largest_level = nibbles ? 1 : UINT8_MAX,
                         .swaps_pairs = fb_wide_codes(w) == FB_LOW_NIBBLE_FIRST};
  for (int code = 0; nibbles && code < FB_LEVELS_4BIT; code++) {
    const float level = w->format.levels[code] * one;
    f->levels[code] = (int16_t)(level + copysignf(0.5f, level));
    f->largest_level = fb_max_magnitude(f->largest_level, f->levels[code]);
    for (int i = 0; i < 2; i++)
      f->level_bytes[i][code] = (uint8_t)((uint16_t)f->levels[code] >> 8 * i);
  }
  kernels->fill_order(f);
}
