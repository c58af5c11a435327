"""MatMul in float32: with a packed constant on the right, or with two computed operands."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    BFLOAT16, FLOAT32, Call, Kernel, Tensor, checked_product, expect_type, optional_input,
    parallel_ranges, same_shape, set_shape, span,
)
from ortpy._kernels.gemm.batches cimport Batches, batch_offsets, plan_batches
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, FloatWeights, layout, multiply, multiply_alone, pack, packed_size, panel_count,
    panels_of, product, round_to_bfloat16, scratch_size,
)
from ortpy._kernels.gemm.unpacked cimport is_better_unpacked, unpacked

import numpy as np

from ortpy._kernels import errors


cdef int expect_depth(const Tensor *a, int64_t depth, int dtype=FLOAT32) except -1 nogil:
    expect_type(a, dtype, "a")
    if a.rank == 0:
        with gil:
            raise errors.InvalidArgument("a scalar cannot be multiplied as a matrix")
    if a.shape[a.rank - 1] != depth:
        with gil:
            raise errors.InvalidArgument(
                f"the left operand has {a.shape[a.rank - 1]} columns, but the right one has "
                f"{depth} rows"
            )
    return 0


cdef inline Tensor with_width(const Tensor *a, int64_t width) noexcept nogil:
    cdef Tensor shaped = a[0]
    shaped.shape[shaped.rank - 1] = width
    return shaped


cdef int shape_result(Call *call, const Tensor *a, const Tensor *bias,
                      const Matrix *b) except -1 nogil:
    cdef Tensor shaped = with_width(a, b.columns)
    if bias != NULL:
        expect_type(bias, FLOAT32, "bias")
        if bias.size != b.columns:
            with gil:
                raise errors.InvalidArgument("the bias needs one value for each column")
    call.scratch_size = scratch_size(b, span(a, 0, a.rank - 1), call.threads)
    return set_shape(call.outputs[0], FLOAT32, shaped.rank, shaped.shape)


cdef class Linear(Kernel):
    """Inputs: a, and optionally a bias with one value for each column."""
    cdef readonly FloatWeights weights
    overwrites_residual = True

    def __init__(self, FloatWeights weights not None):
        self.weights, self.flushes_denormals = weights, True

    cdef int prepare(self, Call *call) except -1 nogil:
        if self.weights.matrix.bfloat16:  # its depth counts pairs
            expect_depth(call.inputs[0], 2 * self.weights.matrix.depth, BFLOAT16)
        else:
            expect_depth(call.inputs[0], self.weights.matrix.depth)
        return shape_result(call, call.inputs[0], optional_input(call, 1), &self.weights.matrix)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *a = call.inputs[0]
        cdef const Tensor *bias = optional_input(call, 1)
        cdef const Matrix *b = &self.weights.matrix
        cdef Product p = product(<float *>a.data, b.depth, span(a, 0, a.rank - 1), b,
                                 <float *>call.outputs[0].data, b.columns)
        p.bias, p.epilogue = <float *>bias.data if bias != NULL else NULL, call.epilogue
        p.scratch = call.scratch
        multiply(call, &p)
        return 0


cdef struct Parts:
    Tensor **tensors
    int64_t piece


cdef class JoinedLinear(Linear):
    """Inputs: a bias, then the parts of a concatenation along the last axis."""
    cdef int64_t piece

    def __init__(self, FloatWeights weights not None, int64_t piece):
        super().__init__(weights)
        if piece < 1 or weights.matrix.depth < piece:
            raise ValueError("a piece must lie within the depth")
        self.piece = piece

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *part
        cdef Tensor whole
        cdef int64_t depth = 0
        cdef int i
        for i in range(1, call.input_count):
            part = call.inputs[i]
            expect_type(part, FLOAT32, "each part")
            if part.rank and part.rank == call.inputs[1].rank:
                whole = with_width(call.inputs[1], part.shape[part.rank - 1])
                if same_shape(&whole, part) and part.shape[part.rank - 1] % self.piece == 0:
                    depth += part.shape[part.rank - 1]
                    continue
            with gil:
                raise errors.InvalidArgument("the concatenated inputs may differ only in channels")
        whole = with_width(call.inputs[1], depth)
        expect_depth(&whole, self.weights.matrix.depth)
        return shape_result(call, &whole, call.inputs[0], &self.weights.matrix)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Matrix *b = &self.weights.matrix
        cdef Parts parts = Parts(call.inputs + 1, self.piece)
        cdef Product p = product(NULL, 0, call.outputs[0].size // b.columns, b,
                                 <float *>call.outputs[0].data, b.columns)
        p.bias, p.epilogue, p.scratch = <float *>call.inputs[0].data, call.epilogue, call.scratch
        p.locate, p.locator_context, p.taps = locate_pieces, &parts, b.depth // self.piece
        multiply(call, &p)
        return 0


cdef void locate_pieces(const void *context, const float **table, int64_t row, int64_t rows,
                        int64_t tap, int64_t taps) noexcept nogil:
    cdef const Parts *parts = <const Parts *>context
    cdef Tensor **part = parts.tensors
    cdef int64_t column = tap * parts.piece, width, t, r
    cdef const float *first
    for t in range(taps):
        while column >= (width := part[0].shape[part[0].rank - 1]):
            column, part = column - width, part + 1
        first = <float *>part[0].data + row * width + column
        for r in range(rows):
            table[t * rows + r] = first + r * width
        column += parts.piece


cdef class ToBfloat16(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        expect_type(x, FLOAT32, "x")
        return set_shape(call.outputs[0], BFLOAT16, x.rank, x.shape)

    cdef int run(self, Call *call) except -1 nogil:
        parallel_ranges(call, call.outputs[0].size, 0.1, round_range, call)
        return 0


def bfloat16_bits(array):
    """As ToBfloat16 rounds, in uint16: importing ml_dtypes can take longer than a whole load."""
    values = np.ascontiguousarray(array, np.float32)
    bits = np.empty(values.shape, np.uint16)
    cdef size_t source = values.ctypes.data, target = bits.ctypes.data
    cdef int64_t count = values.size
    with nogil:
        round_to_bfloat16(<void *>target, <float *>source, count)
    return bits


cdef void round_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    round_to_bfloat16(<char *>call.outputs[0].data + 2 * begin,
                      <float *>call.inputs[0].data + begin, end - begin)


cdef enum:
    TINY_PRODUCT = 128  # multiply-adds, which take less time than packing for them would


cdef struct Plan:
    const Call *call
    Batches batches
    Matrix b
    bint is_packed  # b is packed into the scratch space, rather than read in place
    bint shares_batches  # threads take whole products, rather than parts of each
    const float *source  # of the matrix that is being packed by several threads


cdef class MatMul(Kernel):
    """numpy's matmul. With `transposes_b`, the last two axes of b are taken in the other order."""
    cdef bint transposes_b

    def __init__(self, bint transposes_b=False):
        self.transposes_b, self.flushes_denormals = transposes_b, True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Batches *batches = &plan.batches
        expect_type(call.inputs[0], FLOAT32, "a")
        expect_type(call.inputs[1], FLOAT32, "b")
        plan_batches(batches, call.inputs[0], call.inputs[1], self.transposes_b, call.outputs[0],
                     FLOAT32)
        plan.call, plan.shares_batches = call, batches.count >= 2 * call.threads
        plan.is_packed = not is_better_unpacked(batches.rows, batches.depth, batches.columns,
                                                self.transposes_b, call.frame.deterministic)
        if plan.is_packed:
            plan.b = layout(batches.depth, batches.columns)
            call.scratch_size = checked_product(packed_size(&plan.b),
                                                call.threads if plan.shares_batches else 1)
        else:
            plan.b = unpacked(batches.depth, batches.columns, self.transposes_b)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Product p
        cdef int64_t index
        cdef double cost = 30 + (plan.batches.rows + 8.0) * plan.b.depth * (plan.b.columns + 8) / 64
        if plan.shares_batches:
            parallel_ranges(call, plan.batches.count, cost, multiply_batches, plan)
            return 0
        plan.b.data = call.scratch
        p = product(NULL, plan.b.depth, plan.batches.rows, &plan.b, NULL, plan.b.columns)
        for index in range(plan.batches.count):
            plan.source = aim_at_batch(&p, plan, index)
            if plan.is_packed:
                parallel_ranges(call, panel_count(&plan.b), plan.b.depth * plan.b.width / 4.0,
                                pack_panels, plan)
            multiply(call, &p)
        return 0


