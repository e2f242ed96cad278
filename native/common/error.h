/* The thread-local message behind every failing status. */
#ifndef FEWBITS_COMMON_ERROR_H
#define FEWBITS_COMMON_ERROR_H

#include "fewbits.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Records a printf-style message and returns `status`. */
#ifdef __GNUC__
__attribute__((format(printf, 2, 3)))
#endif
fb_status fb_fail(fb_status status, const char* format, ...);

#define FB_TRY(...)                           \
  do {                                        \
    const fb_status fb_tried = (__VA_ARGS__); \
    if (fb_tried != FB_OK) return fb_tried;   \
  } while (0)

#define FB_REQUIRE(condition, ...)                                  \
  do {                                                              \
    if (!(condition)) return fb_fail(FB_BAD_ARGUMENT, __VA_ARGS__); \
  } while (0)

#ifdef __cplusplus
}
#endif

#endif
