"""Channels-last transposed convolution, as an ordinary one that computes a cell of pixels at once.

Before cropping, output position cell * stride + phase is the sum over j of input[cell - j] times
the filter at j * stride + phase. So the phases are extra output channels of a stride-1 convolution
over cells, and no multiplication is spent on the zeros between the inputs.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    Call, Epilogue, ceil_div, checked_product, parallel_ranges, round_up,
)
from ortpy._kernels.conv.filters cimport Filter, Filtering
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, FloatWeights, layout, multiply_alone, pack, packed_size, product, scratch_size,
)
from ortpy._kernels.conv.taps cimport Taps, locate_taps
from ortpy._kernels.conv.window cimport Axis, Geometry, Window

import numpy as np


cdef enum:
    BLOCK_FLOATS = 65536  # of results that wait in the L2 cache to be scattered


cdef struct Plan:
    Filtering f
    Geometry cells
    const Call *call
    Matrix matrix  # of one group: [tap, input channel] by [phase, output channel]
    int64_t groups, phases, block
    # Scratch holds a pixel of zeros, the bias for every column, and each worker's block. Then
    # comes what each worker's products need or, for weights that were not constant, their packed
    # and their arranged form.
    int64_t bias_at, blocks_at, block_bytes, packed_at, arranged_at


cdef int64_t cut_into_cells(Geometry *cells, const Geometry *pixels) except -1 nogil:
    """Returns the number of phases."""
    cdef int64_t phases = 1, first
    cdef const Axis *axis
    cdef int i
    cells[0] = pixels[0]
    cells.taps = cells.output_pixels = 1
    for i in range(pixels.rank):
        axis = &pixels.axes[i]
        first = axis.pad_before // axis.stride
        cells.axes[i].taps = (axis.taps - 1) * axis.dilation // axis.stride + 1
        cells.axes[i].output = ceil_div(axis.pad_before + axis.output, axis.stride) - first
        cells.axes[i].pad_before = cells.axes[i].taps - 1 - first
        cells.axes[i].stride = cells.axes[i].dilation = 1
        cells.taps = checked_product(cells.taps, cells.axes[i].taps)
        cells.output_pixels = checked_product(cells.output_pixels, cells.axes[i].output)
        phases = checked_product(phases, axis.stride)
    return phases


cdef void arrange(float *to, const float *weights, const Plan *plan) noexcept nogil:
    """From ONNX's [group, input, output, tap] to [group, cell tap, input, phase, output]."""
    cdef const Geometry *pixels = &plan.f.geometry
    cdef int64_t inputs = plan.f.inputs, outputs = plan.f.outputs, size = plan.matrix.columns
    cdef int64_t tap, rest, at, cell_tap, phase, cell_step, phase_step, row, column
    cdef float *target
    cdef int i
    memset(to, 0, 4 * plan.groups * plan.matrix.depth * size)
    for row in range(plan.groups * inputs if outputs else 0):
        for tap in range(pixels.taps):
            rest, cell_tap, phase, cell_step, phase_step = tap, 0, 0, 1, 1
            for i in range(pixels.rank - 1, -1, -1):
                at = rest % pixels.axes[i].taps * pixels.axes[i].dilation
                cell_tap += (plan.cells.axes[i].taps - 1 - at // pixels.axes[i].stride) * cell_step
                phase += at % pixels.axes[i].stride * phase_step
                rest //= pixels.axes[i].taps
                cell_step *= plan.cells.axes[i].taps
                phase_step *= pixels.axes[i].stride
            at = row // inputs * plan.matrix.depth + cell_tap * inputs + row % inputs
            target = to + at * size + phase * outputs
            for column in range(outputs):
                target[column] = weights[(row * outputs + column) * pixels.taps + tap]


cdef int shape_matrix(Plan *plan, int64_t groups) except -1 nogil:
    plan.groups, plan.phases = groups, cut_into_cells(&plan.cells, &plan.f.geometry)
    plan.matrix = layout(checked_product(plan.cells.taps, plan.f.inputs),
                         checked_product(plan.phases, plan.f.outputs))
    checked_product(checked_product(plan.matrix.depth, plan.matrix.columns + 64), groups)
    return 0


cdef int shape_filters(Plan *plan, Window window, groups, shape) except -1:
    cdef int i
    Filter(window, groups, shape)  # validates the shape
    plan.f.geometry.rank, plan.f.geometry.taps = window.rank, 1
    for i in range(window.rank):
        plan.f.geometry.axes[i] = window.axes[i]
        plan.f.geometry.axes[i].taps = shape[i + 2]
        plan.f.geometry.taps *= shape[i + 2]
    plan.f.inputs, plan.f.outputs = shape[0] // groups, shape[1]
    return shape_matrix(plan, groups)


def phase_matrices_shape(Window window not None, groups, shape):
    cdef Plan plan
    shape_filters(&plan, window, groups, shape)
    return groups, plan.matrix.depth, plan.matrix.columns


def phase_matrices(Window window not None, groups, weights):
    """Filters in ONNX's layout, as the matrices that the kernel wants packed."""
    cdef Plan plan
    shape_filters(&plan, window, groups, weights.shape)
    values = np.ascontiguousarray(weights, np.float32)
    arranged = np.empty((groups, plan.matrix.depth, plan.matrix.columns), np.float32)
    cdef size_t source = values.ctypes.data, target = arranged.ctypes.data
    with nogil:
        arrange(<float *>target, <float *>source, &plan)
    return arranged


cdef class ConvTranspose(Filter):
    cdef FloatWeights weights

    def __init__(self, window, groups, constant_shape=None, FloatWeights weights=None):
        super().__init__(window, groups, constant_shape)
        self.weights = weights

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        self.resolve(call, &plan.f)
        shape_matrix(plan, self.groups)
        cdef int64_t columns = self.groups * plan.matrix.columns
        cdef int64_t rows = checked_product(plan.cells.batch, plan.cells.output_pixels)
        plan.call, plan.block = call, min(max(BLOCK_FLOATS // (columns + 1) // 24, 4) * 24, 240)
        plan.block = max(ceil_div(rows, round_up(ceil_div(rows + 1, plan.block), call.threads)), 1)
        plan.bias_at = round_up(4 * plan.cells.channels + 1, 64)
        plan.blocks_at = plan.bias_at + round_up(4 * columns, 64)
        plan.block_bytes = round_up(checked_product(columns, 4 * plan.block), 64)
        plan.packed_at = plan.blocks_at + checked_product(plan.block_bytes, call.threads)
        call.scratch_size = plan.packed_at
        if plan.f.weights == NULL:
            plan.matrix = self.weights.matrix
            call.scratch_size += scratch_size(&plan.matrix, plan.block, call.threads)
        else:
            plan.arranged_at = plan.packed_at + self.groups * packed_size(&plan.matrix)
            call.scratch_size = plan.arranged_at + 4 * plan.matrix.depth * columns
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef Matrix *matrix = &plan.matrix
        cdef int64_t index, outputs = plan.f.outputs
        cdef float *arranged
        memset(call.scratch, 0, plan.blocks_at)
        for index in range(self.groups * plan.phases if plan.f.bias != NULL else 0):
            memcpy(call.scratch + plan.bias_at + 4 * index * outputs,
                   plan.f.bias + index // plan.phases * outputs, 4 * outputs)
        if plan.f.weights != NULL:
            arranged = <float *>(call.scratch + plan.arranged_at)
            arrange(arranged, plan.f.weights, plan)
            for index in range(self.groups - 1, -1, -1):
                matrix.data = call.scratch + plan.packed_at + index * packed_size(matrix)
                pack(matrix, arranged + index * matrix.depth * matrix.columns, matrix.columns, 1, 1)
        parallel_ranges(call, ceil_div(plan.cells.batch * plan.cells.output_pixels, plan.block),
                        plan.block * (matrix.depth + 32.0) * matrix.columns * self.groups / 64,
                        run_blocks, plan)
        return 0


cdef void finish(const Plan *plan, int64_t pixel, int64_t count) noexcept nogil:
    cdef const Epilogue *epilogue = plan.call.epilogue
    cdef int64_t channels = plan.f.outputs * plan.groups
    if epilogue != NULL and count > 0:
        epilogue.whole(epilogue, <float *>plan.call.outputs[0].data + pixel * channels, channels,
                       pixel, count, 0, channels)


cdef int64_t place_in_output(const Plan *plan, int64_t row, int64_t rows) noexcept nogil:
    """The first output pixel of cells that already lie as the output needs them, otherwise -1."""
    cdef const Axis *axis = &plan.f.geometry.axes[0]
    cdef int64_t length = plan.cells.axes[0].output
    cdef int64_t at = row % length * axis.stride - axis.pad_before % axis.stride
    if plan.cells.rank > 1 or plan.groups > 1 or at < 0 or at + rows * axis.stride > axis.output:
        return -1
    return row // length * axis.output + at


cdef void run_blocks(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef const Call *call = plan.call
    cdef Taps taps = Taps(&plan.cells, <char *>call.inputs[0].data, 4 * plan.cells.channels,
                          call.scratch)
    cdef float *results = <float *>(call.scratch + plan.blocks_at + worker * plan.block_bytes)
    cdef Product p = product(NULL, plan.cells.channels, 0, &plan.matrix, NULL,
                             plan.groups * plan.matrix.columns)
    cdef int64_t index, pixel, rows = plan.cells.batch * plan.cells.output_pixels
    p.bias, p.deterministic = <float *>(call.scratch + plan.bias_at), call.frame.deterministic
    p.scratch = call.scratch + plan.packed_at + worker * scratch_size(&plan.matrix, plan.block, 1)
    p.groups, p.group_step = plan.groups, plan.f.inputs
    p.locate, p.locator_context, p.taps = locate_taps, &taps, plan.cells.taps
    for index in range(begin, end):
        p.first_row = index * plan.block
        p.rows = min(plan.block, rows - p.first_row)
        pixel = place_in_output(plan, p.first_row, p.rows)
        p.c = results if pixel < 0 else <float *>call.outputs[0].data + pixel * plan.f.outputs
        multiply_alone(&p)
        if pixel < 0:
            scatter(plan, results, p.first_row, p.rows)
        else:
            finish(plan, pixel, p.rows * plan.phases)


cdef int64_t output_line(const Plan *plan, int64_t line, int64_t phase) noexcept nogil:
    """Where a line of cells goes at one phase of the outer axes; -1 if it is cropped."""
    cdef int64_t found = 0, lines = 1, at
    cdef const Axis *axis
    cdef int i
    for i in range(plan.cells.rank - 2, -1, -1):
        axis = &plan.f.geometry.axes[i]
        at = line % plan.cells.axes[i].output * axis.stride + phase % axis.stride
        at -= axis.pad_before % axis.stride
        if at < 0 or at >= axis.output:
            return -1
        found += at * lines
        lines *= axis.output
        line //= plan.cells.axes[i].output
        phase //= axis.stride
    return found + line * lines


cdef inline void copy(float *to, const float *source, int64_t count) noexcept nogil:
    cdef int64_t i
    if count >= 16:
        memcpy(to, source, 4 * count)
    else:
        for i in range(count):
            (<volatile float *>to)[i] = source[i]  # or the compiler calls memcpy after all


cdef void scatter(const Plan *plan, const float *results, int64_t row, int64_t rows) noexcept nogil:
    cdef Axis last = plan.f.geometry.axes[plan.cells.rank - 1]
    cdef int64_t length = plan.cells.axes[plan.cells.rank - 1].output, outputs = plan.f.outputs
    cdef int64_t channels = outputs * plan.groups, columns = plan.matrix.columns
    cdef int64_t count, phase, line, cell, at, first, end, x, group
    cdef const float *source
    cdef float *target
    while rows:
        count = min(rows, length - row % length)
        for phase in range(plan.phases // last.stride):
            line = output_line(plan, row // length, phase)
            if line < 0:
                continue
            target = <float *>plan.call.outputs[0].data + line * last.output * channels
            at = row % length * last.stride - last.pad_before % last.stride
            for cell in range(count):
                source = results + cell * plan.groups * columns + phase * last.stride * outputs
                first, end = max(at, 0), min(at + last.stride, last.output)
                if plan.groups == 1:
                    copy(target + first * channels, source + (first - at) * outputs,
                         (end - first) * outputs)
                else:
                    for x in range(first, end):
                        for group in range(plan.groups):
                            copy(target + x * channels + group * outputs,
                                 source + group * columns + (x - at) * outputs, outputs)
                at += last.stride
            first = max(at - count * last.stride, 0)
            finish(plan, line * last.output + first, min(at, last.output) - first)
        results += count * plan.groups * columns
        row, rows = row + count, rows - count
