#include "cpu/scalar/words.h"

#include "cpu/generic/narrow.h"
