"""Key and value caches: buffers with room to spare, which take new entries in place.

A cache is written in place if nothing else reads it, and it is the run's own or was donated.
"""

from libc.stdint cimport INT32_MAX, int64_t
from libc.string cimport memcpy, memmove, memset

from ortpy._kernels.runtime.core cimport (
    INT64, MAX_RANK, STRING, Call, Kernel, Tensor, allocate, ceil_div, checked_sum, describe,
    expect_rank, expect_type, item_size, optional_input, parallel_ranges, read_integer, retain,
    reuse, set_shape, shape_like, share, span,
)

from ortpy._kernels import errors


# A cache is [batch, heads, length, row], where `heads` and `row` may stand for several axes.
cdef struct Appending:
    const char *past
    const char *new
    char *present
    const int64_t *starts
    int64_t heads, added, past_length, length, row_bytes
    bint is_token_major  # the new entries are [batch, added, heads, row]
    int64_t bad_batch


# Checks the operands against each other, and writes the shape that the new entries would have as
# a cache of their own.
cdef int measure(Appending *plan, const Tensor *new, const Tensor *starts, const Tensor *past,
                 int axis, int64_t *shape) except -1 nogil:
    cdef int i
    expect_rank(new, 4 if plan.is_token_major else max(new.rank, axis + 1), "the new entries")
    expect_type(starts, INT64, "the lengths")
    memcpy(shape, new.shape, new.rank * sizeof(int64_t))
    if plan.is_token_major:
        shape[1], shape[2] = shape[2], shape[1]
    plan.added, plan.past, plan.past_length = shape[axis], NULL, 0
    plan.heads = shape[1] if plan.is_token_major else span(new, 1, axis)
    plan.row_bytes = span(new, axis + 1, new.rank) * item_size(new.dtype)
    cdef bint fits = new.dtype != STRING and starts.size == shape[0]
    if past != NULL:
        expect_type(past, new.dtype, "the cache")
        expect_rank(past, new.rank, "the cache")
        plan.past, plan.past_length = <const char *>past.data, past.shape[axis]
        for i in range(new.rank):
            fits &= i == axis or past.shape[i] == shape[i]
    if not fits:
        with gil:
            raise errors.InvalidArgument(
                f"the cache {describe(past)} and the lengths {describe(starts)} do not "
                f"fit new entries of {describe(new)}"
            )
    plan.new, plan.starts, plan.bad_batch = <const char *>new.data, <int64_t *>starts.data, -1
    return 0


# `head` counts through the whole batch.
cdef void copy_new(const Appending *plan, char *target, int64_t head, int64_t first,
                   int64_t end) noexcept nogil:
    cdef int64_t i, size = plan.row_bytes, row = head * plan.added, stride = 1
    if plan.is_token_major:
        row, stride = head // plan.heads * plan.added * plan.heads + head % plan.heads, plan.heads
    for i in range(first, end):
        memcpy(target + (i - first) * size, plan.new + (row + i * stride) * size, size)


