#include "cpu/codec4.h"

#include "cpu/scalar/words.h"

typedef const fb_code_book* encoder;

FB_SPECIALISED encoder make_encoder(const fb_code_book* book) { return book; }

FB_SPECIALISED void encode_unit(const fb_code_book* const* book, const void* values, float inverse,
                                uint8_t* codes, fb_dtype dtype) {
  for (int i = 0; i < FB_UNIT_BYTES; i++)
    codes[i] = (uint8_t)(fb_encode_value(*book, fb_load(values, 2 * i, dtype) * inverse) << 4 |
                         fb_encode_value(*book, fb_load(values, 2 * i + 1, dtype) * inverse));
}

/* The block's sixteen values, already rounded to the dtype. */
typedef union decoder {
  float wide[FB_LEVELS_4BIT];
  uint16_t narrow[FB_LEVELS_4BIT];
} decoder;

FB_SPECIALISED decoder make_decoder(const float* levels, float scale, fb_dtype dtype) {
  decoder values;
  for (int code = 0; code < FB_LEVELS_4BIT; code++)
    fb_store(&values, code, levels[code] * scale, dtype);
  return values;
}

FB_SPECIALISED void decode_unit(const decoder* values, const uint8_t* codes, void* out,
                                fb_dtype dtype) {
  FB_UNROLL
  for (int i = 0; i < FB_UNIT; i++)
    memcpy(fb_at(out, i, dtype), fb_at(values, fb_code_4bit(codes, i), dtype),
           (size_t)fb_dtype_bytes(dtype));
}

/* With one lane, unrolling a unit only multiplies the code. */
#undef FB_UNROLL
#define FB_UNROLL _Pragma("GCC unroll 1")

#include "cpu/generic/codec4.h"
