#include "cpu/scalar/words.h"

#include "cpu/generic/scales.h"
