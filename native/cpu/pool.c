/* One job at a time is open to the workers. The caller works on it too, and waits only for those
 * that joined before the items ran out, so a worker that is slow to wake delays nobody. A second
 * caller, finding the pool busy, does its own work alone. */
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/openmp.h"
#include "cpu/system.h"
#include "cpu/targets.h"

enum {
  MAX_THREADS = 1024,
  SHARE_NANOSECONDS = 4000,  /* the least work that pays for another thread */
  RANGE_NANOSECONDS = 2000,  /* the least work that pays for a trip to the shared counter */
  SPIN_NANOSECONDS = 100000, /* an idle worker sleeps after this long */
  SPINS_PER_CHECK = 64,
  MAX_SEGMENTS = 16,
  WORKER_STACK_BYTES = 1 << 20
};

/* The gate holds the number of free seats, and above it the number of workers in the job. */
enum { SEAT = 1, SEATS = 0xffff, MEMBER = 0x10000 };

/* A thread starts on a segment of its own, so that its ranges follow one another in memory and its
 * prefetches are not wasted. Then it helps with the others. */
typedef struct segment {
  _Alignas(FB_CACHE_LINE) _Atomic int64_t next;
  int64_t end;
} segment;

typedef struct job {
  fb_task* task;
  void* argument;
  int64_t least_range;
  size_t scratch_bytes;
  int threads, segment_count;
  segment* segments;
  atomic_int guests; /* members of a borrowed team that have come to help */
} job;

