/* The ABI's memory calls. Host memory is the caller's business, so only reading it is offered. */
#include "cpu/floats.h"
#include "cpu/pool.h"
#include "fewbits_fetch.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { READ_RUN = 4096, READ_NANOSECONDS = 300 }; /* bytes, and the time they take */

static fb_status refuse(void) {
  return fb_fail(FB_UNSUPPORTED, "the CPU library manages no memory and no streams");
}

fb_status fb_allocate(uintptr_t* address, int64_t bytes, fb_memory kind, int32_t target) {
  return refuse();
}

fb_status fb_free(uintptr_t address, fb_memory kind, int32_t target) { return refuse(); }

fb_status fb_copy(uintptr_t to, uintptr_t from, int64_t bytes, int32_t target, uintptr_t stream) {
  return refuse();
}

fb_status fb_zero(uintptr_t address, int64_t bytes, int32_t target, uintptr_t stream) {
  return refuse();
}

fb_status fb_synchronize(int32_t target, uintptr_t stream) { return refuse(); }
fb_status fb_stream_wait(uintptr_t earlier, int32_t target, uintptr_t stream) { return refuse(); }
fb_status fb_record_event(uintptr_t* event, int32_t target, uintptr_t stream) { return refuse(); }
fb_status fb_retire_event(uintptr_t* event, int32_t target, uintptr_t stream) { return refuse(); }
fb_status fb_fetch(const fb_fetching* f, int32_t target, uintptr_t stream) { return refuse(); }

typedef struct reading {
  const fb_float_kernels* kernels;
  const char* address;
  int64_t bytes;
} reading;

static void read_runs(void* argument, int64_t begin, int64_t end, void* scratch) {
  const reading* job = argument;
  const int64_t first = begin * READ_RUN, bytes = fb_min(end * READ_RUN, job->bytes) - first;
  job->kernels->largest((const float*)(job->address + first), bytes / (int64_t)sizeof(float));
}

fb_status fb_backend_read(const fb_context* context, const void* address, int64_t bytes,
                          void* sink) {
  return fb_parallel(fb_ceil_div(bytes, READ_RUN), READ_NANOSECONDS, 0, read_runs,
                     &(reading){fb_floats_of(context->target), address, bytes});
}
