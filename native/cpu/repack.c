#include "common/repack.h"

#include "cpu/pool.h"

static void repack_pieces(void* argument, int64_t begin, int64_t end, void* scratch) {
  (void)scratch;
  const fb_repacking r = *(const fb_repacking*)argument; /* a copy, which no store aliases */
  for (int64_t piece = begin; piece < end; piece++) fb_repack_piece(&r, piece);
}

fb_status fb_backend_repack(const fb_context* context, const fb_repacking* r, int64_t pieces) {
  (void)context;
  return fb_parallel(pieces, FB_REPACK_PIECE, 0, repack_pieces, (void*)r);
}
