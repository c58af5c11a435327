"""Pointwise convolutions that compute their own input, a band at a time, so that it stays in cache.

The pixels are seen as lines. A band is several short lines, or a segment of a long one. A thread
goes down one strip of segments after another, so that a window finds the lines above it in cache.
While one band is multiplied, what the next will read and write is fetched.
"""

from libc.stdint cimport int64_t

from ortpy._kernels.conv.depthwise cimport Depthwise, DepthwisePlan, filter_pixels
from ortpy._kernels.conv.taps cimport input_line
from ortpy._kernels.conv.window cimport Axis, Geometry
from ortpy._kernels.gemm.float_gemm cimport (
    FloatWeights, Lookahead, Product, look_ahead, multiply_alone, product, scratch_size,
)
from ortpy._kernels.runtime.core cimport (
    FLOAT32, Call, Epilogue, Kernel, Tensor, ceil_div, checked_product, describe, expect_type,
    optional_input, parallel_ranges, round_up, set_shape, span,
)
from ortpy._kernels.tensor.broadcast cimport aligned
from ortpy._kernels.tensor.chain cimport (
    BLOCK, MAX_TEMPORARIES, MAX_VIEWS, WIDEST_VECTOR, Chain, Code, View, evaluate, output_slot,
    place_locals,
)

from ortpy._kernels import errors


cdef enum:
    X, FIRST, BIAS  # FIRST is the depthwise bias, or the gate

cdef enum:
    BAND_FLOATS = 65536
    MOST_PIXELS = 240
    PIXEL_STEP = 8  # the depthwise kernel's


cdef struct Plan:
    DepthwisePlan depthwise  # first, because that kernel's `prepare` leaves it there
    const Call *call
    void *kernel
    int64_t lines, length
    int64_t band_lines, segment, segments  # one of band_lines and segments is 1
    int64_t band_bytes, worker_scratch


cdef struct Band:
    int64_t line, lines, begin, end


cdef class StagedPointwise(Kernel):
    """Inputs: x, one more for the first stage, and the bias. The weights should be small."""
    cdef FloatWeights weights
    cdef Chain chain
    overwrites_residual = True

    def __init__(self, FloatWeights weights not None, Chain chain):
        if weights.count != 1 or not weights.matrix.depth or not weights.matrix.columns:
            raise ValueError("the weights must be one matrix, and not empty")
        self.weights, self.chain, self.flushes_denormals = weights, chain, True

    # Validates the inputs, gives the output the shape of the first stage's, and sets the lines.
    cdef int prepare_stage(self, Call *call, Plan *plan) except -1 nogil:
        with gil:
            raise NotImplementedError

    cdef void fill(self, const Plan *plan, float *to, int64_t line, int64_t begin,
                   int64_t end) noexcept nogil:
        pass

    # Adds one range: the input that the band is the first to read.
    cdef void fetch_input(self, const Plan *plan, Lookahead *ahead, Band band) noexcept nogil:
        pass

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *bias = optional_input(call, BIAS)
        cdef int64_t depth = self.weights.matrix.depth, columns = self.weights.matrix.columns
        self.prepare_stage(call, plan)
        cdef Tensor y = call.outputs[0][0]
        if bias != NULL:
            expect_type(bias, FLOAT32, "the bias")
        if y.shape[y.rank - 1] != depth or (bias != NULL and bias.size != columns):
            with gil:
                raise errors.InvalidArgument(
                    f"the input or the bias does not fit weights of {depth} to {columns} channels"
                )
        y.shape[y.rank - 1] = columns
        set_shape(call.outputs[0], FLOAT32, y.rank, y.shape)
        if call.outputs[0].size == 0:
            return 0
        plan.call, plan.kernel = call, <void *>self
        cdef int64_t pixels = cut_into_bands(plan, depth, call.threads)
        plan.band_bytes = round_up(checked_product(4 * pixels, depth), 64)
        plan.worker_scratch = plan.band_bytes + scratch_size(&self.weights.matrix, pixels, 1)
        call.scratch_size = checked_product(plan.worker_scratch, call.threads)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef double cost = plan.band_bytes / 4.0 * (self.weights.matrix.columns + 32) / 100
        parallel_ranges(call, ceil_div(plan.lines, plan.band_lines) * plan.segments, cost,
                        run_bands, plan)
        return 0


