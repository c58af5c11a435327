# Products of floats that multiply in int16 or int8. micro/scaled_gemm.h describes the arithmetic.

from libc.stdint cimport int32_t, int64_t

from ortpy._kernels.gemm.float_gemm cimport FloatWeights, Lookahead


# A [depth, columns] matrix as panels of `width` columns. A panel's first row has their scales.
cdef struct ScaledMatrix:
    int32_t *panels
    float *factors
    int64_t depth, columns, block, panel_rows
    int64_t group_step  # in words: from both pointers to those of the next matrix
    # How much of the depth is taken through all the panels at a time. The weights alone decide it,
    # so that a row's sums are added in one order whatever its batch.
    int64_t slab
    int64_t row_stride  # in words, of a slab's rounded rows
    int width, bits


# Some rows of activations, over the part of the depth from `begin` to `end`, once they are rounded.
cdef struct ScaledRows:
    int32_t *words
    float *scales  # needs room for `scale_count`
    int64_t stride, rows, begin, end
    bint has_infinities


# Its `matrix` points at `scaled`, and has a driver that reads that. If the weights do not allow
# scaling, `scaled.bits` is 0 and they are packed as floats.
cdef class ScaledWeights(FloatWeights):
    cdef ScaledMatrix scaled

    cdef int reserve(self, int64_t count, int64_t depth, int64_t columns, int bits) except -1
    # Packs matrix `index` from a source as `pack` takes it. False if the bits do not suit it.
    cdef bint fill(self, int64_t index, const float *source, int64_t k_stride, int64_t n_stride,
                   int64_t taps) except -1


cdef ScaledMatrix scaled_part(const ScaledMatrix *matrix, int64_t group, int64_t first_panel,
                              int64_t end_panel) noexcept nogil
# Of int16 weights: [depth, columns rounded up to whole vectors].
cdef void unpack(const ScaledMatrix *matrix, float *values) noexcept nogil

cdef int64_t scale_count(const ScaledMatrix *matrix, int64_t rows, int64_t depth) noexcept nogil
# The words may overwrite the floats, if both have the same stride of whole vectors.
cdef void quantise_rows(const ScaledMatrix *matrix, const float *a, int64_t a_stride,
                        ScaledRows *rows) noexcept nogil
# A plain product over the whole depth, with the matrix's first panel. `upcoming` weights are
# fetched before what `ahead` lists, unless NULL.
cdef void multiply_panel(const ScaledMatrix *matrix, const ScaledRows *rows, float *c,
                         int64_t c_stride, Lookahead *ahead, const void *upcoming) noexcept nogil
