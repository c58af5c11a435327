# What the kernels that work along an axis share.

from libc.math cimport exp, isfinite, log1p
from libc.stdint cimport int64_t, uint64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT64, UINT64, Tensor, checked_axis, expect_tensor, expect_type, span,
)


cdef extern from "wide.h" nogil:
    bint can_widen(int dtype)
    void widen(int dtype, const void *data, int64_t first, int64_t step, int64_t count, void *wide)
    void narrow(int dtype, void *data, int64_t first, int64_t step, int64_t count, const void *wide)


ctypedef fused Wide:
    int64_t
    uint64_t
    double


# A tensor seen as [outer, length, inner]: `outer * inner` lines, whose values are `inner` apart.
cdef struct Lines:
    int64_t outer, length, inner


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
    return 0 if x != NULL and can_widen(x.dtype) else expect_type(x, FLOAT32, "the input")


cdef inline int wide_type(int dtype) noexcept nogil:
    if dtype == FLOAT32 or dtype == FLOAT64:
        return FLOAT64
    return UINT64 if dtype == UINT64 else INT64


cdef inline bint is_nan(Wide x) noexcept nogil:
    if Wide is double:
        return x != x
    else:
        return False


cdef inline double log_add_exp(double a, double b) noexcept nogil:
    if b > a or b != b:
        a, b = b, a
    return a + log1p(exp(b - a)) if isfinite(a) else a
