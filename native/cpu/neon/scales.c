#include "cpu/neon/words.h"

#include "cpu/generic/scales.h"
