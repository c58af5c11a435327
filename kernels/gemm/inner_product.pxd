from libc.stdint cimport int64_t, uint16_t

from ortpy._kernels.gemm.float_gemm cimport Format, Panel
from ortpy._kernels.runtime.core cimport Isa


cdef extern from "micro/inner_product.h" nogil:
    const float BALANCED_NORM
    enum: MAX_SLAB, STAGED_STRIDE

    ctypedef struct RowBalance:
        float scale

    ctypedef struct InnerPanel:
        Panel panel
        const RowBalance *rows
        const float *terms

    ctypedef struct ColumnBalance:
        float *values
        int64_t depth, slab
        int width
        float *scales
        float *terms
        float *gains

    ctypedef struct InnerProductOps:
        int tile_rows
        void (*panel)(const InnerPanel *) noexcept nogil
        int (*balance_columns)(const ColumnBalance *) noexcept nogil
        void (*balance_rows)(float *, RowBalance *, const float *, int64_t, int64_t,
                             int64_t, const float *, float) noexcept nogil
        void (*widen)(float *, int, const uint16_t *, int, int64_t, Format,
                      const float *) noexcept nogil

    const InnerProductOps *inner_product_for(Isa isa)


cdef enum:
    MIN_ROWS = 20  # fewer wait for their weights, whichever tile they meet


cdef const InnerProductOps *inner_product_ops() noexcept nogil
# Like the tile, but it takes rows that are not balanced too.
cdef void multiply_staged(const InnerPanel *whole) noexcept nogil


# What `balance_rows` needs to know of a matrix of this size.
cdef inline float usual_gain(int64_t depth, int64_t columns) noexcept nogil:
    return BALANCED_NORM * BALANCED_NORM * columns / depth
