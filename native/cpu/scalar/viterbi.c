#include "cpu/scalar/words.h"

#include "cpu/generic/viterbi.h"
