"""Reading channels-last images at computed positions: GridSample, RoiAlign and DeformConv."""

from libc.math cimport INFINITY, NAN, ceil, fabs, floor, fmod, isfinite, rint
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT64, MAX_RANK, Call, Kernel, Tensor,
    checked_product, describe, expect_rank, expect_tensor, expect_type, item_size, optional_input,
    parallel_ranges, set_shape, span,
)
from ortpy._kernels.tensor.reals cimport load_real, store_real
from ortpy._kernels.image.resize cimport blend_rows
from ortpy._kernels.image.resize_axes cimport CUBIC, LINEAR, NEAREST, cubic_weight
from ortpy._kernels.conv.window cimport MAX_SPATIAL, Geometry, Window, shape_output

from ortpy._kernels import errors

MODES = ("nearest", "linear", "cubic")
PADDINGS = ("zeros", "border", "reflection")

cdef enum:
    ZEROS, BORDER, REFLECTION
cdef enum:
    TERMS_AT_ONCE = 16
    FEW_CHANNELS = 4
    MAX_SAMPLING_RATIO = 1024


# A weighted sum of pixels, gathered term by term.
cdef struct Mix:
    const char *image
    char *target
    int64_t channels, pixel_bytes
    bint in_double, started
    int count
    const float *pixels[TERMS_AT_ONCE]
    float weights[TERMS_AT_ONCE]


# The positions that one sample reads along one axis. Those outside the image are left out.
cdef struct Stencil:
    int count
    int64_t at[4]
    double weights[4]


cdef inline void set_up(Mix *mix, const Tensor *x) noexcept nogil:
    mix.pixel_bytes = x.shape[x.rank - 1] * item_size(x.dtype)
    mix.in_double = x.dtype == FLOAT64 or x.dtype == COMPLEX128
    mix.channels = mix.pixel_bytes // (8 if mix.in_double else 4)
    mix.count, mix.started = 0, False


cdef inline void flush(Mix *mix) noexcept nogil:
    if not mix.in_double:
        blend_rows(<float *>mix.target, mix.pixels, mix.weights, mix.count, mix.channels,
                   mix.started)
    elif not mix.started:
        memset(mix.target, 0, mix.channels * sizeof(double))
    mix.count, mix.started = 0, True


cdef inline void finish(Mix *mix) noexcept nogil:
    flush(mix)
    mix.started = False


cdef inline void add_pixel(Mix *mix, int64_t pixel, double weight) noexcept nogil:
    cdef const char *source = mix.image + pixel * mix.pixel_bytes
    cdef int64_t c
    if mix.in_double or mix.count == TERMS_AT_ONCE:
        flush(mix)
    if mix.in_double:
        for c in range(mix.channels):
            (<double *>mix.target)[c] += weight * (<double *>source)[c]
    else:
        mix.pixels[mix.count], mix.weights[mix.count] = <float *>source, <float>weight
        mix.count += 1


cdef void add_sample(Mix *mix, const Stencil *stencils, const int64_t *lengths, int rank,
                     int64_t pixel, double weight) noexcept nogil:
    cdef int i
    for i in range(stencils.count):
        if rank == 1:
            add_pixel(mix, pixel * lengths[0] + stencils.at[i], weight * stencils.weights[i])
        else:
            add_sample(mix, stencils + 1, lengths + 1, rank - 1,
                       pixel * lengths[0] + stencils.at[i], weight * stencils.weights[i])


cdef inline double folded(double x, int64_t length, int padding, bint aligned) noexcept nogil:
    """Where the padding makes position x read. Nowhere, if x is NaN."""
    cdef double margin = 0 if aligned else 0.5, period = 2 * (length - 1 + 2 * margin)
    if padding == ZEROS or 0 <= x <= length - 1 or x != x:
        return x
    if padding == REFLECTION and period > 0 and isfinite(x):
        x = fmod(fabs(x + margin), period)
        x = min(x, period - x) - margin
    return min(max(x, 0.0), length - 1.0)


