# What the kernels on 8-bit tensors share.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Tensor


cdef extern from "quant_range.h" nogil:
    ctypedef struct QuantRange:
        int zero, low, high, flip
    ctypedef struct ByteSum:
        float first_weight, second_weight, offset
        int second_flip
        QuantRange bounds


# Both take objects with the fields of QuantParams. A sum's first operand is taken
# as an unsigned byte, or as its distance from the zero point if `centred`.
cdef int read_range(object params, QuantRange *bounds) except -1
cdef ByteSum byte_sum(object first, object second, object result, bint centred) except *

# 0x80 for int8 and 0 for uint8; raises for any other type.
cdef int flip_of(int dtype, const char *role) except -1 nogil
cdef int expect_one(const Tensor *tensor, int dtype, const char *role) except -1 nogil
# Gives `y` the shape of `x`, which is no scalar, with another last dimension.
cdef int shape_columns(Tensor *y, int dtype, const Tensor *x, int64_t columns) except -1 nogil
