/* With VBMI, one permutation of bytes gives each two lanes a window of 64 bits, and one instruction
 * cuts a state out of it for each. generic/trellis_cutter.h describes the names. */
#include "cpu/avx512/words.h"

#undef FB_NAMED
#define FB_NAMED(name) name##_vbmi
#define fb_vsum_bytes(a) \
  (fb_words) _mm512_dpbusd_epi32(_mm512_setzero_si512(), (__m512i)(a), _mm512_set1_epi8(1))

#include "cpu/generic/trellis_states.h"

enum { MOST_WORDS_FOR_FOUR = 6 * 8 };

typedef struct cutter {
  uint32_t start, last; /* in bytes */
  __mmask16 inside;     /* the words from there on. The last lane gets the ring's last */
  fb_words bytes, fields[4];
} cutter;

FB_SPECIALISED cutter cutter_of(uint32_t words, uint32_t first, uint32_t share) {
  const uint32_t start = (uint32_t)fb_max(0, (int64_t)(first * share * words / 8 / 32) - 1);
  const fb_words lanes = fb_vcount_from(first);
  const fb_words end = FB_LAST_BIT((lanes | 1) * share + share - 1, words) | 7;
  /* A word's bytes lie lowest first, and the ring takes its highest first. */
  const fb_words lowest = (end >> 3) + 64 - 4 * (start + (lanes & 1));
  cutter c = {.start = 4 * start,
              .last = 4 * (words - 1),
              .inside = (__mmask16)((1u << fb_min(FB_LANES - 1, words - start)) - 1),
              .bytes = (lowest * 0x01010101u - 0x03020100u) ^ 0x03030303u};
  FB_UNROLL
  for (uint32_t i = 0; i < share; i++)
    c.fields[i] = (end - FB_LAST_BIT(lanes * share + i, words)) * 0x0101u + 0x0800u;
  return c;
}

FB_SPECIALISED fb_words windows_of(const cutter* c, const char* tile) {
  const __m512 last = fb_vset(*(const fb_stored_float*)(tile + c->last));
  const __m512 words = _mm512_mask_loadu_ps(last, c->inside, tile + c->start);
  return (fb_words)_mm512_permutexvar_epi8((__m512i)c->bytes, (__m512i)words);
}

FB_SPECIALISED fb_words state_in(const cutter* c, fb_words windows, int index, int share) {
  (void)share;
  return (fb_words)_mm512_maskz_multishift_epi64_epi8(0x3333333333333333, (__m512i)c->fields[index],
                                                      (__m512i)windows);
}

#include "cpu/generic/trellis_products.h"
