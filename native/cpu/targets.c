/* Finds what the processor and the operating system support, and enters a target. */
#include "cpu/targets.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <fenv.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

enum {
  AVX2,
  FMA,
  F16C,
  AVXVNNI,
  AVX512,
  VNNI,
  VBMI,
  BF16,
  AMX,
  NEON,
  DOTPROD,
  I8MM,
  BFDOT,
  FEATURE_COUNT
};

static const char* const feature_names[FEATURE_COUNT] = {
    "avx2",        "fma", "f16c", "avx_vnni", "avx512", "avx512_vnni", "avx512_vbmi",
    "avx512_bf16", "amx", "neon", "dotprod",  "i8mm",   "bf16"};
static const char* const target_names[FB_TARGET_COUNT] = {"scalar", "neon", "avx2", "avx512",
                                                          "amx"};

static pthread_once_t detected = PTHREAD_ONCE_INIT;
static bool features[FEATURE_COUNT];
static fb_core core;
static const char* obstacles[FB_TARGET_COUNT]; /* null if the target can run */
static char description[1024];

#if defined(__x86_64__)

static bool all_set(uint64_t word, uint64_t bits) { return (word & bits) == bits; }

/* Linux gives a process the tile registers only on request. */
static bool may_use_tiles(void) {
#ifdef __linux__
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return true;
#endif
}

static fb_core find_core(void) {
  enum { ZEN_5_FAMILY = 0x1a };
  unsigned a, maker, b, c, d;
  if (!__get_cpuid(0, &a, &maker, &c, &d) || !__get_cpuid(1, &a, &b, &c, &d)) return FB_OTHER_CORE;
  if (maker == signature_INTEL_ebx) return FB_INTEL;
  const unsigned family = (a >> 8 & 15) + (a >> 20 & 255);
  return maker == signature_AMD_ebx && family < ZEN_5_FAMILY ? FB_BEFORE_ZEN_5 : FB_OTHER_CORE;
}

