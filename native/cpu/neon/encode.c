#include "cpu/neon/vector.h"

#include "cpu/generic/encode.h"
