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
  const int64_t first = at >> 3, last = (at + bits - 1) >> 3;
  uint64_t word = source[first];
  if (bits <= 8)
    word |= (uint32_t)source[last] << 8;
  else
    for (int64_t i = first + 1; i <= last; i++) word |= (uint64_t)source[i] << 8 * (i - first);
  return (uint32_t)(word >> (at & 7)) & (UINT32_MAX >> (32 - bits));
}

/* Adds a field to elements `first` onward of the last axis. Element 0 has it at bit `start`. */
FB_ALWAYS_INLINE void fb_add_field(const fb_repacking* r, const fb_bit_field* field, int64_t start,
                                   int64_t first, int count, uint32_t* sums) {
  const uint8_t* source = (const uint8_t*)r->source;
  const uint32_t* order = (const uint32_t*)r->order;
  const int64_t stride = field->strides[r->axes - 1], last = r->shape[r->axes - 1] - 1;
  const int bits = field->bits, shift = field->shift, skipped = (int)(start & 7);
  const uint32_t mask = UINT32_MAX >> (32 - bits);
  const uint8_t* bytes = source + (start >> 3) + first * (stride >> 3);
  if (order) {
    for (int i = 0; i < count; i++)
      sums[i] += fb_bits_at(source, start + fb_min(order[first + i], last) * stride, bits) << shift;
  } else if (stride == 8 && skipped + bits <= 8) { /* most of GGUF's codes. This loop vectorizes */
    for (int i = 0; i < count; i++) sums[i] += ((bytes[i] >> skipped) & mask) << shift;
  } else if (stride % 8 == 0 && skipped + bits <= 8) {
    for (int i = 0; i < count; i++)
      sums[i] += ((bytes[i * (stride >> 3)] >> skipped) & mask) << shift;
  } else if (stride <= 4 && bits <= 4 && count % 8 == 0) { /* a stream: one read serves eight */
    for (int i = 0; i < count; i += 8) {
      uint32_t word = fb_bits_at(source, start + (first + i) * stride, 7 * (int)stride + bits);
      for (int j = i; j < i + 8; j++, word >>= stride) sums[j] += (word & mask) << shift;
    }
  } else {
    for (int i = 0; i < count; i++)
      sums[i] += fb_bits_at(source, start + (first + i) * stride, bits) << shift;
  }
}

/* A product gathers the low bits of eight bytes, or of four, in its top byte. */
FB_ALWAYS_INLINE void fb_store_plane(const uint32_t* sums, int count, int bits, uint8_t* out) {
  uint8_t fields[FB_REPACK_PIECE];
  for (int i = 0; i < count; i++) fields[i] = (uint8_t)(sums[i] & ((1u << bits) - 1));
  for (int i = 0; i < count * bits / 8; i++) {
    uint64_t word = 0;
    memcpy(&word, fields + i * 8 / bits, (size_t)(8 / bits));
    out[i] = (uint8_t)(word * (bits == 1 ? 0x0102040810204080u : 0x0104104000000000u) >> 56);
  }
}

/* Writes `count` elements, the first of which is element `at` of the whole. */
FB_ALWAYS_INLINE void fb_repack_run(const fb_repacking* r, const int64_t* starts, int64_t first,
                                    int64_t at, int count) {
  uint32_t sums[FB_REPACK_PIECE];
  for (int i = 0; i < count; i++) sums[i] = r->addend;
  for (int f = 0; f < r->field_count; f++)
    fb_add_field(r, &r->fields[f], starts[f], first, count, sums);

  uint8_t* out = (uint8_t*)r->out + (at * r->bits >> 3);
  if (r->bits == 1)
    fb_store_plane(sums, count, 1, out);
  else if (r->bits == 2)
    fb_store_plane(sums, count, 2, out);
  else if (r->bits == 4)
    for (int i = 0; i < count / 2; i++)
      out[i] = (uint8_t)((sums[2 * i] & 15) | sums[2 * i + 1] << 4);
  else if (r->bits == 8)
    for (int i = 0; i < count; i++) out[i] = (uint8_t)sums[i];
  else if (r->bits == 16)
    for (int i = 0; i < count; i++) ((uint16_t*)out)[i] = (uint16_t)sums[i];
  else
    for (int i = 0; i < count; i++) ((uint32_t*)out)[i] = sums[i];
}

/* Dividing 64-bit numbers takes several times as long, on GPUs and on older CPUs. */
FB_INLINE int64_t fb_quotient(int64_t a, int64_t b) {
  return b == 1 ? a : (a | b) >> 32 ? a / b : (int64_t)((uint32_t)a / (uint32_t)b);
}

FB_INLINE void fb_repack_piece(const fb_repacking* r, int64_t piece) {
  const int64_t length = r->shape[r->axes - 1], per_line = fb_ceil_div(length, FB_REPACK_PIECE);
  const int64_t line = fb_quotient(piece, per_line);
  const int64_t first = (piece - line * per_line) * FB_REPACK_PIECE, at = line * length + first;

  int64_t starts[FB_REPACK_FIELDS], rest = line;
  for (int f = 0; f < FB_REPACK_FIELDS; f++) starts[f] = r->fields[f].start;
  for (int axis = r->axes - 2; axis >= 0; axis--) {
    const int64_t outer = axis ? fb_quotient(rest, r->shape[axis]) : 0;
    for (int f = 0; f < r->field_count; f++)
      starts[f] += (rest - outer * r->shape[axis]) * r->fields[f].strides[axis];
    rest = outer;
  }

  /* With a constant count the loops unroll, and the sums stay in registers. */
  const int count = (int)fb_min(FB_REPACK_PIECE, length - first);
  if (count == FB_REPACK_PIECE)
    fb_repack_run(r, starts, first, at, FB_REPACK_PIECE);
  else if (count == FB_REPACK_PIECE / 2)
    fb_repack_run(r, starts, first, at, FB_REPACK_PIECE / 2);
  else
    fb_repack_run(r, starts, first, at, count);
}

#ifdef __cplusplus
}
#endif

#endif
