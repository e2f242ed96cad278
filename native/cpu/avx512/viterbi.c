/* scalar/viterbi.c describes the names. */
#include "cpu/viterbi.h"

#include <immintrin.h>

#define KERNEL fb_viterbi_avx512

enum { LANES = 32 };
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

#define OF_BOTH(name, a, b) (shorts) _mm512_##name((__m512i)(a), (__m512i)(b))

FB_SPECIALISED shorts splat(uint16_t value) { return (shorts)_mm512_set1_epi16((short)value); }
FB_SPECIALISED shorts load(const void* from) { return (shorts)_mm512_loadu_si512(from); }
FB_SPECIALISED shorts lesser(shorts a, shorts b) { return OF_BOTH(min_epu16, a, b); }
FB_SPECIALISED shorts add(shorts a, shorts b) { return OF_BOTH(adds_epu16, a, b); }

#define PICK_INDEX(i) (uint16_t)(i)
FB_SPECIALISED shorts pick(const uint16_t* from, shorts index) {
  return OF_BOTH(permutexvar_epi16, index,
                 _mm512_zextsi256_si512(_mm256_loadu_si256((const void*)from)));
}

FB_SPECIALISED shorts branch_costs(shorts levels, shorts values, int doublings) {
  shorts errors = OF_BOTH(subs_epi16, values, levels);
  for (int i = 0; i < doublings; i++) errors = OF_BOTH(adds_epi16, errors, errors);
  return OF_BOTH(mulhrs_epi16, errors, errors);
}

#include "cpu/generic/viterbi.h"
