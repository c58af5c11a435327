# distutils: sources = kernels/native/micro/resample.c
"""Resize, along any set of axes.

The last resized axis makes a row, and whatever follows it a pixel. For each output row, the input
rows that the earlier axes call for are blended into one, which is then resampled.

Rows too short to fill vectors are resized for a group of planes at once: [32, 4, 4] is copied to
[4, 4, 32], whose pixels are long, and the result is copied back.
"""

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, MAX_RANK, UINT8, Call, Isa, Kernel, Tensor,
    active_isa, ceil_div, checked_product, checked_sum, describe, item_size, parallel_ranges,
    round_up, set_shape, share, span,
)
from ortpy._kernels.tensor.elementwise cimport convert
from ortpy._kernels.tensor.reals cimport is_real, store_real
from ortpy._kernels.tensor.strided cimport transpose_runs
from ortpy._kernels.image.resize_axes cimport NEAREST, ResizedAxis, Sampling

from ortpy._kernels import errors


cdef extern from "micro/resample.h" nogil:
    ctypedef struct Taps:
        const int32_t *indices
        const float *weights
        int64_t taps, step
    ctypedef struct ResampleOps:
        void (*blend)(float *, const float **, const float *, int, int64_t, int) noexcept nogil
        void (*interpolate)(float *, const float *, const Taps *, int64_t, int64_t) noexcept nogil
        void (*pick)(char *, const char *, const int32_t *, int64_t, int64_t) noexcept nogil
        void (*blend_bytes)(float *, const uint8_t *, float, int64_t, int) noexcept nogil
        void (*round_to_bytes)(uint8_t *, const float *, int64_t) noexcept nogil
    const ResampleOps *resample_for(Isa isa)


cdef enum:
    ROWS_AT_ONCE = 16
    SEGMENT_BYTES = 32768  # long rows are cut up, for the cache and for the threads
    CONVERTED = 256  # values at a time
    SHORT_ROW = 40  # values
    GROUP_BYTES = 256 << 10
    LEAST_GROUP = 16
    LARGEST_GROUP = 128


cdef struct Plan:
    ResizedAxis axes[MAX_RANK]
    int last  # the last resized axis, or -1
    int dtype  # a complex number counts as two floats
    int weight_type
    bint nearest
    int64_t inner, pixel_bytes, rows, segment_pixels
    int64_t blend_bytes  # of each worker's part of the scratch space
    double extrapolation_value
    const char *x
    char *y
    # Planes begin at the first resized axis. With no `group`, they are resized where they are.
    int first
    int64_t planes, group, input_pixels, output_pixels, group_bytes


# Part of one output row.
cdef struct Segment:
    int64_t position[MAX_RANK]  # along the axes before the last resized one
    int64_t begin, end
    char *row  # where the whole output row starts
    char *blended


cdef void blend_rows(float *y, const float **rows, const float *weights, int count, int64_t length,
                     bint adds) noexcept nogil:
    resample_for(active_isa()).blend(y, rows, weights, count, length, adds)


cdef void extrapolate(const Plan *plan, char *row, int64_t begin, int64_t end) noexcept nogil:
    cdef int64_t i
    if is_real(plan.dtype):
        for i in range(begin * plan.inner, end * plan.inner):
            store_real(row, plan.dtype, i, plan.extrapolation_value)
    elif begin < end:
        memset(row + begin * plan.pixel_bytes, 0, (end - begin) * plan.pixel_bytes)


cdef inline const char *source_row(const Plan *plan, const Segment *segment, const int64_t *taps,
                                   double *weight) noexcept nogil:
    """The input row at one tap of each earlier axis. Multiplies `weight`, if any, by its share."""
    cdef const ResizedAxis *axis
    cdef int64_t at, row = 0
    cdef int i
    for i in range(plan.last):
        axis = &plan.axes[i]
        at = segment.position[i]
        if axis.taps:
            if weight != NULL:
                at += taps[i] * axis.output
                weight[0] *= ((<float *>axis.weights)[at] if plan.weight_type == FLOAT32
                              else (<double *>axis.weights)[at])
            at = axis.indices[at]
        row = row * axis.input + at
    return plan.x + row * plan.axes[plan.last].input * plan.pixel_bytes


cdef inline bint next_taps(const Plan *plan, int64_t *taps) noexcept nogil:
    cdef int i
    for i in range(plan.last - 1, -1, -1):
        taps[i] += 1
        if taps[i] < plan.axes[i].taps:
            return True
        taps[i] = 0
    return False


