#include "cpu/avx2/vector.h"

enum { TILE_OUTPUTS = 6, TILE_VECTORS = 2, STREAM_X = 2 };

#include "cpu/generic/floats.h"
