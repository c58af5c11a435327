"""The terms that DeBERTa adds to its scores for the distance between a query and a key."""

from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memcpy

from ortpy._kernels.attention.packing cimport LiveRows, live_rows, positions_of, starts_of
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, layout, multiply_alone, pack, packed_size, product,
)
from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, MAX_RANK, Call, Kernel, Tensor, checked_product, checked_sum, expect_rank,
    expect_type, optional_input, parallel_ranges, round_up, set_shape, span,
)

from ortpy._kernels import errors

cdef enum:
    QUERY, KEY
    TABLES = 2  # the inputs come in pairs, the query's before the key's
    INDICES = 4
    ROWS = 6
    PRODUCTS_PER_NANOSECOND = 50


# One of the two terms. The offsets are into a worker's scratch space.
cdef struct Term:
    const float *vectors  # [matrices, stored, depth]
    const float *table  # [heads, depth, entries]
    const int64_t *indices  # [length, the other term's length]
    int64_t stored, length, heads, entries
    bint is_packed
    float scale
    int64_t columns_at, products_at

# What one sequence needs of a term.
cdef struct Part:
    int64_t start, count  # among the stored rows
    const int64_t *positions  # NULL if they are all there
    int64_t low, width  # the table's entries that its indices reach
    int64_t stride  # of its products

cdef struct Plan:
    Term terms[2]
    const LiveRows *rows
    int64_t depth, matrices, sequence_matrices
    float *output
    char *scratch
    int64_t worker_bytes
    bint has_bad_index


cdef class RelativeBias(Kernel):
    """y[i, j] = a * query[i] . P[:, I[i, j]] + b * key[j] . Q[:, J[j, i]], for each matrix.

    The inputs are query, key, the tables P and Q, the indices I and J, and rows. The matrices take
    the tables' heads in turn. Only those entries of a table are multiplied that an index names.

    If `rows` describes a packed batch, the keys are packed, and with `packed_queries` the queries.
    The result has the padded batch's shape, and holds values only where both rows are live.
    """
    cdef float scales[2]
    cdef bint packed_queries

    def __init__(self, float query_scale, float key_scale, bint packed_queries):
        self.scales[QUERY], self.scales[KEY] = query_scale, key_scale
        self.packed_queries, self.flushes_denormals = packed_queries, True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *key = call.inputs[KEY]
        cdef int64_t shape[MAX_RANK]
        cdef int side, rank = key.rank
        plan.rows = live_rows(optional_input(call, ROWS))
        if rank < 3 or call.inputs[QUERY].rank != rank:
            refuse()
        memcpy(shape, key.shape, rank * sizeof(int64_t))
        plan.depth, plan.sequence_matrices = shape[rank - 1], span(key, 0, rank - 2)
        if plan.rows != NULL:
            shape[0] = checked_product(shape[0], plan.rows.batch)
        plan.matrices = plan.sequence_matrices * (plan.rows.batch if plan.rows != NULL else 1)
        for side in range(2):
            read_term(plan, call, side, side == KEY or self.packed_queries)
            plan.terms[side].scale = self.scales[side]
            shape[rank - 2 + side] = plan.terms[side].length
        for side in range(2):
            if (call.inputs[INDICES + side].shape[0] != plan.terms[side].length
                    or call.inputs[INDICES + side].shape[1] != plan.terms[1 - side].length):
                refuse()
        set_shape(call.outputs[0], FLOAT32, rank, shape)
        call.scratch_size = checked_product(lay_out_scratch(plan), call.threads)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef double scores = <double>most_rows(plan, QUERY) * most_rows(plan, KEY)
        plan.output, plan.scratch = <float *>call.outputs[0].data, call.scratch
        plan.has_bad_index = False
        parallel_ranges(call, plan.matrices, 4 * scores * plan.depth / PRODUCTS_PER_NANOSECOND,
                        fill_matrices, plan)
        if plan.has_bad_index:
            with gil:
                raise errors.InvalidArgument("a relative position is outside its table")
        return 0


cdef int refuse() except -1 with gil:
    raise errors.InvalidArgument("the queries, keys and relative positions do not fit together")


cdef int read_term(Plan *plan, const Call *call, int side, bint may_be_packed) except -1 nogil:
    cdef Term *term = &plan.terms[side]
    cdef const Tensor *vectors = call.inputs[side]
    cdef const Tensor *table = call.inputs[TABLES + side]
    cdef const Tensor *indices = call.inputs[INDICES + side]
    expect_type(vectors, FLOAT32, "each of query and key")
    expect_type(table, FLOAT32, "a table of relative positions")
    expect_rank(table, 3, "a table of relative positions")
    expect_type(indices, INT64, "a relative position")
    expect_rank(indices, 2, "the relative positions")
    term.vectors, term.table = <const float *>vectors.data, <const float *>table.data
    term.indices, term.heads = <const int64_t *>indices.data, table.shape[0]
    term.is_packed, term.entries = may_be_packed and plan.rows != NULL, table.shape[2]
    term.stored = vectors.shape[vectors.rank - 2]
    term.length = plan.rows.length if term.is_packed else term.stored
    cdef int64_t matrices = plan.sequence_matrices if term.is_packed else plan.matrices
    if (span(vectors, 0, vectors.rank - 2) != matrices or term.heads == 0 or matrices % term.heads
            or not 0 < plan.depth == table.shape[1] == vectors.shape[vectors.rank - 1]
            or term.entries > INT32_MAX or (term.is_packed and term.stored != plan.rows.count)):
        refuse()
    return 0


