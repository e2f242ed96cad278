#include "cpu/neon/words.h"

#include "cpu/generic/trellis_cutter.h"
#include "cpu/generic/trellis_products.h"
