/* The loops of the 4-bit codec. The including file supplies, after its vector.h:
 *   encoder, make_encoder(book), encode_unit(&encoder, values, inverse_scale, codes, dtype)
 *   decoder, make_decoder(levels, scale, dtype), decode_unit(&decoder, codes, out, dtype) */
#include "cpu/codec4.h"

FB_SPECIALISED void encode_as(const fb_code_book* book, const void* values, int64_t blocksize,
                              int64_t blocks, uint8_t* codes, float* scales, fb_dtype dtype) {
  /* Scales come first for a batch, or each block would wait for its own reduction and division. */
  enum { BATCH_ELEMENTS = 512, PREFETCH_BYTES = 4096, LINE_ELEMENTS = 16 };
  const int64_t batch = fb_ceil_div(BATCH_ELEMENTS, blocksize);
  const encoder tables = make_encoder(book);
  for (int64_t first = 0; first < blocks; first += batch) {
    const int64_t end = fb_min(blocks, first + batch);
    for (int64_t block = first; block < end; block++) {
      fb_vector largest = fb_vset(0);
      for (int64_t i = block * blocksize; i < (block + 1) * blocksize; i += FB_UNIT) {
        FB_UNROLL
        for (int lane = 0; lane < FB_UNIT; lane += FB_LANES)
          largest = fb_vmax_magnitude(largest, fb_vload(values, i + lane, dtype));
      }
      scales[block] = fb_vlargest(largest);
    }
    for (int64_t block = first; block < end; block++) {
      const fb_vector inverse = fb_vset(fb_inverse_scale(scales[block]));
      for (int64_t i = block * blocksize; i < (block + 1) * blocksize; i += FB_UNIT) {
        fb_prefetch(fb_at(values, i, dtype), PREFETCH_BYTES);
        fb_prefetch(fb_at(values, i + LINE_ELEMENTS, dtype), PREFETCH_BYTES);
        encode_unit(&tables, fb_at(values, i, dtype), inverse, codes + (i >> 1), dtype);
      }
    }
  }
}

static void encode(const fb_code_book* book, const void* values, int64_t blocksize, int64_t blocks,
                   uint8_t* codes, float* scales, fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, encode_as, book, values, blocksize, blocks, codes, scales);
}

FB_SPECIALISED void decode_as(const fb_weight* stored, int64_t first, int64_t count,
                              char* restrict out, fb_dtype dtype) {
  const fb_weight weight = *stored; /* a copy, which the stores cannot alias */
  const int shift = fb_block_shift(&weight);
  const uint8_t* codes = (const uint8_t*)weight.parts[FB_CODES] + (first >> 1);
  for (int64_t i = first, end = first + count, block = first >> shift; i < end; block++) {
    const decoder tables =
        make_decoder(weight.format.levels, fb_stored_scale(&weight, block), dtype);
    const int64_t stop = fb_min(end, (block + 1) << shift);
    do {
      decode_unit(&tables, codes, out, dtype);
      codes += FB_UNIT_BYTES;
      out += FB_UNIT * fb_dtype_bytes(dtype);
    } while ((i += FB_UNIT) < stop);
  }
}

static void decode(const fb_weight* weight, int64_t first, int64_t count, void* out,
                   fb_dtype dtype) {
  FB_WITH_DTYPE(dtype, decode_as, weight, first, count, out);
}

#include "cpu/generic/blocks.h"

const fb_codec4_kernels FB_NAMED(fb_codec4) = {encode, decode, decode_grains};
