// All that the kernels ask of the operating system, from system_posix.c or system_windows.c.
// ortpy/runtime/system.py is its counterpart in Python.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Threads

#if defined(_WIN32)
typedef struct {
    void *state;
} Lock, Condition;
#define LOCK_INITIALIZER {0}
#define CONDITION_INITIALIZER {0}
#else
#include <pthread.h>
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
#define LOCK_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER
#endif

void system_lock(Lock *lock);
void system_unlock(Lock *lock);
void system_wait(Condition *condition, Lock *lock);  // may return for no reason
void system_notify(Condition *condition);
void system_yield(void);

typedef struct {
    void (*main)(void *argument);
    void *argument;
    uintptr_t handle;
} Thread;

// The thread receives no signals, and is never joined. Returns 0 if the system refuses one more.
int system_start(Thread *thread);

typedef struct {
    uint64_t words[16];
} CpuSet;

// Where the main thread or the calling one may run. Returns 0 on a system whose new threads do not
// inherit their creator's confinement, and so need no help.
int system_allowed_cpus(CpuSet *cpus);
void system_confine(Thread *thread, const CpuSet *cpus);

// Processes

void system_at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));
int64_t system_process_id(void);
int64_t system_nanoseconds(void);  // on the clock of Python's `time.perf_counter`

// Pages

void *system_map(size_t bytes);  // NULL if the system has no more
void system_unmap(void *start, size_t bytes);
void system_prefer_huge_pages(void *start, size_t bytes);
void system_discard(void *start, size_t bytes);  // whole pages stay usable, but lose their contents

// The machine

enum { CACHE_LEVELS = 3 };
void system_cache_sizes(int64_t bytes[CACHE_LEVELS]);  // sets those that are known
// Physical cores, of which Apple's count only if they are performance cores. 0 on Linux, where
// system.py reads them together with the control groups.
int system_cores(void);
int64_t system_memory(void);
int64_t system_peak_memory(void);  // of this process

enum { ARM_NEON = 1, ARM_DOT = 2, ARM_I8MM = 4, ARM_BF16 = 8 };
int system_arm_features(void);
