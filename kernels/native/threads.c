// A call leads a team of leased workers, and hands it one job after another without taking a lock.
// The team keeps its workers when the call ends, for the next call, unless another team needs them.
//
// A job's tasks are dealt out as one contiguous lane per seat, so that a thread meets the same part
// of a tensor in consecutive layers and finds it in its own cache. A thread that has emptied its
// lane steals from the far end of a few others. Completion counts tasks, not workers: a worker that
// is asleep or descheduled delays nobody. Such a worker may look at a team long after it has left,
// so teams are never freed, and a lane names the job that it belongs to.
#include "threads.h"

#include <stdatomic.h>
#include <string.h>

#include "fpmode.h"
#include "system.h"

enum {
    SPIN_NANOSECONDS = 1000000,  // before an idle worker goes to sleep
    WAKES_EACH = 4,              // sleepers are woken along a tree with this many branches
    INDEX_BITS = 16,
    MAX_BATCH = (1 << INDEX_BITS) - 1,
};

#define APART _Alignas(128)  // on cache lines of its own

typedef struct Worker {
    APART _Atomic uintptr_t post;  // its team's address plus its seat, or 0
    atomic_int asleep;
    Lock lock;
    Condition wake;
    Thread thread;
    struct Worker *next_free;
} Worker;

typedef struct Team {
    struct {
        APART _Atomic uint64_t tasks;  // job << 32 | end << INDEX_BITS | next
    } lanes[MAX_THREADS];
    APART _Atomic uint64_t signal;  // job << 32 | the seats that take part
    APART Task task;
    void *context;
    int64_t first;
    uint64_t fp_mode;
    APART _Atomic int64_t unfinished;
    // These change only between jobs, and under the pool's lock. Seat 0 is the caller's.
    APART Worker *_Atomic members[MAX_THREADS];
    int size;
    struct Team *next_idle;
} Team;

static struct {
    Lock lock;
    Team *idle_teams;  // the last to have worked comes first
    Worker *free_workers;
    int worker_count;
    CpuSet cpus;
    APART atomic_int claimed;  // threads, by all calls together
    atomic_int cores;
    Worker workers[MAX_THREADS];
} pool = {.lock = LOCK_INITIALIZER};

static _Thread_local struct Caller {
    int depth;  // of calls: a custom operator may run another session
    int claim;
    int is_in_task;
    JobRunner runner;
    Team *team;  // from the call's first job on
} this_thread;

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Doing a job

static void wake(Worker *worker) {
    if (!worker || !atomic_load(&worker->asleep)) return;
    system_lock(&worker->lock);
    system_notify(&worker->wake);
    system_unlock(&worker->lock);
}

static int64_t take_task(Team *team, uint64_t job, int lane, int is_own) {
    _Atomic uint64_t *word = &team->lanes[lane].tasks;
    for (uint64_t state = atomic_load(word);;) {
        const int64_t next = state & MAX_BATCH, end = state >> INDEX_BITS & MAX_BATCH;
        if (next >= end || state >> 32 != job) return -1;
        const uint64_t rest = is_own ? state + 1 : state - (1 << INDEX_BITS);
        if (atomic_compare_exchange_weak(word, &state, rest)) return is_own ? next : end - 1;
    }
}

// A worker visits the lanes 0, 1, 2, 3, 4, 8, 16... after its own. The caller visits all, so that
// every task is done even if no worker turns up.
static void work(Team *team, uint64_t signal, int seat) {
    const int seats = (int)(uint32_t)signal;
    for (int child = seat * WAKES_EACH + 1; child <= (seat + 1) * WAKES_EACH && child < seats;
         child++)
        wake(atomic_load(&team->members[child]));
    int64_t finished = 0;
    for (int turn = 0; turn < seats; turn += seat && turn >= 4 ? turn : 1) {
        const int lane = (seat + turn) % seats;
        for (int64_t task; (task = take_task(team, signal >> 32, lane, turn == 0)) >= 0;) {
            if (seat && !finished) set_fp_mode(team->fp_mode);
            team->task(team->context, team->first + task, seat);
            finished++;
        }
    }
    if (finished) atomic_fetch_sub(&team->unfinished, finished);
}

