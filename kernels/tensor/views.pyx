"""Kernels that read only their input's shape, or whose output shares its buffer."""

from ortpy._kernels.runtime.core cimport (
    INT64, MAX_RANK, Call, Kernel, checked_axis, describe, expect_tensor, optional_input,
    read_integers, retain, set_shape, share, span,
)
from ortpy._kernels.tensor.reshape_rule cimport resolve_target

from ortpy._kernels import errors


cdef list as_list(const int64_t *values, int count):
    return [values[i] for i in range(count)]


cdef int read_axes(const Tensor *tensor, int rank, int64_t *axes) except -1 nogil:
    cdef int i, count = read_integers(tensor, axes, MAX_RANK, "axes")
    cdef int64_t seen = 0
    for i in range(count):
        axes[i] = checked_axis(axes[i], rank)
        if seen >> axes[i] & 1:
            with gil:
                raise errors.InvalidArgument(f"axes names axis {axes[i]} twice")
        seen |= <int64_t>1 << axes[i]
    return count


cdef inline int view_as(Call *call, int rank, const int64_t *shape) except -1 nogil:
    set_shape(call.outputs[0], call.inputs[0].dtype, rank, shape)
    share(call.outputs[0], call.inputs[0], 0)
    return 0


cdef class Identity(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        retain(call.outputs[0], call.inputs[0])
        return 0


cdef int refuse_reshape(const Call *call, const char *reason) except -1 with gil:
    cdef int64_t target[MAX_RANK]
    cdef int rank = read_integers(call.inputs[1], target, MAX_RANK, "shape")
    raise errors.InvalidArgument(
        f"cannot reshape {describe(call.inputs[0])} to {as_list(target, rank)}: {reason.decode()}"
    )


cdef class Reshape(Kernel):
    cdef bint allowzero

    def __init__(self, bint allowzero):
        self.allowzero = allowzero

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[MAX_RANK]
        cdef int rank = read_integers(call.inputs[1], shape, MAX_RANK, "shape")
        expect_tensor(x, "data")
        cdef const char *fault = resolve_target(x.shape, x.rank, shape, rank, self.allowzero)
        if fault != NULL:
            refuse_reshape(call, fault)
        return view_as(call, rank, shape)


cdef class Flatten(Kernel):
    cdef int64_t axis

    def __init__(self, int64_t axis):
        self.axis = axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int axis = x.rank if self.axis == x.rank else checked_axis(self.axis, x.rank)
        cdef int64_t[2] shape = [span(x, 0, axis), span(x, axis, x.rank)]
        return view_as(call, 2, shape)


cdef class Squeeze(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *listed = optional_input(call, 1)
        cdef int64_t axes[MAX_RANK]
        cdef int64_t shape[MAX_RANK]
        cdef int i, rank = 0, dropped = 0
        cdef int count = 0 if listed == NULL else read_integers(listed, axes, MAX_RANK, "axes")
        for i in range(count):
            axes[i] = checked_axis(axes[i], x.rank)
            dropped |= 1 << axes[i]
            if x.shape[axes[i]] != 1:
                with gil:
                    raise errors.InvalidArgument(
                        f"axis {axes[i]} has length {x.shape[axes[i]]}, so it cannot be squeezed"
                    )
        for i in range(x.rank):
            if x.shape[i] != 1 or (count and not dropped >> i & 1):
                shape[rank] = x.shape[i]
                rank += 1
        return view_as(call, rank, shape)


cdef class Unsqueeze(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t axes[MAX_RANK]
        cdef int64_t shape[2 * MAX_RANK]
        cdef int rank = x.rank + <int>min(call.inputs[1].size, <int64_t>MAX_RANK)
        cdef int i, kept = 0, count = read_axes(call.inputs[1], rank, axes)
        cdef int64_t added = 0
        for i in range(count):
            added |= <int64_t>1 << axes[i]
        for i in range(rank):
            shape[i] = 1
            if not added >> i & 1:
                shape[i] = x.shape[kept]
                kept += 1
        return view_as(call, rank, shape)


cdef inline int64_t clamped(int64_t axis, int64_t rank) noexcept nogil:
    return max(axis + rank, 0) if axis < 0 else min(axis, rank)


cdef class Shape(Kernel):
    cdef int64_t start, end

    def __init__(self, int64_t start, end):
        self.start, self.end = start, MAX_RANK if end is None else end

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef int rank = call.inputs[0].rank
        cdef int64_t count = max(clamped(self.end, rank) - clamped(self.start, rank), 0)
        expect_tensor(call.inputs[0], "data")
        return set_shape(call.outputs[0], INT64, 1, &count)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t i, start = clamped(self.start, x.rank)
        for i in range(call.outputs[0].size):
            (<int64_t *>call.outputs[0].data)[i] = x.shape[start + i]
        return 0


cdef class Size(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        expect_tensor(call.inputs[0], "data")
        return set_shape(call.outputs[0], INT64, 0, NULL)

    cdef int run(self, Call *call) except -1 nogil:
        (<int64_t *>call.outputs[0].data)[0] = call.inputs[0].size
        return 0
