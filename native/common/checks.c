#include "common/checks.h"

#include "common/error.h"
#include "common/numerics.h"

/* Leaves room to multiply any element count by an item size. */
#define MAX_ELEMENTS (INT64_MAX / 16)

fb_status fb_check_dtype(fb_dtype dtype) {
  FB_REQUIRE((unsigned)dtype <= FB_BFLOAT16, "unknown dtype %d", (int)dtype);
  return FB_OK;
}

fb_status fb_check_layout(const fb_weight* w) {
  FB_REQUIRE(w && w->size == sizeof *w, "the weight descriptor is missing or of another version");
  FB_REQUIRE((unsigned)w->format <= FB_INT8, "unknown format %d", (int)w->format);
  FB_REQUIRE(w->rows >= 0 && w->cols >= 0 && (!w->cols || w->rows <= MAX_ELEMENTS / w->cols),
             "a weight cannot have shape (%lld, %lld)", (long long)w->rows, (long long)w->cols);
  const int64_t size = w->blocksize, nested = w->nested_blocksize;
  bool valid;
  if (fb_is_4bit(w->format))
    valid = size >= FB_MIN_BLOCKSIZE_4BIT && size <= FB_MAX_BLOCKSIZE_4BIT &&
            !(size & (size - 1)) && (!nested || nested == FB_NESTED_BLOCKSIZE);
  else if (w->format == FB_INT8)
    valid = size == w->cols && !nested;
  else
    valid = size > 0 && size <= MAX_ELEMENTS && nested >= 0 && nested <= MAX_ELEMENTS;
  FB_REQUIRE(valid, "format %d cannot have blocksize %lld and nested blocksize %lld",
             (int)w->format, (long long)size, (long long)nested);
  return FB_OK;
}

fb_status fb_check_weight(const fb_weight* w) {
  FB_TRY(fb_check_layout(w));
  FB_REQUIRE(w->codes || !fb_element_count(w), "the weight has no codes");
  FB_REQUIRE(w->scales || !fb_block_count(w), "the weight has no scales");
  FB_REQUIRE(w->table || w->format != FB_DYNAMIC8, "the weight has no table");
  FB_REQUIRE(!w->nested_blocksize ||
                 ((w->nested_scales || !fb_block_count(w)) && w->nested_table && w->nested_offset),
             "the weight lacks a nested part");
  return FB_OK;
}
