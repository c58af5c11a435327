# distutils: sources = kernels/native/micro/pointwise.c
"""Any number of float32 elementwise operators, as one pass over blocks that stay in cache."""

from libc.stdlib cimport free, malloc

from ortpy._kernels.tensor.broadcast cimport (
    CONSTANT, GRAIN, READER_BYTES, Reader, aligned, block_end, broadcast_shape, open_reader,
    read_block,
)
from ortpy._kernels.runtime.core cimport (
    FLOAT32, Call, Isa, Tensor, active_isa, ceil_div, expect_type, parallel_ranges, reuse,
)


cdef extern from "micro/pointwise.h" nogil:
    const PointwiseOps *pointwise_for(Isa isa)


cdef const PointwiseOps *pointwise_ops() noexcept nogil:
    return pointwise_for(active_isa())


cdef dict index_instructions():
    cdef const PointwiseEntry *entries = pointwise_ops().entries
    indices = {}
    while entries[len(indices)].name != NULL:
        indices[entries[len(indices)].name.decode()] = len(indices)
    return indices


INSTRUCTIONS = index_instructions()
INPUT_LIMIT, OPERATOR_LIMIT = MAX_INPUTS, MAX_OPERATORS

cdef double MEMORY_COST = 0.1  # nanoseconds an element


cdef struct Job:
    const Code *code
    const Call *call


cdef class Chain(Kernel):
    """An instruction is (name, result slot, operand slots...), and the last one writes the output.

    An input or output that is not float32 passes through an instruction such as FromBool.
    """

    def __init__(self, instructions, input_types, numbers, int output_type, int least_rank=0):
        cdef const PointwiseEntry *entry
        cdef Code *code = &self.code
        cdef int i, j
        code.length, code.input_count = len(instructions), len(input_types)
        code.number_count = len(numbers)
        code.temporary_count = max([max(line[1:]) for line in instructions]) - output_slot(code)
        if (code.input_count > MAX_INPUTS or code.number_count > MAX_NUMBERS
                or code.temporary_count > MAX_TEMPORARIES):
            raise ValueError("the chain has too many operands")
        self.output_type, self.least_rank, self.cost = output_type, least_rank, MEMORY_COST
        for i in range(code.input_count):
            self.input_types[i] = input_types[i]

        self.memory = malloc((code.number_count + 1) * WIDEST_VECTOR * sizeof(float)
                             + code.length * sizeof(Instruction))
        if self.memory == NULL:
            raise MemoryError
        code.numbers = <float *>aligned(self.memory)
        code.instructions = <Instruction *>(code.numbers + code.number_count * WIDEST_VECTOR)
        for i in range(code.number_count * WIDEST_VECTOR):
            code.numbers[i] = numbers[i // WIDEST_VECTOR]
        for i, line in enumerate(instructions):
            entry = &pointwise_ops().entries[<int>INSTRUCTIONS[line[0]]]
            self.cost += entry.cost
            code.instructions[i].function = entry.function
            for j in range(4):
                code.instructions[i].slots[j] = line[min(j + 1, len(line) - 1)]

    def __dealloc__(self):
        free(self.memory)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *y = call.outputs[0]
        cdef int i
        for i in range(self.code.input_count):
            expect_type(call.inputs[i], self.input_types[i], "an operand")
        broadcast_shape(y, self.output_type, call.inputs, self.code.input_count, self.least_rank)
        for i in range(self.code.input_count):
            if self.input_types[i] == self.output_type and reuse(call, i, y):
                break
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job job = Job(&self.code, call)
        parallel_ranges(call, ceil_div(call.outputs[0].size, GRAIN), GRAIN * self.cost,
                        run_grains, &job)
        return 0


cdef void run_grains(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef char memory[MAX_INPUTS * READER_BYTES + MAX_TEMPORARIES * BLOCK * 4 + 64]
    cdef Reader readers[MAX_INPUTS]
    cdef View views[MAX_VIEWS]
    cdef const Code *code = (<Job *>context).code
    cdef Tensor **inputs = (<Job *>context).call.inputs
    cdef const Tensor *y = (<Job *>context).call.outputs[0]
    cdef char *buffers = aligned(memory)
    cdef int64_t position = begin * GRAIN, limit, count
    cdef int64_t item = 4 if y.dtype == FLOAT32 else 1
    cdef int i
    for i in range(code.input_count):
        open_reader(&readers[i], inputs[i], y, buffers + i * READER_BYTES, BLOCK,
                    WIDEST_VECTOR if inputs[i].dtype == FLOAT32 else BLOCK)
        if readers[i].access == CONSTANT:
            readers[i].filled = max(readers[i].filled, <int64_t>WIDEST_VECTOR)
        views[i] = View(NULL, 0, readers[i].access != CONSTANT)
    place_locals(code, views, <float *>(buffers + code.input_count * READER_BYTES), 0)

    end = min(end * GRAIN, y.size)
    while position < end:
        limit = min(position + BLOCK, end)
        count = block_end(readers, code.input_count, position, limit) - position
        for i in range(code.input_count):
            views[i].data = <float *>read_block(&readers[i], position, count)
        views[output_slot(code)] = View(<float *>(<char *>y.data + position * item), 0, 1)
        evaluate(code, views, 1, count)
        position += count
