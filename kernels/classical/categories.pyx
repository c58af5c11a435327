"""Looks strings and numbers up among a model's categories."""

cimport cython
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_Compare
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT32, INT64, MAX_RANK, STRING, Call, Kernel, Storage, Tensor,
    checked_product, expect_type, parallel_ranges, set_shape, to_python,
)
from ortpy._kernels.tensor.reals cimport is_real, load_real

from ortpy._kernels import errors


cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2**64: it spreads runs evenly


cdef struct Entry:
    uint64_t key
    int32_t position  # negative if the entry is free


cdef inline uint64_t key_of_float(double value) noexcept nogil:
    """Equal numbers have equal keys, and so have all NaNs."""
    cdef uint64_t bits
    value += 0.0
    memcpy(&bits, &value, sizeof(bits))
    return bits if value == value else ~(<uint64_t>0)


cdef class Categories(Kernel):
    """Gives each element's position among the keys, as int32. One that is none of them gives their
    count if it `allows_unknown`, and an error otherwise.

    `keys` are strings, int64 or float64. Of equal ones the last counts. A fraction is none of the
    integer keys, unless it `truncates`.
    """
    cdef Storage table  # open addressing, at most an eighth full; a string's key is its hash
    cdef list strings  # or None
    cdef int shift
    cdef int32_t count
    cdef bint of_floats, truncates, allows_unknown

    def __init__(self, keys, bint truncates, bint allows_unknown):
        cdef int32_t position
        cdef uint64_t key
        if len(keys) >= 1 << 28:
            raise errors.InvalidGraph(f"{len(keys)} categories are too many")
        self.count, self.truncates, self.allows_unknown = len(keys), truncates, allows_unknown
        self.of_floats, items = keys.dtype.kind == "f", keys.tolist()
        self.strings = items if keys.dtype.hasobject else None
        bits = (8 * len(keys) + 1).bit_length()
        self.table, self.shift = Storage(sizeof(Entry) << <int>bits), 64 - bits
        memset(self.table.data, -1, self.table.size)
        for position, item in enumerate(items):
            if self.strings is not None:
                key = self.key_of_string(item)
            else:
                key = key_of_float(item) if self.of_floats else <uint64_t><int64_t>item
            self.entry_for(key)[0] = Entry(key=key, position=position)

    @cython.final
    cdef inline uint64_t key_of_string(self, text) except? 0:
        """Its hash, or if another string has taken that, the next free number."""
        cdef uint64_t key = <uint64_t>hash(text)
        cdef int32_t position = self.entry_for(key).position
        while position >= 0 and PyUnicode_Compare(self.strings[position], text):
            key += 1
            position = self.entry_for(key).position
        return key

    @cython.final
    cdef inline Entry *entry_for(self, uint64_t key) noexcept nogil:
        cdef Entry *entries = <Entry *>self.table.data
        cdef uint64_t at = (key ^ key >> 32) * GOLDEN_RATIO >> self.shift
        while (entries[at].position >= 0) & (entries[at].key != key):
            at = (at + 1) & (~(<uint64_t>0) >> self.shift)
        return entries + at

    cdef int check_input(self, const Tensor *x) except -1 nogil:
        if self.strings is not None:
            return expect_type(x, STRING, "the input")
        if x.dtype == STRING or not is_real(x.dtype):
            expect_type(x, FLOAT32 if self.of_floats else INT64, "the input")
        return 0

    cdef int find(self, const Tensor *x, int32_t *positions) except -1 nogil:
        cdef int64_t i
        if self.strings is not None:
            self.find_strings(x, positions)
        else:
            self.find_numbers(x, positions)
        for i in range(x.size):
            if positions[i] < 0 and not self.allows_unknown:
                self.refuse(x, i)
            positions[i] = self.count if positions[i] < 0 else positions[i]
        return 0

    cdef int refuse(self, const Tensor *x, int64_t at) except -1 with gil:
        raise errors.InvalidArgument(f"{to_python(x).item(at)!r} is not a known category")

    cdef void find_numbers(self, const Tensor *x, int32_t *positions) noexcept nogil:
        cdef int64_t i
        cdef double value
        for i in range(x.size):
            if x.dtype == INT64 and not self.of_floats:
                positions[i] = self.entry_for((<uint64_t *>x.data)[i]).position
                continue
            value, positions[i] = load_real(x.data, x.dtype, i), -1
            if self.of_floats:
                positions[i] = self.entry_for(key_of_float(value)).position
            elif fabs(value) < 2.0**63 and (self.truncates or <int64_t>value == value):
                positions[i] = self.entry_for(<int64_t>value).position

    cdef int find_strings(self, const Tensor *x, int32_t *positions) except -1 with gil:
        cdef PyObject *text
        cdef int64_t i
        for i in range(x.size):
            text = (<PyObject **>x.data)[i]
            positions[i] = self.entry_for(
                self.key_of_string(<object>text if text != NULL else "")).position
        return 0

    cdef int prepare(self, Call *call) except -1 nogil:
        self.check_input(call.inputs[0])
        return set_shape(call.outputs[0], INT32, call.inputs[0].rank, call.inputs[0].shape)

    cdef int run(self, Call *call) except -1 nogil:
        return self.find(call.inputs[0], <int32_t *>call.outputs[0].data)


cdef void write_rows(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const int32_t *positions = <int32_t *>call.scratch
    cdef float *y = <float *>call.outputs[0].data
    cdef int64_t row, width = call.outputs[0].shape[call.outputs[0].rank - 1]
    memset(y + begin * width, 0, (end - begin) * width * sizeof(float))
    for row in range(begin, end):
        y[row * width + min(positions[row], width - 1)] = positions[row] < width


cdef class OneHotEncoder(Categories):
    """An unknown category gives a row of zeros, if it is allowed."""

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[MAX_RANK + 1]
        self.check_input(x)
        memcpy(shape, x.shape, x.rank * sizeof(int64_t))
        shape[x.rank] = self.count
        call.scratch_size = checked_product(x.size, sizeof(int32_t))
        return set_shape(call.outputs[0], FLOAT32, x.rank + 1, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        self.find(x, <int32_t *>call.scratch)
        parallel_ranges(call, x.size, 1 + self.count / 16.0, write_rows, call)
        return 0
