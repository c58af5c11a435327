// First fit with coalescing, over large mappings. Taking the lowest free address keeps a network's
// working set compact and warm whatever its shapes, and lets small tensors share huge pages.
//
// Every call takes the one lock, so it is never held while pages are mapped or given back.
#include "arena.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

enum {
    ALIGNMENT = 64,
    PAGE = 64 << 10,  // a multiple of every system's page size
    HUGE_PAGE = 2 << 20,
    CHUNK_BYTES = 64 << 20,
    MAX_IDLE_CALLS = 32,
};

typedef struct {
    size_t begin, end;
} Gap;

typedef struct Chunk {
    struct Chunk *next;
    char *mapping, *base;
    size_t size;
    Gap *gaps;  // in order of address
    size_t gap_count, gap_capacity, blocks;
    uint64_t last_call;
} Chunk;

static Lock mutex = LOCK_INITIALIZER;
static Chunk *arenas[2];
static uint64_t calls;
static atomic_int activation_chunks;

static void lock(void) { system_lock(&mutex); }
static void unlock(void) { system_unlock(&mutex); }

__attribute__((constructor)) static void survive_fork(void) {
    system_at_fork(lock, unlock, unlock);
}

static size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }
static size_t footprint(size_t bytes) { return round_up(bytes + REDZONE + !bytes, ALIGNMENT); }

static Chunk *map_chunk(size_t bytes) {
    size_t size = bytes < CHUNK_BYTES ? CHUNK_BYTES : round_up(bytes, HUGE_PAGE);
    Chunk *chunk = calloc(1, sizeof *chunk);
    Gap *gaps = malloc(2 * sizeof *gaps);
    char *mapping = system_map(size + HUGE_PAGE);
    if (!chunk || !gaps || !mapping) {
        if (mapping) system_unmap(mapping, size + HUGE_PAGE);
        free(chunk), free(gaps);
        return NULL;
    }
    char *base = (char *)round_up((size_t)mapping, HUGE_PAGE);
    system_prefer_huge_pages(base, size);
    forbid_access(base, size);
    gaps[0] = (Gap){0, size};
    *chunk = (Chunk){.mapping = mapping,
                     .base = base,
                     .size = size,
                     .gaps = gaps,
                     .gap_count = 1,
                     .gap_capacity = 2};
    return chunk;
}

static void unmap_chunk(Chunk *chunk) {
    allow_access(chunk->base, chunk->size);
    system_unmap(chunk->mapping, chunk->size + HUGE_PAGE);
    free(chunk->gaps), free(chunk);
}

static int weight_of(const Chunk *chunk) { return chunk->size > CHUNK_BYTES ? 2 : 1; }

static void remove_gap(Chunk *chunk, size_t at) {
    memmove(chunk->gaps + at, chunk->gaps + at + 1, (--chunk->gap_count - at) * sizeof(Gap));
}

static void insert_gap(Chunk *chunk, size_t at, Gap gap) {
    memmove(chunk->gaps + at + 1, chunk->gaps + at, (chunk->gap_count++ - at) * sizeof(Gap));
    chunk->gaps[at] = gap;
}

// Makes a block of `range`, which lies in gap `at`. Returns 0 if memory has run out.
static int occupy(Chunk *chunk, size_t at, Gap range) {
    // Room for the most gaps that the blocks can leave, so that giving back never fails.
    if (chunk->gap_capacity < chunk->blocks + 2) {
        Gap *gaps = realloc(chunk->gaps, 2 * chunk->gap_capacity * sizeof(Gap));
        if (!gaps) return 0;
        chunk->gaps = gaps, chunk->gap_capacity *= 2;
    }
    const Gap before = {chunk->gaps[at].begin, range.begin};
    if ((chunk->gaps[at].begin = range.end) == chunk->gaps[at].end) remove_gap(chunk, at);
    if (before.begin < before.end) insert_gap(chunk, at, before);
    chunk->blocks++;
    return 1;
}

static void *carve(Chunk *chunk, size_t bytes) {
    for (size_t at = 0; at < chunk->gap_count; at++) {
        const size_t begin = chunk->gaps[at].begin;
        if (chunk->gaps[at].end - begin < bytes) continue;
        if (!occupy(chunk, at, (Gap){begin, begin + bytes})) return NULL;
        chunk->last_call = calls;
        return chunk->base + begin;
    }
    return NULL;
}