cdef inline (int64_t, int64_t) elements_read(const Plan *plan,
                                             const Segment *segment) noexcept nogil:
    cdef const ResizedAxis *axis = &plan.axes[plan.last]
    cdef const int32_t *last_tap = axis.indices + (axis.taps - 1) * axis.output
    return (min(axis.indices[segment.begin], axis.indices[segment.end - 1]) * plan.inner,
            (max(last_tap[segment.begin], last_tap[segment.end - 1]) + 1) * plan.inner)


cdef inline void resample(const Plan *plan, const Segment *segment, const float *row,
                          float *y) noexcept nogil:
    cdef const ResizedAxis *axis = &plan.axes[plan.last]
    cdef Taps taps = Taps(axis.indices + segment.begin, <float *>axis.weights + segment.begin,
                          axis.taps, axis.output)
    resample_for(active_isa()).interpolate(y, row, &taps, segment.end - segment.begin, plan.inner)


cdef void interpolate_floats(const Plan *plan, const Segment *segment) noexcept nogil:
    cdef const float *rows[ROWS_AT_ONCE]
    cdef float weights[ROWS_AT_ONCE]
    cdef int64_t taps[MAX_RANK]
    cdef const float *source = <float *>segment.blended
    cdef int64_t low, high
    cdef int count = 0
    cdef bint more = True, adds = False
    cdef double weight
    low, high = elements_read(plan, segment)
    memset(taps, 0, sizeof(taps))
    while more:
        weight = 1
        rows[count] = <float *>source_row(plan, segment, taps, &weight) + low
        weights[count] = <float>weight
        count += weight != 0
        more = next_taps(plan, taps)
        if not (more or adds) and count == 1 and weights[0] == 1:
            source = rows[0] - low
        elif count == ROWS_AT_ONCE or not more:
            blend_rows(<float *>segment.blended + low, rows, weights, count, high - low, adds)
            count, adds = 0, True
    resample(plan, segment, source, <float *>segment.row + segment.begin * plan.inner)


cdef void interpolate_bytes(const Plan *plan, const Segment *segment) noexcept nogil:
    cdef const ResampleOps *ops = resample_for(active_isa())
    cdef float *blended = <float *>segment.blended
    cdef float *resampled = blended + plan.axes[plan.last].input * plan.inner
    cdef int64_t taps[MAX_RANK]
    cdef int64_t low, high
    cdef const uint8_t *row
    cdef bint more = True, adds = False
    cdef double weight
    low, high = elements_read(plan, segment)
    memset(taps, 0, sizeof(taps))
    while more:
        weight = 1
        row = <uint8_t *>source_row(plan, segment, taps, &weight)
        ops.blend_bytes(blended + low, row + low, <float>weight, high - low, adds)
        more, adds = next_taps(plan, taps), True
    resample(plan, segment, blended, resampled)
    ops.round_to_bytes(<uint8_t *>segment.row + segment.begin * plan.inner, resampled,
                       (segment.end - segment.begin) * plan.inner)


cdef void interpolate_in_double(const Plan *plan, const Segment *segment) noexcept nogil:
    cdef const ResizedAxis *axis = &plan.axes[plan.last]
    cdef int64_t inner = plan.inner, item = item_size(plan.dtype)
    cdef int64_t count = (segment.end - segment.begin) * inner
    cdef double *blended = <double *>segment.blended
    cdef double *resampled = blended + axis.input * inner
    cdef double values[CONVERTED]
    cdef int64_t taps[MAX_RANK]
    cdef int64_t low, high, first, i, o, tap
    cdef const int32_t *indices
    cdef const double *weights
    cdef const char *row
    cdef bint more = True
    cdef double weight
    low, high = elements_read(plan, segment)
    memset(taps, 0, sizeof(taps))
    memset(blended + low, 0, (high - low) * sizeof(double))
    while more:
        weight = 1
        row = source_row(plan, segment, taps, &weight)
        first = low if weight else high
        while first < high:
            convert(values, FLOAT64, row + first * item, plan.dtype, min(high - first, CONVERTED))
            for i in range(min(high - first, CONVERTED)):
                blended[first + i] += weight * values[i]
            first += CONVERTED
        more = next_taps(plan, taps)
    memset(resampled, 0, count * sizeof(double))
    for tap in range(axis.taps):
        indices = axis.indices + tap * axis.output + segment.begin
        weights = <double *>axis.weights + tap * axis.output + segment.begin
        if inner == 1:
            for o in range(count):
                resampled[o] += weights[o] * blended[indices[o]]
            continue
        for o in range(segment.end - segment.begin):
            for i in range(inner):
                resampled[o * inner + i] += weights[o] * blended[indices[o] * inner + i]
    store_reals(segment.row + segment.begin * inner * item, plan.dtype, resampled, count)


