from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport INT64, Tensor


# Reads distinct axes of a tensor of rank `rank`, counted from 0; returns how many there are.
cdef int read_axes(const Tensor *tensor, int rank, int64_t *axes) except -1 nogil
cdef list as_list(const int64_t *values, int count)


# Of an int32 or int64 tensor.
cdef inline int64_t integer_at(const Tensor *tensor, int64_t i) noexcept nogil:
    return (<int64_t *>tensor.data)[i] if tensor.dtype == INT64 else (<int *>tensor.data)[i]
