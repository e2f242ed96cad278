/* What the pool asks of the operating system. */
#ifndef FEWBITS_CPU_SYSTEM_H
#define FEWBITS_CPU_SYSTEM_H

#include <stdint.h>

/* Processors this process may use, by its affinity and its cgroup's quota. At least 1. */
int fb_count_processors(void);

/* Gives this thread the main thread's affinity, in place of the one it inherited. */
void fb_widen_affinity(void);

int64_t fb_nanoseconds(void);

#endif
