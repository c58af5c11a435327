# What Resize does along each axis: the new length, and which inputs make each output.

from libc.stdint cimport int32_t, int64_t

from ortpy._kernels.runtime.core cimport MAX_RANK, Call

cdef enum:
    NEAREST, LINEAR, CUBIC


cdef struct ResizedAxis:
    int64_t input, output
    int64_t taps  # 0 for an axis that stays as it is
    float scale, start, end  # the last two bound the region of interest
    # Tap t of output o is entry t * output + o.
    int32_t *indices
    void *weights
    int64_t inside_begin, inside_end  # the other outputs take the extrapolation value


cdef class Sampling:
    cdef int mode, coordinates, rounding, aspect_policy, axis_count
    cdef bint antialias, exclude_outside
    cdef double cubic_a
    cdef int64_t axes[MAX_RANK]

    # Reads the inputs of a Resize node, and describes every axis but for its tables.
    cdef int measure(self, const Call *call, ResizedAxis *axes) except -1 nogil
    # Fills the tables. `weight_type` is FLOAT32 or FLOAT64.
    cdef void tabulate(self, ResizedAxis *axis, int weight_type) noexcept nogil


cdef inline double cubic_weight(double distance, double a) noexcept nogil:
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return a * (((distance - 5) * distance + 8) * distance - 4) if distance < 2 else 0
