# distutils: sources = kernels/native/micro/pool.c
"""Pooling and local response normalisation, over [batch, *spatial, channels]."""

from libc.math cimport INFINITY, fabs, pow
from libc.stdint cimport INT32_MAX, int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT8, INT64, UINT8, Call, Isa, Kernel, Tensor, active_isa, ceil_div,
    checked_axis, checked_product, describe, expect_type, item_size, optional_output,
    parallel_ranges, reuse, round_up, shape_like,
)
from ortpy._kernels.tensor.reals cimport load_real, store_real
from ortpy._kernels.conv.window cimport Axis, Geometry, Window, shape_output

from ortpy._kernels import errors


cdef extern from "micro/pool.h" nogil:
    ctypedef enum PoolKind:
        POOL_MAX, POOL_AVERAGE, POOL_LP
    enum:
        MAX_LOCATED_TAPS
    ctypedef struct PoolRun:
        const void *x
        void *y
        const int64_t *rows
        int64_t row_count, taps, tap_step, pixels, pixel_step, channels
        float scale
    ctypedef struct LrnForm:
        int64_t channels, before, after
        float bias, scale, beta
    ctypedef void (*PoolFunction)(const PoolRun *) noexcept nogil
    ctypedef struct PoolOps:
        PoolFunction max_float, max_double, max_uint8, max_int8, average, l1_norm, l2_norm
        void (*locate_max)(const PoolRun *, int64_t *, int64_t, int64_t) noexcept nogil
        void (*lrn)(const LrnForm *, const float *, float *, int64_t, float *) noexcept nogil
    const PoolOps *pool_for(Isa isa)


cdef struct PoolForm:
    PoolKind kind
    double p
    bint counts_padding, column_major


cdef struct PoolPlan:
    PoolForm form
    Geometry geometry
    PoolFunction function  # NULL for the element-by-element path
    bint locates  # by `locate_max`, in place of that path
    int64_t row_capacity


# The part of a window that lies inside the input, along one axis.
cdef struct Reach:
    int64_t first, taps
    int64_t counted  # what an average divides by


cdef inline int64_t taps_before(const Axis *axis, int64_t start, int64_t limit) noexcept nogil:
    if start + (axis.taps - 1) * axis.dilation < limit:
        return axis.taps
    return ceil_div(limit - start, axis.dilation) if start < limit else 0


cdef inline Reach reach_of(const Axis *axis, int64_t position, bint counts_padding) noexcept nogil:
    cdef int64_t start = position * axis.stride - axis.pad_before
    cdef int64_t skipped = taps_before(axis, start, 0)
    cdef int64_t taps = taps_before(axis, start, axis.input) - skipped
    return Reach(
        start + skipped * axis.dilation if taps else 0,
        taps,
        taps_before(axis, start, axis.input + axis.pad_after) if counts_padding else taps,
    )


cdef double list_rows(const PoolPlan *plan, int64_t output_row, int64_t *rows,
                      int64_t *row_count) noexcept nogil:
    """Lists, in ascending order, the input rows that an output row reads. Returns their weight."""
    cdef const Geometry *geometry = &plan.geometry
    cdef int64_t step = geometry.channels, count = 1, tap, row
    cdef double counted = 1
    cdef const Axis *axis
    cdef Reach reach
    cdef int i
    rows[0] = 0
    for i in range(geometry.rank - 2, -1, -1):
        axis = &geometry.axes[i]
        step *= geometry.axes[i + 1].input
        reach = reach_of(axis, output_row % axis.output, plan.form.counts_padding)
        output_row //= axis.output
        for tap in range(reach.taps - 1, -1, -1):
            for row in range(count):
                rows[tap * count + row] = rows[row] + (reach.first + tap * axis.dilation) * step
        count *= reach.taps
        counted *= reach.counted
    for row in range(count):
        rows[row] += output_row * geometry.input_pixels * geometry.channels
    row_count[0] = count
    return counted


cdef int64_t standard_index(const PoolPlan *plan, int64_t offset) noexcept nogil:
    """Where the element at `offset` would be with the channels first, as Indices counts."""
    cdef const Geometry *geometry = &plan.geometry
    cdef int64_t pixel = offset // geometry.channels, within = pixel % geometry.input_pixels
    cdef int64_t plane = pixel // geometry.input_pixels * geometry.channels
    cdef int i
    if plan.form.column_major:
        within = 0
        for i in range(geometry.rank - 1, -1, -1):
            within = within * geometry.axes[i].input + pixel % geometry.axes[i].input
            pixel //= geometry.axes[i].input
    return (plane + offset % geometry.channels) * geometry.input_pixels + within


