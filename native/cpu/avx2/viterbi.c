#include "cpu/avx2/words.h"

#include "cpu/generic/viterbi.h"
