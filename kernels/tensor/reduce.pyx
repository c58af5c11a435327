"""The Reduce operators.

A reduction is a series of passes, each over one run of neighbouring axes. A long run is cut into
segments whose results the next pass folds, which bounds rounding error and gives threads work. The
cuts depend on the shape alone, so the result does not depend on the number of threads.

Values are folded in a working type, to which the first pass converts them a tile at a time.
"""

from libc.stdint cimport int64_t, uint64_t

from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, FLOAT64, INT64, MAX_RANK, UINT8, UINT64, Call, Kernel, Tensor, ceil_div,
    checked_axis, item_size, optional_input, parallel_ranges, read_integers, round_up, set_shape,
)
from ortpy._kernels.tensor.elementwise cimport TypedLoop, apply, convert, typed_loop
from ortpy._kernels.tensor.lines cimport (
    LOG_SUM_EXP, MAX_FOLD_WIDTH, MAXIMUM, MINIMUM, PRODUCT, SUM, SUM_ABS, SUM_SQUARE, TILE, Fold,
    Lines, ReduceOps, TypedLineOps, are_short, expect_numbers, float_line_ops, rows_side_by_side,
    run_on_columns, typed_line_ops, wide_type,
)


cdef enum:
    ROW_SEGMENT = 16384
    COLUMN_SEGMENT = 256
    CONVERTED_WIDTH = 192
    MAX_PASSES = 24

cdef enum Finish:
    AS_IT_IS, MEAN, ROOT, LOGARITHM

KINDS = {
    "Sum": (SUM, AS_IT_IS), "Mean": (SUM, MEAN), "LogSum": (SUM, LOGARITHM),
    "L1": (SUM_ABS, AS_IT_IS), "SumSquare": (SUM_SQUARE, AS_IT_IS), "L2": (SUM_SQUARE, ROOT),
    "Prod": (PRODUCT, AS_IT_IS), "Max": (MAXIMUM, AS_IT_IS), "Min": (MINIMUM, AS_IT_IS),
    "LogSumExp": (LOG_SUM_EXP, AS_IT_IS),
}

cdef const ReduceOps *float_ops = float_line_ops()
cdef const TypedLineOps *typed_ops = typed_line_ops()
cdef TypedLoop take_roots = typed_loop("Sqrt", FLOAT64)
cdef TypedLoop take_logarithms = typed_loop("Log", FLOAT64)
cdef TypedLoop divide_reals = typed_loop("Div", FLOAT64)
cdef TypedLoop divide_signed = typed_loop("Div", INT64)
cdef TypedLoop divide_unsigned = typed_loop("Div", UINT64)


# Folds [outer, length, inner] to [outer, segments, inner].
cdef struct Pass:
    Lines lines
    int64_t segment, segments
    int64_t width  # of a task's columns
    Fold fold
    Finish finish
    int64_t count  # what a mean divides by
    int source_type, target_type, working_type
    const char *source
    char *target


cdef struct Plan:
    int count, source_type, working_type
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
            plan.source_type = UINT8 if x.dtype == BOOL else x.dtype
            plan.working_type = self.working_type(plan.source_type, x.size == 0)
            plan_passes(plan, x, reduced, call.outputs[0].size)
            call.scratch_size = plan.half_scratch * min(plan.count - 1, 2)
        return 0

    cdef int working_type(self, int dtype, bint is_empty) noexcept nogil:
        if dtype == FLOAT32:
            return FLOAT64 if is_empty else FLOAT32  # whose loops need at least one value
        if self.fold == LOG_SUM_EXP or self.finish == ROOT or self.finish == LOGARITHM:
            return FLOAT64
        return dtype if self.fold == MAXIMUM or self.fold == MINIMUM else wide_type(dtype)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Plan *plan = <Plan *>call.plan
        cdef Pass *step
        cdef int i
        for i in range(plan.count):
            step = &plan.passes[i]
            step.fold = fold_of_totals(self.fold) if i else self.fold
            step.source = plan.passes[i - 1].target if i else <char *>x.data
            if i == plan.count - 1:
                step.target, step.target_type = <char *>call.outputs[0].data, x.dtype
                step.finish, step.count = self.finish, x.size // call.outputs[0].size
            else:
                step.target = call.scratch + i % 2 * plan.half_scratch
                step.finish, step.target_type = AS_IT_IS, plan.working_type
            run_pass(call, step)
        return 0