cdef inline void place(Stencil *stencil, double x, int64_t length, int mode, int padding,
                       bint aligned) noexcept nogil:
    cdef int i, taps = 4 if mode == CUBIC else 2 if mode == LINEAR else 1
    cdef double at, distance
    if mode != CUBIC:
        x = folded(x, length, padding, aligned)
    cdef double first = rint(x) if mode == NEAREST else floor(x) - (mode == CUBIC)
    stencil.count = 0
    for i in range(taps):
        at, distance = first + i, fabs(first + i - x)
        if mode == CUBIC:
            at = folded(at, length, padding, aligned)
        if 0 <= at < length:
            stencil.at[stencil.count] = <int64_t>at
            stencil.weights[stencil.count] = (cubic_weight(distance, -0.75) if mode == CUBIC
                                              else 1 - distance)
            stencil.count += 1


cdef int expect_real(const Tensor *tensor, const char *role) except -1 nogil:
    return 0 if tensor.dtype == FLOAT64 else expect_type(tensor, FLOAT32, role)


cdef struct GridForm:
    int mode, padding
    bint aligned


cdef inline double position_of(double coordinate, int64_t length, bint aligned) noexcept nogil:
    cdef double share = (coordinate + 1) * 0.5
    return share * (length - 1) if aligned else share * length - 0.5


cdef inline bint sample_interior(const Tensor *x, int64_t image, const float *point, bint aligned,
                                 float *y) noexcept nogil:
    """The common case in brief: bilinear, in float32, with all four corners inside the image."""
    cdef int64_t c, height = x.shape[1], width = x.shape[2], channels = x.shape[3]
    cdef double across = position_of(point[0], width, aligned)
    cdef double down = position_of(point[1], height, aligned)
    if not (0 <= across < width - 1 and 0 <= down < height - 1):
        return False
    cdef int64_t left = <int64_t>across, top = <int64_t>down
    cdef float one = 1, u = <float>(across - left), v = <float>(down - top)
    cdef const float *upper = <float *>x.data + ((image * height + top) * width + left) * channels
    cdef const float *lower = upper + width * channels
    cdef const float *corners[4]
    cdef float weights[4]
    corners[:] = [upper, upper + channels, lower, lower + channels]
    weights[:] = [(one - u) * (one - v), u * (one - v), (one - u) * v, u * v]
    if channels > FEW_CHANNELS:
        blend_rows(y, corners, weights, 4, channels, False)
        return True
    for c in range(channels):
        y[c] = (weights[0] * corners[0][c] + weights[1] * corners[1][c]
                + weights[2] * corners[2][c] + weights[3] * corners[3][c])
    return True


