// system.h for Linux and macOS.
#if !defined(_WIN32)
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "system.h"

void system_lock(Lock *lock) { pthread_mutex_lock(lock); }
void system_unlock(Lock *lock) { pthread_mutex_unlock(lock); }
void system_wait(Condition *condition, Lock *lock) { pthread_cond_wait(condition, lock); }
void system_notify(Condition *condition) { pthread_cond_signal(condition); }
void system_yield(void) { sched_yield(); }

static void *run_thread(void *argument) {
    Thread *thread = argument;
    thread->main(thread->argument);
    return NULL;
}

int system_start(Thread *thread) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 4 << 20);
    pthread_t handle;
    const int started = pthread_create(&handle, &attributes, run_thread, thread) == 0;
    if (started) thread->handle = (uintptr_t)handle;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}

void system_at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    pthread_atfork(before, in_parent, in_child);
}

int64_t system_process_id(void) { return getpid(); }

void *system_map(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void system_unmap(void *start, size_t bytes) { munmap(start, bytes); }
int64_t system_memory(void) { return (int64_t)sysconf(_SC_PAGE_SIZE) * sysconf(_SC_PHYS_PAGES); }

#if defined(__APPLE__)
#include <sys/sysctl.h>

#define CLOCK CLOCK_UPTIME_RAW
enum { RESIDENT_UNIT = 1 };

static int64_t setting(const char *name) {
    int64_t value = 0;  // some have only four bytes, which are the low ones
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

int system_allowed_cpus(CpuSet *cpus) { return (void)cpus, 0; }
void system_confine(Thread *thread, const CpuSet *cpus) { (void)thread, (void)cpus; }
void system_prefer_huge_pages(void *start, size_t bytes) { (void)start, (void)bytes; }
void system_discard(void *start, size_t bytes) { madvise(start, bytes, MADV_FREE); }

// Level 0 is the fastest kind of core. Several of those share one L2 cache.
void system_cache_sizes(int64_t bytes[CACHE_LEVELS]) {
    const int64_t sharers = setting("hw.perflevel0.cpusperl2");
    const int64_t sizes[] = {
        setting(sharers ? "hw.perflevel0.l1dcachesize" : "hw.l1dcachesize"),
        sharers ? setting("hw.perflevel0.l2cachesize") / sharers : setting("hw.l2cachesize"),
        setting("hw.l3cachesize"),
    };
    for (int level = 0; level < CACHE_LEVELS; level++)
        if (sizes[level] > 0) bytes[level] = sizes[level];
}

int system_cores(void) {
    const int64_t fastest = setting("hw.perflevel0.physicalcpu");
    return (int)(fastest ? fastest : setting("hw.physicalcpu"));
}

#else
#define CLOCK CLOCK_MONOTONIC
enum { RESIDENT_UNIT = 1024 };

int system_allowed_cpus(CpuSet *cpus) {
    CpuSet own;
    if (sched_getaffinity(getpid(), sizeof *cpus, (cpu_set_t *)cpus)) return 0;
    if (sched_getaffinity(0, sizeof own, (cpu_set_t *)&own)) return 0;
    for (size_t i = 0; i < sizeof own / sizeof *own.words; i++) cpus->words[i] |= own.words[i];
    return 1;
}

void system_confine(Thread *thread, const CpuSet *cpus) {
    pthread_setaffinity_np((pthread_t)thread->handle, sizeof *cpus, (const cpu_set_t *)cpus);
}

void system_prefer_huge_pages(void *start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }
void system_discard(void *start, size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

static int read_cache_fact(int index, const char *name, const char *format, void *value) {
    char path[80];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    const int count = fscanf(file, format, value);
    fclose(file);
    return count == 1;
}

// The first CPU speaks for all, so that every process of a machine with mixed cores plans alike.
void system_cache_sizes(int64_t bytes[CACHE_LEVELS]) {
    char type;
    int index = 0;
    for (int level, kilobytes; read_cache_fact(index, "type", "%c", &type); index++)
        if (type != 'I' && read_cache_fact(index, "level", "%d", &level) && level >= 1 &&
            level <= CACHE_LEVELS && read_cache_fact(index, "size", "%dK", &kilobytes) &&
            kilobytes > 0)
            bytes[level - 1] = (int64_t)kilobytes << 10;
#if defined(_SC_LEVEL2_CACHE_SIZE)  // a sandbox may hide those files
    const int names[] = {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE, _SC_LEVEL3_CACHE_SIZE};
    for (int level = 0; index == 0 && level < CACHE_LEVELS; level++)
        if (sysconf(names[level]) > 0) bytes[level] = sysconf(names[level]);
#endif
}

int system_cores(void) { return 0; }
#endif

int64_t system_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t system_peak_memory(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) ? 0 : (int64_t)usage.ru_maxrss * RESIDENT_UNIT;
}

#if !defined(__aarch64__)
int system_arm_features(void) { return 0; }
#elif defined(__APPLE__)
int system_arm_features(void) {
    return ARM_NEON | ARM_DOT | (setting("hw.optional.arm.FEAT_I8MM") ? ARM_I8MM : 0) |
           (setting("hw.optional.arm.FEAT_BF16") ? ARM_BF16 : 0);
}
#else
#include <sys/auxv.h>

int system_arm_features(void) {
    enum { ASIMDDP = 1 << 20, I8MM = 1 << 13, BF16 = 1 << 14 };  // old headers lack their names
    const uint64_t first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
    return ARM_NEON | (first & ASIMDDP ? ARM_DOT : 0) | (second & I8MM ? ARM_I8MM : 0) |
           (second & BF16 ? ARM_BF16 : 0);
}
#endif
#endif
