# The driver of 8-bit products, whoever has packed the weights.

from libc.stdint cimport int32_t, int64_t, uint8_t

from ortpy._kernels.conv.window cimport MAX_SPATIAL, Geometry
from ortpy._kernels.gemm.integer_weights cimport Packer
from ortpy._kernels.gemm.tiling cimport Tiling
from ortpy._kernels.runtime.core cimport Call, Epilogue, Tensor
from ortpy._kernels.tensor.quantise cimport ByteSum, QuantRange


cdef extern from "micro/integer_gemm.h" nogil:
    ctypedef enum IntegerOutput:
        OUTPUT_SUMS, OUTPUT_FLOATS, OUTPUT_BYTES
    ctypedef struct IntegerProduct:
        const int64_t *runs
        int64_t run_count, run_steps
        int depthwise, in_pairs
        int32_t x_zero
        float x_scale
        const int32_t *weight_sums
        const int32_t *weight_zeros
        const float *scales
        const float *bias
        IntegerOutput output
        void *y
        int64_t columns
        const Epilogue *epilogue
        QuantRange bounds
        const uint8_t *residual
        ByteSum sum
    ctypedef struct IntegerBlock:
        const uint8_t **x
        int64_t shift
        int32_t *row_sums
        const char *panel
        int64_t panel_size, row, rows, column, columns
    ctypedef struct Winograd:
        int64_t channels, line_stride, height, width, position_size
        uint8_t *inputs
        void *products
    ctypedef struct PanelSource:
        const uint8_t *weights
        int64_t k_stride, n_stride, columns, run_count, run_length
        int flip
        const int32_t *zeros
    ctypedef struct IntegerGemmOps:
        int lanes, panel_width, tile_rows, value_size, signed_x, has_byte_dot
        Packer pack_with_excess
        void (*multiply)(const IntegerProduct *, const IntegerBlock *) noexcept nogil
        void (*transform_tiles)(const Winograd *, const IntegerBlock *) noexcept nogil
        void (*multiply_winograd)(const IntegerProduct *, const Winograd *,
                                  const IntegerBlock *) noexcept nogil
        void (*convert)(const uint8_t *, uint8_t *, int64_t, int, int) noexcept nogil
        void (*fill)(uint8_t *, int64_t, int, int) noexcept nogil
        void (*sum_rows)(const IntegerProduct *, const IntegerBlock *, int64_t) noexcept nogil
        void (*pack_quickly)(const PanelSource *, char *, int32_t *) noexcept nogil


cdef struct Plan:
    IntegerProduct product
    Geometry geometry
    bint by_winograd  # then the geometry's outputs are Winograd tiles
    Winograd winograd
    int64_t worker_scratch
    int64_t extents[MAX_SPATIAL]  # of the input with its padding
    int64_t strides[MAX_SPATIAL]  # in bytes
    int64_t image_bytes, staged_bytes  # the latter 0 if the input is read in place
    int value_size, flip
    int read_size  # runs are read in whole pieces of this many bytes
    bint padded
    bint joins_taps  # those along the last axis make one run
    const uint8_t *source
    uint8_t *x
    const char *panels
    const int64_t *panel_starts
    Tiling tiling
    int64_t rows, groups, group_panels, steps
    int64_t group_channels, group_columns, run_length


cdef const IntegerGemmOps *integer_ops() noexcept nogil
# Validates x's type, and its zero point and scale if any. Tiles will read x as `is_signed` says.
cdef int read_input_factors(Plan *p, const Tensor *x, const Tensor *zero, const Tensor *scale,
                            bint is_signed) except -1 nogil
# Given the geometry, the groups and the runs, plans the rest. Returns the scratch space's size.
cdef int64_t plan_product(Plan *p, int threads) except -1 nogil
# The panels and the output must be set by now.
cdef void run_product(const Call *call, Plan *p, const uint8_t *x, char *scratch) noexcept nogil
