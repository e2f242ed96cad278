#include "cpu/scalar/vector.h"

enum { TILE_OUTPUTS = 3, TILE_VECTORS = 4, STREAM_X = 2 };

#include "cpu/generic/floats.h"
