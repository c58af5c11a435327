"""Winograd's convolution, with Winograd's inner product for the product at each point."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.conv.winograd cimport Points, Tiles, Winograd, WinogradWeights, point_factors
from ortpy._kernels.gemm.float_gemm cimport (
    FORMAT_FLOAT32, FloatWeights, Lookahead, Matrix, Panel, look_ahead, panel_count,
    run_plain_panel, stored_width, vector_lanes,
)
from ortpy._kernels.gemm.inner_product cimport (
    MAX_SLAB, MIN_ROWS, STAGED_STRIDE, ColumnBalance, InnerPanel, RowBalance, inner_product_ops,
    multiply_staged, usual_gain,
)
from ortpy._kernels.runtime.core cimport Storage, ceil_div, round_up

MAX_CHANNELS = MAX_SLAB  # of the input


# After the transformed filters, each point has the scales and the terms of all columns, and gains.
cdef inline int64_t balance_floats(const Matrix *direct, int64_t depth) noexcept nogil:
    return 2 * round_up(direct.columns, vector_lanes()) + round_up(depth, 16)


cdef inline ColumnBalance part_of(const void *weights, const Matrix *direct, int64_t depth,
                                  int64_t points, int64_t point, int64_t index) noexcept nogil:
    """One panel of one point."""
    cdef int64_t columns = round_up(direct.columns, vector_lanes()), column = index * direct.width
    cdef int64_t width = stored_width(direct, min(direct.width, direct.columns - column))
    cdef float *values = <float *>weights + (column * points + point * width) * depth
    cdef float *scales = <float *>weights + points * depth * columns
    scales += point * balance_floats(direct, depth)
    return ColumnBalance(values, depth, MAX_SLAB, width, scales + column,
                         scales + columns + column, scales + 2 * columns)


cdef class BalancedWinogradWeights(WinogradWeights):
    def __init__(self, FloatWeights direct not None, int taps, int form):
        cdef const Matrix *matrix = &direct.matrix
        cdef int64_t depth = matrix.depth // max(taps, 1), points = len(point_factors(form))
        cdef int64_t spare = 4 * points * balance_floats(matrix, depth), index, point
        cdef ColumnBalance part
        cdef bint is_finite = True
        if direct.count != 1 or not 0 < depth <= MAX_SLAB or matrix.columns < 2:
            raise ValueError("these filters cannot be balanced")
        super().__init__(direct, taps, form, spare)
        if self.storage.size == 0:
            return
        with nogil:
            memset(<char *>self.storage.data + self.storage.size - spare, 0, spare)
            for index in range(panel_count(matrix)):
                for point in range(points):
                    part = part_of(self.storage.data, matrix, depth, points, point, index)
                    is_finite = is_finite and inner_product_ops().balance_columns(&part)
        if not is_finite:  # the convolution stays direct
            self.storage = Storage(0)


cdef class BalancedWinograd(Winograd):
    """The spare room holds the staged rows, those of several points side by side; then balances."""

    def __init__(self, FloatWeights direct not None, int64_t taps,
                 BalancedWinogradWeights expected=None):
        super().__init__(direct, taps, expected)

    cdef int add_form(self, int form) except -1:
        cdef WinogradWeights weights = BalancedWinogradWeights(self.direct, self.taps, form)
        return self.keep(form, weights, weights.storage.data if weights.storage.size else NULL)

    cdef int64_t spare_floats(self, const Tiles *tiles) noexcept nogil:
        cdef int64_t points = tiles.points * tiles.points if tiles.is_square else tiles.points
        return (staged_floats(tiles, self.direct.matrix.depth // self.taps, points)
                + round_up(points * tiles.block * sizeof(RowBalance) // 4, 16))

    cdef void multiply(self, const Points *points, int64_t index, bint is_first,
                       Lookahead *ahead) noexcept nogil:
        cdef const Matrix *direct = &self.direct.matrix
        cdef const Tiles *tiles = points.tiles
        cdef int64_t depth = direct.depth // self.taps, abreast = points_abreast(depth), point
        cdef float *staged = <float *>points.spare
        cdef RowBalance *rows = <RowBalance *>(staged + staged_floats(tiles, depth, points.count))
        cdef float pace = ahead.pace
        cdef int ranges
        cdef ColumnBalance part
        cdef InnerPanel inner
        cdef Panel *panel = &inner.panel
        memset(panel, 0, sizeof(Panel))
        panel.taps, panel.depth, panel.rows, panel.c_stride = 1, depth, points.rows, direct.width
        panel.format, panel.low, panel.high = FORMAT_FLOAT32, -INFINITY, INFINITY
        panel.ahead, panel.is_cold = ahead, not tiles.resident
        for point in range(points.count):
            part = part_of(tiles.weights, direct, depth, points.count, point, index)
            panel.a, panel.a_stride = points.inputs + point * points.input_step, points.input_stride
            panel.b, panel.scales, panel.columns = part.values, part.scales, part.width
            panel.c, ranges = points.outputs + point * points.output_step, ahead.count
            if panel.is_cold:
                look_ahead(ahead, part.values + depth * part.width, depth * part.width,
                           points.rows * depth)
            if points.rows < MIN_ROWS:
                run_plain_panel(panel)
            else:
                staged = <float *>points.spare + point // abreast * tiles.block * STAGED_STRIDE
                staged += point % abreast * round_up(depth, 16)
                if is_first:
                    inner_product_ops().balance_rows(
                        staged, rows + point * tiles.block, panel.a, panel.a_stride, points.rows,
                        depth, part.gains, usual_gain(depth, direct.columns),
                    )
                panel.a, panel.a_stride = staged, STAGED_STRIDE
                inner.rows, inner.terms = rows + point * tiles.block, part.terms
                multiply_staged(&inner)
            ahead.count, ahead.pace = min(ahead.count, ranges), pace


cdef inline int64_t points_abreast(int64_t depth) noexcept nogil:
    return STAGED_STRIDE // round_up(depth, 16)


cdef inline int64_t staged_floats(const Tiles *tiles, int64_t depth, int64_t points) noexcept nogil:
    return ceil_div(points, points_abreast(depth)) * tiles.block * STAGED_STRIDE
