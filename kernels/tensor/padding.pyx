"""Pad: a copy of the interior, and then of a margin on each side of each axis."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    MAX_RANK, Call, Kernel, Tensor, describe, expect_tensor, item_size, optional_input,
    read_integers, set_shape, share, type_name,
)
from ortpy._kernels.tensor.strided cimport (
    Walk, add_axis, dense_strides, fill, run_copy, start_walk, zero_element,
)
from ortpy._kernels.tensor.views cimport read_axes

from ortpy._kernels import errors

MODES = ("constant", "edge", "reflect", "wrap")

cdef enum:
    CONSTANT, EDGE, REFLECT, WRAP

cdef int64_t LARGEST_PAD = <int64_t>1 << 60


# Along each axis, `kept` entries from `skipped` in the input go to `before` in the output.
cdef struct Plan:
    int64_t skipped[MAX_RANK]
    int64_t kept[MAX_RANK]
    int64_t before[MAX_RANK]
    int64_t strides[MAX_RANK]  # of the output
    const void *value
    bint has_interior


cdef class Pad(Kernel):
    """Negative pads crop first, and the other modes then repeat what is left."""
    cdef int mode

    def __init__(self, mode):
        if mode not in MODES:
            raise errors.InvalidGraph(f"mode is {mode!r}, not one of {', '.join(MODES)}")
        self.mode = MODES.index(mode)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        cdef int64_t pads[2 * MAX_RANK]
        cdef int64_t[MAX_RANK] axes, shape
        cdef int64_t axis, before, after
        cdef int i, count = x.rank
        cdef bint changes = False
        expect_tensor(x, "data")
        for i in range(x.rank):
            axes[i], shape[i] = i, x.shape[i]
            plan.skipped[i], plan.kept[i], plan.before[i] = 0, x.shape[i], 0
        if optional_input(call, 3) != NULL:
            count = read_axes(call.inputs[3], x.rank, axes)
        if read_integers(call.inputs[1], pads, 2 * MAX_RANK, "pads") != 2 * count:
            with gil:
                raise errors.InvalidArgument(
                    f"pads has {call.inputs[1].size} values, but needs {2 * count}"
                )
        plan.has_interior = x.size > 0
        for i in range(count):
            axis, before, after = axes[i], pads[i], pads[count + i]
            if (min(before, after) < -LARGEST_PAD or max(before, after) > LARGEST_PAD
                    or shape[axis] + before + after < 0):
                with gil:
                    raise errors.InvalidArgument(
                        f"axis {axis} has length {shape[axis]}, and cannot take pads of {before} "
                        f"and {after}"
                    )
            plan.skipped[axis], plan.before[axis] = max(-before, 0), max(before, 0)
            plan.kept[axis] += min(before, 0) + min(after, 0)
            shape[axis] += before + after
            plan.has_interior &= plan.kept[axis] > 0
            changes |= before != 0 or after != 0
        set_shape(y, x.dtype, x.rank, shape)
        if y.size and not plan.has_interior and self.mode != CONSTANT:
            with gil:
                raise errors.InvalidArgument(f"mode {MODES[self.mode]} has no values to repeat")
        if self.mode == CONSTANT:
            read_value(plan, optional_input(call, 2), x.dtype)
        if not changes:
            share(y, x, 0)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Tensor *y = call.outputs[0]
        cdef int64_t end
        cdef int axis
        if y.buffer == call.inputs[0].buffer:
            return 0
        if not plan.has_interior:
            fill(call, y, plan.value)
            return 0
        dense_strides(y, plan.strides)
        copy_interior(call)
        for axis in range(y.rank - 1, -1, -1):
            end = plan.before[axis] + plan.kept[axis]
            self.extend(call, axis, plan.before[axis], -1, plan.before[axis])
            self.extend(call, axis, end - 1, 1, y.shape[axis] - end)
        return 0

    cdef void extend(self, Call *call, int axis, int64_t edge, int direction,
                     int64_t count) noexcept nogil:
        """Writes the `count` entries beyond `edge`, at most one period at a time."""
        cdef int64_t kept = (<Plan *>call.plan).kept[axis], length, first
        cdef int mode = EDGE if kept == 1 and self.mode != CONSTANT else self.mode
        while count > 0:
            length = min(count, kept - 1 if mode == REFLECT else kept if mode == WRAP else count)
            first = edge + 1 if direction > 0 else edge - length
            if mode == REFLECT:
                copy_margin(call, axis, first, length, 2 * edge - first, -1, False)
            elif mode == WRAP:
                copy_margin(call, axis, first, length, first - direction * kept, 1, False)
            else:
                copy_margin(call, axis, first, length, edge, 0, mode == CONSTANT)
            edge += direction * length
            count -= length


cdef int read_value(Plan *plan, const Tensor *value, int dtype) except -1 nogil:
    plan.value = zero_element()
    if value == NULL or value.size == 0:
        return 0
    if value.dtype != dtype or value.size != 1:
        with gil:
            raise errors.InvalidArgument(
                f"constant_value must be one {type_name(dtype)}, but is {describe(value)}"
            )
    plan.value = value.data
    return 0


cdef void copy_interior(Call *call) noexcept nogil:
    cdef const Plan *plan = <Plan *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef char *target = <char *>call.outputs[0].data
    cdef char *source = <char *>x.data
    cdef int64_t strides[MAX_RANK]
    cdef Walk walk
    cdef int axis
    dense_strides(x, strides)
    start_walk(&walk, item_size(x.dtype))
    for axis in range(x.rank):
        add_axis(&walk, plan.kept[axis], plan.strides[axis], strides[axis])
        target += plan.before[axis] * plan.strides[axis] * walk.bytes
        source += plan.skipped[axis] * strides[axis] * walk.bytes
    run_copy(call, &walk, target, source)


cdef void copy_margin(Call *call, int axis, int64_t first, int64_t count, int64_t origin,
                      int64_t step, bint constant) noexcept nogil:
    """Sets entry `first + i` of the axis to entry `origin + step * i`, or to the constant.

    It covers the interior of the axes before, and the whole of those after, which are finished.
    """
    cdef const Plan *plan = <Plan *>call.plan
    cdef char *base = <char *>call.outputs[0].data
    cdef int64_t stride = plan.strides[axis]
    cdef Walk walk
    cdef int outer
    start_walk(&walk, item_size(call.outputs[0].dtype))
    for outer in range(axis):
        add_axis(&walk, plan.kept[outer], plan.strides[outer],
                 0 if constant else plan.strides[outer])
        base += plan.before[outer] * plan.strides[outer] * walk.bytes
    add_axis(&walk, count, stride, step * stride)
    add_axis(&walk, stride, 1, 0 if constant else 1)
    stride *= walk.bytes
    run_copy(call, &walk, base + first * stride,
             plan.value if constant else <const void *>(base + origin * stride))
