# Float32 products that read their right operand where it lies. It suits weights that are not
# constant and meet few rows, and small matrices: packing would take longer than multiplying.

from libc.stdint cimport int64_t

from ortpy._kernels.gemm.float_gemm cimport Matrix


# The source is [depth, columns] or, if `transposed`, [columns, depth]. `rows` is how many meet it
# in all; it has no say if the product is to be `deterministic`.
cdef bint is_better_unpacked(int64_t rows, int64_t depth, int64_t columns, bint transposed,
                             bint deterministic) noexcept nogil

# A matrix of one panel, for products with no locator and no groups. `data` is left to set.
cdef Matrix unpacked(int64_t depth, int64_t columns, bint transposed) noexcept nogil
