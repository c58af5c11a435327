# distutils: sources = kernels/native/micro/recurrence.c
"""What hybrid language models use in attention's place: layers that carry a state of fixed size."""

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, Call, Isa, Kernel, Tensor, active_isa, ceil_div, checked_product, checked_sum,
    describe, expect_rank, expect_type, optional_input, parallel_ranges, reuse, round_up,
    set_shape, shape_like,
)

from ortpy._kernels import errors


cdef extern from "micro/recurrence.h" nogil:
    ctypedef struct LinearStep:
        int64_t key_size, value_size, query_count, decay_step
        int retrieves
        float rate, scale
        const float *queries
        const float *key
        const float *value
        const float *decay
        const float *past
        float *state
        float *update
        float *outputs
    ctypedef struct RecurrenceOps:
        void (*step_by_key)(const LinearStep *) noexcept nogil
        void (*step_by_value)(const LinearStep *) noexcept nogil
        void (*multiply_add)(float *, const float *, const float *, const float *,
                             int64_t) noexcept nogil
    const RecurrenceOps *recurrence_for(Isa isa)


cdef const RecurrenceOps *ops = recurrence_for(active_isa())

cdef enum:
    QUERY, KEY, VALUE, STATE, DECAY, RATE, BOUNDS

cdef enum:
    NOTHING, UPDATES, STATES

cdef enum:
    CHANNELS_TOGETHER = 512
    # Over several tokens, this many of a state's columns at a time stay in the first cache.
    STRIP_COLUMNS = 64
    TOKENS_WORTH_STRIPS = 4


cdef inline const float *floats_or_null(const Call *call, int index) noexcept nogil:
    cdef const Tensor *tensor = optional_input(call, index)
    return <const float *>tensor.data if tensor != NULL else NULL


cdef int expect_shape(const Tensor *tensor, int rank, const int64_t *shape,
                      const char *role) except -1 nogil:
    """An omitted input passes."""
    cdef int axis
    if tensor == NULL:
        return 0
    expect_type(tensor, FLOAT32, role)
    expect_rank(tensor, rank, role)
    for axis in range(rank):
        if tensor.shape[axis] != shape[axis]:
            refuse_shape(tensor, rank, shape, role)
    return 0


cdef int refuse_shape(const Tensor *tensor, int rank, const int64_t *shape,
                      const char *role) except -1 with gil:
    wanted = [shape[axis] for axis in range(rank)]
    raise errors.InvalidArgument(f"{role.decode()} must have shape {wanted}, "
                                 f"not {describe(tensor)}")


cdef struct Recurrence:
    const Call *call
    LinearStep step
    int64_t sequences, query_heads, key_heads, heads, rate_heads, kept, worker_bytes
    const int64_t *bounds  # where each sequence starts among all tokens, and where the last ends
    bint by_value
    int records


