"""TopK. Values become integer keys that sort best first, and NaN counts as the largest."""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT64, MAX_RANK, Call, Kernel, Tensor, checked_product,
    optional_output, parallel_ranges, read_integer, set_shape,
)
from ortpy._kernels.tensor.lines cimport (
    Lines, expect_numbers, line_start, lines_along, narrow, wide_type, widen,
)

from ortpy._kernels import errors


cdef enum:
    CHUNK = 64  # values keyed at a time
    SORTED_RUN = 8
    SHORT_LINE = 1024

cdef uint64_t TOP_BIT = (<uint64_t>1) << 63


cdef union Word:
    double real
    uint64_t bits


cdef struct Entry:
    uint64_t key
    int64_t index


cdef struct Job:
    const Call *call
    Lines lines
    int64_t k
    int64_t capacity  # how many candidates may pile up before all but the best k are dropped
    bint largest


cdef class TopK(Kernel):
    cdef int64_t axis
    cdef bint largest

    def __init__(self, int64_t axis, bint largest):
        self.axis, self.largest = axis, largest

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        cdef int64_t shape[MAX_RANK]
        cdef int i, axis = lines_along(x, self.axis, &job.lines)
        expect_numbers(x)
        read_integer(call.inputs[1], &job.k, "K")
        if not 0 <= job.k <= job.lines.length:
            with gil:
                raise errors.InvalidArgument(
                    f"K is {job.k}, but axis {axis} has {job.lines.length} entries"
                )
        for i in range(x.rank):
            shape[i] = job.k if i == axis else x.shape[i]
        for i in range(min(call.output_count, 2)):
            set_shape(call.outputs[i], INT64 if i else x.dtype, x.rank, shape)
        job.call, job.largest = call, self.largest
        job.capacity = min(2 * job.k, job.lines.length) + 1
        call.scratch_size = checked_product(job.capacity, 2 * sizeof(Entry) * workers(job))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        parallel_ranges(call, job.lines.outer * job.lines.inner,
                        20 + 0.5 * job.lines.length + 50.0 * job.k, select_lines, job)
        return 0


cdef inline int64_t workers(const Job *job) noexcept nogil:
    return min(job.call.threads, job.lines.outer * job.lines.inner)


cdef void select_lines(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Tensor *x = job.call.inputs[0]
    cdef Tensor *indices = optional_output(job.call, 1)
    cdef Entry *space = <Entry *>job.call.scratch + 2 * job.capacity * worker
    cdef int64_t inner = job.lines.inner, line, source, target, i
    cdef Word value
    value.bits = 0
    for line in range(begin, end):
        source, target = line_start(line, job.lines.length, inner), line_start(line, job.k, inner)
        if x.dtype == FLOAT32 and job.k <= SORTED_RUN and job.lines.length <= SHORT_LINE:
            select_few(job, <const float *>x.data + source, space)
        else:
            select(job, source, space, space + job.capacity)
        for i in range(job.k):
            widen(x.dtype, x.data, source + space[i].index * inner, 1, 1, &value)
            narrow(x.dtype, job.call.outputs[0].data, target + i * inner, 1, 1, &value)
            if indices != NULL:
                (<int64_t *>indices.data)[target + i * inner] = space[i].index


cdef void select_few(const Job *job, const float *line, Entry *best) noexcept nogil:
    """Inserts each value that beats the worst so far into its place."""
    cdef int64_t inner = job.lines.inner, k = job.k, count = 0, i, at
    cdef uint64_t flip = ~(<uint64_t>0) if job.largest else 0, key
    cdef float sign = 1 if job.largest else -1, bar = NAN  # which anything passes
    cdef Word value
    for i in range(job.lines.length):
        if line[i * inner] * sign <= bar:
            continue
        value.real = line[i * inner]
        key, at = ascending_key(value, FLOAT64) ^ flip, count
        while at and key < best[at - 1].key:
            best[at] = best[at - 1]
            at -= 1
        best[at], count = Entry(key, i), min(count + 1, k)
        if count == k:
            bar = line[best[k - 1].index * inner] * sign


cdef void select(const Job *job, int64_t first, Entry *best, Entry *spare) noexcept nogil:
    cdef const Tensor *x = job.call.inputs[0]
    cdef int64_t length = job.lines.length, inner = job.lines.inner, done = 0, count = 0, chunk, i
    cdef int kind = wide_type(x.dtype)
    cdef uint64_t flip = ~(<uint64_t>0) if job.largest else 0, key
    cdef Entry bar = Entry(0, -1)  # what a candidate must beat, once there is one
    cdef Word values[CHUNK]
    cdef const float *row = <const float *>x.data + first
    cdef bint skims = x.dtype == FLOAT32 and inner == 1
    while done < length:
        chunk = min(length - done, <int64_t>CHUNK)
        if not (skims and bar.index >= 0 and chunk == CHUNK
                and none_beats(row + done, row[bar.index], job.largest)):
            widen(x.dtype, x.data, first + done * inner, inner, chunk, values)
            for i in range(chunk):
                key = ascending_key(values[i], kind) ^ flip
                best[count] = Entry(key, done + i)
                count += (bar.index < 0) | (key < bar.key)
                if count == job.capacity:
                    bar, count = keep_best(best, count, job.k, spare), job.k
        done += chunk
    if count > job.k:
        keep_best(best, count, job.k, spare)
    sort(best, job.k, spare)


cdef Entry keep_best(Entry *entries, int64_t count, int64_t k, Entry *spare) noexcept nogil:
    """Moves the best k to the front, with ties still in order, and returns the worst of them."""
    cdef int64_t kept = 0, i
    if count <= SORTED_RUN:
        sort(entries, count, spare)
        return entries[k - 1]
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


cdef inline bint none_beats(const float *values, float bar, bint largest) noexcept nogil:
    cdef float sign = 1 if largest else -1
    cdef int i, held = 0
    for i in range(CHUNK):
        held += values[i] * sign <= bar * sign
    return held == CHUNK


cdef inline uint64_t ascending_key(Word value, int kind) noexcept nogil:
    if kind != FLOAT64:
        return value.bits ^ TOP_BIT if kind == INT64 else value.bits
    if value.real != value.real:
        return ~(<uint64_t>0)
    value.real += 0.0  # -0 equals 0
    return value.bits ^ (<uint64_t>(<int64_t>value.bits >> 63) | TOP_BIT)


cdef void sort(Entry *entries, int64_t count, Entry *spare) noexcept nogil:
    """A stable merge sort."""
    cdef int64_t left = 0, half = count // 2, right, i
    cdef Entry entry
    cdef bint from_right
    if count <= SORTED_RUN:
        for i in range(1, count):
            entry, right = entries[i], i
            while right and entry.key < entries[right - 1].key:
                entries[right] = entries[right - 1]
                right -= 1
            entries[right] = entry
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
