/* The instruction sets, and how a driver picks the kernels of the one it was called on. */
#ifndef FEWBITS_CPU_TARGETS_H
#define FEWBITS_CPU_TARGETS_H

#include "common/backend.h"

/* The values of `target`. AVX2 brings FMA and F16C; AVX-512 is F, BW, DQ and VL; AMX brings its
 * bfloat16 and int8 tiles and AVX-512's VNNI and BF16. */
enum { FB_SCALAR, FB_NEON, FB_AVX2, FB_AVX512, FB_AMX, FB_TARGET_COUNT };

/* Extensions that a target may or may not have. */
typedef enum fb_extension {
  FB_AVXVNNI,
  FB_VNNI,
  FB_VBMI,
  FB_AVX512BF16,
  FB_DOTPROD,
  FB_I8MM,
  FB_BFDOT
} fb_extension;

bool fb_cpu_has(fb_extension extension);

/* For tuning only. */
typedef enum fb_core { FB_OTHER_CORE, FB_INTEL, FB_BEFORE_ZEN_5 } fb_core;
fb_core fb_cpu_core(void);

/* FB_AVX2_OR(target, a, b) is `a` if the target includes AVX2 and that folder was built, else `b`.
 * Nest them, fastest outermost. `a` need not link where its folder is left out. */
#ifdef FB_HAVE_AVX2
#define FB_AVX2_OR(target, a, b) ((target) >= FB_AVX2 ? (a) : (b))
#else
#define FB_AVX2_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_AVXVNNI
#define FB_AVXVNNI_OR(target, a, b) ((target) >= FB_AVX2 && fb_cpu_has(FB_AVXVNNI) ? (a) : (b))
#else
#define FB_AVXVNNI_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_AVX512
#define FB_AVX512_OR(target, a, b) ((target) >= FB_AVX512 ? (a) : (b))
#else
#define FB_AVX512_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_VNNI
#define FB_VNNI_OR(target, a, b) ((target) >= FB_AVX512 && fb_cpu_has(FB_VNNI) ? (a) : (b))
#else
#define FB_VNNI_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_VBMI
#define FB_VBMI_OR(target, a, b) ((target) >= FB_AVX512 && fb_cpu_has(FB_VBMI) ? (a) : (b))
#else
#define FB_VBMI_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_AVX512BF16
#define FB_AVX512BF16_OR(target, a, b) \
  ((target) >= FB_AVX512 && fb_cpu_has(FB_AVX512BF16) ? (a) : (b))
#else
#define FB_AVX512BF16_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_AMX
#define FB_AMX_OR(target, a, b) ((target) == FB_AMX ? (a) : (b))
#else
#define FB_AMX_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_NEON
#define FB_NEON_OR(target, a, b) ((target) == FB_NEON ? (a) : (b))
#else
#define FB_NEON_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_DOTPROD
#define FB_DOTPROD_OR(target, a, b) ((target) == FB_NEON && fb_cpu_has(FB_DOTPROD) ? (a) : (b))
#else
#define FB_DOTPROD_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_I8MM
#define FB_I8MM_OR(target, a, b) ((target) == FB_NEON && fb_cpu_has(FB_I8MM) ? (a) : (b))
#else
#define FB_I8MM_OR(target, a, b) ((void)(target), (b))
#endif
#ifdef FB_HAVE_BFDOT
#define FB_BFDOT_OR(target, a, b) ((target) == FB_NEON && fb_cpu_has(FB_BFDOT) ? (a) : (b))
#else
#define FB_BFDOT_OR(target, a, b) ((void)(target), (b))
#endif

/* The address of name_scalar, name_neon, name_avx2 or name_avx512: for a family that has all. */
#define FB_BEST(target, name)          \
  FB_AVX512_OR(target, &name##_avx512, \
               FB_AVX2_OR(target, &name##_avx2, FB_NEON_OR(target, &name##_neon, &name##_scalar)))

/* Sets round-to-nearest, with subnormals kept and traps off. Returns the mode to restore. */
int64_t fb_set_float_mode(void);
void fb_restore_float_mode(int64_t mode);

#endif
