/* A host such as PyTorch keeps OpenMP threads spinning between its operations, so threads of our
 * own would fight them for the cores. If such a runtime is loaded, the pool borrows its team. */
#ifndef FEWBITS_CPU_OPENMP_H
#define FEWBITS_CPU_OPENMP_H

/* The size of the calling thread's team, or 0 if there is none that is safe to use or it would
 * crowd the process's `processors`. */
int fb_openmp_team(int processors);

/* Runs `function` on every member of that team, the caller included, and waits for them. */
void fb_openmp_run(void (*function)(void* argument), void* argument);

#endif
