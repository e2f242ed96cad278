/* scalar/viterbi.c describes the names. */
#include "cpu/viterbi.h"

#include <immintrin.h>

#define KERNEL fb_viterbi_avx2

enum { LANES = 16 };
typedef __m256i whole;
#define INTRINSIC(name) _mm256_##name

#include "cpu/generic/viterbi_x86.h"

#define PICK_INDEX(i) (uint16_t)(0x0100 + 0x0202 * (i))
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) {
  return OF_BOTH(shuffle_epi8, _mm256_broadcastsi128_si256(_mm_loadu_si128((const void*)from)),
                 index);
}

#include "cpu/generic/viterbi.h"
