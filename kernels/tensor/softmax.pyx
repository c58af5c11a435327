# distutils: sources = kernels/native/micro/softmax.c
"""float32 Softmax and LogSoftmax."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, Call, Isa, Kernel, Tensor, active_isa, ceil_div, checked_product, expect_type,
    parallel_ranges, reuse, round_up, shape_like,
)
from ortpy._kernels.tensor.lines cimport Lines, line_start, lines_along


cdef extern from "micro/softmax.h" nogil:
    ctypedef struct SoftmaxOps:
        void (*rows)(const float *, float *, int64_t, int64_t, bint) noexcept nogil
        void (*columns)(const float *, float *, int64_t, int64_t, int64_t, bint) noexcept nogil
    const SoftmaxOps *softmax_for(Isa isa)


cdef enum:
    STRIP = 64  # columns
    FEW_COLUMNS = 8  # fewer would leave most of a vector idle, so long ones are copied to rows
    LONG_COLUMN = 32

cdef const SoftmaxOps *ops = softmax_for(active_isa())


cdef struct Job:
    Lines lines
    const float *x
    float *y
    float *rows  # space for one line on each thread
    bint logarithm


cdef class Softmax(Kernel):
    cdef int64_t axis
    cdef bint logarithm

    def __init__(self, int64_t axis, bint logarithm):
        self.axis, self.logarithm = axis, logarithm
        self.flushes_denormals = True

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Lines *lines = &(<Job *>call.plan).lines
        expect_type(x, FLOAT32, "the input")
        lines_along(x, self.axis, lines)
        if x.size and 1 < lines.inner < FEW_COLUMNS and lines.length >= LONG_COLUMN:
            call.scratch_size = checked_product(round_up(4 * lines.length, 64), call.threads)
        shape_like(call.outputs[0], x)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef Lines *lines = &job.lines
        job.x, job.y = <const float *>call.inputs[0].data, <float *>call.outputs[0].data
        job.logarithm = self.logarithm
        if lines.inner == 1:
            parallel_ranges(call, lines.outer, 2 + 0.2 * lines.length, along_rows, job)
        elif call.scratch_size:
            job.rows = <float *>call.scratch
            parallel_ranges(call, lines.outer, lines.length * lines.inner, by_copied_rows, job)
        else:
            parallel_ranges(call, lines.outer * ceil_div(lines.inner, STRIP),
                            lines.length * (2 + 0.2 * min(lines.inner, STRIP)), down_columns, job)
        return 0


cdef void along_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t first = begin * job.lines.length
    ops.rows(job.x + first, job.y + first, end - begin, job.lines.length, job.logarithm)


cdef void by_copied_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t length = job.lines.length, inner = job.lines.inner, line, first, i
    cdef float *row = job.rows + worker * round_up(length, 16)
    for line in range(begin * inner, end * inner):
        first = line_start(line, length, inner)
        for i in range(length):
            row[i] = job.x[first + i * inner]
        ops.rows(row, row, 1, length, job.logarithm)
        for i in range(length):
            job.y[first + i * inner] = row[i]


cdef void down_columns(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t length = job.lines.length, inner = job.lines.inner
    cdef int64_t strips = ceil_div(inner, STRIP), task, column, first
    for task in range(begin, end):
        column = task % strips * STRIP
        first = task // strips * length * inner + column
        ops.columns(job.x + first, job.y + first, length, inner, min(inner - column, STRIP),
                    job.logarithm)
