"""Folding float32 blocks into an image: each tap is added to the pixels that it covers."""

from libc.stdint cimport int64_t

from ortpy._kernels.conv.overlap cimport overlap
from ortpy._kernels.conv.window cimport MAX_SPATIAL, Axis, Geometry, Window, shape_output
from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, Call, Kernel, Tensor, describe, expect_type, read_integers,
    set_shape, shape_of,
)
from ortpy._kernels.tensor.elementwise cimport TypedLoop, apply, typed_loop
from ortpy._kernels.tensor.strided cimport (
    Extent, Plane, Tiling, Walk, add_axis, ensure_plane, fill, run_tiles, start_walk, tile_by_rows,
)
from ortpy._kernels.tensor.views cimport as_list

from ortpy._kernels import errors


cdef enum:
    TILE_VALUES = 8192
    SHORT_ROW = 7

cdef TypedLoop add = typed_loop("Add", FLOAT32)


# Distances are in floats: to the next image, the next block and the next tap.
cdef struct Layout:
    int64_t images, channels  # the latter lie side by side
    int64_t x_image, x_block, x_tap, y_image


cdef class Col2Im(Kernel):
    """Inputs: the columns, the image's shape and a block's."""
    cdef Window window

    def __init__(self, Window window not None):
        self.window = window

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Geometry *g = <Geometry *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t[MAX_RANK] shape, block
        cdef int i, rank = read_integers(call.inputs[1], shape + 2, MAX_SPATIAL, "image_shape")
        cdef int given = read_integers(call.inputs[2], block, MAX_SPATIAL, "block_shape")
        cdef bint fits = rank == given == self.window.rank
        cdef Tensor image  # one plane, as a window expects it
        expect_type(x, FLOAT32, "the input")
        for i in range(rank if fits else 0):
            fits &= shape[i + 2] >= 0 and block[i] > 0
        if not fits:
            with gil:
                raise errors.InvalidArgument(
                    f"blocks of {as_list(block, given)} cannot tile an image of "
                    f"{as_list(shape + 2, rank)}"
                )
        shape[0] = shape[1] = 1
        set_shape(&image, FLOAT32, rank + 2, shape)
        for i in range(1, rank + 1):
            image.shape[i], image.shape[i + 1] = image.shape[i + 1], 1
        self.window.resolve(&image, block, g)
        if x.rank != 3 or x.shape[1] % g.taps or x.shape[2] != g.output_pixels:
            with gil:
                raise errors.InvalidArgument(
                    f"the input must be [batch, channels * {g.taps}, {g.output_pixels}], "
                    f"but is {shape_of(x)}"
                )
        shape[0], shape[1] = x.shape[0], x.shape[1] // g.taps
        return set_shape(call.outputs[0], FLOAT32, rank + 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Geometry *g = <Geometry *>call.plan
        cdef Layout layout = Layout(call.outputs[0].size // g.input_pixels, 1,
                                    g.taps * g.output_pixels, 1, g.output_pixels, g.input_pixels)
        fold(call, g, &layout)
        return 0


cdef class FoldTaps(Kernel):
    """Finishes a transposed convolution whose products x holds, as [batch, *pixels, tap * channel].

    The window is the convolution's, and the result has its channels last.
    """
    cdef Window window

    def __init__(self, Window window not None):
        self.window = window

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Geometry *g = <Geometry *>call.plan
        expect_type(call.inputs[0], FLOAT32, "the input")
        self.window.resolve(call.inputs[0], NULL, g)
        if g.taps < 1 or g.channels % g.taps:
            with gil:
                raise errors.InvalidArgument(f"{describe(call.inputs[0])} lacks {g.taps} taps")
        return shape_output(call.outputs[0], FLOAT32, g, g.channels // g.taps)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Geometry *g = <Geometry *>call.plan
        cdef int64_t channels = g.channels // g.taps
        cdef Layout layout = Layout(g.batch, channels, g.input_pixels * g.channels, g.channels,
                                    channels, g.output_pixels * channels)
        cdef int i
        g.input_pixels, g.output_pixels = g.output_pixels, g.input_pixels
        for i in range(g.rank):
            g.axes[i].input, g.axes[i].output = g.axes[i].output, g.axes[i].input
        fold(call, g, &layout)
        return 0


cdef void fold(const Call *call, const Geometry *g, const Layout *layout) noexcept nogil:
    """The geometry is that of cutting the image, its input, into blocks."""
    cdef int64_t tap
    fill(call, call.outputs[0], NULL)
    for tap in range(g.taps if call.inputs[0].size else 0):
        add_tap(call, g, layout, tap)


cdef void add_tap(const Call *call, const Geometry *g, const Layout *layout,
                  int64_t tap) noexcept nogil:
    cdef const float *x = <float *>call.inputs[0].data + tap * layout.x_tap
    cdef float *y = <float *>call.outputs[0].data
    cdef int64_t pixel_stride = g.input_pixels * layout.channels, tap_stride = g.taps
    cdef int64_t block_stride = g.output_pixels * layout.x_block, origin, first, count
    cdef const Axis *axis
    cdef Tiling tiling = Tiling(0, 0, 0.3, add_tile, NULL)
    cdef Walk walk
    cdef int i
    start_walk(&walk, sizeof(float))
    add_axis(&walk, layout.images, layout.y_image, layout.x_image)
    for i in range(g.rank):
        axis = &g.axes[i]
        pixel_stride, block_stride = pixel_stride // axis.input, block_stride // axis.output
        tap_stride //= axis.taps
        origin = tap // tap_stride % axis.taps * axis.dilation - axis.pad_before
        first, count = overlap(origin, axis.stride, axis.output, axis.input)
        if count == 0:
            return
        add_axis(&walk, count, min(axis.stride, axis.input) * pixel_stride, block_stride)
        x, y = x + first * block_stride, y + (origin + first * axis.stride) * pixel_stride
    add_axis(&walk, layout.channels, 1, 1)
    ensure_plane(&walk)
    tile_by_rows(&tiling, &walk, TILE_VALUES)
    run_tiles(call, &walk, &tiling, y, x, NULL)


cdef void add_tile(void *context, const Plane *tile, int worker) noexcept nogil:
    cdef Extent rows = tile.rows, columns = tile.columns
    cdef const char *x
    cdef char *y
    cdef int64_t row
    if columns.size <= SHORT_ROW and rows.size > columns.size:
        rows, columns = columns, rows
    for row in range(rows.size):
        x, y = tile.source + row * rows.source, tile.target + row * rows.target
        if columns.source == columns.target == 4 and columns.size > SHORT_ROW:
            apply(add, y, y, x, columns.size)
            continue
        for _ in range(columns.size):
            (<float *>y)[0] += (<const float *>x)[0]
            x, y = x + columns.source, y + columns.target
