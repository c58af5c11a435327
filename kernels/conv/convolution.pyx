"""Channels-last convolution as a matrix product whose rows are found through pointer tables."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    BFLOAT16, Call, ceil_div, checked_product, checked_sum, parallel_ranges, round_up,
)
from ortpy._kernels.conv.filters cimport Filter, Filtering
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, FloatWeights, layout, multiply, pack, packed_size, product, scratch_size,
)
from ortpy._kernels.gemm.unpacked cimport is_better_unpacked, unpacked
from ortpy._kernels.conv.taps cimport Taps, input_line, locate_taps
from ortpy._kernels.conv.window cimport Axis, Geometry
from ortpy._kernels.conv.winograd cimport Tiles, Winograd


cdef enum:
    # Up to here, taps are so short that it pays to read those along the last axis as one run.
    FEW_CHANNELS = 48


# A padded copy of the input holds whole lines, or only their two ends. Positions count from the
# start of the padding; those from `gap` up to `gap + skipped` are read in place.
cdef struct Copy:
    int64_t length, gap, skipped  # no length if there is no copy
    float slope
    float *pixels


# Scratch holds what the product needs, or weights that were not constant; then the copy; then a
# run of zeros.
cdef struct Plan:
    Filtering f
    const Call *call
    Tiles tiles
    Matrix matrix
    bint joins_taps
    Copy copy
    Taps taps
    int64_t copy_at, zeros_at


cdef class Conv(Filter):
    """`weights` are a matrix for each group. `winograd` is made of the same.

    With an `input_slope`, from 0 to 1, the input goes through a leaky ReLU first.
    """
    cdef FloatWeights weights
    cdef Winograd winograd
    cdef float slope
    overwrites_residual = True

    def __init__(self, window, groups, constant_shape=None, FloatWeights weights=None,
                 Winograd winograd=None, float input_slope=1):
        super().__init__(window, groups, constant_shape)
        self.weights, self.winograd, self.slope = weights, winograd, input_slope
        if weights is not None and weights.matrix.bfloat16:
            self.input_type = BFLOAT16

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Geometry *geometry = &plan.f.geometry
        self.resolve(call, &plan.f)
        if self.input_type == BFLOAT16:  # from here on, a channel is a 32-bit word of two
            plan.f.inputs, plan.f.geometry.channels = plan.f.inputs // 2, geometry.channels // 2
        plan.call, plan.tiles.points = call, 0
        if call.outputs[0].size == 0:
            return 0
        if self.winograd is not None:
            self.winograd.prepare(call, &plan.f, &plan.tiles)
            if plan.tiles.points:
                return 0

        if plan.f.weights == NULL:
            plan.matrix = self.weights.matrix
            plan.copy_at = scratch_size(&plan.matrix, geometry.batch * geometry.output_pixels,
                                        call.threads)
        elif self.groups == 1 and self.slope == 1 and is_pointwise(geometry) and is_better_unpacked(
            geometry.batch * geometry.output_pixels, plan.f.inputs, plan.f.outputs, True,
            call.frame.deterministic,
        ):
            plan.matrix, plan.copy_at = unpacked(plan.f.inputs, plan.f.outputs, True), 0
            plan.matrix.data, plan.f.weights = <void *>plan.f.weights, NULL  # nothing to pack
        else:
            plan.matrix = layout(plan.f.inputs * geometry.taps, plan.f.outputs)
            plan.copy_at = checked_product(packed_size(&plan.matrix), self.groups)
        cdef const Axis *last = &geometry.axes[geometry.rank - 1]
        cdef int64_t padded = last.pad_before + last.input + last.pad_after
        cdef bint adjacent = last.taps > 1 and last.dilation == 1 and self.groups == 1
        plan.joins_taps = adjacent and (padded == last.input or geometry.channels <= FEW_CHANNELS)
        plan.copy = Copy(0, padded, 0, self.slope, NULL)
        if self.slope != 1:
            plan.joins_taps, plan.copy.length = adjacent, padded
        elif plan.joins_taps and padded > last.input:
            plan.copy.gap = last.pad_before + last.taps - 1
            plan.copy.skipped = max(last.input - 2 * (last.taps - 1), 0)
            plan.copy.length = padded - plan.copy.skipped
        cdef int64_t copied = checked_product(input_lines(geometry), plan.copy.length)
        plan.zeros_at = plan.copy_at + round_up(checked_product(copied, 4 * geometry.channels), 64)
        if not is_pointwise(geometry) or plan.copy.length:
            call.scratch_size = checked_product(4 * geometry.channels, last.taps)
        call.scratch_size = checked_sum(call.scratch_size, plan.zeros_at)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        if plan.tiles.points:
            self.winograd.run(call, &plan.f, &plan.tiles, self.slope)
            return 0
        if plan.f.weights != NULL:
            plan.matrix.data = call.scratch
            parallel_ranges(call, self.groups, packed_size(&plan.matrix) / 8.0, pack_groups, plan)

        cdef Geometry geometry = plan.f.geometry
        cdef Axis *last = &geometry.axes[geometry.rank - 1]
        cdef Product p = product(<float *>call.inputs[0].data, geometry.channels,
                                 geometry.batch * geometry.output_pixels, &plan.matrix,
                                 <float *>call.outputs[0].data, plan.f.outputs * self.groups)
        p.bias, p.epilogue, p.scratch = plan.f.bias, call.epilogue, call.scratch
        p.groups, p.group_step = self.groups, plan.f.inputs
        if call.scratch_size > plan.zeros_at:
            plan.taps = Taps(&geometry, <char *>p.a, 4 * geometry.channels,
                             call.scratch + plan.zeros_at)
            memset(<void *>plan.taps.padding, 0, call.scratch_size - plan.zeros_at)
            p.a_stride *= min(geometry.input_pixels // geometry.output_pixels, 4)
            p.locate, p.locator_context = locate_taps, &plan.taps
            if plan.copy.length:
                plan.copy.pixels = <float *>(call.scratch + plan.copy_at)
                parallel_ranges(call, input_lines(&geometry) * plan.copy.length,
                                geometry.channels / 4.0, fill_copy, plan)
            if plan.copy.skipped:
                p.locate, p.locator_context = locate_with_ends, plan
            elif plan.copy.length:
                plan.taps.input = <char *>plan.copy.pixels
                last.input, last.pad_before = plan.copy.length, 0
            if plan.joins_taps:
                geometry.taps, last.taps = geometry.taps // last.taps, 1
            p.taps = geometry.taps
        multiply(call, &p)
        return 0


cdef bint is_pointwise(const Geometry *geometry) noexcept nogil:
    cdef const Axis *axis
    cdef int i
    for i in range(geometry.rank):
        axis = &geometry.axes[i]
        if axis.taps != 1 or axis.stride != 1 or axis.pad_before or axis.pad_after:
            return False
    return True


cdef int64_t input_lines(const Geometry *geometry) noexcept nogil:
    cdef int64_t lines = geometry.batch
    cdef int i
    for i in range(geometry.rank - 1):
        lines *= geometry.axes[i].input
    return lines


cdef void pack_groups(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef Matrix matrix = plan.matrix
    cdef int64_t group
    for group in range(begin, end):
        matrix.data = <char *>plan.matrix.data + group * packed_size(&matrix)
        pack(&matrix, plan.f.weights + group * matrix.depth * matrix.columns, 1, matrix.depth,
             plan.f.geometry.taps)


cdef void fill_copy(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef const Axis *last = &plan.f.geometry.axes[plan.f.geometry.rank - 1]
    cdef Copy copy = plan.copy
    cdef int64_t channels = plan.f.geometry.channels, place, at, count, i
    cdef const float *source
    cdef float *target
    while begin < end:
        place, target = begin % copy.length, copy.pixels + begin * channels
        count = (copy.gap if place < copy.gap and copy.skipped else copy.length) - place
        count = min(count, end - begin)
        at = place - last.pad_before + (copy.skipped if place >= copy.gap else 0)
        if 0 <= at < last.input:
            count = min(count, last.input - at)
            source = <float *>plan.call.inputs[0].data
            source += (begin // copy.length * last.input + at) * channels
            if copy.slope == 1:
                memcpy(target, source, 4 * count * channels)
            else:
                for i in range(count * channels):
                    target[i] = max(source[i], source[i] * copy.slope)
        else:
            count = min(count, -at) if at < 0 else count
            memset(target, 0, 4 * count * channels)
        begin += count


cdef void locate_with_ends(const void *context, const float **table, int64_t row, int64_t rows,
                           int64_t tap, int64_t taps) noexcept nogil:
    """Finds runs of joined taps in the input, or in the copy if they reach into the padding."""
    cdef const Plan *plan = <const Plan *>context
    cdef const Axis *last = &plan.f.geometry.axes[plan.f.geometry.rank - 1]
    cdef int64_t first_inside = ceil_div(last.pad_before, last.stride)
    cdef int64_t end_inside = (last.pad_before + last.input - last.taps) // last.stride + 1
    cdef int64_t line = row // last.output, x = row % last.output, r = 0, t, found, place
    locate_taps(&plan.taps, table, row, rows, tap, taps)
    while r < rows:
        if first_inside <= x < end_inside:
            r, x = r + end_inside - x, end_inside
        else:
            place = x * last.stride - (plan.copy.skipped if x >= first_inside else 0)
            for t in range(taps):
                found = input_line(&plan.f.geometry, line, tap + t)
                if found >= 0:
                    table[t * rows + r] = plan.copy.pixels + (
                        (found * plan.copy.length + place) * plan.f.geometry.channels
                    )
            r, x = r + 1, x + 1
        if x >= last.output:
            line, x = line + 1, 0
