# distutils: sources = kernels/native/micro/integer_gemm.c
"""Matrix products and channels-last convolutions of 8-bit activations with constant 8-bit weights.

A matrix product is a convolution without spatial axes. An input that needs padding, another sign or
wider values is first copied ("staged"). Every tap then lies at a fixed offset from its pixel.
"""

from ortpy._kernels.runtime.core cimport (
    DECLINED, FLOAT32, INT8, INT32, UINT8, Isa, Kernel,
    active_isa, ceil_div, checked_product, checked_sum, describe, expect_type, optional_input,
    parallel_for, parallel_ranges, reuse, round_up, same_shape, span,
)
from ortpy._kernels.gemm.integer_weights cimport (
    EXCESS_WINDOW, POSITIONS, WORD, Format, IntegerWeights,
)
from ortpy._kernels.gemm.tiling cimport (
    Piece, block_rows, next_piece, share_items, start_task, task_count, tiling,
)
from ortpy._kernels.tensor.quantise cimport (
    byte_sum, expect_one, flip_of, read_range, shape_columns,
)
from ortpy._kernels.conv.window cimport Axis, Window, shape_output

import numpy as np

from ortpy._kernels import errors


cdef extern from "micro/integer_gemm.h" nogil:
    const IntegerGemmOps *integer_gemm_for(Isa isa)


cdef const IntegerGemmOps *ops = integer_gemm_for(active_isa())

INPUT_TYPE = INT8 if ops.signed_x else UINT8  # the one that needs no conversion


cdef const IntegerGemmOps *integer_ops() noexcept nogil:
    return ops


cdef class IntegerFormat(Format):
    """The layout that this CPU's instructions need."""

    def __cinit__(self):
        self.lanes, self.panel_width, self.value_size = ops.lanes, ops.panel_width, ops.value_size
        self.has_byte_dot, self.has_fast_pairs = ops.has_byte_dot, not ops.signed_x
        self.pack_with_excess = ops.pack_with_excess


cdef enum:
    X, X_ZERO, X_SCALE, RESIDUAL  # the kernel's inputs

cdef enum:
    SLACK = 64  # bytes after a staged input, into which the last run may reach
    MOST_ROWS = 264  # in a block
    FEW_ROWS = 132
    TILE_OUTPUTS = 4  # along each axis
    FEW_TILES = 18  # in a block
    MOST_TILES = 30
    CACHED_WEIGHTS = 320 << 10  # bytes that stay in the second-level cache between blocks
    CACHED_ROWS = 512 << 10  # bytes of activations that stay there between panels
    TASK_STEPS = 6000  # vector multiply-adds that are worth handing to another thread
    LONG_TASK_STEPS = 3000000  # and those beyond which smaller tasks even out their speeds


