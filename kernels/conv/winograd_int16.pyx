"""Winograd convolution whose products multiply in int16. The transforms stay in float32.

Each point of each tile has its own scale. Rounding comes between the transforms, which magnify its
error a few times. That still leaves int16 more exact than bfloat16 is without Winograd.
"""

from libc.stdint cimport int32_t, int64_t, uintptr_t

from ortpy._kernels.conv.winograd cimport Points, Tiles, Winograd, combine_taps, point_factors
from ortpy._kernels.gemm.float_gemm cimport Lookahead, Matrix, panel_count, vector_lanes
from ortpy._kernels.gemm.scaled_gemm cimport (
    ScaledMatrix, ScaledRows, ScaledWeights, multiply_panel, quantise_rows, scale_count,
    scaled_part, unpack,
)
from ortpy._kernels.runtime.core cimport Storage, round_up

import numpy as np

cdef enum:
    MAX_TAPS = 25
    MATRIX_FLOATS = 32  # room for a ScaledMatrix, in whole cache lines


cdef class Int16WinogradWeights(ScaledWeights):
    """Filters transformed for one form: a matrix for each group and point.

    There are none, and `bits` is 0, if the filters are out of range for int16.
    """
    cdef readonly int form

    def __init__(self, ScaledWeights direct not None, int taps, int form):
        cdef float factors[MAX_TAPS]
        cdef int64_t inputs = direct.matrix.depth // taps, group, point
        cdef int64_t width = round_up(direct.matrix.columns, vector_lanes())
        cdef ScaledMatrix matrix
        rows, self.form, self.storage = point_factors(form), form, Storage(0)
        if direct.scaled.bits != 16 or len(rows[0]) != taps:
            return
        self.reserve(direct.count * len(rows), inputs, direct.matrix.columns, 16)
        space = np.empty((taps + 1, inputs, width), np.float32)
        cdef float *transformed = <float *><uintptr_t>space.ctypes.data
        cdef float *filters = transformed + inputs * width
        for group in range(direct.count):
            with nogil:
                matrix = scaled_part(&direct.scaled, group, 0, panel_count(&direct.matrix))
                unpack(&matrix, filters)
            for point, row in enumerate(rows):
                for tap in range(taps):
                    factors[tap] = row[tap]
                with nogil:
                    combine_taps(transformed, filters, factors, taps, inputs * width)
                if not self.fill(group * len(rows) + point, transformed, width, 1, 1):
                    self.scaled.bits, self.storage = 0, Storage(0)
                    return

    def layout(self):
        return self.form, super().layout() if self.scaled.bits else None

    def adopt(self, layout, Storage storage not None):
        self.form, self.storage = layout[0], storage
        if layout[1] is not None:
            super().adopt(layout[1], storage)


cdef class Int16Winograd(Winograd):
    cdef const ScaledMatrix *scaled

    def __init__(self, ScaledWeights direct not None, int64_t taps,
                 Int16WinogradWeights expected=None):
        super().__init__(direct, taps)
        self.in_int16, self.scaled = True, &direct.scaled
        if expected is not None:
            keep_scaled(self, expected)

    cdef int add_form(self, int form) except -1:
        return keep_scaled(self, Int16WinogradWeights(self.direct, self.taps, form))

    cdef int64_t spare_floats(self, const Tiles *tiles) noexcept nogil:
        """The scales of each point's rows."""
        cdef int64_t points = tiles.points * tiles.points if tiles.is_square else tiles.points
        return max(points * scales_per_point(tiles), <int64_t>MATRIX_FLOATS)

    cdef void multiply(self, const Points *points, int64_t index, bint is_first,
                       Lookahead *ahead) noexcept nogil:
        cdef const ScaledMatrix *weights = <const ScaledMatrix *>points.tiles.weights
        cdef int64_t point, first = points.group * points.count
        cdef int64_t scale_step = scales_per_point(points.tiles)
        cdef ScaledMatrix panel = scaled_part(weights, first, index, index + 1)
        cdef ScaledRows rows = ScaledRows(NULL, NULL, points.input_stride, points.rows, 0,
                                          panel.depth, False)
        cdef const int32_t *upcoming = NULL
        for point in range(points.count):
            rows.words = <int32_t *>points.inputs + point * points.input_step
            rows.scales = <float *>points.spare + point * scale_step
            if is_first:  # in place; tiles with an infinity have been convolved directly
                quantise_rows(&panel, <float *>rows.words, rows.stride, &rows)
            if not points.tiles.resident:
                upcoming = (panel.panels + panel.group_step if point + 1 < points.count
                            else scaled_part(weights, first, index + 1, index + 1).panels)
            multiply_panel(&panel, &rows, points.outputs + point * points.output_step, panel.width,
                           ahead, upcoming)
            panel.panels += panel.group_step
            panel.factors += panel.group_step

    cdef Matrix filters(self, int64_t group, int64_t begin, int64_t end,
                        void *spare) noexcept nogil:
        cdef Matrix matrix = self.direct.matrix
        (<ScaledMatrix *>spare)[0] = scaled_part(self.scaled, group, begin, end)
        matrix.data, matrix.columns = spare, (<ScaledMatrix *>spare).columns
        return matrix


cdef inline int64_t scales_per_point(const Tiles *tiles) noexcept nogil:
    cdef const ScaledMatrix *weights = <const ScaledMatrix *>tiles.weights
    return scale_count(weights, tiles.block, weights.depth)


cdef int keep_scaled(Winograd winograd, Int16WinogradWeights weights) except -1:
    return winograd.keep(weights.form, weights, &weights.scaled if weights.scaled.bits else NULL)
