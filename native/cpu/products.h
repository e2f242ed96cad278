/* The ways to multiply. Each takes one dense problem: products.c has already cut groups and long
 * batches into such pieces, none of them empty. Costs are for one core, so that neither the choice
 * nor the result depends on the number of threads. */
#ifndef FEWBITS_CPU_PRODUCTS_H
#define FEWBITS_CPU_PRODUCTS_H

#include "cpu/codec4.h"
#include "cpu/floats.h"
#include "cpu/formats.h"
#include "cpu/pool.h"

enum { FB_MAX_BATCH = 512 }; /* rows of x at a time, which bounds every copy of x */

typedef struct fb_problem {
  int32_t target;
  fb_product product;
  const fb_weight* weight;
  fb_decoder* decode;
  int64_t first; /* the weight's first element that takes part: an expert's, or 0 */
  int64_t m, inputs, outputs;
  const void* x;
  const float* bias; /* may be null */
  void* y;
  fb_dtype dtype;
  bool exact;
  fb_activations activations;
  float threshold, input_scale;
  const struct fb_problem* next; /* for fb_fixed: a sibling in the same format, or null */
} fb_problem;

/* `supports`, which is null if always true, and `cost` read none of the problem's addresses. */
typedef struct fb_multiplier {
  bool (*supports)(const fb_problem* problem);
  double (*cost)(const fb_problem* problem); /* nanoseconds on one core */
  fb_status (*run)(const fb_problem* problem);
} fb_multiplier;

/* The kernel table. A row is an fb_multiplier, fb_<name>, and the instruction set that it needs. A
 * tie goes to the earlier row. */
#define FB_MULTIPLIERS(ROW) \
  ROW(fixed, "")            \
  ROW(planes, "")           \
  ROW(fixed_panel, "_avx2") \
  ROW(slabs, "") ROW(trellis, "") ROW(stream, "") ROW(panel, "") ROW(pairs, "_bf16") ROW(amx, "")

#define FB_DECLARE_MULTIPLIER(name, set) extern const fb_multiplier fb_##name;
FB_MULTIPLIERS(FB_DECLARE_MULTIPLIER)

/* The cheapest of those for each problem, and the two that round x first. */
extern const fb_multiplier fb_mixed, fb_int8_many, fb_fp8_many;

/* Where the narrower kernels turn when they meet values outside their range. */
fb_status fb_multiply_in_float32(const fb_problem* problem);

/* The same problem for `count` rows of x and y, from `row` on. */
FB_INLINE fb_problem fb_rows_of(const fb_problem* p, int64_t row, int64_t count) {
  fb_problem part = *p;
  part.m = count;
  part.x = fb_at(p->x, row * p->inputs, p->dtype);
  part.y = fb_at(p->y, row * p->outputs, p->dtype);
  return part;
}

FB_SPECIALISED void fb_prefetch_bytes(uintptr_t part, int64_t begin, int64_t end) {
  for (int64_t at = begin; at < end; at += FB_CACHE_LINE) fb_prefetch((const void*)part, at);
  fb_prefetch((const void*)part, end - 1);
}

/* Asks for the codes of `count` elements, which may lie past the weight's end. */
FB_SPECIALISED void fb_prefetch_codes(const fb_weight* w, int64_t first, int64_t count) {
  if (fb_is_trellis(w)) return; /* its decoder knows where they are */
  if (fb_is_grid(w)) {
    const int64_t bytes = fb_grid_type_of(w->format.codes).bytes;
    fb_prefetch_bytes(w->parts[FB_CODES], first / FB_GRID_BLOCK * bytes,
                      fb_ceil_div(first + count, FB_GRID_BLOCK) * bytes);
  } else if (w->format.codes == FB_PLANES) {
    for (int width = 1; width <= 4; width *= 2)
      if (w->format.bits & width)
        fb_prefetch_bytes(w->parts[fb_plane_part(w->format.bits, width)], first * width >> 3,
                          (first + count) * width >> 3);
  } else {
    fb_prefetch_bytes(w->parts[FB_CODES], first >> fb_is_4bit(w), (first + count) >> fb_is_4bit(w));
  }
}

/* And for their first scale. */
FB_SPECIALISED void fb_prefetch_weight(const fb_weight* w, int64_t first, int64_t count) {
  fb_prefetch_codes(w, first, count);
  fb_prefetch_scales(w, first, 0);
}

/* Adds the bias to `count` sums, and rounds them into row `row` of y from column `output` on. */
FB_INLINE void fb_finish(const fb_problem* p, const float* sums, int64_t row, int64_t output,
                         int64_t count) {
  fb_floats_of(p->target)->narrow(sums, p->bias ? p->bias + output : NULL,
                                  fb_at(p->y, row * p->outputs + output, p->dtype), count,
                                  p->dtype);
}

#endif
