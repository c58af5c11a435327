# distutils: sources = kernels/native/micro/inner_product.c
"""Float32 products by Winograd's inner product, which micro/inner_product.h explains.

The weights keep the plain tile's layout, so one copy serves both tiles. The depth is cut into
slabs. For each, a thread stages a block of rows in its scratch space, balanced, and takes it
through the panels. [197, 3072] times [3072, 768] is 4 slabs of 768, 2 blocks and 12 panels.

A row's result depends on no other row. One that cannot be balanced, because it is all zeros, is not
finite, or is extreme, meets the plain tile.
"""

from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    Call, Storage, active_isa, ceil_div, parallel_for, round_up,
)
from ortpy._kernels.gemm.exact_weights cimport has_exact_column
from ortpy._kernels.gemm.float_gemm cimport (
    FORMAT_FLOAT32, FloatWeights, Lookahead, Matrix, Product, aim_panel, fetch_rows,
    l2_cache_bytes, look_ahead, multiply_plainly, packed_size, panel_count, run_plain_panel,
    stored_width, vector_lanes, weights_at,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, Tiling, has_too_few_rows, item_count, next_piece, share_items, start_task, task_count,
    tiling,
)


cdef const InnerProductOps *ops = inner_product_for(active_isa())

cdef enum:
    SLAB_STEP = 48  # whole vectors, and whole periods of the tile
    MAX_ROWS = 240
    ROW_STEP = 30  # a multiple of every tile's height
    TASK_MULTIPLY_ADDS = 200_000
    TASKS_A_THREAD = 8

cdef int64_t L2_FLOATS = l2_cache_bytes() // 4


# What follows the packed weights in their storage.
cdef struct Balance:
    int64_t slab, slabs
    float *scales  # [panel, column]
    float *terms  # [panel, slab, column]
    float *gains  # [depth]
    float *end


cdef Balance balance_of(const Matrix *b) noexcept nogil:
    cdef Balance found
    cdef int64_t columns = panel_count(b) * b.width
    found.slab = round_up(ceil_div(b.depth, ceil_div(b.depth, MAX_SLAB)), SLAB_STEP)
    found.slabs = ceil_div(b.depth, found.slab)
    found.scales = <float *>(<size_t>b.data + packed_size(b))
    found.terms = found.scales + columns
    found.gains = found.terms + found.slabs * columns
    found.end = found.gains + b.depth
    return found


cdef class BalancedWeights(FloatWeights):
    """One matrix. If it selects or counts, or is not finite, it is left to the plain tile."""
    cdef readonly bint is_balanced

    def __init__(self, array, int64_t taps=1, bint may_narrow=True):
        *count, depth, columns = array.shape
        if count not in ([], [1]) or depth < 1 or columns < 2:
            raise ValueError(f"cannot balance weights of shape {array.shape}")
        self.is_balanced = True
        super().__init__(array, taps, may_narrow)
        self.attach()

    cdef int64_t spare_bytes(self) noexcept:
        cdef Balance balance = balance_of(&self.matrix)
        return 4 * (balance.end - balance.scales)

    cdef void on_packed(self, int64_t index, float *values) noexcept nogil:
        cdef const Matrix *b = &self.matrix
        cdef Balance all = balance_of(b)
        cdef int64_t columns = min(<int64_t>b.width, b.columns - index * b.width), n
        cdef ColumnBalance panel = ColumnBalance(
            values, b.depth, all.slab, stored_width(b, columns), all.scales + index * b.width,
            all.terms + index * all.slabs * b.width, all.gains,
        )
        if index == 0:
            memset(all.scales, 0, 4 * (all.end - all.scales))
        self.is_balanced = (
            self.is_balanced and not has_exact_column(values, b.depth, columns, panel.width, 1)
            and ops.balance_columns(&panel)
        )
        if not self.is_balanced:
            for n in range(b.width):
                panel.scales[n] = 1

    cdef void attach(self) noexcept:
        if self.matrix.format == FORMAT_FLOAT32:  # narrow weights are scaled as they are widened
            self.matrix.scales = balance_of(&self.matrix).scales
        if self.is_balanced:
            self.matrix.driver, self.matrix.driver_scratch = multiply, worker_scratch

    def layout(self):
        return super().layout(), self.is_balanced

    def adopt(self, layout, Storage storage not None):
        plain, self.is_balanced = layout
        super().adopt(plain, storage)
        self.attach()


# A thread's scratch space: this, then its staged rows, then room to widen one slab of a panel.
cdef struct Stage:
    int64_t block  # whose rows are staged, or -1
    RowBalance rows[MAX_ROWS]


