from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Epilogue, Packed
from ortpy._kernels.conv.filters cimport Filter, Filtering


cdef extern from "micro/depthwise.h" nogil:
    ctypedef struct DepthwiseLine:
        const float **lines
        const float **weights
        int line_count
        int64_t input_length, taps, stride, dilation, pad, channels
        int inputs, outputs
        int64_t begin, end
        float *output
        const float *bias
        const float *residual
        float low, high

    ctypedef void (*LineFunction)(const DepthwiseLine *) noexcept nogil


cdef struct DepthwisePlan:
    Filtering f
    const Call *call
    const float *weights  # [tap, input of a group, output channel]
    LineFunction function
    int64_t segment, segments  # a line is cut into this many runs of this many pixels


cdef class Depthwise(Filter):
    cdef Packed weights


# Computes pixels `begin` to `end` of one line of the output, and stores the first at `to`.
cdef void filter_pixels(const DepthwisePlan *plan, const Epilogue *epilogue, float *to,
                        int64_t line, int64_t begin, int64_t end) noexcept nogil
