# distutils: sources = kernels/native/micro/winograd.c
"""Convolution with fewer multiplications: square 3x3 and 5x5 filters, and 3, 5 or 7 taps in a line.

Transformed weights are up to four times as large, so whether a form pays depends on the input's
size. The plan holds the form that its sizes call for. If a call's sizes call for another, that
form's weights are made then.

The transforms mix all the pixels of a tile, and so their rounding errors. Two things are therefore
convolved directly: a tile in which some output sees only values far below the largest (beside a
no-data pixel, in a mask's hole), and a layer whose filters select or count.
"""

from cpython.object cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int16_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, Epilogue, Isa, Storage, Tensor, active_isa, ceil_div, checked_product,
    parallel_for, round_up, set_shape,
)
from ortpy._kernels.gemm.exact_weights cimport has_exact_column
from ortpy._kernels.gemm.float_gemm cimport (
    Product, l2_cache_bytes, look_ahead, multiply_alone, multiply_series,
    packed_size, panel_count, panels_of, product, vector_lanes,
)
from ortpy._kernels.conv.window cimport Geometry, Window

import math


cdef extern from "micro/winograd.h" nogil:
    const float WINOGRAD_PAIRS[4][4]

    ctypedef struct Patch:
        int64_t origin
        int16_t top, bottom, left, right

    ctypedef struct Transform:
        int points, outputs, is_square
        const Patch *patches
        int64_t count, step_y, step_x, channels, point_step, tile_step
        float *pixels
        float *transformed
        const float *bias
        const float *residual
        float slope, low, high

    ctypedef struct WinogradOps:
        int64_t (*input)(const Transform *, const Patch *, char *) noexcept nogil
        void (*output)(const Transform *) noexcept nogil
        void (*combine)(float *, const float *, const float *, int, int64_t) noexcept nogil

    const WinogradOps *winograd_for(Isa isa)

cdef extern from * nogil:
    """
    #define load_pointer(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_pointer(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    """
    const void *load_pointer(const void **place)
    void store_pointer(const void **place, const void *value)


cdef const WinogradOps *ops = winograd_for(active_isa())
cdef int64_t LANES = vector_lanes()

cdef struct Form:
    bint is_square
    int taps, points

cdef Form FORMS[FORM_COUNT]
FORMS[:] = [
    Form(True, 3, 6), Form(True, 3, 4), Form(True, 5, 6),
    Form(False, 3, 8), Form(False, 5, 8), Form(False, 5, 10), Form(False, 7, 10),
]

cdef enum:
    MAX_BLOCK = 128
    MAX_POINTS = 10
    MAX_DILATION = 32
    MIN_CHANNELS = 8
    MIN_BLOCK = 24  # a multiple of every register tile's height
    DIRECT_ROWS = 48  # outputs of uneven tiles that are convolved at a time

# The cost model's constants.
cdef double WEIGHT_BYTES_PER_CYCLE = 3.7
cdef double TRANSFORM_CYCLES = 4  # for one vector of one point
cdef double ROUNDING_CYCLES = 2  # to int16, for one vector of a product's row
cdef double SCALING_CYCLES = 6  # for each row of a product in int16


cdef inline int64_t point_count(const Tiles *tiles) noexcept nogil:
    return tiles.points * tiles.points if tiles.is_square else tiles.points


cdef inline int64_t form_size(const Matrix *direct, int64_t taps, int64_t points) noexcept nogil:
    """In floats, for one group."""
    return direct.depth // taps * round_up(direct.columns, LANES) * points


cdef double form_cycles(const Filtering *f, const Tiles *tiles) noexcept nogil:
    cdef int64_t points = point_count(tiles)
    cdef int64_t vectors = ceil_div(f.inputs, LANES) + ceil_div(f.outputs, LANES)
    cdef double each = TRANSFORM_CYCLES * vectors + SCALING_CYCLES * tiles.in_int16
    return cycles(f, tiles.count, points, tiles.in_int16) + each * tiles.count * points


