# distutils: sources = kernels/native/micro/normal.c
"""Random numbers. Each is a hash of its position in the stream, so threads do not change them."""

from libc.float cimport DBL_MAX
from libc.math cimport M_PI, cos, exp, log, nextafter, nextafterf, sin, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, INT64, MAX_RANK, Call, Isa, Kernel, Tensor, active_isa, ceil_div,
    checked_product, expect_rank, expect_type, parallel_ranges, process_id, read_integers,
    set_shape,
)

import os
import struct

from ortpy._kernels import errors, seeds


cdef extern from "micro/normal.h" nogil:
    enum:
        NORMAL_BLOCK
    ctypedef struct NormalOps:
        void (*from_uniform)(float *block, float mean, float deviation) noexcept nogil
    const NormalOps *normal_for(Isa isa)

cdef extern from * nogil:
    """
    #define count_up(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
    """
    uint64_t count_up(uint64_t *counter)


cdef inline uint64_t bits_at(uint64_t stream, uint64_t position) noexcept nogil:
    """SplitMix64."""
    cdef uint64_t x = stream + (position + 1) * 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


# From 0 up to but not including 1.
cdef inline double double_fraction(uint64_t bits) noexcept nogil:
    return <int64_t>(bits >> 11) * (1.0 / 9007199254740992.0)


cdef inline float float_fraction(uint64_t bits) noexcept nogil:
    return <int>(bits & 0xFFFFFF) * <float>(1.0 / 16777216.0)


cdef class Sampler(Kernel):
    """With a seed, the n-th run of any session draws the same numbers."""
    cdef uint64_t key, runs
    cdef bint is_seeded

    def __init__(self, seed, node_name):
        key = seeds.key_for(node_name) if seed is None else struct.pack("<d", seed)
        self.is_seeded = key is not None
        self.key = bits_at(int.from_bytes(key or os.urandom(8), "little"), 0)

    cdef uint64_t next_stream(self) noexcept nogil:
        # Forked processes inherit the key, and must not all draw the same noise.
        cdef uint64_t key = self.key if self.is_seeded else bits_at(self.key, process_id())
        return bits_at(key, count_up(&self.runs))


cdef struct Draw:
    uint64_t stream
    double first, second
    Tensor *output


cdef void draw_uniform(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Draw *draw = <Draw *>context
    cdef double x, low = draw.first, high = draw.second
    cdef bint is_single = draw.output.dtype == FLOAT32
    # Rounding must not reach the upper bound.
    cdef double last = nextafterf(<float>high, <float>low) if is_single else nextafter(high, low)
    cdef int64_t i
    for i in range(begin, end):
        x = low + (high - low) * double_fraction(bits_at(draw.stream, i))
        x = min(x, last) if low < high else x
        if is_single:
            (<float *>draw.output.data)[i] = <float>x
        else:
            (<double *>draw.output.data)[i] = x


cdef void draw_normal_floats(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Draw *draw = <Draw *>context
    cdef float block[NORMAL_BLOCK]
    cdef uint64_t bits
    cdef int64_t index, first, i
    for index in range(begin, end):
        first = index * NORMAL_BLOCK
        for i in range(NORMAL_BLOCK // 2):
            bits = bits_at(draw.stream, first + i)
            block[2 * i], block[2 * i + 1] = float_fraction(bits), float_fraction(bits >> 32)
        normal_for(active_isa()).from_uniform(block, <float>draw.first, <float>draw.second)
        memcpy(<float *>draw.output.data + first, block,
               min(draw.output.size - first, <int64_t>NORMAL_BLOCK) * sizeof(float))


cdef void draw_normal_doubles(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef Draw *draw = <Draw *>context
    cdef double *y = <double *>draw.output.data
    cdef double radius, angle
    cdef int64_t pair
    for pair in range(begin, end):
        radius = draw.second * sqrt(-2 * log(1 - double_fraction(bits_at(draw.stream, 2 * pair))))
        angle = 2 * M_PI * double_fraction(bits_at(draw.stream, 2 * pair + 1))
        y[2 * pair] = draw.first + radius * cos(angle)
        if 2 * pair + 1 < draw.output.size:
            y[2 * pair + 1] = draw.first + radius * sin(angle)


cdef class Random(Sampler):
    """The input is the shape. `first` and `second` are the mean and deviation, or the bounds."""
    cdef bint is_normal
    cdef int dtype
    cdef double first, second

    def __init__(self, bint is_normal, bint is_double, double first, double second, seed,
                 node_name):
        super().__init__(seed, node_name)
        self.is_normal, self.dtype = is_normal, FLOAT64 if is_double else FLOAT32
        self.first, self.second = first, second

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef int64_t shape[MAX_RANK]
        cdef int rank = read_integers(call.inputs[0], shape, MAX_RANK, "shape")
        return set_shape(call.outputs[0], self.dtype, rank, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Draw draw
        draw.stream, draw.output = self.next_stream(), call.outputs[0]
        draw.first, draw.second = self.first, self.second
        if not self.is_normal:
            parallel_ranges(call, draw.output.size, 1, draw_uniform, &draw)
        elif self.dtype == FLOAT32:
            parallel_ranges(call, ceil_div(draw.output.size, NORMAL_BLOCK), 60, draw_normal_floats,
                            &draw)
        else:
            parallel_ranges(call, ceil_div(draw.output.size, 2), 30, draw_normal_doubles, &draw)
        return 0


cdef class Multinomial(Sampler):
    """Draws int64 classes for each row of float64 log-probabilities."""
    cdef int64_t samples

    def __init__(self, int64_t samples, seed, node_name):
        super().__init__(seed, node_name)
        self.samples = samples

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *logits = call.inputs[0]
        cdef int64_t shape[2]
        expect_type(logits, FLOAT64, "input")
        expect_rank(logits, 2, "input")
        shape[0], shape[1] = logits.shape[0], self.samples
        call.scratch_size = checked_product(logits.shape[1], sizeof(double))
        return set_shape(call.outputs[0], INT64, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *logits = call.inputs[0]
        cdef double *totals = <double *>call.scratch
        cdef int64_t row, i, classes = logits.shape[1]
        cdef uint64_t stream = self.next_stream()
        for row in range(logits.shape[0]):
            if not accumulate_odds(<double *>logits.data + row * classes, totals, classes) > 0:
                with gil:
                    raise errors.InvalidArgument(f"row {row} gives no class a finite probability")
            for i in range(row * self.samples, (row + 1) * self.samples):
                (<int64_t *>call.outputs[0].data)[i] = first_above(
                    totals, classes, totals[classes - 1] * double_fraction(bits_at(stream, i))
                )
        return 0


cdef double accumulate_odds(const double *logits, double *totals, int64_t count) noexcept nogil:
    cdef double total = 0, largest = -DBL_MAX
    cdef int64_t i
    for i in range(count):
        largest = max(largest, logits[i])
    for i in range(count):
        total += exp(logits[i] - largest)
        totals[i] = total
    return total


cdef int64_t first_above(const double *rising, int64_t count, double bound) noexcept nogil:
    cdef int64_t middle, low = 0, high = count - 1
    while low < high:
        middle = (low + high) // 2
        if rising[middle] > bound:
            high = middle
        else:
            low = middle + 1
    return low