cdef int64_t cut_into_bands(Plan *plan, int64_t depth, int threads) noexcept nogil:
    """Returns the most pixels in a band."""
    cdef int64_t most = min(max(BAND_FLOATS // depth, 3 * PIXEL_STEP), MOST_PIXELS)
    most = min(most, round_up(ceil_div(plan.lines * plan.length, threads), PIXEL_STEP))
    plan.segment = round_up(ceil_div(plan.length, ceil_div(plan.length, most)), PIXEL_STEP)
    plan.segments = ceil_div(plan.length, plan.segment)
    cdef int64_t bands = ceil_div(plan.lines, max(most // plan.length, 1))
    plan.band_lines = ceil_div(plan.lines, round_up(bands, threads))
    return plan.band_lines * min(plan.segment, plan.length)


cdef inline Band band_at(const Plan *plan, int64_t down, int64_t across) noexcept nogil:
    cdef int64_t line = down * plan.band_lines, begin = across * plan.segment
    return Band(line, min(plan.band_lines, plan.lines - line), begin,
                min(begin + plan.segment, plan.length))


cdef void run_bands(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Plan *plan = <Plan *>context
    cdef int64_t start, index
    cdef Band band, following
    for start in range(begin, min(begin + plan.segments, end)):
        index = start
        while index < end:
            band = band_at(plan, index // plan.segments, index % plan.segments)
            index += plan.segments
            following = band_at(plan, (index if index < end else start + 1) // plan.segments,
                                (index if index < end else start + 1) % plan.segments)
            run_band(plan, band, following, plan.call.scratch + worker * plan.worker_scratch)


cdef void run_band(const Plan *plan, Band band, Band following, char *scratch) noexcept nogil:
    cdef const Call *call = plan.call
    cdef const Tensor *bias = optional_input(call, BIAS)
    cdef float *y = <float *>call.outputs[0].data
    cdef int64_t width = band.end - band.begin, i
    cdef Product p = product(<float *>scratch, 0, band.lines * width,
                             &(<StagedPointwise>plan.kernel).weights.matrix, NULL, 0)
    for i in range(band.lines):
        (<StagedPointwise>plan.kernel).fill(plan, <float *>scratch + i * width * p.b.depth,
                                            band.line + i, band.begin, band.end)

    cdef Lookahead upcoming
    cdef int64_t at = (following.line * plan.length + following.begin) * p.b.columns
    cdef int64_t count = following.lines * (following.end - following.begin) * p.b.columns
    upcoming.count, upcoming.pace = 0, 0
    if following.lines > 0:
        look_ahead(&upcoming, y + at, count, 0)
        if call.epilogue != NULL and call.epilogue.residual not in (NULL, y):
            look_ahead(&upcoming, call.epilogue.residual + at, count, 0)
        (<StagedPointwise>plan.kernel).fetch_input(plan, &upcoming, following)

    p.first_row = band.line * plan.length + band.begin
    p.a_stride, p.c_stride = p.b.depth, p.b.columns
    p.c, p.bias = y + p.first_row * p.b.columns, <float *>bias.data if bias != NULL else NULL
    p.epilogue, p.upcoming, p.deterministic = call.epilogue, &upcoming, call.frame.deterministic
    if plan.worker_scratch > plan.band_bytes:
        p.scratch = scratch + plan.band_bytes
    multiply_alone(&p)


cdef class SeparableConv(StagedPointwise):
    """A depthwise convolution, a clamp, an activation of one input, and a pointwise convolution."""
    cdef Depthwise depthwise
    cdef Epilogue between

    def __init__(self, FloatWeights weights not None, Depthwise depthwise not None, float low,
                 float high, Chain activation):
        super().__init__(weights, activation)
        if depthwise.weights is None or (activation and activation.code.input_count != 1):
            raise ValueError("the first stage must have no input but x and its bias")
        self.depthwise, self.between.low, self.between.high = depthwise, low, high
        if activation is not None:
            self.between.rest, self.between.state = activate, &activation.code

    cdef int prepare_stage(self, Call *call, Plan *plan) except -1 nogil:
        cdef const Geometry *geometry = &plan.depthwise.f.geometry
        self.depthwise.prepare(call)
        plan.lines = span(call.outputs[0], 0, geometry.rank)
        plan.length = geometry.axes[geometry.rank - 1].output
        return 0

    cdef void fill(self, const Plan *plan, float *to, int64_t line, int64_t begin,
                   int64_t end) noexcept nogil:
        filter_pixels(&plan.depthwise, &self.between, to, line, begin, end)

    cdef void fetch_input(self, const Plan *plan, Lookahead *ahead, Band band) noexcept nogil:
        cdef const Geometry *geometry = &plan.depthwise.f.geometry
        cdef const Axis *last = &geometry.axes[geometry.rank - 1]
        cdef int64_t line = input_line(geometry, band.line, geometry.taps // last.taps - 1)
        cdef int64_t pixels = band.lines * (band.end - band.begin) * last.stride
        cdef int64_t first = line * last.input + max(band.begin * last.stride - last.pad_before, 0)
        cdef const Tensor *x = plan.call.inputs[X]
        if 0 <= line and first * geometry.channels < x.size:
            look_ahead(ahead, <float *>x.data + first * geometry.channels,
                       min((pixels + last.taps) * geometry.channels, x.size), 0)


cdef void activate(const Epilogue *epilogue, float *block, int64_t stride, int64_t row,
                   int64_t rows, int64_t column, int64_t columns) noexcept nogil:
    """For whole rows, which are dense."""
    cdef const Code *code = <const Code *>epilogue.state
    cdef float temporaries[MAX_TEMPORARIES * BLOCK + WIDEST_VECTOR]
    cdef View views[MAX_VIEWS]
    cdef int64_t done = 0
    place_locals(code, views, <float *>aligned(temporaries), 0)
    while done < rows * columns:
        views[0] = views[output_slot(code)] = View(block + done, 0, 1)
        evaluate(code, views, 1, min(rows * columns - done, <int64_t>BLOCK))
        done += BLOCK


cdef class GatedConv(StagedPointwise):
    """A pointwise convolution of x times a gate for each sample and channel: squeeze and excite.

    `gating` is that multiplication.
    """

    def __init__(self, FloatWeights weights not None, Chain gating not None):
        super().__init__(weights, gating)
        if gating.code.input_count != 2 or gating.code.length != 1:
            raise ValueError("the gating must be one instruction with two inputs")

    cdef int prepare_stage(self, Call *call, Plan *plan) except -1 nogil:
        cdef Tensor x = call.inputs[X][0]
        cdef const Tensor *gate = call.inputs[FIRST]
        cdef int last = x.rank - 1
        expect_type(&x, FLOAT32, "the input")
        expect_type(gate, FLOAT32, "the gate")
        if (x.rank < 3 or gate.rank != x.rank or gate.shape[last] != x.shape[last]
                or span(gate, 1, last) != 1
                or (gate.shape[0] != x.shape[0] and gate.shape[0] != 1 and x.shape[0] != 1)):
            with gil:
                raise errors.InvalidArgument(
                    f"cannot broadcast {describe(&x)} and {describe(gate)} for the convolution"
                )
        plan.lines = x.shape[0] = gate.shape[0] if x.shape[0] == 1 else x.shape[0]
        plan.length = span(&x, 1, last)
        return set_shape(call.outputs[0], FLOAT32, x.rank, x.shape)

    cdef void fill(self, const Plan *plan, float *to, int64_t line, int64_t begin,
                   int64_t end) noexcept nogil:
        cdef int64_t channels = self.weights.matrix.depth
        cdef View views[MAX_VIEWS]
        views[0] = View(sample(plan.call.inputs[X], line) + begin * channels, channels, 1)
        views[1] = View(sample(plan.call.inputs[FIRST], line), 0, 1)
        views[output_slot(&self.chain.code)] = View(to, channels, 1)
        evaluate(&self.chain.code, views, end - begin, channels)

    cdef void fetch_input(self, const Plan *plan, Lookahead *ahead, Band band) noexcept nogil:
        cdef int64_t channels = self.weights.matrix.depth
        look_ahead(ahead, sample(plan.call.inputs[X], band.line) + band.begin * channels,
                   band.lines * (band.end - band.begin) * channels, 0)


cdef inline float *sample(const Tensor *tensor, int64_t index) noexcept nogil:
    return <float *>tensor.data + (tensor.shape[0] > 1) * index * span(tensor, 1, tensor.rank)