cdef struct Job:
    const Product *product
    Balance balance
    Tiling tiling
    int64_t begin, end  # of the current slab
    int64_t worker_scratch
    bint resident  # the weights stay in the L2 cache, so it is rows that are fetched ahead


cdef inline int64_t most_rows(int64_t slab) noexcept nogil:
    return min(max(L2_FLOATS // 2 // slab, ROW_STEP), MAX_ROWS)


cdef inline float *staged_rows(Stage *stage) noexcept nogil:
    return <float *>(<char *>stage + round_up(sizeof(Stage), 64))


cdef int64_t worker_scratch(const Matrix *b, int64_t rows) noexcept nogil:
    cdef int64_t slab = balance_of(b).slab
    cdef int64_t floats = min(rows, most_rows(slab)) * STAGED_STRIDE
    if b.format != FORMAT_FLOAT32:
        floats += slab * b.width
    return round_up(sizeof(Stage), 64) + round_up(4 * floats, 64) if rows >= MIN_ROWS else 0


cdef void multiply(const Call *call, const Product *p) noexcept nogil:
    if p.rows < MIN_ROWS or p.scratch == NULL:
        multiply_plainly(call, p)
        return
    cdef int threads = call.threads if call != NULL else 1, worker
    cdef Job job
    job.product, job.balance, job.end = p, balance_of(&p.b), 0
    job.worker_scratch = worker_scratch(&p.b, p.rows)
    divide_work(&job, threads)
    while job.end < p.b.depth:
        job.begin, job.end = job.end, min(job.end + job.balance.slab, p.b.depth)
        for worker in range(threads):
            (<Stage *>(p.scratch + worker * job.worker_scratch)).block = -1
        if job.tiling.tasks == 1:
            run_task(&job, 0, 0)
        else:
            parallel_for(call, job.tiling.tasks, run_task, &job)


cdef void divide_work(Job *job, int threads) noexcept nogil:
    cdef const Product *p = job.product
    cdef Tiling *cut = &job.tiling
    cdef int64_t slab = job.balance.slab, rows = most_rows(slab), step = ops.tile_rows
    cdef int64_t passing = L2_FLOATS // 8 // (2 * slab + 2 * p.b.columns)
    job.resident = (job.balance.slabs == 1 and slab * p.b.columns <= L2_FLOATS // 2
                    and p.first_row + p.rows > 4 * max(passing, ROW_STEP))
    if job.resident:
        rows, step = min(rows, max(passing, ROW_STEP)), ROW_STEP
    if p.upcoming != NULL and job.balance.slabs == 1:
        job.resident, rows = True, most_rows(slab)
    cut[0] = tiling(p.rows, step, rows, 1, panel_count(&p.b))
    cdef double work = <double>p.rows * slab * p.b.columns
    if task_count(work, threads, TASK_MULTIPLY_ADDS, work) == 1:
        return
    if threads > 2 and p.rows < 8 * ROW_STEP * threads:
        cut.row_step = step = ops.tile_rows
    # Threads that share a block each stage it, and those that do not each read all the weights.
    if has_too_few_rows(cut, step, threads):
        share_items(cut, threads, 8)
    elif cut.row_blocks > 1 or 2 * p.rows >= p.b.columns or p.rows >= 3 * ROW_STEP * threads:
        cut.row_blocks = min(round_up(cut.row_blocks, threads), ceil_div(p.rows, step))
    share_items(cut, threads, 4)
    cut.tasks = min(item_count(cut), TASKS_A_THREAD * threads)


cdef void run_task(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Product *p = job.product
    cdef Stage *stage = <Stage *>(p.scratch + worker * job.worker_scratch)
    cdef Piece piece = start_task(&job.tiling, task)
    cdef Lookahead ahead
    cdef int64_t index
    while next_piece(&job.tiling, &piece):
        if stage.block != piece.block:
            stage_rows(job, stage, &piece)
        if job.resident:
            ahead.count, ahead.pace = 0, 0
            fetch_rows(&ahead, p, piece.row + piece.rows, piece.rows,
                       (piece.end_panel - piece.first_panel) * piece.rows * p.b.depth)
        for index in range(piece.first_panel, piece.end_panel):
            if not job.resident:
                fetch_next_panel(job, &ahead, &piece, index)
            run_panel(job, stage, &ahead, &piece, index)


cdef void stage_rows(const Job *job, Stage *stage, const Piece *piece) noexcept nogil:
    cdef const Product *p = job.product
    cdef int64_t source_stride = STAGED_STRIDE
    cdef float *staged = staged_rows(stage)
    cdef const float *source = staged
    if p.locate == NULL:
        source, source_stride = p.a + piece.row * p.a_stride + job.begin, p.a_stride
    else:
        gather_taps(job, staged, piece)
    ops.balance_rows(staged, stage.rows, source, source_stride, piece.rows,
                     job.end - job.begin, job.balance.gains + job.begin,
                     usual_gain(p.b.depth, p.b.columns))
    stage.block = piece.block


cdef void gather_taps(const Job *job, float *to, const Piece *piece) noexcept nogil:
    cdef const Product *p = job.product
    cdef const float *table[MAX_ROWS]
    cdef int64_t tap_depth = p.b.depth // p.taps, k = job.begin, within, length, r
    while k < job.end:
        within = k % tap_depth
        length = min(tap_depth - within, job.end - k)
        p.locate(p.locator_context, table, p.first_row + piece.row, piece.rows, k // tap_depth, 1)
        for r in range(piece.rows):
            memcpy(to + r * STAGED_STRIDE + k - job.begin, table[r] + within, 4 * length)
        k += length


cdef void fetch_next_panel(const Job *job, Lookahead *ahead, const Piece *piece,
                           int64_t index) noexcept nogil:
    cdef const Product *p = job.product
    cdef int64_t depth = job.end - job.begin, work = piece.rows * depth
    cdef const char *upcoming
    ahead.count, ahead.pace = 0, 0
    if index + 1 < job.tiling.panels:
        upcoming = weights_at(&p.b, index + 1, job.begin)
    elif piece.row + piece.rows < p.rows:
        upcoming = weights_at(&p.b, 0, job.begin)
    elif job.end < p.b.depth:
        upcoming = weights_at(&p.b, 0, job.end)
    else:
        upcoming = <const char *>job.balance.end  # probably the next layer's
    look_ahead(ahead, upcoming, depth * p.b.width // (1 if p.b.format == FORMAT_FLOAT32 else 2),
               work)


cdef void run_panel(const Job *job, Stage *stage, Lookahead *ahead, const Piece *piece,
                    int64_t index) noexcept nogil:
    cdef const Product *p = job.product
    cdef const Balance *balance = &job.balance
    cdef int64_t column = index * p.b.width
    cdef InnerPanel inner
    cdef Panel *panel = &inner.panel
    cdef float *widened
    panel.columns = min(<int64_t>p.b.width, p.b.columns - column)
    cdef int64_t width = stored_width(&p.b, panel.columns)
    panel.table, panel.taps, panel.depth = NULL, 1, job.end - job.begin
    panel.a_stride, panel.c_stride = STAGED_STRIDE, p.c_stride
    panel.b, panel.format = weights_at(&p.b, index, job.begin), FORMAT_FLOAT32
    panel.scales, panel.ahead = balance.scales + column, ahead
    panel.is_cold, panel.has_streams, panel.in_order = not job.resident, False, True
    inner.terms = balance.terms + column * balance.slabs + job.begin // balance.slab * width
    if p.b.format != FORMAT_FLOAT32:
        widened = <float *>(<char *>stage + job.worker_scratch) - balance.slab * width
        ops.widen(widened, round_up(panel.columns, vector_lanes()), <const uint16_t *>panel.b,
                  width, panel.depth, <Format>p.b.format, panel.scales)
        panel.b = widened
    panel.a, panel.rows, inner.rows = staged_rows(stage), piece.rows, stage.rows
    aim_panel(panel, p, piece.row, column, job.begin, job.end)
    multiply_staged(&inner)
    if job.end == p.b.depth and p.epilogue != NULL and p.epilogue.rest != NULL:
        p.epilogue.rest(p.epilogue, p.c + piece.row * p.c_stride + column, p.c_stride,
                        p.first_row + piece.row, piece.rows, column, panel.columns)


cdef void multiply_staged(const InnerPanel *whole) noexcept nogil:
    cdef InnerPanel run = whole[0]  # of rows that are all balanced, or all not
    cdef int64_t left = whole.panel.rows, rows
    while True:
        rows = 1
        while rows < left and (run.rows[rows].scale == 0) == (run.rows.scale == 0):
            rows += 1
        run.panel.rows, left = rows, left - rows
        if run.rows.scale == 0:
            run_plain_panel(&run.panel)
        else:
            ops.panel(&run)
        if left == 0:
            return
        run.rows += rows
        run.panel.a += rows * STAGED_STRIDE
        run.panel.c += rows * run.panel.c_stride
        if run.panel.addend != NULL:
            run.panel.addend += rows * run.panel.c_stride


cdef const InnerProductOps *inner_product_ops() noexcept nogil:
    return ops
