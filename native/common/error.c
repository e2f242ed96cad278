#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#ifdef _MSC_VER
#define _Thread_local __declspec(thread)
#endif

static _Thread_local char message[512];

fb_status fb_fail(fb_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char* fb_last_error(void) { return message; }

int32_t fb_abi_version(void) { return FB_ABI_VERSION; }
