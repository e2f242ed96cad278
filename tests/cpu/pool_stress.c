/* Drives the pool from several threads, for ThreadSanitizer, and reads quotas from a mock cgroup
 * tree. .ci/sanitize builds it and runs it in an empty folder. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu/pool.h"
#include "cpu/system.h"

enum { CALLERS = 3, ROUNDS = 2000, MOST_ITEMS = 300, LONGER_THAN_A_SPIN = 500 /* microseconds */ };

typedef struct tally {
  size_t scratch_bytes;
  int visits[MOST_ITEMS];
} tally;

static void visit(void* argument, int64_t begin, int64_t end, void* scratch) {
  tally* counts = argument;
  memset(scratch, 1, counts->scratch_bytes);
  for (int64_t i = begin; i < end; i++) counts->visits[i]++;
  if (begin % 16 == 0) usleep(1); /* lets the workers in, even on one core */
}

static void* call(void* unused) {
  for (int round = 0; round < ROUNDS; round++) {
    tally counts = {.scratch_bytes = 1 + (size_t)round};
    const int items = round * 7 % MOST_ITEMS;
    assert(fb_parallel(items, 1000, counts.scratch_bytes, visit, &counts) == FB_OK);
    for (int i = 0; i < MOST_ITEMS; i++) assert(counts.visits[i] == (i < items));
    if (round % 50 == 0) assert(fb_set_num_threads(round / 50 % 7) == FB_OK);
    if (round % 70 == 0) usleep(LONGER_THAN_A_SPIN);
  }
  return unused;
}

static void write_file(const char* path, const char* text) {
  FILE* file = fopen(path, "w");
  assert(file && fputs(text, file) >= 0 && !fclose(file));
}

static void check_quotas(void) {
  const int unlimited = fb_count_processors();
  assert(!mkdir("a", 0700) && !mkdir("a/b", 0700) && !mkdir("cpu", 0700));
  write_file(FB_CGROUP_LIST, "0::/a/b\n");
  write_file("a/b/cpu.max", "max 100000\n");
  assert(fb_count_processors() == unlimited);
  write_file("a/cpu.max", "150000 100000\n");
  assert(fb_count_processors() == fb_min(2, unlimited));
  write_file("a/cpu.max", "50000 100000\n");
  assert(fb_count_processors() == 1);

  /* Version 1, in a container that sees its own group as the root. */
  write_file(FB_CGROUP_LIST, "3:cpuset:/a\n2:cpu,cpuacct:/hidden/group\n");
  write_file("cpu/cpu.cfs_period_us", "100000\n");
  write_file("cpu/cpu.cfs_quota_us", "-1\n");
  assert(fb_count_processors() == unlimited);
  write_file("cpu/cpu.cfs_quota_us", "100000\n");
  assert(fb_count_processors() == 1);
  assert(!unlink(FB_CGROUP_LIST));
}

int main(void) {
  check_quotas();
  assert(fb_parallel(1, 1, SIZE_MAX / 2, visit, NULL) == FB_OUT_OF_MEMORY);
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) assert(!pthread_create(&callers[i], NULL, call, NULL));
  for (int i = 0; i < CALLERS; i++) assert(!pthread_join(callers[i], NULL));
  puts("pool_stress: passed");
}
