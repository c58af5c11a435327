# distutils: sources = kernels/native/micro/reduce.c
"""The Reduce operators, ArgMax and ArgMin.

A reduction is a series of passes, each over one run of neighbouring axes. A long run is cut into
segments whose results the next pass folds, which bounds rounding error and gives threads work. The
cuts depend on the shape alone, so the result does not depend on the number of threads.
"""

from libc.math cimport INFINITY, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t

from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, MAX_RANK, UINT64, Call, Isa, Kernel, Tensor,
    active_isa, ceil_div, checked_axis, item_size, optional_input, parallel_ranges, read_integers,
    round_up, set_shape,
)
from ortpy._kernels.tensor.lines cimport (
    Lines, Wide, expect_numbers, is_nan, line_start, lines_along, log_add_exp, narrow, wide_type,
    widen,
)

from ortpy._kernels import errors


cdef extern from "micro/reduce.h" nogil:
    ctypedef enum Fold:
        SUM, SUM_ABS, SUM_SQUARE, PRODUCT, MAXIMUM, MINIMUM, LOG_SUM_EXP
    enum:
        MAX_FOLD_WIDTH
    ctypedef struct ReduceOps:
        void (*rows)(Fold, const float *, int64_t, int64_t, float *) noexcept nogil
        void (*columns)(Fold, const float *, int64_t, int64_t, int64_t, float *) noexcept nogil
        void (*divide)(float *, int64_t, float) noexcept nogil
        void (*row_extremes)(const float *, int64_t, int64_t, bint, bint, int64_t *) noexcept nogil
        void (*column_extremes)(const float *, int32_t, int64_t, int64_t, bint, bint,
                                int64_t *) noexcept nogil
    const ReduceOps *reduce_for(Isa isa)


cdef enum:
    ROW_SEGMENT = 16384
    COLUMN_SEGMENT = 256
    CHUNK = 256  # values widened at a time
    MAX_PASSES = 24

cdef enum Finish:
    AS_IT_IS, MEAN, ROOT, LOGARITHM

KINDS = {
    "Sum": (SUM, AS_IT_IS), "Mean": (SUM, MEAN), "LogSum": (SUM, LOGARITHM),
    "L1": (SUM_ABS, AS_IT_IS), "SumSquare": (SUM_SQUARE, AS_IT_IS), "L2": (SUM_SQUARE, ROOT),
    "Prod": (PRODUCT, AS_IT_IS), "Max": (MAXIMUM, AS_IT_IS), "Min": (MINIMUM, AS_IT_IS),
    "LogSumExp": (LOG_SUM_EXP, AS_IT_IS),
}

cdef const ReduceOps *ops = reduce_for(active_isa())


# Folds [outer, length, inner] to [outer, segments, inner].
cdef struct Pass:
    Lines lines
    int64_t segment, segments, width, blocks
    Fold fold
    Finish finish
    int64_t count  # what a mean divides by
    int source_type, target_type, working_type
    const void *source
    void *target


cdef struct Plan:
    int count
    int64_t half_scratch
    Pass passes[MAX_PASSES]


