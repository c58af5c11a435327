"""Running sums and products along an axis. Floats accumulate as doubles, except where float32
columns are summed side by side.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, Call, Kernel, Tensor, ceil_div, expect_type, parallel_ranges, read_integer,
    reuse, shape_like,
)
from ortpy._kernels.tensor.lines cimport (
    Lines, expect_numbers, lines_along, log_add_exp, narrow, wide_type, widen,
)


cdef enum:
    CHUNK = 256
    BLOCK = 8

cdef enum Kind:
    SUM, PRODUCT, LOG_SUM_EXP

KINDS = ("Sum", "Prod", "LogSumExp")

ctypedef fused Total:
    uint64_t  # wraps as the signed types do
    double


cdef struct Job:
    Lines lines
    const Tensor *x
    void *y
    Kind kind
    bint exclusive, reverse


cdef class Cumulative(Kernel):
    """Inputs: x and the axis."""
    cdef Job model

    def __init__(self, str kind, bint exclusive, bint reverse):
        self.model.kind = <Kind><int>KINDS.index(kind)
        self.model.exclusive, self.model.reverse = exclusive, reverse

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        cdef int64_t axis
        job[0] = self.model
        expect_numbers(x)
        if job.kind == LOG_SUM_EXP and wide_type(x.dtype) != FLOAT64:
            expect_type(x, FLOAT64, "the input")
        read_integer(call.inputs[1], &axis, "axis")
        lines_along(x, axis, &job.lines)
        shape_like(call.outputs[0], x)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef Lines *lines = &job.lines
        job.x, job.y = call.inputs[0], call.outputs[0].data
        parallel_ranges(call, lines.outer * ceil_div(lines.inner, CHUNK),
                        5 + lines.length * min(lines.inner, CHUNK), scan_strips, job)
        return 0


cdef void scan_strips(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef int64_t inner = job.lines.inner, strips = ceil_div(inner, CHUNK), task, column, first
    for task in range(begin, end):
        column = task % strips * CHUNK
        first = task // strips * job.lines.length * inner + column
        if job.x.dtype == FLOAT32 and job.kind == SUM and inner >= BLOCK and not job.exclusive:
            sum_columns(job, first, min(inner - column, CHUNK))
        elif wide_type(job.x.dtype) != FLOAT64:
            scan(job, first, min(inner - column, CHUNK), <uint64_t>(job.kind == PRODUCT))
        else:
            scan(job, first, min(inner - column, CHUNK),
                 <double>(-INFINITY if job.kind == LOG_SUM_EXP else job.kind == PRODUCT))


cdef void sum_columns(const Job *job, int64_t first, int64_t width) noexcept nogil:
    cdef float totals[CHUNK]
    cdef int64_t length = job.lines.length, row, at, block, i
    cdef const float *x
    memset(totals, 0, sizeof(totals))
    for row in range(length):
        at = first + (length - 1 - row if job.reverse else row) * job.lines.inner
        x = <const float *>job.x.data + at
        for block in range(width // BLOCK):  # of a fixed length, which the compiler vectorises
            for i in range(BLOCK):
                totals[block * BLOCK + i] += x[block * BLOCK + i]
        for i in range(width - width % BLOCK, width):
            totals[i] += x[i]
        memcpy(<float *>job.y + at, totals, 4 * width)


cdef void scan(const Job *job, int64_t first, int64_t width, Total total) noexcept nogil:
    cdef Total totals[CHUNK]
    cdef Total values[CHUNK]
    cdef int64_t length = job.lines.length, step = job.lines.inner, done = 0, count, i
    cdef Kind kind = job.kind
    cdef bint exclusive = job.exclusive
    if job.reverse:
        first, step = first + (length - 1) * step, -step
    for i in range(width):
        totals[i] = total
    while done < length:
        if width == 1:
            count = min(length - done, <int64_t>CHUNK)
            widen(job.x.dtype, job.x.data, first + done * step, step, count, values)
            for i in range(count):
                advance(kind, exclusive, &total, &values[i])
            narrow(job.x.dtype, job.y, first + done * step, step, count, values)
            done += count
        else:
            widen(job.x.dtype, job.x.data, first + done * step, 1, width, values)
            for i in range(width):
                advance(kind, exclusive, &totals[i], &values[i])
            narrow(job.x.dtype, job.y, first + done * step, 1, width, values)
            done += 1


cdef inline void advance(Kind kind, bint exclusive, Total *total, Total *value) noexcept nogil:
    cdef Total before = total[0]
    if kind == LOG_SUM_EXP:
        total[0] = <Total>log_add_exp(before, value[0])
    else:
        total[0] = before + value[0] if kind == SUM else before * value[0]
    value[0] = before if exclusive else total[0]
