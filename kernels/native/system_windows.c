// system.h for Windows 10 and later.
#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>
// It needs the one above.
#include <psapi.h>

#include "system.h"

void system_lock(Lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void system_unlock(Lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }
void system_notify(Condition *condition) { WakeConditionVariable((CONDITION_VARIABLE *)condition); }
void system_yield(void) { SwitchToThread(); }

void system_wait(Condition *condition, Lock *lock) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)lock, INFINITE, 0);
}

static DWORD WINAPI run_thread(void *argument) {
    Thread *thread = argument;
    thread->main(thread->argument);
    return 0;
}

int system_start(Thread *thread) {
    HANDLE handle =
        CreateThread(NULL, 4 << 20, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    thread->handle = (uintptr_t)handle;
    return handle != NULL;
}

int system_allowed_cpus(CpuSet *cpus) { return (void)cpus, 0; }
void system_confine(Thread *thread, const CpuSet *cpus) { (void)thread, (void)cpus; }

void system_at_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    (void)before, (void)in_parent, (void)in_child;
}

int64_t system_process_id(void) { return GetCurrentProcessId(); }

int64_t system_nanoseconds(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count), QueryPerformanceFrequency(&frequency);
    const int64_t ticks = count.QuadPart, rate = frequency.QuadPart;
    return ticks / rate * 1000000000 + ticks % rate * 1000000000 / rate;
}

void *system_map(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void system_unmap(void *start, size_t bytes) { (void)bytes, VirtualFree(start, 0, MEM_RELEASE); }
void system_prefer_huge_pages(void *start, size_t bytes) { (void)start, (void)bytes; }

void system_discard(void *start, size_t bytes) {
    VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(start, bytes);  // on pages that are not locked, this trims the working set
}

typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX Part;

static void visit_parts(LOGICAL_PROCESSOR_RELATIONSHIP kind, void (*visit)(const Part *, void *),
                        void *context) {
    DWORD size = 0;
    GetLogicalProcessorInformationEx(kind, NULL, &size);
    char *parts = malloc(size);
    if (parts && GetLogicalProcessorInformationEx(kind, (Part *)parts, &size))
        for (char *at = parts; at < parts + size; at += ((Part *)at)->Size)
            visit((Part *)at, context);
    free(parts);
}

// The first CPU speaks for all, so that every process of a machine with mixed cores plans alike.
static void note_cache(const Part *part, void *bytes) {
    const CACHE_RELATIONSHIP *cache = &part->Cache;
    if (cache->Type != CacheInstruction && cache->Level >= 1 && cache->Level <= CACHE_LEVELS &&
        cache->CacheSize && cache->GroupMask.Group == 0 && (cache->GroupMask.Mask & 1))
        ((int64_t *)bytes)[cache->Level - 1] = cache->CacheSize;
}

void system_cache_sizes(int64_t bytes[CACHE_LEVELS]) {
    visit_parts(RelationCache, note_cache, bytes);
}

static void count_core(const Part *part, void *count) {
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    *(int *)count += allowed == all || (allowed & part->Processor.GroupMask[0].Mask);
}

int system_cores(void) {
    int count = 0;
    visit_parts(RelationProcessorCore, count_core, &count);
    return count;
}

int64_t system_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullTotalPhys : INT64_MAX;
}

int64_t system_peak_memory(void) {
    PROCESS_MEMORY_COUNTERS counters = {0};
    K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
    return (int64_t)counters.PeakWorkingSetSize;
}

int system_arm_features(void) { return 0; }
#endif
