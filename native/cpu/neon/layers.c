#include "cpu/neon/vector.h"
/* After the names that it is written over. */
#include "cpu/generic/layers.h"