cdef void pool_element(const Call *call, const PoolRun *run, int64_t source, int64_t target,
                       double counted) noexcept nogil:
    cdef const PoolPlan *plan = <PoolPlan *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef Tensor *indices = optional_output(call, 1)
    cdef double value, total = -INFINITY if plan.form.kind == POOL_MAX else 0
    cdef int64_t row, tap, at, best = -1
    for row in range(run.row_count):
        for tap in range(run.taps):
            at = source + run.rows[row] + tap * run.tap_step
            value = load_real(x.data, x.dtype, at)
            if plan.form.kind == POOL_AVERAGE:
                total += value
            elif plan.form.kind == POOL_LP:
                total += pow(fabs(value), plan.form.p)
            elif best < 0 or (total == total and not value <= total):
                total, best = value, at
    if plan.form.kind == POOL_AVERAGE:
        total /= counted
    elif plan.form.kind == POOL_LP:
        total = pow(total, 1 / plan.form.p)
    store_real(call.outputs[0].data, x.dtype, target, total)
    if indices != NULL:
        (<int64_t *>indices.data)[target] = standard_index(plan, best) if best >= 0 else -1


cdef inline PoolRun joined(PoolRun run) noexcept nogil:
    """At stride 1 the pixels can pass for the channels of one, which fills the vectors."""
    if run.pixel_step == run.channels:
        run.channels *= run.pixels
        run.pixels = 1
    return run


