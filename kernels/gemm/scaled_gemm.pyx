# distutils: sources = kernels/native/micro/scaled_gemm.c
"""Packing, cache blocking and threading of products that round floats to int16 or int8.

A task rounds its own block of rows, into memory that stays in the L2 cache while the panels pass.
A convolution's rows are gathered from their taps on the way, so each output has scales of its own.
"""

from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport int16_t, uint32_t, uintptr_t

from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Panel, Product, aim_panel, fetch_rows, l2_cache_bytes, layout as float_layout,
    look_ahead, pack,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, Tiling, next_piece, share_items, start_task, task_count, tiling,
)
from ortpy._kernels.runtime.core cimport (
    Call, Epilogue, Isa, Storage, active_isa, ceil_div, checked_product,
    parallel_for, round_up,
)

import numpy as np


cdef extern from "micro/scaled_gemm.h" nogil:
    enum:
        ROTATED, LONGEST_BLOCK, WIDEST_LANES

    ctypedef struct RowBlock:
        const float *a
        const float **table
        int64_t a_stride, a_offset, piece, skipped, rows, length, word_stride
        const float *factors
        int32_t *words
        float *scales

    ctypedef struct ScaledPanel:
        const int32_t *a
        const int32_t *b
        const float *row_scales
        const float *column_scales
        int64_t a_stride, scale_stride, words, block_words, rows, c_stride
        bint has_infinities, is_cold
        int columns
        float *c
        const float *bias
        const float *addend
        float low, high
        Lookahead *ahead

    ctypedef struct FloatPanel:
        float *values
        int64_t depth, block
        int width

    ctypedef struct ScaledKernels:
        int (*quantise_rows)(const RowBlock *) noexcept nogil
        void (*multiply)(const ScaledPanel *) noexcept nogil
        void (*quantise_weights)(const FloatPanel *, const float *, int32_t *,
                                 float *) noexcept nogil

    ctypedef struct ScaledGemmOps:
        int lanes, max_vectors, tile_rows, int16_gains, int8_gains
        int (*add_energies)(const FloatPanel *, float *) noexcept nogil
        ScaledKernels int16, int8

    const float HEADROOM
    int64_t scaled_words(int64_t values, int bits)
    int64_t scaled_panel_rows(int64_t depth, int64_t block, int bits)
    const ScaledGemmOps *scaled_gemm_for(Isa isa)


cdef const ScaledGemmOps *ops = scaled_gemm_for(active_isa())

# The widths that multiply faster than float32 on this CPU.
GAINFUL_BITS = frozenset([16] * ops.int16_gains + [8] * ops.int8_gains)

cdef enum:
    TABLE_ENTRIES = 2048
    MAX_ROWS = 240
    ROW_STEP = 48  # a multiple of the tile's height and of the rows that are rounded together
    MAX_SLAB_WORDS = 768
    STACK_WORDS = 8192  # holds a tile's rows of the longest slab
    LEAST_TASK_PRODUCTS = 150_000  # of words
    AMPLE_TASK_PRODUCTS = 100_000_000  # high, because tasks that share rows each round them

cdef float SMALLEST_FACTOR = 2.0 ** -40
# Ratios between the sizes of rows of weights. Training leaves the first, and its larger rows meet
# larger activations too, so that evening them out would only harm.
cdef float NATURAL_SPREAD = 8, OUTLYING_SPREAD = 16

# Shares of the L2 cache, in words.
cdef int64_t L2_WORDS = l2_cache_bytes() // 4
cdef int64_t ROWS_WORDS = L2_WORDS * 3 // 8  # a block of rows, which stays while the panels pass
cdef int64_t RESIDENT_WORDS = L2_WORDS // 2  # weights that stay while the rows pass
cdef int64_t STREAMED_WORDS = L2_WORDS // 10  # and the rows that pass at one time


cdef inline const ScaledKernels *kernels_of(const ScaledMatrix *matrix) noexcept nogil:
    return &ops.int16 if matrix.bits == 16 else &ops.int8


cdef inline int64_t panel_count(const ScaledMatrix *matrix) noexcept nogil:
    return ceil_div(matrix.columns, matrix.width)