cdef class Reduce(Kernel):
    cdef Fold fold
    cdef Finish finish
    cdef bint keepdims, noop_with_empty_axes

    def __init__(self, str kind, bint keepdims, bint noop_with_empty_axes):
        self.fold, self.finish = KINDS[kind]
        self.keepdims, self.noop_with_empty_axes = keepdims, noop_with_empty_axes

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Plan *plan = <Plan *>call.plan
        cdef int64_t axes[MAX_RANK]
        cdef int64_t shape[MAX_RANK]
        cdef int i, count = 0, rank = 0, reduced = 0
        expect_numbers(x)
        if optional_input(call, 1) != NULL:
            count = read_integers(call.inputs[1], axes, MAX_RANK, "axes")
        for i in range(count):
            reduced |= 1 << checked_axis(axes[i], x.rank)
        if count == 0 and not self.noop_with_empty_axes:
            reduced = -1
        for i in range(x.rank):
            if self.keepdims or not (reduced >> i) & 1:
                shape[rank] = 1 if (reduced >> i) & 1 else x.shape[i]
                rank += 1
        set_shape(call.outputs[0], x.dtype, rank, shape)
        if call.outputs[0].size:
            plan_passes(plan, x, reduced, call.outputs[0].size)
            call.scratch_size = plan.half_scratch * min(plan.count - 1, 2)
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Plan *plan = <Plan *>call.plan
        cdef bint is_vectorised = x.dtype == FLOAT32 and x.size > 0
        cdef int working = wide_type(x.dtype)
        cdef Pass *step
        cdef int i
        if self.fold == LOG_SUM_EXP or self.finish == ROOT or self.finish == LOGARITHM:
            working = FLOAT64
        for i in range(plan.count):
            step = &plan.passes[i]
            step.fold, step.finish, step.working_type = self.fold, AS_IT_IS, working
            step.source, step.source_type = x.data, x.dtype
            if i > 0:
                step.source = plan.passes[i - 1].target
                step.source_type = plan.passes[i - 1].target_type
                if self.fold == SUM_ABS or self.fold == SUM_SQUARE:
                    step.fold = SUM
            if i == plan.count - 1:
                step.target, step.target_type = call.outputs[0].data, x.dtype
                step.finish, step.count = self.finish, x.size // call.outputs[0].size
            else:
                step.target = call.scratch + i % 2 * plan.half_scratch
                step.target_type = FLOAT32 if is_vectorised else working
            run_pass(call, step, is_vectorised)
        return 0