static struct {
  _Alignas(FB_CACHE_LINE) atomic_uint gate;
  job* current;
  _Alignas(FB_CACHE_LINE) atomic_bool busy;
  atomic_int sleepers, requested, processors;
  int workers; /* belongs to whoever set `busy` */
  pthread_mutex_t lock;
  pthread_cond_t wake;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static pthread_key_t scratch_key;
static bool has_scratch_key;

#ifndef _WIN32
/* Only the forking thread lives on in a child, which starts new workers when it needs them. */
static void forget_workers(void) {
  pool.gate = 0;
  pool.busy = false;
  pool.sleepers = pool.processors = pool.workers = 0;
  pthread_mutex_init(&pool.lock, NULL);
  pthread_cond_init(&pool.wake, NULL);
}
#endif

static void prepare(void) {
  has_scratch_key = !pthread_key_create(&scratch_key, fb_free_aligned);
#ifndef _WIN32
  pthread_atfork(NULL, NULL, forget_workers);
#endif
}

static bool allocate(void** memory, size_t bytes) {
#ifdef _WIN32
  return (*memory = _aligned_malloc(bytes ? bytes : 1, FB_CACHE_LINE));
#else
  return !posix_memalign(memory, FB_CACHE_LINE, bytes ? bytes : 1);
#endif
}

static fb_status out_of_memory(size_t bytes) {
  return fb_fail(FB_OUT_OF_MEMORY, "out of host memory: %zu bytes were needed", bytes);
}

fb_status fb_allocate_aligned(void** memory, size_t bytes) {
  return allocate(memory, bytes) ? FB_OK : out_of_memory(bytes);
}

void fb_free_aligned(void* memory) {
#ifdef _WIN32
  _aligned_free(memory);
#else
  free(memory);
#endif
}

/* A thread keeps its scratch, which opens with its own size, until it exits. A failure leaves no
 * message: a worker's first would need memory too, and glibc aborts if it finds none. */
static bool find_scratch(size_t bytes, void** scratch) {
  *scratch = NULL;
  if (!bytes) return true;
  if (!has_scratch_key) return false;
  void* held = pthread_getspecific(scratch_key);
  if (!held || *(size_t*)held < bytes) {
    void* larger;
    if (!allocate(&larger, FB_CACHE_LINE + bytes)) return false;
    if (pthread_setspecific(scratch_key, larger)) {
      fb_free_aligned(larger);
      return false;
    }
    fb_free_aligned(held);
    held = larger;
    *(size_t*)held = bytes;
  }
  *scratch = (char*)held + FB_CACHE_LINE;
  return true;
}

/* Ranges shrink as a segment drains: long runs of memory first, an even finish last. */
static void take_ranges(job* work, int seat, void* scratch) {
  const int parts = 2 * (int)fb_ceil_div(work->threads, work->segment_count);
  for (int visited = 0; visited < work->segment_count; visited++) {
    segment* items = &work->segments[(seat + visited) % work->segment_count];
    int64_t begin = atomic_load_explicit(&items->next, memory_order_relaxed);
    while (begin < items->end) {
      const int64_t share = fb_max((items->end - begin) / parts, work->least_range);
      const int64_t end = fb_min(items->end, begin + share);
      if (!atomic_compare_exchange_weak(&items->next, &begin, end)) continue;
      work->task(work->argument, begin, end, scratch);
      begin = end;
    }
  }
}

static void help(job* work, int seat) {
  void* scratch;
  if (!find_scratch(work->scratch_bytes, &scratch)) return; /* the others will manage */
  const int64_t mode = fb_set_float_mode();
  take_ranges(work, seat, scratch);
  fb_restore_float_mode(mode);
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

/* Its number, or 0, which is the caller's, if none is free. */
static int take_seat(void) {
  unsigned gate = pool.gate;
  while (gate & SEATS)
    if (atomic_compare_exchange_weak(&pool.gate, &gate, gate - SEAT + MEMBER))
      return (int)(gate & SEATS);
  return 0;
}

static int spin_for_seat(void) {
  const int64_t deadline = fb_nanoseconds() + SPIN_NANOSECONDS;
  do {
    for (int spin = 0; spin < SPINS_PER_CHECK; spin++) {
      const int seat = take_seat();
      if (seat) return seat;
      relax();
    }
  } while (fb_nanoseconds() < deadline);
  return 0;
}

static void sleep_until_called(void) {
  pthread_mutex_lock(&pool.lock);
  pool.sleepers++;
  if (!(pool.gate & SEATS)) pthread_cond_wait(&pool.wake, &pool.lock);
  pool.sleepers--;
  pthread_mutex_unlock(&pool.lock);
}

static void* serve(void* unused) {
  fb_widen_affinity();
  for (;;) {
    const int seat = spin_for_seat();
    if (seat) {
      help(pool.current, seat);
      pool.gate -= MEMBER;
    } else {
      sleep_until_called();
    }
  }
  return unused;
}

/* If the system refuses a thread, the job runs on those there are. */
static void start_workers(int wanted) {
  pthread_attr_t attributes;
  if (pool.workers >= wanted || pthread_attr_init(&attributes)) return;
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
#ifndef _WIN32
  sigset_t all, before; /* signals are for the application's threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
#endif
  for (pthread_t thread; pool.workers < wanted; pool.workers++)
    if (pthread_create(&thread, &attributes, serve, NULL)) break;
#ifndef _WIN32
  pthread_sigmask(SIG_SETMASK, &before, NULL);
#endif
  pthread_attr_destroy(&attributes);
}

static void wake_workers(int seats) {
  const int missing = seats - (pool.workers - pool.sleepers);
  if (missing <= 0) return;
  pthread_mutex_lock(&pool.lock);
  if (missing >= pool.sleepers)
    pthread_cond_broadcast(&pool.wake);
  else
    for (int woken = 0; woken < missing; woken++) pthread_cond_signal(&pool.wake);
  pthread_mutex_unlock(&pool.lock);
}

static void run_on_workers(job* work, void* scratch) {
  start_workers(work->threads - 1);
  const int seats = (int)fb_min(work->threads - 1, pool.workers);
  pool.current = work;
  pool.gate = (unsigned)seats;
  wake_workers(seats);
  take_ranges(work, 0, scratch);
  pool.gate &= ~(unsigned)SEATS;
  for (unsigned spin = 1; pool.gate; spin++) {
    relax();
    if (spin % (16 * SPINS_PER_CHECK) == 0) sched_yield(); /* a member may be waiting for a core */
  }
}

static int count_processors(void) {
  pthread_once(&prepared, prepare);
  int count = pool.processors;
  if (!count) pool.processors = count = (int)fb_min(MAX_THREADS, fb_count_processors());
  return count;
}

/* The size of the host's team, or 0 if it has no help to give or less than the user asked for. */
static int find_team(void) {
  const int team = fb_openmp_team(count_processors());
  return team > 1 && team >= pool.requested ? team : 0;
}

static void help_as_guest(void* argument) {
  job* work = argument;
  const int seat = work->guests++;
  if (seat < work->threads) help(work, seat);
}

static void run_on_team(job* work, void* scratch) {
  fb_openmp_run(help_as_guest, work);
  take_ranges(work, 0, scratch); /* any that were left for want of scratch */
}

fb_status fb_set_num_threads(int32_t count) {
  FB_REQUIRE(count >= 0 && count <= MAX_THREADS, "the number of threads must be at most %d, not %d",
             MAX_THREADS, count);
  pool.requested = count;
  if (!count) pool.processors = 0; /* look again */
  return FB_OK;
}

int32_t fb_get_num_threads(void) {
  const int requested = pool.requested;
  if (requested) return requested;
  const int team = find_team();
  return team ? (int32_t)fb_min(team, MAX_THREADS) : count_processors();
}

fb_status fb_parallel(int64_t count, double nanoseconds, size_t scratch_bytes, fb_task* task,
                      void* argument) {
  if (count <= 0) return FB_OK;
  pthread_once(&prepared, prepare);
  void* scratch;
  if (!find_scratch(scratch_bytes, &scratch)) return out_of_memory(scratch_bytes);
  const double shares = (double)count * nanoseconds / SHARE_NANOSECONDS;
  int64_t threads = shares >= 2 ? fb_min(count, fb_get_num_threads()) : 1;
  if (shares < (double)threads && shares >= 2) threads = (int64_t)shares;
  if (threads == 1 || atomic_exchange(&pool.busy, true)) {
    task(argument, 0, count, scratch);
    return FB_OK;
  }
  const int64_t least_range = 1 + (int64_t)(RANGE_NANOSECONDS / nanoseconds);
  segment segments[MAX_SEGMENTS];
  const int segment_count = (int)fb_min(threads, MAX_SEGMENTS);
  for (int i = 0; i < segment_count; i++) {
    atomic_init(&segments[i].next, count * i / segment_count);
    segments[i].end = count * (i + 1) / segment_count;
  }
  job work = {task, argument, least_range, scratch_bytes, (int)threads, segment_count, segments, 0};
  if (find_team())
    run_on_team(&work, scratch);
  else
    run_on_workers(&work, scratch);
  pool.busy = false;
  return FB_OK;
}
