// The process's worker threads, which concurrent calls share.
#pragma once
#include <stdint.h>

enum { MAX_THREADS = 256 };

// `worker` is below the job's thread count, and no two running tasks of a job share one.
typedef void (*Task)(void *context, int64_t task, int worker);

// Between these two, the calling thread has a claim on `threads` threads, its own among them. When
// the claims add up to more than there are cores, all shrink in proportion.
void threads_begin_call(int threads);
void threads_end_call(void);
void threads_set_cores(int cores);

// Runs tasks 0 to count - 1 on up to `threads` threads, the caller's among them. They may also run
// one after another, so none may wait for a later one.
void threads_run(int threads, int64_t count, Task task, void *context);

// Hands the calling thread's jobs to `runner` in place of the workers, or to them again if NULL.
typedef void (*JobRunner)(int64_t count, Task task, void *context);
void threads_divert(JobRunner runner);
