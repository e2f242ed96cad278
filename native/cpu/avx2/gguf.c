#include "cpu/avx2/vector.h"

#include "cpu/generic/gguf.h"