cdef inline void store_reals(char *y, int dtype, const double *values,
                             int64_t count) noexcept nogil:
    cdef int64_t i
    if dtype == INT32:  # in a loop of its own, the type is a constant
        for i in range(count):
            store_real(y, INT32, i, values[i])
    else:
        for i in range(count):
            store_real(y, dtype, i, values[i])


cdef void resize_segment(const Plan *plan, Segment *segment) noexcept nogil:
    cdef const ResizedAxis *axis = &plan.axes[plan.last]
    cdef int64_t begin = max(segment.begin, axis.inside_begin)
    cdef int64_t end = min(segment.end, axis.inside_end)
    cdef int i
    for i in range(plan.last):
        if not plan.axes[i].inside_begin <= segment.position[i] < plan.axes[i].inside_end:
            end = begin
    if begin >= end:
        extrapolate(plan, segment.row, segment.begin, segment.end)
        return
    extrapolate(plan, segment.row, segment.begin, begin)
    extrapolate(plan, segment.row, end, segment.end)
    segment.begin, segment.end = begin, end
    if plan.nearest:
        resample_for(active_isa()).pick(
            segment.row + begin * plan.pixel_bytes, source_row(plan, segment, NULL, NULL),
            axis.indices + begin, end - begin, plan.pixel_bytes,
        )
    elif plan.dtype == FLOAT32:
        interpolate_floats(plan, segment)
    elif plan.dtype == UINT8:
        interpolate_bytes(plan, segment)
    else:
        interpolate_in_double(plan, segment)


cdef void resize_segments(const Plan *plan, int64_t begin, int64_t end,
                          char *blended) noexcept nogil:
    cdef int64_t width = plan.axes[plan.last].output, parts = ceil_div(width, plan.segment_pixels)
    cdef int64_t row = begin // parts, first = begin % parts * plan.segment_pixels
    cdef Segment segment
    cdef int i
    segment.blended = blended
    segment.row = plan.y + row * width * plan.pixel_bytes
    for i in range(plan.last - 1, -1, -1):
        segment.position[i] = row % plan.axes[i].output
        row //= plan.axes[i].output
    for _ in range(begin, end):
        segment.begin, segment.end = first, min(first + plan.segment_pixels, width)
        resize_segment(plan, &segment)
        first += plan.segment_pixels
        if first >= width:
            first = 0
            segment.row += width * plan.pixel_bytes
            for i in range(plan.last - 1, -1, -1):
                segment.position[i] += 1
                if segment.position[i] < plan.axes[i].output:
                    break
                segment.position[i] = 0


cdef void resize_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Plan *plan = <Plan *>call.plan
    resize_segments(plan, begin, end, call.scratch + worker * plan.blend_bytes)


