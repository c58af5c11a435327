# Finds the best value of each line. Values of any type are compared as keys, least first.

from libc.stdint cimport int64_t, uint64_t

from ortpy._kernels.runtime.core cimport Call, Tensor
from ortpy._kernels.tensor.lines cimport Lines


cdef struct Search:
    Lines lines
    const Tensor *x
    bint largest
    bint nan_wins  # or else NaN is worse than any number
    bint last  # which of equal values wins
    int64_t *positions  # the result, one for each line


cdef void locate_best(const Call *call, const Search *search) noexcept nogil
# `values` have the type of `search.x`.
cdef void make_keys(const Search *search, const void *values, int64_t count,
                    uint64_t *keys) noexcept nogil
