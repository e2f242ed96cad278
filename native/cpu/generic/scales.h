/* The loader of scales.h. Each step is a vector pass over a short buffer: widen the stored numbers,
 * multiply them by their runs' factors, and repeat them for each grain of a block. */
#include "cpu/scales.h"

#include "cpu/generic/numbers.h"

enum { CHUNK = 512 }; /* blocks at a time */

FB_SPECIALISED int64_t quotient(int64_t a, int64_t b) {
  return b & (b - 1) ? a / b : a >> __builtin_ctzll((unsigned long long)b);
}

/* to[i] = from[(phase + i) / times]. Both buffers have slack. */
FB_SPECIALISED void repeat(const float* from, int64_t phase, int64_t times, int64_t count,
                           float* to) {
  if (times == 2 && !phase && FB_LANES > 1) {
    const fb_words index = fb_vcount_from(0) >> 1;
    for (int64_t i = 0; i < count; i += FB_LANES, from += FB_LANES / 2)
      fb_vstore(to, i, fb_vpick(fb_voctet(from), index), FB_FLOAT32);
  } else if (times <= FB_LANES) {
    fb_vstore(to, 0, fb_vset(*from), FB_FLOAT32);
    for (int64_t i = times - phase; i < count; i += times)
      fb_vstore(to, i, fb_vset(*++from), FB_FLOAT32);
  } else {
    for (int64_t i = 0, end = times - phase; i < count; i = end, end += times, from++)
      for (const int64_t stop = fb_min(end, count); i < stop; i += FB_LANES)
        fb_vstore(to, i, fb_vset(*from), FB_FLOAT32);
  }
}

typedef struct numbers {
  uintptr_t part;
  int64_t first, count;
  bool has_more; /* the part goes on for a register beyond them */
} numbers;

/* What widened numbers are multiplied or divided by. */
typedef struct factors {
  enum { NONE, BY_RUN, BY_EACH, DIVIDED_BY_EACH } how;
  const float* values;
  int64_t phase, run; /* BY_RUN: number i has values[(phase + i) / run] */
} factors;

/* Kernels ask for one stretch after another, so this fetches the next while it has work to do. */
FB_SPECIALISED fb_vector next_numbers(numbers n, int64_t i, fb_number type) {
  const int size = fb_number_bytes(type);
  fb_prefetch((const void*)n.part,
              ((n.first + n.count + i) * size >> (type == FB_U4)) + FB_CACHE_LINE);
  return load_numbers(n.part, n.first + i, type);
}

/* In whole registers. */
FB_SPECIALISED void widen_as(numbers n, factors by, float* out, fb_number type) {
  const float* factor = by.values;
  int64_t i = 0;
  if (by.how == NONE) {
    for (; i < n.count; i += FB_LANES) fb_vstore(out, i, next_numbers(n, i, type), FB_FLOAT32);
  } else if (by.how == BY_RUN && by.run == FB_LANES) {
    for (; i < n.count; i += FB_LANES)
      fb_vstore(out, i, next_numbers(n, i, type) * *factor++, FB_FLOAT32);
  } else if (FB_LANES > 1 && by.how == BY_RUN && 2 * by.run == FB_LANES) {
    const fb_words index = fb_vcount_from(0) * 2 / FB_LANES;
    for (; i < n.count; i += FB_LANES, factor += 2)
      fb_vstore(out, i, next_numbers(n, i, type) * fb_vpick(fb_voctet(factor), index), FB_FLOAT32);
  } else if (by.how == BY_RUN) {
    for (int64_t end = by.run - by.phase; i < n.count; end += by.run) {
      const fb_vector shared = fb_vset(*factor++);
      for (const int64_t stop = fb_min(end, n.count); i < stop; i += FB_LANES)
        fb_vstore(out, i, next_numbers(n, i, type) * shared, FB_FLOAT32);
    }
  } else {
    for (; i < n.count; i += FB_LANES) {
      const fb_vector value = next_numbers(n, i, type), each = fb_vload(factor, i, FB_FLOAT32);
      fb_vstore(out, i, by.how == BY_EACH ? fb_vmul(value, each) : fb_vdiv(value, each),
                FB_FLOAT32);
    }
  }
}

static __attribute__((noinline)) void widen_rest(numbers n, int64_t i, fb_number type, factors by,
                                                 float* out) {
  for (; i < n.count; i++) {
    const float value = fb_number_at(n.part, type, n.first + i, 0);
    const float factor =
        by.how == NONE ? 1 : by.values[by.how == BY_RUN ? (by.phase + i) / by.run : i];
    out[i] = by.how == DIVIDED_BY_EACH ? value / factor : value * factor;
  }
}

FB_SPECIALISED void widen(numbers n, fb_number type, factors by, float* out) {
  const int64_t whole = n.has_more ? n.count : n.count & -FB_LANES;
  if (whole < n.count) widen_rest(n, whole, type, by, out);
  n.count = whole;
#define WIDEN_IF(constant) \
  if (type == constant) widen_as(n, by, out, constant)
  WIDEN_IF(FB_F32);
  WIDEN_IF(FB_F16);
  WIDEN_IF(FB_BF16);
  WIDEN_IF(FB_I8);
  WIDEN_IF(FB_U8);
  WIDEN_IF(FB_U4);
  WIDEN_IF(FB_E4M3);
  WIDEN_IF(FB_E8M0);
  WIDEN_IF(FB_E8M0_HALF);
}