cdef inline int64_t stored_width(const ScaledMatrix *matrix) noexcept nogil:
    return round_up(matrix.columns, ops.lanes)


cdef ScaledMatrix scaled_part(const ScaledMatrix *matrix, int64_t group, int64_t first_panel,
                              int64_t end_panel) noexcept nogil:
    cdef ScaledMatrix part = matrix[0]
    part.factors += group * part.group_step
    part.panels += group * part.group_step + first_panel * part.width * part.panel_rows
    part.columns = min(end_panel * part.width, part.columns) - first_panel * part.width
    return part


# Packing

cdef class ScaledWeights(FloatWeights):
    """Packs [depth, columns] or [count, depth, columns], as FloatWeights does, in 16 or 8 bits.

    Weights with outlying rows take 16 bits in place of 8. Those that are not finite, or huge, stay
    floats.
    """

    def __init__(self, array, int bits, int64_t taps=1):
        matrices = np.require(np.array(array, copy=False, ndmin=3), "f4", "A")
        if matrices.ndim != 3 or taps < 1 or matrices.shape[1] % taps or bits not in (8, 16):
            raise ValueError(f"cannot pack weights of shape {array.shape} in {bits} bits")
        k_stride, n_stride = matrices.strides[1] // 4, matrices.strides[2] // 4
        widths = [bits, 16] if bits == 8 and 16 in GAINFUL_BITS else [bits]
        for bits in widths if matrices.size else ():
            self.reserve(len(matrices), matrices.shape[1], matrices.shape[2], bits)
            for index, matrix in enumerate(matrices):
                if not self.fill(index, floats_of(matrix), k_stride, n_stride, taps):
                    break
            else:
                return
        self.scaled.bits = 0
        super().__init__(matrices, taps, may_narrow=False)

    @property
    def bits(self):
        """0 if the weights are floats after all."""
        return self.scaled.bits

    def layout(self):
        if self.scaled.bits == 0:
            return 0, super().layout()
        return self.scaled.bits, (self.count, self.scaled.depth, self.scaled.columns)

    def adopt(self, layout, Storage storage not None):
        bits, sizes = layout
        if bits == 0:
            return super().adopt(sizes, storage)
        describe(self, sizes[0], sizes[1], sizes[2], bits)
        place(self, storage)

    cdef int reserve(self, int64_t count, int64_t depth, int64_t columns, int bits) except -1:
        describe(self, count, depth, columns, bits)
        return place(self, Storage(checked_product(count, 4 * self.scaled.group_step)))

    cdef bint fill(self, int64_t index, const float *source, int64_t k_stride, int64_t n_stride,
                   int64_t taps) except -1:
        cdef ScaledMatrix matrix = scaled_part(&self.scaled, index, 0, panel_count(&self.scaled))
        room = np.empty((matrix.width + 1, factor_count(matrix.depth)), "f4")
        cdef float *space = floats_of(room)
        with nogil:
            return pack_scaled(&matrix, source, k_stride, n_stride, taps, space)


cdef float *floats_of(array) except? NULL:
    return <float *><uintptr_t>array.__array_interface__["data"][0]


cdef inline int64_t factor_count(int64_t depth) noexcept nogil:
    return round_up(depth, ROTATED) + WIDEST_LANES


cdef int describe(ScaledWeights weights, int64_t count, int64_t depth, int64_t columns,
                  int bits) except -1:
    cdef ScaledMatrix *m = &weights.scaled
    weights.count, weights.matrix = count, float_layout(depth, max(columns, 2))
    weights.matrix.columns, weights.matrix.data, weights.matrix.driver = columns, m, drive
    weights.matrix.driver_scratch = worker_bytes
    m.depth, m.columns, m.bits, m.width = depth, columns, bits, weights.matrix.width
    # Blocks of about 64 words, after which scaling costs 3%.
    cdef int64_t blocks = (scaled_words(depth, bits) + 32) // 64
    blocks = max(blocks, ceil_div(depth, LONGEST_BLOCK))
    m.block = round_up(ceil_div(depth, blocks), ROTATED)
    m.panel_rows = 1 + scaled_panel_rows(depth, m.block, bits)
    m.group_step = factor_count(depth) + round_up(m.panel_rows * stored_width(m), WIDEST_LANES)
    m.slab = slab_of(m)
    # An odd number of cache lines, so that a tile's rows fall in different sets.
    m.row_stride = (ceil_div(scaled_words(m.slab, bits), WIDEST_LANES) | 1) * WIDEST_LANES
    return 0


