from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport Call, Packed
from ortpy._kernels.conv.filters cimport Filtering
from ortpy._kernels.gemm.float_gemm cimport FloatWeights, Lookahead, Matrix
from ortpy._kernels.conv.window cimport Axis

cdef enum:
    FORM_COUNT = 7


# The input as images of y by x pixels. Along one axis, each line is an image one pixel high.
cdef struct Tiles:
    int points, outputs  # along one axis; no points if Winograd does not pay
    bint is_square, in_int16
    bint resident  # the weights stay in the L2 cache
    bint deterministic  # neither the form nor the order of a sum may depend on the batch
    Axis y, x
    int64_t across, down, count
    int64_t block, panel_runs  # a task is `block` tiles times a run of panels of one group
    const void *weights


# One matrix product for each point, over a block of tiles and the channels of one group.
cdef struct Points:
    const Tiles *tiles
    int64_t count, rows, group
    float *inputs  # of point p and tile t: at p * input_step + t * input_stride
    float *outputs  # of one panel: at p * output_step + t * the panel's full width
    int64_t input_step, input_stride, output_step
    void *spare  # has `spare_floats` of room


cdef class WinogradWeights(Packed):
    cdef readonly int form


# Multiplies in float32. A subclass for other arithmetic overrides the last four methods.
cdef class Winograd:
    cdef FloatWeights direct
    cdef int64_t taps
    cdef bint must_be_exact, in_int16
    cdef list forms
    cdef const void *transformed[FORM_COUNT]

    cdef int prepare(self, Call *call, const Filtering *f, Tiles *tiles) except -1 nogil
    cdef void run(self, const Call *call, const Filtering *f, const Tiles *tiles,
                  float slope) noexcept nogil
    # `data` is what `multiply` will find in `tiles.weights`, or NULL if Winograd must not be used.
    cdef int keep(self, int form, Packed weights, const void *data) except -1

    cdef int add_form(self, int form) except -1
    cdef int64_t spare_floats(self, const Tiles *tiles) noexcept nogil
    # With panel `index`. A block's panels come in order, and `is_first` marks the first of them.
    cdef void multiply(self, const Points *points, int64_t index, bint is_first,
                       Lookahead *ahead) noexcept nogil
    # Panels `begin` to `end` of a group's untransformed filters, valid as long as `spare` is.
    cdef Matrix filters(self, int64_t group, int64_t begin, int64_t end, void *spare) noexcept nogil


# For each point, what each tap contributes to it.
cdef list point_factors(int form)
# to[i] = the sum over t of factors[t] * taps[t * size + i], for a size of whole vectors.
cdef void combine_taps(float *to, const float *taps, const float *factors, int count,
                       int64_t size) noexcept nogil