cdef void sample_grid(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const GridForm *form = <GridForm *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef const Tensor *grid = call.inputs[1]
    cdef int i, rank = x.rank - 2
    cdef int64_t point, length, pixel, points = span(grid, 1, rank + 1)
    cdef Stencil stencils[MAX_SPATIAL]
    cdef bint inside, is_common = (rank == 2 and form.mode == LINEAR
                                   and x.dtype == grid.dtype == FLOAT32)
    cdef int64_t image = begin // points
    cdef double at
    cdef Mix mix
    set_up(&mix, x)
    mix.image = <char *>x.data
    for point in range(begin, end):
        image += point == (image + 1) * points
        mix.target = <char *>call.outputs[0].data + point * mix.pixel_bytes
        if is_common and sample_interior(x, image, <float *>grid.data + 2 * point, form.aligned,
                                         <float *>mix.target):
            continue
        for i in range(rank):
            length = x.shape[i + 1]
            at = load_real(grid.data, grid.dtype, (point + 1) * rank - 1 - i)
            at = position_of(at, length, form.aligned)
            if grid.dtype == FLOAT32 and form.mode == NEAREST:
                at = <float>at  # or a tie would be broken by the grid's rounding error
            place(&stencils[i], at, length, form.mode, form.padding, form.aligned)
        if form.mode != NEAREST:
            add_sample(&mix, stencils, &x.shape[1], rank, image, 1)
            finish(&mix)
            continue
        inside, pixel = True, image
        for i in range(rank):
            inside = inside and stencils[i].count
            pixel = pixel * x.shape[i + 1] + stencils[i].at[0] if inside else 0
        if inside:
            memcpy(mix.target, mix.image + pixel * mix.pixel_bytes, mix.pixel_bytes)
        else:
            memset(mix.target, 0, mix.pixel_bytes)


cdef class GridSample(Kernel):
    cdef GridForm form

    def __init__(self, mode, padding, bint aligned):
        if mode not in MODES or padding not in PADDINGS:
            raise errors.InvalidGraph(f"mode {mode!r} with padding_mode {padding!r} is not valid")
        self.form = GridForm(MODES.index(mode), PADDINGS.index(padding), aligned)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *grid = call.inputs[1]
        cdef int64_t shape[MAX_RANK]
        expect_tensor(x, "the input")
        if self.form.mode != NEAREST and x.dtype not in (COMPLEX64, COMPLEX128):
            expect_real(x, "the input")
        expect_real(grid, "the grid")
        expect_rank(grid, x.rank, "the grid")
        if x.rank < 3 or grid.shape[0] != x.shape[0] or grid.shape[x.rank - 1] != x.rank - 2:
            with gil:
                raise errors.InvalidArgument(
                    f"the grid must have the input's batch size and {x.rank - 2} coordinates for "
                    f"each point, but is {describe(grid)}"
                )
        memcpy(shape, grid.shape, sizeof(shape))
        shape[x.rank - 1] = x.shape[x.rank - 1]
        memcpy(call.plan, &self.form, sizeof(GridForm))
        return set_shape(call.outputs[0], x.dtype, x.rank, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *y = call.outputs[0]
        parallel_ranges(call, span(y, 0, y.rank - 1), 30 + 0.2 * y.shape[y.rank - 1], sample_grid,
                        call)
        return 0


cdef struct RoiForm:
    int64_t bins[2]
    int64_t sampling_ratio
    double scale
    bint half_pixel, takes_maximum


# The samples of one bin along one axis. Only those from `begin` to `end` can be in the image.
cdef struct Samples:
    double first, step, count
    int64_t begin, end


cdef Samples samples_of(const RoiForm *form, const Tensor *rois, int64_t roi, int axis,
                        int64_t position, int64_t length) noexcept nogil:
    cdef double start = load_real(rois.data, rois.dtype, 4 * roi + 1 - axis) * form.scale
    cdef double size = load_real(rois.data, rois.dtype, 4 * roi + 3 - axis) * form.scale - start
    cdef Samples samples
    size = (size if form.half_pixel else max(size, 1.0)) / form.bins[axis]
    samples.count = form.sampling_ratio or ceil(<float>size if rois.dtype == FLOAT32 else size)
    samples.step = size / samples.count
    samples.first = start - 0.5 * form.half_pixel + position * size + samples.step / 2
    samples.begin, samples.end = 0, form.sampling_ratio
    if not form.sampling_ratio and samples.count >= 1 and fabs(samples.first) + size < 1e15:
        samples.begin = <int64_t>min(max((-1 - samples.first) / samples.step, 0.0), samples.count)
        samples.end = <int64_t>min(max((length - samples.first) / samples.step + 2, 0.0),
                                   samples.count)
    return samples


cdef inline bint place_sample(Stencil *stencil, const Samples *samples, int64_t i,
                              int64_t length) noexcept nogil:
    cdef double at = samples.first + i * samples.step
    place(stencil, at if -1 <= at <= length else NAN, length, LINEAR, BORDER, True)
    return stencil.count


cdef void keep_maxima(Mix *mix, const Stencil *stencils, int64_t width, int dtype) noexcept nogil:
    """ONNX takes the maximum over the weighted corners, not over the interpolated samples."""
    cdef int i, j
    cdef int64_t c, first
    cdef double value
    for i in range(stencils[0].count):
        for j in range(stencils[1].count):
            first = (stencils[0].at[i] * width + stencils[1].at[j]) * mix.channels
            for c in range(mix.channels):
                value = load_real(mix.image, dtype, first + c)
                value *= stencils[0].weights[i] * stencils[1].weights[j]
                store_real(mix.target, dtype, c, max(value, load_real(mix.target, dtype, c)))


cdef void align_bins(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const RoiForm *form = <RoiForm *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef const Tensor *rois = call.inputs[1]
    cdef const int64_t *images = <int64_t *>call.scratch
    cdef int64_t index, roi, i, j, c, whole, height = x.shape[1], width = x.shape[2]
    cdef Stencil stencils[2]
    cdef Samples down, across
    cdef double least
    cdef Mix mix
    set_up(&mix, x)
    for index in range(begin, end):
        roi = index // form.bins[1] // form.bins[0]
        down = samples_of(form, rois, roi, 0, index // form.bins[1] % form.bins[0], height)
        across = samples_of(form, rois, roi, 1, index % form.bins[1], width)
        mix.image = <char *>x.data + images[roi] * height * width * mix.pixel_bytes
        mix.target = <char *>call.outputs[0].data + index * mix.pixel_bytes
        whole = 0  # samples with all four corners in the image
        if form.takes_maximum:
            for c in range(mix.channels):
                store_real(mix.target, x.dtype, c, -INFINITY)
        for i in range(down.begin, down.end):
            if not place_sample(&stencils[0], &down, i, height):
                continue
            for j in range(across.begin, across.end):
                place_sample(&stencils[1], &across, j, width)
                whole += stencils[0].count + stencils[1].count == 4
                if form.takes_maximum:
                    keep_maxima(&mix, stencils, width, x.dtype)
                else:
                    add_sample(&mix, stencils, &x.shape[1], 2, 0, 1 / (down.count * across.count))
        if not form.takes_maximum:
            finish(&mix)
        elif not whole or whole < down.count * across.count:  # a missing corner counts as 0
            for c in range(mix.channels):
                least = load_real(mix.target, x.dtype, c)
                store_real(mix.target, x.dtype, c, max(least, 0.0))


cdef class RoiAlign(Kernel):
    cdef RoiForm form

    def __init__(self, int64_t height, int64_t width, int64_t sampling_ratio, double scale,
                 bint half_pixel, bint takes_maximum):
        if min(height, width) < 1 or not 0 <= sampling_ratio <= MAX_SAMPLING_RATIO:
            raise errors.InvalidGraph(
                f"an output of {height} x {width} with sampling_ratio {sampling_ratio} is not valid"
            )
        self.form = RoiForm([height, width], sampling_ratio, scale, half_pixel, takes_maximum)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *rois = call.inputs[1]
        expect_real(x, "the input")
        expect_rank(x, 4, "the input")
        expect_real(rois, "rois")
        expect_rank(rois, 2, "rois")
        expect_type(call.inputs[2], INT64, "batch_indices")
        if rois.shape[1] != 4 or call.inputs[2].size != rois.shape[0]:
            with gil:
                raise errors.InvalidArgument("each region needs 4 coordinates and a batch index")
        cdef int64_t[4] shape = [rois.shape[0], self.form.bins[0], self.form.bins[1], x.shape[3]]
        (<RoiForm *>call.plan)[0] = self.form
        call.scratch_size = rois.shape[0] * sizeof(int64_t)
        return set_shape(call.outputs[0], x.dtype, 4, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *y = call.outputs[0]
        cdef int64_t *images = <int64_t *>call.scratch  # a copy, which no other thread can change
        cdef int64_t roi, batch = call.inputs[0].shape[0]
        memcpy(images, call.inputs[2].data, y.shape[0] * sizeof(int64_t))
        for roi in range(y.shape[0]):
            if not 0 <= images[roi] < batch:
                with gil:
                    raise errors.InvalidArgument(
                        f"batch_indices[{roi}] is {images[roi]}, but there are {batch} images"
                    )
        parallel_ranges(call, span(y, 0, 3), 100 + y.shape[3], align_bins, call)
        return 0


cdef struct DeformPlan:
    Geometry geometry
    int64_t group_channels, offset_groups


cdef void deform_pixels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const DeformPlan *plan = <DeformPlan *>call.plan
    cdef const Geometry *geometry = &plan.geometry
    cdef const Tensor *x = call.inputs[0]
    cdef const Tensor *mask = optional_input(call, 3)
    cdef int64_t size = item_size(x.dtype), shared = geometry.channels // plan.offset_groups
    cdef int64_t taps = geometry.taps, width = plan.group_channels
    cdef int64_t sample, pixel, tap, first, c, column
    cdef Stencil stencils[MAX_SPATIAL]
    cdef double at, weight
    cdef Mix mix
    cdef int i
    set_up(&mix, x)
    for sample in range(begin * plan.offset_groups * taps, end * plan.offset_groups * taps):
        pixel, tap = sample // taps // plan.offset_groups, sample % taps
        for i in range(geometry.rank - 1, -1, -1):
            at = (pixel % geometry.axes[i].output * geometry.axes[i].stride
                  + tap % geometry.axes[i].taps * geometry.axes[i].dilation
                  - geometry.axes[i].pad_before)
            at += load_real(call.inputs[2].data, x.dtype, sample * geometry.rank + i)
            place(&stencils[i], at, geometry.axes[i].input, LINEAR, ZEROS, True)
            pixel, tap = pixel // geometry.axes[i].output, tap // geometry.axes[i].taps
        weight = load_real(mask.data, x.dtype, sample) if mask != NULL else 1
        first = c = sample // taps % plan.offset_groups * shared
        while c < first + shared:
            mix.channels = min(first + shared - c, width - c % width)
            column = (c // width * taps + sample % taps) * width + c % width
            column += sample // taps // plan.offset_groups * taps * geometry.channels
            mix.image = <char *>x.data + c * size
            mix.target = <char *>call.outputs[0].data + column * size
            add_sample(&mix, stencils, &x.shape[1], geometry.rank, pixel, weight)
            finish(&mix)
            c += mix.channels


cdef int expect_per_pixel(const Tensor *tensor, const Tensor *y, int64_t count,
                          const char *role) except -1 nogil:
    cdef int i
    expect_type(tensor, y.dtype, role)
    expect_rank(tensor, y.rank, role)
    for i in range(y.rank):
        if tensor.shape[i] != (count if i == y.rank - 1 else y.shape[i]):
            with gil:
                raise errors.InvalidArgument(
                    f"{role.decode()} must have {count} channels for each pixel of the output"
                )
    return 0


cdef class DeformedPatches(Kernel):
    """What each output pixel of a DeformConv reads, ordered by group, tap and channel."""
    cdef Window window
    cdef int64_t groups, offset_groups

    def __init__(self, Window window not None, int64_t groups, int64_t offset_groups):
        if min(groups, offset_groups) < 1:
            raise errors.InvalidGraph("group and offset_group must be positive")
        self.window, self.groups, self.offset_groups = window, groups, offset_groups

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef DeformPlan *plan = <DeformPlan *>call.plan
        cdef Geometry *geometry = &plan.geometry
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *w = call.inputs[1]
        cdef Tensor *y = call.outputs[0]
        expect_real(x, "the input")
        expect_rank(w, self.window.rank + 2, "the weights")
        self.window.resolve(x, &w.shape[2], geometry)
        if (geometry.channels != checked_product(w.shape[1], self.groups)
                or geometry.channels % self.offset_groups):
            with gil:
                raise errors.InvalidArgument(
                    f"{geometry.channels} channels do not make {self.groups} groups of "
                    f"{w.shape[1]} and {self.offset_groups} offset groups"
                )
        plan.group_channels, plan.offset_groups = w.shape[1], self.offset_groups
        shape_output(y, x.dtype, geometry, checked_product(geometry.taps, geometry.channels))
        cdef int64_t samples = checked_product(geometry.taps, self.offset_groups)
        expect_per_pixel(call.inputs[2], y, samples * geometry.rank, "offset")
        if optional_input(call, 3) != NULL:
            expect_per_pixel(call.inputs[3], y, samples, "mask")
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Geometry *geometry = &(<DeformPlan *>call.plan).geometry
        parallel_ranges(call, geometry.batch * geometry.output_pixels,
                        geometry.taps * (50 + 0.2 * geometry.channels), deform_pixels, call)
        return 0