cdef inline Fold fold_of_totals(Fold fold) noexcept nogil:
    return SUM if fold == SUM_ABS or fold == SUM_SQUARE else fold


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
    cdef int item = item_size(plan.working_type)
    cdef Pass *step
    while True:
        step = &plan.passes[plan.count]
        step.lines, step.working_type = Lines(outer, length, inner), plan.working_type
        step.source_type = plan.working_type if plan.count else plan.source_type
        if step.source_type != step.working_type:
            step.width = min(inner, <int64_t>CONVERTED_WIDTH)
            step.segment = TILE // step.width
        elif inner == 1:
            step.width, step.segment = 1, ROW_SEGMENT
        else:
            step.width = min(inner, <int64_t>MAX_FOLD_WIDTH)
            step.segment = COLUMN_SEGMENT * rows_side_by_side(length, inner, item)
        step.segments = length = max(ceil_div(length, step.segment), 1)
        plan.half_scratch = max(plan.half_scratch, round_up(item * outer * length * inner, 64))
        plan.count += 1
        if length == 1:
            return


cdef inline int64_t longest_short_row(const Pass *step) noexcept nogil:
    """Up to this length, copying rows into columns costs less than folding across a vector."""
    if step.fold == LOG_SUM_EXP:
        return 24
    if step.working_type == FLOAT32:
        return 4  # its loop for rows turns those that are a little longer by itself
    return 7 if step.working_type == FLOAT64 else 15 if item_size(step.source_type) > 2 else 48


cdef void run_pass(const Call *call, Pass *step) noexcept nogil:
    cdef Lines *lines = &step.lines
    cdef double cost = 0.012 * item_size(step.working_type) * (8 if step.fold == LOG_SUM_EXP else 1)
    if are_short(lines, longest_short_row(step)):
        run_on_columns(call, lines, item_size(step.source_type), step.source, NULL, cost, fold_tile,
                       step)
    elif lines.inner == 1 and step.segments == 1:
        parallel_ranges(call, lines.outer, 1 + cost * lines.length, fold_whole_rows, step)
    else:
        parallel_ranges(call, lines.outer * step.segments * ceil_div(lines.inner, step.width),
                        5 + cost * min(lines.length, step.segment) * step.width, fold_segments,
                        step)


cdef void fold_tile(const void *context, void *tile, int64_t first, int64_t width) noexcept nogil:
    cdef const Pass *step = <const Pass *>context
    fold_block(step, <char *>tile, step.lines.length, width, width, 1, first)


