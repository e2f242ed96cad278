#include "cpu/kv_cache.h"

#include "cpu/floats.h"
#include "cpu/pool.h"

#define AT(type, address) ((type*)(uintptr_t)(address))

int64_t fb_kv_length(const fb_attention* a, int64_t sequence) {
  if (!a->paged) return AT(fb_kv_cache, a->cache)->length;
  const int32_t* starts = AT(int32_t, AT(fb_kv_pages, a->cache)->starts);
  return starts[sequence + 1] - starts[sequence] - 1;
}

static int64_t page_row(const fb_attention* a, int64_t sequence, int64_t position) {
  const fb_kv_pages* pages = AT(fb_kv_pages, a->cache);
  if (position == fb_kv_length(a, sequence)) return AT(int64_t, pages->new_rows)[sequence];
  return AT(int64_t, pages->rows)[AT(int32_t, pages->starts)[sequence] + position];
}

int64_t fb_kv_run(const fb_attention* a, int64_t sequence, int64_t first, int64_t most) {
  int64_t count = 0;
  if (a->paged) {
    const int64_t row = page_row(a, sequence, first);
    while (count < most && page_row(a, sequence, first + count) == row + count) count++;
    return count;
  }
  const fb_kv_cache* cache = AT(fb_kv_cache, a->cache);
  if (!cache->mask) return most;
  const uint8_t* mask = AT(uint8_t, cache->mask + sequence * cache->mask_stride);
  while (count < most && (first + count >= cache->length || mask[first + count])) count++;
  return count;
}

typedef struct place {
  char* first;
  int64_t size, bytes, stride; /* a position's elements and bytes, and the bytes to the next */
} place;

static place place_of(const fb_attention* a, bool is_keys, int64_t line, int64_t position) {
  const int64_t size = is_keys ? a->head_size : a->value_size, heads = a->kv_heads;
  const int64_t bytes =
      a->quantized ? size + (int64_t)sizeof(float) : size * fb_dtype_bytes(a->dtype);
  if (a->paged) {
    const fb_kv_pages* pages = AT(fb_kv_pages, a->cache);
    const int64_t row = page_row(a, line / heads, position) * heads + line % heads;
    return (place){AT(char, is_keys ? pages->keys : pages->values) + row * bytes, size, bytes,
                   heads * bytes};
  }
  const fb_kv_cache* cache = AT(fb_kv_cache, a->cache);
  const int64_t row = line * cache->capacity + position;
  return (place){AT(char, is_keys ? cache->keys : cache->values) + row * bytes, size, bytes, bytes};
}

fb_rows fb_kv_read(const fb_attention* a, int32_t target, bool is_keys, int64_t line, int64_t first,
                   int64_t count, float* scratch, fb_dtype* dtype) {
  const place at = place_of(a, is_keys, line, first);
  *dtype = a->quantized ? FB_FLOAT32 : a->dtype;
  if (!a->quantized) return (fb_rows){at.first, count, at.size, at.stride / fb_dtype_bytes(*dtype)};
  fb_layers_of(target)->decode(&(fb_rows){at.first, count, at.size, at.stride}, scratch);
  return (fb_rows){scratch, count, at.size, at.size};
}

void fb_kv_prefetch_values(const fb_attention* a, int64_t line, int64_t first, int64_t count) {
  const place at = place_of(a, false, line, first);
  for (int64_t j = 0; j < count; j++)
    for (int64_t byte = 0; byte < at.bytes; byte += FB_CACHE_LINE)
      fb_prefetch_far(at.first, j * at.stride + byte);
}

void fb_kv_write(const fb_attention* a, int32_t target, bool is_keys, int64_t line,
                 int64_t position, const float* values) {
  const place at = place_of(a, is_keys, line, position);
  if (!a->quantized) {
    fb_floats_of(target)->narrow(values, NULL, at.first, at.size, a->dtype);
    return;
  }
  const float scale = fb_floats_of(target)->largest(values, at.size) / INT8_MAX;
  for (int64_t d = 0; d < at.size; d++) {
    const float code = nearbyintf(values[d] / scale);
    ((int8_t*)at.first)[d] = (int8_t)(fabsf(code) <= INT8_MAX ? code : 0); /* as for a NaN */
  }
  memcpy(at.first + at.size, &scale, sizeof scale);
}
