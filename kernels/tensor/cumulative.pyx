"""Running sums and products along an axis.

Lines that lie side by side, or are short enough to be copied so, advance a row at a time. The
others are taken one by one, and then float32 accumulates as a double.
"""

from libc.math cimport INFINITY, exp, isfinite, log1p
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, FLOAT64, UINT8, UINT64, Call, Kernel, Tensor, ceil_div, expect_type, item_size,
    parallel_ranges, read_integer, reuse, shape_like,
)
from ortpy._kernels.tensor.elementwise cimport TypedLoop, apply, typed_loop
from ortpy._kernels.tensor.lines cimport (
    MAX_FOLD_WIDTH, Lines, are_short, expect_numbers, line_start, lines_along, run_on_columns,
    wide_type,
)
from ortpy._kernels.tensor.reals cimport store_real
from ortpy._kernels.tensor.strided cimport copy_runs


cdef enum:
    SHORT_ROW = 16
    FEW_COLUMNS = 8

cdef enum Kind:
    SUM, PRODUCT, LOG_SUM_EXP

KINDS = ("Sum", "Prod", "LogSumExp")

ctypedef fused Number:
    float
    double
    uint8_t  # each wraps as the signed type does
    uint16_t
    uint32_t
    uint64_t


cdef struct Job:
    Lines lines
    const char *x
    char *y
    int dtype
    TypedLoop advance  # Add or Mul
    Kind kind
    bint exclusive, reverse


cdef class Cumulative(Kernel):
    """Inputs: x and the axis."""
    cdef Job model
    cdef TypedLoop loops[UINT64 + 1]

    def __init__(self, str kind, bint exclusive, bint reverse):
        self.model.kind = <Kind><int>KINDS.index(kind)
        self.model.exclusive, self.model.reverse = exclusive, reverse
        for dtype in range(UINT64 + 1):
            self.loops[dtype] = typed_loop(b"Mul" if kind == "Prod" else b"Add", dtype)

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
        job.x, job.y = <char *>call.inputs[0].data, <char *>call.outputs[0].data
        job.dtype = UINT8 if call.inputs[0].dtype == BOOL else call.inputs[0].dtype
        job.advance = self.loops[job.dtype]
        if job.kind != LOG_SUM_EXP and are_short(lines, SHORT_ROW):
            run_on_columns(call, lines, item_size(job.dtype), job.x, job.y, 0.3, scan_tile, job)
        elif job.kind != LOG_SUM_EXP and lines.inner >= FEW_COLUMNS:
            parallel_ranges(call, lines.outer * ceil_div(lines.inner, MAX_FOLD_WIDTH),
                            lines.length * (4 + 0.15 * min(lines.inner, <int64_t>MAX_FOLD_WIDTH)),
                            scan_strips, job)
        else:  # neighbours share cache lines, so they stay on one thread
            parallel_ranges(call, lines.outer, lines.inner * (5 + lines.length), scan_lines, job)
        return 0


cdef void scan_tile(const void *context, void *tile, int64_t first, int64_t width) noexcept nogil:
    scan_columns(<const Job *>context, <char *>tile, <char *>tile, width, width)


cdef void scan_strips(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef int64_t inner = job.lines.inner, strips = ceil_div(inner, MAX_FOLD_WIDTH), task, column, at
    for task in range(begin, end):
        column = task % strips * MAX_FOLD_WIDTH
        at = (task // strips * job.lines.length * inner + column) * item_size(job.dtype)
        scan_columns(job, job.x + at, job.y + at, inner,
                     min(inner - column, <int64_t>MAX_FOLD_WIDTH))


cdef void scan_columns(const Job *job, const char *x, char *y, int64_t stride,
                       int64_t width) noexcept nogil:
    """y may be x."""
    cdef uint64_t totals[2][MAX_FOLD_WIDTH]
    cdef uint64_t start
    cdef int64_t item = item_size(job.dtype), step = stride * item, row
    if job.reverse:
        x, y = x + (job.lines.length - 1) * step, y + (job.lines.length - 1) * step
        step = -step
    if job.exclusive:
        store_real(&start, job.dtype, 0, job.kind == PRODUCT)
        copy_runs(totals[0], item, &start, 0, width, item)
        for row in range(job.lines.length):
            apply(job.advance, totals[1 - row % 2], totals[row % 2], x + row * step, width)
            memcpy(y + row * step, totals[row % 2], width * item)
        return
    if y != x:
        memcpy(y, x, width * item)
    for row in range(1, job.lines.length):
        apply(job.advance, y + row * step, y + (row - 1) * step, x + row * step, width)


cdef void scan_lines(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef int64_t line, first
    cdef int item = item_size(job.dtype)
    for line in range(begin * job.lines.inner, end * job.lines.inner):
        first = line_start(line, job.lines.length, job.lines.inner)
        if job.dtype == FLOAT32:
            scan(job, <float *>job.x + first, <float *>job.y + first)
        elif job.dtype == FLOAT64:
            scan(job, <double *>job.x + first, <double *>job.y + first)
        elif item == 8:
            scan(job, <uint64_t *>job.x + first, <uint64_t *>job.y + first)
        elif item == 4:
            scan(job, <uint32_t *>job.x + first, <uint32_t *>job.y + first)
        elif item == 2:
            scan(job, <uint16_t *>job.x + first, <uint16_t *>job.y + first)
        else:
            scan(job, <uint8_t *>job.x + first, <uint8_t *>job.y + first)


cdef inline void scan(const Job *job, Number *x, Number *y) noexcept nogil:
    cdef int64_t length = job.lines.length, step = job.lines.inner, at = 0
    cdef Kind kind = job.kind
    cdef bint exclusive = job.exclusive
    cdef double real = -INFINITY if kind == LOG_SUM_EXP else kind == PRODUCT
    cdef uint64_t whole = kind == PRODUCT
    cdef Number before
    if job.reverse:
        at, step = (length - 1) * step, -step
    for _ in range(length):
        if Number is float or Number is double:
            before = <Number>real
            real = (real + x[at] if kind == SUM else real * x[at] if kind == PRODUCT
                    else log_add_exp(real, x[at]))
            y[at] = before if exclusive else <Number>real
        else:
            before = <Number>whole
            whole = whole + x[at] if kind == SUM else whole * x[at]
            y[at] = before if exclusive else <Number>whole
        at += step


cdef inline double log_add_exp(double a, double b) noexcept nogil:
    if b > a or b != b:
        a, b = b, a
    return a + log1p(exp(b - a)) if isfinite(a) else a
