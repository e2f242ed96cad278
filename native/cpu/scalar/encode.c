#include "cpu/scalar/vector.h"

#include "cpu/generic/encode.h"
