"""ArgMax and ArgMin, and the search that TopK shares with them."""

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, MAX_RANK, Kernel, ceil_div, item_size, parallel_ranges, set_shape,
)
from ortpy._kernels.tensor.elementwise cimport convert
from ortpy._kernels.tensor.lines cimport (
    MAX_FOLD_WIDTH, TILE, KeyOrder, ReduceOps, TypedLineOps, are_short, expect_numbers,
    float_line_ops, line_start, lines_along, rows_side_by_side, run_on_columns, typed_line_ops,
)

from ortpy._kernels import errors


cdef enum:
    SHORT_ROW = 16
    STRIP = 512  # columns

cdef const ReduceOps *float_ops = float_line_ops()
cdef const TypedLineOps *ops = typed_line_ops()


cdef class ArgExtreme(Kernel):
    """As in numpy, NaN beats any number."""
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
        search.x, search.positions = call.inputs[0], <int64_t *>call.outputs[0].data
        search.largest, search.last, search.nan_wins = self.largest, self.last, True
        locate_best(call, search)
        return 0


cdef void make_keys(const Search *search, const void *values, int64_t count,
                    uint64_t *keys) noexcept nogil:
    cdef KeyOrder order = KeyOrder(search.x.dtype, search.largest, search.nan_wins)
    if order.dtype != FLOAT32 and item_size(order.dtype) < 8:
        convert(keys, INT64, values, order.dtype, count)
        values, order.dtype = keys, INT64
    ops.make_keys(&order, values, count, keys)


cdef void locate_best(const Call *call, const Search *search) noexcept nogil:
    cdef const Lines *lines = &search.lines
    cdef bint needs_no_keys = (search.x.dtype == FLOAT32 and search.nan_wins
                               and lines.length < (<int64_t>1) << 30)
    if needs_no_keys and (lines.inner == 1 or lines.inner >= 8):
        parallel_ranges(call, lines.outer * lines.inner, 2 + 0.1 * lines.length, search_floats,
                        <void *>search)
    elif are_short(lines, SHORT_ROW):
        run_on_columns(call, lines, item_size(search.x.dtype), search.x.data, NULL, 0.2,
                       search_tile, search)
    elif lines.inner == 1:
        parallel_ranges(call, lines.outer, 5 + 0.2 * lines.length, search_rows, <void *>search)
    else:
        parallel_ranges(call, lines.outer * ceil_div(lines.inner, STRIP),
                        20 + 0.2 * lines.length * min(lines.inner, STRIP), search_strips,
                        <void *>search)


cdef void search_floats(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Search *search = <Search *>context
    cdef int64_t length = search.lines.length, inner = search.lines.inner, width
    cdef const float *x
    while begin < end:
        x = <const float *>search.x.data + line_start(begin, length, inner)
        if inner == 1:
            width = end - begin
            float_ops.row_extremes(x, width, length, search.largest, search.last,
                                   search.positions + begin)
        else:
            width = min(end - begin, inner - begin % inner)
            float_ops.column_extremes(x, length, inner, width, search.largest, search.last,
                                      search.positions + begin)
        begin += width


cdef void search_tile(const void *context, void *tile, int64_t first, int64_t width) noexcept nogil:
    cdef const Search *search = <const Search *>context
    cdef uint64_t least[MAX_FOLD_WIDTH]
    search_columns(search, <char *>tile, 0, search.lines.length, width, width, least,
                   search.positions + first)


cdef void search_columns(const Search *search, const char *x, int64_t row, int64_t end,
                         int64_t stride, int64_t width, uint64_t *least,
                         int64_t *positions) noexcept nogil:
    """Goes on with a search, over the rows from `row` up to `end`."""
    cdef uint64_t keys[MAX_FOLD_WIDTH]
    cdef int64_t step = MAX_FOLD_WIDTH // width if stride == width else 1, rows
    while row < end:
        rows = min(step, end - row)
        make_keys(search, x + row * stride * item_size(search.x.dtype), rows * width, keys)
        ops.least_in_columns(keys, row, rows, width, search.last, least, positions)
        row += rows


cdef void search_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Search *search = <Search *>context
    cdef int64_t length = search.lines.length, item = item_size(search.x.dtype)
    cdef int64_t group = max(TILE // length, 1), rows, done, count, found
    cdef int64_t *positions
    cdef uint64_t keys[TILE]
    cdef uint64_t least
    cdef const char *x
    while begin < end:
        x, positions = <char *>search.x.data + begin * length * item, search.positions + begin
        rows, done = min(group, end - begin), min(length, <int64_t>TILE)
        make_keys(search, x, rows * done, keys)
        ops.least_in_rows(keys, rows, done, search.last, positions)
        least = keys[positions[0]]
        while done < length:  # the rest of one long row
            count = min(length - done, <int64_t>TILE)
            make_keys(search, x + done * item, count, keys)
            ops.least_in_rows(keys, 1, count, search.last, &found)
            if keys[found] < least or (search.last and keys[found] == least):
                least, positions[0] = keys[found], done + found
            done += count
        begin += rows


cdef void search_strips(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Search *search = <Search *>context
    cdef int64_t length = search.lines.length, inner = search.lines.inner
    cdef int64_t strips = ceil_div(inner, STRIP), together = rows_side_by_side(length, inner, 8)
    cdef int64_t task, column
    cdef uint64_t least[STRIP]
    cdef int64_t *positions
    cdef const char *x
    for task in range(begin, end):
        column = task % strips * STRIP
        x = (<char *>search.x.data
             + (task // strips * length * inner + column) * item_size(search.x.dtype))
        positions = search.positions + task // strips * inner + column
        if together > 1:
            search_narrow(search, x, together, positions)
        else:
            search_columns(search, x, 0, length, inner, min(inner - column, STRIP), least,
                           positions)


cdef void search_narrow(const Search *search, const char *x, int64_t together,
                        int64_t *positions) noexcept nogil:
    """Searches `together` rows as one, and then compares what each column found in each of them."""
    cdef int64_t length = search.lines.length, inner = search.lines.inner
    cdef int64_t width = together * inner, whole = length // together, part, c, at, position
    cdef uint64_t least[STRIP]
    cdef int64_t found[STRIP]
    search_columns(search, x, 0, whole, width, width, least, found)
    if length % together:
        search_columns(search, x, whole, whole + 1, width, length % together * inner, least, found)
    for part in range(together):
        for c in range(inner):
            at = part * inner + c
            position = found[at] * together + part
            if (part == 0 or least[at] < least[c]
                    or (least[at] == least[c] and (position > positions[c]) == search.last)):
                least[c], positions[c] = least[at], position