static void run_batch(Team *team, int seats, int64_t count) {
    const uint64_t job = ((atomic_load(&team->signal) >> 32) + 1) << 32;
    atomic_store_explicit(&team->unfinished, count, memory_order_relaxed);
    for (int lane = 0; lane < seats; lane++) {
        const uint64_t begin = count * lane / seats, end = count * (lane + 1) / seats;
        atomic_store_explicit(&team->lanes[lane].tasks, job | end << INDEX_BITS | begin,
                              memory_order_release);
    }
    atomic_store(&team->signal, job | seats);
    work(team, job | seats, 0);
    for (unsigned spin = 1; atomic_load(&team->unfinished); spin++) {
        relax();
        if (spin % 1024 == 0) system_yield();
    }
}

// A worker's life

// Teams start on a page, which leaves a post's low bits for the seat.
static Team *team_of(uintptr_t post) { return (Team *)(post - post % MAX_THREADS); }

// Returns the signal of a job other than `done` that has a place for this post, or 0.
static uint64_t job_for(uintptr_t post, uint64_t done) {
    const uint64_t signal = post ? atomic_load(&team_of(post)->signal) : 0;
    return signal != done && post % MAX_THREADS < (uint32_t)signal ? signal : 0;
}

static int has_news(Worker *worker, uintptr_t post, uint64_t done) {
    return job_for(post, done) || atomic_load(&worker->post) != post;
}

static void await_news(Worker *worker, uintptr_t post, uint64_t done) {
    const int64_t deadline = system_nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < 256; spin++, relax())
            if (has_news(worker, post, done)) return;
        system_yield();  // the core may be shared with the thread that we are waiting for
    } while (system_nanoseconds() < deadline);

    system_lock(&worker->lock);
    atomic_store(&worker->asleep, 1);
    while (!has_news(worker, post, done)) system_wait(&worker->wake, &worker->lock);
    atomic_store(&worker->asleep, 0);
    system_unlock(&worker->lock);
}

static void serve(void *argument) {
    Worker *worker = argument;
    this_thread.is_in_task = 1;
    for (;;) {
        const uintptr_t post = atomic_load(&worker->post);
        for (uint64_t done = 0;; await_news(worker, post, done)) {
            // In this order: a seat that is ours after the job began stays ours until it ends.
            const uint64_t signal = job_for(post, done);
            if (atomic_load(&worker->post) != post) break;
            if (signal) work(team_of(post), done = signal, post % MAX_THREADS);
        }
    }
}

// Leasing, under the pool's lock

static void dismiss_last(Team *team) {
    Worker *worker = atomic_exchange(&team->members[--team->size], NULL);
    atomic_store(&worker->post, 0);
    worker->next_free = pool.free_workers, pool.free_workers = worker;
}

static Worker *start_worker(void) {
    Worker *worker = &pool.workers[pool.worker_count];
    *worker = (Worker){
        .lock = LOCK_INITIALIZER, .wake = CONDITION_INITIALIZER, .thread = {serve, worker, 0}};
    if (!system_start(&worker->thread)) return NULL;
    if (memcmp(&pool.cpus, &(CpuSet){{0}}, sizeof pool.cpus))
        system_confine(&worker->thread, &pool.cpus);
    pool.worker_count++;
    return worker;
}

static Worker *lease(int most_workers) {
    for (Team *idle = pool.idle_teams; idle && !pool.free_workers; idle = idle->next_idle)
        if (idle->size > 1) dismiss_last(idle);
    Worker *worker = pool.free_workers;
    if (!worker) return pool.worker_count < most_workers ? start_worker() : NULL;
    pool.free_workers = worker->next_free;
    return worker;
}

// The team stays smaller while other calls have yet to give workers up, or the system has no more.
static void resize(Team *team, int size, int most_workers) {
    system_lock(&pool.lock);
    while (team->size > size) dismiss_last(team);
    for (Worker *worker; team->size < size && (worker = lease(most_workers)); team->size++) {
        atomic_store(&team->members[team->size], worker);
        atomic_store(&worker->post, (uintptr_t)team + team->size);
    }
    system_unlock(&pool.lock);
}

