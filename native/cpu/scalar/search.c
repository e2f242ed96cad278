#include "cpu/scalar/words.h"
/* After the names that it is written over. */
#include "cpu/generic/search.h"
