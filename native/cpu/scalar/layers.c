#include "cpu/scalar/vector.h"
/* After the names that it is written over. */
#include "cpu/generic/layers.h"