cdef int cheapest_form(const Filtering *f, const Tiles *tiles, int64_t batch,
                       int most_points) noexcept nogil:
    """Or -1, if direct convolution of `batch` samples is cheaper. `tiles` needs its axes set."""
    cdef int64_t images = tiles.count // f.geometry.batch * batch
    cdef int64_t pixels = batch * f.geometry.output_pixels
    cdef double cost, least = cycles(f, pixels, f.geometry.taps, tiles.in_int16)
    cdef Tiles candidate = tiles[0]
    cdef int form, chosen = -1
    for form in range(FORM_COUNT):
        if (FORMS[form].is_square == tiles.is_square and FORMS[form].taps == tiles.x.taps
                and FORMS[form].points <= most_points):
            cut_into_tiles(&candidate, FORMS[form].points, images)
            cost = form_cycles(f, &candidate)
            if cost < least:
                chosen, least = form, cost
    return chosen


cdef int choose_form(const Filtering *f, Tiles *tiles) noexcept nogil:
    """The one statement of what suits Winograd. Cuts the input into the form's tiles, or gives -1.

    One sample decides, so that a layer keeps one form's weights whatever batches it meets. Where
    only a whole batch pays, that is because the weights are large: it gets the smallest form.
    """
    tiles.points = 0
    if min(f.inputs, f.outputs) < MIN_CHANNELS or not arrange(&f.geometry, tiles):
        return -1
    cdef int form = cheapest_form(f, tiles, 1, MAX_POINTS)
    if form < 0 and f.geometry.batch > 1 and not tiles.deterministic:
        form = cheapest_form(f, tiles, f.geometry.batch, tiles.x.taps + 1 if tiles.is_square else 8)
    if form >= 0:
        cut_into_tiles(tiles, FORMS[form].points, tiles.count)
    return form


def winograd_form(Window window not None, sizes, int64_t inputs, int64_t outputs,
                  bint in_int16=False):
    """For one sample of these spatial sizes: the form or None, and the estimated speed-up.

    That is over a direct convolution in float32. Channels are those of a group.
    """
    cdef int64_t shape[MAX_RANK]
    cdef Tensor x
    cdef Filtering f
    cdef Tiles tiles
    for axis, size in enumerate([1, *sizes[:window.rank], inputs]):
        shape[axis] = size
    set_shape(&x, FLOAT32, min(len(sizes), window.rank) + 2, shape)
    window.resolve(&x, NULL, &f.geometry)
    f.inputs, f.outputs, tiles.in_int16, tiles.deterministic = inputs, outputs, in_int16, False
    cdef int64_t pixels = f.geometry.output_pixels
    if pixels == 0 or inputs == 0 or outputs == 0:
        return None, 1.0
    cdef double plain = cycles(&f, pixels, f.geometry.taps, False)
    form = choose_form(&f, &tiles)
    if form < 0:
        return None, plain / cycles(&f, pixels, f.geometry.taps, in_int16)
    return form, plain / form_cycles(&f, &tiles)


cdef bint has_exact_filter(FloatWeights direct) noexcept nogil:
    cdef Matrix matrix = direct.matrix, panel
    cdef int64_t index, _
    for _ in range(direct.count):
        for index in range(panel_count(&matrix)):
            panel = panels_of(&matrix, index, index + 1)
            if has_exact_column(<float *>panel.data, panel.depth, panel.columns,
                                round_up(panel.columns, LANES), 1):
                return True
        matrix.data = <char *>matrix.data + packed_size(&matrix)
    return False