static void look_up(const fb_weight* w, int64_t block, int64_t count, float* restrict out) {
  const fb_stored_float* levels = (const fb_stored_float*)w->parts[FB_NESTED_TABLE];
  const float offset = *(const fb_stored_float*)w->parts[FB_NESTED_OFFSET];
  for (int64_t at = 0; at < count; at += FB_CACHE_LINE)
    fb_prefetch((const void*)w->parts[FB_SCALES], block + count + at + FB_CACHE_LINE);
  for (int64_t run = quotient(block, w->nested_blocksize), end = block + count; block < end;
       run++) {
    const int64_t length = fb_min(end, (run + 1) * w->nested_blocksize) - block;
    const float scale = ((const fb_stored_float*)w->parts[FB_NESTED_SCALES])[run];
    const uint8_t* codes = (const uint8_t*)w->parts[FB_SCALES] + block;
    int64_t i = 0;
    /* Narrower gathers are slower than plain loads. */
    for (; FB_LANES == 16 && i + FB_LANES <= length; i += FB_LANES) {
      const fb_vector found = fb_vgather((const void*)levels, fb_vload_codes(codes + i));
      fb_vstore(out, i, fb_vadd(fb_vmul(found, fb_vset(scale)), fb_vset(offset)), FB_FLOAT32);
    }
    for (; i < length; i++) out[i] = fb_unnest(levels[codes[i]], scale, offset);
    out += length;
    block += length;
  }
}

/* Scales or mins. `beyond` blocks, at least, follow them. */
static void load_factors(const fb_weight* w, fb_part part, fb_part nested_part, int64_t block,
                         int64_t count, int64_t beyond, float* out) {
  const numbers stored = {w->parts[part], block, count, beyond >= FB_LANES};
  if (w->format.nested == FB_ABSENT) {
    widen(stored, w->format.scales, (factors){.how = NONE}, out);
    return;
  }
  float outer[CHUNK + FB_SCALE_SLACK];
  const int64_t length = w->nested_blocksize, run = quotient(block, length);
  const int64_t phase = block - run * length, runs = quotient(phase + count - 1, length) + 1;
  widen((numbers){w->parts[nested_part], run, runs, beyond / FB_LANES >= length}, w->format.nested,
        (factors){.how = NONE}, outer);
  factors by = {BY_RUN, outer, phase, length};
  const bool in_registers = (phase | length) % FB_LANES == 0 || (!phase && 2 * length == FB_LANES);
  if (w->format.nested_divides || !in_registers) {
    repeat(outer, phase, length, count, out);
    by = (factors){.how = w->format.nested_divides ? DIVIDED_BY_EACH : BY_EACH, .values = out};
  }
  widen(stored, w->format.scales, by, out);
}

FB_SPECIALISED void load_blocks(const fb_weight* w, int64_t block, int64_t count, bool folded,
                                float* scales, float* offsets) {
  const int64_t beyond = quotient(fb_element_count(w), w->blocksize) - block - count;
  if (w->format.scales == FB_LOOKUP)
    look_up(w, block, count, scales);
  else
    load_factors(w, FB_SCALES, FB_NESTED_SCALES, block, count, beyond, scales);
  if (w->format.mins) load_factors(w, FB_MINS, FB_NESTED_MINS, block, count, beyond, offsets);
  if (!w->format.zero_points) return;
  widen((numbers){w->parts[FB_ZERO_POINTS], block, count, beyond >= FB_LANES}, FB_I8,
        (factors){.how = NONE}, offsets);
  for (int64_t i = 0; folded && i < count; i += FB_LANES)
    fb_vstore(offsets, i, -fb_vload(offsets, i, FB_FLOAT32) * fb_vload(scales, i, FB_FLOAT32),
              FB_FLOAT32);
}

/* Where rows share their blocks, or end in a short one. */
static void load_one_by_one(const fb_weight* w, const fb_scale_request* r) {
  for (int64_t done = 0, count; done < r->count; done += count) {
    const int64_t element = (r->first + done) << r->shift;
    const fb_span span = fb_span_at(w, element / w->cols, element % w->cols);
    const fb_factors f = fb_factors_at(w, span.block);
    const float offset = w->format.mins ? f.min
                         : r->folded    ? -f.zero_point * f.scale
                                        : f.zero_point;
    count = fb_min(r->count - done, span.count >> r->shift);
    for (int64_t i = 0; i < count; i += FB_LANES) {
      fb_vstore(r->scales, done + i, fb_vset(f.scale), FB_FLOAT32);
      if (fb_has_offsets(w)) fb_vstore(r->offsets, done + i, fb_vset(offset), FB_FLOAT32);
    }
  }
}

void FB_NAMED(fb_load_scales)(const fb_weight* w, const fb_scale_request* r) {
  if (!w->format.flat &&
      (w->format.block_rows > 1 || quotient(w->cols, w->blocksize) * w->blocksize != w->cols)) {
    load_one_by_one(w, r);
    return;
  }
  const int64_t times = w->blocksize >> r->shift;
  for (int64_t done = 0, count; done < r->count; done += count) {
    float stored[2][CHUNK + FB_SCALE_SLACK];
    float *scales = r->scales + done, *offsets = r->offsets + done;
    const int64_t block = quotient(r->first + done, times), phase = r->first + done - block * times;
    const int64_t blocks = fb_min(CHUNK, quotient(phase + r->count - done - 1, times) + 1);
    count = fb_min(r->count - done, blocks * times - phase);
    load_blocks(w, block, blocks, r->folded, times > 1 ? stored[0] : scales,
                times > 1 ? stored[1] : offsets);
    if (times > 1) repeat(stored[0], phase, times, count, scales);
    if (times > 1 && fb_has_offsets(w)) repeat(stored[1], phase, times, count, offsets);
  }
}
