/* The thread pool. */
#ifndef FEWBITS_CPU_POOL_H
#define FEWBITS_CPU_POOL_H

#include <stddef.h>

#include "common/backend.h"

enum { FB_CACHE_LINE = 64 };

/* Does items [begin, end). `scratch` is this thread's own: aligned to a cache line, uninitialised,
 * and not kept from one range to the next. A task must not call fb_parallel. */
typedef void fb_task(void* argument, int64_t begin, int64_t end, void* scratch);

/* Runs `task` over [0, count) and returns when all is done. `nanoseconds` is a rough time for one
 * item on one core; small work stays on the caller. Ranges are cut differently from run to run, so
 * an item's result must not depend on its range. Fails only if there is no memory for scratch. */
fb_status fb_parallel(int64_t count, double nanoseconds, size_t scratch_bytes, fb_task* task,
                      void* argument);

/* Memory aligned to a cache line. Windows cannot release it with free(). */
fb_status fb_allocate_aligned(void** memory, size_t bytes);
void fb_free_aligned(void* memory);

#endif