cdef int place(ScaledWeights weights, Storage storage) except -1:
    weights.storage, weights.scaled.factors = storage, <float *>storage.data
    weights.scaled.panels = <int32_t *>storage.data + factor_count(weights.scaled.depth)
    return 0


cdef FloatPanel read_panel(const ScaledMatrix *matrix, int64_t index, const float *source,
                           int64_t k_stride, int64_t n_stride, int64_t taps,
                           float *values) noexcept nogil:
    cdef ScaledMatrix part = scaled_part(matrix, 0, index, index + 1)
    cdef Matrix floats = float_layout(part.depth, part.width)
    floats.data, floats.columns = values, part.columns
    pack(&floats, source + index * part.width * n_stride, k_stride, n_stride, taps)
    return FloatPanel(values, part.depth, part.block, stored_width(&part))


cdef bint pack_scaled(const ScaledMatrix *matrix, const float *source, int64_t k_stride,
                      int64_t n_stride, int64_t taps, float *space) noexcept nogil:
    """Reads the source twice, a panel at a time: for the factors, then to round it."""
    cdef float *divisors = space
    cdef float *values = space + factor_count(matrix.depth)
    cdef FloatPanel panel
    cdef int32_t *words
    cdef int64_t index
    for index in range(factor_count(matrix.depth)):
        divisors[index] = matrix.factors[index] = 0
    for index in range(panel_count(matrix)):
        panel = read_panel(matrix, index, source, k_stride, n_stride, taps, values)
        if not ops.add_energies(&panel, divisors):
            return False
    if choose_factors(matrix, divisors) and matrix.bits == 8:
        return False
    for index in range(panel_count(matrix)):
        panel = read_panel(matrix, index, source, k_stride, n_stride, taps, values)
        words = scaled_part(matrix, 0, index, index + 1).panels
        kernels_of(matrix).quantise_weights(&panel, divisors, words + panel.width, <float *>words)
    return True


cdef bint choose_factors(const ScaledMatrix *matrix, float *energies) noexcept nogil:
    """Turns the rows' energies into their divisors. True if a few rows dwarf most of the others.

    No factor exceeds 1, so nothing overflows.
    """
    cdef float most = SMALLEST_FACTOR, size
    cdef uint32_t state = 1
    cdef int64_t k, dwarfed = 0
    for k in range(matrix.depth):
        most = max(most, energies[k])
    for k in range(matrix.depth):
        size = sqrtf(energies[k] / most)
        dwarfed += size * OUTLYING_SPREAD < 1
        matrix.factors[k] = energies[k] = min(max(size * NATURAL_SPREAD, SMALLEST_FACTOR), 1.0)
        if matrix.bits == 8:
            # Scrambled signs keep the rotation from gathering the mean of a row into one value.
            state = state * 1664525U + 1013904223U
            energies[k] *= -1 if state >> 31 else 1
            matrix.factors[k] = energies[k] / ROTATED  # two transforms multiply by that
    return 2 * dwarfed > matrix.depth


