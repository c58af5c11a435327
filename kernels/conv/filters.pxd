# What the float32 convolution kernels share. Their inputs are (x, bias, weights): the bias is
# optional, and the weights are there only if they were not constant.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Kernel, Tensor
from ortpy._kernels.conv.window cimport Geometry, Window


cdef struct Filtering:
    Geometry geometry
    int64_t inputs, outputs  # channels of one group
    const float *bias
    const float *weights  # as ONNX lays them out, or NULL


cdef class Filter(Kernel):
    cdef Window window
    cdef int64_t groups
    cdef int input_type
    cdef Tensor constant  # the shape of constant weights; rank 0 if they are an input

    # Validates the inputs against each other, and shapes the output.
    cdef int resolve(self, Call *call, Filtering *f) except -1 nogil
