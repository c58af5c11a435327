"""Looks up rows of a block-quantised table, and dequantises only those."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT16, FLOAT32, INT4, INT32, INT64, MAX_RANK, UINT4, UINT8, Call, Kernel, Tensor, ceil_div,
    describe, expect_rank, expect_type, item_size, optional_input, parallel_ranges, set_shape,
)

from ortpy._kernels import errors


cdef extern from "float16.h" nogil:
    float float16_to_float(uint16_t x)
    uint16_t float_to_float16(float x)


cdef struct Lookup:
    const Call *call
    int bits, sign  # `sign` is the bit that is negative, if the values are signed
    int per_byte, middle
    int64_t width, block, blocks


cdef class GatherQuantisedRows(Kernel):
    """Takes data[rows, bytes], indices, scales[rows, blocks], and zero points stored like the data.

    uint8 holds several values a byte, lowest bits first. An index out of range gives zeros.
    """
    cdef int bits
    cdef int64_t block

    def __init__(self, int bits, int64_t block):
        if bits not in (2, 4, 8) or block <= 0:
            raise errors.InvalidGraph(f"{bits} bits in blocks of {block} are not a valid format")
        self.bits, self.block = bits, block

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Lookup *t = <Lookup *>call.plan
        cdef const Tensor *data = call.inputs[0]
        cdef const Tensor *indices = call.inputs[1]
        cdef const Tensor *scales = call.inputs[2]
        cdef const Tensor *zeros = optional_input(call, 3)
        cdef int64_t shape[MAX_RANK + 1]
        cdef int axis
        cdef bint is_packed = data.dtype != INT4 and data.dtype != UINT4
        expect_type(data, UINT8 if is_packed else data.dtype, "data")
        expect_type(indices, INT32 if indices.dtype == INT32 else INT64, "indices")
        expect_type(scales, FLOAT16 if scales.dtype == FLOAT16 else FLOAT32, "scales")
        expect_rank(data, 2, "data")
        expect_rank(scales, 2, "scales")
        t.bits, t.sign = self.bits if is_packed else 4, 8 if data.dtype == INT4 else 0
        t.per_byte, t.middle = 8 // t.bits if is_packed else 1, is_packed << t.bits - 1
        t.width = data.shape[1] * t.per_byte
        t.block = min(self.block, max(t.width, 1))
        t.blocks = ceil_div(t.width, t.block)
        cdef bint fits = scales.shape[0] == data.shape[0] and scales.shape[1] == t.blocks
        if zeros != NULL:
            expect_type(zeros, data.dtype, "zero_points")
            fits &= zeros.size == data.shape[0] * ceil_div(t.blocks, t.per_byte)
        if not fits:
            with gil:
                raise errors.InvalidArgument(
                    f"the scales {describe(scales)} or the zero points do not fit the data"
                )
        for axis in range(indices.rank):
            shape[axis] = indices.shape[axis]
        shape[indices.rank] = t.width
        return set_shape(call.outputs[0], scales.dtype, indices.rank + 1, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Lookup *t = <Lookup *>call.plan
        t.call = call
        parallel_ranges(call, call.inputs[1].size, t.width, look_up, t)
        return 0


cdef inline int value_at(const Lookup *t, const uint8_t *row, int64_t index) noexcept nogil:
    cdef int64_t bit = index * (8 if t.per_byte == 1 else t.bits)
    return ((row[bit >> 3] >> (bit & 7) & (1 << t.bits) - 1) ^ t.sign) - t.sign


cdef void look_up(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Lookup t = (<const Lookup *>context)[0]
    cdef const Tensor *data = t.call.inputs[0]
    cdef const Tensor *indices = t.call.inputs[1]
    cdef const void *scales = t.call.inputs[2].data
    cdef const Tensor *zeros = optional_input(t.call, 3)
    cdef int64_t size = item_size(t.call.outputs[0].dtype), n, row, block, at, i
    cdef const uint8_t *values
    cdef char *y
    cdef float scale
    cdef int zero = t.middle
    for n in range(begin, end):
        y = <char *>t.call.outputs[0].data + n * t.width * size
        if indices.dtype == INT32:
            row = (<const int32_t *>indices.data)[n]
        else:
            row = (<const int64_t *>indices.data)[n]
        row += data.shape[0] if row < 0 else 0
        if not 0 <= row < data.shape[0]:
            memset(y, 0, t.width * size)
            continue
        values = <const uint8_t *>data.data + row * data.shape[1]
        for block in range(t.blocks):
            at = row * t.blocks + block
            if size == 4:
                scale = (<const float *>scales)[at]
            else:
                scale = float16_to_float((<const uint16_t *>scales)[at])
            if zeros != NULL:
                at = row * ceil_div(t.blocks, t.per_byte)
                zero = value_at(&t, <const uint8_t *>zeros.data + at, block)
            for i in range(block * t.block, min((block + 1) * t.block, t.width)):
                if size == 4:
                    (<float *>y)[i] = (value_at(&t, values, i) - zero) * scale
                else:
                    (<uint16_t *>y)[i] = float_to_float16((value_at(&t, values, i) - zero) * scale)