cdef void unpack(const ScaledMatrix *matrix, float *values) noexcept nogil:
    cdef int64_t index, k, n, width
    cdef ScaledMatrix part
    cdef const int16_t *row
    cdef float *target
    for index in range(panel_count(matrix)):
        part = scaled_part(matrix, 0, index, index + 1)
        width = stored_width(&part)
        for k in range(part.depth):
            row = <int16_t *>(part.panels + (1 + k // 2) * width) + k % 2
            target = values + k * stored_width(matrix) + index * part.width
            for n in range(width):
                target[n] = row[2 * n] * (<float *>part.panels)[n] * (part.factors[k] / HEADROOM)


# Rounding the rows

cdef inline int64_t scale_stride(int64_t rows) noexcept nogil:
    return round_up(rows, WIDEST_LANES)


cdef int64_t scale_count(const ScaledMatrix *matrix, int64_t rows, int64_t depth) noexcept nogil:
    return ceil_div(depth, matrix.block) * scale_stride(rows)


cdef inline void aim(RowBlock *block, const ScaledMatrix *matrix, const ScaledRows *rows,
                     int64_t row, int64_t index) noexcept nogil:
    """At block `index` of the rows' part of the depth, from their row `row` on."""
    cdef int64_t k = rows.begin + index * matrix.block
    block.length, block.factors = min(matrix.block, rows.end - k), matrix.factors + k
    block.words = rows.words + row * rows.stride + scaled_words(index * matrix.block, matrix.bits)
    block.word_stride = rows.stride
    block.scales = rows.scales + index * scale_stride(rows.rows) + row


cdef void quantise_rows(const ScaledMatrix *matrix, const float *a, int64_t a_stride,
                        ScaledRows *rows) noexcept nogil:
    cdef RowBlock block
    cdef int64_t row = 0, index, k
    block.table, block.a_stride, block.skipped, rows.has_infinities = NULL, a_stride, 0, False
    while row < rows.rows:
        # Long rows go a few at a time, so that memory sees each read from one end to the other.
        block.rows = rows.rows - row
        if rows.end - rows.begin > matrix.block:
            block.rows = min(block.rows, <int64_t>WIDEST_LANES)
        index, k = 0, rows.begin
        while k < rows.end:
            aim(&block, matrix, rows, row, index)
            block.a = a + row * a_stride + k
            rows.has_infinities |= kernels_of(matrix).quantise_rows(&block)
            index, k = index + 1, k + matrix.block
        row += block.rows


cdef const float *quantise_located_rows(const Product *p, const ScaledMatrix *matrix, int64_t group,
                                        int64_t first_row, ScaledRows *rows) noexcept nogil:
    """Returns where the last piece of the last row lies."""
    cdef const float *table[TABLE_ENTRIES + WIDEST_LANES * LONGEST_BLOCK]
    cdef RowBlock block
    cdef int64_t piece = matrix.depth // p.taps, row = 0, index, k, tap, taps = 1
    cdef int64_t most = max(TABLE_ENTRIES // (matrix.block // piece + 2) // WIDEST_LANES, 1)
    block.table, block.piece, block.a_offset = table, piece, group * p.group_step
    rows.has_infinities = False
    while row < rows.rows:
        block.rows = min(rows.rows - row, most * WIDEST_LANES)
        for index in range(ceil_div(rows.end - rows.begin, matrix.block)):
            aim(&block, matrix, rows, row, index)
            k = rows.begin + index * matrix.block
            tap, block.skipped = k // piece, k % piece
            taps = ceil_div(block.skipped + block.length, piece)
            p.locate(p.locator_context, table, p.first_row + first_row + row, block.rows, tap, taps)
            rows.has_infinities |= kernels_of(matrix).quantise_rows(&block)
        row += block.rows
    return table[taps * block.rows - 1]


# Multiplying

cdef inline const int32_t *weights_from(const ScaledMatrix *part, int64_t k) noexcept nogil:
    """Of a matrix of one panel, where `k` starts a block."""
    if k == 0:
        return part.panels + stored_width(part)
    return part.panels + (1 + scaled_panel_rows(k, part.block, part.bits)) * stored_width(part)


cdef inline void start_panel(ScaledPanel *panel, const ScaledMatrix *part,
                             const ScaledRows *rows) noexcept nogil:
    panel.a, panel.a_stride, panel.rows = rows.words, rows.stride, rows.rows
    panel.row_scales, panel.scale_stride = rows.scales, scale_stride(rows.rows)
    panel.words = scaled_words(rows.end - rows.begin, part.bits)
    panel.block_words = scaled_words(part.block, part.bits)
    panel.has_infinities, panel.columns = rows.has_infinities, part.columns
    panel.b, panel.column_scales = weights_from(part, rows.begin), <float *>part.panels
    panel.bias, panel.addend, panel.low, panel.high = NULL, NULL, -INFINITY, INFINITY


cdef inline void run_panel(const ScaledMatrix *part, ScaledPanel *panel,
                           const void *upcoming) noexcept nogil:
    cdef int ranges = panel.ahead.count
    cdef float pace = panel.ahead.pace
    if upcoming != NULL:
        look_ahead(panel.ahead, upcoming, (panel.words + 2) * part.width, panel.rows * panel.words)
    kernels_of(part).multiply(panel)
    panel.ahead.count, panel.ahead.pace = min(panel.ahead.count, ranges), pace


cdef void multiply_panel(const ScaledMatrix *matrix, const ScaledRows *rows, float *c,
                         int64_t c_stride, Lookahead *ahead, const void *upcoming) noexcept nogil:
    cdef ScaledPanel panel
    start_panel(&panel, matrix, rows)
    panel.c, panel.c_stride, panel.ahead, panel.is_cold = c, c_stride, ahead, False
    run_panel(matrix, &panel, upcoming)


cdef struct Job:
    const Product *product
    const ScaledMatrix *b
    Tiling tiling
    bint resident  # the weights stay in the L2 cache, so it is rows that are fetched ahead


cdef inline int64_t slab_of(const ScaledMatrix *b) noexcept nogil:
    cdef int64_t most_words = min(<int64_t>MAX_SLAB_WORDS, L2_WORDS // 5 // b.width)
    cdef int64_t blocks = ceil_div(b.depth, b.block)
    cdef int64_t slabs = ceil_div(blocks, max(most_words // scaled_words(b.block, b.bits), 1))
    return min(ceil_div(blocks, slabs) * b.block, b.depth)


cdef inline int64_t most_rows(const ScaledMatrix *b) noexcept nogil:
    return max(min(ROWS_WORDS // b.row_stride, <int64_t>MAX_ROWS), <int64_t>ROW_STEP)


cdef inline int64_t room_for(const ScaledMatrix *b, int64_t rows) noexcept nogil:
    """In words, for rounded rows and their scales."""
    return rows * b.row_stride + scale_count(b, rows, b.slab)


cdef int64_t worker_bytes(const Matrix *matrix, int64_t rows) noexcept nogil:
    cdef const ScaledMatrix *b = <ScaledMatrix *>matrix.data
    return 4 * room_for(b, min(rows, most_rows(b)))


cdef void drive(const Call *call, const Product *p) noexcept nogil:
    """Runs on the call's threads or, without a call, on this one."""
    cdef Job job
    cdef const ScaledMatrix *b = <ScaledMatrix *>p.b.data
    job.product, job.b = p, b
    cdef int64_t row_words = p.groups * (b.depth // p.taps + 2 * b.columns)
    cdef int64_t rows = most_rows(b), step = ops.tile_rows
    job.resident = (p.groups * b.group_step <= RESIDENT_WORDS
                    and (p.first_row + p.rows) * row_words > 2 * STREAMED_WORDS)
    if job.resident:
        rows = min(rows, STREAMED_WORDS // (row_words + b.row_stride))
        step = ROW_STEP if rows >= ROW_STEP else ROW_STEP // 2
    job.tiling = tiling(p.rows, step, rows, p.groups, panel_count(b))
    if call == NULL or call.threads == 1:
        run_task(&job, 0, 0)
        return
    # Few rows take as long as the weights take to arrive.
    cdef double work = <double>max(p.rows, 8) * b.panel_rows * stored_width(b) * p.groups
    cdef int64_t tasks = task_count(work, call.threads, LEAST_TASK_PRODUCTS, AMPLE_TASK_PRODUCTS)
    share_items(&job.tiling, tasks, 8)
    parallel_for(call, job.tiling.tasks, run_task, &job)


cdef void run_task(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Product *p = job.product
    cdef int32_t on_stack[STACK_WORDS + WIDEST_LANES]
    cdef int64_t capacity = min(p.rows, most_rows(job.b)), row
    cdef ScaledRows rows
    if p.scratch != NULL:
        rows.words = <int32_t *>p.scratch + worker * room_for(job.b, capacity)
    else:
        rows.words = <int32_t *>round_up(<int64_t>&on_stack[0], 64)
        while room_for(job.b, capacity) > STACK_WORDS:
            capacity //= 2
    rows.scales, rows.stride = <float *>rows.words + capacity * job.b.row_stride, job.b.row_stride
    cdef Piece piece = start_task(&job.tiling, task)
    while next_piece(&job.tiling, &piece):
        row = piece.row
        while row < piece.row + piece.rows:
            rows.rows = min(capacity, piece.row + piece.rows - row)
            run_rows(job, &piece, row, &rows)
            row += rows.rows


cdef void run_rows(const Job *job, const Piece *piece, int64_t row,
                   ScaledRows *rows) noexcept nogil:
    cdef const Product *p = job.product
    cdef ScaledMatrix matrix = scaled_part(job.b, piece.group, 0, job.tiling.panels), part
    cdef const float *newest = NULL
    cdef const void *upcoming
    cdef ScaledPanel panel
    cdef Lookahead ahead
    cdef int64_t index, work
    panel.c_stride, panel.ahead, panel.is_cold = p.c_stride, &ahead, not job.resident
    ahead.count, ahead.pace, rows.end = 0, 0, 0
    while rows.end < matrix.depth:
        rows.begin, rows.end = rows.end, min(rows.end + matrix.slab, matrix.depth)
        if p.locate == NULL:
            quantise_rows(&matrix, p.a + row * p.a_stride + piece.group * p.group_step, p.a_stride,
                          rows)
        else:
            newest = quantise_located_rows(p, &matrix, piece.group, row, rows)
        if job.resident and rows.end == matrix.depth and piece.group == 0:
            work = piece.end_panel - piece.first_panel
            work *= rows.rows * scaled_words(rows.end - rows.begin, matrix.bits)
            fetch_rows(&ahead, p, row + rows.rows, rows.rows, work)
            if newest != NULL and p.a_stride:  # the last tap is the one that meets each pixel first
                look_ahead(&ahead, newest, rows.rows * p.a_stride, work)
        for index in range(piece.first_panel, piece.end_panel):
            part = scaled_part(&matrix, 0, index, index + 1)
            start_panel(&panel, &part, rows)
            if job.resident and row:
                upcoming = NULL
            else:
                upcoming = upcoming_weights(job, piece, index, rows)
            finish_panel(p, &part, &panel, rows, row,
                         piece.group * matrix.columns + index * part.width, upcoming)


cdef const void *upcoming_weights(const Job *job, const Piece *piece, int64_t index,
                                  const ScaledRows *rows) noexcept nogil:
    """What the task will multiply by after panel `index`; at the very end, what was packed next."""
    cdef int64_t group = piece.group, k = rows.begin
    index += 1
    if index == piece.end_panel and rows.end < job.b.depth:
        index, k = piece.first_panel, rows.end
    elif index == job.tiling.panels:
        index, k, group = 0, 0, group + 1
        if group == job.tiling.groups and piece.next_item < piece.end_item:
            group = 0
    elif index == piece.end_panel:
        k = 0
    cdef ScaledMatrix part = scaled_part(job.b, group, index, index + 1)
    return weights_from(&part, k) - stored_width(&part)


cdef inline void finish_panel(const Product *p, const ScaledMatrix *part, ScaledPanel *panel,
                              const ScaledRows *rows, int64_t row, int64_t column,
                              const void *upcoming) noexcept nogil:
    """Multiplies, with the bias in the first slab of the depth and the epilogue in the last."""
    cdef const Epilogue *epilogue = p.epilogue
    cdef Panel aimed
    aim_panel(&aimed, p, row, column, rows.begin, rows.end)
    panel.c, panel.bias, panel.addend = aimed.c, aimed.bias, aimed.addend
    panel.low, panel.high = aimed.low, aimed.high
    run_panel(part, panel, upcoming)
    if rows.end == part.depth and epilogue != NULL and epilogue.rest != NULL:
        epilogue.rest(epilogue, panel.c, p.c_stride, p.first_row + row, panel.rows, column,
                      panel.columns)