static void merge(Chunk *chunk, Gap freed) {
    size_t at = 0;
    while (at < chunk->gap_count && chunk->gaps[at].end < freed.begin) at++;
    while (at < chunk->gap_count && chunk->gaps[at].begin <= freed.end) {
        if (chunk->gaps[at].begin < freed.begin) freed.begin = chunk->gaps[at].begin;
        if (chunk->gaps[at].end > freed.end) freed.end = chunk->gaps[at].end;
        remove_gap(chunk, at);
    }
    insert_gap(chunk, at, freed);
    chunk->blocks--;
}

// Gives back the whole free pages within `range`. It lets go of the lock meanwhile, and holds them
// as a block, so that nobody takes them or unmaps the chunk.
static void discard_pages(Chunk *chunk, Gap range, size_t page) {
    for (size_t at = 0; at < chunk->gap_count; at++) {
        const Gap gap = chunk->gaps[at];
        const Gap pages = {round_up(gap.begin > range.begin ? gap.begin : range.begin, page),
                           (gap.end < range.end ? gap.end : range.end) / page * page};
        if (pages.begin >= pages.end || !occupy(chunk, at, pages)) continue;
        unlock();
        system_discard(chunk->base + pages.begin, pages.end - pages.begin);
        lock();
        merge(chunk, pages);
        range.begin = pages.end, at = SIZE_MAX;  // start again: the gaps may have changed
    }
}

static Chunk **link_to(ArenaKind kind, const Chunk *chunk) {
    Chunk **link = &arenas[kind];
    while (*link != chunk) link = &(*link)->next;
    return link;
}

void *arena_take(ArenaKind kind, size_t bytes) {
    if (bytes > SIZE_MAX / 4) return NULL;
    void *block = NULL;
    Chunk *spare = NULL;
    for (;;) {
        lock();
        for (Chunk *chunk = arenas[kind]; chunk && !block; chunk = chunk->next)
            block = carve(chunk, footprint(bytes));
        if (!block && spare) {
            block = carve(*link_to(kind, NULL) = spare, footprint(bytes));
            if (kind == ARENA_ACTIVATIONS) activation_chunks += weight_of(spare);
            spare = NULL;
        }
        unlock();
        if (block) break;
        if (!(spare = map_chunk(footprint(bytes)))) return NULL;
    }
    if (spare) unmap_chunk(spare);  // another thread made room meanwhile
    allow_access(block, bytes);
    return block;
}

void arena_give(ArenaKind kind, void *block, size_t bytes) {
    forbid_access(block, footprint(bytes));
    lock();
    Chunk *chunk = arenas[kind];
    while ((uintptr_t)block - (uintptr_t)chunk->base >= chunk->size) chunk = chunk->next;
    const size_t begin = (char *)block - chunk->base, end = begin + footprint(bytes);
    merge(chunk, (Gap){begin, end});
    if (kind == ARENA_WEIGHTS && chunk->blocks)
        discard_pages(chunk, (Gap){begin - begin % HUGE_PAGE, round_up(end, HUGE_PAGE)}, HUGE_PAGE);
    const int is_unwanted = kind == ARENA_WEIGHTS && !chunk->blocks;
    if (is_unwanted) *link_to(kind, chunk) = chunk->next;
    unlock();
    if (is_unwanted) unmap_chunk(chunk);
}

void arena_settle(void) {
    if (activation_chunks <= 1) return;  // one ordinary chunk is always worth keeping
    size_t idle = 0;
    Chunk *unwanted = NULL;
    lock();
    calls++;
    for (Chunk *chunk = arenas[ARENA_ACTIVATIONS], *next; chunk; chunk = next) {
        const uint64_t age = calls - chunk->last_call;
        // A result that the user keeps pins its chunk, but not the pages around it.
        if (chunk->blocks && (age == MAX_IDLE_CALLS || (age == 1 && chunk->size > MAX_IDLE_BYTES)))
            discard_pages(chunk, (Gap){0, chunk->size}, PAGE);
        next = chunk->next;
        if (chunk->blocks) continue;
        if (age <= MAX_IDLE_CALLS && idle + chunk->size <= MAX_IDLE_BYTES) {
            idle += chunk->size;
            continue;
        }
        activation_chunks -= weight_of(chunk);
        *link_to(ARENA_ACTIVATIONS, chunk) = next;
        chunk->next = unwanted, unwanted = chunk;
    }
    unlock();
    for (Chunk *next; unwanted; unwanted = next) next = unwanted->next, unmap_chunk(unwanted);
}
