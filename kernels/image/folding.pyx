"""Col2Im in float32: each tap of the blocks is added to the pixels that it covers."""

from libc.stdint cimport int64_t

from ortpy._kernels.conv.overlap cimport overlap
from ortpy._kernels.conv.window cimport MAX_SPATIAL, Axis, Geometry, Window
from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, Call, Kernel, Tensor, expect_type, read_integers, set_shape, shape_of,
)
from ortpy._kernels.tensor.elementwise cimport TypedLoop, apply, typed_loop
from ortpy._kernels.tensor.strided cimport (
    Plane, Tiling, Walk, add_axis, ensure_plane, fill, run_tiles, start_walk, tile_by_rows,
)
from ortpy._kernels.tensor.views cimport as_list

from ortpy._kernels import errors


cdef enum:
    TILE_VALUES = 8192
    SHORT_ROW = 12

cdef TypedLoop add = typed_loop("Add", FLOAT32)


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
        cdef int64_t tap
        fill(call, call.outputs[0], NULL)
        for tap in range((<Geometry *>call.plan).taps if call.inputs[0].size else 0):
            add_tap(call, <Geometry *>call.plan, tap)
        return 0


cdef void add_tap(const Call *call, const Geometry *g, int64_t tap) noexcept nogil:
    cdef const float *x = <float *>call.inputs[0].data + tap * g.output_pixels
    cdef float *y = <float *>call.outputs[0].data
    cdef int64_t pixel_stride = g.input_pixels, block_stride = g.output_pixels, tap_stride = g.taps
    cdef int64_t origin, first, count
    cdef const Axis *axis
    cdef Tiling tiling = Tiling(0, 0, 0.3, add_tile, NULL)
    cdef Walk walk
    cdef int i
    start_walk(&walk, sizeof(float))
    add_axis(&walk, call.outputs[0].size // g.input_pixels, g.input_pixels,
             g.taps * g.output_pixels)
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
    ensure_plane(&walk)
    tile_by_rows(&tiling, &walk, TILE_VALUES)
    run_tiles(call, &walk, &tiling, y, x, NULL)


cdef void add_tile(void *context, const Plane *tile, int worker) noexcept nogil:
    cdef int64_t count = tile.columns.size, row, i
    cdef int64_t y_step = tile.columns.target // 4, x_step = tile.columns.source // 4
    cdef const float *x
    cdef float *y
    for row in range(tile.rows.size):
        x = <const float *>(tile.source + row * tile.rows.source)
        y = <float *>(tile.target + row * tile.rows.target)
        if x_step == y_step == 1 and count > SHORT_ROW:
            apply(add, y, y, x, count)
        else:
            for i in range(count):
                y[i * y_step] += x[i * x_step]