cdef void pool_pixels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const PoolPlan *plan = <PoolPlan *>call.plan
    cdef const Axis *axis = &plan.geometry.axes[plan.geometry.rank - 1]
    cdef int64_t *rows = <int64_t *>call.scratch + worker * plan.row_capacity
    cdef int64_t channels = plan.geometry.channels, size = item_size(call.inputs[0].dtype)
    cdef int64_t room, pixel, c, position = begin % axis.output
    cdef double counted, row_weight = 0
    cdef PoolRun run, adjacent
    cdef Reach reach
    run.rows, run.channels, run.row_count = rows, channels, -1
    # A step beyond the input is never taken, and its distance could overflow.
    run.tap_step = min(axis.dilation, axis.input) * channels
    run.pixel_step = min(axis.stride, axis.input) * channels
    while begin < end:
        if position == 0 or run.row_count < 0:
            row_weight = list_rows(plan, begin // axis.output, rows, &run.row_count)
        reach = reach_of(axis, position, plan.form.counts_padding)
        counted = max(row_weight * reach.counted, 1.0)
        run.taps, run.scale, run.pixels = reach.taps, <float>(1 / counted), 1
        if reach.taps == axis.taps:
            room = axis.input - 1 - reach.first - (axis.taps - 1) * axis.dilation
            run.pixels = min(room // axis.stride + 1, axis.output - position, end - begin)
        run.x = <char *>call.inputs[0].data + reach.first * channels * size
        run.y = <char *>call.outputs[0].data + begin * channels * size
        if plan.function != NULL:
            adjacent = joined(run)
            plan.function(&adjacent)
        elif plan.locates and run.taps and run.row_count:
            pool_for(active_isa()).locate_max(
                &run, <int64_t *>call.outputs[1].data + begin * channels,
                standard_index(plan, rows[0] + reach.first * channels), plan.geometry.input_pixels,
            )
        else:
            for pixel in range(run.pixels):
                for c in range(channels):
                    pool_element(call, &run, reach.first * channels + pixel * run.pixel_step + c,
                                 (begin + pixel) * channels + c, counted)
        begin += run.pixels
        position = position + run.pixels if position + run.pixels < axis.output else 0


cdef PoolFunction vector_function(const PoolForm *form, int dtype) noexcept nogil:
    cdef const PoolOps *ops = pool_for(active_isa())
    if dtype == FLOAT64:
        return ops.max_double if form.kind == POOL_MAX else NULL
    if form.kind == POOL_MAX:
        if dtype == FLOAT32:
            return ops.max_float
        return ops.max_int8 if dtype == INT8 else ops.max_uint8
    if form.kind == POOL_AVERAGE:
        return ops.average
    if form.p == 1:
        return ops.l1_norm
    return ops.l2_norm if form.p == 2 else NULL


cdef class Pool(Kernel):
    cdef Window window
    cdef PoolForm form

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef PoolPlan *plan = <PoolPlan *>call.plan
        cdef const Tensor *x = call.inputs[0]
        cdef Tensor *indices = optional_output(call, 1)
        cdef int64_t rows = 1
        cdef int i
        if not (x.dtype in (FLOAT32, FLOAT64)
                or (self.form.kind == POOL_MAX and x.dtype in (INT8, UINT8))):
            with gil:
                raise errors.InvalidArgument(f"this kind of pooling cannot take {describe(x)}")
        self.window.resolve(x, NULL, &plan.geometry)
        shape_output(call.outputs[0], x.dtype, &plan.geometry, plan.geometry.channels)
        plan.form, plan.function = self.form, vector_function(&self.form, x.dtype)
        plan.locates = (
            indices != NULL and x.dtype == FLOAT32 and not self.form.column_major
            and plan.geometry.taps <= MAX_LOCATED_TAPS and plan.geometry.input_pixels <= INT32_MAX
        )
        if indices != NULL:
            shape_output(indices, INT64, &plan.geometry, plan.geometry.channels)
            plan.function = NULL
        for i in range(plan.geometry.rank - 1):
            rows *= max(min(plan.geometry.axes[i].taps, plan.geometry.axes[i].input), 1)
        plan.row_capacity = round_up(rows, 16)
        call.scratch_size = checked_product(plan.row_capacity, call.threads * sizeof(int64_t))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const PoolPlan *plan = <PoolPlan *>call.plan
        cdef const Geometry *geometry = &plan.geometry
        cdef double cost = geometry.taps * (1 + geometry.channels * (0.03 if plan.function else 2))
        parallel_ranges(call, geometry.batch * geometry.output_pixels, cost, pool_pixels, call)
        return 0


cdef class MaxPool(Pool):
    def __init__(self, Window window not None, bint column_major):
        self.window, self.form.kind, self.form.column_major = window, POOL_MAX, column_major


cdef class AveragePool(Pool):
    def __init__(self, Window window not None, bint counts_padding):
        self.window, self.form.kind, self.form.counts_padding = window, POOL_AVERAGE, counts_padding


cdef class LpPool(Pool):
    def __init__(self, Window window not None, double p):
        if not p > 0:
            raise errors.InvalidGraph(f"p must be positive, but is {p}")
        self.window, self.form.kind, self.form.p = window, POOL_LP, p


cdef enum:
    LRN_BLOCK_FLOATS = 2048


cdef struct LrnPlan:
    LrnForm form
    int64_t block_pixels, block_floats


cdef void normalise_pixels(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const LrnPlan *plan = <LrnPlan *>call.plan
    while begin < end:
        pool_for(active_isa()).lrn(
            &plan.form,
            <float *>call.inputs[0].data + begin * plan.form.channels,
            <float *>call.outputs[0].data + begin * plan.form.channels,
            min(plan.block_pixels, end - begin),
            <float *>call.scratch + worker * plan.block_floats,
        )
        begin += plan.block_pixels


cdef class LRN(Kernel):
    cdef LrnForm form

    def __init__(self, int64_t size, float alpha, float beta, float bias):
        if size < 1:
            raise errors.InvalidGraph(f"size must be positive, but is {size}")
        self.form = LrnForm(0, (size - 1) // 2, size // 2, bias, alpha / size, beta)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef LrnPlan *plan = <LrnPlan *>call.plan
        cdef const Tensor *x = call.inputs[0]
        expect_type(x, FLOAT32, "the input")
        cdef int64_t channels = x.shape[checked_axis(-1, x.rank)]
        plan.form = self.form
        plan.form.channels = channels
        plan.form.before = min(self.form.before, channels)
        plan.form.after = min(self.form.after, channels)
        cdef int64_t step = max(channels + plan.form.after, 1)
        plan.block_pixels = ceil_div(LRN_BLOCK_FLOATS, step)
        plan.block_floats = round_up(plan.form.before + plan.block_pixels * step + 16, 16)
        call.scratch_size = checked_product(plan.block_floats, call.threads * sizeof(float))
        shape_like(call.outputs[0], x)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef int64_t channels = (<LrnPlan *>call.plan).form.channels
        parallel_ranges(call, call.inputs[0].size // channels, 0.4 * channels, normalise_pixels,
                        call)
        return 0
