#include "cpu/avx512/words.h"

#define PERMUTED_REGISTERS 2

/* A permute reads 64 rows, and each further bit of a number chooses between two results. Loading
 * the rows takes longest, so several registers of numbers share that. */
FB_SPECIALISED void permute_rows(const uint16_t* rows, int count, fb_words* pairs) {
  __m512i found[PERMUTED_REGISTERS][6] = {0}; /* among the last 64 << n rows */
  __asm__("" : "+r"(rows)); /* or all the rows are loaded before the caller's loop, and spilled */
  FB_UNROLL
  for (int chunk = 0; chunk < count / 64; chunk++) {
    __m512i first = _mm512_loadu_si512(rows + 64 * chunk);
    __m512i second = _mm512_loadu_si512(rows + 64 * chunk + 32);
    __asm__ volatile("" : "+v"(first), "+v"(second));
    const int merges = __builtin_ctz(~(unsigned)chunk);
    FB_UNROLL
    for (int i = 0; i < PERMUTED_REGISTERS; i++) {
      const __m512i numbers = (__m512i)pairs[i];
      __m512i latest = _mm512_permutex2var_epi16(first, numbers, second);
      FB_UNROLL
      for (int n = 0; n < 5; n++) {
        const __mmask32 is_later = _mm512_test_epi16_mask(numbers, _mm512_set1_epi16(64 << n));
        if (n < merges) latest = _mm512_mask_blend_epi16(is_later, found[i][n], latest);
      }
      found[i][merges] = latest;
    }
  }
  FB_UNROLL
  for (int i = 0; i < PERMUTED_REGISTERS; i++)
    pairs[i] = (fb_words)found[i][__builtin_ctz((unsigned)count / 64)];
}

#include "cpu/generic/narrow.h"
