# distutils: sources = kernels/native/micro/typed_gemm.c
"""MatMul in float64, and in integers of 32 and 64 bits. Nothing is packed ahead."""

from libc.stdint cimport int64_t

from ortpy._kernels.gemm.batches cimport Batches, batch_offsets, plan_batches
from ortpy._kernels.runtime.core cimport (
    FLOAT64, INT32, INT64, UINT32, UINT64, Call, Isa, Kernel, Tensor, active_isa, ceil_div,
    describe, expect_type, item_size, parallel_ranges,
)
from ortpy._kernels.tensor.strided cimport fill

from ortpy._kernels import errors


cdef extern from "micro/typed_gemm.h" nogil:
    ctypedef enum GemmKind:
        REALS, WHOLES_32, WHOLES_64
    ctypedef struct TypedProduct:
        const char *a
        const char *b
        char *c
        int64_t rows, depth, columns, k_stride, n_stride, c_stride
    ctypedef void (*TypedMultiply)(const TypedProduct *) noexcept nogil
    ctypedef struct TypedGemmOps:
        TypedMultiply *by_tiles
        TypedMultiply *by_dots
    const TypedGemmOps *typed_gemm_for(Isa isa)


cdef enum:
    BLOCK_ROWS = 132
    BLOCK_COLUMNS = 256
    FEW_ROWS = 8  # up to here, dot products beat copying a transposed b
    LEAST_DOT_DEPTH = 16

cdef const TypedGemmOps *ops = typed_gemm_for(active_isa())


cdef struct Plan:
    Batches batches
    const Call *call
    TypedMultiply multiply
    int64_t row_blocks, column_blocks


cdef class TypedMatMul(Kernel):
    """numpy's matmul. With `transposes_b`, the last two axes of b are taken in the other order."""
    cdef bint transposes_b

    def __init__(self, bint transposes_b=False):
        self.transposes_b = transposes_b

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *a = call.inputs[0]
        if a.dtype not in (FLOAT64, INT32, UINT32, INT64, UINT64):
            with gil:
                raise errors.InvalidArgument(f"{describe(a)} cannot be multiplied as a matrix")
        expect_type(call.inputs[1], a.dtype, "b")
        return plan_batches(&(<Plan *>call.plan).batches, a, call.inputs[1], self.transposes_b,
                            call.outputs[0], a.dtype)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Batches *p = &plan.batches
        cdef int dtype = call.inputs[0].dtype
        cdef int kind = WHOLES_64 if item_size(dtype) == 8 else WHOLES_32
        if p.depth == 0:
            fill(call, call.outputs[0], NULL)
            return 0
        if dtype == FLOAT64:
            kind = REALS
        cdef bint is_thin = p.columns <= 2 or (p.rows <= FEW_ROWS and not call.frame.deterministic)
        cdef bint by_dots = is_thin and p.k_stride == 1 and p.depth >= LEAST_DOT_DEPTH
        plan.call, plan.multiply = call, ops.by_dots[kind] if by_dots else ops.by_tiles[kind]
        plan.row_blocks = ceil_div(p.rows, BLOCK_ROWS)
        plan.column_blocks = ceil_div(p.columns, BLOCK_COLUMNS)
        cdef double cost = ((min(p.rows, BLOCK_ROWS) + 4.0) * p.depth
                            * (min(p.columns, BLOCK_COLUMNS) + 4) / 40)
        parallel_ranges(call, p.count * plan.row_blocks * plan.column_blocks, 20 + cost,
                        multiply_blocks, plan)
        return 0


cdef void multiply_blocks(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef const Batches *p = &plan.batches
    cdef int64_t item = item_size(plan.call.inputs[0].dtype), in_a, in_b, in_c
    cdef int64_t column = begin % plan.column_blocks * BLOCK_COLUMNS
    cdef int64_t row = begin // plan.column_blocks % plan.row_blocks * BLOCK_ROWS
    cdef int64_t batch = begin // plan.column_blocks // plan.row_blocks
    cdef TypedProduct block
    for _ in range(end - begin):
        in_a, in_b = batch_offsets(p, batch)
        in_c = (batch * p.rows + row) * p.columns + column
        block = TypedProduct(
            <char *>plan.call.inputs[0].data + (in_a + row * p.depth) * item,
            <char *>plan.call.inputs[1].data + (in_b + column * p.n_stride) * item,
            <char *>plan.call.outputs[0].data + in_c * item,
            min(p.rows - row, BLOCK_ROWS), p.depth, min(p.columns - column, BLOCK_COLUMNS),
            p.k_stride, p.n_stride, p.columns,
        )
        plan.multiply(&block)
        column += BLOCK_COLUMNS
        if column >= p.columns:
            column, row = 0, row + BLOCK_ROWS
        if row >= p.rows:
            row, batch = 0, batch + 1
