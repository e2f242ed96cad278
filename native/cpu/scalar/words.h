/* Adds to vector.h the integer lanes, comparisons and lookups that 8-bit codes need. Every
 * instruction set has a words.h with these names. Vectors and words also take C's operators. */
#ifndef FEWBITS_CPU_WORDS_H
#define FEWBITS_CPU_WORDS_H

#include "common/decode.h"
#include "cpu/scalar/vector.h"

typedef uint32_t fb_words;
typedef bool fb_mask;
typedef const fb_stored_float* fb_octet; /* eight floats, ready for fb_vpick */

FB_SPECIALISED fb_words fb_vbits(fb_vector a) { return fb_float_bits(a); }
FB_SPECIALISED fb_vector fb_vfrom_bits(fb_words a) { return fb_bits_float(a); }
FB_SPECIALISED fb_vector fb_vfrom_integers(fb_words a) { return (float)(int32_t)a; }

/* first, first + 1 and so on. */
FB_SPECIALISED fb_words fb_vcount_from(uint32_t first) { return first; }

FB_SPECIALISED fb_vector fb_vabs(fb_vector a) { return fabsf(a); }
FB_SPECIALISED fb_vector fb_vcopysign(fb_vector size, fb_vector sign) {
  return copysignf(size, sign);
}

/* These give `b` if `a` is NaN. */
FB_SPECIALISED fb_vector fb_vmin(fb_vector a, fb_vector b) { return a < b ? a : b; }
FB_SPECIALISED fb_vector fb_vmax(fb_vector a, fb_vector b) { return a > b ? a : b; }

FB_SPECIALISED fb_mask fb_vless(fb_vector a, fb_vector b) { return a < b; }
FB_SPECIALISED fb_mask fb_vboth(fb_mask a, fb_mask b) { return a & b; }
FB_SPECIALISED fb_vector fb_vselect(fb_mask mask, fb_vector a, fb_vector b) { return mask ? a : b; }

/* Comparisons of words below 2^31. */
FB_SPECIALISED fb_mask fb_vbelow(fb_words a, fb_words b) { return a < b; }
FB_SPECIALISED bool fb_vany_zero(fb_words a) { return !a; }

FB_SPECIALISED fb_octet fb_voctet(const void* eight) { return eight; }
FB_SPECIALISED fb_vector fb_vpick(fb_octet octet, fb_words index) { return octet[index % 8]; }

/* Four bytes each, from a table at any address. */
FB_SPECIALISED fb_vector fb_vgather(const void* table, fb_words index) {
  return ((const fb_stored_float*)table)[index];
}

/* Of each word's four unsigned bytes. */
FB_SPECIALISED fb_words fb_vsum_bytes(fb_words a) { return FB_BYTE_PAIRS(a) * 0x10001u >> 16; }

/* A byte to a word, and the low byte of a word. */
FB_SPECIALISED fb_words fb_vload_codes(const uint8_t* codes) { return *codes; }
FB_SPECIALISED void fb_vstore_codes(uint8_t* codes, fb_words a) { *codes = (uint8_t)a; }

/* Bytes that are int8, and bytes that are E4M3. The vector sets move those into the bits of a
 * float16 that is 256 times smaller, where a carry out of the code for NaN completes the exponent.
 */
FB_SPECIALISED fb_words fb_vload_signed(const uint8_t* codes) { return (fb_words)(int8_t)*codes; }
FB_SPECIALISED fb_vector fb_vload_e4m3(const uint8_t* codes) {
  return fb_byte_value(FB_E4M3, *codes, 0);
}

#endif