cdef void fold_whole_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Pass *step = <Pass *>context
    cdef int64_t length = step.lines.length, group = MAX_FOLD_WIDTH
    if step.source_type != step.working_type or step.fold == LOG_SUM_EXP:  # to stay in cache
        group = min(max(TILE // max(length, 1), 1), group)
    while begin < end:
        fold_rows(step, step.source + begin * length * item_size(step.source_type),
                  min(group, end - begin), length, begin)
        begin += group


cdef void fold_segments(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Pass *step = <Pass *>context
    cdef int64_t inner = step.lines.inner, strips = ceil_div(inner, step.width)
    cdef int64_t task, band, column, row, length
    cdef const char *x
    for task in range(begin, end):
        band, column = task // strips, task % strips * step.width
        row = band % step.segments * step.segment
        length = min(step.segment, step.lines.length - row)
        x = step.source + (((band // step.segments * step.lines.length + row) * inner + column)
                           * item_size(step.source_type))
        if inner == 1:
            fold_rows(step, x, 1, length, band)
        else:
            fold_block(step, x, length, inner, min(step.width, inner - column),
                       rows_side_by_side(length, inner, item_size(step.working_type)),
                       band * inner + column)


# These two fold a part of the source into the target, from its element `first` on.

cdef void fold_rows(const Pass *step, const char *x, int64_t rows, int64_t length,
                    int64_t first) noexcept nogil:
    cdef uint64_t tile[TILE]
    cdef uint64_t spare[MAX_FOLD_WIDTH]
    cdef void *totals = place_of_totals(step, first, spare)
    if step.source_type != step.working_type:
        convert(tile, step.working_type, x, step.source_type, rows * length)
        x = <char *>tile
    if step.working_type == FLOAT32:
        float_ops.rows(step.fold, <const float *>x, rows, length, <float *>totals)
    else:
        typed_ops.rows(step.fold, step.working_type, x, rows, length, totals)
    finish(step, totals, rows, first)


cdef void fold_block(const Pass *step, const char *x, int64_t length, int64_t stride,
                     int64_t width, int64_t together, int64_t first) noexcept nogil:
    """If `together` rows are to pass for one, the block is dense."""
    cdef uint64_t tile[TILE]
    cdef uint64_t spare[MAX_FOLD_WIDTH]
    cdef uint64_t parts[128]  # two rows of up to 512 bytes
    cdef void *totals = place_of_totals(step, first, spare)
    cdef int working = step.working_type, item = item_size(working)
    cdef int64_t row, rest
    if step.source_type != working:
        if stride == width:
            convert(tile, working, x, step.source_type, length * width)
        for row in range(length if stride != width else 0):
            convert(tile + row * width, working, x + row * stride * item_size(step.source_type),
                    step.source_type, width)
        x, stride = <char *>tile, width
    if together > 1:
        rest = length % together
        fold_columns(step.fold, working, x, length // together, together * width, together * width,
                     parts)
        if rest:
            fold_columns(step.fold, working, x + (length - rest) * width * item, rest, width, width,
                         <char *>parts + together * width * item)
        fold_columns(fold_of_totals(step.fold), working, parts, together + (rest > 0), width, width,
                     totals)
    else:
        fold_columns(step.fold, working, x, length, stride, width, totals)
    finish(step, totals, width, first)


cdef inline void fold_columns(Fold fold, int dtype, const void *x, int64_t length, int64_t stride,
                              int64_t width, void *y) noexcept nogil:
    if dtype == FLOAT32:
        float_ops.columns(fold, <const float *>x, length, stride, width, <float *>y)
    else:
        typed_ops.columns(fold, dtype, x, length, stride, width, y)


cdef inline void *place_of_totals(const Pass *step, int64_t first, void *spare) noexcept nogil:
    if step.target_type != step.working_type:
        return spare
    return step.target + first * item_size(step.target_type)


cdef void finish(const Pass *step, void *totals, int64_t count, int64_t first) noexcept nogil:
    cdef int dtype = step.working_type
    if step.finish == MEAN:
        divide(dtype, totals, count, step.count)
    elif step.finish != AS_IT_IS and dtype == FLOAT64:
        apply(take_roots if step.finish == ROOT else take_logarithms, totals, totals, totals, count)
    elif step.finish == ROOT:
        float_ops.take_roots(<float *>totals, count)
    elif step.finish == LOGARITHM:
        float_ops.take_logarithms(<float *>totals, count)
    if dtype != step.target_type:
        if dtype == FLOAT64 and step.target_type != FLOAT32:
            zero_beyond_integers(<double *>totals, count)
        convert(step.target + first * item_size(step.target_type), step.target_type, totals, dtype,
                count)


cdef void divide(int dtype, void *totals, int64_t count, int64_t divisor) noexcept nogil:
    cdef int64_t divisors[MAX_FOLD_WIDTH]
    cdef int64_t i
    if dtype == FLOAT32:
        float_ops.divide(<float *>totals, count, divisor)
        return
    for i in range(count):
        divisors[i] = divisor if dtype == FLOAT64 else max(divisor, 1)
    if dtype == FLOAT64:
        convert(divisors, FLOAT64, divisors, INT64, count)
    apply(divide_reals if dtype == FLOAT64 else divide_signed if dtype == INT64
          else divide_unsigned, totals, totals, divisors, count)


cdef inline void zero_beyond_integers(double *totals, int64_t count) noexcept nogil:
    """The logarithm of 0, for one, has no integer to become."""
    cdef int64_t i
    for i in range(count):
        if not -2.0**63 <= totals[i] < 2.0**64:
            totals[i] = 0
