# distutils: sources = kernels/native/micro/quantise.c
"""Conversions between float32 and quantised tensors, and elementwise work that stays in 8 bits."""

from libc.math cimport rintf
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    DECLINED, FLOAT32, INT8, INT16, INT32, UINT8, UINT16, Call, Isa, Kernel, active_isa, ceil_div,
    checked_axis, describe, expect_type, item_size, optional_input, optional_output,
    parallel_ranges, reuse, same_shape, set_shape, shape_of, span, type_name,
)
from ortpy._kernels.tensor.broadcast cimport (
    READER_BYTES, Reader, aligned, block_end, open_reader, read_block,
)
from ortpy._kernels.tensor.elementwise cimport convert as cast

from ortpy._kernels import errors


cdef extern from "micro/quantise.h" nogil:
    ctypedef struct QuantiseOps:
        void (*widen_range)(const float *, int64_t, float *) noexcept nogil
        void (*quantise)(const float *, uint8_t *, int64_t, float, int, int) noexcept nogil
        void (*dequantise)(const uint8_t *, float *, int64_t, float, int, int) noexcept nogil
        void (*quantise_each)(const float *, uint8_t *, int64_t, const float *, const uint8_t *,
                              int) noexcept nogil
        void (*dequantise_each)(const uint8_t *, float *, int64_t, const float *, const uint8_t *,
                                int) noexcept nogil
        void (*add)(const uint8_t *, int, const uint8_t *, uint8_t *, int64_t,
                    const ByteSum *) noexcept nogil
        void (*look_up)(const uint8_t *, uint8_t *, int64_t, const uint8_t *) noexcept nogil
        void (*quantise_wide)(const float *, int32_t *, int64_t, const float *, const int32_t *,
                              int, float, float) noexcept nogil
        void (*dequantise_wide)(const int32_t *, float *, int64_t, const float *, const int32_t *,
                                int) noexcept nogil
    const QuantiseOps *quantise_for(Isa isa)


cdef const QuantiseOps *ops = quantise_for(active_isa())
cdef double ELEMENT_COST = 0.2
cdef enum:
    RANGE_SPACING = 16  # floats from one worker's range to the next: a cache line
    BLOCK = 1024  # values
    SHORT_RUN = 96  # of values that one call would convert


cdef int flip_of(int dtype, const char *role) except -1 nogil:
    if dtype != UINT8 and dtype != INT8:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must be uint8 or int8, not {type_name(dtype)}"
            )
    return 0x80 if dtype == INT8 else 0


cdef int expect_one(const Tensor *tensor, int dtype, const char *role) except -1 nogil:
    expect_type(tensor, dtype, role)
    if tensor.size != 1:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must be a single value, but is {describe(tensor)}"
            )
    return 0


cdef int shape_columns(Tensor *y, int dtype, const Tensor *x, int64_t columns) except -1 nogil:
    cdef Tensor model = x[0]
    model.shape[x.rank - 1] = columns
    return set_shape(y, dtype, x.rank, model.shape)


cdef int read_range(object params, QuantRange *bounds) except -1:
    cdef int flip = flip_of(params.dtype, "a quantised tensor"), zero = params.zero
    cdef int low = params.low, high = params.high
    bounds[0] = QuantRange(zero + flip, low + flip, high + flip, flip)
    return 0


cdef ByteSum byte_sum(object first, object second, object result, bint centred) except *:
    cdef ByteSum total
    cdef QuantRange one, other
    read_range(first, &one)
    read_range(second, &other)
    read_range(result, &total.bounds)
    total.first_weight = first.scale / result.scale
    total.second_weight, total.second_flip = second.scale / result.scale, other.flip
    total.offset = -(other.zero * <double>total.second_weight
                     + (0 if centred else one.zero) * <double>total.first_weight)
    return total


