# distutils: sources = kernels/native/micro/depthwise.c
"""Channels-last convolution whose groups have one channel, or so few that they share a vector."""

from libc.math cimport INFINITY

from ortpy._kernels.runtime.core cimport Isa, active_isa, ceil_div, parallel_ranges
from ortpy._kernels.conv.taps cimport input_line
from ortpy._kernels.conv.window cimport Axis, Geometry

from ortpy._kernels import errors


cdef extern from "micro/depthwise.h" nogil:
    ctypedef struct DepthwiseOps:
        LineFunction line, transposed, grouped
        int largest_group

    const DepthwiseOps *depthwise_for(Isa isa)


cdef const DepthwiseOps *ops = depthwise_for(active_isa())

cdef enum:
    MAX_LINES = 128
    SEGMENT_FLOATS = 4096  # of output: what the epilogue finds still in the L1 cache

MAX_OUTER_TAPS = MAX_LINES
LARGEST_GROUP = ops.largest_group


cdef class Depthwise(Filter):
    """`weights` are float32 [tap, input channel of a group, output channel]."""
    overwrites_residual = True

    def __init__(self, window, groups, constant_shape=None, Packed weights=None):
        super().__init__(window, groups, constant_shape)
        self.weights = weights

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef DepthwisePlan *plan = <DepthwisePlan *>call.plan
        self.resolve(call, &plan.f)
        cdef const Axis *last = &plan.f.geometry.axes[plan.f.geometry.rank - 1]
        cdef int64_t channels = self.groups * plan.f.outputs
        plan.function = line_function(&plan.f, self.window.transposed)
        if plan.function == NULL or plan.f.geometry.taps > MAX_LINES * last.taps:
            with gil:
                raise errors.InvalidArgument("the weights are not those of a depthwise filter")
        plan.call, plan.segment = call, ceil_div(SEGMENT_FLOATS, 8 * channels) * 8
        plan.segments = ceil_div(last.output, plan.segment)
        if plan.f.weights == NULL:
            plan.weights = <float *>self.weights.storage.data
        else:
            call.scratch_size = 4 * call.inputs[2].size
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef DepthwisePlan *plan = <DepthwisePlan *>call.plan
        cdef int64_t length = plan.f.geometry.axes[plan.f.geometry.rank - 1].output
        cdef int64_t channels = self.groups * plan.f.outputs, taps = plan.f.geometry.taps
        cdef int64_t lines = call.outputs[0].size // channels // length
        if plan.f.weights != NULL:
            plan.weights = <float *>call.scratch
            by_tap(<float *>call.scratch, plan.f.weights, channels, plan.f.inputs, taps)
        cdef double cost = (taps * plan.f.inputs + 8) / 64.0
        cost *= min(length, plan.segment) * channels
        parallel_ranges(call, lines * plan.segments, cost, run_segments, plan)
        return 0


cdef LineFunction line_function(const Filtering *f, bint transposed) noexcept nogil:
    if f.inputs == f.outputs == 1:
        if not transposed:
            return ops.line
        return ops.transposed if f.geometry.axes[f.geometry.rank - 1].dilation == 1 else NULL
    if transposed or min(f.inputs, f.outputs) < 1 or max(f.inputs, f.outputs) > ops.largest_group:
        return NULL
    return ops.grouped


cdef void by_tap(float *to, const float *weights, int64_t channels, int64_t inputs,
                 int64_t taps) noexcept nogil:
    cdef int64_t channel, i, tap
    for channel in range(channels):
        for i in range(inputs):
            for tap in range(taps):
                to[(tap * inputs + i) * channels + channel] = weights[tap]
            weights += taps


cdef int64_t contributing_line(const Geometry *geometry, int64_t line, int64_t tap) noexcept nogil:
    """As `input_line`, for a transposed window."""
    cdef int64_t found = 0, lines = 1, at
    cdef const Axis *axis
    cdef int i
    for i in range(geometry.rank - 2, -1, -1):
        axis = &geometry.axes[i]
        at = line % axis.output + axis.pad_before - tap % axis.taps * axis.dilation
        if at < 0 or at % axis.stride or at // axis.stride >= axis.input:
            return -1
        found += at // axis.stride * lines
        lines *= axis.input
        line //= axis.output
        tap //= axis.taps
    return found + line * lines


cdef void run_segments(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const DepthwisePlan *plan = <DepthwisePlan *>context
    cdef int64_t length = plan.f.geometry.axes[plan.f.geometry.rank - 1].output
    cdef int64_t channels = plan.call.outputs[0].shape[plan.f.geometry.rank + 1]
    cdef int64_t line = begin // plan.segments, segment = begin % plan.segments, count, first
    while begin < end:
        count, first = min(plan.segments - segment, end - begin), segment * plan.segment
        filter_pixels(plan, plan.call.epilogue,
                      <float *>plan.call.outputs[0].data + (line * length + first) * channels,
                      line, first, min(first + count * plan.segment, length))
        begin, line, segment = begin + count, line + 1, 0


cdef void filter_pixels(const DepthwisePlan *plan, const Epilogue *epilogue, float *to,
                        int64_t line, int64_t begin, int64_t end) noexcept nogil:
    cdef const Geometry *geometry = &plan.f.geometry
    cdef const Axis *last = &geometry.axes[geometry.rank - 1]
    cdef int64_t channels = geometry.channels // plan.f.inputs * plan.f.outputs, tap, found
    cdef const float *x = <float *>plan.call.inputs[0].data
    cdef const float *lines[MAX_LINES]
    cdef const float *weights[MAX_LINES]
    cdef DepthwiseLine d = DepthwiseLine(
        &lines[0], &weights[0], 0, last.input, last.taps, last.stride, last.dilation,
        last.pad_before, channels, plan.f.inputs, plan.f.outputs, begin, begin,
        <float *>(<size_t>to - 4 * begin * channels), plan.f.bias, NULL, -INFINITY, INFINITY,
    )
    for tap in range(geometry.taps // last.taps):
        if plan.function == ops.transposed:
            found = contributing_line(geometry, line, tap)
        else:
            found = input_line(geometry, line, tap)
        if found >= 0:
            lines[d.line_count] = x + found * last.input * geometry.channels
            weights[d.line_count] = plan.weights + tap * last.taps * d.inputs * channels
            d.line_count += 1
    if epilogue != NULL:
        d.low, d.high = epilogue.low, epilogue.high
        if epilogue.residual != NULL:
            d.residual = epilogue.residual + line * last.output * channels
    while d.end < end:
        d.begin, d.end = d.end, min(d.end + plan.segment, end)
        plan.function(&d)
        if epilogue != NULL and epilogue.rest != NULL:
            epilogue.rest(epilogue, d.output + d.begin * channels, channels,
                          line * last.output + d.begin, d.end - d.begin, 0, channels)
