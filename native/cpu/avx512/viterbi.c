/* scalar/viterbi.c describes the names. */
#include "cpu/viterbi.h"

#include <immintrin.h>

#define KERNEL fb_viterbi_avx512

enum { LANES = 32 };
typedef __m512i whole;
#define INTRINSIC(name) _mm512_##name

#include "cpu/generic/viterbi_x86.h"

#define PICK_INDEX(i) (uint16_t)(i)
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) {
  return OF_BOTH(permutexvar_epi16, index,
                 _mm512_zextsi256_si512(_mm256_loadu_si256((const void*)from)));
}

#include "cpu/generic/viterbi.h"
