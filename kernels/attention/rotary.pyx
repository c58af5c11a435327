"""Rotary embedding: turns pairs of a query's or key's entries by angles that encode position."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ortpy._kernels.attention.fused_attention cimport attention_ops
from ortpy._kernels.runtime.core cimport (
    DECLINED, FLOAT32, MAX_RANK, Call, Kernel, describe, expect_type, parallel_ranges, set_shape,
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
