/* The part of a words.h that the compiler's own vectors express for every instruction set. */

typedef uint32_t fb_words __attribute__((vector_size(sizeof(fb_vector))));
typedef int32_t fb_integers __attribute__((vector_size(sizeof(fb_vector))));

FB_SPECIALISED fb_words fb_vbits(fb_vector a) { return (fb_words)a; }
FB_SPECIALISED fb_vector fb_vfrom_bits(fb_words a) { return (fb_vector)a; }

FB_SPECIALISED fb_vector fb_vfrom_integers(fb_words a) {
#if defined(__clang__) || __GNUC__ >= 9
  return __builtin_convertvector((fb_integers)a, fb_vector);
#else
  fb_vector floats = fb_vset(0);
  for (int i = 0; i < FB_LANES; i++) floats[i] = (float)((fb_integers)a)[i];
  return floats;
#endif
}

FB_SPECIALISED fb_words fb_vcount_from(uint32_t first) {
  static const uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return fb_vbits(fb_vload(lanes, 0, FB_FLOAT32)) + first;
}

FB_SPECIALISED fb_vector fb_vabs(fb_vector a) { return fb_vfrom_bits(fb_vbits(a) & 0x7fffffffu); }

/* `size` is not negative. */
FB_SPECIALISED fb_vector fb_vcopysign(fb_vector size, fb_vector sign) {
  return fb_vfrom_bits(fb_vbits(size) | (fb_vbits(sign) & 0x80000000u));
}
