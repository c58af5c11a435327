# The geometry of a sliding window over channels-last data, for convolution and pooling.

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Tensor

cdef enum:
    MAX_SPATIAL = MAX_RANK - 2


# Tap k of output position o reads input position o * stride + k * dilation - pad_before.
# Transposed, the same holds with input and output exchanged.
cdef struct Axis:
    int64_t input, output, taps, stride, dilation, pad_before, pad_after


cdef struct Geometry:
    int rank  # of the spatial axes
    int64_t batch, channels  # of the input
    int64_t input_pixels, output_pixels, taps  # products over the axes
    Axis axes[MAX_SPATIAL]


cdef class Window:
    cdef readonly int rank
    cdef readonly bint transposed
    cdef int padding, overhang
    cdef bint ceil_mode, has_output_shape
    cdef Axis axes[MAX_SPATIAL]
    cdef int64_t output_padding[MAX_SPATIAL]

    # Validates `x`, which is [batch, *spatial, channels]. `taps` overrides the kernel shape.
    cdef int resolve(self, const Tensor *x, const int64_t *taps, Geometry *geometry) except -1 nogil


cdef int shape_output(Tensor *y, int dtype, const Geometry *geometry,
                      int64_t channels) except -1 nogil
