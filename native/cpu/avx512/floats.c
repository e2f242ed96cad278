#include "cpu/avx512/vector.h"

enum { TILE_OUTPUTS = 12, TILE_VECTORS = 2, STREAM_X = 4 };

#include "cpu/generic/floats.h"
