#include "cpu/neon/vector.h"

#include "cpu/generic/gguf.h"
