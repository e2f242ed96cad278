#include "cpu/avx512/words.h"

#define KERNELS fb_fixed_vnni
#define PANELS fb_fixed_panels_vnni
#define WORD_NANOSECONDS 0.2
#define DECODE_NANOSECONDS 0.45
#define ROW_NANOSECONDS 0.35

FB_SPECIALISED fb_words add_products(fb_words sum, fb_words a, fb_words b) {
  return (fb_words)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

#include "cpu/avx512/fixed_steps.h"
