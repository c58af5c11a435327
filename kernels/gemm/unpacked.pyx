# distutils: sources = kernels/native/micro/unpacked.c
"""Drivers for products whose right operand is not packed."""

from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX

from ortpy._kernels.runtime.core cimport Call, Isa, active_isa, ceil_div, parallel_for
from ortpy._kernels.gemm.float_gemm cimport (
    Panel, Product, aim_panel, layout, run_column, vector_lanes,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, Tiling, next_piece, share_items, start_task, task_count, tiling,
)


cdef extern from "micro/unpacked.h" nogil:
    ctypedef struct UnpackedOps:
        void (*multiply)(const Panel *, int64_t) noexcept nogil

    const UnpackedOps *unpacked_for(Isa isa)


cdef const UnpackedOps *ops = unpacked_for(active_isa())

cdef enum:
    CACHED_FLOATS = 4096  # a matrix this small stays in the L1 cache, however its rows fall
    FEW_ROWS = 8
    STRIP = 64  # columns: the unit that threads share out
    BAND = 8  # rows of a large matrix that are swept side by side, each as a stream
    BAND_COLUMNS = 1024  # so that the sums stay in the L1 cache from band to band
    BLOCK_ROWS = 64
    TASK_MULTIPLY_ADDS = 150_000


cdef bint is_better_unpacked(int64_t rows, int64_t depth, int64_t columns, bint transposed,
                             bint deterministic) noexcept nogil:
    cdef bint has_few_rows = rows <= FEW_ROWS and not deterministic
    if depth == 0 or not 1 < columns <= INT32_MAX:  # one column has a kernel of its own
        return False
    if transposed:  # each output ends in a sum across lanes, which a long depth must repay
        return has_few_rows and depth >= rows * vector_lanes()
    return has_few_rows or depth * columns <= CACHED_FLOATS


cdef Matrix unpacked(int64_t depth, int64_t columns, bint transposed) noexcept nogil:
    cdef Matrix matrix = layout(depth, columns)
    matrix.width = columns
    matrix.driver = multiply_transposed if transposed else multiply_row_major
    return matrix


ctypedef void (*Multiplier)(const Product *, int64_t, int64_t, int64_t, int64_t) noexcept nogil

cdef struct Job:
    const Product *product
    Multiplier function
    Tiling tiling


cdef void multiply_row_major(const Call *call, const Product *p) noexcept nogil:
    share_out(call, p, sweep_bands)


cdef void multiply_transposed(const Call *call, const Product *p) noexcept nogil:
    share_out(call, p, take_dot_products)


cdef inline void share_out(const Call *call, const Product *p, Multiplier function) noexcept nogil:
    cdef double work = <double>max(p.rows, 8) * p.b.depth * p.b.columns
    cdef Job job
    if call == NULL or call.threads == 1 or work < 2 * TASK_MULTIPLY_ADDS:
        run_blocks(p, function, 0, p.rows, 0, p.b.columns)
        return
    job.product, job.function = p, function
    job.tiling = tiling(p.rows, 4, BLOCK_ROWS, 1, ceil_div(p.b.columns, STRIP))
    share_items(&job.tiling, task_count(work, call.threads, TASK_MULTIPLY_ADDS, work), 1)
    parallel_for(call, job.tiling.tasks, run_task, &job)


cdef void run_task(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef Piece piece = start_task(&job.tiling, task)
    while next_piece(&job.tiling, &piece):
        run_blocks(job.product, job.function, piece.row, piece.row + piece.rows,
                   piece.first_panel * STRIP, min(piece.end_panel * STRIP, job.product.b.columns))


cdef inline void run_blocks(const Product *p, Multiplier function, int64_t row, int64_t end_row,
                            int64_t first, int64_t end) noexcept nogil:
    cdef int64_t rows, column, columns
    while row < end_row:
        rows, column = min(end_row - row, <int64_t>BLOCK_ROWS), first
        while column < end:
            columns = min(end - column, <int64_t>BAND_COLUMNS)
            function(p, row, rows, column, columns)
            if p.epilogue != NULL and p.epilogue.rest != NULL:
                p.epilogue.rest(p.epilogue, p.c + row * p.c_stride + column, p.c_stride,
                                p.first_row + row, rows, column, columns)
            column += columns
        row += rows


cdef void sweep_bands(const Product *p, int64_t row, int64_t rows, int64_t column,
                      int64_t columns) noexcept nogil:
    cdef int64_t k = 0, band = max(CACHED_FLOATS // p.b.columns, <int64_t>BAND)
    cdef Panel panel
    panel.a_stride, panel.c_stride = p.a_stride, p.c_stride
    panel.rows, panel.columns = rows, columns
    while k < p.b.depth:
        panel.a, panel.depth = p.a + row * p.a_stride + k, min(band, p.b.depth - k)
        panel.b = <const float *>p.b.data + k * p.b.columns + column
        aim_panel(&panel, p, row, column, k, k + panel.depth)
        ops.multiply(&panel, p.b.columns)
        k += panel.depth


cdef void take_dot_products(const Product *p, int64_t row, int64_t rows, int64_t column,
                            int64_t columns) noexcept nogil:
    """With the operands' roles exchanged: a few rows of the source times one row of `a`."""
    cdef int64_t first = 0, group = max(CACHED_FLOATS // p.b.depth // 4, 1) * 4, r, n
    cdef const float *bias
    cdef float low, high
    cdef Panel panel
    panel.table, panel.taps, panel.depth = NULL, 1, p.b.depth
    panel.a_stride, panel.c_stride = p.b.depth, 1
    while first < columns:
        panel.a = <const float *>p.b.data + (column + first) * p.b.depth
        panel.rows = min(group, columns - first)
        for r in range(row, row + rows):
            aim_panel(&panel, p, r, column + first, 0, p.b.depth)
            bias, low, high = panel.bias, panel.low, panel.high
            panel.b, panel.bias = p.a + r * p.a_stride, NULL
            if bias != NULL:  # it runs along what are now rows, so the kernel cannot add it
                panel.low, panel.high = -INFINITY, INFINITY
            run_column(&panel)
            for n in range(panel.rows if bias != NULL else 0):
                panel.c[n] = clamped(panel.c[n] + bias[n], low, high)
        first += panel.rows


cdef inline float clamped(float value, float low, float high) noexcept nogil:
    return low if value < low else high if value > high else value
