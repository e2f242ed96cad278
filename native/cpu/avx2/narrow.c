#include "cpu/avx2/words.h"

#include "cpu/generic/narrow.h"
