#include "cpu/avx512/vector.h"

#include "cpu/generic/encode.h"
