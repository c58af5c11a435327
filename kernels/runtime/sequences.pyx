"""The sequence operators that loops run in each iteration. A sequence is a list of arrays."""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    INT64, OBJECT, Call, Kernel, Tensor, allocate, describe, expect_tensor, from_python,
    optional_input, read_integer, retain, set_shape, to_python,
)

from ortpy._kernels import errors


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject *)


cdef list items_of(const Tensor *sequence):
    if sequence.dtype != OBJECT or type(<object>sequence.buffer.owner) is not list:
        raise errors.InvalidArgument(
            f"input_sequence must be a sequence, but is {describe(sequence)}"
        )
    return <list>sequence.buffer.owner


cdef int64_t index_in(list items, const Tensor *position, bint past_end) except -1:
    cdef int64_t index, length = len(items)
    read_integer(position, &index, "position")
    if not -length <= index < length + past_end:
        raise errors.InvalidArgument(f"position is {index}, but the sequence has {length} tensors")
    return index + length if index < 0 else index


cdef list pass_on_to_change(Call *call):
    """Makes the output the input's own list if nobody else will read that, and else a copy."""
    cdef const Tensor *sequence = call.inputs[0]
    items_of(sequence)
    if (call.last_use[0] and sequence.buffer.references == 1 and call.frame.observer == NULL
            and Py_REFCNT(sequence.buffer.owner) == 1):
        retain(call.outputs[0], sequence)
    else:
        from_python(call.frame, items_of(sequence).copy(), call.outputs[0])
    return items_of(call.outputs[0])


cdef class SequenceKernel(Kernel):
    cdef int run(self, Call *call) except -1 nogil:
        with gil:
            return self.apply(call)

    cdef int apply(self, Call *call) except -1:
        return 0


cdef class SequenceInsert(SequenceKernel):
    cdef int apply(self, Call *call) except -1:
        cdef list items = pass_on_to_change(call)
        cdef const Tensor *position = optional_input(call, 2)
        expect_tensor(call.inputs[1], "an item of a sequence")
        tensor = to_python(call.inputs[1])
        if items and getattr(items[0], "dtype", None) != tensor.dtype:
            kind = getattr(items[0], "dtype", "maps")
            raise errors.InvalidArgument(f"a sequence cannot mix {kind} and {tensor.dtype}")
        items.insert(len(items) if position == NULL else index_in(items, position, True), tensor)
        return 0


cdef class SequenceErase(SequenceKernel):
    cdef int apply(self, Call *call) except -1:
        cdef list items = pass_on_to_change(call)
        cdef const Tensor *position = optional_input(call, 1)
        if position == NULL and not items:
            raise errors.InvalidArgument("position is -1, but the sequence has 0 tensors")
        items.pop(len(items) - 1 if position == NULL else index_in(items, position, False))
        return 0


cdef class SequenceAt(SequenceKernel):
    cdef int apply(self, Call *call) except -1:
        cdef list items = items_of(call.inputs[0])
        item = items[index_in(items, call.inputs[1], False)]
        return from_python(call.frame, item, call.outputs[0])


cdef class SequenceLength(SequenceKernel):
    cdef int apply(self, Call *call) except -1:
        cdef int64_t length = len(items_of(call.inputs[0]))
        set_shape(call.outputs[0], INT64, 0, NULL)
        allocate(call.frame, call.outputs[0])
        (<int64_t *>call.outputs[0].data)[0] = length
        return 0