cdef class WinogradWeights(Packed):
    """Filters transformed for one form: [group, panel, point, input channel, panel's columns].

    Filters that must stay exact are not transformed: the storage is then empty. Otherwise it ends
    in `spare` bytes for a subclass.
    """

    def __init__(self, FloatWeights direct not None, int taps, int form, int64_t spare=0):
        cdef float factors[36][25]
        cdef Matrix matrix = direct.matrix, panel
        cdef int64_t size, index, point, _
        self.form = range(FORM_COUNT)[form]
        if has_exact_filter(direct):
            self.storage = Storage(0)
            return
        rows = point_factors(self.form)
        cdef int64_t points = len(rows)
        for point in range(points):
            for index in range(taps):
                factors[point][index] = rows[point][index]
        self.storage = Storage(checked_product(4 * form_size(&matrix, taps, points), direct.count)
                               + spare)
        cdef float *target = <float *>self.storage.data
        with nogil:
            for _ in range(direct.count):
                for index in range(panel_count(&matrix)):
                    panel = panels_of(&matrix, index, index + 1)
                    size = form_size(&panel, taps, 1)
                    for point in range(points):
                        ops.combine(target, <float *>panel.data, factors[point], taps, size)
                        target += size
                matrix.data = <char *>matrix.data + packed_size(&matrix)

    def layout(self):
        return self.form

    def adopt(self, layout, Storage storage not None):
        self.form, self.storage = layout, storage


cdef class Winograd:
    def __init__(self, FloatWeights direct not None, int64_t taps, WinogradWeights expected=None):
        self.direct, self.taps, self.forms = direct, taps, []
        if expected is not None:
            keep_floats(self, expected)

    cdef int keep(self, int form, Packed weights, const void *data) except -1:
        if data == NULL:
            self.must_be_exact = True
        elif self.transformed[form] == NULL:  # another call may have been quicker
            self.forms.append(weights)
            store_pointer(&self.transformed[form], data)
        return 0

    cdef int prepare(self, Call *call, const Filtering *f, Tiles *tiles) except -1 nogil:
        tiles.in_int16, tiles.deterministic = self.in_int16, call.frame.deterministic
        cdef int form = choose_form(f, tiles)
        if form >= 0 and not self.must_be_exact and load_pointer(&self.transformed[form]) == NULL:
            with gil:
                self.add_form(form)
        if form < 0 or self.must_be_exact:
            tiles.points = 0
            return 0
        tiles.weights = self.transformed[form]
        divide_work(tiles, f, &self.direct.matrix, self.direct.count, call.threads)
        call.scratch_size = checked_product(4 * worker_floats(self, tiles, f), call.threads)
        return 0

    cdef void run(self, const Call *call, const Filtering *f, const Tiles *tiles,
                  float slope) noexcept nogil:
        cdef Job job = Job(<PyObject *>self, call, f, tiles, &self.direct.matrix, self.direct.count,
                           slope)
        cdef int64_t blocks = ceil_div(tiles.count, tiles.block)
        parallel_for(call, blocks * job.groups * tiles.panel_runs, run_task, &job)

    cdef int add_form(self, int form) except -1:
        return keep_floats(self, WinogradWeights(self.direct, self.taps, form))

    cdef int64_t spare_floats(self, const Tiles *tiles) noexcept nogil:
        return 0

    cdef void multiply(self, const Points *points, int64_t index, bint is_first,
                       Lookahead *ahead) noexcept nogil:
        cdef Matrix panel = self.direct.matrix
        panel.depth //= self.taps
        cdef int64_t start = points.group * form_size(&panel, 1, 1)
        start += index * panel.width * panel.depth
        panel.data = <float *>points.tiles.weights + start * points.count
        panel.columns = min(panel.width, panel.columns - index * panel.width)
        multiply_series(points.inputs, points.input_stride, points.input_step, points.rows, &panel,
                        points.outputs, points.output_step, points.count, ahead,
                        not points.tiles.resident, points.tiles.deterministic)

    cdef Matrix filters(self, int64_t group, int64_t begin, int64_t end,
                        void *spare) noexcept nogil:
        cdef Matrix matrix = self.direct.matrix
        matrix.data = <char *>matrix.data + group * packed_size(&matrix)
        return panels_of(&matrix, begin, end)


cdef int keep_floats(Winograd winograd, WinogradWeights weights) except -1:
    return winograd.keep(weights.form, weights,
                         weights.storage.data if weights.storage.size else NULL)


cdef list point_factors(int form):
    rows = filter_transform(FORMS[range(FORM_COUNT)[form]].points, FORMS[form].taps)
    if FORMS[form].is_square:
        return [[a * b for a in down for b in across] for across in rows for down in rows]
    return rows


