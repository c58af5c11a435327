"""The loops over strings that Python makes slow."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_DecodeLatin1
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    INT64, MAX_RANK, STRING, Call, Kernel, Tensor, allocate, expect_type, release, set_shape,
)


cdef extern from "Python.h":
    const Py_ssize_t PY_SSIZE_T_MAX
    object PyUnicode_Split(object text, PyObject *delimiter, Py_ssize_t most_cuts)
    int PyList_SetSlice(object items, Py_ssize_t begin, Py_ssize_t end, object others) except -1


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


cdef class SpellIntegers(Kernel):
    """Cast from int64 to string."""

    cdef int prepare(self, Call *call) except -1 nogil:
        expect_type(call.inputs[0], INT64, "the input")
        return set_shape(call.outputs[0], STRING, call.inputs[0].rank, call.inputs[0].shape)

    cdef int run(self, Call *call) except -1 nogil:
        return self.spell(call)

    cdef int spell(self, Call *call) except -1 with gil:
        cdef list texts = []
        cdef char digits[20]
        cdef int64_t i, number
        cdef uint64_t rest
        cdef int start
        (<list>call.frame.strings).append(texts)
        for i in range(call.inputs[0].size):
            number, start = (<int64_t *>call.inputs[0].data)[i], 20
            rest = -<uint64_t>number if number < 0 else <uint64_t>number
            while rest or start == 20:
                start -= 1
                digits[start], rest = c"0" + rest % 10, rest // 10
            if number < 0:
                start -= 1
                digits[start] = c"-"
            text = PyUnicode_DecodeLatin1(digits + start, 20 - start, NULL)
            texts.append(text)
            (<PyObject **>call.outputs[0].data)[i] = <PyObject *>text
        return 0


cdef class Splitter(Kernel):
    """Gives each string's parts, padded to one length, and their number."""
    cdef str padding

    cdef int append_parts(self, str text, list parts) except -1:
        return 0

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
        cdef list everything = []
        for i in range(x.size):
            text, before = (<PyObject **>x.data)[i], len(everything)
            self.append_parts(<str?>text if text != NULL else "", everything)
            counts[i] = len(everything) - before
            width = max(width, counts[i])
        everything.append(self.padding)
        (<list>call.frame.strings).append(everything)
        memcpy(shape, x.shape, x.rank * sizeof(int64_t))
        shape[x.rank] = width
        set_shape(y, STRING, x.rank + 1, shape)
        allocate(call.frame, y)
        for i in range(x.size):
            for j in range(width):
                part = everything[at + j] if j < counts[i] else self.padding
                (<PyObject **>y.data)[i * width + j] = <PyObject *>part
            at += counts[i]
        return 0


cdef class StringSplit(Splitter):
    """An empty delimiter stands for any run of white space."""
    cdef str delimiter
    cdef int64_t most_cuts

    def __init__(self, str delimiter, int64_t most_cuts):
        self.delimiter, self.most_cuts, self.padding = delimiter, most_cuts, ""

    cdef int append_parts(self, str text, list parts) except -1:
        cdef PyObject *delimiter = <PyObject *>self.delimiter if self.delimiter else NULL
        found = PyUnicode_Split(text, delimiter, self.most_cuts)
        return PyList_SetSlice(parts, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, found)


cdef class SplitIntoWords(Splitter):
    """A word is a run of at least `shortest` of the ASCII `letters`."""
    cdef bint is_letter[256]
    cdef int64_t shortest

    def __init__(self, str letters, int64_t shortest, str padding):
        self.shortest, self.padding = max(shortest, 1), padding
        for letter in letters.encode("ascii"):
            self.is_letter[letter] = True

    cdef int append_parts(self, str text, list parts) except -1:
        cdef bytes encoded = text.encode("utf-8", "surrogatepass")
        cdef const char *data = encoded
        cdef int64_t end, start = 0, size = len(encoded)
        for end in range(size + 1):
            if end == size or not self.is_letter[<unsigned char>data[end]]:
                if end - start >= self.shortest:
                    parts.append(PyUnicode_DecodeLatin1(<char *>data + start, end - start, NULL))
                start = end + 1
        return 0
