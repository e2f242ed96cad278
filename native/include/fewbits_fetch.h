/* The part of the ABI that brings experts from pinned host memory to a GPU. The rules of fewbits.h
 * hold. The CPU and SYCL libraries answer FB_UNSUPPORTED. */
#ifndef FEWBITS_FETCH_H
#define FEWBITS_FETCH_H

#include "fewbits.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

#define FB_MOST_FETCHED 1024
#define FB_LOAN_TAGS 64

/* One of a weight's parts. Each array is (16), and is a run of experts of `bytes` each. */
typedef struct fb_fetched_part {
  uintptr_t stack; /* every expert */
  uintptr_t cache; /* `slots` of them */
  uintptr_t out;   /* room for `room` */
  int64_t bytes;
} fb_fetched_part;

/* An expert is active if it has rows. The active ones are copied to `out`, in order, from the cache
 * where it has them. The rest of `out` stays as it was.
 *
 * `state` is an int32 that is 0 between calls, then an int32 for each expert, which is its slot or
 * -1, and then its float32 score. Every slot holds an expert. A call multiplies each score by 63/64
 * and adds the expert's rows, scaled down to at most `experts` in all. Then the active experts with
 * no slot, the best first, are paired with the idle ones that have a slot, the worst first. Each
 * takes its partner's slot if its score is higher. Ties go by index.
 *
 * `loan` is a uint64 that is 0, or else the address of a copy of the whole stack plus a tag below
 * FB_LOAN_TAGS. The copy's parts follow one another, each aligned to FB_LOAN_TAGS bytes. A call
 * with `offsets` reads it in place of the stack. Its owner may take it back on any stream, without
 * waiting for such calls: it clears the word before it overwrites the copy, and gives the next
 * another tag.
 *
 * Calls may overlap, on any streams. One that finds the cache in use leaves it alone. */
typedef struct fb_fetching {
  int32_t experts; /* 1 to FB_MOST_FETCHED */
  int32_t slots;
  int32_t room; /* at least as many as are active, or the last ones are left out */
  int32_t part_count;
  fb_fetched_part parts[FB_PARTS];
  /* As fb_multiply's. If null, every expert is copied, in the background: that takes few SMs or
   * none, and changes no score or slot. */
  uintptr_t offsets;
  uintptr_t out_offsets; /* with `offsets`: room + 1 int32, for a product with `out` */
  uintptr_t state;       /* may be null without slots */
  uintptr_t loan;        /* may be null */
  uintptr_t workspace;   /* 6 + 3 * room int32, (8) */
} fb_fetching;

fb_status fb_fetch(const fb_fetching* fetching, int32_t target, uintptr_t stream);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif

#endif