cdef void resize_groups(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Plan *whole = <Plan *>call.plan
    cdef Plan plan = whole[0]
    cdef char *blended = call.scratch + worker * plan.blend_bytes
    cdef char *x = blended + plan.blend_bytes - plan.group_bytes
    cdef int64_t size = whole.pixel_bytes, index, first, count
    cdef int i
    plan.x, plan.y = x, x + round_up(plan.group * plan.input_pixels * size, 64)
    for i in range(plan.first):
        plan.axes[i].input = plan.axes[i].output = plan.axes[i].inside_end = 1
    for index in range(begin, end):
        first = index * plan.group
        count = min(plan.group, plan.planes - first)
        plan.inner, plan.pixel_bytes = count * whole.inner, count * size
        transpose_runs(x, whole.x + first * plan.input_pixels * size, count, plan.input_pixels,
                       size)
        resize_segments(&plan, 0, whole.rows // plan.planes, blended)
        transpose_runs(whole.y + first * plan.output_pixels * size, plan.y, plan.output_pixels,
                       count, size)


cdef void group_planes(Plan *plan, const Tensor *x, const Tensor *y) noexcept nogil:
    cdef int64_t width = y.shape[plan.last]
    plan.first = 0
    while not plan.axes[plan.first].taps:
        plan.first += 1
    plan.planes = span(x, 0, plan.first)
    plan.input_pixels = span(x, plan.first, plan.last + 1)
    plan.output_pixels = span(y, plan.first, plan.last + 1)
    cdef int64_t plane_bytes = (plan.input_pixels + plan.output_pixels) * plan.pixel_bytes
    plan.group = min(GROUP_BYTES // plane_bytes, <int64_t>LARGEST_GROUP, plan.planes)
    plan.group -= plan.group % LEAST_GROUP
    if width * plan.inner > SHORT_ROW or plan.inner > 4:
        plan.group = 0
    plan.group_bytes = round_up(plan.group * plane_bytes, 64) + 64 if plan.group else 0
    if plan.group:
        plan.segment_pixels = width


cdef inline int64_t table_entries(const ResizedAxis *axis) except -1 nogil:
    return round_up(checked_product(axis.taps, axis.output), 16)


cdef class Resize(Kernel):
    cdef Sampling sampling
    cdef double extrapolation_value

    def __init__(self, Sampling sampling not None, double extrapolation_value):
        self.sampling, self.extrapolation_value = sampling, extrapolation_value

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        cdef int64_t shape[MAX_RANK]
        cdef int64_t pixels, entries = 0
        cdef int i
        self.sampling.measure(call, plan.axes)
        plan.last, plan.nearest = -1, self.sampling.mode == NEAREST
        for i in range(x.rank):
            shape[i] = plan.axes[i].output
            if plan.axes[i].taps:
                plan.last, entries = i, checked_sum(entries, table_entries(&plan.axes[i]))
        set_shape(y, x.dtype, x.rank, shape)
        if y.size == 0:
            return 0
        if plan.last < 0:
            share(y, x, 0)
            return 0
        plan.dtype, plan.extrapolation_value = x.dtype, self.extrapolation_value
        plan.rows, plan.inner = span(y, 0, plan.last), span(y, plan.last + 1, y.rank)
        plan.pixel_bytes = plan.inner * item_size(x.dtype)
        plan.segment_pixels = ceil_div(SEGMENT_BYTES, plan.pixel_bytes)
        if x.dtype in (COMPLEX64, COMPLEX128):
            plan.dtype, plan.inner = FLOAT32 if x.dtype == COMPLEX64 else FLOAT64, 2 * plan.inner
        if not (plan.nearest or is_real(plan.dtype)):
            with gil:
                raise errors.InvalidArgument(f"{describe(x)} can only be resized in nearest mode")
        plan.weight_type = FLOAT32 if plan.dtype in (FLOAT32, UINT8) else FLOAT64
        group_planes(plan, x, y)
        plan.blend_bytes = 0
        if not plan.nearest:
            pixels = x.shape[plan.last] + (0 if plan.dtype == FLOAT32 else plan.segment_pixels)
            pixels *= max(plan.group, 1)
            plan.blend_bytes = round_up(pixels * plan.inner * item_size(plan.weight_type), 64)
        plan.blend_bytes += plan.group_bytes
        call.scratch_size = checked_sum(checked_product(plan.blend_bytes, call.threads),
                                        entries * (sizeof(int32_t) + sizeof(double)))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef ResizedAxis *axis
        cdef double taps = 1
        cdef int i
        if plan.last < 0:
            return 0
        cdef char *tables = call.scratch + call.threads * plan.blend_bytes
        for i in range(plan.last + 1):
            axis = &plan.axes[i]
            if axis.taps:
                axis.weights = tables
                axis.indices = <int32_t *>(tables + table_entries(axis) * sizeof(double))
                tables = <char *>(axis.indices + table_entries(axis))
                self.sampling.tabulate(axis, plan.weight_type)
                taps += axis.taps
        cdef int64_t width = plan.axes[plan.last].output
        cdef double cost = 10 + 0.01 * taps * min(width, plan.segment_pixels) * plan.pixel_bytes
        plan.x, plan.y = <char *>call.inputs[0].data, <char *>call.outputs[0].data
        if plan.group:
            parallel_ranges(call, ceil_div(plan.planes, plan.group), 0.02 * taps * plan.group_bytes,
                            resize_groups, call)
        else:
            parallel_ranges(call, plan.rows * ceil_div(width, plan.segment_pixels), cost,
                            resize_range, call)
        return 0
