"""The geometry of a sliding window."""

from ortpy._kernels.runtime.core cimport (
    ceil_div, checked_product, checked_sum, element_count, expect_rank, set_shape, span,
)

from ortpy._kernels import errors

PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
OVERHANGS = ("refused", "cut off", "padded")

cdef enum:
    EXPLICIT, VALID, SAME_UPPER, SAME_LOWER

cdef enum:
    REFUSED, CUT_OFF, PADDED


def per_axis(name, values, int count, int64_t least):
    if not values:
        return [least] * count
    if len(values) != count or min(values) < least or max(values) >= 2**31:
        raise errors.InvalidGraph(
            f"{name} must be {count} numbers from {least} to {2**31 - 1}, but is {list(values)}"
        )
    return values


cdef class Window:
    """Takes ONNX's attributes. An empty tuple stands for an attribute's default.

    `overhang` is what becomes of a window that is longer than its padded axis.
    """

    def __init__(self, int rank, kernel_shape=(), strides=(), dilations=(), pads=(),
                 auto_pad="NOTSET", bint ceil_mode=False, bint transposed=False,
                 output_padding=(), output_shape=(), overhang="refused"):
        cdef int i
        if not 1 <= rank <= MAX_SPATIAL:
            raise errors.InvalidGraph(f"a window needs 1 to {MAX_SPATIAL} spatial axes, not {rank}")
        if (auto_pad or "NOTSET") not in PADDINGS:
            raise errors.InvalidGraph(f"auto_pad is {auto_pad!r}, not one of {', '.join(PADDINGS)}")
        self.rank, self.ceil_mode, self.transposed = rank, ceil_mode, transposed
        self.padding = PADDINGS.index(auto_pad or "NOTSET")
        self.has_output_shape, self.overhang = bool(output_shape), OVERHANGS.index(overhang)
        kernel_shape = per_axis("kernel_shape", kernel_shape, rank, 1)
        strides = per_axis("strides", strides, rank, 1)
        dilations = per_axis("dilations", dilations, rank, 1)
        pads = per_axis("pads", pads if self.padding == EXPLICIT else (), 2 * rank, 0)
        output_padding = per_axis("output_padding", output_padding, rank, 0)
        if len(output_shape) == rank + 2:  # some exporters include the batch and the channels
            output_shape = output_shape[2:]
        output_shape = per_axis("output_shape", output_shape, rank, 0)
        for i in range(rank):
            self.axes[i] = Axis(0, output_shape[i], kernel_shape[i], strides[i], dilations[i],
                                pads[i], pads[rank + i])
            self.output_padding[i] = output_padding[i]

    def output_size(self, int index, int64_t size):
        """The length of spatial axis `index` of the output, for an input of length `size`."""
        cdef Axis axis = self.axes[range(self.rank)[index]]
        axis.input = size
        settle(self, &axis, index)
        return axis.output

    def axes_for(self, sizes, taps):
        """Each spatial axis as a dict, for an input of these sizes and a window of these taps."""
        cdef Axis axis
        axes = []
        for index in range(self.rank):
            axis = self.axes[index]
            axis.input, axis.taps = sizes[index], taps[index]
            settle(self, &axis, index)
            axes.append(axis)
        return axes

    cdef int resolve(self, const Tensor *x, const int64_t *taps,
                     Geometry *geometry) except -1 nogil:
        cdef int64_t outputs[MAX_SPATIAL]
        cdef int i
        expect_rank(x, self.rank + 2, "the input")
        geometry.rank, geometry.batch = self.rank, x.shape[0]
        geometry.channels = x.shape[self.rank + 1]
        geometry.input_pixels, geometry.taps = span(x, 1, self.rank + 1), 1
        for i in range(self.rank):
            geometry.axes[i] = self.axes[i]
            geometry.axes[i].input = x.shape[i + 1]
            if taps != NULL:
                geometry.axes[i].taps = taps[i]
            settle(self, &geometry.axes[i], i)
            geometry.taps = checked_product(geometry.taps, geometry.axes[i].taps)
            outputs[i] = geometry.axes[i].output
        geometry.output_pixels = element_count(outputs, self.rank)
        return 0


cdef int settle(Window window, Axis *axis, int index) except -1 nogil:
    cdef int64_t reach = checked_product(axis.taps - 1, axis.dilation) + 1
    cdef bint same = window.padding == SAME_UPPER or window.padding == SAME_LOWER
    cdef int64_t room
    if window.transposed:
        room = checked_sum(checked_product(axis.input, axis.stride), reach) - axis.stride
        room += window.output_padding[index]
        if same and not window.has_output_shape:
            axis.output = min(axis.input * axis.stride, room)
        if same or window.has_output_shape:
            split_padding(axis, max(room - axis.output, 0), window.padding == SAME_UPPER)
        else:
            axis.output = room - axis.pad_before - axis.pad_after
    elif same:
        axis.output = ceil_div(axis.input, axis.stride)
        room = (axis.output - 1) * axis.stride + reach
        split_padding(axis, max(room - axis.input, 0), window.padding == SAME_UPPER)
    else:
        room = axis.input + axis.pad_before + axis.pad_after - reach
        if room < 0 and window.overhang != REFUSED and axis.input > 0:
            # ONNX's shape inference divides towards zero: short by less than a stride, the axis
            # has one window, and by less than two strides none.
            axis.output = 1 - (-room) // axis.stride
            if axis.output >= 0:
                axis.pad_after -= room if window.overhang == PADDED else 0
                return 0
        if window.ceil_mode and window.padding == EXPLICIT:
            room += axis.stride - 1
        axis.output = room // axis.stride + 1 if room >= 0 else -1
        # No window may start in the padding at the end.
        if window.ceil_mode and (axis.output - 1) * axis.stride >= axis.input + axis.pad_before:
            axis.output -= 1
    if axis.output < 0:
        with gil:
            raise errors.InvalidArgument(
                f"spatial axis {index} has length {axis.input}, too short for a window of {reach} "
                f"with padding {axis.pad_before} and {axis.pad_after}"
            )
    return 0


cdef void split_padding(Axis *axis, int64_t total, bint odd_one_after) noexcept nogil:
    axis.pad_before = total // 2 if odd_one_after else total - total // 2
    axis.pad_after = total - axis.pad_before


cdef int shape_output(Tensor *y, int dtype, const Geometry *geometry,
                      int64_t channels) except -1 nogil:
    cdef int64_t shape[MAX_RANK]
    cdef int i
    shape[0], shape[geometry.rank + 1] = geometry.batch, channels
    for i in range(geometry.rank):
        shape[i + 1] = geometry.axes[i].output
    return set_shape(y, dtype, geometry.rank + 2, shape)
