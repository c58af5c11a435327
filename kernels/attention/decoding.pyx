"""What a decoder does to queries, keys and values before attention: rotation, and caching."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.attention.fused_attention cimport attention_ops
from ortpy._kernels.runtime.core cimport (
    DECLINED, FLOAT32, INT64, MAX_RANK, STRING, Call, Kernel, Tensor, describe, expect_rank,
    expect_type, item_size, optional_input, parallel_ranges, read_integer, reuse, set_shape, span,
)
from ortpy._kernels.attention.operands cimport (
    Layout, Matrices, Stages, View, broadcast_into, dense_layout, matrix_offset, size_from_end,
    stack_matrices,
)

from ortpy._kernels import errors


cdef struct Rotation:
    Matrices operands[3]
    float *y
    int64_t rows, width, pairs
    bint interleaved, doubled


cdef class Rotary(Kernel):
    """Turns pairs along the last axis of x, seen through `view`, by broadcast cosines and sines.

    The first `width` entries are turned: all for 0, and as many as the tables cover for -1. The
    tables have an entry for each pair, or if `doubled` one for each half of it.
    """
    cdef View view
    cdef int64_t width
    cdef bint interleaved, doubled

    def __init__(self, view, int64_t width, bint interleaved, bint doubled):
        self.view, self.width = View(view), width
        self.interleaved, self.doubled = interleaved, doubled

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Rotation *plan = <Rotation *>call.plan
        cdef Layout layouts[3]
        cdef Stages stages
        cdef int64_t shape[MAX_RANK]
        cdef int i, rank = 1
        cdef bint fits = True
        stages.count = 0
        for i in range(3):
            expect_type(call.inputs[i], FLOAT32, "each of the input, the cosines and the sines")
            dense_layout(&layouts[i], call.inputs[i].rank, call.inputs[i].shape)
            if i == 0 and not self.view.follow(call, &layouts[0], &stages):
                return DECLINED
            rank = max(rank, layouts[i].rank)
        cdef int64_t columns = size_from_end(&layouts[1], 1)
        cdef int64_t turned = columns if self.doubled else 2 * columns
        plan.width, plan.pairs = size_from_end(&layouts[0], 1), turned // 2
        plan.doubled, plan.interleaved = self.doubled, self.interleaved
        for i in range(rank):
            shape[i] = 1
        for i in range(3):
            fits &= broadcast_into(shape, rank - 1, &layouts[i], 1)
        fits &= turned <= plan.width and columns == size_from_end(&layouts[2], 1)
        if not fits or (self.width >= 0 and turned != (self.width or plan.width)):
            if self.view.length:
                return DECLINED
            with gil:
                raise errors.InvalidArgument(
                    f"cosines {describe(call.inputs[1])} and sines {describe(call.inputs[2])} do "
                    f"not fit the rotated part of {describe(call.inputs[0])}"
                )
        shape[rank - 1], plan.rows = plan.width, shape[rank - 2] if rank > 1 else 1
        set_shape(call.outputs[0], FLOAT32, rank, shape)
        for i in range(3):
            if not stack_matrices(&plan.operands[i], call.inputs[i], &layouts[i], rank - 2, shape):
                return DECLINED
        return DECLINED if plan.width > 1 and plan.operands[0].step != 1 else 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Rotation *plan = <Rotation *>call.plan
        plan.y = <float *>call.outputs[0].data
        parallel_ranges(call, call.outputs[0].size // plan.width, 4 + 0.2 * plan.width, rotate_rows,
                        plan)
        return 0


cdef void rotate_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Rotation *plan = <const Rotation *>context
    cdef const float *rows[3]
    cdef int64_t index, row = plan.rows, turned = 2 * plan.pairs
    cdef float *y = plan.y + begin * plan.width
    cdef int i
    for index in range(begin, end):
        if row == plan.rows:
            row = index % plan.rows
            for i in range(3):
                rows[i] = <const float *>plan.operands[i].data + row * plan.operands[i].stride
                rows[i] += matrix_offset(&plan.operands[i], index // plan.rows)
        attention_ops().rotate(y, rows[0], rows[1], rows[2], plan.pairs, plan.doubled,
                               plan.interleaved)
        if turned < plan.width:
            memcpy(y + turned, rows[0] + turned, (plan.width - turned) * sizeof(float))
        for i in range(3):
            rows[i] += plan.operands[i].stride
        y += plan.width
        row += 1


cdef struct Appending:
    const char *past
    const char *new
    char *present
    const int64_t *starts
    int64_t heads, added, past_length, length, row_bytes
    int64_t bad_batch


cdef class AppendToCache(Kernel):
    """Writes new[batch, added, heads, size] into past[batch, heads, length, size], from `starts`.

    The cache grows to `total` entries if it has fewer. One that need not grow is written in place,
    if nothing else reads it and it is the run's own or was donated.
    """

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        cdef const Tensor *new = call.inputs[0]
        cdef const Tensor *past = optional_input(call, 3)
        cdef Tensor *present = call.outputs[0]
        cdef int64_t total
        expect_rank(new, 4, "the new keys or values")
        expect_type(call.inputs[1], INT64, "the lengths")
        read_integer(call.inputs[2], &total, "total_sequence_length")
        plan.heads, plan.added, plan.past_length = new.shape[2], new.shape[1], 0
        if past != NULL:
            expect_type(past, new.dtype, "the cache")
            expect_rank(past, 4, "the cache")
            plan.past, plan.past_length = <const char *>past.data, past.shape[2]
        plan.length = max(total, plan.past_length)
        plan.row_bytes = new.shape[3] * item_size(new.dtype)
        cdef int64_t[4] shape = [new.shape[0], plan.heads, plan.length, new.shape[3]]
        if new.dtype == STRING or call.inputs[1].size != shape[0] or (past != NULL and (
            past.shape[0] != shape[0] or past.shape[1] != shape[1] or past.shape[3] != shape[3]
        )):
            with gil:
                raise errors.InvalidArgument(
                    f"the cache {describe(past)} and the lengths {describe(call.inputs[1])} do not "
                    f"fit new entries of {describe(new)}"
                )
        set_shape(present, new.dtype, 4, shape)
        if past != NULL and plan.length == plan.past_length:
            reuse(call, 3, present)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Appending *plan = <Appending *>call.plan
        plan.new, plan.starts = <const char *>call.inputs[0].data, <int64_t *>call.inputs[1].data
        plan.present, plan.bad_batch = <char *>call.outputs[0].data, -1
        if plan.past_length == 0:
            plan.past = NULL
        cdef int64_t written = plan.added if plan.present == plan.past else plan.length
        parallel_ranges(call, span(call.outputs[0], 0, 2), 0.1 * written * plan.row_bytes,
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
    cdef int64_t index, batch, start, i, size = plan.row_bytes
    cdef const char *new
    cdef char *present
    for index in range(begin, end):
        batch = index // plan.heads
        start = plan.starts[batch]
        if not 0 <= start <= min(plan.past_length, plan.length - plan.added):
            plan.bad_batch = batch
            return
        present = plan.present + index * plan.length * size
        new = plan.new + (batch * plan.added * plan.heads + index % plan.heads) * size
        if plan.present != plan.past:
            if start:
                memcpy(present, plan.past + index * plan.past_length * size, start * size)
            memset(present + (start + plan.added) * size, 0,
                   (plan.length - start - plan.added) * size)
        for i in range(plan.added):
            memcpy(present + (start + i) * size, new + i * plan.heads * size, size)
