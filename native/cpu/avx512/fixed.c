#include "cpu/avx512/words.h"

#define KERNELS fb_fixed_avx512
#define PANELS fb_fixed_panels_avx512
#define WORD_NANOSECONDS 0.33
#define DECODE_NANOSECONDS 0.45
#define ROW_NANOSECONDS 0.5

FB_SPECIALISED fb_words add_products(fb_words sum, fb_words a, fb_words b) {
  return sum + (fb_words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#include "cpu/avx512/fixed_steps.h"