cdef class LinearAttention(Kernel):
    """The recurrence of micro/recurrence.h, for each head of values.

    Query, key and value are [batch, tokens, heads, size], each with its own number of heads. The
    optional inputs are the state, the decay's factors [batch, tokens, heads, 1 or size], the delta
    rule's rates [batch, tokens, 1 or heads], and bounds that cut one batch entry into sequences.
    The outputs are the result, the state, and what it `records`: each token's "updates", or the
    "states" after the last `kept` tokens (all for -1) with zeros before the first.
    """
    cdef float scale
    cdef bint by_value
    cdef int records
    cdef int64_t kept

    def __init__(self, float scale, bint by_value, records, int64_t kept):
        self.scale, self.by_value, self.kept = scale, by_value, kept
        self.records = ["", "updates", "states"].index(records)
        self.flushes_denormals = True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Recurrence *r = <Recurrence *>call.plan
        cdef const Tensor *bounds = optional_input(call, BOUNDS)
        measure_heads(r, call)
        cdef const Tensor *value = call.inputs[VALUE]
        cdef int64_t keys = r.step.key_size, values = r.step.value_size
        r.sequences, r.by_value, r.records = value.shape[0], self.by_value, self.records
        r.step.scale = self.scale or 1 / sqrt(max(keys, 1))
        if bounds != NULL:
            expect_type(bounds, INT64, "cu_seqlens")
            if bounds.size < 2 or r.sequences != 1 or self.records == STATES:
                with gil:
                    raise errors.InvalidArgument("cu_seqlens needs packed tokens, and two entries")
            r.sequences = bounds.size - 1
        cdef int64_t[5] shape = [r.sequences, r.heads, values if self.by_value else keys,
                                 keys if self.by_value else values, 0]
        expect_shape(optional_input(call, STATE), 4, shape, "the state")
        set_shape(call.outputs[1], FLOAT32, 4, shape)
        if optional_input(call, STATE) != NULL:
            reuse(call, STATE, call.outputs[1])
        r.kept = value.shape[1] if self.kept < 0 else self.kept
        if self.records == STATES:
            shape[:] = [r.sequences, r.kept, r.heads, shape[2], shape[3]]
            set_shape(call.outputs[2], FLOAT32, 5, shape)
        elif self.records == UPDATES:
            shape_like(call.outputs[2], value)
        shape[:] = [value.shape[0], value.shape[1], r.heads * r.step.query_count, values, 0]
        set_shape(call.outputs[0], FLOAT32, 4, shape)
        r.worker_bytes = round_up(checked_sum(checked_product(keys, STRIP_COLUMNS), values) * 4, 64)
        call.scratch_size = checked_sum(checked_product(r.worker_bytes, call.threads),
                                        checked_product(r.sequences + 1, sizeof(int64_t)))
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Recurrence *r = <Recurrence *>call.plan
        cdef const Tensor *given = optional_input(call, BOUNDS)
        cdef int64_t *bounds = <int64_t *>(call.scratch + r.worker_bytes * call.threads)
        cdef int64_t i, tokens = call.inputs[VALUE].shape[1]
        for i in range(r.sequences + 1):
            bounds[i] = i * tokens if given == NULL else (<const int64_t *>given.data)[i]
            if given != NULL and (
                (bounds[i] < bounds[i - 1] if i else bounds[i] != 0)
                or (i == r.sequences and bounds[i] != tokens)
            ):
                with gil:
                    raise errors.InvalidArgument(f"cu_seqlens must rise from 0 to {tokens}")
        r.call, r.bounds = call, bounds
        if r.records == STATES:
            memset(call.outputs[2].data, 0, call.outputs[2].size * sizeof(float))
        parallel_ranges(call, r.sequences * r.heads,
                        0.05 * (tokens + 1) * r.step.key_size * r.step.value_size, recur, r)
        return 0


cdef int measure_heads(Recurrence *r, const Call *call) except -1 nogil:
    cdef const Tensor *query = call.inputs[QUERY]
    cdef const Tensor *decay = optional_input(call, DECAY)
    cdef const Tensor *rate = optional_input(call, RATE)
    cdef int i
    for i in range(3):
        expect_type(call.inputs[i], FLOAT32, "each of query, key and value")
        expect_rank(call.inputs[i], 4, "each of query, key and value")
    r.query_heads, r.key_heads = query.shape[2], call.inputs[KEY].shape[2]
    r.heads = call.inputs[VALUE].shape[2]
    if (min(r.query_heads, r.key_heads, r.heads) < 1 or r.heads % r.key_heads
            or max(r.query_heads, r.heads) % min(r.query_heads, r.heads)):
        with gil:
            raise errors.InvalidArgument(
                f"{r.query_heads} heads of queries, {r.key_heads} of keys and {r.heads} of values "
                "do not form groups"
            )
    r.step.key_size, r.step.value_size = query.shape[3], call.inputs[VALUE].shape[3]
    r.step.query_count, r.step.retrieves = ceil_div(r.query_heads, r.heads), rate != NULL
    r.step.decay_step = decay != NULL and decay.rank == 4 and decay.shape[3] != 1
    r.rate_heads = 1 if rate != NULL and rate.rank == 3 and rate.shape[2] == 1 else r.heads
    cdef int64_t[4] shape = [query.shape[0], query.shape[1], r.key_heads, r.step.key_size]
    expect_shape(call.inputs[KEY], 4, shape, "the key")
    shape[2], shape[3] = r.heads, r.step.value_size
    expect_shape(call.inputs[VALUE], 4, shape, "the value")
    shape[3] = r.step.key_size if r.step.decay_step else 1
    expect_shape(decay, 4, shape, "the decay")
    shape[2] = r.rate_heads
    return expect_shape(rate, 3, shape, "beta")


