# distutils: sources = kernels/native/micro/cells.c
"""float32 RNN, GRU and LSTM.

One product applies the input weights to every time step. The steps then run either as independent
tasks, one for each direction and part of the batch, or, when the recurrent weights are large, one
at a time with each thread keeping a share of those weights in its cache.
"""

from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.gemm.byte_product cimport ByteProduct
from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT32, Call, Isa, Kernel, Tensor, active_isa, ceil_div, checked_product, checked_sum,
    describe, expect_rank, expect_type, optional_input, parallel_for, parallel_ranges, round_up,
    set_shape,
)
from ortpy._kernels.gemm.float_gemm cimport (
    Matrix, Product, FloatWeights, layout, multiply, multiply_alone, pack, packed_size, panel_count,
    panels_of, product,
)
from ortpy._kernels.gemm.unpacked cimport is_better_unpacked, unpacked

from ortpy._kernels import errors


cdef extern from "micro/cells.h" nogil:
    ctypedef enum ActivationKind:
        pass
    ctypedef struct Activation:
        ActivationKind kind
        float alpha, beta
    ctypedef struct Cell:
        int64_t hidden
        Activation f, g, h
        float clip
        bint input_forget
        const float *peepholes
    ctypedef void (*Gates)(const Cell *, const float *, const float *, float *,
                           float *) noexcept nogil
    ctypedef struct CellOps:
        Gates rnn, lstm, gru, gru_reset, gru_update
        void (*state_product)(const float *, int64_t, const float *, int, const float *,
                              float *) noexcept nogil
        int widest_panel
    const CellOps *cells_for(Isa isa)


cdef extern from "micro/gemm.h":
    enum:
        FORMAT_FLOAT32


cdef enum:
    X, W, R, B, SEQUENCE_LENS, INITIAL_H, INITIAL_C, P

cdef enum:
    RNN_GATES = 1
    GRU_GATES = 3
    LSTM_GATES = 4
    CACHED_BYTES = 512 << 10  # recurrent weights up to this size stay in any core's cache
    SHARED_BYTES = 256 << 10  # from this size on, a step is worth sharing out
    LEAST_ROWS = 6  # of the batch in a task, for its products to be efficient

# In the order of ActivationKind.
ACTIVATIONS = (
    "sigmoid", "tanh", "relu", "affine", "leakyrelu", "thresholdedrelu", "scaledtanh",
    "hardsigmoid", "elu", "softsign", "softplus",
)

cdef const CellOps *ops = cells_for(active_isa())


cdef struct Job:
    const Call *call
    int64_t steps, batch, hidden, gates, directions
    int64_t parts  # of the batch
    bint batch_first, reverse, resets_first, threads_share_steps
    bint reads_in_place  # W and R are not constant, and meet too few rows to repay packing
    Cell cells[2]
    # The recurrent weights are in two pieces for a GRU that resets first, and otherwise in one.
    Matrix input_weights
    Matrix recurrent[2]
    PyObject *byte_products[2]  # for each direction, in place of all those matrices; or NULL
    int64_t byte_scratch_size  # for one task
    # In scratch space:
    char *byte_scratch
    int32_t *lengths  # [batch]
    float *input_bias  # [directions, gates, hidden]
    float *state_bias  # the same
    float *inputs  # the products with the input weights: [X's first two axes, directions, ...]
    float *products  # with the recurrent weights: [directions, batch, gates, hidden]
    float *h  # [directions, batch, hidden]
    float *extra  # the same


