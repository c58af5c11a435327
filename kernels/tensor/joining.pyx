"""Concat and Split: one whole and its parts, side by side along an axis."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    INT32, INT64, MAX_RANK, Call, Kernel, Tensor, ceil_div, checked_axis, checked_sum, describe,
    expect_tensor, expect_type, item_size, optional_input, parallel_ranges, retain, set_shape,
    share, span,
)
from ortpy._kernels.tensor.strided cimport Walk, add_axis, copy_runs, run_copy, start_walk
from ortpy._kernels.tensor.views cimport integer_at

from ortpy._kernels import errors


cdef enum:
    BAND_BYTES = 16384  # of the whole: they stay in cache while each part takes its turn


# Seen as rows, the whole has a stretch of each row for each part.
cdef struct Parts:
    Tensor **parts
    char *whole
    int count, axis
    bint joins, is_view
    int64_t rows, row_bytes, entry_bytes


cdef void plan_parts(Parts *plan, const Tensor *whole, int axis, Tensor **parts, int count,
                     bint joins) noexcept nogil:
    plan.parts, plan.count, plan.axis, plan.joins, plan.is_view = parts, count, axis, joins, False
    plan.rows = span(whole, 0, axis)
    plan.entry_bytes = span(whole, axis + 1, whole.rank) * item_size(whole.dtype)
    plan.row_bytes = whole.shape[axis] * plan.entry_bytes


cdef void move_bands(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Parts *plan = <Parts *>context
    cdef int64_t band = max(<int64_t>BAND_BYTES // plan.row_bytes, 1), bytes, rows
    cdef char *whole
    cdef char *part
    cdef int i
    while begin < end:
        whole, rows = plan.whole + begin * plan.row_bytes, min(band, end - begin)
        for i in range(plan.count):
            bytes = plan.parts[i].shape[plan.axis] * plan.entry_bytes
            part = <char *>plan.parts[i].data + begin * bytes
            if plan.joins:
                copy_runs(whole, plan.row_bytes, part, bytes, rows, bytes)
            else:
                copy_runs(part, bytes, whole, plan.row_bytes, rows, bytes)
            whole += bytes
        begin += band


cdef void move_parts(const Call *call, Parts *plan, void *data) noexcept nogil:
    cdef char *whole = <char *>data
    cdef int64_t bytes
    cdef Walk walk
    cdef int i
    plan.whole = whole
    if plan.joins and plan.rows == 1 and plan.row_bytes <= BAND_BYTES:  # shapes, mostly
        for i in range(plan.count):
            bytes = plan.parts[i].shape[plan.axis] * plan.entry_bytes
            memcpy(whole, plan.parts[i].data, bytes)
            whole += bytes
        return
    if plan.row_bytes <= BAND_BYTES or plan.rows >= 4 * call.threads:
        parallel_ranges(call, plan.rows, plan.count + plan.row_bytes / 32.0, move_bands, plan)
        return
    for i in range(plan.count):
        bytes = plan.parts[i].shape[plan.axis] * plan.entry_bytes
        start_walk(&walk, 1)
        if plan.joins:
            add_axis(&walk, plan.rows, plan.row_bytes, bytes)
            add_axis(&walk, bytes, 1, 1)
            run_copy(call, &walk, whole, plan.parts[i].data)
        else:
            add_axis(&walk, plan.rows, bytes, plan.row_bytes)
            add_axis(&walk, bytes, 1, 1)
            run_copy(call, &walk, plan.parts[i].data, whole)
        whole += bytes


cdef inline bint fits_beside(const Tensor *a, const Tensor *b, int axis) noexcept nogil:
    """A `b` that adds nothing may have any width, as a list of no boxes or an empty cache has."""
    cdef int i
    if a.dtype != b.dtype or a.rank != b.rank:
        return False
    if b.shape[axis] == 0:
        return True
    for i in range(a.rank):
        if a.shape[i] != b.shape[i] and i != axis:
            return False
    return True


cdef class Concat(Kernel):
    cdef int64_t axis

    def __init__(self, int64_t axis):
        self.axis = axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Parts *plan = <Parts *>call.plan
        cdef const Tensor *first = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        cdef int64_t shape[MAX_RANK]
        cdef int i, largest = 0
        expect_tensor(first, "inputs[0]")
        cdef int axis = checked_axis(self.axis, first.rank)
        for i in range(1, call.input_count):
            if (call.inputs[i].dtype == first.dtype and call.inputs[i].rank == first.rank
                    and call.inputs[i].shape[axis] > call.inputs[largest].shape[axis]):
                largest = i
        memcpy(shape, call.inputs[largest].shape, sizeof(shape))
        shape[axis] = 0
        for i in range(call.input_count):
            if not fits_beside(call.inputs[largest], call.inputs[i], axis):
                self.refuse(call, min(i, largest), max(i, largest), axis)
            shape[axis] = checked_sum(shape[axis], call.inputs[i].shape[axis])
        plan.is_view = shape[axis] == call.inputs[largest].shape[axis]
        if plan.is_view:
            retain(y, call.inputs[largest])
        else:
            set_shape(y, first.dtype, first.rank, shape)
            plan_parts(plan, y, axis, call.inputs, call.input_count, True)
        return 0

    cdef int refuse(self, const Call *call, int a, int b, int axis) except -1 with gil:
        raise errors.InvalidArgument(
            f"inputs[{a}] is {describe(call.inputs[a])} and inputs[{b}] is "
            f"{describe(call.inputs[b])}, but they may differ only along axis {axis}"
        )

    cdef int run(self, Call *call) except -1 nogil:
        if not (<Parts *>call.plan).is_view:
            move_parts(call, <Parts *>call.plan, call.outputs[0].data)
        return 0


cdef class Split(Kernel):
    cdef int64_t axis
    cdef bint last_may_be_shorter

    def __init__(self, int64_t axis, bint last_may_be_shorter):
        self.axis, self.last_may_be_shorter = axis, last_may_be_shorter

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Parts *plan = <Parts *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *sizes = optional_input(call, 1)
        cdef int64_t shape[MAX_RANK]
        expect_tensor(x, "input")
        cdef int i, count = call.output_count, axis = checked_axis(self.axis, x.rank)
        cdef int64_t length = x.shape[axis], each = ceil_div(length, count), taken = 0
        if sizes != NULL and sizes.size == 0:
            sizes = NULL
        if sizes != NULL and sizes.dtype != INT32:
            expect_type(sizes, INT64, "split")
        if sizes != NULL and sizes.size != count:
            self.refuse(call, sizes, axis)
        if sizes == NULL and length % count and not self.last_may_be_shorter:
            self.refuse(call, sizes, axis)
        plan_parts(plan, x, axis, call.outputs, count, False)
        plan.is_view = plan.rows == 1
        memcpy(shape, x.shape, sizeof(shape))
        for i in range(count):
            shape[axis] = min(each, length - taken) if sizes == NULL else integer_at(sizes, i)
            if not 0 <= shape[axis] <= length - taken:
                self.refuse(call, sizes, axis)
            set_shape(call.outputs[i], x.dtype, x.rank, shape)
            if plan.is_view:
                share(call.outputs[i], x, taken * plan.entry_bytes)
            taken += shape[axis]
        if taken != length:
            self.refuse(call, sizes, axis)
        return 0

    cdef int refuse(self, const Call *call, const Tensor *sizes, int axis) except -1 with gil:
        parts = "equal parts"
        if sizes != NULL:
            parts = f"parts of lengths {[integer_at(sizes, i) for i in range(sizes.size)]}"
        raise errors.InvalidArgument(
            f"axis {axis} has length {call.inputs[0].shape[axis]}, which does not split into "
            f"{call.output_count} {parts}"
        )

    cdef int run(self, Call *call) except -1 nogil:
        if not (<Parts *>call.plan).is_view:
            move_parts(call, <Parts *>call.plan, call.inputs[0].data)
        return 0