cdef void recur(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Recurrence *r = <const Recurrence *>context
    cdef LinearStep s = r.step
    cdef const float *past = floats_or_null(r.call, STATE)
    cdef float *strip = <float *>(r.call.scratch + worker * r.worker_bytes)
    cdef float *state
    cdef int64_t width = s.value_size, size = s.key_size * width, index, tokens, column
    cdef bint has_strips = not r.by_value and not r.records and s.query_count == 1
    s.update = strip + s.key_size * STRIP_COLUMNS
    for index in range(begin, end):
        state = <float *>r.call.outputs[1].data + index * size
        tokens = r.bounds[index // r.heads + 1] - r.bounds[index // r.heads]
        if past == NULL:
            memset(state, 0, size * sizeof(float))
        s.past, s.state = past + index * size if past != NULL else state, state
        if tokens == 0 and s.past != state:
            memcpy(state, s.past, size * sizeof(float))
        elif has_strips and tokens >= TOKENS_WORTH_STRIPS:
            for column in range(ceil_div(width, STRIP_COLUMNS)):
                run_strip(r, s, index, column * STRIP_COLUMNS, strip)
        else:
            run_tokens(r, s, index, 0)


cdef void run_strip(const Recurrence *r, LinearStep s, int64_t index, int64_t column,
                    float *strip) noexcept nogil:
    cdef int64_t i, width = s.value_size, count = min(width - column, <int64_t>STRIP_COLUMNS)
    cdef float *state = s.state
    for i in range(s.key_size):
        memcpy(strip + i * count, s.past + i * width + column, count * sizeof(float))
    s.past, s.state, s.value_size = strip, strip, count
    run_tokens(r, s, index, column)
    for i in range(s.key_size):
        memcpy(state + i * width + column, strip + i * count, count * sizeof(float))


# One head of one sequence, for the values from `column` on.
cdef void run_tokens(const Recurrence *r, LinearStep s, int64_t index,
                     int64_t column) noexcept nogil:
    cdef const Call *call = r.call
    cdef const float *decay = floats_or_null(call, DECAY)
    cdef const float *rate = floats_or_null(call, RATE)
    cdef float *recorded = <float *>call.outputs[2].data if r.records else NULL
    cdef int64_t sequence = index // r.heads, head = index % r.heads, width = r.step.value_size
    cdef int64_t size = s.key_size * width, last = r.bounds[sequence + 1], token, row, slot
    cdef float no_decay = 1
    s.decay, s.rate = &no_decay, 1
    for token in range(r.bounds[sequence], last):
        row = token * r.heads + head
        s.queries = floats_or_null(call, QUERY)
        s.queries += matching_row(row, r.heads, r.query_heads) * s.key_size
        s.key = floats_or_null(call, KEY) + matching_row(row, r.heads, r.key_heads) * s.key_size
        s.value = floats_or_null(call, VALUE) + row * width + column
        s.outputs = <float *>call.outputs[0].data + row * s.query_count * width + column
        if decay != NULL:
            s.decay = decay + row * (s.key_size if s.decay_step else 1)
        if rate != NULL:
            s.rate = rate[matching_row(row, r.heads, r.rate_heads)]
        if r.records == UPDATES:
            s.update = recorded + row * width
        if r.by_value:
            ops.step_by_value(&s)
        else:
            ops.step_by_key(&s)
        s.past, slot = s.state, r.kept - (last - token)
        if r.records == STATES and slot >= 0:
            memcpy(recorded + ((sequence * r.kept + slot) * r.heads + head) * size, s.state,
                   size * sizeof(float))


# The first row of an operand with `others` heads that belongs to this row of one with `heads`.
cdef inline int64_t matching_row(int64_t row, int64_t heads, int64_t others) noexcept nogil:
    return row // (heads // others) if others <= heads else row * (others // heads)


cdef struct Convolution:
    const Call *call
    int64_t length, channels, taps, dilation, history, chunks


cdef class CausalConv(Kernel):
    """A depthwise convolution of x[batch, length, channels] that looks only backwards.

    The other inputs are weights[taps, channels], a bias, and the positions before x as
    [batch, channels, history]. The second output is that state for the next call.
    """
    cdef int64_t dilation

    def __init__(self, int64_t dilation):
        self.dilation = dilation

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Convolution *c = <Convolution *>call.plan
        cdef const Tensor *x = call.inputs[0]
        expect_type(x, FLOAT32, "the input")
        expect_rank(x, 3, "the input")
        expect_rank(call.inputs[1], 2, "the weights")
        c.length, c.channels, c.taps = x.shape[1], x.shape[2], max(call.inputs[1].shape[0], 1)
        c.dilation, c.history = self.dilation, checked_product(c.taps - 1, self.dilation)
        c.chunks = ceil_div(c.channels, CHANNELS_TOGETHER)
        cdef int64_t[3] shape = [c.taps, c.channels, c.history]
        expect_shape(call.inputs[1], 2, shape, "the weights, by tap and channel,")
        expect_shape(optional_input(call, 2), 1, shape + 1, "the bias")
        shape[0] = x.shape[0]
        expect_shape(optional_input(call, 3), 3, shape, "past_state")
        shape_like(call.outputs[0], x)
        call.scratch_size = checked_product(c.history, CHANNELS_TOGETHER * 4 * call.threads)
        return set_shape(call.outputs[1], FLOAT32, 3, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Convolution *c = <Convolution *>call.plan
        c.call = call
        parallel_ranges(call, call.inputs[0].shape[0] * c.chunks,
                        CHANNELS_TOGETHER * (0.05 * c.length * c.taps + c.history), convolve, c)
        return 0


cdef void convolve(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Convolution *c = <const Convolution *>context
    cdef const Call *call = c.call
    cdef const float *bias = floats_or_null(call, 2)
    cdef const float *past = floats_or_null(call, 3)
    cdef const float *x
    cdef const float *row
    cdef const float *start
    cdef float *y
    cdef float *present = <float *>call.outputs[1].data
    cdef float *before = <float *>call.scratch + worker * c.history * CHANNELS_TOGETHER
    cdef int64_t task, batch, first, count, state, t, tap, at, i
    for task in range(begin, end):
        batch, first = task // c.chunks, task % c.chunks * CHANNELS_TOGETHER
        count = min(c.channels - first, <int64_t>CHANNELS_TOGETHER)
        state = (batch * c.channels + first) * c.history
        x = floats_or_null(call, 0) + batch * c.length * c.channels + first
        y = <float *>call.outputs[0].data + batch * c.length * c.channels + first
        for t in range(c.history):
            for i in range(count):
                before[t * count + i] = past[state + i * c.history + t] if past != NULL else 0
        for t in range(c.length):
            start = bias + first if bias != NULL else NULL
            for tap in range(c.taps):
                at = t + tap * c.dilation
                row = x + (at - c.history) * c.channels if at >= c.history else before + at * count
                ops.multiply_add(y, start, floats_or_null(call, 1) + tap * c.channels + first, row,
                                 count)
                start = y
            y += c.channels
        for t in range(c.history):
            at = c.length + t
            row = x + (at - c.history) * c.channels if at >= c.history else before + at * count
            for i in range(count):
                present[state + i * c.history + t] = row[i]
