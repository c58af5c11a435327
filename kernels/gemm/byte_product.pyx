"""Float rows times 8-bit weights, for use within another kernel. Each row is quantised alone."""

from libc.math cimport INFINITY, NAN, fabsf
from libc.stdint cimport int8_t, int32_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT8, checked_product, checked_sum, expect_type, round_up, set_shape,
)

from ortpy._kernels import errors

cdef enum:
    INT8_LIMIT = 127
    CHUNK = 16  # a constant number of values, which the compiler turns into vectors

cdef float SMALLEST_RANGE = 1e-30


cdef union Word:
    float real
    int32_t bits


cdef class ByteProduct:
    """`kernel` multiplies an int8 matrix by constant weights, and gives floats."""

    def __init__(self, Kernel kernel not None, int64_t depth, int64_t columns):
        self.kernel, self.depth, self.columns = kernel, depth, columns

    cdef int plan(self, Frame *frame, int64_t rows, Call *call, Tensor **operands) except -1 nogil:
        call.frame, call.threads, call.input_count, call.output_count = frame, 1, 1, 1
        call.inputs, call.outputs, call.last_use = operands, operands + 1, NULL
        call.epilogue, call.scratch_size = NULL, 0
        operands[0].buffer = operands[1].buffer = NULL
        set_shape(operands[0], INT8, 2, [rows, self.depth])
        self.kernel.prepare(call)
        expect_type(operands[1], FLOAT32, "the product")
        if operands[1].size != rows * self.columns:
            with gil:
                raise errors.InvalidGraph(f"the weights do not have {self.columns} columns")
        return 0

    cdef int64_t scratch_size(self, Frame *frame, int64_t rows) except -1 nogil:
        """It holds each row's step, the quantised values, and what the kernel needs."""
        cdef Call call
        cdef Tensor x, y
        cdef Tensor *operands[2]
        operands[:] = [&x, &y]
        self.plan(frame, rows, &call, operands)
        cdef int64_t own = round_up(checked_product(rows, self.depth + 4), 64)
        return round_up(checked_sum(own, call.scratch_size), 64)

    cdef void multiply(self, Frame *frame, const float *x, int64_t rows, float *y,
                       char *scratch) noexcept nogil:
        cdef Call call
        cdef Tensor quantised, product
        cdef Tensor *operands[2]
        cdef float *steps = <float *>scratch
        cdef int64_t row, depth = self.depth
        operands[:] = [&quantised, &product]
        self.plan(frame, rows, &call, operands)
        quantised.data, product.data = steps + rows, y
        call.scratch = scratch + round_up(rows * (depth + 4), 64)
        for row in range(rows):
            steps[row] = quantise(x + row * depth, <int8_t *>quantised.data + row * depth, depth)
        self.kernel.run(&call)
        for row in range(rows):
            scale(y + row * self.columns, self.columns, steps[row])


cdef float quantise(const float *x, int8_t *quantised, int64_t count) noexcept nogil:
    """Returns the step between quantised values, which is NaN unless all values are finite."""
    cdef Word value, largest
    cdef int64_t i
    largest.real = SMALLEST_RANGE
    for i in range(count):
        value.real = fabsf(x[i])
        largest.bits = max(largest.bits, value.bits)  # as bits, NaN is the largest
    if not largest.real < INFINITY:
        memset(quantised, 0, count)
        return NAN
    cdef float factor = INT8_LIMIT / largest.real, half_up = INT8_LIMIT + 0.5
    for i in range(count):
        quantised[i] = <int32_t>(x[i] * factor + half_up) - INT8_LIMIT
    return largest.real / INT8_LIMIT


cdef void scale(float *y, int64_t count, float factor) noexcept nogil:
    cdef int i
    while count >= CHUNK:
        for i in range(CHUNK):
            y[i] *= factor
        y, count = y + CHUNK, count - CHUNK
    for i in range(count):
        y[i] *= factor
