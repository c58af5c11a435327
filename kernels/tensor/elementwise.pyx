# distutils: sources = kernels/native/micro/typed_loops.c
"""Single elementwise operators over any element type, and casts."""

from libc.stdint cimport uint16_t
from libc.string cimport strcmp

from ortpy._kernels.tensor.broadcast cimport (
    BLOCK_BYTES, GRAIN, READER_BYTES, Reader, aligned, block_end, broadcast_shape, open_reader,
    read_block,
)
from ortpy._kernels.tensor.chain cimport BLOCK, Chain, pointwise_ops
from ortpy._kernels.runtime.core cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, LAST_ELEMENT_TYPE, STRING, Call, Isa, Kernel, Tensor,
    active_isa, ceil_div, describe, expect_tensor, expect_type, item_size, parallel_ranges, retain,
    reuse, same_shape, set_shape, share, type_name,
)

from ortpy._kernels import errors


cdef extern from "micro/typed_loops.h" nogil:
    ctypedef void (*CastLoop)(void *y, const void *x, int64_t count) noexcept nogil
    enum:
        NUMERIC_TYPES
    ctypedef struct TypedEntry:
        const char *name
        int dtypes
        TypedLoop loop
    ctypedef struct TypedOps:
        const TypedEntry *entries
        TypedLoop selections[17]
        CastLoop casts[NUMERIC_TYPES][NUMERIC_TYPES]
    const TypedOps *typed_loops_for(Isa isa)


cdef enum:
    MAX_OPERANDS = 3

cdef const TypedOps *ops = typed_loops_for(active_isa())
cdef double TYPED_COST = 0.4, CAST_COST = 0.2  # nanoseconds an element


cdef TypedLoop typed_loop(const char *name, int dtype) noexcept nogil:
    cdef const TypedEntry *entry = ops.entries
    while entry.name != NULL and (not (entry.dtypes >> dtype) & 1 or strcmp(entry.name, name)):
        entry += 1
    return entry.loop


cdef inline CastLoop cast_loop(unsigned source, unsigned target) noexcept nogil:
    return ops.casts[source][target] if max(source, target) < <unsigned>NUMERIC_TYPES else NULL


cdef struct Job:
    TypedLoop loop
    const Tensor *operands[MAX_OPERANDS]
    const Tensor *y
    int count
    bint divided_by_zero


cdef class Elementwise(Kernel):
    """The loop called `name`, over the inputs and then `numbers`. float32 goes to `chain`."""
    cdef readonly str name
    cdef readonly tuple numbers
    cdef TypedLoop loops[LAST_ELEMENT_TYPE + 1]
    cdef Chain chain
    cdef double values[MAX_OPERANDS]
    cdef Tensor scalars[MAX_OPERANDS]
    cdef int number_count
    cdef int first_value  # Where's condition comes before its values
    cdef bint gives_bool

    def __init__(self, str name, numbers, bint gives_bool, Chain chain):
        cdef const TypedEntry *entry = ops.entries
        cdef bytes key = name.encode()
        cdef int i
        self.name, self.numbers = name, tuple(numbers)
        self.chain, self.gives_bool, self.number_count = chain, gives_bool, len(numbers)
        for i in range(min(self.number_count, <int>MAX_OPERANDS)):
            self.values[i] = numbers[i]
            set_shape(&self.scalars[i], FLOAT64, 0, NULL)
            self.scalars[i].data = &self.values[i]
        if name == "Where":
            self.first_value = 1
            for i in range(FLOAT32, LAST_ELEMENT_TYPE + 1):
                self.loops[i] = ops.selections[item_size(i)]
        while entry.name != NULL:
            if strcmp(key, entry.name) == 0:
                for i in range(NUMERIC_TYPES):
                    if (entry.dtypes >> i) & 1 and (i == FLOAT64 or not numbers):
                        self.loops[i] = entry.loop
            entry += 1

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *y = call.outputs[0]
        cdef int i, dtype = call.inputs[self.first_value].dtype
        if self.first_value:
            expect_type(call.inputs[0], BOOL, "the condition")
        for i in range(self.first_value + 1, call.input_count):
            if call.inputs[i].dtype != dtype:
                with gil:
                    raise errors.InvalidArgument(
                        f"the operands must have one type, but are {type_name(dtype)} and "
                        f"{type_name(call.inputs[i].dtype)}"
                    )
        if dtype == FLOAT32 and self.chain is not None:
            return self.chain.prepare(call)
        if dtype > LAST_ELEMENT_TYPE or self.loops[dtype] == NULL:
            with gil:
                raise errors.InvalidArgument(f"the operator is not defined for {type_name(dtype)}")
        broadcast_shape(y, BOOL if self.gives_bool else dtype, call.inputs, call.input_count, 0)
        for i in range(call.input_count):
            if call.inputs[i].dtype == y.dtype and reuse(call, i, y):
                break
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef int i, dtype = call.inputs[self.first_value].dtype
        cdef Job job
        if dtype == FLOAT32 and self.chain is not None:
            return self.chain.run(call)
        job.loop, job.y, job.divided_by_zero = self.loops[dtype], call.outputs[0], False
        job.count = call.input_count + self.number_count
        for i in range(call.input_count):
            job.operands[i] = call.inputs[i]
        for i in range(self.number_count):
            job.operands[call.input_count + i] = &self.scalars[i]
        parallel_ranges(call, ceil_div(job.y.size, GRAIN), GRAIN * TYPED_COST, run_grains, &job)
        if job.divided_by_zero:
            with gil:
                raise errors.InvalidArgument("integer division by zero")
        return 0


