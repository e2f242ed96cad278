#include "cpu/neon/words.h"

#include "cpu/generic/viterbi.h"
