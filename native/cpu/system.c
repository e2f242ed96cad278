#include "cpu/system.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/numerics.h"

int64_t fb_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

#ifdef __linux__

/* Tests point these at a mock. */
#ifndef FB_CGROUP_ROOT
#define FB_CGROUP_ROOT "/sys/fs/cgroup"
#define FB_CGROUP_LIST "/proc/self/cgroup"
#endif

enum { MAX_PROCESSORS = 8192, MAX_PATH = 4096 };

static int count_allowed(void) {
  cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE];
  /* The main thread's mask: the caller may be a thread that somebody pinned to one core. */
  if (sched_getaffinity(getpid(), sizeof sets, sets)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT_S(sizeof sets, sets);
}

void fb_widen_affinity(void) {
  cpu_set_t sets[MAX_PROCESSORS / CPU_SETSIZE];
  if (!sched_getaffinity(getpid(), sizeof sets, sets)) sched_setaffinity(0, sizeof sets, sets);
}

/* Reads up to two numbers, and leaves alone those that the file does not have. */
static void read_numbers(const char* mount, const char* group, const char* name, long long* first,
                         long long* second) {
  char path[2 * MAX_PATH];
  snprintf(path, sizeof path, "%s%s/%s", mount, group, name);
  FILE* file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
  fclose(file);
}

/* The tightest quota from `group` up to the root, which is all that a container may see. */
static int64_t tightest_quota(char* group, bool unified) {
  int64_t processors = INT_MAX;
  for (;;) {
    long long quota = 0, period = 0;
    if (unified) {
      read_numbers(FB_CGROUP_ROOT, group, "cpu.max", &quota, &period);
    } else {
      read_numbers(FB_CGROUP_ROOT "/cpu", group, "cpu.cfs_quota_us", &quota, NULL);
      read_numbers(FB_CGROUP_ROOT "/cpu", group, "cpu.cfs_period_us", &period, NULL);
    }
    if (quota > 0 && period > 0) processors = fb_min(processors, fb_ceil_div(quota, period));
    char* slash = strrchr(group, '/');
    if (!slash) return processors;
    *slash = 0;
  }
}

static bool lists_cpu(char* controllers) {
  for (const char* name; (name = strsep(&controllers, ","));)
    if (!strcmp(name, "cpu")) return true;
  return false;
}

static int64_t count_quota(void) {
  int64_t processors = INT_MAX;
  FILE* file = fopen(FB_CGROUP_LIST, "re");
  if (!file) return processors;
  for (char line[MAX_PATH]; fgets(line, sizeof line, file);) {
    char* group = line; /* each line is number:controllers:path */
    line[strcspn(line, "\n")] = 0;
    strsep(&group, ":");
    char* controllers = strsep(&group, ":");
    if (!group) continue;
    const bool unified = !*controllers;
    if (unified || lists_cpu(controllers))
      processors = fb_min(processors, tightest_quota(group, unified));
  }
  fclose(file);
  return processors;
}

int fb_count_processors(void) { return (int)fb_max(1, fb_min(count_allowed(), count_quota())); }

#else

void fb_widen_affinity(void) {}

#ifdef _WIN32
int fb_count_processors(void) { return pthread_num_processors_np(); }
#else
int fb_count_processors(void) { return (int)fb_max(1, sysconf(_SC_NPROCESSORS_ONLN)); }
#endif

#endif
