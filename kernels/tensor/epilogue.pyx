"""Runs a chain inside the kernel that produces its first input."""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from ortpy._kernels.tensor.broadcast cimport aligned
from ortpy._kernels.tensor.chain cimport (
    BLOCK, MAX_INPUTS, MAX_TEMPORARIES, MAX_VIEWS, WIDEST_VECTOR, Chain, Code, View, evaluate,
    output_slot, place_locals,
)
from ortpy._kernels.runtime.core cimport (
    ABSENT, FLOAT32, Call, Epilogue, Kernel, Tensor, release, reuse, round_up,
)
from ortpy._kernels.runtime.program cimport execute


cdef extern from "fpmode.h" nogil:
    uint64_t fp_mode()
    void set_fp_mode(uint64_t mode)


# How the output, seen as a matrix, finds its values in an operand.
cdef enum Layout:
    UNFIT, SCALAR, PER_COLUMN, PER_ROW, FULL


# One call's epilogue. The chain's input 0 is the block, so entry 0 of each array is unused.
cdef struct State:
    Epilogue epilogue
    Call *call  # of the whole step
    const Code *whole
    const Code *rest
    int64_t width
    uint64_t fp_mode  # the caller's, from before the producer began to flush subnormals
    bint applied, has_flat_operands
    Layout layouts[MAX_INPUTS]
    const float *operands[MAX_INPUTS]
    float scalars[(MAX_INPUTS + 1) * WIDEST_VECTOR]


cdef class Fused(Kernel):
    """The inputs are the producer's, then those of `whole` after its first.

    `whole` must equal: add its input number `residual` (unless 0), clamp, run `rest` (unless None).
    If the operands do not fit an epilogue, `whole` runs after the producer.
    """
    cdef Binder binder

    def __init__(self, Kernel producer, Chain whole, int residual, float low, float high,
                 Chain rest, bint residual_is_spare):
        cdef Binder binder = Binder()
        binder.producer, binder.whole, binder.rest = producer, whole, rest
        binder.residual, binder.low, binder.high = residual, low, high
        binder.flushes_denormals = producer.flushes_denormals
        binder.overwrites = residual_is_spare and getattr(producer, "overwrites_residual", False)
        self.binder = binder

    @property
    def producer(self):
        return self.binder.producer

    cdef int run(self, Call *call) except -1 nogil:
        cdef State state
        cdef Call inner
        state.call, state.applied, state.fp_mode = call, False, fp_mode()
        state.epilogue = Epilogue(residual=NULL, low=-INFINITY, high=INFINITY, rest=apply_whole,
                                  whole=apply_whole, state=&state)
        inner.frame, inner.threads, inner.epilogue = call.frame, call.threads, &state.epilogue
        inner.inputs, inner.last_use = call.inputs, call.last_use
        inner.input_count = call.input_count - (self.binder.whole.code.input_count - 1)
        inner.outputs, inner.output_count = call.outputs, 1
        execute(self.binder, &inner)
        if not state.applied:
            run_separately(self.binder.whole, call, &inner)
        return 0


cdef int run_separately(Chain chain, const Call *call, Call *inner) except -1 nogil:
    cdef Tensor produced = call.outputs[0][0]
    cdef Tensor *inputs[MAX_INPUTS]
    cdef unsigned char last_use[MAX_INPUTS]
    cdef int i, before = call.input_count - chain.code.input_count
    call.outputs[0].dtype, call.outputs[0].buffer = ABSENT, NULL
    inputs[0], last_use[0] = &produced, True
    for i in range(1, chain.code.input_count):
        inputs[i], last_use[i] = call.inputs[before + i], call.last_use[before + i]
    inner.inputs, inner.input_count, inner.last_use = inputs, chain.code.input_count, last_use
    inner.epilogue = NULL
    try:
        execute(chain, inner)
    finally:
        release(&produced)
    return 0


cdef class Binder(Kernel):
    """The producer, with the epilogue filled in as soon as the output has a shape."""
    cdef Kernel producer
    cdef Chain whole, rest
    cdef int residual
    cdef float low, high
    cdef bint overwrites

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef State *state = <State *>call.epilogue.state
        cdef Tensor *y = call.outputs[0]
        cdef int before = call.input_count - 1
        self.producer.prepare(call)
        state.whole = &self.whole.code
        if (y.dtype != FLOAT32 or y.size == 0 or y.rank < max(self.whole.least_rank, 1)
                or not bind_operands(state, state.call.inputs + before, y)):
            release(y)
            call.epilogue, call.scratch_size = NULL, 0
            return self.producer.prepare(call)
        state.applied = True
        if self.residual:
            # A residual joins the sum early, and a [1, n] operand is one only in a batch of 1.
            if state.layouts[self.residual] != FULL or call.frame.deterministic:
                return 0
            state.epilogue.residual = state.operands[self.residual]
            if self.overwrites:
                reuse(state.call, before + self.residual, y)
        state.epilogue.low, state.epilogue.high, state.epilogue.rest = self.low, self.high, NULL
        if self.rest is not None:
            state.rest, state.epilogue.rest = &self.rest.code, apply_rest
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        return self.producer.run(call)


