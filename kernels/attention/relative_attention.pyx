"""Self-attention with a learnt key and value for each distance (Shaw et al., 2018), as in VITS."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.attention.operands cimport (
    Layout, Matrices, broadcast_into, dense_layout, matrix_offset, size_from_end, stack_matrices,
)
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, layout, multiply_alone, pack, packed_size, product,
)
from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, MAX_RANK, Call, Kernel, Tensor, ceil_div, checked_product, checked_sum,
    element_count, expect_type, optional_input, parallel_ranges, set_shape,
)
from ortpy._kernels.tensor.softmax cimport softmax_rows

from ortpy._kernels import errors

cdef enum:
    QUERY, KEY, VALUE, KEY_TABLE, VALUE_TABLE, MASK, OPERANDS

cdef enum:
    BLOCK_ROWS = 48  # whose scores are in the cache at a time
    PRODUCTS_PER_NANOSECOND = 50


cdef struct Plan:
    Matrices operands[OPERANDS]
    Matrix packed[OPERANDS]  # the keys, the values and the tables' bands, without their data
    int64_t length, depth, matrices
    int64_t band_start, band  # the rows of the tables that are not all zeros
    bint has_mask, is_boolean, keeps, replaces
    float fill
    float *output
    char *scratch
    int64_t worker_bytes


cdef class RelativeAttention(Kernel):
    """y[i] = sum over j of p[i, j] * (value[j] + B[j - i + S - 1]), broadcasting as MatMul does,
    where p[i] is the softmax of the masked scores query[i] . (key[j] + A[j - i + S - 1]).

    The inputs are query, key and value of [..., S, depth], the tables A and B of [..., 2 * S - 1,
    depth], and a mask with a rule as in attention.h. Models pad a few learnt rows with zeros to
    make the tables, so only the band between the first and the last nonzero row is multiplied.
    """
    cdef bint keeps, replaces
    cdef float fill

    def __init__(self, bint keeps, bint replaces, float fill):
        self.keeps, self.replaces, self.fill = keeps, replaces, fill
        self.flushes_denormals = True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Layout layouts[OPERANDS]
        cdef int64_t shape[MAX_RANK]
        cdef int i, rank = 2
        plan.has_mask = optional_input(call, MASK) != NULL
        plan.is_boolean = plan.has_mask and call.inputs[MASK].dtype == BOOL
        plan.keeps, plan.replaces, plan.fill = self.keeps, self.replaces, self.fill
        for i in range(MASK + plan.has_mask):
            if i != MASK or not plan.is_boolean:
                expect_type(call.inputs[i], FLOAT32, "each operand")
            dense_layout(&layouts[i], call.inputs[i].rank, call.inputs[i].shape)
            rank = max(rank, layouts[i].rank)
        if not fit_together(plan, layouts, rank, shape):
            refuse()
        set_shape(call.outputs[0], FLOAT32, rank, shape)
        if call.outputs[0].size == 0:
            return 0
        for i in range(MASK + plan.has_mask):
            if not stack_matrices(&plan.operands[i], call.inputs[i], &layouts[i], rank - 2, shape):
                refuse()
        plan.matrices = element_count(shape, rank - 2)
        find_band(plan, call)
        plan.packed[KEY] = layout(plan.depth, plan.length)
        plan.packed[VALUE] = layout(plan.length, plan.depth)
        plan.packed[KEY_TABLE] = layout(plan.depth, plan.band)
        plan.packed[VALUE_TABLE] = layout(plan.band, plan.depth)
        plan.worker_bytes = checked_product(plan.length + plan.band, BLOCK_ROWS * sizeof(float))
        for i in range(KEY, MASK):
            plan.worker_bytes = checked_sum(plan.worker_bytes, packed_size(&plan.packed[i]))
        call.scratch_size = checked_product(plan.worker_bytes, call.threads)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef double products = 2.0 * plan.length * (plan.length + plan.band) * plan.depth
        plan.output, plan.scratch = <float *>call.outputs[0].data, call.scratch
        parallel_ranges(call, plan.matrices, products / PRODUCTS_PER_NANOSECOND, attend, plan)
        return 0


cdef int refuse() except -1 with gil:
    raise errors.InvalidArgument("the shapes of attention's operands do not fit together")


# Finds the output's shape.
cdef bint fit_together(Plan *plan, const Layout *layouts, int rank, int64_t *shape) noexcept nogil:
    cdef int i
    plan.length, plan.depth = size_from_end(&layouts[QUERY], 2), size_from_end(&layouts[QUERY], 1)
    for i in range(rank - 2):
        shape[i] = 1
    shape[rank - 2], shape[rank - 1] = plan.length, plan.depth
    for i in range(MASK + plan.has_mask):
        if not broadcast_into(shape, rank - 2, &layouts[i], 2):
            return False
    for i in range(MASK):
        if size_from_end(&layouts[i], 1) != plan.depth or size_from_end(&layouts[i], 2) != (
            plan.length if i <= VALUE else 2 * plan.length - 1
        ):
            return False
    for i in range(1, 3 if plan.has_mask else 0):
        if size_from_end(&layouts[MASK], i) not in (1, plan.length):
            return False
    return True


# The band always holds the row for a distance of 0, so that it is never empty.
cdef void find_band(Plan *plan, const Call *call) noexcept nogil:
    cdef int64_t row, d, rows = 2 * plan.length - 1, first = rows // 2, last = rows // 2
    cdef const Tensor *table
    cdef const float *values
    cdef int i
    for i in range(KEY_TABLE, MASK):
        table = call.inputs[i]
        for row in range(table.size // plan.depth):
            values = <const float *>table.data + row * plan.depth
            for d in range(plan.depth):
                if values[d] != 0:
                    first, last = min(first, row % rows), max(last, row % rows)
                    break
    plan.band_start, plan.band = first, last + 1 - first


cdef inline const float *floats_of(const Plan *plan, int operand, int64_t matrix) noexcept nogil:
    cdef const Matrices *matrices = &plan.operands[operand]
    return <const float *>matrices.data + matrix_offset(matrices, matrix)


cdef void mask_row(const Plan *plan, float *scores, int64_t matrix, int64_t row) noexcept nogil:
    cdef const Matrices *mask = &plan.operands[MASK]
    cdef int64_t key, step = mask.step, first = matrix_offset(mask, matrix) + row * mask.stride
    cdef const char *flags = mask.data + first
    cdef bint keeps = plan.keeps
    if not plan.is_boolean:
        for key in range(plan.length):
            scores[key] += (<const float *>mask.data)[first + key * step]
        return
    for key in range(plan.length):
        if (flags[key * step] != 0) != keeps:
            scores[key] = plan.fill if plan.replaces else scores[key] + plan.fill


# Turns a row's scores into weights, and its scores by distance into the weights by distance.
cdef void weigh_row(const Plan *plan, float *scores, float *by_distance, int64_t matrix,
                    int64_t row) noexcept nogil:
    cdef int64_t shift = row + plan.band_start - (plan.length - 1)  # the key of the band's first
    cdef int64_t i, begin = max(0, -shift), end = min(plan.band, plan.length - shift)
    for i in range(begin, end):
        scores[i + shift] += by_distance[i]
    if plan.has_mask:
        mask_row(plan, scores, matrix, row)
    softmax_rows(scores, 1, plan.length)
    memset(by_distance, 0, plan.band * sizeof(float))
    for i in range(begin, end):
        by_distance[i] = scores[i + shift]


cdef inline void multiply_block(const float *a, int64_t rows, const Matrix *b, float *c,
                                bint accumulates) noexcept nogil:
    cdef Product p = product(a, b.depth, rows, b, c, b.columns)
    if accumulates:
        p.addend = c
    multiply_alone(&p)


cdef void attend(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <const Plan *>context
    cdef char *space = plan.scratch + worker * plan.worker_bytes
    cdef Matrix packed[OPERANDS]
    cdef int64_t matrix, block, first, row, rows, depth = plan.depth
    cdef const float *source
    cdef float *output
    cdef int i
    for i in range(KEY, MASK):
        packed[i] = plan.packed[i]
        packed[i].data = space
        space += packed_size(&packed[i])
    cdef float *scores = <float *>space
    cdef float *by_distance = scores + BLOCK_ROWS * plan.length
    for matrix in range(begin, end):
        for i in range(KEY, MASK):
            source = floats_of(plan, i, matrix) + (plan.band_start * depth if i > VALUE else 0)
            if i == KEY or i == KEY_TABLE:
                pack(&packed[i], source, 1, depth, 1)
            else:
                pack(&packed[i], source, depth, 1, 1)
        for block in range(ceil_div(plan.length, BLOCK_ROWS)):
            first = block * BLOCK_ROWS
            rows = min(BLOCK_ROWS, plan.length - first)
            source = floats_of(plan, QUERY, matrix) + first * depth
            output = plan.output + (matrix * plan.length + first) * depth
            multiply_block(source, rows, &packed[KEY], scores, False)
            multiply_block(source, rows, &packed[KEY_TABLE], by_distance, False)
            for row in range(rows):
                weigh_row(plan, scores + row * plan.length, by_distance + row * plan.band, matrix,
                          first + row)
            multiply_block(scores, rows, &packed[VALUE], output, False)
            multiply_block(by_distance, rows, &packed[VALUE_TABLE], output, True)
