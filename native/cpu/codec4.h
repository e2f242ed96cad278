/* The NF4 and FP4 encoder and the vector decoders, and what an instruction set adds to them. */
#ifndef FEWBITS_CPU_CODEC4_H
#define FEWBITS_CPU_CODEC4_H

#include "cpu/scales.h"
#include "cpu/targets.h"

/* Kernels work on units of 32 elements, or 16 bytes of codes: no unit straddles two blocks. */
enum { FB_UNIT = 32, FB_UNIT_BYTES = 16, FB_LEVELS_4BIT = 16 };
enum { FB_DECODED_PIECE = 2048 }; /* the most elements that decode_grains takes */

typedef struct fb_code_book {
  float levels[FB_LEVELS_4BIT];     /* by code */
  float thresholds[FB_LEVELS_4BIT]; /* ascending; the last is padding */
  uint8_t code_of_rank[FB_LEVELS_4BIT];
  float fixed_one; /* the level 1 in fixed point */
} fb_code_book;

/* The book with the weight's levels, or null. */
const fb_code_book* fb_code_book_of(const fb_weight* weight);

/* The code of a normalised value. NaN gets that of +1. */
FB_INLINE int fb_encode_value(const fb_code_book* book, float u) {
  int rank = 0;
  for (int step = FB_LEVELS_4BIT / 2; step; step /= 2)
    rank += u <= book->thresholds[rank + step - 1] ? 0 : step;
  return book->code_of_rank[rank];
}

typedef struct fb_codec4_kernels {
  /* Encodes whole blocks. */
  void (*encode)(const fb_code_book* book, const void* values, int64_t blocksize, int64_t blocks,
                 uint8_t* codes, float* scales, fb_dtype dtype);
  /* As fb_decoder, for whole units of NF4's layout. */
  void (*decode)(const fb_weight* weight, int64_t first, int64_t count, void* out, fb_dtype dtype);
  /* Decodes the whole units whose scales have been loaded, not folded, in any format. */
  void (*decode_grains)(const fb_weight* weight, const fb_scale_request* loaded, void* out,
                        fb_dtype dtype);
} fb_codec4_kernels;

extern const fb_codec4_kernels fb_codec4_scalar, fb_codec4_neon, fb_codec4_avx2, fb_codec4_avx512;

FB_INLINE const fb_codec4_kernels* fb_codec4_of(int32_t target) {
  return FB_BEST(target, fb_codec4);
}

#endif
