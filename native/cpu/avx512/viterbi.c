#include "cpu/avx512/words.h"

#include "cpu/generic/viterbi.h"
