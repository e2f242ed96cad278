#include "cpu/neon/vector.h"

enum { TILE_OUTPUTS = 4, TILE_VECTORS = 4 };

#define PANEL fb_panel_bfdot
#define PAIR_NANOSECONDS 0.2
#define ADD_PRODUCT(w, x, sum) \
  vbfdotq_f32(sum, vreinterpretq_bf16_f32(w), vreinterpretq_bf16_f32(x))

#include "cpu/generic/pair_panel.h"
