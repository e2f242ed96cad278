/* common/grids.h, a register of words at a time. It follows a words.h. A set that can
 * look rows up in registers supplies permute_rows, which takes PERMUTED_REGISTERS. */
#include "cpu/generic/grid_fields.h"
#include "cpu/scales.h"

#ifndef PERMUTED_REGISTERS
#define PERMUTED_REGISTERS 0
#define permute_rows(...) (void)0
#endif

/* Each of the eight low bits of a variable goes to the bottom of a nibble. */
#define SPREAD_BITS(v) \
  (v = (v | v << 12) & 0x000f000f, v = (v | v << 6) & 0x03030303, (v | v << 3) & 0x11111111)

FB_SPECIALISED fb_words signs_at(const uint8_t* block, fb_grid_type type, uint32_t word) {
  fb_words v = field_at(block, type, type.signs, fb_vcount_from(word), word, word + FB_LANES - 1);
  if (type.signs.bits == 1) return (0 - v) & 0x88888888;
  v = SPREAD_BITS(v);
  /* The product's top nibble counts the others. */
  return (type.signs.bits == 7 ? v | (v * 0x11111111 & 0x10000000) : v) << 3;
}

/* A register's lanes hold two rows each, or their numbers: those of one word, or where a word is a
 * row, those of words FB_LANES apart. */
FB_SPECIALISED void number_rows(const uint8_t* block, fb_words* pairs, fb_grid_type type) {
  const bool is_halved = type.rows_in_word == 2;
  FB_UNROLL
  for (uint32_t first = 0; first < FB_GRID_WORDS * 2; first += 2 * FB_LANES) {
    if (!is_halved && first >= FB_GRID_WORDS) break;
    fb_words pair = {0};
    FB_UNROLL
    for (uint32_t half = 0; half < 2; half++) {
      const uint32_t least = first + half * (is_halved ? 1 : FB_LANES), stride = 1 + is_halved;
      const uint32_t most = least + (FB_LANES - 1) * stride;
      const fb_words items = fb_vcount_from(0) * stride + least;
      pair |= field_at(block, type, type.low, items, least, most) << 16 * half;
      if (type.high.bits)
        pair |= field_at(block, type, type.high, items, least, most) << (16 * half + 8);
    }
    *pairs++ = pair;
  }
}

/* Volatile, or compilers put the rows together in a register. That takes longer, as gathers do. */
FB_SPECIALISED void load_rows(const uint16_t* rows, fb_words* pairs) {
  const volatile uint16_t* each = (uint16_t*)pairs;
  volatile uint32_t* both = (uint32_t*)pairs;
  FB_UNROLL
  for (int i = 0; i < FB_LANES; i++)
    both[i] = rows[each[2 * i]] | (uint32_t)rows[each[2 * i + 1]] << 16;
}

/* This takes longest, so later blocks are fetched meanwhile. In the largest grid, the scalar units
 * take a share while the others permute. */
FB_SPECIALISED void look_up_rows(fb_words* pairs, int64_t count, const uint8_t* block,
                                 fb_grid_type type) {
  enum { AHEAD = 2048 };
  const int rows = 1 << (type.low.bits + type.high.bits);
  const int step = PERMUTED_REGISTERS + (!PERMUTED_REGISTERS || rows > 1024);
  const int bytes = type.bytes * 2 * FB_LANES / (FB_GRID_WORDS * type.rows_in_word); /* of one */
  for (int64_t i = 0; i < count; i += step) {
    for (int j = 0; j < step * bytes; j += FB_CACHE_LINE) fb_prefetch(block, AHEAD + i * bytes + j);
    for (int64_t j = count; j < i + PERMUTED_REGISTERS; j++) pairs[j] = (fb_words){0};
    permute_rows(type.rows, rows, pairs + i);
    for (int j = PERMUTED_REGISTERS; j < step && i + j < count; j++)
      load_rows(type.rows, pairs + i + j);
  }
}

FB_SPECIALISED void store_words(const uint8_t* block, const fb_words* pairs, uint8_t* out,
                                fb_grid_type type) {
  FB_UNROLL
  for (uint32_t i = 0; i < FB_GRID_WORDS / FB_LANES; i++) {
    fb_words words = pairs[type.rows_in_word == 2 ? i : i / 2];
    if (type.rows_in_word == 1) {
      words = i % 2 ? words >> 16 : words & 0xffff;
      words = (words | words << 14) & 0x33333333;
    }
    words |= signs_at(block, type, i * FB_LANES);
    memcpy(out + i * sizeof words, &words, sizeof words);
  }
}

