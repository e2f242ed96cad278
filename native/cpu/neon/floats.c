#include "cpu/neon/vector.h"

/* With six outputs, the operands no longer fit beside the sums, and GCC spills. */
enum { TILE_OUTPUTS = 4, TILE_VECTORS = 4, STREAM_X = 4 };

#include "cpu/generic/floats.h"
