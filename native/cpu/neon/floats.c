#include "cpu/neon/vector.h"

enum { TILE_OUTPUTS = 6, TILE_VECTORS = 4, STREAM_X = 4 };

#include "cpu/generic/floats.h"
