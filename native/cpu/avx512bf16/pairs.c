#include "cpu/avx512/vector.h"

enum { TILE_OUTPUTS = 12, TILE_VECTORS = 2 };

#define PANEL fb_panel_avx512bf16
#define PAIR_NANOSECONDS 0.2 /* as fast as a float32 FMA, on Zen 5 */
#define ADD_PRODUCT(w, x, sum) _mm512_dpbf16_ps(sum, (__m512bh)(w), (__m512bh)(x))

#include "cpu/generic/pair_panel.h"
