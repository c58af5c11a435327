"""The loops over strings that Python makes slow."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ortpy._kernels.runtime.core cimport (
    INT64, MAX_RANK, STRING, Call, Kernel, Tensor, allocate, expect_type, release, set_shape,
)


def holds_only_str(array):
    """Whether a numpy array is dense, and each of its elements is exactly a `str`."""
    cdef Py_buffer view
    cdef PyObject **item
    cdef Py_ssize_t count = 0
    if array.dtype.kind != "O" or not array.flags.c_contiguous:
        return False
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    item = <PyObject **>view.buf
    cdef Py_ssize_t size = view.len // sizeof(PyObject *)
    while count < size and item[count] != NULL and type(<object>item[count]) is str:
        count += 1
    PyBuffer_Release(&view)
    return count == size


cdef class StringSplit(Kernel):
    """An empty delimiter stands for any run of white space."""
    cdef object delimiter, most_cuts

    def __init__(self, str delimiter, int64_t most_cuts):
        self.delimiter, self.most_cuts = delimiter or None, most_cuts

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef Tensor unread
        cdef Tensor *counts = call.outputs[1] if call.output_count > 1 else &unread
        expect_type(x, STRING, "the input")
        set_shape(counts, INT64, x.rank, x.shape)
        allocate(call.frame, counts)
        try:
            self.split(call, <int64_t *>counts.data)
        finally:
            if counts == &unread:
                release(counts)
        return 0

    cdef int split(self, Call *call, int64_t *counts) except -1 with gil:
        cdef const Tensor *x = call.inputs[0]
        cdef Tensor *y = call.outputs[0]
        cdef int64_t shape[MAX_RANK + 1]
        cdef int64_t i, j, width = 0, at = 0
        cdef PyObject *text
        cdef list parts, everything = []
        for i in range(x.size):
            text = (<PyObject **>x.data)[i]
            parts = (<str?>text if text != NULL else "").split(self.delimiter, self.most_cuts)
            counts[i], width = len(parts), max(width, len(parts))
            everything += parts
        (<list>call.frame.strings).append(everything)
        memcpy(shape, x.shape, x.rank * sizeof(int64_t))
        shape[x.rank] = width
        set_shape(y, STRING, x.rank + 1, shape)
        allocate(call.frame, y)
        memset(y.data, 0, y.size * sizeof(PyObject *))
        for i in range(x.size):
            for j in range(counts[i]):
                part = everything[at + j]
                (<PyObject **>y.data)[i * width + j] = <PyObject *>part
            at += counts[i]
        return 0
