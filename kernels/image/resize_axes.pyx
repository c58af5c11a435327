"""What Resize does along each axis.

Lengths and coordinates are computed in float32, the type of `scales`: 10 * 0.7 is then 7. Only
rounding to the nearest pixel needs more, to tell a tie.
"""

from libc.math cimport ceil, fabs, floor, rint
from libc.stdint cimport INT32_MAX

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, Tensor, checked_axis, describe, expect_tensor, optional_input, read_integers,
)
from ortpy._kernels.tensor.reals cimport load_real, store_real

from ortpy._kernels import errors

MODES = ("nearest", "linear", "cubic")
COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
               "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
# The last is the rule of opset 10: floor when enlarging, ceil when shrinking.
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "by_direction")
ASPECT_POLICIES = ("stretch", "not_larger", "not_smaller")

cdef enum:
    HALF_PIXEL, SYMMETRIC, PYTORCH, ALIGN_CORNERS, ASYMMETRIC, TF_HALF_PIXEL, CROP
cdef enum:
    PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL, BY_DIRECTION
cdef enum:
    STRETCH, NOT_LARGER, NOT_SMALLER


cdef int choice(str name, str value, tuple options) except -1:
    if value not in options:
        raise errors.InvalidGraph(f"{name} is {value!r}, not one of {', '.join(options)}")
    return options.index(value)


cpdef int64_t scaled_length(int64_t length, float scale) noexcept nogil:
    """-1 if there is no such length."""
    cdef float product = <float>length * scale
    if scale == 1:
        return length
    return <int64_t>product if scale > 0 and product < 2.0**62 else -1


cdef inline Tensor *unless_empty(Tensor *tensor) noexcept nogil:
    return NULL if tensor == NULL or tensor.size == 0 else tensor


cdef int expect_floats(const Tensor *tensor, int count, const char *role) except -1 nogil:
    if tensor.dtype not in (FLOAT32, FLOAT64) or tensor.size != count:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must be {count} floats, but is {describe(tensor)}"
            )
    return 0


cdef int apply_scales(const Tensor *scales, ResizedAxis **chosen, int count) except -1 nogil:
    cdef int i
    expect_floats(scales, count, "scales")
    for i in range(count):
        chosen[i].scale = <float>load_real(scales.data, scales.dtype, i)
        chosen[i].output = scaled_length(chosen[i].input, chosen[i].scale)
        if chosen[i].output < 0:
            with gil:
                raise errors.InvalidArgument(
                    f"scales[{i}] is {chosen[i].scale}, which is not positive or is too large"
                )
    return 0


cdef int apply_sizes(const Tensor *sizes, ResizedAxis **chosen, int count,
                     int policy) except -1 nogil:
    cdef int64_t lengths[MAX_RANK]
    cdef double scale, common = -1
    cdef int i
    if read_integers(sizes, lengths, count, "sizes") != count:
        with gil:
            raise errors.InvalidArgument(f"sizes must have {count} values, but has {sizes.size}")
    for i in range(count):
        if lengths[i] < 0 or (lengths[i] and not chosen[i].input):
            with gil:
                raise errors.InvalidArgument(
                    f"an axis of length {chosen[i].input} cannot be resized to {lengths[i]}"
                )
        scale = <double>lengths[i] / chosen[i].input if chosen[i].input else 1
        chosen[i].output, chosen[i].scale = lengths[i], <float>scale
        if i == 0 or (scale < common if policy == NOT_LARGER else scale > common):
            common = scale
    if policy != STRETCH:
        for i in range(count):
            chosen[i].scale = <float>common
            chosen[i].output = <int64_t>min(common * chosen[i].input + 0.5, 2.0**62)
    return 0


cdef float coordinate(int kind, const ResizedAxis *axis, float o) noexcept nogil:
    cdef float half = 0.5, one = 1, length = axis.input
    cdef float last = axis.input - 1, steps = axis.output - 1
    cdef float centred = (o + half) / axis.scale - half
    if kind == ASYMMETRIC:
        return o / axis.scale
    if kind == TF_HALF_PIXEL:
        return (o + half) / axis.scale
    if kind == SYMMETRIC:
        return centred + half * length * (one - axis.output / (axis.scale * length))
    if kind == ALIGN_CORNERS:
        return o * last / steps if steps else 0
    if kind == CROP:
        if not steps:
            return half * (axis.start + axis.end) * last
        return axis.start * last + o * (axis.end - axis.start) * last / steps
    return 0 if kind == PYTORCH and not steps else centred


cdef double exact_coordinate(int kind, const ResizedAxis *axis, double o) noexcept nogil:
    """With one division, by the fraction that the scale stands for, so that a half is exact."""
    cdef double above = rint(<double>axis.scale * axis.input), below = axis.input
    if <float>(above / below) != axis.scale:
        above, below = rint(axis.scale * 1e4), 1e4
    if <float>(above / below) != axis.scale:
        above, below = axis.scale, 1
    if kind == ASYMMETRIC:
        return o * below / above
    if kind == TF_HALF_PIXEL:
        return (o + 0.5) * below / above
    if kind == SYMMETRIC:
        return (o + 0.5 - 0.5 * axis.output) * below / above + 0.5 * (axis.input - 1)
    if kind == ALIGN_CORNERS:
        return o * (axis.input - 1) / max(axis.output - 1, 1)
    return 0 if kind == PYTORCH and axis.output == 1 else (o + 0.5) * below / above - 0.5