/* Each pass takes several blocks, so that no load waits for the narrower stores before it. */
FB_SPECIALISED void widen_blocks_as(const uint8_t* block, int64_t count, uint8_t* out,
                                    fb_grid_type type) {
  enum { BLOCKS = 24 };
  const int64_t registers = FB_GRID_WORDS * type.rows_in_word / (2 * FB_LANES);
  for (; count > 0; count -= BLOCKS) {
    const int64_t blocks = fb_min(BLOCKS, count);
    fb_words pairs[BLOCKS * FB_GRID_WORDS / FB_LANES];
    for (int64_t i = 0; i < blocks; i++)
      number_rows(block + i * type.bytes, pairs + i * registers, type);
    look_up_rows(pairs, blocks * registers, block, type);
    for (int64_t i = 0; i < blocks; i++, block += type.bytes, out += FB_GRID_BLOCK / 2)
      store_words(block, pairs + i * registers, out, type);
  }
}

static void widen_blocks(const fb_weight* w, int64_t first, int64_t count, uint8_t* out) {
#define WIDEN_GRID_IF(name, bytes, ...)                                             \
  if (w->format.codes == name)                                                      \
    widen_blocks_as((const uint8_t*)w->parts[FB_CODES] + first * bytes, count, out, \
                    fb_grid_type_of(name));
  FB_GRID_TYPES(WIDEN_GRID_IF)
}

static void widen_grid(const fb_weight* w, int64_t first, int64_t count, uint8_t* out) {
  for (int64_t done = 0, length; done < count; done += length) {
    const int64_t block = (first + done) / FB_GRID_BLOCK, skipped = (first + done) % FB_GRID_BLOCK;
    length = skipped ? 0 : (count - done) & -FB_GRID_BLOCK;
    if (length) {
      widen_blocks(w, block, length / FB_GRID_BLOCK, out + done / 2);
      continue;
    }
    uint8_t whole[FB_GRID_BLOCK / 2];
    length = fb_min(FB_GRID_BLOCK - skipped, count - done);
    widen_blocks(w, block, 1, whole);
    memcpy(out + done / 2, whole + skipped / 2, (size_t)length / 2);
  }
}

FB_SPECIALISED void load_block_scales(const fb_weight* w, int64_t first, int64_t end, float* out,
                                      fb_grid_type type, int shift) {
  const uint32_t grains = FB_GRID_BLOCK >> shift, finer = (uint32_t)(type.scale_shift - shift);
  const uint8_t* block = (const uint8_t*)w->parts[FB_CODES] + first * type.bytes;
  const uintptr_t factors = w->parts[FB_SCALES];
  fb_prefetch((const void*)factors, 2 * end + FB_CACHE_LINE);
  for (; first < end; first++, block += type.bytes, out += grains) {
    const fb_vector factor = spread_half(factors, first);
    FB_UNROLL
    for (uint32_t grain = 0; grain < grains; grain += FB_LANES) {
      const uint32_t last = (uint32_t)fb_min(grain + FB_LANES, grains) - 1;
      const fb_words n = field_at(block, type, type.scales, fb_vcount_from(grain) % grains >> finer,
                                  grain >> finer, last >> finer);
      fb_vstore(out, grain, fb_vfrom_integers(2 * n + 1) * factor, FB_FLOAT32);
    }
  }
}

static void load_scales_of_blocks(const fb_weight* w, int64_t first, int64_t end, int shift,
                                  float* out) {
#define LOAD_GRID_IF(name, ...)                                                         \
  if (w->format.codes == name && shift == FB_SHIFT_16)                                  \
    load_block_scales(w, first, end, out, fb_grid_type_of(name), FB_SHIFT_16);          \
  else if (w->format.codes == name && fb_grid_type_of(name).scale_shift == FB_SHIFT_32) \
    load_block_scales(w, first, end, out, fb_grid_type_of(name), FB_SHIFT_32);
  FB_GRID_TYPES(LOAD_GRID_IF)
}

void FB_NAMED(fb_load_grid_scales)(const fb_weight* w, const fb_scale_request* r) {
  const int to_block = __builtin_ctz(FB_GRID_BLOCK) - r->shift;
  const int64_t grains = 1 << to_block, head = -r->first & (grains - 1);
  const int64_t first = (r->first + head) >> to_block;
  if (head) {
    float whole[FB_SCALE_SLACK];
    load_scales_of_blocks(w, first - 1, first, r->shift, whole);
    memcpy(r->scales, whole + grains - head, (size_t)head * sizeof *whole);
  }
  load_scales_of_blocks(w, first, (r->first + r->count + grains - 1) >> to_block, r->shift,
                        r->scales + head);
}
