#include "cpu/avx512/vector.h"

#include "cpu/generic/gguf.h"