cdef void plan_passes(Plan *plan, const Tensor *x, int reduced, int64_t results) noexcept nogil:
    cdef int64_t outer = x.size, inner = 1, length = 1
    cdef int axis
    plan.count = plan.half_scratch = 0
    if x.size == results or x.size == 0:
        add_passes(plan, 1, x.size // results, results)
        return
    for axis in range(x.rank - 1, -1, -1):
        if (reduced >> axis) & 1:
            length *= x.shape[axis]
        elif x.shape[axis] > 1:
            if length > 1:
                add_passes(plan, outer, length, inner)
            inner, length = inner * x.shape[axis], 1
        outer //= x.shape[axis]
    if length > 1:
        add_passes(plan, 1, length, inner)


cdef void add_passes(Plan *plan, int64_t outer, int64_t length, int64_t inner) noexcept nogil:
    cdef Pass *step
    while True:
        step = &plan.passes[plan.count]
        plan.count += 1
        step.lines.outer, step.lines.length, step.lines.inner = outer, length, inner
        step.segment = ROW_SEGMENT if inner == 1 else COLUMN_SEGMENT
        step.segments = length = max(ceil_div(length, step.segment), 1)
        plan.half_scratch = max(plan.half_scratch, round_up(8 * outer * length * inner, 64))
        if length == 1:
            return


cdef void run_pass(const Call *call, Pass *step, bint is_vectorised) noexcept nogil:
    cdef Lines *lines = &step.lines
    step.width = min(lines.inner, <int64_t>MAX_FOLD_WIDTH if is_vectorised else <int64_t>CHUNK)
    step.blocks = ceil_div(lines.inner, step.width)
    cdef int64_t tasks = lines.outer * step.segments * step.blocks
    cdef double values = min(lines.length, step.segment) * step.width
    if step.fold == LOG_SUM_EXP:
        values *= 8
    if not is_vectorised:
        parallel_ranges(call, tasks, 5 + values, fold_blocks, step)
    elif lines.inner == 1 and step.segments == 1:
        parallel_ranges(call, tasks, 1 + 0.05 * values, fold_float_rows, step)
    else:
        parallel_ranges(call, tasks, 5 + 0.05 * values, fold_blocks, step)


cdef void fold_float_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Pass *step = <Pass *>context
    cdef int64_t length = step.lines.length
    cdef float *y = <float *>step.target + begin
    ops.rows(step.fold, <const float *>step.source + begin * length, end - begin, length, y)
    finish_floats(step, y, end - begin)


cdef void fold_blocks(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Pass *step = <Pass *>context
    cdef int64_t inner = step.lines.inner
    cdef int64_t task, band, column, row, length, width, source, target
    cdef float *y
    for task in range(begin, end):
        band, column = task // step.blocks, task % step.blocks * step.width
        row = band % step.segments * step.segment
        length, width = min(step.segment, step.lines.length - row), min(step.width, inner - column)
        source = (band // step.segments * step.lines.length + row) * inner + column
        target = band * inner + column
        if step.source_type == FLOAT32 and length > 0:
            y = <float *>step.target + target
            if inner == 1:
                ops.rows(step.fold, <const float *>step.source + source, 1, length, y)
            else:
                ops.columns(step.fold, <const float *>step.source + source, length, inner, width, y)
            finish_floats(step, y, width)
        elif step.working_type == FLOAT64:
            fold_wide(step, source, length, width, target, <double>0)
        elif step.working_type == INT64:
            fold_wide(step, source, length, width, target, <int64_t>0)
        else:
            fold_wide(step, source, length, width, target, <uint64_t>0)


cdef inline void finish_floats(const Pass *step, float *y, int64_t count) noexcept nogil:
    cdef int64_t i
    if step.finish == MEAN:
        ops.divide(y, count, step.count)
    elif step.finish != AS_IT_IS:
        for i in range(count):
            y[i] = sqrt(y[i]) if step.finish == ROOT else log(y[i])


# Every type but float32

cdef void fold_wide(const Pass *step, int64_t source, int64_t length, int64_t width,
                    int64_t target, Wide start) noexcept nogil:
    cdef Wide totals[CHUNK]
    cdef Wide values[CHUNK]
    cdef int64_t i, row = 0, count
    start = neutral(step.fold, step.target_type, start)
    for i in range(width):
        totals[i] = start
    while row < length:
        count = min(length - row, <int64_t>CHUNK) if step.lines.inner == 1 else width
        load(step.source_type, step.source, source + row * step.lines.inner, count, values)
        accumulate(step.fold, totals, step.lines.inner > 1, values, count)
        row += count if step.lines.inner == 1 else 1
    for i in range(width if step.finish != AS_IT_IS else 0):
        if Wide is not double:
            totals[i] = totals[i] // <Wide>max(step.count, 1)
        elif step.finish == MEAN:
            totals[i] = totals[i] / step.count
        else:
            totals[i] = sqrt(totals[i]) if step.finish == ROOT else log(totals[i])
    if Wide is double and wide_type(step.target_type) != FLOAT64:
        for i in range(width):
            store_whole(step.target_type, step.target, target + i, totals[i])
    else:
        narrow(step.target_type, step.target, target, 1, width, totals)


cdef void load(int dtype, const void *data, int64_t first, int64_t count,
               Wide *values) noexcept nogil:
    cdef int64_t whole[CHUNK]
    cdef int64_t i
    if Wide is double and wide_type(dtype) != FLOAT64:  # for a root or a logarithm
        widen(dtype, data, first, 1, count, whole)
        for i in range(count):
            values[i] = <Wide><uint64_t>whole[i] if dtype == UINT64 else <Wide>whole[i]
    else:
        widen(dtype, data, first, 1, count, values)


cdef void store_whole(int dtype, void *data, int64_t index, double value) noexcept nogil:
    cdef uint64_t whole = 0
    if -2.0**63 <= value < 2.0**64:
        whole = <uint64_t><int64_t>value if value < 0 else <uint64_t>value
    narrow(dtype, data, index, 1, 1, &whole)


cdef Wide neutral(Fold fold, int dtype, Wide zero) noexcept nogil:
    cdef bint is_signed = dtype == INT8 or dtype == INT16 or dtype == INT32 or dtype == INT64
    cdef uint64_t highest = ~(<uint64_t>0) >> (64 - 8 * item_size(dtype) + is_signed)
    if fold == MAXIMUM or fold == LOG_SUM_EXP:
        if Wide is double:
            return -INFINITY
        else:
            return <Wide>~highest if is_signed else zero
    if fold == MINIMUM:
        if Wide is double:
            return INFINITY
        else:
            return 1 if dtype == BOOL else <Wide>highest
    return 1 if fold == PRODUCT else zero


cdef inline void accumulate(Fold fold, Wide *totals, bint each, const Wide *values,
                            int64_t count) noexcept nogil:
    """Folds each value into a total of its own, or all into the first."""
    cdef Wide total = totals[0]
    cdef int64_t i
    if each:
        for i in range(count):
            totals[i] = combine(fold, totals[i], <Wide>values[i])
    else:
        for i in range(count):
            total = combine(fold, total, <Wide>values[i])
        totals[0] = total


cdef inline Wide combine(Fold fold, Wide total, Wide x) noexcept nogil:
    if fold == SUM:
        return total + x
    if fold == MAXIMUM:
        return x if x > total or is_nan(x) else total
    if fold == MINIMUM:
        return x if x < total or is_nan(x) else total
    if fold == PRODUCT:
        return total * x
    if fold == SUM_ABS:
        return total + x if x > 0 else total - x
    if fold == SUM_SQUARE:
        return total + x * x
    return <Wide>log_add_exp(total, x)


cdef struct Search:
    Lines lines
    const Tensor *x
    int64_t *y
    bint largest, last


cdef class ArgExtreme(Kernel):
    """ArgMax and ArgMin. As in numpy, NaN beats any number."""
    cdef int64_t axis
    cdef bint keepdims, largest, last

    def __init__(self, int64_t axis, bint keepdims, bint largest, bint last):
        self.axis, self.keepdims, self.largest, self.last = axis, keepdims, largest, last

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Search *search = <Search *>call.plan
        cdef int64_t shape[MAX_RANK]
        cdef int i, axis = lines_along(x, self.axis, &search.lines)
        expect_numbers(x)
        for i in range(x.rank):
            shape[i - (i > axis and not self.keepdims)] = 1 if i == axis else x.shape[i]
        set_shape(call.outputs[0], INT64, x.rank - (not self.keepdims), shape)
        if search.lines.length == 0 and call.outputs[0].size:
            with gil:
                raise errors.InvalidArgument(f"axis {axis} is empty, so it has no extreme value")
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Search *search = <Search *>call.plan
        cdef int64_t count = call.outputs[0].size, length = search.lines.length
        search.x, search.y = call.inputs[0], <int64_t *>call.outputs[0].data
        search.largest, search.last = self.largest, self.last
        if search.x.dtype == FLOAT32 and length < (<int64_t>1) << 30:
            parallel_ranges(call, count, 2 + 0.1 * length, search_floats, search)
        else:
            parallel_ranges(call, count, 5 + length, search_any, search)
        return 0


cdef void search_floats(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Search *search = <Search *>context
    cdef int64_t length = search.lines.length, inner = search.lines.inner, width
    cdef const float *x
    while begin < end:
        x = <const float *>search.x.data + line_start(begin, length, inner)
        if inner == 1:
            width = end - begin
            ops.row_extremes(x, width, length, search.largest, search.last, search.y + begin)
        else:
            width = min(end - begin, inner - begin % inner)
            ops.column_extremes(x, length, inner, width, search.largest, search.last,
                                search.y + begin)
        begin += width


cdef void search_any(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Search *search = <Search *>context
    cdef int working = wide_type(search.x.dtype)
    cdef int64_t line
    for line in range(begin, end):
        if working == FLOAT64:
            search.y[line] = search_line(search, line, <double>0)
        elif working == INT64:
            search.y[line] = search_line(search, line, <int64_t>0)
        else:
            search.y[line] = search_line(search, line, <uint64_t>0)


cdef int64_t search_line(const Search *search, int64_t line, Wide best) noexcept nogil:
    cdef Wide values[CHUNK]
    cdef Wide value
    cdef int64_t length = search.lines.length, inner = search.lines.inner
    cdef int64_t first = line_start(line, length, inner), step = -inner if search.last else inner
    cdef int64_t done = 0, found = 0, count, i
    if search.last:
        first += (length - 1) * inner
    while done < length:
        count = min(length - done, <int64_t>CHUNK)
        widen(search.x.dtype, search.x.data, first + done * step, step, count, values)
        if done == 0:
            best = values[0]
        for i in range(count):
            value = values[i]
            if not (is_nan(best) or (value <= best if search.largest else value >= best)):
                best, found = value, done + i
        done += count
    return length - 1 - found if search.last else found
