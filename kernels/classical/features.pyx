"""Rows to maps, and words to counts of n-grams."""

from cpython.dict cimport PyDict_Copy, PyDict_GetItemWithError
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT32, INT64, STRING, Call, Kernel, Tensor, describe, expect_type, from_python,
    set_shape,
)

from ortpy._kernels import errors


cdef class ZipMap(Kernel):
    cdef tuple labels
    cdef dict blank  # copying a dict is quicker than growing one

    def __init__(self, labels):
        self.labels, self.blank = tuple(labels), dict.fromkeys(labels)

    cdef int run(self, Call *call) except -1 nogil:
        expect_type(call.inputs[0], FLOAT32, "the input")
        with gil:
            from_python(call.frame, self.maps(call.inputs[0]), call.outputs[0])
        return 0

    cdef list maps(self, const Tensor *x):
        cdef const float *value = <float *>x.data
        cdef list maps = []
        cdef dict row
        if not 1 <= x.rank <= 2 or x.shape[x.rank - 1] != len(self.labels):
            raise errors.InvalidArgument(
                f"there are {len(self.labels)} labels, but the input is {describe(x)}"
            )
        for _ in range(x.shape[0] if x.rank == 2 else 1):
            row = PyDict_Copy(self.blank)
            for label in self.labels:
                row[label] = value[0]
                value += 1
            maps.append(row)
        return maps


cdef class Prefix:
    """A node of the tree of n-grams."""
    cdef dict longer
    cdef int64_t column

    def __cinit__(self):
        self.longer, self.column = {}, -1


cdef class NgramCounter(Kernel):
    """Counts, in each row, the n-grams that `columns` maps to columns of the output."""
    cdef Prefix root
    cdef int64_t width, max_skip
    cdef bint of_strings

    def __init__(self, dict columns, int64_t width, int64_t max_skip, bint of_strings):
        cdef Prefix prefix
        self.root, self.width, self.max_skip = Prefix(), width, max_skip
        self.of_strings = of_strings
        for ngram, column in columns.items():
            if not 0 <= column < width:
                raise errors.InvalidGraph(f"{column} is not a valid index for an n-gram")
            prefix = self.root
            for item in ngram:
                prefix = prefix.longer.setdefault(item, Prefix())
            prefix.column = column

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[2]
        if self.of_strings or x.dtype != INT32:
            expect_type(x, STRING if self.of_strings else INT64, "the input")
        if x.rank > 2:
            with gil:
                raise errors.InvalidArgument(f"the input must be rows, but is {describe(x)}")
        if x.rank < 2:
            return set_shape(call.outputs[0], FLOAT32, 1, &self.width)
        shape[0], shape[1] = x.shape[0], self.width
        return set_shape(call.outputs[0], FLOAT32, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef Tensor *y = call.outputs[0]
        cdef int64_t row, rows = y.size // self.width, length = call.inputs[0].size // rows
        memset(y.data, 0, y.size * sizeof(float))
        with gil:
            for row in range(rows):
                self.count(call.inputs[0], row * length, (row + 1) * length,
                           <float *>y.data + row * self.width)
        return 0

    cdef int count(self, const Tensor *x, int64_t begin, int64_t end, float *counts) except -1:
        cdef int64_t start, skip, at
        cdef Prefix first, prefix
        for start in range(begin, end):
            first = follow(self.root, x, start, counts)
            if first is None or not first.longer:
                continue
            for skip in range(min(self.max_skip, end - start) + 1):
                prefix, at = first, start + skip + 1
                while at < end and prefix is not None and prefix.longer:
                    prefix = follow(prefix, x, at, counts)
                    at += skip + 1
        return 0


cdef Prefix follow(Prefix prefix, const Tensor *x, int64_t at, float *counts):
    """Extends `prefix` by one item of `x`, and counts the n-gram if that completes one."""
    cdef PyObject *found
    if x.dtype == STRING:
        found = (<PyObject **>x.data)[at]
        item = <object>found if found != NULL else ""
    else:
        item = (<int64_t *>x.data)[at] if x.dtype == INT64 else (<int *>x.data)[at]
    found = PyDict_GetItemWithError(prefix.longer, item)
    if found == NULL:
        return None
    if (<Prefix>found).column >= 0:
        counts[(<Prefix>found).column] += 1
    return <Prefix>found
