#include "cpu/avx2/vector.h"

#include "cpu/generic/encode.h"
