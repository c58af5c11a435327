# Where each tap of each output pixel lies in the input: what stands in for an im2col buffer.

from libc.stdint cimport int64_t

from ortpy._kernels.conv.window cimport Geometry


cdef struct Taps:
    const Geometry *geometry
    const char *input
    int64_t pixel_bytes
    const char *padding  # one pixel of whatever the padding holds


# A gemm.Locator over a Taps, for elements of any type. Rows are output pixels over all batches.
cdef void locate_taps(const void *context, const float **table, int64_t row, int64_t rows,
                      int64_t tap, int64_t taps) noexcept nogil

# A line is a run of pixels along the last spatial axis. Returns the input line that is read by
# output line `line` at `outer_tap`, which counts the taps of the other axes; -1 in the padding.
cdef int64_t input_line(const Geometry *geometry, int64_t line, int64_t outer_tap) noexcept nogil
