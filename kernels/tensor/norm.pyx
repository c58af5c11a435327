# distutils: sources = kernels/native/micro/norm.c
"""float32 layer, RMS and group normalisation."""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, Call, Epilogue, Isa, Kernel, Tensor, active_isa, ceil_div, checked_axis,
    checked_product, describe, expect_type, optional_input, optional_output, parallel_ranges, reuse,
    set_shape, shape_like, span,
)

from ortpy._kernels import errors


cdef extern from "micro/norm.h" nogil:
    ctypedef struct RowNorm:
        int64_t length
        const float *scale
        const float *bias
        float epsilon
        bint centred
    ctypedef struct Moments:
        float centre, offset, variance
    enum:
        MAX_NORM_ROWS
    ctypedef struct NormOps:
        void (*rows)(const RowNorm *, const float *, float *, int, float *, float *) noexcept nogil
        Moments (*row_moments)(const float *, int64_t) noexcept nogil
        void (*column_moments)(const float *, int64_t, int64_t, float *) noexcept nogil
        void (*rescale_row)(const float *, float *, int64_t, float, float, float) noexcept nogil
        void (*rescale_columns)(const float *, float *, int64_t, int64_t,
                                const float *) noexcept nogil
    const NormOps *norm_for(Isa isa)


cdef enum:
    CACHED_VALUES = 4096  # how many are worked on at a time
    LEAST_BAND = 64  # pixels

cdef const NormOps *ops = norm_for(active_isa())


cdef int read_terms(const Call *call, int index, int64_t count, const char *role,
                    const float **terms) except -1 nogil:
    cdef const Tensor *tensor = optional_input(call, index)
    terms[0] = NULL
    if tensor != NULL:
        expect_type(tensor, FLOAT32, role)
        if tensor.size != count:
            with gil:
                raise errors.InvalidArgument(
                    f"{role.decode()} must have {count} values, but is {describe(tensor)}"
                )
        terms[0] = <const float *>tensor.data
    return 0


cdef int shape_result(Call *call) except -1 nogil:
    shape_like(call.outputs[0], call.inputs[0])
    if call.epilogue == NULL:  # which might read the input again
        reuse(call, 0, call.outputs[0])
    return 0


cdef inline void apply_epilogue(const Call *call, int64_t first, int64_t count) noexcept nogil:
    """Over `count` values of the output, which are whole rows of its last axis."""
    cdef const Epilogue *epilogue = call.epilogue
    cdef Tensor *y = call.outputs[0]
    cdef int64_t width = y.shape[y.rank - 1]
    if epilogue != NULL and count:
        epilogue.whole(epilogue, <float *>y.data + first, width, first // width, count // width, 0,
                       width)


cdef struct Layers:
    RowNorm norm
    int64_t rows
    const Call *call


cdef class LayerNorm(Kernel):
    """Normalises `axis` and all later axes together. RMS normalisation if not `centred`.

    Inputs: x, and optionally scale and bias. Outputs: y, and optionally mean and inverse deviation.
    """
    cdef int64_t axis
    cdef float epsilon
    cdef bint centred

    def __init__(self, int64_t axis, float epsilon, bint centred):
        self.axis, self.epsilon, self.centred = axis, epsilon, centred

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Layers *job = <Layers *>call.plan
        cdef int64_t shape[MAX_RANK]
        expect_type(x, FLOAT32, "the input")
        cdef int i, axis = checked_axis(self.axis, x.rank)
        job.call, job.rows, job.norm.length = call, span(x, 0, axis), span(x, axis, x.rank)
        job.norm.epsilon, job.norm.centred = self.epsilon, self.centred
        read_terms(call, 1, job.norm.length, "scale", &job.norm.scale)
        read_terms(call, 2, job.norm.length, "bias", &job.norm.bias)
        for i in range(x.rank):
            shape[i] = x.shape[i] if i < axis else 1
        for i in range(1, min(call.output_count, 3)):
            set_shape(call.outputs[i], FLOAT32, x.rank, shape)
        return shape_result(call)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Layers *job = <Layers *>call.plan
        parallel_ranges(call, job.rows, 5 + 0.12 * job.norm.length, normalise_rows, job)
        return 0


