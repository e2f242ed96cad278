#include "cpu/openmp.h"

#include "fewbits.h"

#ifdef __linux__

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cpu/system.h"

/* The host may load its runtime at any time, but a failed look-up is too slow for every call. */
enum { LOOKUP_NANOSECONDS = 50 * 1000 * 1000 };

/* GNU's entry point, which LLVM's and Intel's runtimes have too. */
typedef void parallel_entry(void (*function)(void*), void* argument, unsigned threads,
                            unsigned flags);
static parallel_entry* _Atomic parallel; /* set last */
static int (*max_threads)(void);
static int (*in_parallel)(void);
static int (*binding)(void);
static int (*pause_all)(int kind);  /* may be null */
static _Atomic int64_t next_lookup; /* INT64_MAX while a thread is looking */

/* GNU's runtime hangs in a child whose parent had used it. */
static bool forked;

static void note_fork(void) { forked = true; }

static size_t read_process_file(pid_t process, const char* name, char* text, size_t size) {
  char path[64];
  if (process == getpid())
    snprintf(path, sizeof path, "/proc/self/%s", name);
  else
    snprintf(path, sizeof path, "/proc/%d/%s", (int)process, name);
  FILE* file = fopen(path, "re");
  const size_t length = file ? fread(text, 1, size - 1, file) : 0;
  if (file) fclose(file);
  text[length] = 0;
  return length;
}

/* The fork may have come before this library was loaded. When in doubt, it did. */
static bool forked_without_exec(void) {
  enum { FORKED_WITHOUT_EXEC = 0x40 }; /* PF_FORKNOEXEC, among the flags that proc(5) describes */
  char mine[1024], parents[sizeof mine];
  unsigned flags;
  read_process_file(getpid(), "stat", mine, sizeof mine);
  const char* fields = strrchr(mine, ')');
  if (!fields || sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1) return true;
  if (flags) return flags & FORKED_WITHOUT_EXEC;
  /* Sandboxes report no flags. There, only a fork shares its parent's randomised addresses. */
  const size_t length = read_process_file(getpid(), "auxv", mine, sizeof mine);
  return !length || (read_process_file(getppid(), "auxv", parents, sizeof parents) == length &&
                     !memcmp(mine, parents, length));
}

static void look_up(void) {
  /* Only a runtime in the global scope: one that a package keeps to itself is not running the
   * model. */
  void* entry = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  Dl_info owner;
  if (!entry || !dladdr(entry, &owner)) return;
  void* runtime = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD); /* held for good */
  if (!runtime) return;
  *(void**)&max_threads = dlsym(runtime, "omp_get_max_threads");
  *(void**)&in_parallel = dlsym(runtime, "omp_in_parallel");
  *(void**)&binding = dlsym(runtime, "omp_get_proc_bind");
  *(void**)&pause_all = dlsym(runtime, "omp_pause_resource_all");
  if (!max_threads || !in_parallel || !binding) return;
  forked = pthread_atfork(NULL, NULL, note_fork) || forked_without_exec();
  parallel = (parallel_entry*)entry;
}

static void look_up_when_due(void) {
  const int64_t now = fb_nanoseconds();
  int64_t due = next_lookup;
  if (now < due || !atomic_compare_exchange_strong(&next_lookup, &due, INT64_MAX)) return;
  look_up();
  if (!parallel) next_lookup = now + LOOKUP_NANOSECONDS;
}

int fb_openmp_team(int processors) {
  if (!parallel) look_up_when_due();
  if (!parallel || forked || in_parallel()) return 0;
  /* A runtime that binds its threads has narrowed the main thread's affinity to one place. */
  const int team = max_threads();
  return team <= processors || binding() ? team : 0;
}

/* Always the host's own team size: a change of size makes the runtime end or start threads. */
void fb_openmp_run(void (*function)(void*), void* argument) { parallel(function, argument, 0, 0); }

void fb_release_team(void) {
  enum { SOFT = 1 }; /* omp_pause_soft, which keeps every setting */
  if (fb_openmp_team(INT32_MAX) && pause_all) pause_all(SOFT);
}

#else

int fb_openmp_team(int processors) {
  (void)processors;
  return 0;
}
void fb_openmp_run(void (*function)(void*), void* argument) { function(argument); }
void fb_release_team(void) {}

#endif
