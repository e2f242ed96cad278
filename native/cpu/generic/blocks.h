/* The vector decoder of any format that the scale loader serves. It follows generic/codec4.h, whose
 * look-up it uses for nibbles, and rounds each step as common/decode.h does. */
#include "cpu/generic/numbers.h"
#include "cpu/narrow.h"

typedef struct factors {
  fb_vector scale, zero_point, min, gain;
} factors;

/* What may meet a level, beside its scale. */
typedef enum terms { NO_TERM, ZERO_POINT, MIN, ANY_TERMS } terms;

/* What a variant of the decoder has as constants. */
typedef struct variant {
  fb_number codes; /* FB_LOW_NIBBLE_FIRST stands for both orders */
  terms terms;
  fb_dtype dtype;
} variant;

FB_SPECIALISED factors factors_at(const fb_format* f, const fb_scale_request* r, int64_t grain,
                                  variant v) {
  factors found = {fb_vset(r->scales[grain]), fb_vset(0), fb_vset(-0.0f), fb_vset(f->gain)};
  if (v.terms == ZERO_POINT || (v.terms == ANY_TERMS && f->zero_points))
    found.zero_point = fb_vset(r->offsets[grain]);
  if (v.terms == MIN || (v.terms == ANY_TERMS && f->mins)) found.min = fb_vset(r->offsets[grain]);
  return found;
}

FB_SPECIALISED fb_vector apply(fb_vector level, const factors* f, variant v) {
  if (v.terms == NO_TERM) return level * f->scale;
  if (v.terms == ZERO_POINT) return (level - f->zero_point) * f->scale;
  if (v.terms == MIN) return level * f->scale + f->min;
  return ((level - f->zero_point) * f->scale + f->min) * f->gain;
}

FB_SPECIALISED void look_up_unit(const decoder* table, const uint8_t* codes, bool low_first,
                                 void* out, fb_dtype dtype) {
  uint64_t __attribute__((vector_size(FB_UNIT_BYTES))) bytes;
  const uint64_t low = 0x0f0f0f0f0f0f0f0f;
  memcpy(&bytes, codes, sizeof bytes);
  if (low_first) bytes = (bytes & low) << 4 | (bytes >> 4 & low);
  decode_unit(table, (const uint8_t*)&bytes, out, dtype);
}

/* Levels are looked up as float32, and then scaled. */
FB_SPECIALISED void decode_levels(const fb_format* f, const fb_scale_request* r,
                                  const uint8_t* codes, char* restrict out, variant v) {
  const bool nibbles = v.codes == FB_LOW_NIBBLE_FIRST;
  const decoder table = make_decoder(f->levels, 1, FB_FLOAT32);
  for (int64_t at = 0; at < r->count << r->shift; at += FB_UNIT) {
    float levels[FB_UNIT];
    if (nibbles)
      look_up_unit(&table, codes + at / 2, f->codes == FB_LOW_NIBBLE_FIRST, levels, FB_FLOAT32);
    FB_UNROLL
    for (int half = 0; half < FB_UNIT; half += FB_UNIT / 2) {
      const factors found = factors_at(f, r, (at + half) >> r->shift, v);
      FB_UNROLL
      for (int i = half; i < half + FB_UNIT / 2; i += FB_LANES) {
        const fb_vector level = nibbles ? fb_vload(levels, i, FB_FLOAT32)
                                        : load_numbers((uintptr_t)codes, at + i, v.codes);
        fb_vstore(out, at + i, apply(level, &found, v), v.dtype);
      }
    }
  }
}

/* Rounding to 16 bits costs most, so a grain's sixteen values are rounded and then looked up. */
FB_SPECIALISED void decode_values(const fb_format* f, const fb_scale_request* r,
                                  const uint8_t* codes, char* restrict out, variant v) {
  for (int64_t grain = 0, at = 0; grain < r->count; grain++) {
    const factors found = factors_at(f, r, grain, v);
    float values[FB_LEVELS_4BIT];
    FB_UNROLL
    for (int i = 0; i < FB_LEVELS_4BIT; i += FB_LANES)
      fb_vstore(values, i, apply(fb_vload(f->levels, i, FB_FLOAT32), &found, v), FB_FLOAT32);
    const decoder table = make_decoder(values, 1, v.dtype);
    do
      look_up_unit(&table, codes + at / 2, f->codes == FB_LOW_NIBBLE_FIRST, fb_at(out, at, v.dtype),
                   v.dtype);
    while ((at += FB_UNIT) < (grain + 1) << r->shift);
  }
}

FB_SPECIALISED void decode_nibbles(const fb_format* f, const fb_scale_request* r,
                                   const uint8_t* codes, void* out, terms terms, fb_dtype dtype) {
  const variant v = {FB_LOW_NIBBLE_FIRST, terms, dtype};
  if (dtype == FB_FLOAT32 || r->shift == FB_SHIFT_16)
    decode_levels(f, r, codes, out, v);
  else
    decode_values(f, r, codes, out, v);
}

FB_SPECIALISED void decode_bytes(const fb_format* f, const fb_scale_request* r,
                                 const uint8_t* codes, void* out, terms terms, fb_dtype dtype) {
  if (f->codes == FB_I8)
    decode_levels(f, r, codes, out, (variant){FB_I8, terms, dtype});
  else if (f->codes == FB_U8)
    decode_levels(f, r, codes, out, (variant){FB_U8, terms, dtype});
  else
    decode_levels(f, r, codes, out, (variant){FB_E4M3, terms, dtype});
}

FB_SPECIALISED void decode_grains_as(const fb_weight* w, const fb_scale_request r,
                                     const uint8_t* codes, void* out, fb_dtype dtype) {
  fb_format f = w->format; /* a copy, which the stores cannot alias */
  f.codes = fb_wide_codes(w);
  const bool nibbles = fb_widens_to_nibbles(w);
  const terms found = f.gain != 1 ? ANY_TERMS : f.zero_points ? ZERO_POINT : f.mins ? MIN : NO_TERM;
  if (!nibbles && found == NO_TERM)
    decode_bytes(&f, &r, codes, out, NO_TERM, dtype);
  else if (!nibbles)
    decode_bytes(&f, &r, codes, out, ANY_TERMS, dtype);
  else if (found == NO_TERM)
    decode_nibbles(&f, &r, codes, out, NO_TERM, dtype);
  else if (found == ZERO_POINT)
    decode_nibbles(&f, &r, codes, out, ZERO_POINT, dtype);
  else if (found == MIN)
    decode_nibbles(&f, &r, codes, out, MIN, dtype);
  else
    decode_nibbles(&f, &r, codes, out, ANY_TERMS, dtype);
}

static void decode_grains(const fb_weight* w, const fb_scale_request* loaded, void* out,
                          fb_dtype dtype) {
  uint8_t room[FB_DECODED_PIECE];
  const int64_t first = loaded->first << loaded->shift;
  const uint8_t* codes = room;
  if (fb_is_narrow(w))
    FB_NAMED(fb_widen_codes)(w, first, loaded->count << loaded->shift, room);
  else
    codes = (const uint8_t*)w->parts[FB_CODES] + (first >> fb_is_4bit(w));
  FB_WITH_DTYPE(dtype, decode_grains_as, w, *loaded, codes, out);
}