cdef void normalise_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Layers *job = <Layers *>context
    cdef const float *x = <const float *>job.call.inputs[0].data
    cdef float *y = <float *>job.call.outputs[0].data
    cdef Tensor *means = optional_output(job.call, 1)
    cdef Tensor *inverses = optional_output(job.call, 2)
    cdef float unwanted[2][MAX_NORM_ROWS]
    cdef int64_t length = job.norm.length, count
    cdef int64_t batch = min(1 + CACHED_VALUES // (length + 1), <int64_t>MAX_NORM_ROWS)
    while begin < end:
        count = min(batch, end - begin)
        ops.rows(&job.norm, x + begin * length, y + begin * length, count,
                 <float *>means.data + begin if means != NULL else &unwanted[0][0],
                 <float *>inverses.data + begin if inverses != NULL else &unwanted[1][0])
        apply_epilogue(job.call, begin * length, count * length)
        begin += count


cdef struct Groups:
    const Call *call
    int64_t batch, channels, pixels, groups
    int64_t band, bands  # with channels last, the pixels are worked on a band at a time
    const float *scale
    const float *bias
    float epsilon
    float *moments  # [batch, bands, 3, channels]
    float *terms  # [batch, 3, channels]


cdef class GroupNorm(Kernel):
    """Inputs: x, and optionally a scale and a bias for each channel. No `groups`: one a channel."""
    cdef int64_t groups
    cdef float epsilon
    cdef bint channels_last

    def __init__(self, int64_t groups, float epsilon, bint channels_last):
        self.groups, self.epsilon, self.channels_last = groups, epsilon, channels_last

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Groups *job = <Groups *>call.plan
        expect_type(x, FLOAT32, "the input")
        if x.rank < 2:
            with gil:
                raise errors.InvalidArgument(f"the input, {describe(x)}, has no axis of channels")
        job.call, job.epsilon, job.batch = call, self.epsilon, x.shape[0]
        job.channels = x.shape[x.rank - 1 if self.channels_last else 1]
        job.pixels = span(x, 1, x.rank - 1) if self.channels_last else span(x, 2, x.rank)
        job.groups = self.groups if self.groups else max(job.channels, 1)
        if job.groups < 0 or job.channels % job.groups:
            with gil:
                raise errors.InvalidArgument(
                    f"{job.channels} channels do not divide into {job.groups} groups"
                )
        read_terms(call, 1, job.channels, "scale", &job.scale)
        read_terms(call, 2, job.channels, "bias", &job.bias)
        job.bands = 0
        if x.size and (self.channels_last or x.rank == 2):
            job.band = max(CACHED_VALUES // job.channels, LEAST_BAND)
            job.bands = ceil_div(job.pixels, job.band)
            call.scratch_size = checked_product(job.batch * job.channels, 12 * (job.bands + 1))
        return shape_result(call)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Groups *job = <Groups *>call.plan
        cdef int64_t members = job.channels // job.groups
        cdef double band_cost = 0.06 * min(job.band, job.pixels) * job.channels
        if job.bands == 0:
            parallel_ranges(call, job.batch * job.groups, 20 + 0.15 * members * job.pixels,
                            normalise_planes, job)
            return 0
        job.terms = <float *>call.scratch
        job.moments = job.terms + 3 * job.batch * job.channels
        parallel_ranges(call, job.batch * job.bands, band_cost, measure_bands, job)
        parallel_ranges(call, job.batch * job.groups, 10 + members * job.bands, pool_bands, job)
        parallel_ranges(call, job.batch * job.bands, band_cost, rescale_bands, job)
        return 0


cdef void normalise_planes(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Groups *job = <Groups *>context
    cdef const float *x = <const float *>job.call.inputs[0].data
    cdef float *y = <float *>job.call.outputs[0].data
    cdef int64_t members = job.channels // job.groups, pixels = job.pixels, group, plane, channel
    cdef Moments found
    cdef float inverse, factor, bias
    for group in range(begin, end):
        found = ops.row_moments(x + group * members * pixels, members * pixels)
        inverse = 1 / sqrt(found.variance + job.epsilon)
        for plane in range(group * members, (group + 1) * members):
            channel = plane % job.channels
            factor = inverse * (job.scale[channel] if job.scale != NULL else 1)
            bias = job.bias[channel] if job.bias != NULL else 0
            ops.rescale_row(x + plane * pixels, y + plane * pixels, pixels, found.centre, factor,
                            bias - found.offset * factor)
            apply_epilogue(job.call, plane * pixels, pixels)


cdef inline int64_t band_size(const Groups *job, int64_t band) noexcept nogil:
    return min(job.band, job.pixels - band * job.band)


cdef inline int64_t band_start(const Groups *job, int64_t task) noexcept nogil:
    return (task // job.bands * job.pixels + task % job.bands * job.band) * job.channels


cdef void measure_bands(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Groups *job = <Groups *>context
    cdef int64_t task
    for task in range(begin, end):
        ops.column_moments(<const float *>job.call.inputs[0].data + band_start(job, task),
                           band_size(job, task % job.bands), job.channels,
                           job.moments + 3 * task * job.channels)


cdef void pool_bands(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Merges the moments of each group's bands and channels into the terms that rescale it."""
    cdef Groups *job = <Groups *>context
    cdef int64_t width = job.channels, members = width // job.groups, task, first, band, c
    cdef const float *moments
    cdef float *terms
    cdef double origin, total, squares, mean, weight, factor
    for task in range(begin, end):
        first = task % job.groups * members
        moments = job.moments + 3 * width * job.bands * (task // job.groups)
        terms = job.terms + 3 * width * (task // job.groups)
        origin, total, squares = moments[first], 0, 0
        for band in range(job.bands):
            weight = band_size(job, band)
            for c in range(first, first + members):
                mean = moments[c] - origin + moments[width + c]
                total += weight * mean
                squares += weight * (moments[2 * width + c] + mean * mean)
            moments += 3 * width
        mean = total / (members * job.pixels)
        squares = max(squares / (members * job.pixels) - mean * mean, 0.0)
        mean += origin
        for c in range(first, first + members):
            factor = (job.scale[c] if job.scale != NULL else 1) / sqrt(squares + job.epsilon)
            terms[c], terms[width + c] = mean, factor
            terms[2 * width + c] = (
                (job.bias[c] if job.bias != NULL else 0) - (mean - terms[c]) * factor
            )


cdef void rescale_bands(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Groups *job = <Groups *>context
    cdef const float *x = <const float *>job.call.inputs[0].data
    cdef float *y = <float *>job.call.outputs[0].data
    cdef int64_t width = job.channels, batch = max(CACHED_VALUES // width, 1)
    cdef int64_t task, first, left, rows
    for task in range(begin, end):
        first, left = band_start(job, task), band_size(job, task % job.bands)
        while left:
            rows = min(left, batch)
            ops.rescale_columns(x + first, y + first, rows, width,
                                job.terms + 3 * width * (task // job.bands))
            apply_epilogue(job.call, first, rows * width)
            first, left = first + rows * width, left - rows
