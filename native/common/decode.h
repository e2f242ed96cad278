/* The scalar decoder: any element of any format, on the host or a device. It is the definition of
 * fb_format, and what the generic kernels of every backend call. */
#ifndef FEWBITS_COMMON_DECODE_H
#define FEWBITS_COMMON_DECODE_H

#include "common/grids.h"
#include "common/trellis.h"

FB_INLINE float fb_float_at(uintptr_t part, int64_t index) {
  float value;
  FB_READ(float, value, part, index);
  return value;
}

FB_INLINE int fb_number_bytes(fb_number type) {
  return type == FB_F32 ? 4 : type == FB_F16 || type == FB_BF16 ? 2 : 1;
}

/* The value of a byte. `table` is read for FB_LOOKUP only. */
FB_INLINE float fb_byte_value(fb_number type, uint32_t byte, uintptr_t table) {
  const uint32_t nan = 0x7fc00000;
  if (type == FB_LOOKUP) return fb_float_at(table, byte);
  if (type == FB_E8M0) return fb_bits_float(byte == 255 ? nan : byte ? byte << 23 : 1u << 22);
  if (type == FB_E8M0_HALF) return fb_bits_float(byte > 1 ? (byte - 1) << 23 : 1u << (21 + byte));
  if (type != FB_E4M3) return (float)(type == FB_I8 ? (int8_t)byte : (int)byte);
  const uint32_t rest = byte & 127;
  const float size = rest < 8 ? (float)rest * 0x1p-9f
                              : fb_bits_float(rest == 127 ? nan : (rest << 20) + ((127 - 7) << 23));
  return byte & 128 ? -size : size;
}

/* Of a stream of fields of 1, 2 or 4 bits. */
FB_INLINE int fb_field_at(uintptr_t part, int width, int64_t index) {
  return ((const uint8_t*)part)[index * width >> 3] >> (index * width & 7) & ((1 << width) - 1);
}

/* An element of a part that does not hold codes of fewer than 8 bits. */
FB_INLINE float fb_number_at(uintptr_t part, fb_number type, int64_t index, uintptr_t table) {
  if (type == FB_F32) return fb_float_at(part, index);
  if (type == FB_U4) return (float)fb_field_at(part, 4, index);
  if (fb_number_bytes(type) == 1) return fb_byte_value(type, ((const uint8_t*)part)[index], table);
  uint16_t bits;
  FB_READ(uint16_t, bits, part, index);
  return type == FB_F16 ? fb_from_float16(bits) : fb_from_bfloat16(bits);
}

/* Where a column is stored. A damaged position stays inside the row. */
FB_INLINE int64_t fb_position(const fb_weight* w, int64_t matrix, int64_t col) {
  uint32_t position;
  FB_READ(uint32_t, position, w->parts[FB_POSITIONS], matrix * w->cols + col);
  return fb_min(position, w->cols - 1);
}

FB_INLINE int64_t fb_stored_col(const fb_weight* w, int64_t row, int64_t col) {
  return w->format.permuted ? fb_position(w, row / w->matrix_rows, col) : col;
}

/* From here on, a column is a stored one. */

/* The row of the scales that serves a row of the weight. */
FB_INLINE int64_t fb_scale_row(const fb_weight* w, int64_t row) {
  const int64_t height = w->format.block_rows;
  if (height == 1) return row;
  const int64_t matrix = row / w->matrix_rows;
  return matrix * fb_ceil_div(w->matrix_rows, height) + (row - matrix * w->matrix_rows) / height;
}

/* An element's block, and how many elements of the row, from that one on, lie in it. */
typedef struct fb_span {
  int64_t block, count;
} fb_span;

FB_INLINE fb_span fb_span_at(const fb_weight* w, int64_t row, int64_t col) {
  const int64_t at = w->format.flat ? row * w->cols + col : col, along = at / w->blocksize;
  const fb_span span = {w->format.flat ? along : fb_scale_row(w, row) * fb_row_blocks(w) + along,
                        fb_min((along + 1) * w->blocksize - at, w->cols - col)};
  return span;
}

/* What the elements of a block share. Those that a format lacks change nothing, not even a -0. */
typedef struct fb_factors {
  float scale, zero_point, min;
} fb_factors;

