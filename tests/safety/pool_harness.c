// Several callers use the thread pool and the arena at once. Built with ThreadSanitizer.
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "arena.h"
#include "threads.h"

enum { CALLERS = 4, ROUNDS = 600, MOST_THREADS = 12, MOST_TASKS = 200, HELD = 8 };

// Nothing here is atomic: the pool alone must order the accesses.
typedef struct {
    int threads, nested;
    int64_t round, *visits;
    int64_t by_worker[MOST_THREADS];
} Job;

static void run_job(int threads, int64_t count, int64_t round, int nested);

static void visit(void *context, int64_t task, int worker) {
    Job *job = context;
    assert(worker >= 0 && worker < job->threads);
    job->visits[task] += job->round;
    job->by_worker[worker]++;
    if (job->nested && task == 0) run_job(2, 3, 1, 0);
#ifdef PLANT_A_RACE
    job->round += worker > 100;
    usleep(100);
#endif
}

static void run_job(int threads, int64_t count, int64_t round, int nested) {
    size_t bytes = count * sizeof(int64_t);
    Job job = {threads, nested, round, arena_take(ARENA_ACTIVATIONS, bytes), {0}};
    memset(job.visits, 0, bytes);
    threads_run(threads, count, visit, &job);
    int64_t total = 0;
    for (int worker = 0; worker < threads; worker++) total += job.by_worker[worker];
    assert(total == count);
    for (int64_t task = 0; task < count; task++) assert(job.visits[task] == round);
    arena_give(ARENA_ACTIVATIONS, job.visits, bytes);
}

typedef struct {
    char *data, mark;
    size_t bytes;
} Block;

static void exchange(Block *block, ArenaKind kind, size_t bytes, char mark) {
    if (block->data) {
        assert(block->data[0] == block->mark && block->data[block->bytes - 1] == block->mark);
        arena_give(kind, block->data, block->bytes);
    }
    *block = (Block){arena_take(kind, bytes), mark, bytes};
    assert(block->data && (size_t)block->data % 64 == 0);
    block->data[0] = block->data[bytes - 1] = mark;
}

static void *call(void *argument) {
    unsigned seed = (unsigned)(size_t)argument;
    Block held[HELD] = {0};
    for (int round = 1; round <= ROUNDS; round++) {
        int threads = 1 + rand_r(&seed) % MOST_THREADS;
        if (round % 50 == 0) threads_set_cores(1 + rand_r(&seed) % (CALLERS * MOST_THREADS));
        threads_begin_call(threads);
        for (int job = 0; job < 3; job++)
            run_job(threads, rand_r(&seed) % MOST_TASKS, round, round % 7 == 0);
        threads_end_call();
        int slot = rand_r(&seed) % HELD;
        size_t bytes = round % 300 == 0 ? 70 << 20 : 1 + rand_r(&seed) % 100000;
        exchange(&held[slot], slot % 2 ? ARENA_WEIGHTS : ARENA_ACTIVATIONS, bytes, (char)round);
        arena_settle();
        if (round % 100 == 0) usleep(3000);  // long enough for the workers to fall asleep
    }
    return NULL;
}

// Tasks that end only once `expected` of them are running at the same time.
typedef struct {
    atomic_int arrived;
    int expected;
} Meeting;

static void meet(void *context, int64_t task, int worker) {
    Meeting *meeting = context;
    (void)task, (void)worker, meeting->arrived++;
    while (meeting->arrived < meeting->expected) usleep(100);
}

static void *call_with_four_threads(void *meeting) {
    threads_run(4, 4, meet, meeting);
    return NULL;
}

static void note_worker(void *highest, int64_t task, int worker) {
    if ((void)task, worker > *(atomic_int *)highest) *(atomic_int *)highest = worker;
    usleep(200);
}

static void *call_beside_another(void *highest) {
    threads_run(8, 200, note_worker, highest);
    return NULL;
}

static void share_the_cores(void) {
    pthread_t other;
    threads_set_cores(8);
    Meeting of_two_calls = {0, 8}, of_one_call = {0, MOST_THREADS};
    pthread_create(&other, NULL, call_with_four_threads, &of_two_calls);
    call_with_four_threads(&of_two_calls);
    pthread_join(other, NULL);

    // Two calls that each ask for all eight cores get four.
    atomic_int highest = 0;
    threads_begin_call(8);
    pthread_create(&other, NULL, call_beside_another, &highest);
    pthread_join(other, NULL);
    threads_end_call();
    assert(highest > 0 && highest < 4);

    // Alone again, a call takes over the workers of idle teams, and wakes every one.
    usleep(20000);
    threads_run(MOST_THREADS, MOST_THREADS, meet, &of_one_call);
}

int main(void) {
    share_the_cores();
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)i);
    for (size_t i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    call((void *)CALLERS);
    run_job(3, 200000, 1, 0);  // more tasks than one batch holds
    puts("finished");
}
