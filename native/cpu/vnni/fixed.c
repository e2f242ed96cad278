#include "cpu/avx512/words.h"

#define KERNELS fb_fixed_vnni
#define DECODE_NANOSECONDS 0.45
#define ROW_NANOSECONDS 0.35

FB_SPECIALISED __m512i add_products(__m512i sum, __m512i a, __m512i b) {
  return _mm512_dpwssd_epi32(sum, a, b);
}

#include "cpu/avx512/fixed_steps.h"