cdef void stage_values(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Plan *p = <Plan *>context
    ops.convert(p.source + begin, p.x + begin * p.value_size, end - begin, p.flip, p.value_size)


cdef void stage_lines(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """A line runs along the last spatial axis of the padded input."""
    cdef Plan *p = <Plan *>context
    cdef Geometry *g = &p.geometry
    cdef int i, last = g.rank - 1, size = p.value_size, zero = p.product.x_zero
    cdef int64_t length = p.extents[last] * g.channels, line, rest, position, source, stride
    cdef int64_t before = g.axes[last].pad_before * g.channels
    cdef int64_t count = g.axes[last].input * g.channels
    cdef uint8_t *y
    cdef bint inside
    for line in range(begin, end):
        rest, source, stride, inside = line, 0, count, True
        for i in range(last - 1, -1, -1):
            position = rest % p.extents[i] - g.axes[i].pad_before
            inside &= 0 <= position < g.axes[i].input
            source += position * stride
            stride *= g.axes[i].input
            rest //= p.extents[i]
        y = p.x + line * length * size
        if inside:
            ops.fill(y, before, zero, size)
            ops.convert(p.source + rest * stride + source, y + before * size, count, p.flip, size)
            ops.fill(y + (before + count) * size, length - before - count, zero, size)
        else:
            ops.fill(y, length, zero, size)


cdef void stage(const Call *call, Plan *p) noexcept nogil:
    cdef int64_t values = p.staged_bytes // p.value_size, length
    cdef double value_cost = 0.03
    if p.padded:
        length = p.extents[p.geometry.rank - 1] * p.geometry.channels
        parallel_ranges(call, values // length, length * value_cost, stage_lines, p)
    else:
        parallel_ranges(call, values, value_cost, stage_values, p)
    ops.fill(p.x + p.staged_bytes, SLACK, 0, 1)


cdef void point_at_rows(const Plan *p, int64_t row, int64_t rows, const uint8_t **x) noexcept nogil:
    cdef const Geometry *g = &p.geometry
    cdef int i, last = g.rank - 1
    cdef int64_t step = p.strides[last] * g.axes[last].stride if g.rank else p.image_bytes
    cdef int64_t done = 0, rest, count, j
    cdef const uint8_t *start
    while done < rows:
        rest, start, count = row + done, p.x, rows - done
        if g.rank:
            count = min(count, g.axes[last].output - rest % g.axes[last].output)
        for i in range(last, -1, -1):
            start += rest % g.axes[i].output * g.axes[i].stride * p.strides[i]
            rest //= g.axes[i].output
        start += rest * p.image_bytes
        for j in range(count):
            x[done + j] = start + j * step
        done += count


cdef void multiply(void *context, int64_t task, int worker) noexcept nogil:
    cdef Plan *p = <Plan *>context
    cdef const uint8_t *x[MOST_ROWS]
    cdef int32_t row_sums[MOST_ROWS]
    cdef IntegerBlock block
    cdef Winograd winograd = p.winograd
    cdef Piece piece = start_task(&p.tiling, task)
    cdef int64_t index, first
    cdef const int64_t *starts
    block.x, block.row_sums = x, row_sums
    while next_piece(&p.tiling, &piece):
        if piece.has_new_rows:
            block.row, block.rows = piece.row, piece.rows
            point_at_rows(p, block.row, block.rows, x)
            if p.by_winograd:
                winograd.inputs = p.winograd.inputs + worker * p.worker_scratch
                winograd.products = (winograd.inputs
                                     + block.rows * POSITIONS * winograd.position_size)
                ops.transform_tiles(&winograd, &block)
        for index in range(piece.first_panel, piece.end_panel):
            first = index * ops.panel_width
            block.column = piece.group * p.group_columns + first
            block.columns = min(ops.panel_width, p.group_columns - first)
            if p.by_winograd:
                block.panel = p.panels + first * p.steps * WORD
                ops.multiply_winograd(&p.product, &winograd, &block)
                continue
            starts = p.panel_starts + piece.group * p.group_panels + index
            block.panel, block.panel_size = p.panels + starts[0], starts[1] - starts[0]
            block.shift = piece.group * p.group_channels * p.value_size
            if p.product.depthwise:
                block.shift = first
            if p.product.weight_zeros and index == piece.first_panel:
                ops.sum_rows(&p.product, &block, p.run_length)
            ops.multiply(&p.product, &block)


cdef int64_t divide_work(Plan *p, int threads) noexcept nogil:
    """Returns the most rows in a block."""
    cdef double steps = <double>max(p.rows, 8) * (p.steps + 8) * p.product.columns / ops.lanes
    cdef bint weights_stay = p.steps * WORD * p.product.columns <= CACHED_WEIGHTS
    cdef int64_t rows = FEW_ROWS
    if p.by_winograd:
        rows = FEW_TILES if weights_stay else MOST_TILES * min(threads, 2)
    elif not weights_stay:
        rows = min(max(CACHED_ROWS // (p.geometry.channels * p.value_size), FEW_ROWS), MOST_ROWS)
    # Finer tasks would read weights that do not stay in cache more often.
    cdef double ample = LONG_TASK_STEPS if weights_stay else steps
    p.tiling = tiling(p.rows, ops.tile_rows, rows, p.groups, p.group_panels)
    share_items(&p.tiling, task_count(steps, threads, TASK_STEPS, ample), 8)
    return block_rows(&p.tiling)


cdef bint suits_winograd(const Geometry *g) noexcept nogil:
    """Whether there are enough of them to pay for their larger weights, and most are full."""
    cdef int64_t count = (ceil_div(g.axes[0].output, TILE_OUTPUTS)
                          * ceil_div(g.axes[1].output, TILE_OUTPUTS))
    cdef int64_t fewest, least_fill
    fewest, least_fill = (36, 13) if ops.has_byte_dot else (12, 9)
    return g.batch * count >= fewest and g.output_pixels // count >= least_fill


cdef void step_by_tiles(Plan *p) noexcept nogil:
    cdef Geometry *g = &p.geometry
    cdef int i
    p.winograd.channels, p.winograd.position_size = g.channels, round_up(2 * g.channels, 64)
    p.winograd.height, p.winograd.width = g.axes[0].output, g.axes[1].output
    for i in range(2):
        g.axes[i].output = ceil_div(g.axes[i].output, TILE_OUTPUTS)
        g.axes[i].stride, g.axes[i].taps = TILE_OUTPUTS, TILE_OUTPUTS + 2
    g.output_pixels = g.axes[0].output * g.axes[1].output


cdef class IntegerGemm(Kernel):
    """Takes x, and optionally its zero point, a factor for the scales, and a residual.

    It gives the int32 sums; with `scales`, float32 sums * scales + bias; and with `output` that
    quantised. `addition` holds the parameters of the residual and of its sum with that output.
    """
    cdef IntegerWeights weights
    cdef Window window
    cdef object factors
    cdef IntegerProduct product
    cdef int dtype, residual_type
    overwrites_residual = True

    def __init__(self, IntegerWeights weights not None, Window window=None, scales=None, bias=None,
                 output=None, addition=None):
        cdef IntegerProduct *p = &self.product
        cdef int64_t padded = weights.padded_columns
        if weights.rank != (0 if window is None else window.rank):
            raise errors.InvalidGraph("the weights and the window differ in rank")
        self.weights, self.window = weights, window
        factors = np.zeros((2, padded))
        factors[0, :weights.columns] = 0 if scales is None else scales
        factors[1, :weights.columns] = 0 if bias is None else bias
        p.output, self.dtype = (OUTPUT_SUMS, INT32) if scales is None else (OUTPUT_FLOATS, FLOAT32)
        if output is not None:
            factors /= output.scale
            p.output, self.dtype = OUTPUT_BYTES, output.dtype
            read_range(output, &p.bounds)
        if addition is not None:
            residual, result = addition
            p.sum = byte_sum(output, residual, result, True)
            self.residual_type, self.dtype = residual.dtype, result.dtype
        self.factors = factors.astype(np.float32).tobytes()
        p.scales = <const float *><const char *>self.factors
        p.bias = p.scales + padded
        p.weight_sums = weights.sums
        p.weight_zeros = p.weight_sums + padded if weights.has_zeros else NULL
        p.run_count, p.run_steps = weights.run_count, weights.run_steps
        p.columns, p.depthwise, p.x_scale = weights.columns, weights.depthwise, 1

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *p = <Plan *>call.plan
        cdef Tensor *x = call.inputs[X]
        cdef Tensor *y = call.outputs[0]
        flip_of(x.dtype, "the input")
        self.measure(x, y, &p.geometry)
        p.by_winograd = (y.size and self.weights.winograd_panels != NULL
                         and suits_winograd(&p.geometry))
        cdef bint as_bytes = self.product.depthwise or p.by_winograd
        p.product, p.value_size = self.product, 1 if as_bytes else ops.value_size
        read_input_factors(p, x, optional_input(call, X_ZERO), optional_input(call, X_SCALE),
                           ops.signed_x and not as_bytes)
        if self.residual_type:
            expect_type(call.inputs[RESIDUAL], self.residual_type, "the residual")
            if not same_shape(call.inputs[RESIDUAL], y):
                return DECLINED
            if call.inputs[RESIDUAL].buffer != x.buffer:
                reuse(call, RESIDUAL, y)
        if not y.size:
            return 0
        p.panels = self.weights.winograd_panels if p.by_winograd else self.weights.panels
        p.groups, p.panel_starts = self.weights.groups, self.weights.panel_starts
        p.group_channels, p.group_columns = self.weights.group_channels, self.weights.group_columns
        p.run_length, p.joins_taps = self.weights.run_length, self.weights.joins_taps
        p.read_size = WORD * ops.lanes if p.product.weight_zeros else WORD
        if self.weights.has_excess:
            p.read_size = EXCESS_WINDOW
        call.scratch_size = plan_product(p, call.threads)
        return 0

    cdef int measure(self, const Tensor *x, Tensor *y, Geometry *g) except -1 nogil:
        if x.rank == 0 or x.shape[x.rank - 1] != self.weights.channels:
            with gil:
                raise errors.InvalidArgument(
                    f"the weights take {self.weights.channels} values along the last axis, but "
                    f"the input is {describe(x)}"
                )
        if self.weights.rank:
            self.window.resolve(x, self.weights.taps, g)
            return shape_output(y, self.dtype, g, self.product.columns)
        g.rank, g.batch, g.channels = 0, span(x, 0, x.rank - 1), self.weights.channels
        g.output_pixels = 1
        return shape_columns(y, self.dtype, x, self.product.columns)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *p = <Plan *>call.plan
        p.product.y = call.outputs[0].data
        p.product.epilogue = call.epilogue if self.dtype == FLOAT32 else NULL
        if self.residual_type:
            p.product.residual = <uint8_t *>call.inputs[RESIDUAL].data
        run_product(call, p, <uint8_t *>call.inputs[X].data, call.scratch)
        return 0


cdef int read_input_factors(Plan *p, const Tensor *x, const Tensor *zero, const Tensor *scale,
                            bint is_signed) except -1 nogil:
    cdef int flip = flip_of(x.dtype, "the input"), wanted_flip = 0x80 if is_signed else 0
    p.flip, p.product.x_zero = flip ^ wanted_flip, flip - wanted_flip
    if zero:
        expect_one(zero, x.dtype, "the input's zero point")
        p.product.x_zero = ((<uint8_t *>zero.data)[0] ^ flip) - wanted_flip
    if scale:
        expect_one(scale, FLOAT32, "the input's scale")
        p.product.x_scale = (<float *>scale.data)[0]
    return 0


cdef int64_t plan_product(Plan *p, int threads) except -1 nogil:
    cdef Geometry *g = &p.geometry
    cdef Axis *axis
    cdef int i
    cdef int64_t reach
    if p.by_winograd:
        step_by_tiles(p)
    p.image_bytes, p.padded, p.staged_bytes = g.channels * p.value_size, False, 0
    for i in range(g.rank - 1, -1, -1):
        axis = &g.axes[i]
        reach = (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
        p.extents[i] = max(axis.pad_before + axis.input, reach)
        p.padded |= p.extents[i] != axis.input
        p.strides[i] = p.image_bytes
        p.image_bytes = checked_product(p.image_bytes, p.extents[i])
    if p.padded or p.flip or p.value_size > 1 or p.run_length % p.read_size or p.by_winograd:
        p.staged_bytes = checked_product(p.image_bytes, g.batch)
    p.rows, p.group_panels = g.batch * g.output_pixels, ceil_div(p.group_columns, ops.panel_width)
    p.steps, p.worker_scratch = p.product.run_count * p.product.run_steps, 0
    if p.by_winograd:
        p.steps, p.winograd.line_stride = POSITIONS * ceil_div(g.channels, 2), p.strides[0]
        p.worker_scratch = POSITIONS * (p.winograd.position_size + ops.panel_width * WORD)
    p.worker_scratch *= divide_work(p, threads)
    return checked_sum(p.staged_bytes, runs_size(&p.product) + threads * p.worker_scratch + SLACK)


cdef void list_runs(Plan *p, int64_t *runs) noexcept nogil:
    cdef const Axis *axes = p.geometry.axes
    cdef int64_t run, rest
    cdef int i
    for run in range(p.product.run_count):
        runs[run], rest = 0, run
        for i in range(p.geometry.rank - 1 - p.joins_taps, -1, -1):
            runs[run] += rest % axes[i].taps * axes[i].dilation * p.strides[i]
            rest //= axes[i].taps


cdef void run_product(const Call *call, Plan *p, const uint8_t *x, char *scratch) noexcept nogil:
    if not p.by_winograd:
        list_runs(p, <int64_t *>scratch)
    p.product.runs, p.source, p.x = <int64_t *>scratch, x, <uint8_t *>x
    p.winograd.inputs = <uint8_t *>scratch + runs_size(&p.product)
    if p.staged_bytes:
        p.x = p.winograd.inputs + call.threads * p.worker_scratch
        stage(call, p)
    parallel_for(call, p.tiling.tasks, multiply, p)


cdef inline int64_t runs_size(const IntegerProduct *product) noexcept nogil:
    return round_up(product.run_count * sizeof(int64_t), 64)
