#include "common/checks.h"

#include "common/error.h"
#include "common/grids.h"
#include "common/trellis.h"

/* Leaves room to multiply any element count by an item size. */
#define MAX_ELEMENTS (INT64_MAX / 16)

fb_status fb_check_dtype(fb_dtype dtype) {
  FB_REQUIRE((unsigned)dtype <= FB_BFLOAT16, "unknown dtype %d", (int)dtype);
  return FB_OK;
}

fb_status fb_check_shape(int64_t rows, int64_t cols) {
  FB_REQUIRE(
      rows >= 0 && cols >= 0 && cols <= MAX_ELEMENTS && rows <= MAX_ELEMENTS / fb_max(cols, 1),
      "a weight cannot have shape (%lld, %lld)", (long long)rows, (long long)cols);
  return FB_OK;
}

static bool is_within(fb_number type, fb_number first, fb_number last) {
  return type >= first && type <= last;
}

static fb_status check_format(const fb_format* f) {
  FB_REQUIRE(is_within(f->codes, FB_I8, FB_E4M3) ||
                 (is_within(f->codes, FB_LOOKUP, FB_TRELLIS_MUL1) && f->codes != FB_U4),
             "unknown kind of codes %d", (int)f->codes);
  FB_REQUIRE(
      is_within(f->scales, FB_F32, FB_LOOKUP) || (f->scales == FB_U4 && f->codes == FB_PLANES),
      "unknown kind of scales %d", (int)f->scales);
  FB_REQUIRE(is_within(f->nested, FB_ABSENT, FB_BF16), "unknown kind of nested scales %d",
             (int)f->nested);
  FB_REQUIRE(f->scales != FB_LOOKUP || (f->nested == FB_F32 && !f->nested_divides && !f->mins),
             "scales from a table are multiplied by a float32, and have no mins");
  FB_REQUIRE(!f->zero_points || !f->mins, "a format has zero points or mins, not both");
  FB_REQUIRE(f->block_rows == 1 || (f->block_rows > 1 && !f->flat && f->nested == FB_ABSENT),
             "this format cannot have blocks of %d rows", (int)f->block_rows);
  FB_REQUIRE(!f->flat || !f->permuted, "flat blocks cannot be permuted");
  return FB_OK;
}

static bool has_valid_blocks(const fb_weight* w) {
  const int64_t size = w->blocksize, run = w->nested_blocksize;
  if (size < (w->format.flat || w->cols ? 1 : 0) || size > MAX_ELEMENTS) return false;
  if (w->format.nested == FB_ABSENT) return !run;
  return run > 0 && run <= MAX_ELEMENTS && (w->format.flat || fb_row_blocks(w) % run == 0);
}

static bool is_rotation(int64_t size) {
  return size >= FB_TILE && size <= FB_LARGEST_ROTATION && !(size & (size - 1));
}

fb_status fb_check_tiles(const fb_format* f) {
  FB_REQUIRE(is_within(f->codes, FB_TRELLIS_3INST, FB_TRELLIS_MUL1), "unknown codebook %d",
             (int)f->codes);
  FB_REQUIRE(f->tile_words >= 8 && f->tile_words <= 64 && f->tile_words % 4 == 0,
             "a tile of trellis codes cannot have %d words", (int)f->tile_words);
  return FB_OK;
}

static fb_status check_trellis(const fb_weight* w) {
  const fb_format* f = &w->format;
  FB_TRY(fb_check_tiles(f));
  FB_REQUIRE(is_rotation(f->block_rows) && is_rotation(w->blocksize),
             "blocks of %d x %lld cannot be rotated", (int)f->block_rows, (long long)w->blocksize);
  FB_REQUIRE(w->rows && w->cols && f->sections > 0 && w->matrix_rows % f->sections == 0,
             "trellis codes cannot have %d sections in matrices of (%lld, %lld)", (int)f->sections,
             (long long)w->matrix_rows, (long long)w->cols);
  FB_REQUIRE(f->scales <= FB_BF16 && !f->zero_points && !f->mins && !f->permuted && f->gain == 1,
             "trellis codes have float scales, and nothing else");
  return FB_OK;
}

static fb_status check_narrow(const fb_weight* w) {
  const fb_format* f = &w->format;
  FB_REQUIRE(!f->flat && w->cols % (fb_is_grid(w) ? FB_GRID_BLOCK : 8) == 0,
             "narrow codes cannot have flat blocks, or rows of %lld", (long long)w->cols);
  if (fb_is_grid(w)) {
    FB_REQUIRE(w->blocksize == FB_GRID_BLOCK && f->scales == FB_F16 && f->nested == FB_ABSENT &&
                   !f->zero_points && !f->mins && f->block_rows == 1,
               "a grid has a float16 scale for each block of 256, and nothing else");
    return FB_OK;
  }
  FB_REQUIRE(f->bits > 0 && f->bits < 8 && f->bits != 4, "planes cannot have %d bits",
             (int)f->bits);
  FB_REQUIRE(f->scales != FB_U4 || (w->nested_blocksize && w->nested_blocksize % 2 == 0),
             "scales of 4 bits lie in even runs");
  return FB_OK;
}

fb_status fb_check_layout(const fb_weight* w) {
  FB_REQUIRE(w && w->size == sizeof *w, "the weight descriptor is missing or of another version");
  FB_TRY(check_format(&w->format));
  FB_TRY(fb_check_shape(w->rows, w->cols));
  FB_REQUIRE(!w->rows || (w->matrix_rows > 0 && w->rows % w->matrix_rows == 0),
             "%lld rows are not matrices of %lld", (long long)w->rows, (long long)w->matrix_rows);
  FB_REQUIRE(has_valid_blocks(w),
             "this weight cannot have blocksize %lld and nested blocksize %lld",
             (long long)w->blocksize, (long long)w->nested_blocksize);
  FB_REQUIRE(w->format.flat || !fb_is_4bit(w) || w->cols % 2 == 0, "a row ends inside a byte");
  FB_REQUIRE(!w->format.permuted || w->cols <= INT32_MAX, "too many columns to permute");
  return fb_is_trellis(w) ? check_trellis(w) : fb_is_narrow(w) ? check_narrow(w) : FB_OK;
}

fb_status fb_check_weight(const fb_weight* w) {
  FB_TRY(fb_check_layout(w));
  const fb_format* f = &w->format;
  const bool elements = fb_element_count(w), blocks = fb_block_count(w);
  const bool runs = blocks && f->nested != FB_ABSENT;
  const int bits = f->codes == FB_PLANES && elements ? f->bits : 0;
  const bool needed[FB_PARTS] = {[FB_CODES] = elements,
                                 [FB_SCALES] = blocks,
                                 [FB_TABLE] = f->codes == FB_LOOKUP,
                                 [FB_NESTED_SCALES] = runs,
                                 [FB_NESTED_TABLE] = f->scales == FB_LOOKUP,
                                 [FB_NESTED_OFFSET] = f->scales == FB_LOOKUP,
                                 [FB_ZERO_POINTS] = blocks && f->zero_points,
                                 [FB_MINS] = blocks && f->mins,
                                 [FB_NESTED_MINS] = runs && f->mins,
                                 [FB_POSITIONS] = elements && f->permuted,
                                 [FB_INPUT_SCALES] = fb_is_trellis(w),
                                 [FB_HIGH_CODES] = bits > 2,
                                 [FB_TOP_CODES] = bits == 7};
  for (int part = 0; part < FB_PARTS; part++)
    FB_REQUIRE(w->parts[part] || !needed[part], "the weight lacks its part %d", part);
  return FB_OK;
}
