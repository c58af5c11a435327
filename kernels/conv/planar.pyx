# distutils: sources = kernels/native/micro/planar.c
"""Convolution and transposed convolution to a few channels, with vectors along the pixels.

Both are computed as stride-1 correlations over a grid of cells. A stride splits the larger side,
the input or (if transposed) the output, into phases that have one pixel in each cell. A tile of the
input is copied into a padded plane for each phase and channel. In a plane that is read as one line,
every tap is a fixed offset; the results for the padding's cells are computed too, and dropped.

With 3 x 3 taps and pads of 1, images of 4 x 4 become grids of 6 x 6, with taps at offsets 0, 1, 2,
6, 7, 8, 12, 13 and 14. Dozens of them make one line.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.conv.filters cimport Filter, Filtering
from ortpy._kernels.conv.overlap cimport overlap
from ortpy._kernels.conv.window cimport MAX_SPATIAL, Axis, Geometry
from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, Call, Isa, Tensor, active_isa, ceil_div, checked_product, checked_sum,
    expect_rank, parallel_ranges, round_up, set_shape,
)
from ortpy._kernels.tensor.strided cimport Walk, add_axis, run_copy, start_walk


cdef extern from "micro/planar.h" nogil:
    ctypedef struct PlanarTap:
        int64_t offset, weight
    ctypedef struct Correlation:
        const float *x
        const float *weights
        const float *bias
        float *y
        const PlanarTap *taps
        int64_t tap_count, length, inputs, outputs, x_stride, y_stride, input_stride, output_stride
    ctypedef struct PlanarOps:
        void (*correlate)(const Correlation *) noexcept nogil
    const PlanarOps *planar_for(Isa isa)


cdef enum:
    TILE_FLOATS = 8192  # in a tile's planes, if it need not be larger
    LEAST_CELLS = 256

cdef const PlanarOps *ops = planar_for(active_isa())


# Along one axis, phase p of cell i is the tensor's pixel origin + i * step + p.
cdef struct Placing:
    int64_t origin, step, phases, length


# The input or the output. Strides are in floats.
cdef struct Side:
    Placing axes[MAX_SPATIAL]
    int64_t channels, phases, image_stride, channel_stride, pixel_stride
    bint is_in_place  # it has the grid's layout already


cdef struct Plan:
    Filtering f
    const Call *call
    int64_t groups
    bint transposed
    Side x, y
    int64_t cells[MAX_SPATIAL]  # that have results
    int64_t reach[MAX_SPATIAL]  # how many more the taps read
    int64_t pitches[MAX_SPATIAL]
    int64_t images, rows  # in a tile; rows are cells along the first axis
    int64_t image_pitch, plane_pitch
    # Scratch holds the taps in the order of their output phases, where each phase's begin, and each
    # worker's planes.
    int64_t starts_at, planes_at, worker_floats


cdef struct Tile:
    int64_t image, images, row, rows


cdef class PlanarConv(Filter):
    """The output has its channels first, and so has the input unless `channels_last`."""
    cdef bint channels_last

    def __init__(self, window, groups, bint channels_last):
        super().__init__(window, groups)
        self.channels_last = channels_last

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        self.resolve_planar(call, &plan.f)
        if call.outputs[0].size == 0:
            return 0
        cdef const Geometry *g = &plan.f.geometry
        cdef int64_t channels = self.groups * plan.f.outputs
        plan.call, plan.groups, plan.transposed = call, self.groups, self.window.transposed
        plan.x.channels, plan.x.image_stride = g.channels, g.channels * g.input_pixels
        plan.x.channel_stride = 1 if self.channels_last else g.input_pixels
        plan.x.pixel_stride = g.channels if self.channels_last else 1
        plan.y.channels, plan.y.image_stride = channels, channels * g.output_pixels
        plan.y.channel_stride, plan.y.pixel_stride = g.output_pixels, 1
        cut_into_cells(plan)
        size_tiles(plan)
        plan.starts_at = checked_product(g.taps, sizeof(PlanarTap))
        plan.planes_at = round_up(checked_sum(plan.starts_at,
                                              checked_product(plan.y.phases + 1, 8)), 64)
        call.scratch_size = checked_sum(plan.planes_at,
                                        checked_product(plan.worker_floats, 4 * call.threads))
        return 0

    cdef int resolve_planar(self, Call *call, Filtering *f) except -1 nogil:
        """Has `resolve` look at tensors of the same sizes with their channels last."""
        cdef Tensor x = call.inputs[0][0], y = call.outputs[0][0]
        cdef Tensor *operands[4]
        cdef int64_t shape[MAX_RANK]
        cdef int i, last = self.window.rank + 1
        cdef Call turned
        expect_rank(&x, last + 1, "the input")
        for i in range(1, 1 if self.channels_last else last):
            x.shape[i], x.shape[i + 1] = x.shape[i + 1], x.shape[i]
        operands[:] = [&x, call.inputs[1], call.inputs[2], &y]
        turned.inputs, turned.input_count, turned.outputs = operands, 3, operands + 3
        self.resolve(&turned, f)
        shape[0], shape[1] = y.shape[0], y.shape[last]
        for i in range(1, last):
            shape[i + 1] = y.shape[i]
        return set_shape(call.outputs[0], FLOAT32, y.rank, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef int64_t tiles = (ceil_div(plan.f.geometry.batch, plan.images)
                              * ceil_div(plan.cells[0], plan.rows))
        cdef double cell_cost = 0.2 * (plan.x.channels * plan.x.phases
                                       + plan.y.channels * plan.y.phases)
        cell_cost += 0.015 * plan.f.geometry.taps * plan.f.inputs * plan.y.channels
        list_taps(plan, <PlanarTap *>call.scratch, <int64_t *>(call.scratch + plan.starts_at))
        parallel_ranges(call, tiles, 100 + cell_cost * plan.plane_pitch, run_tiles, plan)
        return 0


cdef int cut_into_cells(Plan *plan) except -1 nogil:
    cdef const Axis *axis
    cdef int64_t extent, first
    cdef int i
    plan.x.phases = plan.y.phases = plan.image_pitch = 1
    for i in range(plan.f.geometry.rank - 1, -1, -1):
        axis = &plan.f.geometry.axes[i]
        extent = (axis.taps - 1) * axis.dilation
        plan.reach[i] = extent // axis.stride
        if plan.transposed:
            first = axis.pad_before // axis.stride
            plan.cells[i] = ceil_div(axis.pad_before + axis.output, axis.stride) - first
            plan.x.axes[i] = Placing(first - plan.reach[i], 1, 1, axis.input)
            plan.y.axes[i] = Placing(first * axis.stride - axis.pad_before, axis.stride,
                                     axis.stride, axis.output)
        else:
            plan.cells[i] = axis.output
            plan.x.axes[i] = Placing(-axis.pad_before, axis.stride, min(axis.stride, extent + 1),
                                     axis.input)
            plan.y.axes[i] = Placing(0, 1, 1, axis.output)
        plan.x.phases = checked_product(plan.x.phases, plan.x.axes[i].phases)
        plan.y.phases = checked_product(plan.y.phases, plan.y.axes[i].phases)
        plan.pitches[i] = plan.image_pitch
        plan.image_pitch = checked_product(plan.image_pitch, plan.cells[i] + plan.reach[i])
    return 0


cdef inline int64_t last_phases(const Plan *plan, const Side *side) noexcept nogil:
    return side.axes[plan.f.geometry.rank - 1].phases


cdef int size_tiles(Plan *plan) except -1 nogil:
    """A tile is several whole images, or some rows of one."""
    cdef int64_t planes = checked_sum(checked_product(plan.x.channels, plan.x.phases),
                                      checked_product(plan.y.channels, last_phases(plan, &plan.y)))
    cdef int64_t wanted = max(TILE_FLOATS // planes, <int64_t>LEAST_CELLS)
    plan.images = min(max(wanted // plan.image_pitch, 1), plan.f.geometry.batch)
    plan.rows = max(ceil_div(wanted, plan.pitches[0]), 3 * plan.reach[0])
    plan.rows = ceil_div(plan.cells[0], ceil_div(plan.cells[0], plan.rows))
    plan.image_pitch = (plan.rows + plan.reach[0]) * plan.pitches[0]
    # An odd number of cache lines, so that the planes do not compete for the same sets.
    plan.plane_pitch = round_up(plan.images * plan.image_pitch, 16) | 16
    plan.worker_floats = checked_product(planes, plan.plane_pitch)
    plan.x.is_in_place = matches_grid(plan, &plan.x, plan.reach[0])
    plan.y.is_in_place = matches_grid(plan, &plan.y, 0)
    return 0


cdef bint matches_grid(const Plan *plan, const Side *side, int64_t extra_rows) noexcept nogil:
    cdef const Placing *axis
    cdef int i
    for i in range(plan.f.geometry.rank):
        axis = &side.axes[i]
        if axis.origin or axis.step != 1:
            return False
        if axis.length != plan.cells[i] + (plan.reach[i] if i else extra_rows):
            return False
    return plan.images == 1 and side.pixel_stride == 1


cdef void list_taps(const Plan *plan, PlanarTap *taps, int64_t *starts) noexcept nogil:
    """A counting sort by output phase."""
    cdef int64_t tap, phase, offset
    memset(starts, 0, 8 * (plan.y.phases + 1))
    for tap in range(plan.f.geometry.taps):
        starts[place_tap(plan, tap, &offset)] += 1
    for phase in range(plan.y.phases):
        starts[phase + 1] += starts[phase]
    for tap in range(plan.f.geometry.taps - 1, -1, -1):
        phase = place_tap(plan, tap, &offset)
        starts[phase] -= 1
        taps[starts[phase]] = PlanarTap(offset, tap)


cdef int64_t place_tap(const Plan *plan, int64_t tap, int64_t *offset) noexcept nogil:
    """Returns the output phase that a tap adds to."""
    cdef const Side *strided = &plan.y if plan.transposed else &plan.x
    cdef int64_t phase = 0, phase_step = 1, at, cell
    cdef const Axis *axis
    cdef int i
    offset[0] = 0
    for i in range(plan.f.geometry.rank - 1, -1, -1):
        axis = &plan.f.geometry.axes[i]
        at, tap = tap % axis.taps * axis.dilation, tap // axis.taps
        cell = plan.reach[i] - at // axis.stride if plan.transposed else at // axis.stride
        offset[0] += cell * plan.pitches[i]
        phase += at % axis.stride * phase_step
        phase_step *= strided.axes[i].phases
    if plan.transposed:
        return phase
    offset[0] += phase * plan.x.channels * plan.plane_pitch
    return 0


# A box of values, in a tensor and in planes. Its last two axes are the cells along the last spatial
# axis and their phases.
cdef struct Box:
    int rank
    float *pixels
    float *planes
    int64_t sizes[MAX_RANK + 1]
    int64_t in_tensor[MAX_RANK + 1]
    int64_t in_planes[MAX_RANK + 1]


cdef inline void extend(Box *box, int64_t size, int64_t in_tensor,
                        int64_t in_planes) noexcept nogil:
    box.sizes[box.rank], box.in_tensor[box.rank] = size, in_tensor
    box.in_planes[box.rank] = in_planes
    box.rank += 1


cdef void copy_cells(Box *box, bint is_input, int64_t first, int64_t end, int64_t phase,
                     int64_t phases) noexcept nogil:
    cdef int i, cell_axis = box.rank - 2, phase_axis = box.rank - 1
    cdef int64_t *targets = &box.in_planes[0] if is_input else &box.in_tensor[0]
    cdef int64_t *sources = &box.in_tensor[0] if is_input else &box.in_planes[0]
    cdef Walk walk
    if first >= end:
        return
    start_walk(&walk, sizeof(float))
    for i in range(cell_axis):
        add_axis(&walk, box.sizes[i], targets[i], sources[i])
    # The axis along which the target is dense comes last.
    add_axis(&walk, phases if is_input else 1, targets[phase_axis], sources[phase_axis])
    add_axis(&walk, end - first, targets[cell_axis], sources[cell_axis])
    add_axis(&walk, 1 if is_input else phases, targets[phase_axis], sources[phase_axis])
    run_copy(NULL, &walk,
             (box.planes if is_input else box.pixels)
             + (first * targets[cell_axis] + phase * targets[phase_axis]),
             (box.pixels if is_input else box.planes)
             + (first * sources[cell_axis] + phase * sources[phase_axis]))


cdef void exchange(const Plan *plan, const Tile *tile, bint is_input, int64_t outer_phase,
                   float *planes) noexcept nogil:
    """Copies a tile from the input to its planes, or from its planes to the output.

    It takes one phase of the outer axes, and all phases of the last, which lie side by side.
    """
    cdef const Side *side = &plan.x if is_input else &plan.y
    cdef Tensor *tensor = plan.call.inputs[0] if is_input else plan.call.outputs[0]
    cdef int64_t stride = side.image_stride // max(side.channels, 1) * side.pixel_stride
    cdef int64_t later_phases = side.phases // last_phases(plan, side)
    cdef int64_t origin = 0, cells = 0, first, count, phase, whole_first, whole_end
    cdef int i, last = plan.f.geometry.rank - 1
    cdef const Placing *axis = NULL
    cdef Box box
    box.rank, box.planes = 0, planes
    box.pixels = <float *>tensor.data + tile.image * side.image_stride
    extend(&box, side.channels, side.channel_stride, plan.plane_pitch)
    extend(&box, tile.images, side.image_stride, plan.image_pitch)
    for i in range(last + 1):
        axis = &side.axes[i]
        if axis.length == 0:
            return
        stride //= axis.length
        origin = axis.origin + (0 if i else tile.row * axis.step)
        cells = (plan.cells[i] if i else tile.rows) + (plan.reach[i] if is_input else 0)
        if i < last:
            later_phases //= axis.phases
            origin += outer_phase // later_phases % axis.phases
            first, count = overlap(origin, axis.step, cells, axis.length)
            extend(&box, count, axis.step * stride, plan.pitches[i])
            box.pixels += (origin + first * axis.step) * stride
            box.planes += first * plan.pitches[i]
    box.pixels += origin * stride
    extend(&box, cells, axis.step * stride, 1)
    extend(&box, axis.phases, stride, side.channels * plan.plane_pitch)
    # Cells at either end may have only some of their phases inside the tensor.
    whole_first, count = overlap(origin, axis.step, cells, axis.length - axis.phases + 1)
    whole_end = whole_first + count
    copy_cells(&box, is_input, whole_first, whole_end, 0, axis.phases)
    for phase in range(axis.phases if axis.phases > 1 else 0):
        first, count = overlap(origin + phase, axis.step, cells, axis.length)
        copy_cells(&box, is_input, first, min(first + count, whole_first), phase, 1)
        copy_cells(&box, is_input, max(first, whole_end), first + count, phase, 1)


cdef inline float *tile_in_place(const Plan *plan, const Tile *tile, const Side *side,
                                 const Tensor *tensor) noexcept nogil:
    return <float *>tensor.data + tile.image * side.image_stride + tile.row * plan.pitches[0]


cdef void run_tiles(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef float *planes = <float *>(plan.call.scratch + plan.planes_at) + worker * plan.worker_floats
    cdef int64_t bands = ceil_div(plan.cells[0], plan.rows), index
    cdef Tile tile
    for index in range(begin, end):
        tile.image, tile.row = index // bands * plan.images, index % bands * plan.rows
        tile.images = min(plan.images, plan.f.geometry.batch - tile.image)
        tile.rows = min(plan.rows, plan.cells[0] - tile.row)
        run_tile(plan, &tile, planes)


cdef void run_tile(const Plan *plan, const Tile *tile, float *planes) noexcept nogil:
    cdef const int64_t *starts = <int64_t *>(plan.call.scratch + plan.starts_at)
    cdef int64_t taps = plan.f.geometry.taps, phase_floats = plan.x.channels * plan.plane_pitch
    cdef int64_t together = last_phases(plan, &plan.y), phase, group
    cdef float *x = planes
    cdef float *y = planes + plan.x.phases * phase_floats
    cdef Correlation c
    cdef int i
    c.inputs, c.outputs = plan.f.inputs, plan.f.outputs
    c.input_stride = taps * c.outputs if plan.transposed else taps
    c.output_stride = taps if plan.transposed else taps * c.inputs
    c.x_stride = c.y_stride = plan.plane_pitch
    c.length = (tile.images - 1) * plan.image_pitch + (tile.rows - 1) * plan.pitches[0] + 1
    for i in range(1, plan.f.geometry.rank):
        c.length += (plan.cells[i] - 1) * plan.pitches[i]
    if plan.x.is_in_place:
        x = tile_in_place(plan, tile, &plan.x, plan.call.inputs[0])
        c.x_stride = plan.x.channel_stride
    else:
        memset(x, 0, 4 * plan.x.phases * phase_floats)
        for phase in range(plan.x.phases // last_phases(plan, &plan.x)):
            exchange(plan, tile, True, phase, x + phase * last_phases(plan, &plan.x) * phase_floats)
    if plan.y.is_in_place:
        y = tile_in_place(plan, tile, &plan.y, plan.call.outputs[0])
        c.y_stride = plan.y.channel_stride
    for phase in range(plan.y.phases):
        c.taps = <PlanarTap *>plan.call.scratch + starts[phase]
        c.tap_count = starts[phase + 1] - starts[phase]
        for group in range(plan.groups):
            c.x = x + group * c.inputs * c.x_stride
            c.y = y + (phase % together * plan.y.channels + group * c.outputs) * c.y_stride
            c.weights = plan.f.weights + group * c.inputs * c.outputs * taps
            c.bias = plan.f.bias + group * c.outputs if plan.f.bias != NULL else NULL
            ops.correlate(&c)
        if not plan.y.is_in_place and phase % together == together - 1:
            exchange(plan, tile, False, phase // together, y)
