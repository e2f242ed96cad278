#include "cpu/neon/words.h"

#include "cpu/generic/narrow.h"
