#include "cpu/encode.h"

__attribute__((flatten)) void FB_NAMED(fb_encode)(void* argument, int64_t begin, int64_t end,
                                                  void* scratch) {
  (void)scratch;
  const fb_block_encoding job = *(const fb_block_encoding*)argument; /* which no store aliases */
  for (int64_t task = begin; task < end; task++) fb_encode_task(&job, task);
}