cdef Layout layout_of(const Tensor *x, const Tensor *y) noexcept nogil:
    cdef int64_t width = y.shape[y.rank - 1]
    cdef int axis
    if x.dtype != FLOAT32 or x.rank > y.rank:
        return UNFIT
    for axis in range(x.rank):
        if x.shape[axis] != 1 and x.shape[axis] != y.shape[y.rank - x.rank + axis]:
            return UNFIT
    if x.size == y.size:
        return FULL
    if x.size == 1:
        return SCALAR
    if x.shape[x.rank - 1] == 1:
        return PER_ROW if x.size * width == y.size else UNFIT
    return PER_COLUMN if x.size == width else UNFIT


cdef inline float *spread(float *vector, float value) noexcept nogil:
    cdef int lane
    for lane in range(WIDEST_VECTOR):
        vector[lane] = value
    return vector


cdef bint bind_operands(State *state, Tensor **inputs, const Tensor *y) noexcept nogil:
    cdef int i
    state.width, state.has_flat_operands = y.shape[y.rank - 1], True
    for i in range(1, state.whole.input_count):
        state.layouts[i], state.operands[i] = layout_of(inputs[i], y), <float *>inputs[i].data
        if state.layouts[i] == UNFIT:
            return False
        if state.layouts[i] == SCALAR:
            state.operands[i] = spread(<float *>aligned(state.scalars) + i * WIDEST_VECTOR,
                                       state.operands[i][0])
        elif state.layouts[i] != FULL:
            state.has_flat_operands = False
    return True


cdef void apply_whole(const Epilogue *epilogue, float *block, int64_t stride, int64_t row,
                      int64_t rows, int64_t column, int64_t columns) noexcept nogil:
    cdef const State *state = <const State *>epilogue.state
    apply(state, state.whole, block, stride, row, rows, column, columns)


cdef void apply_rest(const Epilogue *epilogue, float *block, int64_t stride, int64_t row,
                     int64_t rows, int64_t column, int64_t columns) noexcept nogil:
    cdef const State *state = <const State *>epilogue.state
    apply(state, state.rest, block, stride, row, rows, column, columns)


# Cuts the block into pieces that fit the temporaries.
cdef void apply(const State *state, const Code *code, float *block, int64_t stride, int64_t row,
                int64_t rows, int64_t column, int64_t columns) noexcept nogil:
    cdef int64_t top = 0, left, height
    cdef uint64_t producers_mode = fp_mode()
    set_fp_mode(state.fp_mode)
    if columns == stride == state.width and state.has_flat_operands:
        rows, columns = 1, rows * columns  # whole vectors, however narrow the rows
    cdef int64_t padded = round_up(min(columns, <int64_t>BLOCK), WIDEST_VECTOR)
    height = rows if rows * padded <= BLOCK else BLOCK // padded
    while top < rows:
        left = 0
        while left < columns:
            apply_to_piece(state, code, View(block + top * stride + left, stride, 1), row + top,
                           min(height, rows - top), column + left,
                           min(columns - left, <int64_t>BLOCK), padded)
            left += BLOCK
        top += height
    set_fp_mode(producers_mode)


cdef inline void apply_to_piece(const State *state, const Code *code, View piece, int64_t row,
                                int64_t rows, int64_t column, int64_t columns,
                                int64_t padded) noexcept nogil:
    cdef float memory[(MAX_TEMPORARIES + MAX_INPUTS) * BLOCK + WIDEST_VECTOR]
    cdef View views[MAX_VIEWS]
    cdef float *spare = <float *>aligned(memory) + code.temporary_count * BLOCK
    cdef float *operand
    cdef int64_t r
    cdef int i
    views[0] = views[output_slot(code)] = piece
    place_locals(code, views, <float *>aligned(memory), padded)
    for i in range(1, code.input_count):
        operand = <float *>state.operands[i]
        if state.layouts[i] == FULL:
            views[i] = View(operand + row * state.width + column, state.width, 1)
        elif state.layouts[i] == PER_COLUMN:
            views[i] = View(operand + column, 0, 1)
        elif state.layouts[i] == SCALAR:
            views[i] = View(operand, 0, 0)
        else:
            for r in range(rows):
                spread(spare + r * WIDEST_VECTOR, operand[row + r])
            views[i] = View(spare, WIDEST_VECTOR, 0)
            spare += BLOCK
    evaluate(code, views, rows, columns)
