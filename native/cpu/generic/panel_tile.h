/* A panel's tile, with its sums in registers. The including file supplies TILE_OUTPUTS,
 * TILE_VECTORS and ADD_PRODUCT(w, x, sum), on registers of words. */
#include "cpu/panel.h"

enum {
  PANEL_OUTPUTS = 192,
  TILE_ROWS = TILE_VECTORS * FB_LANES,
  TILE_SIZE = TILE_OUTPUTS * TILE_VECTORS
};

static void tile(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                 uintptr_t ahead) {
  fb_prefetch_share(ahead, TILE_SIZE * FB_LANES, PANEL_OUTPUTS);
  fb_vector partial[TILE_SIZE];
  FB_UNROLL
  for (int at = 0; at < TILE_SIZE; at++) {
    partial[at] = fb_vset(0);
    fb_prefetch(sums + at * FB_LANES, 0);
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++) {
    FB_UNROLL
    for (int at = 0; at < TILE_SIZE; at++)
      partial[at] = ADD_PRODUCT(
          fb_vset(w[at / TILE_VECTORS * FB_PANEL_STRIDE + k]),
          fb_vload(x, k * TILE_ROWS + at % TILE_VECTORS * FB_LANES, FB_FLOAT32), partial[at]);
  }
  FB_UNROLL
  for (int at = 0; at < TILE_SIZE; at++) {
    if (!fresh) partial[at] = fb_vadd(partial[at], fb_vload(sums, at * FB_LANES, FB_FLOAT32));
    fb_vstore(sums, at * FB_LANES, partial[at], FB_FLOAT32);
  }
}
