from cpython.object cimport PyObject

from ortpy._kernels.runtime.core cimport Call, Frame, Kernel, Tensor


cdef struct Step:
    PyObject *kernel
    int input_count, output_count, release_count
    int *operands  # inputs, then outputs, then the slots to release
    unsigned char *last_use


cdef class Program:
    cdef readonly int input_count, output_count
    cdef readonly list kernels
    cdef readonly object labels
    cdef Step *steps
    cdef Tensor *constants
    cdef int *results
    cdef int step_count, constant_count, slot_count, widest_step

    # Takes over the references of `input_count` arguments, whether or not it succeeds, and on
    # success gives the caller a reference to each of `output_count` results.
    cdef int invoke(self, Frame *frame, Tensor *arguments, Tensor *results) except -1 nogil
    cdef list run_in(self, Frame *frame, list arguments)
    cdef int run_steps(self, Call *call, Tensor *slots) except -1 nogil


# Prepares, allocates and runs, or takes the fallback. For kernels that are made of other kernels:
# `call` needs its frame, threads, inputs, outputs, last_use and epilogue set.
cdef int execute(Kernel kernel, Call *call) except -1 nogil