cdef class Recurrent(Kernel):
    """Takes ONNX's inputs. W and R are not read if `packed` holds them.

    `activations` has (f, g, h) for each direction, each of them as (name, alpha, beta).
    If `packed` has a ByteProduct with R for each direction, X has already met W and all of B.
    """
    cdef Job model
    cdef tuple packed
    cdef bint is_packed

    def __init__(self, int gates, int64_t hidden, list activations, *, bint reverse,
                 bint batch_first, float clip, bint input_forget, bint resets_first, tuple packed):
        cdef Job *job = &self.model
        cdef int i
        if gates not in (RNN_GATES, GRU_GATES, LSTM_GATES) or len(activations) not in (1, 2):
            raise ValueError("a cell has 1, 3 or 4 gates, and 1 or 2 directions")
        job.gates, job.hidden, job.directions = gates, hidden, len(activations)
        job.reverse, job.batch_first = reverse, batch_first
        job.resets_first = resets_first and gates == GRU_GATES
        for i, (f, g, h) in enumerate(activations):
            cell = &job.cells[i]
            cell.clip, cell.input_forget = clip, input_forget
            read_activation(f, &cell.f)
            read_activation(g, &cell.g)
            read_activation(h, &cell.h)
        self.packed, self.is_packed, self.flushes_denormals = packed, bool(packed), True
        if packed and isinstance(packed[0], ByteProduct):
            job.input_weights.depth = job.input_weights.columns = job.directions * gates * hidden
            job.recurrent[0] = layout(0, 0)
            for i in range(job.directions):
                shape = packed[i].depth, packed[i].columns
                if job.resets_first or shape != (hidden, gates * hidden):
                    raise ValueError("the recurrent weights do not fit the cell")
                job.byte_products[i] = <PyObject *><ByteProduct?>packed[i]
        elif packed:
            job.input_weights = (<FloatWeights?>packed[0]).matrix
            for i in range(1 + job.resets_first):
                job.recurrent[i] = (<FloatWeights?>packed[1 + i]).matrix

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef Tensor *x = call.inputs[X]
        cdef int i
        job[0] = self.model
        expect_type(x, FLOAT32, "X")
        expect_rank(x, 3, "X")
        job.call = call
        job.steps, job.batch = x.shape[job.batch_first], x.shape[not job.batch_first]
        if not self.is_packed:
            lay_out_weights(job)
        if x.shape[2] != job.input_weights.depth:
            with gil:
                raise errors.InvalidArgument(
                    f"X has {x.shape[2]} features, but W takes {job.input_weights.depth}"
                )

        cdef int64_t state[3]
        cdef int64_t sequence[4]
        if job.batch_first:
            state[:] = [job.batch, job.directions, job.hidden]
            sequence[:] = [job.batch, job.steps, job.directions, job.hidden]
        else:
            state[:] = [job.directions, job.batch, job.hidden]
            sequence[:] = [job.steps, job.directions, job.batch, job.hidden]
        expect_shape(call, B, "B", 2, [job.directions, 2 * job.gates * job.hidden])
        expect_shape(call, SEQUENCE_LENS, "sequence_lens", 1, &job.batch)
        expect_shape(call, INITIAL_H, "initial_h", 3, state)
        expect_shape(call, INITIAL_C, "initial_c", 3, state)
        expect_shape(call, P, "P", 2, [job.directions, 3 * job.hidden])
        set_shape(call.outputs[0], FLOAT32, 4, sequence)
        for i in range(1, min(call.output_count, 3 if job.gates == LSTM_GATES else 2)):
            set_shape(call.outputs[i], FLOAT32, 3, state)
        for i in range(job.directions if job.byte_products[0] else 0):
            job.byte_scratch_size = max(
                job.byte_scratch_size,
                (<ByteProduct>job.byte_products[i]).scratch_size(call.frame, job.batch),
            )
        call.scratch_size = divide_scratch(job, NULL, self.is_packed)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef int64_t direction
        if job.batch == 0 or job.hidden == 0:
            return 0
        divide_scratch(job, call.scratch, self.is_packed)
        read_lengths(job)
        if job.reads_in_place:
            job.input_weights.data = call.inputs[W].data
        elif not self.is_packed:
            pack_weights(job)
        set_up_cells(job)
        cdef Product inputs = product(
            floats(call, X), job.input_weights.depth, job.steps * job.batch, &job.input_weights,
            job.inputs, job.input_weights.columns,
        )
        inputs.bias = job.input_bias
        if job.byte_products[0]:
            job.inputs = <float *>floats(call, X)
        else:
            multiply(call, &inputs)

        share_out(job)
        if job.threads_share_steps:
            for direction in range(job.directions):
                run_sequences(job, direction, direction + 1, 0)
        else:
            parallel_ranges(
                call, job.directions * job.parts,
                job.steps * (job.batch // job.parts) * (50 + 0.03 * job.gates * job.hidden**2.0),
                run_sequences, job,
            )
        return 0


cdef int read_activation(tuple given, Activation *activation) except -1:
    name, activation.alpha, activation.beta = given
    activation.kind = <ActivationKind><int>ACTIVATIONS.index(name)
    return 0


cdef inline const float *floats(const Call *call, int index) noexcept nogil:
    return <const float *>call.inputs[index].data if optional_input(call, index) != NULL else NULL


cdef int expect_shape(const Call *call, int index, const char *role, int rank,
                      const int64_t *shape) except -1 nogil:
    cdef const Tensor *tensor = optional_input(call, index)
    cdef int axis
    if tensor == NULL:
        return 0
    expect_type(tensor, INT32 if index == SEQUENCE_LENS else FLOAT32, role)
    for axis in range(rank):
        if tensor.rank != rank or tensor.shape[axis] != shape[axis]:
            refuse_shape(tensor, role, rank, shape)
    return 0


cdef int refuse_shape(const Tensor *tensor, const char *role, int rank,
                      const int64_t *shape) except -1 with gil:
    wanted = [shape[axis] for axis in range(rank)]
    raise errors.InvalidArgument(
        f"{role.decode()} must have the shape {wanted}, but is {describe(tensor)}"
    )


cdef int lay_out_weights(Job *job) except -1 nogil:
    cdef const Call *call = job.call
    cdef int piece
    expect_rank(optional_input(call, W), 3, "W")
    expect_rank(optional_input(call, R), 3, "R")
    if job.hidden == 0:
        job.hidden = call.inputs[R].shape[2]
    cdef int64_t width = checked_product(job.gates, job.hidden), depth = call.inputs[W].shape[2]
    expect_shape(call, W, "W", 3, [job.directions, width, depth])
    expect_shape(call, R, "R", 3, [job.directions, width, job.hidden])
    job.input_weights = layout(depth, job.directions * width)
    job.recurrent[0] = layout(job.hidden, width - job.hidden * job.resets_first)
    job.recurrent[1] = layout(job.hidden, job.hidden * job.resets_first)
    job.reads_in_place = is_better_unpacked(
        checked_product(job.steps, job.batch), min(depth, job.hidden), job.input_weights.columns,
        True, call.frame.deterministic,
    )
    if job.reads_in_place:
        job.input_weights = unpacked(depth, job.input_weights.columns, True)
        for piece in range(1 + job.resets_first):
            job.recurrent[piece] = unpacked(job.hidden, job.recurrent[piece].columns, True)
    return 0


cdef inline Matrix recurrent_weights(const Job *job, int piece, int64_t direction) noexcept nogil:
    cdef Matrix matrix = job.recurrent[piece]
    cdef int64_t first_row = direction * job.gates * job.hidden + piece * job.recurrent[0].columns
    if job.reads_in_place:
        matrix.data = <void *>(floats(job.call, R) + first_row * job.hidden)
    else:
        matrix.data = <char *>matrix.data + direction * packed_size(&matrix)
    return matrix


cdef void pack_weights(const Job *job) noexcept nogil:
    cdef const float *source = floats(job.call, R)
    cdef Matrix matrix
    cdef int direction, piece
    pack(&job.input_weights, floats(job.call, W), 1, job.input_weights.depth, 1)
    for direction in range(job.directions):
        for piece in range(1 + job.resets_first):
            matrix = recurrent_weights(job, piece, direction)
            pack(&matrix, source, 1, job.hidden, 1)
            source += matrix.columns * job.hidden


cdef int take(char *scratch, int64_t *used, int64_t count, void *field) except -1 nogil:
    """Points the field at the next `count` four-byte values."""
    (<size_t *>field)[0] = <size_t>scratch + used[0]
    used[0] = checked_sum(used[0], round_up(4 * count, 128))
    return 0


cdef int64_t divide_scratch(Job *job, char *scratch, bint is_packed) except -1 nogil:
    cdef int64_t used = 0, width = job.input_weights.columns, piece
    cdef int64_t gates = checked_product(job.batch, width)
    take(scratch, &used, job.batch, &job.lengths)
    take(scratch, &used, width, &job.input_bias)
    take(scratch, &used, width, &job.state_bias)
    if job.byte_products[0]:
        take(scratch, &used, checked_product(job.byte_scratch_size // 4, job.call.threads),
             &job.byte_scratch)
    else:
        take(scratch, &used, checked_product(job.steps, gates), &job.inputs)
    take(scratch, &used, gates + 64, &job.products)
    take(scratch, &used, gates // job.gates + 64, &job.h)
    take(scratch, &used, gates // job.gates + 64, &job.extra)
    if not is_packed and not job.reads_in_place:
        take(scratch, &used, packed_size(&job.input_weights) // 4, &job.input_weights.data)
        for piece in range(1 + job.resets_first):
            take(scratch, &used, job.directions * packed_size(&job.recurrent[piece]) // 4,
                 &job.recurrent[piece].data)
    return used


cdef int read_lengths(Job *job) except -1 nogil:
    cdef const Tensor *given = optional_input(job.call, SEQUENCE_LENS)
    cdef int64_t row
    if given == NULL:
        job.lengths = NULL
        return 0
    memcpy(job.lengths, given.data, 4 * job.batch)
    for row in range(job.batch):
        if not 0 <= job.lengths[row] <= job.steps:
            with gil:
                raise errors.InvalidArgument(
                    f"sequence_lens[{row}] is {job.lengths[row]}, but X has {job.steps} steps"
                )
    return 0


cdef void set_up_cells(Job *job) noexcept nogil:
    cdef const float *bias = floats(job.call, B)
    cdef const float *peepholes = floats(job.call, P)
    cdef int64_t width = job.gates * job.hidden, direction
    for direction in range(job.directions):
        job.cells[direction].hidden = job.hidden
        if peepholes != NULL:
            job.cells[direction].peepholes = peepholes + direction * 3 * job.hidden
        if bias != NULL:
            memcpy(job.input_bias + direction * width, bias, 4 * width)
            memcpy(job.state_bias + direction * width, bias + width, 4 * width)
            bias += 2 * width
    if bias == NULL:
        job.input_bias = job.state_bias = NULL


cdef void share_out(Job *job) noexcept nogil:
    cdef int64_t threads = job.call.threads, size = packed_size(&job.recurrent[0])
    job.parts = max(min(ceil_div(threads, job.directions), job.batch // LEAST_ROWS), 1)
    if job.parts * job.directions < threads:
        job.threads_share_steps = size * ceil_div(job.batch, LEAST_ROWS) >= SHARED_BYTES
    else:
        job.threads_share_steps = threads > 1 and size > CACHED_BYTES and job.batch < LEAST_ROWS
    if job.threads_share_steps:
        job.parts = 1


# Some of the batch's sequences, in one direction, at one time.
cdef struct Sweep:
    const Job *job
    int64_t direction, first, rows, time
    float *products
    float *h
    float *extra
    char *byte_scratch


cdef void run_sequences(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef Sweep sweep
    cdef int64_t task, step, row, gap
    sweep.job, sweep.byte_scratch = job, job.byte_scratch + worker * job.byte_scratch_size
    for task in range(begin, end):
        sweep.direction = task // job.parts
        sweep.first = job.batch * (task % job.parts) // job.parts
        sweep.rows = job.batch * (task % job.parts + 1) // job.parts - sweep.first
        # The gap keeps the two directions, which two threads write, off each other's cache lines.
        row, gap = sweep.direction * job.batch + sweep.first, 64 * sweep.direction
        sweep.products = job.products + row * job.gates * job.hidden + gap
        sweep.h, sweep.extra = job.h + row * job.hidden + gap, job.extra + row * job.hidden + gap
        load_state(&sweep, floats(job.call, INITIAL_H), sweep.h)
        load_state(&sweep, floats(job.call, INITIAL_C), sweep.extra)
        for step in range(job.steps):
            sweep.time = job.steps - 1 - step if job.reverse or sweep.direction else step
            run_step(&sweep)
        store_state(&sweep, 1, sweep.h)
        if job.gates == LSTM_GATES:
            store_state(&sweep, 2, sweep.extra)


cdef inline int64_t state_offset(const Sweep *sweep, int64_t row) noexcept nogil:
    cdef const Job *job = sweep.job
    if job.batch_first:
        return ((sweep.first + row) * job.directions + sweep.direction) * job.hidden
    return (sweep.direction * job.batch + sweep.first + row) * job.hidden


cdef inline void copy_or_clear(float *to, const float *source, int64_t count) noexcept nogil:
    if source != NULL:
        memcpy(to, source, 4 * count)
    else:
        memset(to, 0, 4 * count)


cdef void load_state(const Sweep *sweep, const float *initial, float *state) noexcept nogil:
    cdef int64_t hidden = sweep.job.hidden, row
    for row in range(sweep.rows):
        copy_or_clear(state + row * hidden,
                      initial + state_offset(sweep, row) if initial != NULL else NULL, hidden)


cdef void store_state(const Sweep *sweep, int output, const float *state) noexcept nogil:
    """A sequence of length 0 ends in a state of zeros, as in onnxruntime."""
    cdef const Job *job = sweep.job
    cdef int64_t row
    for row in range(sweep.rows if output < job.call.output_count else 0):
        copy_or_clear(<float *>job.call.outputs[output].data + state_offset(sweep, row),
                      state + row * job.hidden if is_running(sweep, row, 0) else NULL, job.hidden)


cdef inline bint is_running(const Sweep *sweep, int64_t row, int64_t time) noexcept nogil:
    return sweep.job.lengths == NULL or time < sweep.job.lengths[sweep.first + row]


cdef void run_step(const Sweep *sweep) noexcept nogil:
    cdef const Job *job = sweep.job
    cdef float *y = <float *>job.call.outputs[0].data
    cdef int64_t row, at
    if job.byte_products[0]:
        (<ByteProduct>job.byte_products[sweep.direction]).multiply(
            job.call.frame, sweep.h, sweep.rows, sweep.products, sweep.byte_scratch
        )
    else:
        multiply_state(sweep, 0, sweep.h)
    if job.resets_first:
        apply_gates(sweep, ops.gru_reset)
        multiply_state(sweep, 1, sweep.extra)
        apply_gates(sweep, ops.gru_update)
    elif job.gates == GRU_GATES:
        apply_gates(sweep, ops.gru)
    else:
        apply_gates(sweep, ops.lstm if job.gates == LSTM_GATES else ops.rnn)
    for row in range(sweep.rows):
        if job.batch_first:
            at = ((sweep.first + row) * job.steps + sweep.time) * job.directions + sweep.direction
        else:
            at = (sweep.time * job.directions + sweep.direction) * job.batch + sweep.first + row
        copy_or_clear(y + at * job.hidden,
                      sweep.h + row * job.hidden if is_running(sweep, row, sweep.time) else NULL,
                      job.hidden)


cdef void apply_gates(const Sweep *sweep, Gates gates) noexcept nogil:
    cdef const Job *job = sweep.job
    cdef int64_t width = job.gates * job.hidden, row, at
    for row in range(sweep.rows):
        if is_running(sweep, row, sweep.time):
            at = sweep.first + row
            at = at * job.steps + sweep.time if job.batch_first else sweep.time * job.batch + at
            gates(&job.cells[sweep.direction],
                  job.inputs + (at * job.directions + sweep.direction) * width,
                  sweep.products + row * width, sweep.h + row * job.hidden,
                  sweep.extra + row * job.hidden)


cdef struct SharedProduct:
    Product whole
    int64_t shares
    bint backwards


cdef void multiply_state(const Sweep *sweep, int piece, const float *state) noexcept nogil:
    cdef const Job *job = sweep.job
    cdef Matrix weights = recurrent_weights(job, piece, sweep.direction)
    cdef int64_t width = job.gates * job.hidden, column = piece * job.recurrent[0].columns
    cdef SharedProduct shared
    shared.whole = product(state, job.hidden, sweep.rows, &weights, sweep.products + column, width)
    if job.state_bias != NULL:
        shared.whole.bias = job.state_bias + sweep.direction * width + column
    shared.whole.deterministic = job.call.frame.deterministic
    shared.shares, shared.backwards = 1, sweep.time % 2
    if job.reads_in_place:
        multiply(job.call if job.threads_share_steps else NULL, &shared.whole)
    elif job.threads_share_steps:
        shared.shares = min(job.call.threads, panel_count(&weights))
        parallel_for(job.call, shared.shares, multiply_share, &shared)
    else:
        multiply_share(&shared, 0, 0)


cdef void multiply_share(void *context, int64_t share, int worker) noexcept nogil:
    """Successive steps sweep the weights to and fro, so each starts with those still in cache."""
    cdef const SharedProduct *shared = <SharedProduct *>context
    cdef const Product *whole = &shared.whole
    cdef Product part = whole[0]
    cdef int64_t panels = panel_count(&whole.b), turn, panel
    cdef int64_t first = panels * share // shared.shares
    cdef int64_t end = panels * (share + 1) // shared.shares
    cdef bint is_single = (whole.rows == 1 and whole.b.format == FORMAT_FLOAT32
                           and not whole.deterministic and 1 < whole.b.width <= ops.widest_panel)
    for turn in range(first, end):
        panel = first + end - 1 - turn if shared.backwards else turn
        part.b = panels_of(&whole.b, panel, panel + 1)
        part.c = whole.c + panel * whole.b.width
        part.bias = whole.bias + panel * whole.b.width if whole.bias != NULL else NULL
        if is_single:
            ops.state_product(part.a, part.b.depth, <float *>part.b.data, part.b.columns,
                              part.bias, part.c)
        else:
            panel += 0 if turn + 1 == end else -1 if shared.backwards else 1
            part.next_weights = panels_of(&whole.b, panel, panel + 1).data
            multiply_alone(&part)
