/* The entry point of repacking. Descriptions follow from files, so their reach is checked here. */
#include "common/repack.h"

static const int64_t MOST = (int64_t)1 << 56; /* elements, or bytes of a source */

static fb_status check_field(const fb_repacking* r, const fb_bit_field* field) {
  FB_REQUIRE(field->bits >= 1 && field->bits <= 32 && field->shift >= 0 && field->shift < 32 &&
                 field->start >= 0 && field->start <= MOST,
             "repack: a field's width, shift or start is impossible");
  int64_t room = 8 * r->source_bytes - field->start - field->bits;
  for (int axis = 0; axis < r->axes && room >= 0; axis++) {
    const int64_t steps = r->shape[axis] - 1, stride = field->strides[axis];
    room = stride < 0 || (steps && stride > room / steps) ? -1 : room - steps * stride;
  }
  FB_REQUIRE(room >= 0, "repack: a field lies outside the source's %lld bytes",
             (long long)r->source_bytes);
  return FB_OK;
}

fb_status fb_repack(const fb_repacking* r, int32_t target, uintptr_t stream) {
  FB_REQUIRE(r && r->axes >= 1 && r->axes <= FB_REPACK_AXES && r->field_count >= 1 &&
                 r->field_count <= FB_REPACK_FIELDS,
             "repack: there must be 1 to %d axes and 1 to %d fields", FB_REPACK_AXES,
             FB_REPACK_FIELDS);
  int64_t count = 1;
  for (int axis = 0; axis < r->axes; axis++) {
    if (!r->shape[axis]) return FB_OK;
    FB_REQUIRE(r->shape[axis] > 0 && r->shape[axis] <= MOST / count, "repack: too many elements");
    count *= r->shape[axis];
  }
  const int64_t length = r->shape[r->axes - 1];
  FB_REQUIRE(
      r->bits >= 1 && r->bits <= 32 && !(r->bits & (r->bits - 1)) && length * r->bits % 8 == 0,
      "repack: %lld elements of %d bits make no line of whole bytes", (long long)length, r->bits);
  FB_REQUIRE(r->source && r->out && r->source_bytes >= 0 && r->source_bytes <= MOST,
             "repack: an array is missing");
  for (int f = 0; f < r->field_count; f++) FB_TRY(check_field(r, &r->fields[f]));
  const int64_t pieces = count / length * fb_ceil_div(length, FB_REPACK_PIECE);
  FB_RETURN_ON_TARGET(target, stream, fb_backend_repack(context, r, pieces));
}
