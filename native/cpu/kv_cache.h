/* Where attention's keys and values lie: in an fb_kv_cache or in pages, as floats or in 8 bits. A
 * line is one KV head of one sequence. */
#ifndef FEWBITS_CPU_KV_CACHE_H
#define FEWBITS_CPU_KV_CACHE_H

#include "cpu/layers.h"

/* The first new token's position. */
int64_t fb_kv_length(const fb_attention* a, int64_t sequence);

/* How many positions from `first` on can be read together: 0 if that one is hidden. */
int64_t fb_kv_run(const fb_attention* a, int64_t sequence, int64_t first, int64_t most);

/* A run of keys or of values, as floats of `*dtype`. Codes are decoded into `scratch`. */
fb_rows fb_kv_read(const fb_attention* a, int32_t target, bool is_keys, int64_t line, int64_t first,
                   int64_t count, float* scratch, fb_dtype* dtype);

void fb_kv_prefetch_values(const fb_attention* a, int64_t line, int64_t first, int64_t count);

void fb_kv_write(const fb_attention* a, int32_t target, bool is_keys, int64_t line,
                 int64_t position, const float* values);

#endif
