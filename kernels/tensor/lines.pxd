# What the kernels that work along an axis share.
#
# Vectors run along a line if it is long, and otherwise across neighbouring lines. Where those are
# not side by side either, as the rows of [65536, 3] are not, `run_on_columns` copies them so that
# they are: 1,024 rows at a time become a tile of [3, 1024].

from libc.stdint cimport int64_t, uint64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT64, UINT64, Call, Tensor, checked_axis, expect_tensor, expect_type, span,
)
from ortpy._kernels.tensor.reals cimport is_real


cdef extern from "micro/typed_lines.h" nogil:
    ctypedef enum Fold:
        SUM, SUM_ABS, SUM_SQUARE, PRODUCT, MAXIMUM, MINIMUM, LOG_SUM_EXP
    enum:
        MAX_FOLD_WIDTH, KEYS_IN_A_MASK
    ctypedef struct ReduceOps:
        void (*rows)(Fold, const float *, int64_t, int64_t, float *) noexcept nogil
        void (*columns)(Fold, const float *, int64_t, int64_t, int64_t, float *) noexcept nogil
        void (*divide)(float *, int64_t, float) noexcept nogil
        void (*take_roots)(float *, int64_t) noexcept nogil
        void (*take_logarithms)(float *, int64_t) noexcept nogil
        void (*row_extremes)(const float *, int64_t, int64_t, bint, bint, int64_t *) noexcept nogil
        void (*column_extremes)(const float *, int, int64_t, int64_t, bint, bint,
                                int64_t *) noexcept nogil
    ctypedef struct KeyOrder:
        int dtype
        bint largest, nan_wins
    ctypedef struct TypedLineOps:
        void (*rows)(Fold, int, const void *, int64_t, int64_t, void *) noexcept nogil
        void (*columns)(Fold, int, const void *, int64_t, int64_t, int64_t, void *) noexcept nogil
        void (*softmax)(const double *, double *, int64_t, int64_t, int64_t, bint,
                        bint) noexcept nogil
        void (*make_keys)(const KeyOrder *, const void *, int64_t, uint64_t *) noexcept nogil
        void (*least_in_rows)(const uint64_t *, int64_t, int64_t, bint, int64_t *) noexcept nogil
        void (*least_in_columns)(const uint64_t *, int64_t, int64_t, int64_t, bint, uint64_t *,
                                 int64_t *) noexcept nogil
        uint64_t (*below)(const uint64_t *, int64_t, uint64_t) noexcept nogil


cdef enum:
    TILE = 3072  # values that are copied or converted at a time


# A tensor seen as [outer, length, inner]: `outer * inner` lines, whose values are `inner` apart.
cdef struct Lines:
    int64_t outer, length, inner


# `tile` is [length, width], and holds the lines from number `first` on. The task may change it.
ctypedef void (*ColumnTask)(const void *context, void *tile, int64_t first,
                            int64_t width) noexcept nogil


cdef const ReduceOps *float_line_ops() noexcept nogil
cdef const TypedLineOps *typed_line_ops() noexcept nogil

# For lines that are short. Unless y is NULL, what the task leaves in a tile is copied there.
# `cost` is the task's nanoseconds for a value.
cdef void run_on_columns(const Call *call, const Lines *lines, int item, const void *x, void *y,
                         double cost, ColumnTask task, const void *context) noexcept nogil


# Whether lines gain by `run_on_columns`. Rows do up to the length `longest_row`. The number of
# lines plays no part, so that a line's result does not depend on the batch that it is in.
cdef inline bint are_short(const Lines *lines, int64_t longest_row) noexcept nogil:
    if lines.inner == 1:
        return 0 < lines.length <= longest_row
    return lines.inner < 8 and 0 < lines.length <= 64


# A narrow matrix fills vectors if several rows pass for one: [65536, 3] for [3120, 63] and a rest.
cdef inline int64_t rows_side_by_side(int64_t length, int64_t inner, int item) noexcept nogil:
    return max(min(max(256 // item, 64) // inner, length // 16), 1)


cdef inline int lines_along(const Tensor *x, int64_t axis, Lines *lines) except -1 nogil:
    """Returns the axis, counted from the front."""
    expect_tensor(x, "the input")
    cdef int found = checked_axis(axis, x.rank)
    lines.outer, lines.length = span(x, 0, found), x.shape[found]
    lines.inner = span(x, found + 1, x.rank)
    return found


cdef inline int64_t line_start(int64_t line, int64_t length, int64_t inner) noexcept nogil:
    return line * length if inner == 1 else line // inner * length * inner + line % inner


cdef inline int expect_numbers(const Tensor *x) except -1 nogil:
    return 0 if x != NULL and is_real(x.dtype) else expect_type(x, FLOAT32, "the input")


# The type of eight bytes that holds every value of this one.
cdef inline int wide_type(int dtype) noexcept nogil:
    if dtype == FLOAT32 or dtype == FLOAT64:
        return FLOAT64
    return UINT64 if dtype == UINT64 else INT64
