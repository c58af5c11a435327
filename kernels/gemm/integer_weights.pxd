# 8-bit weights, laid out as native/micro/integer_gemm.h describes.

from libc.stdint cimport int16_t, int32_t, int64_t

from ortpy._kernels.runtime.core cimport Packed
from ortpy._kernels.conv.window cimport MAX_SPATIAL

cdef extern from "micro/integer_gemm.h":
    enum:
        EXCESS_WINDOW, EXCESS_ROOM

cdef enum:
    WORD = 4
    POSITIONS = 36  # in a Winograd tile


ctypedef int64_t (*Packer)(const int16_t *, int64_t, int64_t, int64_t, char *) noexcept nogil


# What the instruction set asks of the layout.
cdef class Format:
    cdef int lanes, panel_width, value_size
    cdef bint has_byte_dot
    cdef bint has_fast_pairs  # int16 products are at least half as fast as 8-bit ones
    cdef Packer pack_with_excess  # or NULL


cdef class IntegerWeights(Packed):
    cdef Format format  # only while packing
    cdef const int32_t *sums  # `padded_columns` of them, and then as many zero points
    cdef const char *panels
    cdef const int64_t *panel_starts  # in bytes from `panels`, and then where the last one ends
    cdef const char *winograd_panels  # or NULL
    cdef int64_t columns, padded_columns, channels
    cdef int64_t groups, group_channels, group_columns
    cdef int64_t run_count, run_length, run_steps
    cdef int64_t taps[MAX_SPATIAL]
    cdef int rank
    cdef bint depthwise, joins_taps, has_zeros, has_excess
