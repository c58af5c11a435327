"""Kernels that write a regular pattern: Range, OneHot and Trilu."""

from libc.math cimport ceil
from libc.stdint cimport int16_t, int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT16, INT32, INT64, MAX_RANK, UINT8, Call, Kernel, Tensor, checked_axis,
    describe, expect_tensor, expect_type, item_size, optional_input, parallel_ranges, read_integer,
    reuse, set_shape, shape_like, span,
)
from ortpy._kernels.tensor.elementwise cimport TypedLoop, apply, typed_loop
from ortpy._kernels.tensor.strided cimport copy_runs, fill

from ortpy._kernels import errors


cdef struct Progression:
    Tensor *output
    int64_t start, delta
    double real_start, real_delta


cdef inline int64_t integer_of(const Tensor *x) noexcept nogil:
    if x.dtype == INT16:
        return (<int16_t *>x.data)[0]
    return (<int32_t *>x.data)[0] if x.dtype == INT32 else (<int64_t *>x.data)[0]


cdef inline double real_of(const Tensor *x) noexcept nogil:
    return (<float *>x.data)[0] if x.dtype == FLOAT32 else (<double *>x.data)[0]


cdef inline uint64_t steps_within(uint64_t distance, uint64_t step) noexcept nogil:
    return (distance - 1) // step + 1