cdef class AppendToCache(Kernel):
    """Writes `new` into `past` along `axis`, from each sequence's entry of `starts` on.

    The inputs are new, starts, total and past. The cache grows to `total` entries if it has fewer.
    Unless `is_token_major`, this stands for a Concat, so the new entries must end at `total`.
    """
    cdef int axis
    cdef bint is_token_major

    def __init__(self, int axis, bint is_token_major):
        if not 0 < axis < MAX_RANK or (is_token_major and axis != 2):
            raise errors.InvalidGraph(f"a cache cannot grow along axis {axis}")
        self.axis, self.is_token_major = axis, is_token_major

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        cdef const Tensor *new = call.inputs[0]
        cdef const Tensor *past = optional_input(call, 3)
        cdef int64_t shape[MAX_RANK]
        cdef int64_t total
        plan.is_token_major = self.is_token_major
        measure(plan, new, call.inputs[1], past, self.axis, shape)
        read_integer(call.inputs[2], &total, "total_sequence_length")
        if not self.is_token_major and shape[0] and plan.starts[0] != total - plan.added:
            with gil:
                raise errors.InvalidArgument(
                    f"the cache gains {plan.added} entries, not one for each new token"
                )
        plan.length = shape[self.axis] = max(total, plan.past_length)
        set_shape(call.outputs[0], new.dtype, new.rank, shape)
        if past != NULL and plan.length == plan.past_length:
            if plan.added == 0:  # a layer that reads another's cache
                share(call.outputs[0], past, 0)
            reuse(call, 3, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        plan.present = <char *>call.outputs[0].data
        if plan.past_length == 0:
            plan.past = NULL
        cdef int64_t written = plan.added if plan.present == plan.past else plan.length
        parallel_ranges(call, span(call.outputs[0], 0, self.axis), 0.1 * written * plan.row_bytes,
                        append_heads, plan)
        if plan.bad_batch >= 0:
            with gil:
                raise errors.InvalidArgument(
                    f"sequence {plan.bad_batch} adds {plan.added} entries after "
                    f"{plan.starts[plan.bad_batch]}, but the cache holds {plan.past_length} and "
                    f"has room for {plan.length}"
                )
        return 0


cdef void append_heads(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Appending *plan = <Appending *>context
    cdef int64_t head, start, size = plan.row_bytes
    cdef char *present
    for head in range(begin, end):
        start = plan.starts[head // plan.heads]
        if not 0 <= start <= min(plan.past_length, plan.length - plan.added):
            plan.bad_batch = head // plan.heads
            return
        present = plan.present + head * plan.length * size
        if plan.present != plan.past:
            if start:
                memcpy(present, plan.past + head * plan.past_length * size, start * size)
            memset(present + (start + plan.added) * size, 0,
                   (plan.length - start - plan.added) * size)
        copy_new(plan, present + start * size, head, 0, plan.added)


cpdef int64_t evicted(int64_t length, int64_t capacity, int64_t window) noexcept nogil:
    """How many of a sequence's first positions have left a window's cache.

    When it is full, it drops all that the next query cannot see.
    """
    cdef int64_t dropped_together = max(capacity - window + 1, 1)
    return ceil_div(max(length - capacity, 0), dropped_together) * dropped_together


# One sequence's step, in positions of the whole sequence.
cdef struct Step:
    int64_t start, end  # of the new entries
    int64_t old_origin, origin  # what the cache's first row holds, before and after


cdef class AppendToWindow(Kernel):
    """A cache that does not grow, and keeps at least the last `window` positions, oldest first.

    The inputs are new[batch, added, heads, size], each sequence's lengths before and after, the
    position of its first query, and the cache. The outputs are what attention is to read, the
    position of its first row for each sequence, and the cache. The first is the cache itself,
    unless the step evicts positions that its own queries see.
    """
    cdef int64_t window

    def __init__(self, int64_t window):
        if window <= 0:
            raise errors.InvalidGraph("sliding_window_cache needs a positive local_window_size")
        self.window = window

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        cdef int64_t shape[MAX_RANK]
        cdef int i
        plan.is_token_major = True
        for i in range(1, 4):
            measure(plan, call.inputs[0], call.inputs[i], call.inputs[4], 2, shape)
        set_shape(call.outputs[1], INT64, call.inputs[1].rank, call.inputs[1].shape)
        shape_like(call.outputs[2], call.inputs[4])
        reuse(call, 4, call.outputs[2])
        call.scratch_size = (shape[0] + 1) * sizeof(Step)
        return 0

    # Returns whether the step evicts positions that it reads.
    cdef int read_step(self, const Call *call, int64_t batch, Step *step) except -1 nogil:
        cdef const Appending *plan = <const Appending *>call.plan
        cdef int64_t query = (<const int64_t *>call.inputs[3].data)[batch]
        step.start = (<const int64_t *>call.inputs[1].data)[batch]
        step.end = (<const int64_t *>call.inputs[2].data)[batch]
        if not 0 <= query <= step.start <= step.end <= min(step.start, INT32_MAX) + plan.added:
            with gil:
                raise errors.InvalidArgument(
                    f"sequence {batch} cannot grow from {step.start} to {step.end} positions by "
                    f"{plan.added} new entries"
                )
        if plan.past_length < min(self.window, step.end):
            with gil:
                raise errors.InvalidArgument(
                    f"the cache has room for {plan.past_length} positions, but with "
                    f"sliding_window_cache it must hold the window of {self.window}"
                )
        step.old_origin = evicted(step.start, plan.past_length, self.window)
        step.origin = evicted(step.end, plan.past_length, self.window)
        cdef int64_t oldest_seen = max(query - self.window + 1, 0)
        if step.old_origin > oldest_seen:
            with gil:
                raise errors.InvalidArgument(
                    f"the queries see position {oldest_seen}, which has left the cache"
                )
        return step.origin > oldest_seen

    cdef int run(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        cdef Step *steps = <Step *>call.scratch
        cdef Tensor *visible = call.outputs[0]
        cdef Tensor *present = call.outputs[2]
        cdef int64_t *origins = <int64_t *>call.outputs[1].data
        cdef int64_t[4] shape = [present.shape[0], plan.heads, 0, present.shape[3]]
        cdef int64_t batch, head
        cdef bint is_staged = False
        for batch in range(shape[0]):
            is_staged |= self.read_step(call, batch, &steps[batch])
        if is_staged:
            shape[2] = checked_sum(plan.past_length, plan.added)
            set_shape(visible, present.dtype, 4, shape)
            allocate(call.frame, visible)
        else:
            retain(visible, present)
        for batch in range(shape[0]):
            origins[batch] = steps[batch].old_origin if is_staged else steps[batch].origin
            for head in range(batch * plan.heads, (batch + 1) * plan.heads if present.size else 0):
                if is_staged:
                    write_window(plan, visible, head, &steps[batch], steps[batch].old_origin)
                write_window(plan, present, head, &steps[batch], steps[batch].origin)
        return 0


# Writes one head's positions from `origin` on.
cdef void write_window(const Appending *plan, Tensor *cache, int64_t head, const Step *step,
                       int64_t origin) noexcept nogil:
    cdef int64_t size = plan.row_bytes, kept = max(step.start - origin, 0)
    cdef char *target = <char *>cache.data + head * cache.shape[2] * size
    cdef const char *past = plan.past + head * plan.past_length * size
    if kept and (target != past or origin != step.old_origin):
        memmove(target, past + (origin - step.old_origin) * size, kept * size)
    copy_new(plan, target + kept * size, head, max(origin - step.start, 0), step.end - step.start)
    if target != past:
        memset(target + (step.end - origin) * size, 0, (cache.shape[2] - step.end + origin) * size)
