# The loops of the elementwise operators, for other kernels to use on blocks of their own.

from libc.stdint cimport int64_t


cdef extern from "micro/typed_loops.h" nogil:
    ctypedef int (*TypedLoop)(void *y, const void **operands, int64_t count) noexcept nogil


# The loop of an operator such as "Add", or NULL. Finding it takes a microsecond.
cdef TypedLoop typed_loop(const char *name, int dtype) noexcept nogil
# Between bool, float32, float64 and the integers, or between float32 and a float of 16 bits.
cdef void convert(void *y, int target, const void *x, int source, int64_t count) noexcept nogil


cdef inline void apply(TypedLoop loop, void *y, const void *a, const void *b,
                       int64_t count) noexcept nogil:
    cdef const void *operands[3]
    operands[0], operands[1], operands[2] = a, b, a
    loop(y, operands, count)
