# distutils: sources = kernels/native/micro/gemm.c kernels/native/micro/gemm_bfloat16.c
"""Packing, cache blocking and threading of float32 matrix products."""

from libc.math cimport INFINITY
from libc.stdint cimport uint16_t
from libc.stdlib cimport free, malloc

cimport numpy as cnp

from ortpy._kernels.runtime.core cimport (
    VENDOR_AMD, Isa, Storage, active_isa, active_target, ceil_div, checked_product, now,
    parallel_for, round_up,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, Tiling, has_too_few_rows, next_piece, share_items, share_pieces, start_task, task_count,
)

import numpy as np

cnp.import_array()


cdef extern from "micro/gemm.h" nogil:
    ctypedef struct GemmOps:
        int lanes, max_vectors, tile_rows
        void (*panel)(const Panel *) noexcept nogil
        void (*column)(const Panel *) noexcept nogil
        void (*widen)(float *, const uint16_t *, int64_t, Format) noexcept nogil
        void (*narrow)(uint16_t *, const float *, int64_t, Format) noexcept nogil
        int (*is_exact)(const float *, int64_t, Format) noexcept nogil
        void (*pack)(float *, int, const float *, int64_t, int64_t, int64_t, int,
                     int64_t) noexcept nogil
        float (*spin)(int64_t) noexcept nogil

    ctypedef struct Bfloat16Ops:
        void (*panel)(const Panel *) noexcept nogil
        void (*round)(uint16_t *, const float *, int64_t) noexcept nogil

    const GemmOps *gemm_for(Isa isa)
    const Bfloat16Ops *gemm_bfloat16_for(Isa isa)


cdef const GemmOps *ops = gemm_for(active_isa())
cdef const Bfloat16Ops *bfloat16_ops = gemm_bfloat16_for(active_isa())

cdef enum:
    WIDENED_FLOATS = 8192  # for few rows, narrow weights are widened into this much of the L1 cache
    TABLE_ENTRIES = 4096
    MAX_ROWS = 240
    ROW_STEP = 24  # a multiple of every tile's height
    MIN_TASK_MULTIPLY_ADDS = 150_000
    MIN_NARROW_ELEMENTS = 16384

# Of a block: enough arithmetic to hide the arrival of its weights.
cdef int64_t MIN_ROWS = 96 if ops.lanes == 16 else 48

# Zen 5 reads memory up to twice as fast in one stream as in eight.
cdef bint STREAMS_PAY = active_target().vendor != VENDOR_AMD or active_target().family < 0x1A

# Shares of the L2 cache, in floats.
cdef int64_t L2_FLOATS = l2_cache_bytes() // 4
cdef int64_t A_FLOATS = L2_FLOATS * 3 // 8  # a block of rows, which stays while the panels pass
cdef int64_t RESIDENT_FLOATS = L2_FLOATS // 2  # weights that stay while the rows pass
cdef int64_t STREAMED_FLOATS = L2_FLOATS // 10  # and the rows that pass at one time
cdef int64_t BLOCK_FLOATS = L2_FLOATS // 5  # the part of a panel that is in use

HAS_BFLOAT16 = active_target().has_bfloat16


def peak_gflops(double seconds=0.02):
    """The best rate of bare multiply-adds that this core reaches within about that time."""
    cdef int64_t count = 480_000, best = 1 << 62, start, deadline = now() + <int64_t>(seconds * 1e9)
    while (start := now()) < deadline:
        ops.spin(count)
        best = min(best, now() - start)
    return 2.0 * ops.lanes * count / best


# Packing

cdef Matrix layout(int64_t depth, int64_t columns) noexcept nogil:
    cdef Matrix matrix = Matrix(NULL, depth, columns, 1, FORMAT_FLOAT32, False, NULL, NULL, NULL)
    cdef int64_t vectors = max(ceil_div(columns, ops.lanes), 1)
    if columns != 1:
        # Even panels: five vectors are faster as three and two than as four and one.
        matrix.width = ops.lanes * ceil_div(vectors, ceil_div(vectors, ops.max_vectors))
    return matrix