/* A scale or a min. */
FB_INLINE float fb_factor_at(const fb_weight* w, uintptr_t part, uintptr_t nested_part,
                             int64_t block) {
  const fb_format* f = &w->format;
  const float stored = fb_number_at(part, f->scales, block, w->parts[FB_NESTED_TABLE]);
  if (f->nested == FB_ABSENT) return stored;
  const float nested = fb_number_at(nested_part, f->nested, block / w->nested_blocksize, 0);
  if (f->scales == FB_LOOKUP)
    return fb_unnest(stored, nested, fb_float_at(w->parts[FB_NESTED_OFFSET], 0));
  return f->nested_divides ? FB_DIV(stored, nested) : FB_MUL(stored, nested);
}

FB_INLINE fb_factors fb_factors_at(const fb_weight* w, int64_t block) {
  fb_factors factors = {fb_factor_at(w, w->parts[FB_SCALES], w->parts[FB_NESTED_SCALES], block),
                        0.0f, -0.0f};
  if (w->format.zero_points) factors.zero_point = ((const int8_t*)w->parts[FB_ZERO_POINTS])[block];
  if (w->format.mins)
    factors.min = fb_factor_at(w, w->parts[FB_MINS], w->parts[FB_NESTED_MINS], block);
  return factors;
}

FB_INLINE int fb_code_at(const fb_weight* w, int64_t row, int64_t col) {
  const uint8_t* codes = (const uint8_t*)w->parts[FB_CODES];
  const int64_t index = row * w->cols + col;
  if (!fb_is_4bit(w)) return codes[index];
  return fb_code_4bit(codes, index ^ (w->format.codes == FB_LOW_NIBBLE_FIRST));
}

FB_INLINE int fb_level_count(const fb_weight* w) {
  return fb_is_4bit(w) || fb_is_grid(w) ? 16 : FB_TABLE_LEVELS;
}

FB_INLINE float fb_level(const fb_weight* w, int code) {
  const float* levels = w->format.levels;
  if (w->format.codes == FB_PLANES) return levels[0] + (float)code * (levels[1] - levels[0]);
  return fb_level_count(w) == 16
             ? levels[code]
             : fb_byte_value(w->format.codes, (uint32_t)code, w->parts[FB_TABLE]);
}

FB_INLINE float fb_level_at(const fb_weight* w, int64_t row, int64_t col) {
  const int64_t index = row * w->cols + col;
  if (fb_is_grid(w)) return fb_grid_level(w, index);
  if (w->format.codes == FB_PLANES) {
    const int bits = w->format.bits;
    int code = 0;
    for (int width = 1; width <= 4; width *= 2)
      if (bits & width)
        code |= fb_field_at(w->parts[fb_plane_part(bits, width)], width, index)
                << fb_plane_shift(bits, width);
    return fb_level(w, code);
  }
  return fb_level(w, fb_code_at(w, row, col));
}

FB_INLINE float fb_apply(float level, fb_factors factors, float gain) {
  const float scaled = FB_MUL(FB_ADD(level, -factors.zero_point), factors.scale);
  return FB_MUL(FB_ADD(scaled, factors.min), gain);
}

/* Decodes `count` elements of one row, from the weight's own column `col` on. Of trellis codes it
 * takes only what fb_levels_of gives. */
FB_INLINE void fb_decode_row(const fb_weight* w, int64_t row, int64_t col, int count, float* out) {
  if (fb_is_trellis(w)) {
    const uintptr_t tiles = fb_tiles_of_row(w, row);
    for (int i = 0; i < count; i++) out[i] = fb_trellis_level_at(&w->format, tiles, row, col + i);
    return;
  }
  for (int done = 0; done < count;) {
    const int64_t stored = fb_stored_col(w, row, col + done);
    const fb_span span = fb_span_at(w, row, stored);
    const fb_factors factors = fb_factors_at(w, span.block);
    const int run = w->format.permuted ? 1 : (int)fb_min(span.count, count - done);
    for (int i = 0; i < run; i++)
      out[done++] = fb_apply(fb_level_at(w, row, stored + i), factors, w->format.gain);
  }
}

#endif
