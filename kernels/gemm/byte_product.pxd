from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Frame, Kernel, Tensor


cdef class ByteProduct:
    cdef Kernel kernel
    cdef readonly int64_t depth, columns

    cdef int64_t scratch_size(self, Frame *frame, int64_t rows) except -1 nogil
    # On the calling thread, with as much aligned scratch space as those rows or more would need.
    cdef void multiply(self, Frame *frame, const float *x, int64_t rows, float *y,
                       char *scratch) noexcept nogil
    cdef int plan(self, Frame *frame, int64_t rows, Call *call, Tensor **operands) except -1 nogil