cdef inline const float *aim_at_batch(Product *p, const Plan *plan, int64_t index) noexcept nogil:
    """Returns where the batch's right operand lies."""
    cdef int64_t in_a, in_b
    in_a, in_b = batch_offsets(&plan.batches, index)
    cdef const float *source = <float *>plan.call.inputs[1].data + in_b
    p.a = <float *>plan.call.inputs[0].data + in_a
    p.c = <float *>plan.call.outputs[0].data + index * p.rows * p.c_stride
    if not plan.is_packed:
        p.b.data = <void *>source
    return source


cdef void pack_panels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef Matrix part = panels_of(&plan.b, begin, end)
    pack(&part, plan.source + begin * part.width * plan.batches.n_stride, plan.batches.k_stride,
         plan.batches.n_stride, 1)


cdef inline void multiply_tiny(const Batches *batches, const Product *p,
                               const float *b) noexcept nogil:
    cdef int64_t row, column, k
    cdef float total
    for row in range(p.rows):
        for column in range(p.b.columns):
            total = 0
            for k in range(p.b.depth):
                total += (p.a[row * p.a_stride + k]
                          * b[k * batches.k_stride + column * batches.n_stride])
            p.c[row * p.c_stride + column] = total


cdef void multiply_batches(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef const Batches *batches = &plan.batches
    cdef const float *source
    cdef const float *held = NULL
    cdef Product p = product(NULL, batches.depth, batches.rows, &plan.b, NULL, batches.columns)
    cdef int64_t index, tiny = TINY_PRODUCT if plan.is_packed else TINY_PRODUCT // 4
    p.deterministic = plan.call.frame.deterministic  # a lone product never rounds as a tiny one
    cdef bint is_tiny = p.rows * p.b.depth * p.b.columns <= tiny and not p.deterministic
    if plan.is_packed:
        p.b.data = <char *>plan.call.scratch + worker * packed_size(&p.b)
    for index in range(begin, end):
        source = aim_at_batch(&p, plan, index)
        if is_tiny:
            multiply_tiny(batches, &p, source)
            continue
        if plan.is_packed and source != held:
            pack(&p.b, source, batches.k_stride, batches.n_stride, 1)
            held = source
        multiply_alone(&p)
