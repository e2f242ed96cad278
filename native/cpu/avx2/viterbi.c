/* scalar/viterbi.c describes the names. */
#include "cpu/viterbi.h"

#include <immintrin.h>

#define KERNEL fb_viterbi_avx2

enum { LANES = 16 };
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

#define OF_BOTH(name, a, b) (shorts) _mm256_##name((__m256i)(a), (__m256i)(b))

FB_SPECIALISED shorts splat(uint16_t value) { return (shorts)_mm256_set1_epi16((short)value); }
FB_SPECIALISED shorts load(const void* from) { return (shorts)_mm256_loadu_si256(from); }
FB_SPECIALISED shorts lesser(shorts a, shorts b) { return OF_BOTH(min_epu16, a, b); }
FB_SPECIALISED shorts add(shorts a, shorts b) { return OF_BOTH(adds_epu16, a, b); }

#define PICK_INDEX(i) (uint16_t)(0x0100 + 0x0202 * (i))
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) {
  return OF_BOTH(shuffle_epi8, _mm256_broadcastsi128_si256(_mm_loadu_si128((const void*)from)),
                 index);
}

FB_SPECIALISED shorts branch_costs(shorts levels, shorts values, int doublings) {
  shorts errors = OF_BOTH(subs_epi16, values, levels);
  for (int i = 0; i < doublings; i++) errors = OF_BOTH(adds_epi16, errors, errors);
  return OF_BOTH(mulhrs_epi16, errors, errors);
}

#include "cpu/generic/viterbi.h"
