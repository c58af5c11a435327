# distutils: sources = kernels/native/micro/nonzero.c
"""NonZero, whose output's size only the computation reveals."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    BFLOAT16, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, INT64, MAX_RANK, STRING, Call,
    Isa, Kernel, Tensor, active_isa, allocate, ceil_div, expect_tensor, item_size, parallel_for,
    set_shape,
)


cdef extern from "micro/nonzero.h" nogil:
    ctypedef struct NonZeroOps:
        int64_t (*flag)(uint8_t *, const void *, int64_t, int, uint64_t) noexcept nogil
    const NonZeroOps *nonzero_for(Isa isa)


cdef const NonZeroOps *ops = nonzero_for(active_isa())

cdef enum:
    MAX_PARTS = 64
    LEAST_PART = 16384


# The input is read once, into flags: a feed that changes cannot make the count wrong.
cdef struct Search:
    const Tensor *x
    Tensor *y
    uint8_t *flags
    int64_t part_length
    int64_t counts[MAX_PARTS]
    int64_t starts[MAX_PARTS]


cdef uint64_t magnitude_bits(int dtype) noexcept nogil:
    """All but the sign of a float, as -0.0 is zero too."""
    if dtype == FLOAT16 or dtype == BFLOAT16:
        return 0x7FFF
    if dtype == FLOAT32 or dtype == COMPLEX64:
        return 0x7FFFFFFF7FFFFFFFULL
    return ~0ULL >> (dtype == FLOAT64 or dtype == COMPLEX128)


cdef void flag_part(void *context, int64_t part, int worker) noexcept nogil:
    cdef Search *search = <Search *>context
    cdef const Tensor *x = search.x
    cdef int64_t begin = part * search.part_length
    cdef int bytes = item_size(x.dtype)
    search.counts[part] = ops.flag(search.flags + begin, <char *>x.data + begin * bytes,
                                   min(search.part_length, x.size - begin), bytes,
                                   magnitude_bits(x.dtype))


cdef int64_t flag_strings(uint8_t *flags, const Tensor *x) except -1 with gil:
    cdef PyObject **items = <PyObject **>x.data
    cdef int64_t i, found = 0
    for i in range(x.size):
        flags[i] = items[i] != NULL and bool(<object>items[i])
        found += flags[i]
    return found


cdef void list_part(void *context, int64_t part, int worker) noexcept nogil:
    cdef Search *search = <Search *>context
    cdef const Tensor *x = search.x
    cdef const uint8_t *flags = search.flags
    cdef int64_t pitch = search.y.shape[1], count = search.counts[part]
    cdef int64_t *found = <int64_t *>search.y.data + search.starts[part]
    cdef int64_t *last = found + (x.rank - 1) * pitch
    cdef int64_t i = part * search.part_length, written = 0, size = x.size, stop, rest
    cdef int64_t width = x.shape[x.rank - 1], row_start = -width
    cdef int64_t position[MAX_RANK]
    cdef uint64_t eight = 1
    cdef int axis
    while written < count:
        stop = i + 8
        if stop <= size:
            memcpy(&eight, flags + i, 8)
        if eight or stop > size:
            while i < stop and written < count:
                last[written] = i
                written += flags[i]
                i += 1
        i = stop
    for i in range(count if x.rank > 1 else 0):
        if last[i] >= row_start + width:
            rest = last[i] // width
            row_start = rest * width
            for axis in range(x.rank - 2, -1, -1):
                position[axis], rest = rest % x.shape[axis], rest // x.shape[axis]
        last[i] -= row_start
        for axis in range(x.rank - 1):
            found[axis * pitch + i] = position[axis]


cdef class NonZero(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        expect_tensor(call.inputs[0], "X")
        call.scratch_size = call.inputs[0].size
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[2] shape = [x.rank, 0]
        cdef int64_t part, parts = 1
        cdef Search search
        search.x, search.y, search.flags = x, call.outputs[0], <uint8_t *>call.scratch
        search.part_length = max(ceil_div(x.size, MAX_PARTS), <int64_t>LEAST_PART)
        if x.dtype == STRING:
            search.counts[0] = flag_strings(search.flags, x)
        else:
            parts = ceil_div(x.size, search.part_length)
            parallel_for(call, parts, flag_part, &search)
        for part in range(parts):
            search.starts[part] = shape[1]
            shape[1] += search.counts[part]
        set_shape(search.y, INT64, 2, shape)
        allocate(call.frame, search.y)
        if search.y.size:
            parallel_for(call, parts, list_part, &search)
        return 0
