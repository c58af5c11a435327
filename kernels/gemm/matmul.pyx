"""MatMul in float32: with a packed constant on the right, or with two computed operands."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    BFLOAT16, FLOAT32, MAX_RANK, Call, Kernel, Tensor, checked_product, expect_type, optional_input,
    parallel_ranges, same_shape, set_shape, span,
)
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, FloatWeights, layout, multiply, multiply_alone, pack, packed_size, panel_count,
    panels_of, product, round_to_bfloat16, scratch_size,
)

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


cdef void round_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    round_to_bfloat16(<char *>call.outputs[0].data + 2 * begin,
                      <float *>call.inputs[0].data + begin, end - begin)


cdef enum:
    TINY_PRODUCT = 128  # multiply-adds, which take less time than packing for them would


cdef struct Batches:
    const Call *call
    Matrix b
    int64_t rows, count, k_stride, n_stride
    const float *source  # of the matrix that is being packed by several threads
    int rank
    int64_t shape[MAX_RANK]
    int64_t a_steps[MAX_RANK]
    int64_t b_steps[MAX_RANK]


cdef class MatMul(Kernel):
    """numpy's matmul. With `transposes_b`, the last two axes of b are taken in the other order."""
    cdef bint transposes_b

    def __init__(self, bint transposes_b=False):
        self.transposes_b, self.flushes_denormals = transposes_b, True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *a = call.inputs[0]
        cdef const Tensor *b = call.inputs[1]
        cdef Batches *plan = <Batches *>call.plan
        cdef int64_t depth, columns = 1
        expect_type(b, FLOAT32, "b")
        if b.rank == 0:
            expect_depth(b, 0)
        depth = b.shape[0]
        if b.rank > 1:
            depth = b.shape[b.rank - 2 + self.transposes_b]
            columns = b.shape[b.rank - 1 - self.transposes_b]
        expect_depth(a, depth)
        plan.call, plan.b = call, layout(depth, columns)
        plan.rows = a.shape[a.rank - 2] if a.rank > 1 else 1
        plan.k_stride = 1 if self.transposes_b else columns
        plan.n_stride = depth if self.transposes_b else 1
        broadcast_batches(plan, a, b)

        cdef int rank = plan.rank
        if a.rank > 1:
            plan.shape[rank] = plan.rows
            rank += 1
        if b.rank > 1:
            plan.shape[rank] = columns
            rank += 1
        set_shape(call.outputs[0], FLOAT32, rank, plan.shape)
        plan.count = span(call.outputs[0], 0, plan.rank)
        if span(b, 0, b.rank - 2) == 1:  # one matrix for all: the batches are just more rows
            plan.rows, plan.count, plan.rank = plan.rows * plan.count, 1, 0
        call.scratch_size = checked_product(packed_size(&plan.b), copies(plan))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Batches *plan = <Batches *>call.plan
        cdef Product p
        cdef int64_t index
        if plan.count >= 2 * call.threads:
            parallel_ranges(call, plan.count, 50 + (plan.rows + 8.0) * packed_size(&plan.b) / 250,
                            multiply_batches, plan)
            return 0
        plan.b.data = call.scratch
        for index in range(plan.count):
            p = batch_product(plan, &plan.b, index, &plan.source)
            parallel_ranges(call, panel_count(&plan.b), plan.b.depth * plan.b.width / 4.0,
                            pack_panels, plan)
            multiply(call, &p)
        return 0


cdef inline int64_t copies(const Batches *plan) noexcept nogil:
    return plan.call.threads if plan.count >= 2 * plan.call.threads else 1


cdef int broadcast_batches(Batches *plan, const Tensor *a, const Tensor *b) except -1 nogil:
    cdef int64_t a_size, b_size
    cdef int axis, a_axis, b_axis
    plan.rank = max(a.rank, b.rank, 2) - 2
    for axis in range(plan.rank):
        a_axis, b_axis = axis - plan.rank + a.rank - 2, axis - plan.rank + b.rank - 2
        a_size = a.shape[a_axis] if a_axis >= 0 else 1
        b_size = b.shape[b_axis] if b_axis >= 0 else 1
        if a_size != b_size and a_size != 1 and b_size != 1:
            with gil:
                raise errors.InvalidArgument(f"cannot broadcast batches of {a_size} and {b_size}")
        plan.shape[axis] = b_size if a_size == 1 else a_size
        plan.a_steps[axis] = 0 if a_size == 1 else span(a, a_axis + 1, a.rank)
        plan.b_steps[axis] = 0 if b_size == 1 else span(b, b_axis + 1, b.rank)
    return 0


cdef Product batch_product(const Batches *plan, const Matrix *packed, int64_t index,
                           const float **source) noexcept nogil:
    cdef const float *a = <float *>plan.call.inputs[0].data
    cdef float *c = <float *>plan.call.outputs[0].data + index * plan.rows * packed.columns
    cdef int64_t rest = index
    cdef int axis
    source[0] = <float *>plan.call.inputs[1].data
    for axis in range(plan.rank - 1, -1, -1):
        a += rest % plan.shape[axis] * plan.a_steps[axis]
        source[0] += rest % plan.shape[axis] * plan.b_steps[axis]
        rest //= plan.shape[axis]
    return product(a, packed.depth, plan.rows, packed, c, packed.columns)


cdef void pack_panels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Batches *plan = <Batches *>context
    cdef Matrix part = panels_of(&plan.b, begin, end)
    pack(&part, plan.source + begin * part.width * plan.n_stride, plan.k_stride, plan.n_stride, 1)


cdef inline void multiply_tiny(const Batches *plan, const Product *p,
                              const float *b) noexcept nogil:
    cdef int64_t row, column, k
    cdef float total
    for row in range(p.rows):
        for column in range(p.b.columns):
            total = 0
            for k in range(p.b.depth):
                total += p.a[row * p.a_stride + k] * b[k * plan.k_stride + column * plan.n_stride]
            p.c[row * p.c_stride + column] = total


cdef void multiply_batches(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Batches *plan = <Batches *>context
    cdef Matrix packed = plan.b
    cdef const float *source
    cdef const float *held = NULL
    cdef Product p
    cdef int64_t index
    packed.data = <char *>plan.call.scratch + worker * packed_size(&packed)
    for index in range(begin, end):
        p = batch_product(plan, &packed, index, &source)
        if p.rows * packed.depth * packed.columns <= TINY_PRODUCT:
            multiply_tiny(plan, &p, source)
            continue
        if source != held:
            pack(&packed, source, plan.k_stride, plan.n_stride, 1)
            held = source
        multiply_alone(&p)
