// Repacking, a piece to a work-item.
#include "common/repack.h"

#include "xpu/launch.hpp"

fb_status fb_backend_repack(const fb_context* context, const fb_repacking* r, int64_t pieces) {
  const fb_repacking copy = *r;
  return fb::for_items(context, pieces, [=](int64_t piece) { fb_repack_piece(&copy, piece); });
}
