# Tells weights that select, mask or count from weights that were trained.
#
# A plain sum of products is exact for the first kind, and models rely on that: they compare a count
# with zero, or cast it to an integer. Algorithms that save multiplications by adding operands first
# (Winograd's convolution and his inner product) round, so they must leave such weights alone.

from libc.math cimport fabsf
from libc.stdint cimport int32_t, int64_t

cdef enum:
    FEW_MAGNITUDES = 4
    FEW_NONZEROS = 32
    FINEST_FRACTION = 256


cdef inline bint is_simple_fraction(float magnitude) noexcept nogil:
    cdef float scaled = magnitude * <float>FINEST_FRACTION
    return not scaled < <float>(1 << 23) or scaled == <float><int32_t>scaled


# True if the column is sparse, repeats a few magnitudes, or holds only multiples of 1/256.
# A trained column is dismissed after about FEW_NONZEROS values.
cdef inline bint is_exact_column(const float *column, int64_t depth, int64_t stride) noexcept nogil:
    cdef float seen[FEW_MAGNITUDES + 1]
    cdef float magnitude, largest = 0
    cdef int64_t k, nonzeros = 0, most_nonzeros = min(<int64_t>FEW_NONZEROS, depth // 4)
    cdef int i, distinct = 0, most_distinct = min(<int64_t>FEW_MAGNITUDES, depth // 4)
    cdef bint all_simple = True
    for k in range(depth):
        magnitude = fabsf(column[k * stride])
        if magnitude == 0:
            continue
        nonzeros, largest = nonzeros + 1, max(largest, magnitude)
        all_simple = all_simple and is_simple_fraction(magnitude)
        if distinct <= most_distinct:
            seen[distinct], i = magnitude, 0
            while i < distinct and seen[i] != magnitude:
                i += 1
            distinct += i == distinct
        if not all_simple and distinct > most_distinct and nonzeros > most_nonzeros:
            return False
    # Training leaves dead columns, whose tiny values have been rounded to a few.
    return largest * (1 << 16) >= 1


# Element [k, n] of the matrix is values[k * k_stride + n * n_stride].
cdef inline bint has_exact_column(const float *values, int64_t depth, int64_t columns,
                                  int64_t k_stride, int64_t n_stride) noexcept nogil:
    cdef int64_t n
    for n in range(columns):
        if is_exact_column(values + n * n_stride, depth, k_stride):
            return True
    return False