cdef inline int64_t element_bytes(const Matrix *matrix) noexcept nogil:
    return 4 if matrix.format == FORMAT_FLOAT32 else 2


cdef int64_t stored_width(const Matrix *matrix, int64_t columns) noexcept nogil:
    if matrix.width == 1:
        return columns
    return round_up(columns, ops.lanes if matrix.format == FORMAT_FLOAT32 else matrix.width)


cdef int64_t l2_cache_bytes() noexcept nogil:
    return min(max(active_target().l2_bytes, 256 << 10), 2 << 20)


cdef int vector_lanes() noexcept nogil:
    return ops.lanes


cdef int64_t packed_size(const Matrix *matrix) noexcept nogil:
    return round_up(matrix.depth * stored_width(matrix, matrix.columns) * element_bytes(matrix), 64)


cdef int64_t panel_count(const Matrix *matrix) noexcept nogil:
    return ceil_div(matrix.columns, matrix.width)


cdef Matrix panels_of(const Matrix *matrix, int64_t begin, int64_t end) noexcept nogil:
    cdef Matrix part = matrix[0]
    part.data = <char *>part.data + begin * part.width * part.depth * element_bytes(matrix)
    part.columns = min(end * part.width, matrix.columns) - begin * part.width
    if part.scales != NULL:
        part.scales += begin * part.width
    return part


cdef void pack(const Matrix *matrix, const float *source, int64_t k_stride, int64_t n_stride,
               int64_t taps) noexcept nogil:
    cdef Matrix panel
    cdef int64_t index
    for index in range(panel_count(matrix) if matrix.depth else 0):
        panel = panels_of(matrix, index, index + 1)
        ops.pack(<float *>panel.data, stored_width(matrix, panel.columns),
                 source + index * matrix.width * n_stride, k_stride, n_stride, matrix.depth,
                 panel.columns, taps)


cdef Format narrowest_format(cnp.ndarray matrices):
    cdef int64_t panels = matrices.shape[2] // (ops.lanes * ops.max_vectors), size = matrices.size
    if size < MIN_NARROW_ELEMENTS or panels < 4:  # the last panel is padded
        return FORMAT_FLOAT32
    if matrices.itemsize == 2:
        return FORMAT_FLOAT16 if matrices.dtype == np.float16 else FORMAT_BFLOAT16
    cdef cnp.ndarray dense = np.require(matrices, "f4", "A").ravel("K")
    cdef const float *values = <const float *>dense.data
    with nogil:
        if ops.is_exact(values, size, FORMAT_BFLOAT16):
            return FORMAT_BFLOAT16
        return FORMAT_FLOAT16 if ops.is_exact(values, size, FORMAT_FLOAT16) else FORMAT_FLOAT32


cdef class FloatWeights(Packed):
    """Packs [depth, columns] or [count, depth, columns]: floats of 32 or 16 bits, any strides."""

    def __init__(self, array, int64_t taps=1, bint may_narrow=True, bint bfloat16=False):
        cdef cnp.ndarray matrices = np.array(array, copy=False, ndmin=3)
        if matrices.ndim != 3 or taps < 1 or matrices.shape[1] % taps:
            raise ValueError(f"cannot pack weights of shape {array.shape} with {taps} taps")
        self.count = matrices.shape[0]
        self.matrix = layout(matrices.shape[1], matrices.shape[2])
        self.matrix.bfloat16 = bfloat16
        if bfloat16:
            self.matrix.width = max(self.matrix.width, ops.lanes)
        elif may_narrow:
            self.matrix.format = narrowest_format(matrices)
        if self.matrix.format != FORMAT_FLOAT32:
            self.matrix.width = ops.lanes * ops.max_vectors
        self.storage = Storage(checked_product(self.count, packed_size(&self.matrix))
                               + self.spare_bytes())
        self.matrix.data = self.storage.data
        if self.matrix.format != FORMAT_FLOAT32 and matrices.itemsize == 2:
            copy_halves(self, matrices.view(np.uint16), taps)
        elif matrices.size:
            pack_floats(self, np.require(matrices, "f4", "A"), taps)

    cdef int64_t spare_bytes(self) noexcept:
        return 0

    cdef void on_packed(self, int64_t index, float *values) noexcept nogil:
        pass

    def layout(self):
        cdef Matrix m = self.matrix
        return self.count, m.depth, m.columns, m.width, m.format, m.bfloat16

    def adopt(self, layout, Storage storage not None):
        cdef Matrix *m = &self.matrix
        self.count, m.depth, m.columns, m.width, m.format, m.bfloat16 = layout
        self.storage, m.data = storage, storage.data


