from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Packed
from ortpy._kernels.conv.filters cimport Filtering
from ortpy._kernels.gemm.float_gemm cimport FloatWeights
from ortpy._kernels.conv.window cimport Axis

cdef enum:
    FORM_COUNT = 7


# The input as images of y by x pixels. Along one axis, each line is an image one pixel high.
cdef struct Tiles:
    int points, outputs  # along one axis; no points if Winograd does not pay
    bint is_square
    bint resident  # the weights stay in the L2 cache
    Axis y, x
    int64_t across, down, count
    int64_t block, panel_runs  # a task is `block` tiles times a run of panels of one group
    const float *weights


cdef class WinogradWeights(Packed):
    cdef readonly int form


cdef class Winograd:
    cdef FloatWeights direct
    cdef int64_t taps
    cdef bint must_be_exact
    cdef list forms
    cdef const float *transformed[FORM_COUNT]

    cdef int prepare(self, Call *call, const Filtering *f, Tiles *tiles) except -1 nogil
    cdef void run(self, const Call *call, const Filtering *f, const Tiles *tiles,
                  float slope) noexcept nogil
    cdef int keep(self, WinogradWeights weights) except -1
