from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport ceil_div


# Of the positions origin + i * step, for i below `count`: the first i and the number that lie in an
# axis of this length.
cdef inline (int64_t, int64_t) overlap(int64_t origin, int64_t step, int64_t count,
                                       int64_t length) noexcept nogil:
    cdef int64_t first = ceil_div(-origin, step) if origin < 0 else 0
    cdef int64_t end = min(ceil_div(length - origin, step), count) if origin < length else 0
    return first, max(end - first, 0)