static void find_features(void) {
  enum { YMM_STATE = 0x6, ZMM_STATE = 0xe6, TILE_STATE = 0x60000 };
  unsigned a, b, c, d, basic, saved;
  core = find_core();
  if (!__get_cpuid(1, &a, &b, &basic, &d) || !all_set(basic, bit_OSXSAVE | bit_AVX)) return;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!all_set(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
  features[FMA] = basic & bit_FMA;
  features[F16C] = basic & bit_F16C;
  features[AVX2] = b & bit_AVX2;
  features[AVX512] = all_set(saved, ZMM_STATE) &&
                     all_set(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  /* By number, since older compilers' headers lack the names. */
  unsigned later = 0, unused;
  if (a >= 1) __get_cpuid_count(7, 1, &later, &unused, &unused, &unused);
  features[AVXVNNI] = later >> 4 & 1;
  if (!features[AVX512]) return;
  features[VNNI] = c >> 11 & 1;
  features[VBMI] = features[VNNI] && c >> 1 & 1;
  features[AMX] = all_set(saved, TILE_STATE) && all_set(d, 1 << 22 | 1 << 24 | 1 << 25);
  features[BF16] = later >> 5 & 1;
}

int64_t fb_set_float_mode(void) {
  enum { DEFAULT_MODE = 0x1f80, EXCEPTION_FLAGS = 0x3f };
  const unsigned mode = _mm_getcsr();
  if ((mode & ~EXCEPTION_FLAGS) != DEFAULT_MODE) _mm_setcsr(DEFAULT_MODE);
  return mode;
}

void fb_restore_float_mode(int64_t mode) {
  if (_mm_getcsr() != mode) _mm_setcsr((unsigned)mode);
}

#elif defined(__aarch64__)

static bool may_use_tiles(void) { return false; }

#ifdef __APPLE__
static bool system_flag(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}
#endif

static void find_features(void) {
  features[NEON] = true;
#if defined(__linux__)
  features[DOTPROD] = getauxval(AT_HWCAP) >> 20 & 1;
  features[I8MM] = getauxval(AT_HWCAP2) >> 13 & 1;
  features[BFDOT] = getauxval(AT_HWCAP2) >> 14 & 1;
#elif defined(__APPLE__)
  features[DOTPROD] = system_flag("hw.optional.arm.FEAT_DotProd");
  features[I8MM] = system_flag("hw.optional.arm.FEAT_I8MM");
  /* BFDOT is left unused here until it has been timed against float32. */
#endif
}

int64_t fb_set_float_mode(void) {
  int64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  if (mode) __asm__ volatile("msr fpcr, xzr" ::: "memory");
  return mode;
}

void fb_restore_float_mode(int64_t mode) {
  if (mode) __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory");
}

#else

static bool may_use_tiles(void) { return false; }
static void find_features(void) {}

int64_t fb_set_float_mode(void) {
  const int mode = fegetround();
  fesetround(FE_TONEAREST);
  return mode;
}

void fb_restore_float_mode(int64_t mode) { fesetround((int)mode); }

#endif

static void find_obstacles(void) {
  const bool avx2 = features[AVX2] && features[FMA] && features[F16C];
  if (!features[NEON]) obstacles[FB_NEON] = "this is not a 64-bit Arm processor";
  if (!avx2) obstacles[FB_AVX2] = "this machine lacks AVX2, FMA or F16C";
  if (!avx2 || !features[AVX512]) obstacles[FB_AVX512] = "this machine lacks AVX-512";
  if (obstacles[FB_AVX512] || !features[AMX] || !features[VNNI] || !features[BF16])
    obstacles[FB_AMX] = "this machine lacks AMX";

  const bool built[FB_TARGET_COUNT] = {
      true, FB_NEON_OR(FB_NEON, true, false), FB_AVX2_OR(FB_AVX2, true, false),
      FB_AVX512_OR(FB_AVX512, true, false), FB_AMX_OR(FB_AMX, true, false)};
  for (int target = 0; target < FB_TARGET_COUNT; target++)
    if (!obstacles[target] && !built[target])
      obstacles[target] = "the library was built without it; a newer compiler would include it";
  if (!obstacles[FB_AMX] && !may_use_tiles())
    obstacles[FB_AMX] = "the operating system refused the use of AMX";
}

#define APPEND(...) \
  snprintf(description + strlen(description), sizeof description - strlen(description), __VA_ARGS__)

static void detect(void) {
  find_features();
  find_obstacles();
  APPEND("{\"family\": \"cpu\", \"features\": [");
  for (int feature = 0, listed = 0; feature < FEATURE_COUNT; feature++)
    if (features[feature]) APPEND("%s\"%s\"", listed++ ? ", " : "", feature_names[feature]);
  APPEND("], \"targets\": [");
  for (int target = 0; target < FB_TARGET_COUNT; target++)
    APPEND("%s{\"name\": \"%s\", \"usable\": %s, \"reason\": \"%s\"}", target ? ", " : "",
           target_names[target], obstacles[target] ? "false" : "true",
           obstacles[target] ? obstacles[target] : "");
  APPEND("]}");
}

const char* fb_describe(void) {
  pthread_once(&detected, detect);
  return description;
}

bool fb_cpu_has(fb_extension extension) {
  static const int of[] = {[FB_AVXVNNI] = AVXVNNI, [FB_VNNI] = VNNI,       [FB_VBMI] = VBMI,
                           [FB_AVX512BF16] = BF16, [FB_DOTPROD] = DOTPROD, [FB_I8MM] = I8MM,
                           [FB_BFDOT] = BFDOT};
  return features[of[extension]];
}

fb_core fb_cpu_core(void) { return core; }

fb_status fb_enter(fb_context* context) {
  pthread_once(&detected, detect);
  const int32_t target = context->target;
  FB_REQUIRE(target >= 0 && target < FB_TARGET_COUNT, "unknown instruction set %d", target);
  if (obstacles[target])
    return fb_fail(FB_UNSUPPORTED, "cpu-%s cannot run: %s", target_names[target],
                   obstacles[target]);
  context->restore = fb_set_float_mode();
  return FB_OK;
}

void fb_leave(const fb_context* context) { fb_restore_float_mode(context->restore); }
