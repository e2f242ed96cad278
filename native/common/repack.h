/* The gather of bit fields behind fb_repack. Every backend runs it, a piece to a task: up to 32
 * elements along the last axis, which share the cost of finding their place. */
#ifndef FEWBITS_COMMON_REPACK_H
#define FEWBITS_COMMON_REPACK_H

#include "common/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { FB_REPACK_PIECE = 32 };

fb_status fb_backend_repack(const fb_context* context, const fb_repacking* r, int64_t pieces);

/* Touches no byte that the field has no bit in. */
FB_INLINE uint32_t fb_bits_at(const uint8_t* source, int64_t at, int bits) {
  const uint8_t* bytes = source + (at >> 3);
  const int skipped = (int)(at & 7);
  uint64_t word = bytes[0];
  for (int have = 8; have < skipped + bits; have += 8) word |= (uint64_t)bytes[have >> 3] << have;
  return (uint32_t)(word >> skipped) & (UINT32_MAX >> (32 - bits));
}

/* Adds a field to elements `first` onward of the last axis. Element 0 has it at bit `start`. */
FB_INLINE void fb_add_field(const fb_repacking* r, const fb_bit_field* field, int64_t start,
                            int64_t first, int count, uint32_t* sums) {
  const uint8_t* source = (const uint8_t*)r->source;
  const uint32_t* order = (const uint32_t*)r->order;
  const int64_t stride = field->strides[r->axes - 1], last = r->shape[r->axes - 1] - 1;
  const int bits = field->bits, shift = field->shift, skipped = (int)(start & 7);
  if (!order && stride == 8 && skipped + bits <= 8) { /* GGUF's codes. This loop vectorizes */
    const uint8_t* bytes = source + (start >> 3) + first;
    for (int i = 0; i < count; i++)
      sums[i] += ((bytes[i] >> skipped) & ((1u << bits) - 1)) << shift;
    return;
  }
  for (int i = 0; i < count; i++) {
    const int64_t index = order ? fb_min(order[first + i], last) : first + i;
    sums[i] += fb_bits_at(source, start + index * stride, bits) << shift;
  }
}

FB_INLINE void fb_repack_piece(const fb_repacking* r, int64_t piece) {
  const int64_t length = r->shape[r->axes - 1], per_line = fb_ceil_div(length, FB_REPACK_PIECE);
  const int64_t line = per_line == 1 ? piece : piece / per_line;
  const int64_t first = (piece - line * per_line) * FB_REPACK_PIECE, at = line * length + first;
  const int count = (int)fb_min(FB_REPACK_PIECE, length - first);

  int64_t starts[FB_REPACK_FIELDS], rest = line;
  for (int f = 0; f < FB_REPACK_FIELDS; f++) starts[f] = r->fields[f].start;
  for (int axis = r->axes - 2; axis >= 0; axis--) {
    const int64_t outer = axis ? rest / r->shape[axis] : 0, index = rest - outer * r->shape[axis];
    for (int f = 0; f < r->field_count; f++) starts[f] += index * r->fields[f].strides[axis];
    rest = outer;
  }

  uint32_t sums[FB_REPACK_PIECE];
  for (int i = 0; i < FB_REPACK_PIECE; i++) sums[i] = r->addend;
  for (int f = 0; f < r->field_count; f++)
    fb_add_field(r, &r->fields[f], starts[f], first, count, sums);

  uint8_t* out = (uint8_t*)r->out + at * r->bits / 8;
  if (r->bits == 4)
    for (int i = 0; i < count / 2; i++)
      out[i] = (uint8_t)((sums[2 * i] & 15) | sums[2 * i + 1] << 4);
  else if (r->bits == 8)
    for (int i = 0; i < count; i++) out[i] = (uint8_t)sums[i];
  else if (r->bits == 16)
    for (int i = 0; i < count; i++) ((uint16_t*)out)[i] = (uint16_t)sums[i];
  else
    for (int i = 0; i < count; i++) ((uint32_t*)out)[i] = sums[i];
}

#ifdef __cplusplus
}
#endif

#endif
