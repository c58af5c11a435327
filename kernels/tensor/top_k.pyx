"""TopK. Values become integer keys that sort best first, and NaN counts as the largest."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    INT64, MAX_RANK, Call, Kernel, Tensor, checked_product, item_size, optional_output,
    parallel_ranges, read_integer, set_shape,
)
from ortpy._kernels.tensor.extremes cimport Search, locate_best, make_keys
from ortpy._kernels.tensor.lines cimport (
    KEYS_IN_A_MASK, TypedLineOps, expect_numbers, line_start, lines_along, typed_line_ops,
)
from ortpy._kernels.tensor.strided cimport copy_runs

from ortpy._kernels import errors


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t)


cdef enum:
    CHUNK = 512  # values keyed at a time
    SORTED_RUN = 8

cdef const TypedLineOps *ops = typed_line_ops()


cdef struct Entry:
    uint64_t key
    int64_t index


cdef struct Job:
    const Call *call
    Search search
    int64_t k
    int64_t capacity  # how many candidates may pile up before all but the best k are dropped


cdef class TopK(Kernel):
    cdef int64_t axis
    cdef bint largest

    def __init__(self, int64_t axis, bint largest):
        self.axis, self.largest = axis, largest

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        cdef int64_t shape[MAX_RANK]
        cdef int i, axis = lines_along(x, self.axis, &job.search.lines)
        expect_numbers(x)
        read_integer(call.inputs[1], &job.k, "K")
        if not 0 <= job.k <= job.search.lines.length:
            with gil:
                raise errors.InvalidArgument(
                    f"K is {job.k}, but axis {axis} has {job.search.lines.length} entries"
                )
        for i in range(x.rank):
            shape[i] = job.k if i == axis else x.shape[i]
        for i in range(min(call.output_count, 2)):
            set_shape(call.outputs[i], INT64 if i else x.dtype, x.rank, shape)
        job.call, job.search.x, job.search.last = call, x, False
        job.search.largest = job.search.nan_wins = self.largest
        job.capacity = min(2 * job.k, job.search.lines.length) + 1
        if job.k != 1:
            call.scratch_size = checked_product(
                job.capacity, 2 * sizeof(Entry) * min(call.threads, line_count(job))
            )
        elif optional_output(call, 1) == NULL:
            call.scratch_size = checked_product(line_count(job), sizeof(int64_t))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef Tensor *indices = optional_output(call, 1)
        if job.k == 1:
            job.search.positions = <int64_t *>(call.scratch if indices == NULL else indices.data)
            locate_best(call, &job.search)
            parallel_ranges(call, line_count(job), 1, fetch_best, job)
        else:
            parallel_ranges(call, line_count(job),
                            20 + 0.3 * job.search.lines.length + 50.0 * job.k, select_lines, job)
        return 0


cdef inline int64_t line_count(const Job *job) noexcept nogil:
    return job.search.lines.outer * job.search.lines.inner


cdef inline void copy_item(void *y, int64_t target, const void *x, int64_t source,
                           int item) noexcept nogil:
    if item == 4:
        memcpy(<char *>y + 4 * target, <const char *>x + 4 * source, 4)
    elif item == 8:
        memcpy(<char *>y + 8 * target, <const char *>x + 8 * source, 8)
    else:
        memcpy(<char *>y + item * target, <const char *>x + item * source, item)


cdef void fetch_best(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef Search search = job.search
    cdef int64_t inner = search.lines.inner, column = begin % inner, line
    cdef int64_t start = line_start(begin, search.lines.length, inner) - column
    cdef int item = item_size(search.x.dtype)
    for line in range(begin, end):
        copy_item(job.call.outputs[0].data, line, search.x.data,
                  start + column + search.positions[line] * inner, item)
        column += 1
        if column == inner:
            start, column = start + search.lines.length * inner, 0


cdef void select_lines(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Tensor *x = job.search.x
    cdef Tensor *indices = optional_output(job.call, 1)
    cdef Entry *best = <Entry *>job.call.scratch + 2 * job.capacity * worker
    cdef int64_t inner = job.search.lines.inner, line, source, target, i
    cdef int item = item_size(x.dtype)
    for line in range(begin, end):
        source = line_start(line, job.search.lines.length, inner)
        target = line_start(line, job.k, inner)
        select(job, <char *>x.data + source * item, best, best + job.capacity)
        for i in range(job.k):
            copy_item(job.call.outputs[0].data, target + i * inner, x.data,
                      source + best[i].index * inner, item)
            if indices != NULL:
                (<int64_t *>indices.data)[target + i * inner] = best[i].index


cdef void select(const Job *job, const char *line, Entry *best, Entry *spare) noexcept nogil:
    """Candidates are the first k values, and then those below the bar, the worst key so far kept.

    A few are kept in order. More pile up, until there are enough to be worth thinning out.
    """
    cdef int64_t length = job.search.lines.length, k = job.k, count = 0, done = 0, at, size, i
    cdef uint64_t keys[CHUNK]
    cdef uint64_t bar = ~(<uint64_t>0), mask
    while done < length:
        at, size = done % CHUNK, min(length - done, <int64_t>KEYS_IN_A_MASK)
        if at == 0:
            read_keys(&job.search, line, done, min(length - done, <int64_t>CHUNK), keys)
        mask = ops.below(keys + at, size, bar)
        if done < k:
            mask |= ~(<uint64_t>0) >> (64 - min(k - done, size))
        while mask:
            i = lowest_bit(mask)
            mask &= mask - 1
            if k > SORTED_RUN:
                best[count] = Entry(keys[at + i], done + i)
                count += 1
                if count == job.capacity:
                    bar, count = keep_best(best, count, k, spare).key, k
            elif count < k or keys[at + i] < bar:
                count = min(count + 1, k)
                insert(best, count - 1, Entry(keys[at + i], done + i))
                bar = best[k - 1].key if count == k else bar
        done += size
    if count > k:
        keep_best(best, count, k, spare)
    if k > SORTED_RUN:
        sort(best, k, spare)


cdef inline void read_keys(const Search *search, const char *line, int64_t first, int64_t count,
                           uint64_t *keys) noexcept nogil:
    cdef uint64_t values[CHUNK]
    cdef int64_t item = item_size(search.x.dtype), step = search.lines.inner * item
    if step == item:
        make_keys(search, line + first * step, count, keys)
    else:
        copy_runs(values, item, line + first * step, step, count, item)
        make_keys(search, values, count, keys)


cdef inline void insert(Entry *entries, int64_t count, Entry entry) noexcept nogil:
    """Among `count` entries that are in order, and after its equals."""
    while count and entry.key < entries[count - 1].key:
        entries[count] = entries[count - 1]
        count -= 1
    entries[count] = entry


cdef Entry keep_best(Entry *entries, int64_t count, int64_t k, Entry *spare) noexcept nogil:
    """Moves the best k to the front, with ties still in order, and returns the worst of them."""
    cdef int64_t kept = 0, i
    memcpy(spare, entries, count * sizeof(Entry))
    cdef Entry bar = nth_entry(spare, count, k - 1)
    for i in range(count):
        entries[kept] = entries[i]
        kept += not precedes(bar, entries[i])
    return bar


cdef inline bint precedes(Entry a, Entry b) noexcept nogil:
    return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index))


cdef Entry nth_entry(Entry *entries, int64_t count, int64_t n) noexcept nogil:
    """Quickselect, with scattered pivots and a partition that does not branch."""
    cdef uint64_t scatter = count
    cdef int64_t below, i
    cdef Entry pivot, entry
    while True:
        scatter = scatter * 6364136223846793005ULL + 1
        i = (scatter >> 24) % count
        pivot, below = entries[i], 0
        count -= 1
        entries[i] = entries[count]
        for i in range(count):
            entry = entries[i]
            entries[i] = entries[below]
            entries[below] = entry
            below += precedes(entry, pivot)
        if n == below:
            return pivot
        if n < below:
            count = below
        else:
            entries, count, n = entries + below, count - below, n - below - 1


cdef void sort(Entry *entries, int64_t count, Entry *spare) noexcept nogil:
    """A stable merge sort."""
    cdef int64_t left = 0, half = count // 2, right, i
    cdef bint from_right
    if count <= SORTED_RUN:
        for i in range(1, count):
            insert(entries, i, entries[i])
        return
    sort(entries, half, spare)
    sort(entries + half, count - half, spare)
    memcpy(spare, entries, half * sizeof(Entry))
    right = half
    while left < half and right < count:
        from_right = entries[right].key < spare[left].key
        entries[left + right - half] = (entries + right if from_right else spare + left)[0]
        left, right = left + 1 - from_right, right + from_right
    memcpy(entries + left + right - half, spare + left, (half - left) * sizeof(Entry))
