/* Two tiles of the weight's rows against two of x's make four of sums, which fills all eight. */
#include "cpu/int8.h"

#include <immintrin.h>

enum { SIDE = 16, ROWS = 2 * SIDE, OUTPUTS = 2 * SIDE, ROW_BYTES = ROWS * sizeof(int32_t) };

static const struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} shapes = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

static void multiply(const int32_t* w, int64_t w_stride, int64_t count, const int32_t* x,
                     int64_t depth, int32_t* sums) {
  const int64_t w_bytes = w_stride * (int64_t)sizeof(int32_t);
  _tile_loadconfig(&shapes);
  for (; count; count -= OUTPUTS, w += OUTPUTS * w_stride, sums += OUTPUTS * ROWS) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t at = 0; at < depth; at += SIDE) {
      _tile_loadd(4, w + at, w_bytes);
      _tile_loadd(6, x + at * ROWS, ROW_BYTES);
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, x + at * ROWS + SIDE, ROW_BYTES);
      _tile_dpbssd(1, 4, 7);
      _tile_loadd(5, w + SIDE * w_stride + at, w_bytes);
      _tile_dpbssd(2, 5, 6);
      _tile_dpbssd(3, 5, 7);
    }
    _tile_stored(0, sums, ROW_BYTES);
    _tile_stored(1, sums + SIDE, ROW_BYTES);
    _tile_stored(2, sums + SIDE * ROWS, ROW_BYTES);
    _tile_stored(3, sums + SIDE * ROWS + SIDE, ROW_BYTES);
  }
  _tile_release();
}

const fb_int8_tiles fb_int8_tiles_amx = {ROWS, OUTPUTS, FB_FOUR_BYTES, 900, multiply};