# The tensor is [outer, length, inner]. Without `block`, scales are [length]; with it, they are
# [outer, ceil(length / block), inner].
cdef struct Conversion:
    bint quantises
    int dtype  # of the quantised tensor
    float *floats
    char *quantised
    const float *scales
    const char *zeros
    int64_t size, length, inner, block


cdef inline bint varies(const Conversion *c) noexcept nogil:
    """Whether the scale changes from one element to the next."""
    return (c.inner > 1) == (c.block > 0)


cdef void convert(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Conversion *c = <Conversion *>context
    cdef int64_t line, position, index, n
    while begin < end:
        line = begin // c.inner
        position = index = line % c.length
        n = c.inner - begin % c.inner if c.inner > 1 else c.length - position
        if c.block:
            index = line // c.length * ceil_div(c.length, c.block) + position // c.block
            index = index * c.inner + begin % c.inner
            if c.inner == 1:
                n = min(n, c.block - position % c.block)
        n = min(n, end - begin)
        convert_run(c, begin, n, c.scales + index,
                    c.zeros + index * item_size(c.dtype) if c.zeros else NULL, varies(c))
        begin += n


cdef inline bint has_short_runs(const Conversion *c) noexcept nogil:
    cdef int64_t run = c.inner if c.inner > 1 else c.block or c.length
    return run < min(c.size // 16, <int64_t>SHORT_RUN) and c.length % (c.block or 1) == 0


cdef void convert_short_runs(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    """Broadcasts the scales and zero points, so that one call converts many runs."""
    cdef char memory[2 * READER_BYTES + 64]
    cdef Reader readers[2]
    cdef const Conversion *c = <Conversion *>context
    cdef int64_t middle = c.block or c.length, outer = c.size // middle // c.inner, n
    cdef int count = 2 if c.zeros else 1
    cdef Tensor whole, factors
    whole.rank, whole.size = 3, c.size
    whole.shape[0], whole.shape[1], whole.shape[2] = outer, middle, c.inner
    factors = whole
    if c.block:
        factors.shape[1], factors.size = 1, outer * c.inner
    else:
        factors.shape[0], factors.shape[2], factors.size = 1, 1, middle
    factors.dtype, factors.data = FLOAT32, <void *>c.scales
    open_reader(&readers[0], &factors, &whole, aligned(memory), BLOCK, BLOCK)
    factors.dtype, factors.data = c.dtype, <void *>c.zeros
    open_reader(&readers[1], &factors, &whole, aligned(memory) + READER_BYTES, BLOCK, BLOCK)
    while begin < end:
        n = block_end(readers, count, begin, min(begin + BLOCK, end)) - begin
        convert_run(c, begin, n, <const float *>read_block(&readers[0], begin, n),
                    read_block(&readers[1], begin, n) if c.zeros else NULL, True)
        begin += n


cdef void convert_run(const Conversion *c, int64_t first, int64_t n, const float *scales,
                      const char *zeros, bint each) noexcept nogil:
    """With `each`, every value has a scale and a zero point of its own."""
    if c.dtype != UINT8 and c.dtype != INT8:
        convert_wide_run(c, first, n, scales, zeros, each)
        return
    cdef int flip = 0x80 if c.dtype == INT8 else 0
    cdef int zero = (<uint8_t>zeros[0] if zeros else 0) ^ flip
    cdef uint8_t *quantised = <uint8_t *>c.quantised + first
    if each and c.quantises:
        ops.quantise_each(c.floats + first, quantised, n, scales, <const uint8_t *>zeros, flip)
    elif each:
        ops.dequantise_each(quantised, c.floats + first, n, scales, <const uint8_t *>zeros, flip)
    elif c.quantises:
        ops.quantise(c.floats + first, quantised, n, scales[0], zero, flip)
    else:
        ops.dequantise(quantised, c.floats + first, n, scales[0], zero, flip)


cdef void convert_wide_run(const Conversion *c, int64_t first, int64_t n, const float *scales,
                           const char *zeros, bint each) noexcept nogil:
    cdef int32_t[BLOCK] values, wide_zeros
    cdef int64_t item = item_size(c.dtype), done = 0, count
    cdef float low = -32768 if c.dtype == INT16 else 0
    cdef char *quantised
    while done < n:
        count, quantised = min(n - done, <int64_t>BLOCK), c.quantised + (first + done) * item
        if zeros:
            cast(wide_zeros, INT32, zeros + each * done * item, c.dtype, count if each else 1)
        else:
            memset(wide_zeros, 0, 4 * count if each else 4)
        if c.quantises:
            ops.quantise_wide(c.floats + first + done, values, count, scales + each * done,
                              wide_zeros, each, low, low + 65535)
            cast(quantised, c.dtype, values, INT32, count)
        else:
            if c.dtype != INT32:
                cast(values, INT32, quantised, c.dtype, count)
                quantised = <char *>values
            ops.dequantise_wide(<int32_t *>quantised, c.floats + first + done, count,
                                scales + each * done, wide_zeros, each)
        done += count


cdef class Convert(Kernel):
    """QuantizeLinear if `dtype`, the output's, is an integer; DequantizeLinear if float32."""
    cdef int dtype
    cdef int64_t axis, block

    def __init__(self, int dtype, int64_t axis, int64_t block):
        if block < 0:
            raise errors.InvalidGraph(f"block_size is {block}, but must not be negative")
        self.dtype, self.axis, self.block = dtype, axis, block

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Conversion *c = <Conversion *>call.plan
        cdef Tensor *x = call.inputs[0]
        cdef Tensor *scale = call.inputs[1]
        cdef Tensor *zero = optional_input(call, 2)
        c.quantises = self.dtype != FLOAT32
        cdef int narrow = self.dtype if c.quantises else x.dtype
        c.dtype, c.size = narrow, x.size
        if narrow not in (UINT16, INT16) and (narrow != INT32 or c.quantises):
            flip_of(narrow, "the quantised tensor")
        expect_type(scale, FLOAT32, "the scale")
        if c.quantises:
            expect_type(x, FLOAT32, "x")
        if zero:
            expect_type(zero, narrow, "the zero point")
            if not (same_shape(zero, scale) or zero.size == scale.size == 1):
                with gil:
                    raise errors.InvalidArgument(
                        f"the zero point has shape {shape_of(zero)}, the scale {shape_of(scale)}"
                    )
        c.length, c.inner, c.block = 1, x.size, 0
        if scale.size != 1:
            self.place_scales(c, x, scale)
        return set_shape(call.outputs[0], self.dtype, x.rank, x.shape)

    cdef int place_scales(self, Conversion *c, const Tensor *x,
                          const Tensor *scale) except -1 nogil:
        cdef int axis = checked_axis(0 if x.rank == 1 else self.axis, x.rank)
        cdef Tensor wanted = x[0]
        c.length, c.inner = x.shape[axis], span(x, axis + 1, x.rank)
        c.block = min(self.block, max(c.length, 1))
        if c.block:
            wanted.shape[axis] = ceil_div(c.length, c.block)
        else:
            wanted.rank, wanted.shape[0] = 1, c.length
        if not same_shape(scale, &wanted):
            with gil:
                raise errors.InvalidArgument(
                    f"the scale has shape {shape_of(scale)}, but axis {self.axis} and block_size "
                    f"{self.block} call for {shape_of(&wanted)}"
                )
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Conversion *c = <Conversion *>call.plan
        cdef Tensor *x = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        cdef Tensor *zero = optional_input(call, 2)
        c.floats = <float *>(x.data if c.quantises else y.data)
        c.quantised = <char *>(y.data if c.quantises else x.data)
        c.scales = <float *>call.inputs[1].data
        c.zeros = <char *>zero.data if zero else NULL
        parallel_ranges(call, x.size, ELEMENT_COST,
                        convert_short_runs if has_short_runs(c) else convert, c)
        return 0


cdef void widen_range(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Call *call = <Call *>context
    ops.widen_range(<float *>call.inputs[0].data + begin, end - begin,
                    <float *>call.scratch + worker * RANGE_SPACING)


cdef class DynamicQuantize(Kernel):
    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        expect_type(x, FLOAT32, "x")
        if optional_output(call, 1):
            set_shape(call.outputs[1], FLOAT32, 0, x.shape)
        if optional_output(call, 2):
            set_shape(call.outputs[2], UINT8, 0, x.shape)
        call.scratch_size = call.threads * RANGE_SPACING * sizeof(float)
        return set_shape(call.outputs[0], UINT8, x.rank, x.shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef float *ranges = <float *>call.scratch
        cdef float low = 0, high = 0
        cdef int i
        for i in range(call.threads * RANGE_SPACING):
            ranges[i] = 0
        parallel_ranges(call, x.size, ELEMENT_COST, widen_range, call)
        for i in range(call.threads):
            low = min(low, ranges[i * RANGE_SPACING])
            high = max(high, ranges[i * RANGE_SPACING + 1])
        cdef float scale = (high - low) / <float>255 if high > low else 1
        cdef float quant = rintf(-low / scale)
        cdef uint8_t zero = <uint8_t>min(quant, 255) if quant > 0 else 0
        cdef Conversion c = Conversion(
            True, UINT8, <float *>x.data, <char *>call.outputs[0].data, &scale, <char *>&zero,
            x.size, 1, x.size, 0,
        )
        parallel_ranges(call, x.size, ELEMENT_COST, convert, &c)
        if optional_output(call, 1):
            (<float *>call.outputs[1].data)[0] = scale
        if optional_output(call, 2):
            (<uint8_t *>call.outputs[2].data)[0] = zero
        return 0


cdef struct Bytewise:
    const uint8_t *first
    const uint8_t *second  # or a table
    uint8_t *y
    int first_flip
    const ByteSum *sum


cdef void add(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Bytewise *b = <Bytewise *>context
    ops.add(b.first + begin, b.first_flip, b.second + begin, b.y + begin, end - begin, b.sum)


cdef void look_up(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Bytewise *b = <Bytewise *>context
    ops.look_up(b.first + begin, b.y + begin, end - begin, b.second)


cdef Bytewise operands_of(const Call *call) noexcept nogil:
    return Bytewise(<uint8_t *>call.inputs[0].data, <uint8_t *>call.inputs[1].data,
                    <uint8_t *>call.outputs[0].data, 0, NULL)


cdef class QuantisedAdd(Kernel):
    """Adds quantised tensors of one shape, and declines any others."""
    cdef ByteSum sum
    cdef int first_type, second_type, dtype

    def __init__(self, first, second, result):
        self.sum = byte_sum(first, second, result, False)
        self.first_type, self.second_type, self.dtype = first.dtype, second.dtype, result.dtype

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *first = call.inputs[0]
        expect_type(first, self.first_type, "the first operand")
        expect_type(call.inputs[1], self.second_type, "the second operand")
        if not same_shape(first, call.inputs[1]):
            return DECLINED
        set_shape(call.outputs[0], self.dtype, first.rank, first.shape)
        if not reuse(call, 0, call.outputs[0]):
            reuse(call, 1, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Bytewise b = operands_of(call)
        b.first_flip, b.sum = flip_of(self.first_type, "the first operand"), &self.sum
        parallel_ranges(call, call.outputs[0].size, ELEMENT_COST, add, &b)
        return 0


cdef class Lookup(Kernel):
    """Replaces each byte by the entry of a table that it numbers, read as unsigned."""

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Tensor *table = call.inputs[1]
        flip_of(x.dtype, "x")
        flip_of(table.dtype, "the table")
        if table.size != 256:
            return DECLINED
        set_shape(call.outputs[0], table.dtype, x.rank, x.shape)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Bytewise b = operands_of(call)
        parallel_ranges(call, call.outputs[0].size, ELEMENT_COST, look_up, &b)
        return 0
