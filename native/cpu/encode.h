/* The encoder of common/encode.h, which the compiler vectorises for each instruction set. */
#ifndef FEWBITS_CPU_ENCODE_H
#define FEWBITS_CPU_ENCODE_H

#include "common/encode.h"
#include "cpu/pool.h"

/* Their argument is an fb_block_encoding. */
fb_task fb_encode_scalar, fb_encode_neon, fb_encode_avx2, fb_encode_avx512;

#endif