cdef void run_grains(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef char memory[MAX_OPERANDS * READER_BYTES + 64]
    cdef Reader readers[MAX_OPERANDS]
    cdef const void *blocks[MAX_OPERANDS]
    cdef Job *job = <Job *>context
    cdef int64_t block = BLOCK_BYTES // item_size(job.operands[job.count - 1].dtype)
    cdef int64_t position = begin * GRAIN, count
    cdef int i, item = item_size(job.y.dtype)
    for i in range(job.count):
        open_reader(&readers[i], job.operands[i], job.y, aligned(memory) + i * READER_BYTES,
                    block, block)
    end = min(end * GRAIN, job.y.size)
    while position < end:
        count = block_end(readers, job.count, position, min(position + block, end)) - position
        for i in range(MAX_OPERANDS):
            blocks[i] = read_block(&readers[i], position, count) if i < job.count else blocks[0]
        if job.loop(<char *>job.y.data + position * item, blocks, count):
            job.divided_by_zero = True
        position += count


cdef class SameShape(Kernel):
    """Passes on its first input, if the second one has the same shape."""

    cdef int prepare(self, Call *call) except -1 nogil:
        if not same_shape(call.inputs[0], call.inputs[1]):
            with gil:
                raise errors.InvalidArgument("the operands must have the same shape")
        retain(call.outputs[0], call.inputs[0])
        return 0


cdef inline int computed_as(int dtype) noexcept nogil:
    return FLOAT32 if dtype == FLOAT16 or dtype == BFLOAT16 else dtype


def casts_natively(int source, int target):
    return cast_loop(computed_as(source), computed_as(target)) != NULL


cdef class Cast(Kernel):
    cdef int target

    def __init__(self, int target):
        self.target = target

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        expect_tensor(x, "the input")
        set_shape(y, self.target, x.rank, x.shape)
        if x.dtype == y.dtype:
            share(y, x, 0)
        elif cast_loop(computed_as(x.dtype), computed_as(y.dtype)) == NULL:
            with gil:
                raise errors.InvalidArgument(f"cannot cast {describe(x)} to {type_name(y.dtype)}")
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        if call.inputs[0].dtype != self.target:
            parallel_ranges(call, call.inputs[0].size, CAST_COST, cast_range, call)
        return 0


cdef void cast_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef float floats[BLOCK]
    cdef const Tensor *x = (<Call *>context).inputs[0]
    cdef const Tensor *y = (<Call *>context).outputs[0]
    cdef bint via_floats = computed_as(x.dtype) != x.dtype or computed_as(y.dtype) != y.dtype
    cdef bint direct = not via_floats or x.dtype == FLOAT32 or y.dtype == FLOAT32
    cdef const char *source
    cdef char *target
    cdef int64_t count
    while begin < end:
        count = end - begin if direct else min(end - begin, <int64_t>BLOCK)
        source = <const char *>x.data + begin * item_size(x.dtype)
        target = <char *>y.data + begin * item_size(y.dtype)
        if direct:
            convert(target, y.dtype, source, x.dtype, count)
        else:
            convert(floats, FLOAT32, source, x.dtype, count)
            convert(target, y.dtype, floats, FLOAT32, count)
        begin += count


cdef void convert(void *y, int target, const void *x, int source, int64_t count) noexcept nogil:
    if source == FLOAT16:
        pointwise_ops().widen_float16(<float *>y, <const uint16_t *>x, count)
    elif source == BFLOAT16:
        pointwise_ops().widen_bfloat16(<float *>y, <const uint16_t *>x, count)
    elif target == FLOAT16:
        pointwise_ops().narrow_float16(<uint16_t *>y, <const float *>x, count)
    elif target == BFLOAT16:
        pointwise_ops().narrow_bfloat16(<uint16_t *>y, <const float *>x, count)
    else:
        cast_loop(source, target)(y, x, count)


cdef class BitCast(Kernel):
    cdef int target

    def __init__(self, int target):
        self.target = target

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        if item_size(x.dtype) != item_size(self.target) or x.dtype == STRING:
            with gil:
                raise errors.InvalidArgument(
                    f"the bits of {describe(x)} cannot be read as {type_name(self.target)}"
                )
        set_shape(call.outputs[0], self.target, x.rank, x.shape)
        share(call.outputs[0], x, 0)
        return 0
