from libc.stdint cimport int64_t


# y = (y if adds else 0) + the weighted sum of `count` rows of `length` floats.
cdef void blend_rows(float *y, const float **rows, const float *weights, int count, int64_t length,
                     bint adds) noexcept nogil
