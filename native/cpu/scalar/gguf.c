#include "cpu/scalar/vector.h"

#include "cpu/generic/gguf.h"
