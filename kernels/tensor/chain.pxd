from libc.stdint cimport int64_t, uint16_t

from ortpy._kernels.runtime.core cimport Kernel


cdef extern from "micro/pointwise.h" nogil:
    ctypedef struct View:
        float *data
        int64_t row_stride, step
    ctypedef void (*Pointwise)(const View *views, const unsigned char *slots, int64_t rows,
                               int64_t columns) noexcept nogil
    ctypedef struct PointwiseEntry:
        const char *name
        Pointwise function
        float cost
    ctypedef struct PointwiseOps:
        const PointwiseEntry *entries
        void (*widen_float16)(float *, const uint16_t *, int64_t) noexcept nogil
        void (*widen_bfloat16)(float *, const uint16_t *, int64_t) noexcept nogil
        void (*narrow_float16)(uint16_t *, const float *, int64_t) noexcept nogil
        void (*narrow_bfloat16)(uint16_t *, const float *, int64_t) noexcept nogil


cdef enum:
    MAX_INPUTS = 10
    MAX_OPERATORS = 16
    # What that many operators of three operands can need.
    MAX_NUMBERS = 3 * MAX_OPERATORS
    MAX_TEMPORARIES = 14
    MAX_VIEWS = MAX_INPUTS + MAX_NUMBERS + MAX_TEMPORARIES + 1
    BLOCK = 1024  # elements
    WIDEST_VECTOR = 16


cdef struct Instruction:
    Pointwise function
    unsigned char slots[4]


# Slots number the inputs, then the numbers, then the output, then the temporaries.
cdef struct Code:
    Instruction *instructions
    float *numbers  # a vector of each
    int length, input_count, number_count, temporary_count


cdef class Chain(Kernel):
    cdef Code code
    cdef void *memory
    cdef int input_types[MAX_INPUTS]
    cdef int output_type, least_rank
    cdef double cost


cdef const PointwiseOps *pointwise_ops() noexcept nogil


cdef inline int output_slot(const Code *code) noexcept nogil:
    return code.input_count + code.number_count


# Fills in the views of the numbers and temporaries. The latter need BLOCK floats each.
cdef inline void place_locals(const Code *code, View *views, float *temporaries,
                              int64_t row_stride) noexcept nogil:
    cdef int i
    for i in range(code.number_count):
        views[code.input_count + i] = View(code.numbers + i * WIDEST_VECTOR, 0, 0)
    for i in range(code.temporary_count):
        views[output_slot(code) + 1 + i] = View(temporaries + i * BLOCK, row_stride, 1)


cdef inline void evaluate(const Code *code, const View *views, int64_t rows,
                          int64_t columns) noexcept nogil:
    cdef int i
    for i in range(code.length):
        code.instructions[i].function(views, code.instructions[i].slots, rows, columns)