cdef inline int64_t most_rows(const Plan *plan, int side) noexcept nogil:
    return plan.rows.longest if plan.terms[side].is_packed else plan.terms[side].length


# An odd number of cache lines, so that the key's term can be read down a column.
cdef inline int64_t product_stride(int64_t width) noexcept nogil:
    return round_up(width, 16) | 16


# A worker's space starts with the packed table.
cdef int64_t lay_out_scratch(Plan *plan) except -1 nogil:
    cdef Matrix table = layout(plan.depth, max(plan.terms[QUERY].entries, plan.terms[KEY].entries))
    cdef int64_t scores = checked_product(most_rows(plan, QUERY), most_rows(plan, KEY))
    cdef int64_t products, size = packed_size(&table) + round_up(plan.depth * 64 * 4, 64)
    cdef int side
    for side in range(2):
        products = checked_product(most_rows(plan, side), product_stride(plan.terms[side].entries))
        plan.terms[side].products_at = size
        size = plan.terms[side].columns_at = checked_sum(size, checked_product(products, 4))
        size = round_up(checked_sum(size, checked_product(scores, 4)), 64)
    plan.worker_bytes = size
    return size


cdef inline int64_t position_of(const Part *part, int64_t row) noexcept nogil:
    return row if part.positions == NULL else part.positions[row]


cdef Part part_of(const Plan *plan, int side, int64_t sequence) noexcept nogil:
    if not plan.terms[side].is_packed:
        return Part(0, plan.terms[side].length, NULL, 0, 0, 0)
    cdef int64_t start = starts_of(plan.rows)[sequence]
    return Part(start, starts_of(plan.rows)[sequence + 1] - start, positions_of(plan.rows) + start,
                0, 0, 0)


# Copies a sequence's indices as [query, key], and notes their range. False if one is invalid.
cdef bint list_columns(int32_t *columns, const Term *term, Part *parts, int side,
                       int64_t row_length) noexcept nogil:
    cdef Part *own = &parts[side]
    cdef const Part *other = &parts[1 - side]
    cdef int64_t stride = other.count if side == QUERY else 1
    cdef int64_t step = 1 if side == QUERY else own.count
    cdef int64_t i, j, index, low = term.entries, high = -1
    cdef const int64_t *row
    for i in range(own.count):
        row = term.indices + position_of(own, i) * row_length
        for j in range(other.count):
            index = row[position_of(other, j)]
            if index < 0:
                index += term.entries
            if not 0 <= index < term.entries:
                return False
            low, high = min(low, index), max(high, index)
            columns[i * stride + j * step] = <int32_t>index
    own.low, own.width = low, high + 1 - low
    own.stride = product_stride(own.width)
    return True


cdef void multiply_by_table(const Plan *plan, const Term *term, const Part *part, int64_t matrix,
                            char *space) noexcept nogil:
    cdef int64_t stored = matrix % plan.sequence_matrices if term.is_packed else matrix
    cdef Matrix table = layout(plan.depth, part.width)
    table.data = space
    pack(&table, term.table + matrix % term.heads * plan.depth * term.entries + part.low,
         term.entries, 1, 1)
    cdef Product p = product(term.vectors + (stored * term.stored + part.start) * plan.depth,
                             plan.depth, part.count, &table, <float *>(space + term.products_at),
                             part.stride)
    multiply_alone(&p)


cdef void add_terms(const Plan *plan, const Part *parts, int64_t matrix,
                    const char *space) noexcept nogil:
    cdef const Term *query = &plan.terms[QUERY]
    cdef const Term *key = &plan.terms[KEY]
    cdef const int32_t *own = <const int32_t *>(space + query.columns_at)
    cdef const int32_t *other = <const int32_t *>(space + key.columns_at)
    cdef const float *across = <const float *>(space + query.products_at) - parts[QUERY].low
    cdef const float *down = <const float *>(space + key.products_at) - parts[KEY].low
    cdef int64_t i, j, keys = parts[KEY].count, stride = parts[KEY].stride
    cdef float a = query.scale, b = key.scale
    cdef float *y
    for i in range(parts[QUERY].count):
        y = plan.output + (matrix * query.length + position_of(&parts[QUERY], i)) * key.length
        for j in range(keys):
            y[position_of(&parts[KEY], j)] = a * across[own[j]] + b * down[j * stride + other[j]]
        own, other, across = own + keys, other + keys, across + parts[QUERY].stride


cdef void fill_matrices(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Plan *plan = <Plan *>context
    cdef char *space = plan.scratch + worker * plan.worker_bytes
    cdef Part parts[2]
    cdef int64_t matrix
    cdef int side
    for matrix in range(begin, end):
        if matrix == begin or matrix % plan.sequence_matrices == 0:
            for side in range(2):
                parts[side] = part_of(plan, side, matrix // plan.sequence_matrices)
            for side in range(2):
                if not list_columns(<int32_t *>(space + plan.terms[side].columns_at),
                                    &plan.terms[side], parts, side, plan.terms[1 - side].length):
                    plan.has_bad_index = True
                    return
        if parts[QUERY].count and parts[KEY].count:
            for side in range(2):
                multiply_by_table(plan, &plan.terms[side], &parts[side], matrix, space)
            add_terms(plan, parts, matrix, space)
