#include "cpu/scalar/words.h"

#include "cpu/generic/trellis.h"
