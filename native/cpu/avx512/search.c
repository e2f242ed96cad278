#include "cpu/avx512/words.h"
/* After the names that it is written over. */
#include "cpu/generic/search.h"
