/* 32 x 32 tiles of sums in four AMX registers, with two registers for each operand.
 *
 * bfloat16 x meets weights rounded to bfloat16. For the other dtypes, both operands are split into
 * a high and a low bfloat16, and three products of the four give about 16 bits. */
#include "cpu/panel.h"

#include "cpu/avx512/vector.h"

enum {
  SIDE = 16, /* a register is 16 rows of 16 words */
  TILE = 2 * SIDE,
  PANEL_OUTPUTS = 256,
  W_STRIDE = FB_PANEL_STRIDE * sizeof(float),
  X_STRIDE = TILE * sizeof(float)
};

/* Rounding to the high part must not overflow. */
#define LARGEST_VALUE 0x1p126f

static void enter(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {.palette = 1,
              .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
              .rows = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE}};
  _tile_loadconfig(&shapes);
}

static void leave(void) { _tile_release(); }

/* Infinity and NaN pass through the unsplit product as through any other. */
static bool check_row(float* row, int64_t depth) {
  const __m512i smallest = _mm512_set1_epi16((short)fb_to_bfloat16(FB_SMALLEST_RUN));
  for (int64_t k = 0; k < depth; k += SIDE) {
    const __m512i size = _mm512_and_si512(_mm512_load_si512(row + k), _mm512_set1_epi16(0x7fff));
    if (!_mm512_cmpge_epu16_mask(size, smallest) && _mm512_test_epi16_mask(size, size))
      return false;
  }
  return true;
}

/* Each 32 values become a register of high parts and one of low parts. Neighbours in a word are
 * 16 apart in the row, which is as good as any order since both operands have it. */
static bool split_row(float* row, int64_t depth) {
  const __m512i upper = _mm512_set1_epi32(-0x10000), half = _mm512_set1_epi32(0x8000);
  fb_vector largest = fb_vset(0);
  for (int64_t k = 0; k < depth; k += TILE) {
    __m512i high[2], low[2];
    fb_vector size = fb_vset(0);
    FB_UNROLL
    for (int i = 0; i < 2; i++) {
      const fb_vector value = _mm512_load_ps(row + k + i * SIDE);
      size = fb_vmax_magnitude(size, value);
      high[i] = _mm512_and_si512(_mm512_add_epi32(_mm512_castps_si512(value), half), upper);
      low[i] =
          _mm512_add_epi32(_mm512_castps_si512(fb_vsub(value, _mm512_castsi512_ps(high[i]))), half);
    }
    if (!_mm512_cmp_ps_mask(size, fb_vset(FB_SMALLEST_RUN), _CMP_GE_OQ) &&
        _mm512_cmp_ps_mask(size, fb_vset(0), _CMP_NEQ_UQ))
      return false;
    largest = fb_vmax_magnitude(largest, size);
    _mm512_store_si512(row + k, _mm512_or_si512(_mm512_srli_epi32(high[0], 16), high[1]));
    _mm512_store_si512(row + k + SIDE, _mm512_or_si512(_mm512_srli_epi32(low[0], 16),
                                                       _mm512_and_si512(low[1], upper)));
  }
  return !_mm512_cmp_ps_mask(largest, fb_vset(LARGEST_VALUE), _CMP_NLT_UQ);
}

/* The panel streams from the second-level cache past a tile of x, which stays in the first. */
FB_SPECIALISED void load_w(const float* w, int64_t k) {
  _tile_stream_loadd(4, w + k, W_STRIDE);
  _tile_stream_loadd(5, w + k + SIDE * FB_PANEL_STRIDE, W_STRIDE);
}

FB_SPECIALISED void load_x(const float* x, int64_t k) {
  _tile_loadd(6, x + k * TILE, X_STRIDE);
  _tile_loadd(7, x + k * TILE + SIDE, X_STRIDE);
}

FB_SPECIALISED void add_products(void) {
  _tile_dpbf16ps(0, 4, 6);
  _tile_dpbf16ps(1, 4, 7);
  _tile_dpbf16ps(2, 5, 6);
  _tile_dpbf16ps(3, 5, 7);
}

#define FOR_EACH_SUM(action)                        \
  do {                                              \
    action(0, sums, X_STRIDE);                      \
    action(1, sums + SIDE, X_STRIDE);               \
    action(2, sums + SIDE * TILE, X_STRIDE);        \
    action(3, sums + SIDE * TILE + SIDE, X_STRIDE); \
  } while (0)
#define ZERO(tile, address, stride) _tile_zero(tile)

FB_SPECIALISED void tile_of(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                            uintptr_t ahead, bool split) {
  enum { LINE_WORDS = 16, WORDS_PER_PREFETCH = LINE_WORDS * PANEL_OUTPUTS / (TILE * TILE) };
  if (fresh)
    FOR_EACH_SUM(ZERO);
  else
    FOR_EACH_SUM(_tile_loadd);
  const int step = split ? TILE : SIDE;
  for (int64_t k = 0; k < depth; k += step) {
    load_w(w, split ? k + SIDE : k);
    load_x(x, k);
    add_products();
    FB_UNROLL
    for (int i = 0; i < step; i += WORDS_PER_PREFETCH, ahead += LINE_WORDS * sizeof(float))
      fb_prefetch_far((const void*)ahead, 0);
    if (!split) continue;
    load_w(w, k);
    add_products();
    load_x(x, k + SIDE);
    add_products();
  }
  FOR_EACH_SUM(_tile_stored);
}

static void tile(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                 uintptr_t ahead) {
  tile_of(w, x, depth, sums, fresh, ahead, false);
}

static void split_tile(const float* w, const float* x, int64_t depth, float* sums, bool fresh,
                       uintptr_t ahead) {
  tile_of(w, x, depth, sums, fresh, ahead, true);
}

#define SHARED                                                                            \
  .group = TILE, .tile_outputs = TILE, .tile_rows = TILE, .panel_outputs = PANEL_OUTPUTS, \
  .enter = enter, .leave = leave

const fb_panel_kernels fb_panel_amx = {
    SHARED,       .element = FB_BFLOAT16, .group_words = SIDE, .word_nanoseconds = 3.7,
    .tile = tile, .prepare = check_row};
const fb_panel_kernels fb_panel_amx_split = {SHARED,
                                             .element = FB_FLOAT32,
                                             .group_words = TILE,
                                             .word_nanoseconds = 4.5,
                                             .tile = split_tile,
                                             .prepare = split_row};