cdef void combine_taps(float *to, const float *taps, const float *factors, int count,
                       int64_t size) noexcept nogil:
    ops.combine(to, taps, factors, count, size)


cdef list filter_transform(int points, int taps):
    pairs = [WINOGRAD_PAIRS[points // 2 - 2][i] for i in range(points // 2 - 1)]
    finite = [0.0] + [sign * pair for pair in pairs for sign in (1, -1)]
    rows = []
    for point in finite:
        scale = math.prod([point - other for other in finite if other != point])
        rows.append([math.pow(point, tap) / scale for tap in range(taps)])
    return rows + [[0.0] * (taps - 1) + [1.0]]


cdef double cycles(const Filtering *f, int64_t rows, int64_t points, bint in_int16) noexcept nogil:
    """Of the products: their arithmetic, or the wait for their weights if that is longer."""
    cdef double vectors = <double>points * f.inputs * ceil_div(f.outputs, LANES)
    cdef double arithmetic = rows * vectors / 2, wait = vectors * 4 * LANES / WEIGHT_BYTES_PER_CYCLE
    cdef double total = max(arithmetic, wait) + min(arithmetic, wait) / 4
    if in_int16:
        return total / 2 + ROUNDING_CYCLES * rows * points * ceil_div(f.inputs, LANES)
    return total


cdef bint arrange(const Geometry *geometry, Tiles *tiles) noexcept nogil:
    """Sets the axes, and `count` to the number of images, if the window is of a usable kind."""
    cdef const Axis *axis
    cdef int i, first = -1, filtered = 0
    cdef int64_t inner = 1
    tiles.count = geometry.batch
    for i in range(geometry.rank):
        axis = &geometry.axes[i]
        if axis.stride != 1 or (axis.taps == 1 and axis.output != axis.input):
            return False
        if axis.taps > 1:
            first, filtered = (i if first < 0 else first), filtered + 1
        elif first < 0:
            tiles.count *= axis.input
        else:
            inner *= axis.input
    tiles.is_square = filtered == 2
    if filtered == 2 and first == geometry.rank - 2:
        tiles.y, tiles.x = geometry.axes[first], geometry.axes[first + 1]
        return tiles.y.taps == tiles.x.taps and tiles.y.dilation == tiles.x.dilation == 1
    if filtered != 1 or inner > MAX_DILATION:
        return False
    # Later axes that the filter does not span only spread its taps further apart.
    tiles.y, tiles.x = Axis(1, 1, 1, 1, 1, 0, 0), geometry.axes[first]
    tiles.x.input *= inner
    tiles.x.output *= inner
    tiles.x.dilation *= inner
    tiles.x.pad_before *= inner
    return tiles.x.dilation <= MAX_DILATION


cdef void cut_into_tiles(Tiles *tiles, int points, int64_t images) noexcept nogil:
    # With dilation d, d interleaved tiles cover a run of outputs.
    tiles.points, tiles.outputs = points, points - tiles.x.taps + 1
    tiles.across = ceil_div(tiles.x.output, tiles.outputs * tiles.x.dilation) * tiles.x.dilation
    tiles.down = ceil_div(tiles.y.output, tiles.outputs)
    tiles.count = images * tiles.down * tiles.across


cdef void divide_work(Tiles *tiles, const Filtering *f, const Matrix *matrix, int64_t groups,
                      int threads) noexcept nogil:
    # Weights that stay in the L2 cache go with small blocks. Others need enough tiles to hide their
    # arrival, and are best met only once.
    cdef int64_t cache = l2_cache_bytes()
    cdef int64_t weight_bytes = (2 if tiles.in_int16 else 4) * f.inputs * f.outputs
    cdef bint resident = point_count(tiles) * weight_bytes <= cache // 3
    cdef int64_t tile_bytes = 4 * point_count(tiles) * (f.inputs + matrix.width)
    cdef int64_t most = min(cache // 12 // tile_bytes // MIN_BLOCK, 4) * MIN_BLOCK
    if not resident:
        most = (4 if tiles.count <= 4 * MIN_BLOCK else 2) * MIN_BLOCK
        most = min(most, cache * 3 // 2 // tile_bytes)
    cdef int64_t blocks = ceil_div(tiles.count, max(most, MIN_BLOCK))
    tiles.panel_runs, tiles.resident = 1, resident
    if not resident and blocks * groups < 2 * threads and panel_count(matrix) > 1:
        tiles.panel_runs = min(ceil_div(threads, groups), panel_count(matrix))
    blocks = round_up(blocks, ceil_div(threads, tiles.panel_runs * groups))
    tiles.block = round_up(ceil_div(tiles.count, blocks), tiles.x.dilation)


cdef inline int64_t point_step(const Tiles *tiles, int64_t channels) noexcept nogil:
    # An odd number of cache lines, so that a tile's points fall in different sets.
    return (ceil_div(tiles.block * round_up(channels, LANES), 16) | 1) * 16


cdef int64_t worker_floats(Winograd winograd, const Tiles *tiles,
                           const Filtering *f) noexcept nogil:
    """Spare room, the transformed inputs, one panel's products, then `convolve_directly`'s rows."""
    cdef const Matrix *matrix = &winograd.direct.matrix
    cdef int64_t point = point_step(tiles, f.inputs) + point_step(tiles, matrix.width)
    return (winograd.spare_floats(tiles) + point_count(tiles) * point
            + DIRECT_ROWS * (matrix.depth + matrix.columns))


cdef struct Job:
    PyObject *winograd
    const Call *call
    const Filtering *f
    const Tiles *tiles
    const Matrix *matrix
    int64_t groups
    float slope


cdef inline int16_t steps_before(int64_t distance, int64_t dilation, int most) noexcept nogil:
    if distance <= 0 or distance > (most - 1) * dilation:
        return 0 if distance <= 0 else most
    return ceil_div(distance, dilation)


cdef void find_patches(const Job *job, int64_t first, int64_t count, Patch *inputs,
                       Patch *outputs) noexcept nogil:
    cdef Tiles t = job.tiles[0]
    cdef int64_t d = t.x.dilation, across = first % t.across, down = first // t.across % t.down
    cdef int64_t image = first // t.across // t.down, phase = across % d, i, y, x
    cdef int64_t left = (across - phase) * t.outputs + phase
    cdef int64_t input_channels = job.f.geometry.channels, channels = job.f.outputs * job.groups
    cdef int height = t.points if t.is_square else 1
    for i in range(count):
        y, x = down * t.outputs, left
        outputs[i] = Patch(((image * t.y.output + y) * t.x.output + x) * channels,
                           0, min(t.y.output - y, t.outputs),
                           0, steps_before(t.x.output - x, d, t.outputs))
        y, x = y - t.y.pad_before, x - t.x.pad_before
        inputs[i] = Patch(((image * t.y.input + y) * t.x.input + x) * input_channels,
                          steps_before(-y, 1, height), steps_before(t.y.input - y, 1, height),
                          steps_before(-x, d, t.points), steps_before(t.x.input - x, d, t.points))
        across, phase, left = across + 1, phase + 1, left + 1
        if phase == d:
            phase, left = 0, across * t.outputs
        if across == t.across:
            across, left, down = 0, 0, down + 1
            if down == t.down:
                down, image = 0, image + 1


cdef void run_task(void *context, int64_t task, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef const Tiles *t = job.tiles
    cdef const Filtering *f = job.f
    cdef const Epilogue *epilogue = job.call.epilogue
    cdef int64_t run = task % t.panel_runs, group = task // t.panel_runs % job.groups
    cdef int64_t first = task // t.panel_runs // job.groups * t.block
    cdef int64_t count = min(t.block, t.count - first), points = point_count(t), index
    cdef int64_t panels = panel_count(job.matrix), channels = f.outputs * job.groups
    cdef int64_t begin = panels * run // t.panel_runs, end = panels * (run + 1) // t.panel_runs
    cdef Patch inputs[MAX_BLOCK]
    cdef Patch outputs[MAX_BLOCK]
    cdef char is_even[MAX_BLOCK]
    find_patches(job, first, count, inputs, outputs)

    cdef Transform spread, gather
    spread.points, spread.outputs, spread.is_square = t.points, t.outputs, t.is_square
    spread.count, spread.slope = count, job.slope
    gather = spread
    spread.patches, spread.pixels = inputs, <float *>job.call.inputs[0].data + group * f.inputs
    spread.step_y = t.x.input * f.geometry.channels
    spread.step_x = t.x.dilation * f.geometry.channels
    spread.channels, spread.tile_step = f.inputs, round_up(f.inputs, LANES)
    cdef float *spare = <float *>job.call.scratch
    spare += worker * worker_floats(<Winograd>job.winograd, t, f)
    spread.transformed = spare + (<Winograd>job.winograd).spare_floats(t)
    spread.point_step = point_step(t, f.inputs)
    cdef int64_t even = ops.input(&spread, outputs, is_even)

    gather.patches, gather.tile_step = outputs, job.matrix.width
    gather.step_y, gather.step_x = t.x.output * channels, t.x.dilation * channels
    gather.transformed = spread.transformed + points * spread.point_step
    gather.point_step = point_step(t, job.matrix.width)
    if even < count:
        aim_at_columns(job, &gather, group, begin, end)
        convolve_directly(job, &spread, &gather, is_even,
                          (<Winograd>job.winograd).filters(group, begin, end, spare))
        gather.count = 0
        for index in range(count):
            outputs[gather.count] = outputs[index]
            gather.count += is_even[index]

    cdef Points products = Points(t, points, even, group, spread.transformed, gather.transformed,
                                  spread.point_step, spread.tile_step, gather.point_step, spare)
    cdef Lookahead ahead
    cdef int64_t steps = ceil_div(f.inputs, 2) if t.in_int16 else f.inputs
    fetch_ahead(job, &ahead, first, count, (end - begin) * points * count * steps)
    for index in range(begin, end):
        aim_at_columns(job, &gather, group, index, index + 1)
        if even:
            (<Winograd>job.winograd).multiply(&products, index, index == begin, &ahead)
            ops.output(&gather)
        if epilogue != NULL and epilogue.rest != NULL:
            finish_tiles(job, first, first + count, group * f.outputs + index * job.matrix.width,
                         gather.channels)


cdef void aim_at_columns(const Job *job, Transform *gather, int64_t group, int64_t begin,
                         int64_t end) noexcept nogil:
    """Points the output transform at the channels of panels `begin` to `end`."""
    cdef const Epilogue *epilogue = job.call.epilogue
    cdef int64_t width = job.matrix.width, column = group * job.f.outputs + begin * width
    gather.channels = min(end * width, job.f.outputs) - begin * width
    gather.pixels = <float *>job.call.outputs[0].data + column
    gather.bias = job.f.bias + column if job.f.bias != NULL else NULL
    gather.residual, gather.low, gather.high = NULL, -INFINITY, INFINITY
    if epilogue != NULL:
        gather.residual = epilogue.residual + column if epilogue.residual != NULL else NULL
        gather.low, gather.high = epilogue.low, epilogue.high


cdef void convolve_directly(const Job *job, const Transform *spread, const Transform *gather,
                            const char *is_even, Matrix filters) noexcept nogil:
    """The outputs of the uneven tiles, as products of copies of their windows."""
    cdef float *windows = gather.transformed + point_count(job.tiles) * gather.point_step
    cdef Product p = product(windows, filters.depth, 0, &filters,
                             windows + DIRECT_ROWS * filters.depth, filters.columns)
    cdef int64_t places[DIRECT_ROWS]
    cdef int64_t tile, y, x
    p.bias, p.deterministic = gather.bias, job.tiles.deterministic
    for tile in range(gather.count):
        for y in range(0 if is_even[tile] else gather.patches[tile].bottom):
            for x in range(gather.patches[tile].right):
                copy_window(windows + p.rows * filters.depth, job.tiles, spread, tile, y, x)
                places[p.rows] = gather.patches[tile].origin + y * gather.step_y + x * gather.step_x
                p.rows += 1
                if p.rows == DIRECT_ROWS:
                    multiply_and_scatter(&p, gather, places)
                    p.rows = 0
    multiply_and_scatter(&p, gather, places)


cdef void multiply_and_scatter(const Product *p, const Transform *gather,
                               const int64_t *places) noexcept nogil:
    cdef float low = gather.low, high = gather.high, value
    cdef int64_t row, i, columns = p.b.columns
    cdef float *sums
    cdef float *pixel
    multiply_alone(p)
    for row in range(p.rows):
        sums, pixel = p.c + row * columns, gather.pixels + places[row]
        if gather.residual != NULL:
            for i in range(columns):
                sums[i] += gather.residual[places[row] + i]
        for i in range(columns):
            value = low if sums[i] < low else sums[i]
            pixel[i] = high if value > high else value


cdef void copy_window(float *to, const Tiles *t, const Transform *spread, int64_t tile,
                      int64_t top, int64_t left) noexcept nogil:
    cdef Patch patch = spread.patches[tile]
    cdef const float *pixel
    cdef int64_t y, x, i
    for y in range(top, top + t.y.taps):
        for x in range(left, left + t.x.taps):
            if patch.top <= y < patch.bottom and patch.left <= x < patch.right:
                pixel = spread.pixels + (patch.origin + y * spread.step_y + x * spread.step_x)
                for i in range(spread.channels):
                    to[i] = max(pixel[i], pixel[i] * spread.slope)
            else:
                memset(to, 0, 4 * spread.channels)
            to += spread.channels


cdef void fetch_ahead(const Job *job, Lookahead *ahead, int64_t first, int64_t count,
                      int64_t work) noexcept nogil:
    """While the products run: the pixels that they will go to, and those of the next block."""
    cdef const Tiles *t = job.tiles
    cdef const Geometry *geometry = &job.f.geometry
    cdef const Epilogue *epilogue = job.call.epilogue
    cdef const float *x = <float *>job.call.inputs[0].data
    cdef const float *y = <float *>job.call.outputs[0].data
    cdef int64_t channels = job.f.outputs * job.groups
    cdef double inputs = <double>job.call.inputs[0].size / t.count  # floats for each tile
    cdef double outputs = <double>job.call.outputs[0].size / t.count
    # Square tiles are spread over several rows, so these stay a band of rows ahead.
    cdef int64_t band = t.outputs * t.x.output if t.is_square else 0
    cdef int64_t lead = band + t.x.input if band else t.x.taps * t.x.dilation - t.x.pad_before
    cdef int64_t at = <int64_t>(first * outputs) + band * channels
    ahead.count, ahead.pace = 0, 0
    if job.groups > 1 or t.count < 3 * t.block:
        return
    look_ahead(ahead, x + <int64_t>((first + count) * inputs) + lead * geometry.channels,
               <int64_t>(count * inputs), work)
    look_ahead(ahead, y + at, <int64_t>(count * outputs), work)
    if epilogue != NULL and epilogue.residual not in (NULL, x, y):
        look_ahead(ahead, epilogue.residual + at, <int64_t>(count * outputs), work)


cdef void finish_tiles(const Job *job, int64_t begin, int64_t end, int64_t column,
                       int64_t columns) noexcept nogil:
    """Applies the rest of the epilogue to the runs of pixels that these tiles cover."""
    cdef const Tiles *t = job.tiles
    cdef const Epilogue *epilogue = job.call.epilogue
    cdef int64_t channels = job.f.outputs * job.groups, line, across, count, y, height, left, width
    cdef int64_t pixel, _
    while begin < end:
        line, across = begin // t.across, begin % t.across
        count, y = min(t.across - across, end - begin), line % t.down * t.outputs
        left, height = across * t.outputs, min(t.y.output - y, t.outputs)
        width = min(count * t.outputs, t.x.output - left)
        pixel = (line // t.down * t.y.output + y) * t.x.output + left
        if width == t.x.output:
            width, height = width * height, 1
        for _ in range(height):
            epilogue.rest(epilogue, <float *>job.call.outputs[0].data + pixel * channels + column,
                          channels, pixel, width, column, columns)
            pixel += t.x.output
        begin += count