// A thread inherits its creator's CPUs, and the first caller may well be pinned to one. So each
// call lets the workers run wherever it or the main thread may.
static Team *take_team(void) {
    CpuSet cpus;
    const int knows_cpus = system_allowed_cpus(&cpus);
    system_lock(&pool.lock);
    if (knows_cpus && memcmp(&cpus, &pool.cpus, sizeof cpus)) {
        pool.cpus = cpus;
        for (int i = 0; i < pool.worker_count; i++) system_confine(&pool.workers[i].thread, &cpus);
    }
    Team *team = pool.idle_teams;
    if (team) pool.idle_teams = team->next_idle;
    system_unlock(&pool.lock);
    if (!team && (team = system_map(sizeof *team))) team->size = 1;
    return team;
}

// Returns how many threads a job can have, of the `wanted`.
static int gather_team(struct Caller *caller, int wanted) {
    const int claimed = atomic_load(&pool.claimed);
    int cores = atomic_load(&pool.cores), share = caller->claim;
    if (cores < share) cores = share;
    if (claimed > cores) share = (share * cores + claimed / 2) / claimed;
    if (share < 1) share = 1;
    if (wanted > share) wanted = share;
    if (!caller->team && (wanted == 1 || !(caller->team = take_team()))) return 1;
    Team *team = caller->team;
    if (team->size > share) resize(team, share, 0);
    else if (team->size < wanted) resize(team, wanted, cores - 1);
    return wanted < team->size ? wanted : team->size;
}

// Calls

static int within_limit(int threads) { return threads < MAX_THREADS ? threads : MAX_THREADS; }

void threads_set_cores(int cores) { atomic_store(&pool.cores, within_limit(cores)); }

void threads_divert(JobRunner runner) { this_thread.runner = runner; }

void threads_begin_call(int threads) {
    struct Caller *caller = &this_thread;
    if (caller->depth++ == 0) caller->claim = 0;
    if (within_limit(threads) <= caller->claim) return;
    atomic_fetch_add(&pool.claimed, within_limit(threads) - caller->claim);
    caller->claim = within_limit(threads);
}

void threads_end_call(void) {
    struct Caller *caller = &this_thread;
    if (--caller->depth) return;
    if (caller->team) {
        system_lock(&pool.lock);
        caller->team->next_idle = pool.idle_teams, pool.idle_teams = caller->team;
        system_unlock(&pool.lock);
        caller->team = NULL;
    }
    atomic_fetch_sub(&pool.claimed, caller->claim);
}

static void run_alone(int64_t count, Task task, void *context) {
    for (int64_t index = 0; index < count; index++) task(context, index, 0);
}

void threads_run(int threads, int64_t count, Task task, void *context) {
    if (threads <= 1 || count <= 1 || this_thread.is_in_task)
        return run_alone(count, task, context);
    struct Caller *caller = &this_thread;
    if (caller->runner) {
        caller->is_in_task = 1, caller->runner(count, task, context), caller->is_in_task = 0;
        return;
    }
    threads_begin_call(threads);  // for a job outside any call
    const int seats = gather_team(caller, threads < count ? threads : (int)count);
    caller->is_in_task = 1;
    if (seats == 1) run_alone(count, task, context);
    for (int64_t first = 0; seats > 1 && first < count; first += MAX_BATCH) {
        Team *team = caller->team;
        team->task = task, team->context = context, team->first = first, team->fp_mode = fp_mode();
        run_batch(team, seats, count - first < MAX_BATCH ? count - first : MAX_BATCH);
    }
    caller->is_in_task = 0;
    threads_end_call();
}

// The child of a fork has only the thread that forked, which may be in the midst of a call.
static void forget_workers(void) {
    pool.lock = (Lock)LOCK_INITIALIZER;
    pool.idle_teams = this_thread.team = NULL;
    pool.free_workers = NULL, pool.worker_count = 0;
    atomic_store(&pool.claimed, this_thread.depth ? this_thread.claim : 0);
}

__attribute__((constructor)) static void survive_fork(void) {
    system_at_fork(NULL, NULL, forget_workers);
}
