from libc.stdint cimport int64_t


cdef void softmax_rows(float *x, int64_t rows, int64_t length) noexcept nogil  # in place
