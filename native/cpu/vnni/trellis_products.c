#include "cpu/avx512/words.h"

#undef FB_NAMED
#define FB_NAMED(name) name##_vnni
#define fb_vsum_bytes(a) \
  (fb_words) _mm512_dpbusd_epi32(_mm512_setzero_si512(), (__m512i)(a), _mm512_set1_epi8(1))

#include "cpu/generic/trellis_products.h"