cdef void write_progression(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Progression plan = (<Progression *>context)[0]
    cdef void *y = plan.output.data
    cdef int dtype = plan.output.dtype
    cdef uint64_t start = plan.start, delta = plan.delta
    cdef int64_t i
    if dtype == INT64:
        for i in range(begin, end):
            (<int64_t *>y)[i] = start + i * delta
    elif dtype == INT32:
        for i in range(begin, end):
            (<int32_t *>y)[i] = <int32_t>(start + i * delta)
    elif dtype == INT16:
        for i in range(begin, end):
            (<int16_t *>y)[i] = <int16_t>(start + i * delta)
    elif dtype == FLOAT32:
        for i in range(begin, end):
            (<float *>y)[i] = <float>(plan.real_start + i * plan.real_delta)
    else:
        for i in range(begin, end):
            (<double *>y)[i] = plan.real_start + i * plan.real_delta


cdef class Range(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Progression *plan = <Progression *>call.plan
        cdef int i, dtype = call.inputs[0].dtype
        cdef bint is_real = dtype == FLOAT32 or dtype == FLOAT64
        cdef int64_t limit, size
        cdef uint64_t count = 0
        cdef double length = 0
        for i in range(3):
            if (call.inputs[i].dtype != dtype or call.inputs[i].size != 1
                    or not (is_real or dtype == INT64 or dtype == INT32 or dtype == INT16)):
                with gil:
                    raise errors.InvalidArgument(
                        "start, limit and delta must be single signed numbers of one type"
                    )
        if is_real:
            plan.real_start, plan.real_delta = real_of(call.inputs[0]), real_of(call.inputs[2])
            length = ceil((real_of(call.inputs[1]) - plan.real_start) / plan.real_delta)
            count = <uint64_t>length if 0 < length < 1e18 else 0
        else:
            plan.start, plan.delta = integer_of(call.inputs[0]), integer_of(call.inputs[2])
            limit = integer_of(call.inputs[1])
            if plan.delta > 0 and limit > plan.start:
                count = steps_within(<uint64_t>limit - plan.start, plan.delta)
            elif plan.delta < 0 and limit < plan.start:
                count = steps_within(<uint64_t>plan.start - limit, -<uint64_t>plan.delta)
            length = count
        if plan.real_delta == 0 if is_real else plan.delta == 0:
            with gil:
                raise errors.InvalidArgument("delta is 0")
        if not length < 1e18:
            with gil:
                raise errors.InvalidArgument(f"the range would have {length} elements")
        plan.output, size = call.outputs[0], count
        return set_shape(plan.output, dtype, 1, &size)

    cdef int run(self, Call *call) except -1 nogil:
        parallel_ranges(call, call.outputs[0].size, 0.4, write_progression, call.plan)
        return 0


cdef class OneHot(Kernel):
    """Takes int64 indices. One that is out of range sets nothing."""
    cdef int64_t axis

    def __init__(self, int64_t axis):
        self.axis = axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *indices = call.inputs[0]
        cdef const Tensor *values = call.inputs[2]
        cdef int64_t shape[MAX_RANK + 1]
        expect_type(indices, INT64, "indices")
        cdef int i, axis = checked_axis(self.axis, indices.rank + 1)
        if values.size != 2:
            with gil:
                raise errors.InvalidArgument(
                    f"values must hold the off and the on value, but is {describe(values)}"
                )
        for i in range(indices.rank):
            shape[i + (i >= axis)] = indices.shape[i]
        read_integer(call.inputs[1], &shape[axis], "depth")
        return set_shape(call.outputs[0], values.dtype, indices.rank + 1, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *y = call.outputs[0]
        cdef const int64_t *indices = <int64_t *>call.inputs[0].data
        cdef const char *values = <char *>call.inputs[2].data
        cdef int axis = checked_axis(self.axis, y.rank), bytes = item_size(y.dtype)
        cdef int64_t depth = y.shape[axis], inner = span(y, axis + 1, y.rank), row, i, index
        fill(call, y, values)
        for row in range(span(y, 0, axis)):
            for i in range(inner):
                index = indices[row * inner + i]
                index += depth if index < 0 else 0
                if 0 <= index < depth:
                    memcpy(<char *>y.data + ((row * depth + index) * inner + i) * bytes,
                           values + bytes, bytes)
        return 0


cdef enum:
    MASK_BYTES = 8192

cdef TypedLoop keep_bits = typed_loop("BitwiseAnd", UINT8)


cdef struct Triangle:
    const Tensor *x
    Tensor *y
    int64_t diagonal
    bint upper


cdef inline (int64_t, int64_t) kept_bytes(const Triangle *plan, int64_t row) noexcept nogil:
    cdef const Tensor *x = plan.x
    cdef int64_t height = x.shape[x.rank - 2], width = x.shape[x.rank - 1]
    cdef int64_t bytes = item_size(x.dtype)
    cdef int64_t cut = min(max(row % height + plan.diagonal + (not plan.upper), 0), width) * bytes
    return (cut if plan.upper else 0), (width * bytes if plan.upper else cut)


cdef void write_triangle(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Triangle *plan = <Triangle *>context
    cdef const Tensor *x = plan.x
    cdef int64_t pitch = x.shape[x.rank - 1] * item_size(x.dtype), row, first, last
    cdef char *target
    for row in range(begin, end):
        first, last = kept_bytes(plan, row)
        target = <char *>plan.y.data + row * pitch
        memset(target, 0, first)
        if plan.y.data != x.data:
            memcpy(target + first, <char *>x.data + row * pitch + first, last - first)
        memset(target + last, 0, pitch - last)


cdef void mask_matrices(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Small matrices go through a mask of bits, many at a time."""
    cdef char mask[MASK_BYTES]
    cdef const Triangle *plan = <Triangle *>context
    cdef const Tensor *x = plan.x
    cdef int64_t height = x.shape[x.rank - 2], pitch = x.shape[x.rank - 1] * item_size(x.dtype)
    cdef int64_t size = height * pitch, group = min(MASK_BYTES // size, end - begin)
    cdef int64_t row, first, last
    memset(mask, 0, size)
    for row in range(height):
        first, last = kept_bytes(plan, row)
        memset(mask + row * pitch + first, 0xFF, last - first)
    copy_runs(mask + size, size, mask, 0, group - 1, size)
    while begin < end:
        apply(keep_bits, <char *>plan.y.data + begin * size, <char *>x.data + begin * size, mask,
              min(group, end - begin) * size)
        begin += group


cdef class Trilu(Kernel):
    cdef bint upper

    def __init__(self, bint upper):
        self.upper = upper

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t k = 0
        expect_tensor(x, "input")
        if x.rank < 2:
            with gil:
                raise errors.InvalidArgument(f"input needs two axes or more, but is {describe(x)}")
        if optional_input(call, 1) != NULL:
            read_integer(call.inputs[1], &k, "k")
        k = min(max(k, -x.shape[x.rank - 2]), x.shape[x.rank - 1])
        (<Triangle *>call.plan)[0] = Triangle(x, call.outputs[0], k, self.upper)
        shape_like(call.outputs[0], x)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t width = x.shape[x.rank - 1], area = x.shape[x.rank - 2] * width
        if area * item_size(x.dtype) <= MASK_BYTES:
            parallel_ranges(call, x.size // area, area / 8.0, mask_matrices, call.plan)
        else:
            parallel_ranges(call, x.size // width, 8 + width / 8.0, write_triangle, call.plan)
        return 0