cdef inline double rounded(int rounding, double x, float scale) noexcept nogil:
    if rounding == PREFER_FLOOR:
        return ceil(x - 0.5)
    if rounding == PREFER_CEIL:
        return floor(x + 0.5)
    return ceil(x) if rounding == CEIL or (rounding == BY_DIRECTION and scale < 1) else floor(x)


cdef inline double filter_scale(Sampling self, const ResizedAxis *axis) noexcept nogil:
    return axis.scale if self.antialias and axis.scale < 1 else 1


cdef void place_filter(Sampling self, ResizedAxis *axis, int64_t o, double x,
                       int weight_type) noexcept nogil:
    cdef int64_t tap, at, first = <int64_t>floor(x) - axis.taps // 2 + 1
    cdef double distance, weight, total = 0
    for tap in range(axis.taps):
        distance = fabs(first + tap - x) * filter_scale(self, axis)
        if self.exclude_outside and not 0 <= first + tap < axis.input:
            weight = 0
        elif self.mode == CUBIC:
            weight = cubic_weight(distance, self.cubic_a)
        else:
            weight = max(1 - distance, 0.0)
        total += weight
        at = tap * axis.output + o
        axis.indices[at] = <int32_t>min(max(first + tap, 0), axis.input - 1)
        store_real(axis.weights, weight_type, at, weight)
    if total and (self.antialias or self.exclude_outside):
        for tap in range(axis.taps):
            at = tap * axis.output + o
            weight = load_real(axis.weights, weight_type, at)
            store_real(axis.weights, weight_type, at, weight / total)


cdef class Sampling:
    def __init__(self, mode, coordinates, rounding, aspect_policy, axes, bint antialias,
                 bint exclude_outside, double cubic_a):
        self.mode = choice("mode", mode, MODES)
        self.coordinates = choice("coordinate_transformation_mode", coordinates, COORDINATES)
        self.rounding = choice("nearest_mode", rounding, ROUNDINGS)
        self.aspect_policy = choice("keep_aspect_ratio_policy", aspect_policy, ASPECT_POLICIES)
        self.antialias, self.exclude_outside, self.cubic_a = antialias, exclude_outside, cubic_a
        if len(axes) > MAX_RANK:
            raise errors.InvalidGraph(f"axes has {len(axes)} entries, more than any tensor's rank")
        self.axis_count = len(axes)
        for i, axis in enumerate(axes):
            self.axes[i] = axis

    cdef int measure(self, const Call *call, ResizedAxis *axes) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef const Tensor *roi = unless_empty(optional_input(call, 1))
        cdef const Tensor *scales = unless_empty(optional_input(call, 2))
        cdef const Tensor *sizes = unless_empty(optional_input(call, 3))
        cdef ResizedAxis *chosen[MAX_RANK]
        cdef ResizedAxis *axis
        cdef int i, index, seen = 0, count = self.axis_count or x.rank
        cdef double radius
        expect_tensor(x, "the input")
        for i in range(x.rank):
            axes[i] = ResizedAxis(x.shape[i], x.shape[i], 0, 1, 0, 1, NULL, NULL, 0, x.shape[i])
        for i in range(count):
            index = checked_axis(self.axes[i], x.rank) if self.axis_count else i
            if seen & (1 << index):
                with gil:
                    raise errors.InvalidArgument(f"axes names axis {index} twice")
            seen |= 1 << index
            chosen[i] = &axes[index]
        if count and (scales == NULL) == (sizes == NULL):
            with gil:
                raise errors.InvalidArgument("exactly one of scales and sizes must be given")
        if scales != NULL:
            apply_scales(scales, chosen, count)
        elif sizes != NULL:
            apply_sizes(sizes, chosen, count, self.aspect_policy)
        if self.coordinates == CROP and roi != NULL:
            expect_floats(roi, 2 * count, "roi")
            for i in range(count):
                chosen[i].start = <float>load_real(roi.data, roi.dtype, i)
                chosen[i].end = <float>load_real(roi.data, roi.dtype, count + i)
        for i in range(count):
            axis = chosen[i]
            if not axis.output or (axis.output == axis.input and axis.scale == 1
                                   and axis.start == 0 and axis.end == 1):
                continue
            if max(axis.input, axis.output) > INT32_MAX or not fabs(axis.end - axis.start) < 1e9:
                with gil:
                    raise errors.InvalidArgument(
                        f"resizing an axis from {axis.input} to {axis.output}, over the region "
                        f"{axis.start} to {axis.end}, is out of range"
                    )
            radius = (2 if self.mode == CUBIC else 1) / filter_scale(self, axis)
            axis.taps = 1 if self.mode == NEAREST else 2 * <int64_t>ceil(radius)
        return 0

    cdef void tabulate(self, ResizedAxis *axis, int weight_type) noexcept nogil:
        cdef double x, last = axis.input - 1
        cdef int64_t o
        cdef bint has_ties = self.mode == NEAREST and self.rounding in (PREFER_FLOOR, PREFER_CEIL)
        axis.inside_begin, axis.inside_end = axis.output, 0
        for o in range(axis.output):
            if has_ties and self.coordinates != CROP:
                x = exact_coordinate(self.coordinates, axis, o)
            else:
                x = coordinate(self.coordinates, axis, o)
            if self.coordinates != CROP or 0 <= x <= last:
                axis.inside_begin, axis.inside_end = min(axis.inside_begin, o), o + 1
            else:
                x = last if x > last else 0
            if self.mode == NEAREST:
                axis.indices[o] = <int32_t>min(max(rounded(self.rounding, x, axis.scale), 0), last)
            else:
                place_filter(self, axis, o, x, weight_type)
