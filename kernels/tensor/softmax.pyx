# distutils: sources = kernels/native/micro/softmax.c
"""Softmax and LogSoftmax."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, Call, Isa, Kernel, Tensor, active_isa, ceil_div, checked_product, expect_type,
    item_size, parallel_ranges, reuse, round_up, shape_like,
)
from ortpy._kernels.tensor.lines cimport (
    MAX_FOLD_WIDTH, TILE, Lines, are_short, line_start, lines_along, run_on_columns, typed_line_ops,
)
from ortpy._kernels.tensor.strided cimport copy_runs


cdef extern from "micro/softmax.h" nogil:
    ctypedef struct SoftmaxOps:
        void (*rows)(const float *, float *, int64_t, int64_t, bint) noexcept nogil
        void (*columns)(const float *, float *, int64_t, int64_t, int64_t, bint) noexcept nogil
    const SoftmaxOps *softmax_for(Isa isa)


cdef enum:
    STRIP = 64  # columns
    FEW_COLUMNS = 8  # fewer would leave most of a vector idle, so long ones are copied to rows

cdef const SoftmaxOps *ops = softmax_for(active_isa())


cdef void softmax_rows(float *x, int64_t rows, int64_t length) noexcept nogil:
    ops.rows(x, x, rows, length, False)


cdef struct Job:
    Lines lines
    const char *x
    char *y
    char *rows  # space for one line on each thread
    int item
    bint logarithm


cdef class Softmax(Kernel):
    cdef int64_t axis
    cdef bint logarithm

    def __init__(self, int64_t axis, bint logarithm):
        self.axis, self.logarithm = axis, logarithm

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        if x.dtype != FLOAT64:
            expect_type(x, FLOAT32, "the input")
        lines_along(x, self.axis, &job.lines)
        job.item, job.logarithm = item_size(x.dtype), self.logarithm
        if x.size and 1 < job.lines.inner < FEW_COLUMNS and not has_short_lines(job):
            call.scratch_size = checked_product(row_bytes(job), call.threads)
        shape_like(call.outputs[0], x)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        cdef Lines *lines = &job.lines
        cdef double cost = 0.2 if job.item == sizeof(float) else 1  # of a value
        job.x, job.y = <const char *>call.inputs[0].data, <char *>call.outputs[0].data
        if has_short_lines(job):
            run_on_columns(call, lines, job.item, job.x, job.y, cost, down_tile, job)
        elif lines.inner == 1:
            parallel_ranges(call, lines.outer, 2 + cost * lines.length, along_rows, job)
        elif call.scratch_size:
            job.rows = call.scratch
            parallel_ranges(call, lines.outer, (cost + 1) * lines.length * lines.inner,
                            by_copied_rows, job)
        else:
            parallel_ranges(call, lines.outer * ceil_div(lines.inner, STRIP),
                            lines.length * (2 + cost * min(lines.inner, STRIP)), down_columns, job)
        return 0


cdef inline bint has_short_lines(const Job *job) noexcept nogil:
    # The float32 loop for rows turns those that are a little longer by itself.
    return are_short(&job.lines, 4 if job.item == sizeof(float) else 15)


cdef inline int64_t row_bytes(const Job *job) noexcept nogil:
    return round_up(job.item * job.lines.length, 64)


cdef void of_rows(const Job *job, const char *x, char *y, int64_t count) noexcept nogil:
    cdef int64_t length = job.lines.length, done = 0
    if job.item == sizeof(float):
        ops.rows(<const float *>x, <float *>y, count, length, job.logarithm)
        return
    cdef int64_t group = min(ceil_div(TILE, length), <int64_t>MAX_FOLD_WIDTH)
    while done < count:
        typed_line_ops().softmax(<const double *>x + done * length, <double *>y + done * length,
                                 min(group, count - done), length, length, True, job.logarithm)
        done += group


cdef void of_columns(const Job *job, const void *x, void *y, int64_t stride,
                     int64_t width) noexcept nogil:
    if job.item == sizeof(float):
        ops.columns(<const float *>x, <float *>y, job.lines.length, stride, width, job.logarithm)
    else:
        typed_line_ops().softmax(<const double *>x, <double *>y, job.lines.length, stride, width,
                                 False, job.logarithm)


cdef void down_tile(const void *context, void *tile, int64_t first, int64_t width) noexcept nogil:
    of_columns(<const Job *>context, tile, tile, width, width)


cdef void along_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t at = begin * job.lines.length * job.item
    of_rows(job, job.x + at, job.y + at, end - begin)


cdef void by_copied_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t length = job.lines.length, inner = job.lines.inner, item = job.item, line, at
    cdef char *row = job.rows + worker * row_bytes(job)
    for line in range(begin * inner, end * inner):
        at = line_start(line, length, inner) * item
        copy_runs(row, item, job.x + at, inner * item, length, item)
        of_rows(job, row, row, 1)
        copy_runs(job.y + at, inner * item, row, item, length, item)


cdef void down_columns(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Job *job = <Job *>context
    cdef int64_t inner = job.lines.inner, strips = ceil_div(inner, STRIP), task, column, at
    for task in range(begin, end):
        column = task % strips * STRIP
        at = (task // strips * job.lines.length * inner + column) * job.item
        of_columns(job, job.x + at, job.y + at, inner, min(inner - column, STRIP))