cdef copy_halves(FloatWeights weights, halves, int64_t taps):
    cdef Matrix m = weights.matrix
    shape = weights.count, panel_count(&m), taps, m.depth // taps, m.width
    memory = np.frombuffer(weights.storage, np.uint16, weights.count * packed_size(&m) // 2)
    memory = memory.reshape(weights.count, -1)
    panels = memory[:, :panel_count(&m) * m.depth * m.width].reshape(shape)
    by_tap = halves.reshape(weights.count, -1, taps, m.columns).swapaxes(1, 2)
    cdef cnp.ndarray wide = np.empty(m.depth * m.width, np.float32)
    cdef int64_t index
    panels[:, panel_count(&m) - 1] = 0
    for index in range(panel_count(&m)):
        columns = by_tap[..., index * m.width:(index + 1) * m.width]
        panels[:, index, :, :, :columns.shape[3]] = columns
        if weights.spare_bytes():
            with nogil:
                ops.widen(<float *>wide.data, <const uint16_t *>weights_at(&m, index, 0),
                          m.depth * m.width, <Format>m.format)
                weights.on_packed(index, <float *>wide.data)


cdef pack_floats(FloatWeights weights, cnp.ndarray matrices, int64_t taps):
    cdef Matrix matrix = weights.matrix, panel
    cdef int64_t k_stride = matrices.strides[1] // 4, n_stride = matrices.strides[2] // 4
    cdef int64_t group, index
    cdef bint narrows = matrix.format != FORMAT_FLOAT32
    cdef cnp.ndarray wide = np.empty(narrows * matrix.depth * matrix.width, np.float32)
    cdef const float *source
    cdef float *values
    with nogil:
        for group in range(weights.count):
            source = <const float *>(matrices.data + group * matrices.strides[0])
            for index in range(panel_count(&matrix)):
                panel = panels_of(&matrix, index, index + 1)
                values = <float *>(<void *>wide.data if narrows else panel.data)
                ops.pack(values, stored_width(&matrix, panel.columns),
                         source + index * matrix.width * n_stride, k_stride, n_stride, matrix.depth,
                         panel.columns, taps)
                if narrows:
                    ops.narrow(<uint16_t *>panel.data, values, matrix.depth * matrix.width,
                               <Format>matrix.format)
                if group == 0:
                    weights.on_packed(index, values)
            matrix.data = <char *>matrix.data + packed_size(&matrix)


cdef void round_to_bfloat16(void *to, const float *values, int64_t count) noexcept nogil:
    bfloat16_ops.round(<uint16_t *>to, values, count)


# Multiplying

cdef Product product(const float *a, int64_t a_stride, int64_t rows, const Matrix *b, float *c,
                     int64_t c_stride) noexcept nogil:
    return Product(a, a_stride, rows, b[0], c, c_stride, NULL, NULL, NULL, 0, NULL, NULL, 1, 1, 0,
                   NULL, NULL, NULL, False)


cdef int64_t scratch_size(const Matrix *b, int64_t rows, int threads) noexcept nogil:
    return threads * b.driver_scratch(b, rows) if b.driver_scratch != NULL else 0


cdef struct Schedule:
    const Product *product
    Tiling tiling
    int64_t tap_depth
    int64_t slab  # how much of the depth is taken through all of a piece's panels at a time
    bint resident  # the weights stay in the L2 cache, so it is rows that are fetched ahead


cdef inline int64_t even_part(int64_t total, int64_t limit) noexcept nogil:
    """The size of the fewest equal parts that are within the limit."""
    return total if total <= limit else ceil_div(total, ceil_div(total, limit))


cdef Schedule schedule(const Product *p, int threads) noexcept nogil:
    """Chooses what stays in the L2 cache. With 1 MB of it:

    [3136, 64] times [64, 256]: the weights (64 KB) stay, and blocks of 24 rows pass.
    [197, 768] times [768, 3072]: each of 2 blocks of rows (300 KB) stays while the weights pass.
    [197, 3072] times [3072, 768]: 2 blocks again, as lower ones would wait for their weights. They
    fit only with the depth cut into 3 slabs of 1024.
    """
    cdef Schedule t
    t.product, t.tap_depth, t.slab, t.resident = p, p.b.depth // p.taps, p.b.depth, False
    cdef int64_t panels = panel_count(&p.b), rows = min(p.rows, MAX_ROWS), most
    cdef int64_t row_floats = p.groups * (t.tap_depth + 2 * p.b.columns)
    cdef bint many_rows = (p.first_row + p.rows) * row_floats > 2 * STREAMED_FLOATS
    if p.upcoming != NULL:
        t.resident = True
    elif many_rows and p.groups * p.b.depth * p.b.columns <= RESIDENT_FLOATS:
        t.resident = True
        rows = min(rows, max(STREAMED_FLOATS // row_floats // ROW_STEP, 1) * ROW_STEP)
    if p.locate != NULL:
        most = min(TABLE_ENTRIES // p.taps, A_FLOATS // (t.tap_depth + 1))
        rows = min(rows, max(most, 2 * ROW_STEP))
        t.slab = t.tap_depth * even_part(
            p.taps, TABLE_ENTRIES // ((MAX_ROWS if p.deterministic else rows) + ROW_STEP)
        )
    elif p.deterministic:
        t.slab = round_up(even_part(t.slab, A_FLOATS // MIN_ROWS), 16)
        rows = min(rows, A_FLOATS // (t.slab + 1))
    elif panels > 1 and rows * t.slab > A_FLOATS:
        # Fewer rows first: cutting the depth sends the sums through memory.
        rows = even_part(p.rows, min(rows, max(A_FLOATS // t.slab, MIN_ROWS) * 9 // 8))
        t.slab = round_up(even_part(t.slab, A_FLOATS * 5 // 4 // rows), 16)
    t.tiling = Tiling(p.rows, ops.tile_rows, ceil_div(p.rows, rows), p.groups, panels, 1)
    if threads > 1:
        share_work(&t, threads)
    cdef bint small_blocks = t.resident and (threads <= 2 or p.rows >= 8 * ROW_STEP * threads)
    if small_blocks or p.rows >= 4 * ROW_STEP * t.tiling.row_blocks:
        t.tiling.row_step = ROW_STEP
    return t


cdef void share_work(Schedule *t, int threads) noexcept nogil:
    cdef const Product *p = t.product
    cdef Tiling *cut = &t.tiling
    # Few rows take as long as the weights take to arrive.
    cdef double work = <double>max(p.rows, 8) * p.b.depth * max(p.b.columns, 8) * p.groups
    cdef int64_t tasks = task_count(work, threads, MIN_TASK_MULTIPLY_ADDS, MIN_TASK_MULTIPLY_ADDS)
    if tasks < 2:
        return
    if has_too_few_rows(cut, ops.tile_rows, threads) and tasks >= threads:
        share_items(cut, threads, 8)
        share_pieces(cut, cut.panels)
        return
    tasks = ceil_div(round_up(tasks, threads), p.groups)
    # Threads that share out rows each read all the weights, and the other way round.
    if 2 * p.rows >= p.b.columns * min(p.taps, 3) or cut.panels < min(threads, tasks):
        cut.row_blocks = max(cut.row_blocks, min(tasks, ceil_div(p.rows, 2 * ROW_STEP)))
        cut.row_blocks = min(round_up(cut.row_blocks, threads), ceil_div(p.rows, ops.tile_rows))
        if cut.row_blocks >= threads:
            share_pieces(cut, 1)
            return
    cdef int64_t runs = ceil_div(tasks, cut.row_blocks)
    if cut.panels < 4 * runs and t.slab >= p.b.depth:
        runs = cut.panels  # runs this short would be uneven
    share_pieces(cut, runs)


cdef struct Workspace:
    const float *table[TABLE_ENTRIES]
    float *widened
    int64_t widened_floats


cdef void run_task(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Schedule *t = <Schedule *>context
    cdef Piece piece = start_task(&t.tiling, task)
    cdef Workspace space
    cdef float small[WIDENED_FLOATS + 16]
    cdef void *large = NULL
    # Many rows gain more from long blocks than from having the widened weights in the L1 cache.
    if (t.product.b.format != FORMAT_FLOAT32 and not t.product.deterministic
            and t.tiling.rows > 2 * ROW_STEP * t.tiling.row_blocks):
        large = malloc(4 * BLOCK_FLOATS + 64)
    space.widened = <float *>round_up(<int64_t>(large if large != NULL else <void *>&small[0]), 64)
    space.widened_floats = BLOCK_FLOATS if large != NULL else WIDENED_FLOATS
    while next_piece(&t.tiling, &piece):
        run_piece(t, &piece, &space)
    free(large)


cdef void run_piece(const Schedule *t, const Piece *piece, Workspace *space) noexcept nogil:
    cdef const Product *p = t.product
    cdef int64_t row = piece.row, rows = piece.rows, group = piece.group
    cdef int64_t first = piece.first_panel, last = piece.end_panel, panels = t.tiling.panels
    cdef int64_t begin = 0, end, index
    cdef const float **table = space.table
    cdef Matrix matrix = p.b, part
    cdef Panel panel
    cdef Lookahead ahead
    cdef const char *upcoming
    matrix.data = <char *>matrix.data + group * packed_size(&matrix)
    panel.rows, panel.a_stride, panel.c_stride = rows, p.a_stride, p.c_stride
    panel.ahead, panel.is_cold, ahead.count, ahead.pace = &ahead, not t.resident, 0, 0
    panel.in_order, panel.has_streams = p.deterministic, STREAMS_PAY and not p.deterministic
    while True:
        end = min(begin + t.slab, p.b.depth)
        if p.locate != NULL and end > begin:
            p.locate(p.locator_context, table, p.first_row + row, rows, begin // t.tap_depth,
                     (end - begin) // t.tap_depth)
        if t.resident and begin == 0 and group == 0 and end > 0:
            fetch_next_rows(t, &ahead, table, row, rows, (last - first) * rows * p.b.depth)
        for index in range(first, last):
            part = panels_of(&matrix, index, index + 1)
            if index + 1 < last or (end == p.b.depth and index + 1 < panels):
                upcoming = weights_at(&matrix, index + 1, begin if index + 1 < last else 0)
            elif end < p.b.depth:
                upcoming = weights_at(&matrix, first, end)
            elif p.next_weights != NULL:
                upcoming = <const char *>p.next_weights
            elif row + rows < p.rows and p.groups == 1:
                upcoming = <const char *>matrix.data
            else:
                upcoming = <const char *>matrix.data + packed_size(&matrix)
            run_panel(t, &panel, &part, space, group, row,
                      group * matrix.columns + index * matrix.width, begin, end, upcoming)
        begin = end
        if begin >= p.b.depth:
            return


cdef void fetch_next_rows(const Schedule *t, Lookahead *ahead, const float **table, int64_t row,
                          int64_t rows, int64_t work) noexcept nogil:
    cdef const Product *p = t.product
    fetch_rows(ahead, p, row + rows, rows, work)
    if p.locate != NULL and p.a_stride:  # the last tap is the one that meets each pixel first
        look_ahead(ahead, table[t.slab // t.tap_depth * rows - 1], rows * p.a_stride, work)


cdef void fetch_rows(Lookahead *ahead, const Product *p, int64_t row, int64_t rows,
                     int64_t work) noexcept nogil:
    cdef const float *residual = p.addend
    cdef int i
    if p.upcoming != NULL:
        for i in range(p.upcoming.count if row >= p.rows else 0):
            look_ahead(ahead, p.upcoming.next[i], p.upcoming.left[i] // 4, work)
        return
    if p.epilogue != NULL and p.epilogue.residual != NULL:
        residual = p.epilogue.residual + p.first_row * p.c_stride
    look_ahead(ahead, p.c + row * p.c_stride, rows * p.c_stride, work)
    if residual != NULL and residual != p.c:
        look_ahead(ahead, residual + row * p.c_stride, rows * p.c_stride, work)
    if p.locate == NULL:
        look_ahead(ahead, p.a + row * p.a_stride, rows * p.a_stride, work)


cdef const char *weights_at(const Matrix *matrix, int64_t index, int64_t k) noexcept nogil:
    cdef Matrix part = panels_of(matrix, index, index + 1)
    return <const char *>part.data + k * stored_width(&part, part.columns) * element_bytes(&part)


cdef void run_panel(const Schedule *t, Panel *panel, const Matrix *part, Workspace *space,
                    int64_t group, int64_t row, int64_t column, int64_t begin, int64_t end,
                    const char *upcoming) noexcept nogil:
    """Takes one panel from `begin` to `end` of the depth, in blocks that stay close to the core."""
    cdef const Product *p = t.product
    cdef const Epilogue *epilogue = p.epilogue
    cdef float *widened = space.widened
    cdef int64_t width = stored_width(part, part.columns), row_bytes = width * element_bytes(part)
    cdef bint whole = round_up(part.columns, ops.lanes) == width
    cdef bint widens = part.format != FORMAT_FLOAT32 and (panel.rows > ops.tile_rows or not whole)
    cdef bint is_short = widens or (p.deterministic and part.format != FORMAT_FLOAT32)
    cdef int64_t limit = (space.widened_floats if is_short else BLOCK_FLOATS) // width
    cdef int64_t k = begin, length, within, i
    panel.columns, panel.scales = part.columns, part.scales
    while True:
        if p.locate == NULL or end == 0:
            panel.table, panel.a = NULL, p.a + row * p.a_stride + group * p.group_step + k
            panel.taps, panel.depth = 1, even_part(end - k, limit)
        else:
            within = k % t.tap_depth
            panel.table = space.table + (k - begin) // t.tap_depth * panel.rows
            panel.a_offset = group * p.group_step + within
            panel.depth = even_part(t.tap_depth - within, limit)
            panel.taps = 1 if t.tap_depth > limit else even_part((end - k) // t.tap_depth,
                                                                 limit // t.tap_depth)
        length = panel.taps * panel.depth
        panel.b, panel.format = <const char *>part.data + k * row_bytes, <Format>part.format
        if not t.resident:
            panel.ahead.count, panel.ahead.pace = 0, 0
            if (p.locate == NULL and row + panel.rows < p.rows and length == p.a_stride
                    and column + part.columns == p.b.columns):  # the rows' last panel
                look_ahead(panel.ahead, panel.a + panel.rows * length, panel.rows * length,
                           panel.rows * length)
            look_ahead(panel.ahead, <const char *>panel.b + length * row_bytes if k + length < end
                       else upcoming, length * row_bytes // 4, length * panel.rows)
        if widens:
            if whole:
                ops.widen(widened, <const uint16_t *>panel.b, length * width, panel.format)
            else:
                within = round_up(part.columns, ops.lanes)
                for i in range(length):
                    ops.widen(widened + i * within, <const uint16_t *>panel.b + i * width, within,
                              panel.format)
            panel.b, panel.format = widened, FORMAT_FLOAT32

        aim_panel(panel, p, row, column, k, k + length)
        k += length
        if part.bfloat16:
            bfloat16_ops.panel(panel)
        elif part.width == 1:
            ops.column(panel)
        else:
            ops.panel(panel)
        if k >= end:
            break
    if k == part.depth and epilogue != NULL and epilogue.rest != NULL:
        epilogue.rest(epilogue, panel.c, p.c_stride, p.first_row + row, panel.rows, column,
                      panel.columns)


cdef void aim_panel(Panel *panel, const Product *p, int64_t row, int64_t column, int64_t begin,
                    int64_t end) noexcept nogil:
    cdef int64_t offset = row * p.c_stride + column
    panel.c = p.c + offset
    panel.bias, panel.addend, panel.low, panel.high = NULL, panel.c, -INFINITY, INFINITY
    if begin == 0:
        panel.bias = p.bias + column if p.bias != NULL else NULL
        panel.addend = p.addend + offset if p.addend != NULL else NULL
        if p.epilogue != NULL and p.epilogue.residual != NULL:
            panel.addend = p.epilogue.residual + p.first_row * p.c_stride + offset
    if end == p.b.depth and p.epilogue != NULL:
        panel.low, panel.high = p.epilogue.low, p.epilogue.high


cdef void run_plain_panel(const Panel *panel) noexcept nogil:
    ops.panel(panel)


cdef void run_column(const Panel *panel) noexcept nogil:
    ops.column(panel)


cdef void multiply(const Call *call, const Product *p) noexcept nogil:
    cdef Product ordered
    if p.rows == 0 or p.b.columns == 0:
        return
    if call != NULL and call.frame.deterministic and not p.deterministic:
        ordered = p[0]
        ordered.deterministic, p = True, &ordered
    if p.b.driver != NULL:
        p.b.driver(call, p)
    else:
        multiply_plainly(call, p)


cdef void multiply_alone(const Product *p) noexcept nogil:
    multiply(NULL, p)


cdef void multiply_plainly(const Call *call, const Product *p) noexcept nogil:
    cdef Schedule t = schedule(p, call.threads if call != NULL else 1)
    if t.tiling.tasks == 1 or call == NULL:
        run_task(&t, 0, 0)
    else:
        parallel_for(call, t.tiling.tasks, run_task, &t)


cdef void multiply_series(const float *a, int64_t a_stride, int64_t a_step, int64_t rows,
                          const Matrix *b, float *c, int64_t c_step, int64_t count,
                          Lookahead *ahead, bint is_cold, bint in_order=False) noexcept nogil:
    cdef int64_t index, width = stored_width(b, b.columns), size = b.depth * width
    cdef int ranges
    cdef float pace = ahead.pace
    cdef Panel panel
    panel.table, panel.scales, panel.bias, panel.addend = NULL, NULL, NULL, NULL
    panel.in_order, panel.has_streams = in_order, STREAMS_PAY and not in_order
    panel.a_stride, panel.taps, panel.depth, panel.rows = a_stride, 1, b.depth, rows
    panel.format, panel.columns, panel.c_stride = FORMAT_FLOAT32, width, b.width
    panel.low, panel.high, panel.ahead, panel.is_cold = -INFINITY, INFINITY, ahead, is_cold
    for index in range(count):
        panel.a, panel.c = a + index * a_step, c + index * c_step
        panel.b, ranges = <const float *>b.data + index * size, ahead.count
        if is_cold:
            look_ahead(ahead, <const float *>panel.b + size, size, rows * b.depth)
        ops.panel(&panel)
        ahead.count, ahead.pace = min(ahead.count, ranges), pace
