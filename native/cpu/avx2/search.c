#include "cpu/avx2/words.h"
/* After the names that it is written over. */
#include "cpu/generic/search.h"
